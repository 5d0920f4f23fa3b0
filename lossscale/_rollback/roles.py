"""Classifies the variables that a forward pass writes."""

import enum
import inspect

import keras
import tensorflow as tf

from lossscale import _variables

_SEED_NAMES = ("seed_generator_state", "StateVar")

# Older Keras releases create a metric's variables like any others, so only their names identify them.
_HAS_METRIC_SYNCHRONIZATION = "on_read" in inspect.getsource(keras.metrics.Metric.add_variable)
_METRIC_NAMES = ("total", "count", "sum", "true_positives", "true_negatives", "false_positives", "false_negatives")


class Role(enum.Enum):
    STATE = enum.auto()  # Restored if the step is skipped.
    LOSS_TOTAL = enum.auto()  # Of a loss tracker. Restored if the loss is not finite.
    LOSS_COUNT = enum.auto()
    IGNORED = enum.auto()  # Seeds, other metrics, and the state of the wrapper and its inner optimizer.


def split_name(variable: tf.Variable) -> tuple[str, str]:
    """Returns the name scope and the base name of `variable`."""
    scope, _, name = variable.name.removesuffix(":0").rpartition("/")
    return scope, name


def get_role(variable: tf.Variable) -> Role:
    scope, name = split_name(variable)
    is_supported = variable.shape.is_fully_defined() and (variable.dtype.is_numeric or variable.dtype.is_bool)
    if not is_supported or _variables.is_internal(variable) or name.startswith(_SEED_NAMES):
        return Role.IGNORED
    if not _is_metric(variable, name):
        return Role.STATE
    if scope.endswith("loss") and variable.dtype.is_floating:
        return {"total": Role.LOSS_TOTAL, "count": Role.LOSS_COUNT}.get(name, Role.IGNORED)
    return Role.IGNORED


def is_metric_state(variable: tf.Variable) -> bool:
    """Returns whether `variable` is a metric's, with a shape and dtype that a select can restore."""
    is_supported = variable.shape.is_fully_defined() and (variable.dtype.is_floating or variable.dtype.is_integer)
    return is_supported and not _variables.is_internal(variable) and _is_metric(variable, split_name(variable)[1])


def _is_metric(variable: tf.Variable, name: str) -> bool:
    if variable.synchronization == tf.VariableSynchronization.ON_READ:
        return bool(variable.aggregation == tf.VariableAggregation.SUM)
    return not _HAS_METRIC_SYNCHRONIZATION and name in _METRIC_NAMES
