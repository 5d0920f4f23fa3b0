"""The first pass, in float32, with which the others are compared."""

import collections
import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from lossscale._diagnosis import backward, inputs, step, tensors, update
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.recording import Boundary, Recorder
from lossscale._diagnosis.step import Objective, Update
from lossscale._diagnosis.tensors import ExponentHistogram
from lossscale._policies import assignment, tree
from lossscale._private import functions

Histograms = collections.defaultdict[keras.Layer, ExponentHistogram]


def _create_histograms() -> Histograms:
    return collections.defaultdict(ExponentHistogram)


@dataclasses.dataclass
class ReferenceObjective:
    """One loss in float32.

    Attributes:
        gradients: the gradients of each layer's outputs.
        largest_gradient: the largest finite magnitude among those and the weights' gradients.
        is_linear: whether the weights' gradients are proportional to the loss scale.
    """

    loss: float | None = None
    gradients: Histograms = dataclasses.field(default_factory=_create_histograms)
    largest_gradient: float = 0.0
    has_finite_gradients: bool = True
    is_linear: bool = True


@dataclasses.dataclass
class Reference:
    """The results in float32. For a model that cannot run in float32, it has only `error`.

    Attributes:
        gradient_samples: by the id of a weight, what `update.find_update_fault` needs of its gradient.
    """

    tensors: dict[Boundary, tf.Tensor] = dataclasses.field(default_factory=dict)
    outputs: Histograms = dataclasses.field(default_factory=_create_histograms)
    objectives: list[ReferenceObjective] = dataclasses.field(default_factory=list)
    updates: list[Update] = dataclasses.field(default_factory=list)
    gradient_samples: dict[int, Any] = dataclasses.field(default_factory=dict)
    error: Exception | None = None

    @property
    def is_trainable(self) -> bool:
        """Whether there is a loss, and all losses and gradients are finite."""
        is_finite = [math.isfinite(o.loss or 0) and o.has_finite_gradients for o in self.objectives]
        return bool(is_finite) and all(is_finite)

    def get_objective(self, index: int) -> ReferenceObjective:
        return self.objectives[index] if index < len(self.objectives) else ReferenceObjective()

    def get_gradient_histogram(self, layer: keras.Layer) -> ExponentHistogram:
        return sum((objective.gradients[layer] for objective in self.objectives), ExponentHistogram())


def compute_reference(diagnosis_inputs: DiagnosisInputs) -> Reference:
    """Runs the step in float32.

    If a custom `train_step` raises and may lack `y` or `compile`, it changes `diagnosis_inputs` to use `call` instead.
    """
    try:
        return _run_in_float32(diagnosis_inputs)
    except Exception as error:  # If the cause is the model rather than float32, the next pass raises it again.
        is_incomplete = diagnosis_inputs.y is None or not getattr(diagnosis_inputs.model, "compiled", False)
        if not (diagnosis_inputs.uses_train_step and diagnosis_inputs.has_call and is_incomplete):
            return Reference(error=error)
        diagnosis_inputs.uses_train_step = False
        diagnosis_inputs.note = (
            f"\nThe model's own train_step was not checked: it raised {type(error).__name__}, and may need y or a "
            "compiled model."
        )
    inputs.build_model(diagnosis_inputs)
    return compute_reference(diagnosis_inputs)


def _run_in_float32(diagnosis_inputs: DiagnosisInputs) -> Reference:
    model = diagnosis_inputs.model
    has_float16 = any(layer.compute_dtype == "float16" for layer in tree.get_paths(model))
    recorder = Recorder(model)
    with diagnosis_inputs.isolate_model(), assignment.use_float32(model):
        with recorder.record_pass(includes_operations=False), functions.detect_custom_gradients() as custom_gradients:
            result = diagnosis_inputs.run_step()
        reference = Reference(recorder.tensors, updates=result.updates)
        outputs = [(boundary.layer, tensor) for boundary, tensor in recorder.tensors.items() if boundary.is_output]
        for layer, tensor in outputs:
            reference.outputs[layer].add_tensor(tensor)
        for objective in result.objectives:
            is_scaled = has_float16 or step.scales_loss(objective.scaler)
            _add_objective(reference, objective, outputs, checks_linearity=is_scaled and bool(custom_gradients))
    return reference


def _add_objective(
    reference: Reference, objective: Objective, outputs: list[tuple[keras.Layer, tf.Tensor]], checks_linearity: bool
) -> None:
    gradients = objective.compute_gradients([*(tensor for _, tensor in outputs), *objective.weights])
    summary = ReferenceObjective(objective.value)
    for (layer, _), gradient in zip(outputs, gradients):
        if gradient is not None:
            summary.gradients[layer].add_tensor(gradient)
    gradients = gradients[len(outputs) :]
    magnitudes = [tensors.get_max_abs(gradient) for gradient in gradients if gradient is not None]
    summary.has_finite_gradients = all(map(math.isfinite, magnitudes))
    magnitudes += [histogram.largest for histogram in summary.gradients.values()]
    summary.largest_gradient = max(filter(math.isfinite, magnitudes), default=0.0)
    if reference.updates:
        reference.gradient_samples.update(zip(map(id, objective.weights), update.sample_gradients(gradients)))
    if checks_linearity:  # It costs a backward pass, and TensorFlow's own gradients are linear.
        norms = backward.compute_squared_norms(gradients)
        del gradients
        summary.is_linear = not any(backward.find_nonlinear_gradients(objective, objective.weights, norms))
    reference.objectives.append(summary)
