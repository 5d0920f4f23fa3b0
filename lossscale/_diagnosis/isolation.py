"""Runs a model without changing it."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale import _variables
from lossscale._policies import tree
from lossscale._private import eager, functions


class _ReadOnlyScope(keras.StatelessScope):
    """Buffers writes to Keras variables, and drops those to trainable ones, which must stay differentiable."""

    def __init__(self, model: keras.Layer) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        for weight in model.trainable_weights:
            if weight.regularizer is not None:  # Keras looks a regularized weight up in the scope only.
                super().add_update((weight, _variables.get_tf_variable(weight)))

    def add_update(self, update: tuple[Any, Any]) -> None:
        if not update[0].trainable:
            super().add_update(update)


def _get_attribute_values(model: keras.Layer) -> list[Any]:
    return [value for layer in tree.get_paths(model) for value in tree.iter_attribute_values(layer)]


def _find_variables(model: keras.Layer, attribute_values: list[Any]) -> list[tf.Variable]:
    """Returns each copy of each variable that the model can reach, also of those that Keras does not track."""
    variables: list[Any] = [*model.variables, tf.random.get_global_generator().state]
    for value in attribute_values:
        if isinstance(value, tf.Variable):
            variables.append(value)
        elif isinstance(value, tf.random.Generator):
            variables.append(value.state)
        elif isinstance(value, tf.Module) and not isinstance(value, keras.optimizers.Optimizer):
            variables += value.variables
    tf_variables = [v for v in map(_variables.get_tf_variable, variables) if isinstance(v, tf.Variable)]
    return [copy for variable in tf_variables for copy in _variables.get_copies(variable)]


@contextlib.contextmanager
def restore_variables(model: keras.Layer, includes_trainable: bool = False) -> Iterator[list[Any]]:
    """Inlines `tf.function`s, and restores variables and TensorFlow's seeds on exit. Yields the layers' attributes."""
    attribute_values = _get_attribute_values(model)
    with contextlib.ExitStack() as rollback:
        for variable in _find_variables(model, attribute_values):
            if includes_trainable or not variable.trainable:
                rollback.callback(variable.assign, variable.read_value())
        is_xla = bool(getattr(model, "compiled", False) and model.jit_compile)
        rollback.enter_context(functions.inline_functions(is_xla))
        rollback.enter_context(eager.isolate_operation_seeds())
        yield attribute_values


@contextlib.contextmanager
def isolate_model(model: keras.Layer, includes_trainable: bool = False) -> Iterator[None]:
    """Like `restore_variables`. It also discards all writes to Keras variables, and restores Python's generators."""
    with restore_variables(model, includes_trainable) as attribute_values, contextlib.ExitStack() as rollback:
        rollback.callback(random.setstate, random.getstate())
        rollback.callback(np.random.set_state, np.random.get_state())
        for value in attribute_values:
            if isinstance(value, np.random.Generator):
                rollback.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                rollback.callback(value.set_state, value.get_state())
            elif type(value) is random.Random:
                rollback.callback(value.setstate, value.getstate())
        rollback.callback(_initialize_new_variables, model)
        with _ReadOnlyScope(model):
            yield


def _initialize_new_variables(model: keras.Layer) -> None:
    """Creates the variables that were requested in a stateless scope, such as a metric's, in the model's strategy."""
    strategy = getattr(model, "distribute_strategy", tf.distribute.get_strategy())
    is_current = strategy is tf.distribute.get_strategy()
    with contextlib.nullcontext() if is_current else strategy.scope(), keras.StatelessScope():
        pass  # Leaving a stateless scope initializes them.
