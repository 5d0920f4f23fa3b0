"""Finds the faults that no single tensor shows, after the second pass has finished."""

import keras
import numpy as np
import tensorflow as tf

from lossscale._diagnosis import tensors
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.forward import VALUE_PRESERVING_TYPES, ForwardComparison
from lossscale._diagnosis.recording import Boundary
from lossscale._policies import tree

HEADROOM_LIMIT = tensors.FLOAT16_MAX / 2  # A cure leaves only smaller values in float16, since training moves weights.
_MIN_TARGET_COUNT = 4  # Fewer targets may be close to each other by chance.


def find_rounded_ids(comparison: ForwardComparison) -> Fault | None:
    """Finds integers that were rounded to other integers in 16 bits, and then cast to an integer dtype."""
    for cast in comparison.operations:
        is_cast = cast.type == "Cast" and cast.outputs and tensors.is_float_tensor(cast.inputs[0])
        if not (is_cast and cast.outputs[0].dtype.is_integer):
            continue
        if any(operation.type not in VALUE_PRESERVING_TYPES for operation in comparison.get_upstream(cast.inputs[0])):
            continue
        source_ids = comparison.get_source_ids(cast.inputs[0])
        for boundary, tensor in comparison.tensors.items():
            reference = comparison.get_reference(boundary, tensor) if id(tensor) in source_ids else None
            if reference is not None and tensors.has_rounded_integers(*map(tensors.to_numpy, (tensor, reference))):
                suspects = comparison.suspects.values()
                is_from_batch = comparison.is_batch(tensor) or any(suspect.is_from_batch for suspect in suspects)
                kind = FaultKind.ROUNDED_BATCH_IDS if is_from_batch else FaultKind.ROUNDED_IDS
                return Fault(boundary.layer, kind, cast, tensors.get_max_abs(reference), is_from_batch)
    return None


def _get_half_precision_outputs(comparison: ForwardComparison) -> list[tuple[Boundary, tf.Tensor, tf.Tensor]]:
    """Returns each 16-bit output that its layer computed itself, with its reference."""
    outputs = []
    for boundary, tensor in comparison.tensors.items():
        reference = comparison.get_reference(boundary, tensor)
        is_own_output = boundary.is_output and boundary not in comparison.forwarded
        if is_own_output and tensor.dtype.size == 2 and reference is not None:
            outputs.append((boundary, tensor, reference))
    return outputs


def find_saturated_heads(comparison: ForwardComparison, loss: tf.Tensor, value: float, expected: float) -> list[Fault]:
    """Finds probabilities that are rounded to 0 or 1 and change the loss, which clips them and so gives no gradient."""
    if not abs(value - expected) > max(0.005 * abs(expected), 0.01):
        return []
    if any(operation.is_random for operation in comparison.get_upstream(loss)):
        return []
    model_outputs = comparison.get_model_outputs()
    heads = comparison.find_producers(model_outputs)
    faults = []
    for boundary, tensor, reference in _get_half_precision_outputs(comparison):
        values = tensors.to_numpy(tensor)
        # In float32, Keras's losses use the attached logits, which a cast drops.
        if hasattr(reference, "_keras_logits") and any(
            reference is comparison.references.get(b) for b in model_outputs
        ):
            is_saturated = ((np.abs(values) < keras.config.epsilon()) | (values == 1)).any()
        else:
            is_rounded = (values != tensors.to_numpy(reference)) & ((values == 0) | (values == 1))
            is_saturated = boundary.layer in heads and is_rounded.any() and values.min() >= 0 and values.max() <= 1
        if is_saturated:
            producers = comparison.logit_producers.get(boundary.layer, ())
            faults.append(Fault(boundary.layer, FaultKind.SATURATED, magnitude=value, producers=producers))
    return faults


def find_coarse_outputs(comparison: ForwardComparison, targets: list[tf.Tensor], predicts_targets: bool) -> list[Fault]:
    """Finds the layers that must produce `targets` in a dtype whose spacing is too large for their variation.

    A layer counts if its outputs are near the targets. With `predicts_targets`, an untrained head counts too.
    """
    faults = []
    for target in (target for target in targets if target.shape.rank and target.shape[0] >= _MIN_TARGET_COUNT):
        shape = _squeeze_shape(target)
        matches = [output for output in _get_half_precision_outputs(comparison) if _squeeze_shape(output[1]) == shape]
        model_outputs = {b: t for b, t in comparison.get_model_outputs().items() if _squeeze_shape(t) == shape}
        heads = []
        if predicts_targets and all(tensor.dtype.size == 2 for tensor in model_outputs.values()):
            heads = comparison.find_producers(model_outputs)
        values = tensors.to_numpy(target)
        for boundary, tensor, reference in matches:
            residuals = tensors.to_numpy(reference).reshape(values.shape) - values
            is_near = np.abs(residuals).mean() < 0.25 * np.abs(values).mean()
            is_candidate = (is_near or boundary.layer in heads) and boundary.layer.variable_dtype == "float32"
            if is_candidate and _is_too_coarse(values, tensor.dtype, residuals):
                faults.append(Fault(boundary.layer, FaultKind.COARSE_OUTPUT, magnitude=tensors.get_max_abs(target)))
    return faults


def _squeeze_shape(tensor: tf.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _is_too_coarse(targets: np.ndarray, dtype: tf.DType, residuals: np.ndarray) -> bool:
    """Returns whether rounding `targets` to `dtype` alone would leave a significant mean squared error."""
    columns = targets.reshape(-1, targets.shape[-1] if targets.ndim > 1 else 1)
    rounded = tensors.to_numpy(tf.cast(columns, dtype))
    if not np.isfinite(rounded).all():
        return False  # That is an overflow, which the other checks report.
    errors = np.square(rounded - columns, dtype=np.float64).mean(axis=0)
    variances = columns.var(axis=0, dtype=np.float64)
    if errors.sum() > 0.01 * variances.sum() > 0:
        return True
    if errors.sum() > 1e-4 * variances.sum() > 0 and errors.mean() > np.square(residuals, dtype=np.float64).mean():
        return True  # The float32 model is already more accurate than `dtype` can be.
    has_offset = np.abs(columns).min(axis=0) >= 16
    return bool((has_offset & (variances > 0) & (errors > variances / 16)).any())


def find_layers_near_limit(comparison: ForwardComparison) -> list[Fault]:
    """Finds the layers whose float16 inputs or outputs exceed `HEADROOM_LIMIT`."""
    faults: dict[keras.Layer, Fault] = {}
    faulty_layers = {fault.layer for fault in comparison.faults}
    for boundary, tensor in comparison.tensors.items():
        layer = boundary.layer
        reference = comparison.get_reference(boundary, tensor)
        if reference is None or boundary in comparison.forwarded or tree.is_graph_model(layer):
            continue
        if tensor.dtype != tf.float16 or layer.compute_dtype != "float16":
            continue
        if (magnitude := tensors.get_unmasked_max_abs(reference)) > HEADROOM_LIMIT:
            if boundary.is_output:  # It may become float32 by itself once its faulty sublayers are kept.
                is_affected = not any(
                    child in faults or child in faulty_layers for child in tree.get_descendants(layer)
                )
            else:
                is_affected = layer.autocast
            if is_affected:
                faults[layer] = Fault(layer, FaultKind.NEAR_LIMIT, magnitude=magnitude)
    return list(faults.values())
