"""The third pass, which runs the step unchanged and computes its gradients at several loss scales."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from lossscale._diagnosis import backward, messages, tensors
from lossscale._diagnosis.backward import GradientRecorder
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.recording import find_first_overflow
from lossscale._diagnosis.reference import Reference, ReferenceObjective
from lossscale._diagnosis.results import Diagnosis, ScaleRange
from lossscale._diagnosis.scale_limits import get_scale_limits
from lossscale._diagnosis.step import Objective
from lossscale._policies import assignment, tree

_MAX_UNDERFLOW_ERROR = 0.01
_LOWEST_SUGGESTED_EXPONENT = -24


def check_gradients(inputs: DiagnosisInputs, reference: Reference) -> tuple[Diagnosis, float | None]:
    """Returns the diagnosis, and the relative error of the outputs unless they depend on random draws."""
    recorder = GradientRecorder(inputs.model)
    with inputs.isolate_model():
        with recorder.record_pass():
            objectives = inputs.run_step().objectives
        diagnosis = _check_values(recorder, objectives, reference) or _check_objectives(recorder, objectives, reference)
    if any(operation.is_random for operation in recorder.operations):
        return diagnosis, None
    pairs = [(tensor, reference.tensors.get(boundary)) for boundary, tensor in recorder.get_model_outputs().items()]
    errors = [tensors.compute_relative_error(a, b) for a, b in pairs if b is not None and a.shape == b.shape]
    return diagnosis, max(errors, default=None)


def find_penalizing_layer(model: keras.Layer, is_faulty: Callable[[tf.Tensor], bool]) -> keras.Layer | None:
    """Returns the innermost layer that adds a faulty regularization loss."""
    return next((layer for layer in reversed(tree.get_paths(model)) if any(map(is_faulty, layer.losses))), None)


def _check_values(recorder: GradientRecorder, objectives: list[Objective], reference: Reference) -> Diagnosis | None:
    if any(tensors.has_overflow(tensors.to_numpy(output)) for output in recorder.get_model_outputs().values()):
        # A value was at the limit of the range, and accumulated rounding or another dropout mask pushed it over.
        layer = next(boundary.layer for boundary, tensor in recorder.tensors.items() if not tensors.is_finite(tensor))
        return messages.describe_forward_fault(recorder.model, Fault(layer, FaultKind.NONFINITE))
    for index, objective in enumerate(objectives):
        if not tensors.is_finite(objective.loss):
            layer = find_penalizing_layer(recorder.model, lambda penalty: not tensors.is_finite(penalty))
            operation = find_first_overflow(recorder.get_upstream(objective.loss), includes_negative=True)
            return messages.describe_loss_fault(objective.value, reference.get_objective(index).loss, layer, operation)
    if not objectives:
        return Diagnosis("none", None, messages.NO_LOSS)
    if not any(objective.weights for objective in objectives):
        return Diagnosis("none", None, messages.NO_WEIGHTS)
    return None


def _check_objectives(recorder: GradientRecorder, objectives: list[Objective], reference: Reference) -> Diagnosis:
    model = recorder.model
    float16_layers = [layer for layer in tree.get_paths(model) if layer.compute_dtype == "float16"]
    ranges = []
    for index, objective in enumerate(objectives):
        expected = reference.get_objective(index)
        limits = get_scale_limits(objective.scaler)
        guess = limits.highest_exponent
        if float16_layers and expected.largest_gradient:
            guess = math.floor(math.log2(tensors.FLOAT16_MAX / expected.largest_gradient))
        try:
            highest = _find_highest_exponent(objective, guess, limits.lowest_exponent, limits.highest_exponent)
        except backward.DTYPE_ERRORS:
            if reference.error:
                raise
            return messages.describe_unsupported_gradient(model, backward.find_raising_layer(recorder, objective))
        if highest is None:
            return _describe_overflow(recorder, objective, expected, guess, limits.lowest_exponent)
        if operation := backward.find_oversized_mean(recorder, objective):
            return messages.describe_oversized_mean(model, operation)
        required = {la: _find_lowest_exponent(expected.gradients[la], limits.lowest_exponent) for la in float16_layers}
        lowest = max(required.values(), default=limits.lowest_exponent)
        layer = max(required, key=required.__getitem__) if lowest > highest else None
        ranges.append(ScaleRange(objective.scaler, 2.0 ** min(lowest, highest), 2.0**highest, limits.current, layer))
    highest_scale = min(scale_range.highest for scale_range in ranges)
    lowest_scale = min(highest_scale, max(scale_range.lowest for scale_range in ranges))
    answer = messages.describe_scales(model, ranges) if float16_layers else messages.NO_FLOAT16
    return Diagnosis("none", None, answer, (lowest_scale, highest_scale), scale_ranges=ranges)


def _find_highest_exponent(objective: Objective, guess: int, lowest: int, highest: int) -> int | None:
    def has_finite_gradients(exponent: int) -> bool:
        return all(map(tensors.is_finite, objective.compute_gradients(objective.weights, exponent)))

    if objective.loss.dtype == tf.float16:
        highest = min(highest, 15)  # The loss times the scale is then a float16 too.
    return backward.find_highest_exponent(has_finite_gradients, guess, lowest, highest)


def _find_lowest_exponent(gradients: tensors.ExponentHistogram, lowest: int) -> int:
    exponents = range(lowest, 127)
    return next((e for e in exponents if gradients.estimate_underflow_error(e) <= _MAX_UNDERFLOW_ERROR), 127)


def _describe_overflow(
    recorder: GradientRecorder, objective: Objective, expected: ReferenceObjective, guess: int, lowest: int
) -> Diagnosis:
    def flag_nonfinite(sources: list[Any]) -> list[bool]:
        return [not tensors.is_finite(gradient) for gradient in objective.compute_gradients(sources, lowest)]

    layer, is_at_loss = backward.find_faulty_layer(recorder, objective, flag_nonfinite)
    if not expected.has_finite_gradients:
        return messages.describe_nonfinite_reference_gradients(recorder.model, None if is_at_loss else layer, lowest)
    valid_exponent = _find_highest_exponent(objective, guess, _LOWEST_SUGGESTED_EXPONENT, lowest - 1)
    return messages.describe_gradient_overflow(recorder.model, layer, is_at_loss, lowest, valid_exponent)


def check_linearity(inputs: DiagnosisInputs, reference: Reference) -> Diagnosis | None:
    """If the reference's gradients are not proportional to the loss scale, finds the layer in one more float32 pass."""
    indices = [index for index, objective in enumerate(reference.objectives) if not objective.is_linear]
    if not indices:
        return None
    recorder = GradientRecorder(inputs.model)
    with inputs.isolate_model(), assignment.use_float32(inputs.model):
        with recorder.record_pass():
            objective = inputs.run_step().objectives[indices[0]]
        outputs = (output for operation in recorder.operations for output in operation.outputs)
        if any(tensors.is_float_tensor(output) and output.dtype.size < 4 for output in outputs):
            return None  # An explicit cast narrows a value, and underflow is not linear either.

        def flag_nonlinear(sources: list[Any]) -> list[bool]:
            norms = backward.compute_squared_norms(objective.compute_gradients(sources))
            return backward.find_nonlinear_gradients(objective, sources, norms)

        layer, is_at_loss = backward.find_faulty_layer(recorder, objective, flag_nonlinear)
    return messages.describe_nonlinear_gradient(inputs.model, None if is_at_loss else layer)
