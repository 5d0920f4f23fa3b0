"""Records one pass: the tensors at the boundaries of layers, and the operations that computed each."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from lossscale._diagnosis import tensors
from lossscale._policies import tree
from lossscale._private import eager

_RANDOM_OPERATION_WORDS = ("Random", "TruncatedNormal", "Multinomial", "Dropout", "CudnnRNN")


@dataclasses.dataclass(frozen=True)
class Boundary:
    """Identifies an input or output of one call of a layer, in the same way in every pass.

    Attributes:
        parent: the calling layer, or None if the step itself made the call.
    """

    layer: keras.Layer
    parent: keras.Layer | None
    is_output: bool
    call_number: int
    index: int

    @property
    def is_model_output(self) -> bool:
        return self.is_output and self.parent is None


@dataclasses.dataclass
class Operation:
    """An executed operation. `layer` is None for the code of the loss or of `train_step`."""

    index: int
    type: str
    inputs: list[Any]
    outputs: list[Any]
    layer: keras.Layer | None

    @property
    def is_random(self) -> bool:
        return any(word in self.type for word in _RANDOM_OPERATION_WORDS)


class Recorder:
    """Records every float tensor that enters or leaves a layer, in order. A subclass may substitute it.

    Attributes:
        failed_layer: the innermost layer whose `call` raised an exception.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.tensors: dict[Boundary, tf.Tensor] = {}
        self.operations: list[Operation] = []
        self.failed_layer: keras.Layer | None = None
        self._call_stack: list[keras.Layer] = []
        self._call_counts: collections.Counter[keras.Layer] = collections.Counter()
        self._producers: dict[int, Operation] = {}  # By the id of a tensor, which its operation keeps alive.
        self._is_visiting = False

    def visit_tensor(self, boundary: Boundary, tensor: tf.Tensor) -> tf.Tensor:
        return tensor

    @contextlib.contextmanager
    def record_pass(self, includes_operations: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as rollback:
            for layer in tree.get_paths(self.model):
                attributes = vars(layer)
                if "call" in attributes:
                    rollback.callback(attributes.__setitem__, "call", attributes["call"])
                else:
                    rollback.callback(attributes.pop, "call", None)
                attributes["call"] = self._wrap_call(layer, layer.call)
            if includes_operations:
                rollback.enter_context(eager.observe_operations(self._record_operation))
            yield

    def get_model_outputs(self) -> dict[Boundary, tf.Tensor]:
        """Returns the outputs of the model, or in a custom `train_step` those of the layers that it calls."""
        return {boundary: tensor for boundary, tensor in self.tensors.items() if boundary.is_model_output}

    def is_computed(self, tensor: tf.Tensor) -> bool:
        """Returns False for the batch, and for a tensor that `visit_tensor` substituted."""
        return id(tensor) in self._producers

    def get_upstream(self, tensor: tf.Tensor) -> list[Operation]:
        """Returns the operations that computed `tensor` in order, starting at the batch or at substituted tensors."""
        operations: dict[int, Operation] = {}
        pending = [tensor]
        while pending:
            producer = self._producers.get(id(pending.pop()))
            if producer is not None and producer.index not in operations:
                operations[producer.index] = producer
                pending += producer.inputs
        return [operations[index] for index in sorted(operations)]

    def get_source_ids(self, tensor: tf.Tensor) -> set[int]:
        """Returns the ids of `tensor` and of the inputs of its upstream operations."""
        return {id(tensor), *(id(source) for operation in self.get_upstream(tensor) for source in operation.inputs)}

    @property
    def _current_layer(self) -> keras.Layer | None:
        return self._call_stack[-1] if self._call_stack else None

    def _record_operation(self, operation_type: str, inputs: Any, outputs: Any) -> None:
        if self._is_visiting or not tf.executing_eagerly():
            return
        index = len(self.operations)
        operation = Operation(index, operation_type, list(inputs), list(outputs or ()), self._current_layer)
        self.operations.append(operation)
        self._producers.update(dict.fromkeys(map(id, operation.outputs), operation))

    def _wrap_call(self, layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def record_call(*args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():  # Keras is inferring shapes.
                return call(*args, **kwargs)
            self._call_counts[layer] += 1
            boundary = Boundary(layer, self._current_layer, False, self._call_counts[layer], 0)
            args, kwargs = self._visit_structure(boundary, (args, kwargs))
            self._call_stack.append(layer)
            try:
                outputs = call(*args, **kwargs)
            except Exception:
                if self.failed_layer is None:
                    self.failed_layer = layer
                raise
            finally:
                self._call_stack.pop()
            return self._visit_structure(dataclasses.replace(boundary, is_output=True), outputs)

        return record_call

    def _visit_structure(self, first_boundary: Boundary, structure: Any) -> Any:
        leaves = keras.tree.flatten(structure)
        substitutes: dict[int, tf.Tensor] = {}
        self._is_visiting = True
        try:
            for index, leaf in enumerate(leaves):
                if tensors.is_float_tensor(leaf) and id(leaf) not in substitutes:  # Aliases stay aliases.
                    boundary = dataclasses.replace(first_boundary, index=index)
                    substitutes[id(leaf)] = self.visit_tensor(boundary, leaf)
                    self.tensors[boundary] = substitutes[id(leaf)]
        finally:
            self._is_visiting = False
        if all(substitutes.get(id(leaf), leaf) is leaf for leaf in leaves):
            return structure
        return keras.tree.map_structure(lambda leaf: substitutes.get(id(leaf), leaf), structure)


def find_first_overflow(operations: list[Operation], includes_negative: bool) -> Operation | None:
    """Returns the first operation with a NaN or +inf output, or else with `includes_negative` the first with -inf."""
    first_negative = None
    for operation in operations:
        for values in map(tensors.to_numpy, filter(tensors.is_float_tensor, operation.outputs)):
            if tensors.has_overflow(values):
                return operation
            if includes_negative and first_negative is None and values.min(initial=0) == -float("inf"):
                first_negative = operation
    return first_negative
