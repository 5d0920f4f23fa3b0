"""The loop over a Keras optimizer's `update_step`, in which small variables of one shape are updated as one."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _private, _variables
from lossscale._gradients import Gradient
from lossscale._step import compile, layout
from lossscale._step.plan import Plan
from lossscale._variables import Variable

# Their rules treat each element by itself. Lamb, Adafactor and Muon look at whole variables.
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD")

# With fewer variables in a stack, nothing is gained.
_MIN_STACK_SIZE = 4


def find_stackable(optimizer: Any, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> list[list[int]]:
    """Returns groups of indices of variables that can be updated together."""
    is_elementwise = type(optimizer) in [getattr(keras.optimizers, name) for name in _ELEMENTWISE]
    if (
        not is_elementwise
        or not _private.keras.has_slot_lists(optimizer)
        or len(set(map(id, variables))) < len(variables)
    ):
        return []
    positions_by_shape = defaultdict(list)
    for i, gradient in enumerate(gradients):
        if (size := layout.get_dense_size(gradient)) is not None and size <= layout.SMALL:
            positions_by_shape[tuple(gradient.shape), gradient.dtype].append(i)
    return [positions for positions in positions_by_shape.values() if len(positions) >= _MIN_STACK_SIZE]


@dataclasses.dataclass(frozen=True)
class Updates:
    """Replaces Keras's update loop on one copy of the variables."""

    optimizer: Any
    plan: Plan
    device: str

    def run(self, view: Any, gradients: Sequence[Gradient], variables: Sequence[Variable], learning_rate: Any) -> None:
        def update_individually(positions: Sequence[int]) -> None:
            for i in positions:
                view.update_step(gradients[i], _variables.get_tf_variable(variables[i]), learning_rate)

        stacks = find_stackable(self.optimizer, gradients, variables) if self.plan.stacks else []
        for stack in stacks:
            _update_stack(view, [gradients[i] for i in stack], [variables[i] for i in stack], learning_rate)
        unstacked = sorted(set(range(len(gradients))).difference(*stacks))
        large = [i for i in unstacked if self._is_compiled(gradients[i])]
        if large:
            traced = compile.create_function(lambda: update_individually(large), compiled=True).get_concrete_function()
            compile.Program(traced, self.device, compiled=True)()
        update_individually(sorted(set(unstacked).difference(large)))

    def _is_compiled(self, gradient: Gradient) -> bool:
        size = layout.get_dense_size(gradient)
        return self.plan.run == "split" and size is not None and size >= self.plan.min_compiled_size


def _update_stack(view: Any, gradients: Sequence[tf.Tensor], variables: Sequence[Variable], learning_rate: Any) -> None:
    """Runs `update_step` once for variables of one shape."""
    (stacked_view, slots), weights = _private.keras.create_stacked_view(view, variables, Stack), Stack(variables)
    stacked_view.update_step(tf.stack(gradients), weights, learning_rate)
    for stack in [weights, *slots]:
        stack.commit()


def _create_operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda self, other: function(self.value, other), lambda self, other: function(other, self.value)


class Stack:
    """A proxy for stacked variables in an update rule. It reads them on first use, and `commit` writes them."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = variables
        self._value: tf.Tensor | None = None
        self._changed = False

    @property
    def dtype(self) -> tf.DType:
        return _variables.get_dtype(self._variables[0])

    @property
    def shape(self) -> tf.TensorShape:
        return self.value.shape

    @property
    def value(self) -> tf.Tensor:
        if self._value is None:
            self._value = tf.stack([tf.convert_to_tensor(_variables.get_tf_variable(v)) for v in self._variables])
        return self._value

    def assign(self, value: Any) -> None:
        self._value, self._changed = tf.cast(value, self.dtype), True

    def assign_add(self, value: Any) -> None:
        self.assign(self.value + tf.cast(value, self.dtype))

    def assign_sub(self, value: Any) -> None:
        self.assign(self.value - tf.cast(value, self.dtype))

    def commit(self) -> None:
        if self._changed:
            for variable, value in zip(self._variables, tf.unstack(self._value, len(self._variables)), strict=True):
                _variables.get_tf_variable(variable).assign(value, read_value=False)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype)

    __add__, __radd__ = _create_operators(operator.add)
    __sub__, __rsub__ = _create_operators(operator.sub)
    __mul__, __rmul__ = _create_operators(operator.mul)
    __truediv__, __rtruediv__ = _create_operators(operator.truediv)
