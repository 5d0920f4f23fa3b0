"""Finds the scales at which the gradients are finite, or the layer in which they first are wrong."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _variables
from lossscale._diagnosis import tensors
from lossscale._diagnosis.recording import Boundary, Operation, Recorder
from lossscale._diagnosis.step import Objective
from lossscale._policies import tree

DTYPE_ERRORS = (tf.errors.NotFoundError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, TypeError)
_LINEARITY_EXPONENT = 15
_LINEARITY_TOLERANCE = 2e-4  # Of a squared norm. An independent term of 1.4% of the gradient exceeds it.
_NOISE_FRACTION = 1e-8  # Of the largest squared norm. A gradient that is 0 in exact arithmetic stays below it.


class GradientRecorder(Recorder):
    """Gives each call its own copies of its inputs, so that their gradients come from that call alone."""

    def visit_tensor(self, boundary: Boundary, tensor: tf.Tensor) -> tf.Tensor:
        return tensor if boundary.is_output else tensors.substitute_values(tensor, tensor)


def find_highest_exponent(is_valid: Callable[[int], bool], guess: int, lowest: int, highest: int) -> int | None:
    """Returns the highest valid exponent from `lowest` to `highest`. A correct `guess` costs two evaluations."""
    valid = lowest - 1
    invalid = highest + 1
    exponent = min(max(guess, lowest), highest)
    attempt_count = 0
    while invalid - valid > 1:
        if is_valid(exponent):
            valid = exponent
        else:
            invalid = exponent
        attempt_count += 1
        if attempt_count < 3:
            exponent += 1 if exponent == valid else -1
        else:
            exponent = lowest if valid < lowest else (valid + invalid) // 2
    return valid if valid >= lowest else None


def compute_squared_norms(gradients: Sequence[Any]) -> list[float]:
    """Returns NaN for a gradient that is missing or has 16 bits, since rounding makes the latter nonlinear."""
    return [math.nan if g is None or g.dtype.size == 2 else tensors.compute_squared_norm(g) for g in gradients]


def find_nonlinear_gradients(objective: Objective, sources: Sequence[Any], norms: list[float]) -> list[bool]:
    """Flags each source whose float32 gradient is not proportional to the scale. `norms` are squared, at scale 1."""
    scaled_norms = compute_squared_norms(objective.compute_gradients(sources, _LINEARITY_EXPONENT))
    noise = _NOISE_FRACTION * max(filter(math.isfinite, norms), default=0.0)
    return [
        _LINEARITY_TOLERANCE * norm + noise + 1e-30 < abs(scaled_norm / 4.0**_LINEARITY_EXPONENT - norm) < math.inf
        for norm, scaled_norm in zip(norms, scaled_norms)
    ]


def find_oversized_mean(recorder: Recorder, objective: Objective) -> Operation | None:
    """Returns a float16 mean whose gradient is 0, because it divides by an element count that overflows float16."""
    for operation in recorder.operations:
        if operation.type == "Mean" and operation.outputs[0].dtype == tf.float16:
            source = tf.convert_to_tensor(operation.inputs[0])
            is_oversized = source.shape.num_elements() >= 65520 * operation.outputs[0].shape.num_elements() > 0
            if is_oversized and objective.compute_gradients([source])[0] is not None:
                return operation
    return None


def find_raising_layer(recorder: Recorder, objective: Objective) -> keras.Layer | None:
    """Bisects for the first layer whose outputs cannot be differentiated. Returns None if only the loss cannot."""
    outputs = [(boundary.layer, tensor) for boundary, tensor in recorder.tensors.items() if boundary.is_output]

    def raises_error(last_index: int) -> bool:
        try:
            tf.GradientTape.gradient(objective.tape, [t for _, t in outputs[: last_index + 1]], objective.weights)
        except DTYPE_ERRORS:
            return True
        return False

    index = bisect.bisect_left(range(len(outputs)), True, key=raises_error)
    return outputs[index][0] if index < len(outputs) else None


def find_faulty_layer(
    recorder: GradientRecorder, objective: Objective, flag_sources: Callable[[list[Any]], list[bool]]
) -> tuple[keras.Layer | None, bool]:
    """Walks back from the loss to the first gradient that `flag_sources` reports as wrong.

    Returns:
        The layer at fault, and whether the gradient is already wrong where it leaves the loss.
    """
    flags = flag_sources([*objective.weights, *recorder.tensors.values()])
    # Inner layers come later, so each weight is mapped to its innermost owner.
    layers = tree.get_paths(recorder.model)
    owners = {id(_variables.get_tf_variable(w)): layer for layer in layers for w in tree.get_own_weights(layer)}
    faulty_owners = [owners.get(id(weight)) for weight, flag in zip(objective.weights, flags) if flag]
    # The weights of a shared layer have their whole gradient only after the walk has passed its first call.
    first_boundaries = {boundary.layer: boundary for boundary in reversed(recorder.tensors)}
    for boundary, flag in reversed(list(zip(recorder.tensors, flags[len(objective.weights) :]))):
        if flag and boundary.is_output:
            return _find_consumer_or_producer(recorder, boundary), boundary.is_model_output
        if flag or (boundary.layer in faulty_owners and first_boundaries[boundary.layer] == boundary):
            return boundary.layer, False
    return next(reversed(faulty_owners), None), False


def _find_consumer_or_producer(recorder: Recorder, boundary: Boundary) -> keras.Layer:
    """Returns the parent if its own code consumes the output, or else the innermost layer that produced the output."""
    output = recorder.tensors[boundary]
    for operation in recorder.operations:
        is_parent_code = operation.layer is boundary.parent and operation.type not in ("Cast", "Shape")
        if is_parent_code and boundary.parent is not None and any(source is output for source in operation.inputs):
            return boundary.parent
    return next(other.layer for other, tensor in recorder.tensors.items() if other.is_output and tensor is output)
