"""What can be wrong with a layer's tensors."""

import dataclasses
import enum
import math

import keras

from lossscale._diagnosis.recording import Operation


class FaultKind(enum.Enum):
    """Each value is the reason that `cure` gives for keeping such a layer in float32."""

    INPUT_OVERFLOW = "its input does not fit"
    NONFINITE = "it gives NaN or infinity"
    NONFINITE_IN_FLOAT32 = "it gives NaN or infinity, in float32 too"
    HIDDEN_OVERFLOW = "it overflows inside, and gives finite but wrong values"
    INEXACT = "it loses its values to underflow or rounding"
    ROUNDED_BATCH_IDS = "it rounds the batch's ids to other ids"
    ROUNDED_IDS = "it rounds ids to other ids"
    SATURATED = "it rounds probabilities to 0 or 1, which gives no gradient"
    COARSE_OUTPUT = "its outputs are too coarse to tell the targets apart"
    MIXED_DTYPES = "its code cannot mix float32 and 16-bit tensors"
    UNSUPPORTED_DTYPE = "it uses an operation that does not support 16 bits"
    # Only `cure` uses the following.
    NEAR_LIMIT = "its values reach or come near the end of float16's range"
    UPSTREAM = "the code that takes its output needs float32"
    LOSS = "the loss needs its values in float32"
    BACKWARD = "its gradients are wrong at every scale"
    UNKNOWN = "the fault remained until it was kept"


@dataclasses.dataclass
class Fault:
    """A fault of one layer.

    Attributes:
        operation: the first operation that gave a non-finite value, if known.
        magnitude: the largest value in float32. For HIDDEN_OVERFLOW and INEXACT it is the relative error, for
            SATURATED the loss, and for COARSE_OUTPUT the largest target.
        is_from_batch: whether the batch itself does not fit the policy.
        is_in_step: whether it lies in the code of `train_step`. `layer` is then the model.
        producers: the sublayers whose outputs the faulty code works on.
    """

    layer: keras.Layer
    kind: FaultKind
    operation: Operation | None = None
    magnitude: float = math.nan
    is_from_batch: bool = False
    is_in_step: bool = False
    producers: tuple[keras.Layer, ...] = ()
