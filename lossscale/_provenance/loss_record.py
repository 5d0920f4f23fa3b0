"""The latest scaled loss in variables, for gradients that reach the step from another function."""

import collections
import math
from collections.abc import Sequence

import tensorflow as tf

from lossscale import _gradients, _private, _replicas, _variables
from lossscale._counters import StepCounters
from lossscale._gradients import Gradient
from lossscale._provenance import fingerprints
from lossscale._variables import Variable

_ASSIGNMENTS = "_lossscale_record_assignments"
_HISTORY_LENGTH = 64


def sum_losses(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a float32 scalar that is finite only if all `losses` are."""
    real_parts = [part for loss in losses for part in _gradients.split_complex(loss)]
    wide_parts = [_gradients.cast(part, tf.float32) for part in real_parts]
    scalars = [part if part.shape.rank == 0 else tf.reduce_sum(part) for part in wide_parts]
    return scalars[0] if len(scalars) == 1 else tf.add_n(scalars)


class LossRecord:
    """The scale of the latest loss, the step count at that time, and the sum of the losses since the last step."""

    def __init__(self, counters: StepCounters) -> None:
        self._counters = counters
        self._scale = _variables.create_variable("latest_loss_scale", 1.0, "float32").value
        self._step_count = _variables.create_variable("latest_loss_at_step", -1, "int64").value
        self._loss_sum = _variables.create_variable("pending_loss_sum", 0.0, "float32").value
        self._table = _variables.create_variable("pending_gradients", fingerprints.EMPTY_TABLE, "float32").value
        # For recent eager steps: the serial of a tensor from that time, which is the scale before the step.
        self._history: collections.deque[tf.Tensor] = collections.deque(maxlen=_HISTORY_LENGTH)

    @property
    def variables(self) -> list[Variable]:
        return [self._scale, self._step_count, self._loss_sum, self._table]

    def write_loss(self, scale: tf.Tensor, losses: Sequence[tf.Tensor]) -> None:
        is_in_xla = _private.tensorflow.is_in_xla()
        step_count = _variables.get_tf_variable(self._counters.steps).read_value()
        for variable, value in ((self._scale, scale), (self._step_count, step_count)):
            self._assign_cancelably(variable, value, variable.read_value() if is_in_xla else None)
        if losses:
            old_sum = self._loss_sum.read_value()
            self._assign_cancelably(self._loss_sum, old_sum + sum_losses(losses), old_sum)

    def write_gradients(self, gradients: Sequence[Gradient], scale: tf.Tensor) -> None:
        table = self._table.read_value()
        fingerprint = fingerprints.compute_fingerprint(gradients)
        self._assign_cancelably(self._table, fingerprints.append_row(table, scale, fingerprint), table)

    def pop_scale(self, gradients: Sequence[Gradient]) -> tf.Tensor:
        """Returns the scale of `gradients` if they are recognized, and otherwise that of the latest loss."""
        fingerprint = fingerprints.compute_argument_fingerprint(gradients)
        scale, table = fingerprints.pop_scale(self._table.read_value(), fingerprint, self.read_scale())
        _replicas.assign_own_copy(self._table, table)
        return scale

    def _assign_cancelably(self, variable: tf.Variable, value: tf.Tensor, old_value: tf.Tensor | None) -> None:
        is_cross_replica = tf.distribute.has_strategy() and not _replicas.is_in_replica()
        if tf.executing_eagerly() or old_value is None or is_cross_replica:
            _replicas.assign_own_copy(variable, value)
            return
        operation = tf.raw_ops.AssignVariableOp(resource=_variables.get_current_copy(variable).handle, value=value)
        assignments = _private.graphs.get_attributes(operation.graph).setdefault(_ASSIGNMENTS, {})
        assignments.setdefault(id(self), []).append((operation, old_value))

    def read_loss_sum(self) -> tf.Tensor:
        return self._loss_sum.read_value()

    def read_scale(self) -> tf.Tensor:
        return self._scale.read_value()

    def is_unused(self, variables: Sequence[Variable]) -> tf.Tensor:
        """Returns whether no step on `variables` has used the latest loss yet."""
        counts = self._step_count, self._counters.get_last_step(variables), self._counters.steps
        scaled_at, last_step, now = (_variables.get_tf_variable(count).read_value() for count in counts)
        return (scaled_at >= 0) & ((last_step <= scaled_at) | (last_step > now))  # A checkpoint can set `now` back.

    def find_earlier_scale(self, gradient: Gradient) -> tf.Tensor | None:
        """Returns the scale at the time that an eager `gradient` was created, if a step has been taken since."""
        serial = _private.tensorflow.get_serial(_gradients.get_values(gradient))
        return next((scale for scale in self._history if _private.tensorflow.get_serial(scale) > serial), None)

    def remember_scale(self, scale: tf.Tensor) -> None:
        """Call it before an eager step, with a new read of the scale."""
        self._history.append(scale)

    def finish_step(self, variables: Sequence[Variable], is_self_contained: bool) -> None:
        """Marks the latest loss as used.

        Args:
            variables: the variables of the step.
            is_self_contained: whether all losses of the step were scaled in the same trace. Their assignments are then
                canceled, so that they cost no kernel.
        """
        graph = _variables.get_current_graph()
        assignments = (
            None if graph is None else _private.graphs.get_attributes(graph).get(_ASSIGNMENTS, {}).get(id(self))
        )
        cancels = is_self_contained and assignments is not None
        if cancels:
            while assignments:
                _private.graphs.replace_assigned_value(*assignments.pop())
        else:
            if assignments:
                assignments.clear()
            _replicas.assign_own_copy(self._loss_sum, tf.constant(0.0))
        if not (cancels and _private.tensorflow.is_in_xla()):
            step_count = _variables.get_tf_variable(self._counters.steps).read_value()
            _replicas.assign_own_copy(_variables.get_tf_variable(self._counters.get_last_step(variables)), step_count)


def require_condition(
    condition: tf.Tensor, message: str, gradients: list[Gradient], scale: tf.Tensor, can_skip: bool
) -> tuple[list[Gradient], tf.Tensor]:
    """Raises unless `condition` holds at run time. XLA drops assertions, so there the gradients become NaN."""
    if tf.executing_eagerly():
        if not condition:
            raise ValueError(message)
        return gradients, scale
    if _private.tensorflow.is_in_xla() and can_skip:
        factor = tf.where(condition, 1.0, math.nan)
        return [_gradients.multiply(gradient, factor) for gradient in gradients], scale
    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return gradients, tf.identity(scale)
