"""The tape's retry decision and its update of the scale, which are equal on all replicas."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lossscale import _private, _replicas, _variables
from lossscale._step import compile, reduce
from lossscale._step.plan import Plan
from lossscale.scales import LossScale

# Unless `min_scale` was set, a tape tries scales down to float16's smallest normal number.
_LOWEST_SCALE = 2.0**-14


class Retry:
    """Scalar arithmetic of the tape. On a GPU each operation would be a launch, so the plan compiles it."""

    def __init__(self, loss_scale: LossScale, plan: Plan, device: str, programs: dict[str, compile.Program]) -> None:
        self._loss_scale, self._plan, self._device = loss_scale, plan, device
        self._programs = programs  # What eager tapes have compiled for this scale.
        self._lower_bound = loss_scale.min_scale
        if not loss_scale._has_floor:
            self._lower_bound = min(loss_scale.min_scale, _LOWEST_SCALE)

    def should_retry(self, finite: tf.Tensor, loss_finite: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly() and tf.distribute.has_strategy():
            # Eager replicas retry in step. Traced ones each retry alone, which gives the same gradients and keeps
            # collectives out of the loop, where they could hang.
            flags = tf.cast(~tf.stack([finite, loss_finite]), tf.float32)
            finite, loss_finite = tf.unstack(tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", flags), 0))
        lower_bound = self._lower_bound

        def should_retry(finite: tf.Tensor, loss_finite: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
            return ~finite & loss_finite & (scale > lower_bound)

        return self._run_function(f"again {lower_bound}", should_retry, self._device, finite, loss_finite, scale)

    def lower_scale(self, scale: tf.Tensor) -> tf.Tensor:
        return tf.maximum(scale * self._loss_scale.backoff, self._lower_bound)

    def update_loss_scale(self, outcome: list[tf.Tensor], counts_as_step: bool) -> tf.Tensor:
        """Moves the scale, and returns whether all replicas have finite gradients.

        Args:
            outcome: the first scale and the last, the peak, and whether the gradients and the loss were finite.
            counts: whether this is the tape's first backward pass, which counts as a step.
        """
        with _private.tensorflow.pause_recording():
            if not tf.distribute.has_strategy():
                return self._update_state(counts_as_step, outcome) if self._loss_scale.state else outcome[3]
            context = tf.distribute.get_replica_context()
            count, replica = context.num_replicas_in_sync, context.replica_id_in_sync_group
            table = self._run_function(
                f"table of {count}", functools.partial(_create_table, count), self._device, outcome, replica
            )
            if _replicas.supports_merge_call():
                return context.merge_call(
                    lambda _, tables: self._update_all_replicas(counts_as_step, tables), args=(table,)
                )
            return self._update_all_replicas(counts_as_step, table)

    def _update_all_replicas(self, counts_as_step: bool, tables: Any) -> tf.Tensor:
        replicas, results = reduce.get_reducer(), []
        (total,) = replicas.all_reduce([tables], None)
        if not self._loss_scale.state:
            return tf.reduce_min(replicas.select_first_copy(total)[:, 2]) > 0
        copies = replicas.create_copy_contexts(self._loss_scale.state["scale"])
        for index, copy in enumerate(copies):
            table = replicas.select_replica(total, index) if len(copies) > 1 else replicas.select_first_copy(total)
            with copy:
                results.append(self._update_state(counts_as_step, table))
        return _variables.add_control_dependencies(results, results[0])

    def _update_state(self, counts_as_step: bool, outcomes: Any) -> tf.Tensor:
        """Updates the scale from `outcomes`: the table of all replicas, or the list of a single replica."""
        loss_scale = self._loss_scale

        def update_state(outcomes: Any) -> tf.Tensor:
            table = _create_row(outcomes)[None] if isinstance(outcomes, list) else outcomes
            lowest = tf.reduce_min(table, 0)
            finite, loss_finite, at_first_try = tf.unstack(lowest[2:] > 0)

            def assign_state() -> tf.Tensor:
                old = _variables.read_values(loss_scale.state)
                # Only a try that succeeds takes the scale below a floor that the user did not set.
                scale = tf.where(
                    finite, lowest[0], tf.maximum(lowest[0], tf.minimum(old["scale"], loss_scale.min_scale))
                )
                new = _select_state(at_first_try, old, loss_scale.retried_state(old, scale))
                if counts_as_step:
                    new = _select_state(
                        finite, {**new, **loss_scale.next_state(new, finite, tf.reduce_max(table[:, 1]))}, new
                    )
                return _variables.add_control_dependencies(
                    _variables.assign_values(loss_scale.state, _select_state(loss_finite, new, old)), finite
                )

            # A v1 graph does not order two calls, so a later one writes only if it has to.
            return (
                assign_state() if counts_as_step else tf.cond(at_first_try, lambda: tf.identity(finite), assign_state)
            )

        name = f"move {counts_as_step} {getattr(outcomes, 'shape', None)} {loss_scale!r} {loss_scale.min_scale}"
        return self._run_function(
            name, update_state, _variables.get_tf_variable(loss_scale.state["scale"]).device, outcomes
        )

    def _run_function(self, name: str, function: Callable[..., tf.Tensor], device: str, *arguments: Any) -> tf.Tensor:
        if self._plan.run != "compiled":
            return function(*arguments)
        programs = self._programs if tf.executing_eagerly() else {}
        if (key := f"{name} {device}") not in programs:
            traced = compile.create_function(function, compiled=True).get_concrete_function(
                *compile.get_specs(arguments)
            )
            programs[key] = compile.Program(traced, device, compiled=True)
        return programs[key](*arguments)


def _create_row(outcome: list[tf.Tensor]) -> tf.Tensor:
    start, scale, max_magnitude, finite, loss_finite = outcome
    max_magnitude = tf.where(finite, tf.minimum(max_magnitude, tf.float32.max), 0.0)
    return tf.concat([[scale, max_magnitude], tf.cast([finite, loss_finite, finite & (scale >= start)], tf.float32)], 0)


def _create_table(count: int, outcome: list[tf.Tensor], replica: tf.Tensor) -> tf.Tensor:
    """Returns this replica's row among zeros, so that a sum over the replicas gives every row."""
    return tf.one_hot(replica, count)[:, None] * _create_row(outcome)


def _select_state(condition: tf.Tensor, if_true: _variables.State, if_false: _variables.State) -> _variables.State:
    return {name: tf.where(condition, if_true[name], if_false[name]) for name in if_false}
