"""Diagnoses one batch in three passes: in float32, layer by layer against that, and as a training step runs it."""

import dataclasses
import math
import re

import keras
import tensorflow as tf

from lossscale import _variables
from lossscale._diagnosis import gradients, messages, precision, tensors, update
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.forward import ForwardComparison
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.recording import find_first_overflow
from lossscale._diagnosis.reference import Reference, compute_reference
from lossscale._diagnosis.results import Diagnosis, LayerRange
from lossscale._diagnosis.step import Objective
from lossscale._policies import assignment, tree
from lossscale._private import layers as private_layers

_MIXED_DTYPES_PATTERN = re.compile(
    r"expected to be a (float|half|bfloat16) tensor but is a (float|half|bfloat16) tensor"
    r"|float32.{0,80}float16|float16.{0,80}float32"
)
# The classes whose statistics are never meant to be infinite. Elsewhere, infinity may be a mask or a running minimum.
_STATEFUL_CLASSES = (keras.layers.BatchNormalization, keras.layers.Normalization, keras.layers.RNN)


@dataclasses.dataclass
class ForwardResult:
    """The result of the second pass.

    Attributes:
        diagnosis: the first fault, or None.
        faults: all faults of layers that the pass confirmed.
        loss_producers: the layers whose outputs a faulty loss is computed from.
    """

    diagnosis: Diagnosis | None
    faults: list[Fault]
    loss_producers: list[keras.Layer]


def diagnose_step(inputs: DiagnosisInputs) -> Diagnosis:
    reference = compute_reference(inputs)
    diagnosis = check_state(inputs) or check_forward_pass(inputs, reference, finds_all=False).diagnosis
    reference.tensors.clear()  # The third pass needs the memory.
    return complete_diagnosis(inputs, reference, diagnosis or gradients.check_gradients(inputs, reference)[0])


def check_state(inputs: DiagnosisInputs) -> Diagnosis | None:
    """Finds non-finite statistics. No comparison shows them: training may not read them, and inf may give zeros."""
    nonfinite = []
    for layer in tree.get_paths(inputs.model):
        learned_ids = set(map(id, private_layers.get_learned_weights(layer)))
        for variable in tree.get_own_weights(layer):
            is_statistic = id(variable) not in learned_ids and not variable.trainable
            if is_statistic and not tensors.is_finite(_variables.get_tf_variable(variable)):
                nonfinite.append((layer, variable))
    certain = [(layer, variable) for layer, variable in nonfinite if isinstance(layer, _STATEFUL_CLASSES)]
    if certain or (nonfinite and _has_nonfinite_outputs(inputs)):
        return messages.describe_state_fault(inputs.model, *(certain or nonfinite)[0])
    return None


def _has_nonfinite_outputs(inputs: DiagnosisInputs) -> bool:
    if inputs.nonfinite_description:
        return False
    with inputs.isolate_model(), assignment.use_float32(inputs.model):
        if inputs.uses_train_step:
            outputs = [objective.loss for objective in inputs.run_step().objectives]
        else:
            outputs = [inputs.call_model(training=False), inputs.call_model(training=True)]
        return not all(map(tensors.is_finite, tensors.get_float_tensors(outputs)))


def check_forward_pass(inputs: DiagnosisInputs, reference: Reference, finds_all: bool) -> ForwardResult:
    """Runs the second pass. With `finds_all`, it continues after a fault, and adds the layers near float16's limit."""
    comparison = ForwardComparison(inputs, reference.tensors, finds_all)
    objectives: list[Objective] = []
    loss_diagnosis = None
    with inputs.isolate_model(), comparison.record_pass():
        try:
            objectives = inputs.run_step(records_gradients=False).objectives
        except (tf.errors.OpError, TypeError, ValueError, NotImplementedError) as error:
            if reference.error or isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            loss_diagnosis = _explain_exception(inputs, comparison, error)
    faults = comparison.faults
    if rounded_ids := precision.find_rounded_ids(comparison):
        faults.insert(0, rounded_ids)
    elif objectives and not faults:
        faults += _find_output_faults(inputs, comparison, objectives, reference)
    loss_producers = comparison.find_producers(comparison.get_model_outputs())
    for index, objective in enumerate([] if faults else objectives):
        expected = reference.get_objective(index).loss
        if expected is None or abs(objective.value - expected) <= 0.1 * abs(expected):
            continue
        if operation := find_first_overflow(comparison.get_upstream(objective.loss), includes_negative=False):
            sources = tensors.get_float_tensors(operation.inputs)
            loss_producers = comparison.find_upstream_producers(None, sources) or loss_producers
            if tensors.is_finite(objective.loss):  # The third pass reports a loss that is not finite.
                loss_diagnosis = messages.describe_loss_fault(objective.value, expected, operation.layer, operation)
            break
    diagnosis = messages.describe_forward_fault(inputs.model, faults[0]) if faults else loss_diagnosis
    if finds_all:
        faults += precision.find_layers_near_limit(comparison)
    # An operation keeps its tensors alive, and the caller keeps the faults during the third pass.
    return ForwardResult(diagnosis, [dataclasses.replace(fault, operation=None) for fault in faults], loss_producers)


def _explain_exception(inputs: DiagnosisInputs, comparison: ForwardComparison, error: Exception) -> Diagnosis | None:
    """The step runs in float32, so the policy caused `error`. Adds it to the faults, or returns a fault of the loss."""
    is_mixed = bool(_MIXED_DTYPES_PATTERN.search(str(error).partition("Arguments received by")[0]))
    if not is_mixed and (comparison.faults or precision.find_rounded_ids(comparison)):
        return None  # It follows from an earlier fault, as an index that is out of range does.
    kind = FaultKind.MIXED_DTYPES if is_mixed else FaultKind.UNSUPPORTED_DTYPE
    if comparison.failed_layer is not None:
        comparison.faults.append(Fault(comparison.failed_layer, kind))
    elif inputs.uses_train_step:
        producers = _find_narrow_operand_producers(comparison)
        comparison.faults.append(Fault(inputs.model, kind, is_in_step=True, producers=producers))
    else:
        layer = gradients.find_penalizing_layer(inputs.model, lambda penalty: penalty.dtype != tf.float32)
        return messages.describe_loss_dtype_fault(inputs.model, layer, kind)
    return None


def _find_narrow_operand_producers(comparison: ForwardComparison) -> tuple[keras.Layer, ...]:
    """Returns the producers of the step's 16-bit tensors, or only of those that came with a float32 one, if any did."""
    outputs = comparison.get_model_outputs()
    narrow_outputs = [boundary for boundary, tensor in outputs.items() if tensor.dtype.size == 2]
    wide_calls = {(boundary.layer, boundary.call_number) for boundary in outputs.keys() - narrow_outputs}
    siblings = [boundary for boundary in narrow_outputs if (boundary.layer, boundary.call_number) in wide_calls]
    return tuple(comparison.find_producers(siblings or narrow_outputs))


def _find_output_faults(
    inputs: DiagnosisInputs, comparison: ForwardComparison, objectives: list[Objective], reference: Reference
) -> list[Fault]:
    """Finds the faults of outputs that only the losses or the targets reveal."""
    if not all(tensors.is_finite(objective.loss) for objective in objectives):
        output_ids = map(id, comparison.get_model_outputs().values())
        return [comparison.suspects[tensor_id] for tensor_id in output_ids if tensor_id in comparison.suspects]
    faults = []
    for objective, expected in zip(objectives, reference.objectives):
        assert expected.loss is not None
        faults += precision.find_saturated_heads(comparison, objective.loss, objective.value, expected.loss)
    # A custom step without `y`, such as an autoencoder's, has its targets in `x`.
    targets = tensors.get_float_tensors(inputs.x if inputs.uses_train_step and inputs.y is None else inputs.y)
    return faults + precision.find_coarse_outputs(comparison, targets, predicts_targets=inputs.y is not None)


def complete_diagnosis(inputs: DiagnosisInputs, reference: Reference, diagnosis: Diagnosis) -> Diagnosis:
    """Adds what does not depend on the policy: faults of the batch and the update, and each layer's magnitudes."""
    note = inputs.note
    if reference.error:
        note += messages.describe_missing_reference(reference.error)
    # A model may take NaN as a missing value, or -inf as a mask. Its float32 loss and gradients are then finite.
    if inputs.nonfinite_description and not reference.is_trainable and diagnosis.cause != "state":
        diagnosis = messages.describe_nonfinite_batch(inputs.nonfinite_description)
    if diagnosis.cause == "none":
        diagnosis = gradients.check_linearity(inputs, reference) or diagnosis
    if diagnosis.cause == "none":
        try:
            diagnosis = _check_updates(inputs.model, reference) or diagnosis
        except Exception as error:  # The config of a user's optimizer may not recreate it.
            note += messages.describe_unchecked_update(error)
    names = tree.get_unique_names(inputs.model)
    exponent = 0 if diagnosis.scales is None else round(math.log2(diagnosis.scales[1]))
    ranges = [_get_layer_range(reference, layer, names[layer], exponent) for layer in reference.outputs]
    return dataclasses.replace(
        diagnosis, name=names.get(diagnosis.layer), layers=ranges, answer=diagnosis.answer + note
    )


def _check_updates(model: keras.Layer, reference: Reference) -> Diagnosis | None:
    keras_weights = {id(_variables.get_tf_variable(weight)): weight for weight in model.weights}
    for call in reference.updates:
        if call.lacks_scaling:
            return messages.describe_missing_scaling(call.optimizer)
        samples = [reference.gradient_samples.get(id(weight)) for weight in call.weights]
        weights = [keras_weights.get(id(weight), weight) for weight in call.weights]
        if fault := update.find_update_fault(call.optimizer, weights, samples):
            owners = (la for la in tree.get_paths(model) if any(w is fault.weight for w in tree.get_own_weights(la)))
            layer = next(owners, None)
            name = tree.get_unique_names(model).get(layer)
            return Diagnosis("update", layer, messages.format_update_fault(fault, name))
    return None


def _get_layer_range(reference: Reference, layer: keras.Layer, name: str, exponent: int) -> LayerRange:
    outputs = reference.outputs[layer]
    output_gradients = reference.get_gradient_histogram(layer)
    return LayerRange(
        name,
        layer.compute_dtype,
        outputs.smallest,
        outputs.largest,
        outputs.get_underflow_fraction(),
        output_gradients.largest,
        output_gradients.get_underflow_fraction(),
        output_gradients.get_underflow_fraction(exponent),
    )
