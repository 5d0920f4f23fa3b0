"""Keeps a batch with a non-finite loss out of the metrics of a traced `fit`.

Keras updates most metrics after the step. So the graph is edited once `train_step` has been traced to its end.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from lossscale import _private
from lossscale._rollback import roles, traced, watch

_STEPS = "_lossscale_metric_steps"


class _TracedStep(NamedTuple):
    operation_count: int  # Of the graph, at the end of the step.
    get_loss: Callable[[], tf.Tensor]


def register_step(get_loss: Callable[[], tf.Tensor]) -> None:
    """Restores the metrics of the `train_step` that is being traced, if any, unless the loss is finite.

    Args:
        get_loss: returns the loss of all replicas. It is only called if there is a metric to restore.
    """
    if not _private.keras.is_tracing_fit():
        return
    graph = tf.compat.v1.get_default_graph()
    attributes = _private.graphs.get_attributes(graph)
    if _STEPS not in attributes:
        _private.graphs.call_before_return(graph, lambda: _restore_metrics(graph, attributes.pop(_STEPS)))
    attributes.setdefault(_STEPS, []).append(_TracedStep(_private.graphs.count_operations(graph), get_loss))


def _restore_metrics(graph: tf.Graph, steps: Sequence[_TracedStep]) -> None:
    operations = graph.get_operations()
    last_writes = {
        id(handle): (operation, handle, copy)
        for operation, handle, variable, copy in traced.find_writes(graph, operations)
        if roles.is_metric_state(variable) and watch.find_watch(variable) is None  # The step restores watched ones.
    }
    if not last_writes:
        return
    loss_finite = functools.reduce(tf.logical_and, [tf.math.is_finite(step.get_loss()) for step in steps])
    step_end = operations[steps[-1].operation_count - 1]
    for write, handle, copy in last_writes.values():
        _restore_copy(handle, copy, max(write, step_end, key=_private.tensorflow.get_serial), loss_finite)


def _restore_copy(handle: tf.Tensor, copy: tf.Variable, last_operation: tf.Operation, loss_finite: tf.Tensor) -> None:
    """Restores `copy` after `last_operation`, unless `loss_finite`. Later uses, such as the logs, see the result.

    A count of 0 would read as a mean of 0, so between batches the count is NaN until the first finite loss.
    """
    get_serial, graphs = _private.tensorflow.get_serial, _private.graphs
    uses = list(handle.consumers())
    earlier = [op for op in uses if get_serial(op) <= get_serial(last_operation)]
    later = [op for op in uses if get_serial(op) > get_serial(last_operation)]
    with _private.tensorflow.pause_recording(), tf.control_dependencies(None), tf.device(uses[0].device or None):
        old_value = graphs.insert_read(handle, copy, after=[], before=earlier)
        if roles.split_name(copy)[1] == "count" and copy.dtype.is_floating:
            cleared = tf.where(tf.math.is_nan(old_value), tf.zeros([], copy.dtype), old_value)
            graphs.insert_assignment(handle, cleared, before=earlier)
            old_value = tf.where(tf.equal(old_value, 0), tf.constant(math.nan, copy.dtype), old_value)
        value = graphs.insert_read(handle, copy, after=earlier, before=[])
        graphs.insert_assignment(handle, tf.where(loss_finite, value, old_value), before=later)
