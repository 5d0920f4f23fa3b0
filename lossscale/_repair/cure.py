"""Runs the search, commits its layers, and resets the loss scales that the fault has lowered."""

import contextlib
import dataclasses
from typing import Any

import keras

from lossscale._diagnosis import analysis, messages, tensors
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.recording import Recorder
from lossscale._diagnosis.reference import compute_reference
from lossscale._diagnosis.results import Diagnosis, ScaleRange
from lossscale._diagnosis.scale_limits import get_scale_limits
from lossscale._policies import assignment, commit
from lossscale._repair.result import Cure, build_result
from lossscale._repair.search import LayerSearch, report_progress
from lossscale.optimizer import LossScaleOptimizer


def cure_model(inputs: DiagnosisInputs) -> Cure:
    model = inputs.model
    report_progress("running the batch in float32")
    reference = compute_reference(inputs)
    if state_diagnosis := analysis.check_state(inputs):
        before = analysis.complete_diagnosis(inputs, reference, state_diagnosis)
        return build_result(model, {}, before, before, None, [])
    search = LayerSearch(inputs, reference)
    first_trial = search.run_trial({})
    before = analysis.complete_diagnosis(inputs, reference, first_trial.diagnosis)
    cured_trial = search.find_cure(first_trial)
    kept = search.kept if cured_trial else {}
    with assignment.assign_policies(commit.get_policies(model, kept) if kept else {}):
        after = analysis.complete_diagnosis(inputs, reference, cured_trial.diagnosis) if cured_trial else before
        error = (cured_trial or first_trial).output_error
        if after.cause not in ("none", "update"):
            error = None
        elif error is None:
            error = _compute_inference_error(inputs)
    if kept:  # Nothing has changed so far, so an interrupt leaves the model as it was.
        commit.keep_layers(model, kept)
    scale_resets = _reset_loss_scales(after.scale_ranges, is_cured=bool(kept))
    if scale_resets:
        after = _refresh_current_scales(model, after)
    return build_result(model, kept, before, after, error, scale_resets)


def _compute_inference_error(inputs: DiagnosisInputs) -> float | None:
    """Compares whole forward passes in inference mode, since random draws differ between dtypes."""
    report_progress("comparing the outputs with float32's")
    with contextlib.suppress(Exception):  # The model may lack `call`, or not run in float32 or for inference.
        recorder = Recorder(inputs.model)
        with inputs.isolate_model(), recorder.record_pass():
            outputs = tensors.get_float_tensors(inputs.call_model(training=False))
        if not any(operation.is_random for operation in recorder.operations):
            del recorder
            with inputs.isolate_model(), assignment.use_float32(inputs.model):
                references = tensors.get_float_tensors(inputs.call_model(training=False))
            return max(map(tensors.compute_relative_error, outputs, references), default=None)
    return None


def _reset_loss_scales(ranges: list[ScaleRange], is_cured: bool) -> list[tuple[float, float]]:
    """Resets each dynamic scale that has fallen, if a cured fault lowered it or if it is too low, to its initial value.

    The value is limited to the range that works. Returns the previous and the new value of each scale.
    """
    resets = []
    for optimizer in dict.fromkeys(scale_range.optimizer for scale_range in ranges):
        limits = get_scale_limits(optimizer)
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or not limits.is_dynamic:
            continue
        assert limits.current is not None
        own_ranges = [scale_range for scale_range in ranges if scale_range.optimizer is optimizer]
        lowest = max(scale_range.lowest for scale_range in own_ranges)
        value = min(max(optimizer.initial_scale, lowest), *(scale_range.highest for scale_range in own_ranges))
        has_fallen = limits.current < min(value, optimizer.initial_scale)
        if has_fallen and (is_cured or limits.current < lowest):
            _set_loss_scale(optimizer, value)
            resets.append((limits.current, value))
    return resets


def _set_loss_scale(optimizer: Any, value: float) -> None:
    if isinstance(optimizer, LossScaleOptimizer):
        optimizer.reset_loss_scale(value)
    else:
        optimizer.dynamic_scale.assign(value)
        optimizer.step_counter.assign(0)


def _refresh_current_scales(model: keras.Layer, diagnosis: Diagnosis) -> Diagnosis:
    ranges = [dataclasses.replace(r, current=get_scale_limits(r.optimizer).current) for r in diagnosis.scale_ranges]
    previous_text = messages.describe_scales(model, diagnosis.scale_ranges)
    answer = diagnosis.answer.replace(previous_text, messages.describe_scales(model, ranges))
    return dataclasses.replace(diagnosis, answer=answer, scale_ranges=ranges)
