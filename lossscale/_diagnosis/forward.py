"""The second pass, which finds the layers whose forward computation is wrong in the model's policy.

Rounding errors accumulate over layers, and dropout draws other masks in another dtype, so two whole passes diverge
without any fault. Here each correct output is replaced by its float32 reference, so every layer is judged on correct
inputs. A wrong output is passed on, to see whether it reaches the model's outputs.
"""

import dataclasses
from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

from lossscale._diagnosis import tensors
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.inputs import DiagnosisInputs
from lossscale._diagnosis.recording import Boundary, Operation, Recorder, find_first_overflow
from lossscale._policies import tree

VALUE_PRESERVING_TYPES = (
    "Cast",
    "Identity",
    "Reshape",
    "ExpandDims",
    "Squeeze",
    "StridedSlice",
    "Shape",
    "_EagerConst",
)


class ForwardComparison(Recorder):
    """Compares each tensor at a layer's boundary with its reference. Unless `finds_all`, it stops at the first fault.

    Attributes:
        faults: the confirmed faults.
        suspects: by the id of a recorded tensor, the faults that count only if they propagate.
        forwarded: the outputs that are merely those of one of the layer's sublayers.
    """

    def __init__(self, inputs: DiagnosisInputs, references: dict[Boundary, tf.Tensor], finds_all: bool) -> None:
        super().__init__(inputs.model)
        self.references = references
        self.faults: list[Fault] = []
        self.suspects: dict[int, Fault] = {}
        self.forwarded: set[Boundary] = set()
        self.logit_producers: dict[keras.Layer, tuple[keras.Layer, ...]] = {}
        self._finds_all = finds_all
        self._uses_train_step = inputs.uses_train_step
        self._batch_ids = set(map(id, keras.tree.flatten(inputs.x)))

    def visit_tensor(self, boundary: Boundary, tensor: tf.Tensor) -> tf.Tensor:
        if (self.faults and not self._finds_all) or not tensor.shape.num_elements():
            return tensor
        if not self.is_computed(tensor):
            if not boundary.is_output:
                return tensor  # It is the batch, or an output that was already compared.
            if tree.get_children(boundary.layer):
                self.forwarded.add(boundary)
        reference = self.get_reference(boundary, tensor)
        fault, is_confirmed = self._compare_tensor(boundary, tensor, reference)
        is_replaceable = boundary.is_output and reference is not None
        if fault is None:
            if boundary.is_output and hasattr(tensor, "_keras_logits"):
                self.logit_producers[boundary.layer] = self._find_sublayer_producers(boundary.layer, tensor)
            return tensors.substitute_values(tensor, tf.cast(reference, tensor.dtype)) if is_replaceable else tensor
        fault = self._find_root_cause(self._attribute_fault(fault, boundary, tensor), tensor)
        # The model's output may hold a mask's -inf, which the loss will judge.
        is_masked = not tensors.is_finite(tensor) and not tensors.has_overflow(tensors.to_numpy(tensor))
        if is_confirmed or (boundary.is_model_output and not is_masked):
            self.faults.append(fault)
            if self._finds_all and is_replaceable:
                tensor = tensors.substitute_values(tensor, tf.cast(reference, tensor.dtype))
                if tensors.is_finite(tensor):
                    return tensor
        self.suspects[id(tensor)] = fault
        return tensor

    def get_reference(self, boundary: Boundary, tensor: tf.Tensor) -> tf.Tensor | None:
        reference = self.references.get(boundary)
        return reference if reference is not None and reference.shape == tensor.shape else None

    def find_producers(self, boundaries: Iterable[Boundary]) -> list[keras.Layer]:
        """Returns the innermost layers that produce these outputs, which float32 passes outward as the same objects."""
        producers = {id(t): boundary.layer for boundary, t in reversed(self.references.items()) if boundary.is_output}
        return list(dict.fromkeys(producers[id(self.references[b])] for b in boundaries if b in self.references))

    def find_upstream_producers(self, parent: keras.Layer | None, sources: Iterable[tf.Tensor]) -> list[keras.Layer]:
        """Returns the producers of those outputs of `parent`'s calls from which `sources` were computed."""
        source_ids = set[int]().union(*map(self.get_source_ids, sources))
        outputs = (b for b, t in self.tensors.items() if b.is_output and b.parent is parent and id(t) in source_ids)
        return self.find_producers(outputs)

    def is_batch(self, tensor: tf.Tensor) -> bool:
        preserves_values = all(operation.type in VALUE_PRESERVING_TYPES for operation in self.get_upstream(tensor))
        return preserves_values and not self._batch_ids.isdisjoint(self.get_source_ids(tensor))

    def _find_sublayer_producers(self, layer: keras.Layer, tensor: tf.Tensor) -> tuple[keras.Layer, ...]:
        if not self._finds_all or not tree.get_children(layer):
            return ()
        return tuple(self.find_upstream_producers(layer, [tensor]))

    def _attribute_fault(self, fault: Fault, boundary: Boundary, tensor: tf.Tensor) -> Fault:
        """Adds the producers, and moves a fault in the code of `train_step` from the layer that met it to the model."""
        if self._uses_train_step and fault.kind is not FaultKind.INPUT_OVERFLOW and not fault.is_from_batch:
            if fault.operation is not None:
                sources = tensors.get_float_tensors(fault.operation.inputs)
                is_in_step = fault.operation.layer is None
            else:
                sources = [tensor]
                is_in_step = boundary.parent is None and not boundary.is_output and not self._is_only_cast(tensor)
            if is_in_step:
                producers = tuple(self.find_upstream_producers(None, sources))
                return dataclasses.replace(fault, layer=self.model, is_in_step=True, producers=producers)
        return dataclasses.replace(fault, producers=self._find_sublayer_producers(fault.layer, tensor))

    def _is_only_cast(self, tensor: tf.Tensor) -> bool:
        return [operation.type for operation in self.get_upstream(tensor)] == ["Cast"]

    def _compare_tensor(
        self, boundary: Boundary, tensor: tf.Tensor, reference: tf.Tensor | None
    ) -> tuple[Fault | None, bool]:
        """Returns the fault of `tensor`, and whether that counts even if the model's outputs are correct."""
        values = tensors.to_numpy(tensor)
        expected = None if reference is None else tensors.to_numpy(reference)
        layer = boundary.layer if boundary.is_output else boundary.parent or boundary.layer
        if not np.isfinite(values).all():
            return self._describe_nonfinite(boundary, tensor, expected, layer)
        if expected is None or not np.isfinite(expected).all():
            return None, False
        if not boundary.is_output and self.is_batch(tensor) and tensors.has_rounded_integers(values, expected):
            return Fault(layer, FaultKind.INEXACT, magnitude=tensors.get_max_abs(reference), is_from_batch=True), False
        difference = tensors.Difference(values, expected)
        has_wrong_column = difference.has_wrong_column()
        if not (has_wrong_column or difference.is_large_anywhere(False) or difference.is_widespread(False)):
            return None, False
        upstream = self.get_upstream(tensor)
        is_random = any(operation.is_random for operation in upstream)
        has_wrong_column = has_wrong_column and not is_random
        is_large = has_wrong_column or difference.is_large_anywhere(is_random)
        if is_large and (operation := find_first_overflow(upstream, includes_negative=False)):
            layer = _get_executing_layer(operation, layer)
            return Fault(layer, FaultKind.HIDDEN_OVERFLOW, operation, difference.relative_error), True
        if not boundary.is_output and self._is_only_cast(tensor):
            layer = boundary.layer  # It narrowed its own input.
        fault = Fault(layer, FaultKind.INEXACT, magnitude=difference.relative_error)
        if has_wrong_column and boundary.is_output and isinstance(layer, keras.layers.Normalization):
            return fault, True  # A column is an input feature, whose loss barely shows in an untrained model's outputs.
        return (fault if difference.is_widespread(is_random) else None), False

    def _describe_nonfinite(
        self, boundary: Boundary, tensor: tf.Tensor, expected: np.ndarray | None, layer: keras.Layer
    ) -> tuple[Fault, bool]:
        values = tensors.to_numpy(tensor)
        operation = find_first_overflow(self.get_upstream(tensor), includes_negative=True)
        fault = Fault(_get_executing_layer(operation, layer), FaultKind.NONFINITE, operation)
        if expected is not None:
            fault.magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        if operation and operation.type == "Cast" and isinstance(operation.inputs[0], tf.Tensor):
            fault.magnitude = tensors.ExponentHistogram().add_tensor(operation.inputs[0]).largest
            fault.is_from_batch = self.is_batch(operation.inputs[0])
            if not boundary.is_output and operation.outputs[0] is tensor:
                fault.layer = boundary.layer
                fault.kind = FaultKind.INPUT_OVERFLOW
        if expected is not None and not np.isfinite(expected[~np.isfinite(values)]).any():
            return dataclasses.replace(fault, kind=FaultKind.NONFINITE_IN_FLOAT32), False
        return fault, tensors.has_overflow(values)

    def _find_root_cause(self, fault: Fault, tensor: tf.Tensor) -> Fault:
        """Returns the earlier suspect from which `fault` follows, or else `fault`."""
        starts = [tensor] if fault.operation is None else tensors.get_float_tensors(fault.operation.inputs)
        source_ids = set[int]().union(*map(self.get_source_ids, starts))
        causes = [suspect for tensor_id, suspect in self.suspects.items() if tensor_id in source_ids]
        if fault.operation is not None and all(map(tensors.is_finite, starts)):
            # A mask's -inf was gone by then, unless this fault is that same -inf.
            inexact_causes = [cause for cause in causes if cause.kind is FaultKind.INEXACT]
            causes = [other for other in self.suspects.values() if other.operation is fault.operation] + inexact_causes
        return causes[0] if causes else fault


def _get_executing_layer(operation: Operation | None, default: keras.Layer) -> keras.Layer:
    return default if operation is None or operation.layer is None else operation.layer
