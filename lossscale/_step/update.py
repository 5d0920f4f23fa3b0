"""Applies or skips the update, by a branch or by a select between old and new values."""

from typing import Any

import tensorflow as tf

from lossscale import _gradients, _variables
from lossscale._step import check, stacks
from lossscale._step.prepare import Inputs, Step
from lossscale._step.reduce import MergeCall, OneDevice


def apply_or_skip(
    step: Step, replicas: OneDevice, inputs: Inputs, overflow_flags: tf.Tensor | None
) -> tuple[tf.Tensor, Any]:
    """Updates unless an overflow flag is set. Returns whether the update was kept, and the final flags."""
    if overflow_flags is None:
        return _variables.add_control_dependencies(_apply(step, replicas, inputs), tf.constant(True)), None
    if step.plan.skip == "branch" and not step.plan.inspects:
        return _apply_in_branch(step, replicas, inputs, overflow_flags), overflow_flags

    state = step.state.adapter.get_written_variables(step.variables)
    old_values = [variable.read_value() for variable in state]
    overflow_flags = _variables.add_control_dependencies(old_values, overflow_flags)
    if step.plan.skip == "branch":
        applied = _apply_in_branch(step, replicas, inputs, overflow_flags)
    else:
        _apply(step, replicas, inputs)
        # XLA merges kernels of one shape only if they share an input that is no scalar. So the verdict is read from
        # a vector, and all updates of one shape become one kernel, as do the counters.
        applied = ~tf.reduce_any(overflow_flags[None] & [[True], [False]], 1)[0]
    with _variables.depend_on(applied):
        pairs = [(variable.read_value(), old) for variable, old in zip(state, old_values)]
    if step.plan.inspects:
        is_finite = _gradients.is_within_bound
        corrupted = applied & tf.reduce_any([tf.reduce_any(is_finite(old) & ~is_finite(new)) for new, old in pairs])
        overflow_flags |= corrupted & [_variables.get_dtype(v) == tf.float16 for v in step.variables]
        applied &= ~corrupted
    writes = []
    for copy in replicas.create_copy_contexts(step.state.counters.steps):
        with copy:
            writes += [v.assign(tf.where(applied, *pair), read_value=False) for v, pair in zip(state, pairs)]
    return _variables.add_control_dependencies(writes, applied), overflow_flags


def _apply_in_branch(step: Step, replicas: OneDevice, inputs: Inputs, overflow_flags: tf.Tensor) -> tf.Tensor:
    finite = ~tf.reduce_any(overflow_flags)
    if tf.inside_function():
        # The skip branch writes nothing and neither gives a value, or XLA would copy every weight and slot.
        tf.cond(finite, lambda: (_apply(step, replicas, inputs), None)[1], lambda: None)
    elif not tf.executing_eagerly():  # A v1 graph runs only what is asked for.
        return tf.cond(
            finite,
            lambda: _variables.add_control_dependencies(_apply(step, replicas, inputs), tf.constant(True)),
            lambda: tf.constant(False),
        )
    elif finite:
        _apply(step, replicas, inputs)
    return finite


def _apply(step: Step, replicas: OneDevice, inputs: Inputs) -> Any:
    """Unscales and updates. Unscaling inside the branch lets XLA fuse it into the update."""
    adapter, variables = step.state.adapter, step.variables

    def unscale_buffers(sums: Any, divisor: tf.Tensor | None) -> list[Any]:
        return step.layout.unpack(check.unscale(step.layout, sums, divisor))

    if isinstance(replicas, MergeCall) and adapter.needs_each_replica:
        strategy = tf.distribute.get_strategy()
        results = strategy.extended.call_for_each_replica(
            lambda *local: adapter.apply_summed(unscale_buffers(*local), variables), (inputs.sums, inputs.divisor)
        )
        return strategy.experimental_local_results(results)
    gradients = unscale_buffers(replicas.select_first_copy(inputs.sums), replicas.select_replica(inputs.divisor, 0))
    if replicas.distributed:
        return adapter.apply_summed(gradients, variables)
    if step.plan.per_copy:
        updates = stacks.Updates(adapter.optimizer, step.plan, step.state.counters.device)
        return adapter.apply_to_one_copy(gradients, variables, inputs.rates, updates)
    return adapter.apply(gradients, variables)


def increment_if_applied(replicas: OneDevice, counter: tf.Variable, applied: tf.Tensor) -> tf.Tensor:
    """Adds 1 to `counter` if the step was applied, and returns `applied`."""
    increment, writes = tf.cast(applied, _variables.get_dtype(counter)), []
    for copy in replicas.create_copy_contexts(counter):
        with copy:
            writes.append(_variables.get_tf_variable(counter).assign_add(increment))
    return _variables.add_control_dependencies(writes, applied)
