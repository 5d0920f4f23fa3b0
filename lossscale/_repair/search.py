"""Searches for the layers to keep in float32. Each round runs the step with the layers that earlier rounds found."""

import collections
import dataclasses
import logging
import math
import sys
from collections.abc import Iterable

import keras

from lossscale._diagnosis import analysis, gradients, precision, tensors
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.reference import Reference
from lossscale._diagnosis.results import Diagnosis
from lossscale._diagnosis.scale_limits import get_scale_limits
from lossscale._policies import assignment, commit, tree

_MAX_RELEASE_TRIALS = 12
_MAX_CLASS_FRACTION = 0.05  # The fraction of the weights that may be kept only because of their layers' class.
KeptLayers = dict[keras.Layer, FaultKind]


@dataclasses.dataclass
class Trial:
    """The result of one round. `output_error` is None if the step failed early or draws random numbers."""

    diagnosis: Diagnosis
    faults: list[Fault]
    loss_producers: list[keras.Layer]
    output_error: float | None = None


def report_progress(text: str) -> None:
    if keras.config.is_interactive_logging_enabled():
        print(f"lossscale.cure: {text}", file=sys.stderr, flush=True)
    else:
        logging.getLogger("lossscale").info("cure: %s", text)


class LayerSearch:
    """Leaves the model unchanged.

    Attributes:
        kept: the layers whose own code computes in float32, each with the reason.
    """

    def __init__(self, inputs: DiagnosisInputs, reference: Reference) -> None:
        self.kept: KeptLayers = {}
        self._inputs = inputs
        self._model = inputs.model
        self._reference = reference
        self._layers = list(filter(tree.has_adjustable_policy, tree.get_paths(inputs.model)))
        self._faulty_by_class = collections.defaultdict[tuple[type, bool], set[keras.Layer]](set)
        self._round_count = 0

    def run_trial(self, kept: KeptLayers) -> Trial:
        self._round_count += 1
        report_progress(f"round {self._round_count}, with {len(kept)} of {len(self._layers)} layers kept in float32")
        with assignment.assign_policies(commit.get_policies(self._model, kept) if kept else {}):
            forward = analysis.check_forward_pass(self._inputs, self._reference, finds_all=True)
            if forward.diagnosis is not None:
                return Trial(forward.diagnosis, forward.faults, forward.loss_producers)
            diagnosis, output_error = gradients.check_gradients(self._inputs, self._reference)
            return Trial(diagnosis, forward.faults, forward.loss_producers, output_error)

    def find_cure(self, trial: Trial) -> Trial | None:
        """Starts from the unchanged model's `trial`, fills `kept`, and returns its trial, or None if nothing helps."""
        if trial.diagnosis.cause == "none" or not self._is_curable(trial):
            return None
        while self._keep_more_layers(trial):
            trial = self.run_trial(self.kept)
        if trial.diagnosis.cause != "none":
            return None
        is_everything_kept = self._model in self.kept and not any(map(self._is_narrow, self._layers))
        return self._release_layers(trial) if is_everything_kept else trial

    def _is_narrow(self, layer: keras.Layer) -> bool:
        return tree.is_half_precision(layer) and layer not in self.kept

    def _is_curable(self, trial: Trial) -> bool:
        if self._reference.error or (self._reference.objectives and not self._reference.is_trainable):
            return False
        if trial.faults and trial.faults[0].kind in (FaultKind.NONFINITE_IN_FLOAT32, FaultKind.ROUNDED_BATCH_IDS):
            return False
        return all(layer.variable_dtype == "float32" for layer in self._layers)

    def _keep_more_layers(self, trial: Trial) -> bool:
        """Returns whether `kept` has grown."""
        previously_kept = set(self.kept)
        faults = list(trial.faults)
        if all(fault.kind is FaultKind.NEAR_LIMIT for fault in faults):
            faults += self._infer_faults(trial)
        handled = set()
        for fault in faults:
            if fault.is_in_step:
                self._repair_step(fault, previously_kept)
            elif fault.layer not in handled:
                handled.add(fault.layer)
                self._repair_layer(fault, is_repeated=fault.layer in previously_kept)
        if len(self.kept) == len(previously_kept) and trial.diagnosis.cause != "none":
            self._keep_layers(tree.get_paths(self._model), FaultKind.UNKNOWN)
        return len(self.kept) > len(previously_kept)

    def _infer_faults(self, trial: Trial) -> list[Fault]:
        """Names the layers behind a fault that the second pass could not attribute."""
        cause = trial.diagnosis.cause
        layers = trial.loss_producers if trial.diagnosis.layer is None else [trial.diagnosis.layer]
        if cause == "backward":
            exponents = [get_scale_limits(update.optimizer).lowest_exponent for update in self._reference.updates]
            limit = tensors.FLOAT16_MAX / 2.0 ** max(exponents, default=0)
            leaves = [layer for layer in self._reference.outputs if not tree.get_children(layer)]
            overflowing = [layer for layer in leaves if self._reference.get_gradient_histogram(layer).largest > limit]
            return [Fault(layer, FaultKind.BACKWARD) for layer in layers + overflowing]
        if cause in ("forward", "loss"):
            return [Fault(layer, FaultKind.LOSS if cause == "loss" else FaultKind.NONFINITE) for layer in layers]
        return []

    def _repair_step(self, fault: Fault, previously_kept: set[keras.Layer]) -> None:
        """Keras casts nothing in a `train_step`, so this keeps the producers of its operands before the model."""
        if any(tree.is_half_precision(layer) and layer not in previously_kept for layer in fault.producers):
            self._keep_layers(fault.producers, FaultKind.UPSTREAM)
        else:
            self._keep_layers([self._model], fault.kind)  # The step may cast to `self.compute_dtype`.

    def _repair_layer(self, fault: Fault, is_repeated: bool) -> None:
        """Keeps the layer's own code. If that did not help, keeps the producers for that code, then all sublayers."""
        layer = fault.layer
        is_fully_kept = not any(map(self._is_narrow, tree.get_paths(layer)))
        if is_fully_kept and fault.kind in (FaultKind.NEAR_LIMIT, FaultKind.BACKWARD):
            return
        if fault.kind is FaultKind.INPUT_OVERFLOW and isinstance(layer, keras.Sequential):
            self.kept.setdefault(layer.layers[0], fault.kind)  # The Sequential then passes its input on unchanged.
            return
        has_narrow_code = layer.compute_dtype in tree.HALF_DTYPES and not tree.is_graph_model(layer)
        keeps_own_code = has_narrow_code and not is_repeated and fault.kind is not FaultKind.MIXED_DTYPES
        layers = [layer, *self._find_similar_layers(fault, keeps_own_code)]
        if keeps_own_code:
            self._keep_layers(layers, fault.kind)
        elif any(map(self._is_narrow, fault.producers)):
            self._keep_layers(fault.producers, FaultKind.UPSTREAM)
        else:
            self._keep_layers([sublayer for root in layers for sublayer in tree.get_paths(root)], fault.kind)

    def _find_similar_layers(self, fault: Fault, keeps_own_code: bool) -> list[keras.Layer]:
        """Returns the other layers of the same class, if the same fault is to be expected in them."""
        layer = fault.layer
        if tree.is_graph_model(layer):
            return []
        others = [other for other in self._layers if type(other) is type(layer) and other is not layer]
        if fault.kind is FaultKind.MIXED_DTYPES:  # It ends a pass, so each layer with the same mix would cost a round.
            return [other for other in others if self._get_kept_flags(other) == self._get_kept_flags(layer)]
        # Values that are merely large depend on the layer's position in the model rather than on its class.
        if fault.kind in (FaultKind.NEAR_LIMIT, FaultKind.INPUT_OVERFLOW, FaultKind.COARSE_OUTPUT):
            return []
        if fault.magnitude > precision.HEADROOM_LIMIT:
            return []
        faulty_layers = self._faulty_by_class[type(layer), keeps_own_code]
        faulty_layers.add(layer)
        affected = [other for other in others if other not in faulty_layers]
        if not keeps_own_code:
            affected = [sublayer for other in affected for sublayer in tree.get_paths(other)]
        matrices = [weight for other in affected for weight in tree.get_own_weights(other) if len(weight.shape) > 1]
        is_cheap = count_elements(matrices) <= _MAX_CLASS_FRACTION * count_elements(self._model.weights)
        return others if len(faulty_layers) > 1 and is_cheap else []

    def _get_kept_flags(self, layer: keras.Layer) -> list[bool]:
        return [sublayer in self.kept for sublayer in tree.get_paths(layer)]

    def _keep_layers(self, layers: Iterable[keras.Layer], reason: FaultKind) -> None:
        self.kept.update(dict.fromkeys(list(filter(self._is_narrow, layers)), reason))

    def _release_layers(self, best_trial: Trial) -> Trial:
        """Bisects the model's sublayers, and removes from `kept` each group without which no fault returns."""
        groups = collections.deque(_split_in_half(tree.get_children(self._model)))
        for _ in range(_MAX_RELEASE_TRIALS):
            if not groups:
                break
            group = groups.popleft()
            released = {sublayer for layer in group for sublayer in tree.get_paths(layer)}
            remaining = {layer: reason for layer, reason in self.kept.items() if layer not in released}
            trial = self.run_trial(remaining)
            if trial.diagnosis.cause == "none" and not trial.faults:
                self.kept = remaining
                best_trial = trial
            else:
                groups += _split_in_half(group if len(group) > 1 else tree.get_children(group[0]))
        return best_trial


def count_elements(weights: Iterable[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _split_in_half(layers: list[keras.Layer]) -> list[list[keras.Layer]]:
    middle = len(layers) // 2
    return [half for half in (layers[:middle], layers[middle:]) if half]
