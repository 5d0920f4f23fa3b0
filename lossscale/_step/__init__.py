"""The algorithm of a step, in order. It calls the other modules of this package, and none calls it."""

from collections.abc import Sequence

import tensorflow as tf

from lossscale import _gradients, _private, _replicas, _variables
from lossscale._gradients import Gradient
from lossscale._rollback import metrics, rollback, watch
from lossscale._step import check, compile, reduce, update
from lossscale._step.prepare import Inputs, Step


def run_step(
    step: Step,
    gradients: Sequence[Gradient],
    divisor: tf.Tensor | None,
    loss: tf.Tensor | None,
    global_step: tf.Variable,
) -> tf.Tensor:
    """In a replica context, applies the summed gradients on every copy or on none. Returns whether it applied them.

    Args:
        step: the static part of the step.
        gradients: this replica's gradients.
        divisor: the scale that `gradients` carry, or None if they are unscaled.
        loss: a scalar that is finite only if this replica's unscaled losses are, or None if they are unknown.
        global_step: a variable to increment if the step is applied, or None.
    """
    if loss is not None and step.state.strategy is not None:
        buffers, loss = step.layout.pack_with_loss(gradients, loss, step.plan.per_copy), None
    else:
        buffers = step.layout.pack(gradients)
    if not _replicas.supports_merge_call():
        return _reduce_and_apply(step, Inputs(buffers, divisor, [], [], loss), global_step)
    reduce.check_replicas_agree((_gradients.get_kinds(gradients), step.has_loss))
    return tf.distribute.get_replica_context().merge_call(
        lambda _, buffers, divisor: _reduce_and_apply(step, Inputs(buffers, divisor, [], [], None), global_step),
        args=(reduce.copy_per_replica(buffers), divisor),
    )


def _reduce_and_apply(step: Step, inputs: Inputs, global_step: tf.Variable) -> tf.Tensor:
    state, replicas = step.state, reduce.get_reducer()

    # 1. All-reduce. Every copy of the variables gets the same sums, so all decide alike with no further collective.
    sums = replicas.all_reduce(inputs.sums, state.counters.steps)

    with watch.ignore_writes():
        if step.plan.per_copy or not replicas.distributed:
            results = []
            for index, copy in enumerate(replicas.create_copy_contexts(state.counters.steps)):
                with copy:
                    local_inputs = inputs._replace(
                        sums=replicas.select_replica(sums, index),
                        divisor=replicas.select_replica(inputs.divisor, index),
                        rates=state.adapter.compute_learning_rates(step.variables) if step.plan.per_copy else [],
                        saved=[target.get_saved_values() for target in step.targets],
                    )
                    results.append(_execute_plan(step, local_inputs))
            applied = _variables.add_control_dependencies(results, results[0])
        else:  # This optimizer can only update all copies at once.
            applied = _check_and_apply_gradients(step, replicas, inputs._replace(sums=sums))

    if global_step is not None:
        applied = update.increment_if_applied(replicas, global_step, applied)
    if step.has_loss and state.strategy is None:
        metrics.register_step(lambda: inputs.loss)
    elif step.has_loss and not tf.executing_eagerly():
        first_sums = replicas.select_replica(sums, 0)
        metrics.register_step(lambda: step.layout.split_loss(first_sums, step.plan.per_copy)[1])
    state.finish_step(step.variables)
    return applied


def _execute_plan(step: Step, inputs: Inputs) -> tf.Tensor:
    """Runs the step on one copy of the variables: directly, traced, or compiled."""

    def run_loss_scaled_step(inputs: Inputs) -> tf.Tensor:
        return _check_and_apply_gradients(step, reduce.OneDevice(), inputs)

    if step.plan.run == "plain":
        return run_loss_scaled_step(inputs)
    device, compiled = step.state.counters.device, step.plan.run == "compiled"
    inputs = inputs._replace(sums=compile.pad_sparse_rows(inputs.sums, compiled))
    if device not in step.programs:
        function = compile.create_function(run_loss_scaled_step, compiled)
        traced = function.get_concrete_function(compile.get_specs(inputs))
        step.programs[device] = compile.Program(traced, device, compiled)
    return step.programs[device](inputs)


def _check_and_apply_gradients(step: Step, replicas: reduce.OneDevice, inputs: Inputs) -> tf.Tensor:
    state, loss_scale, layout = step.state, step.state.scale, step.layout
    if step.has_loss and state.strategy is not None:
        buffers, loss = layout.split_loss(inputs.sums, step.plan.per_copy)
        inputs = inputs._replace(sums=buffers, loss=replicas.select_first_copy(loss))
    if not replicas.distributed:
        inputs = inputs._replace(sums=layout.set_dense_shapes(inputs.sums, step.variables))
    scale = loss_scale._read_value()
    sums, divisor = replicas.select_first_copy(inputs.sums), replicas.select_replica(inputs.divisor, 0)

    # 2. Check that each gradient is finite, and once unscaled small enough for the optimizer's arithmetic.
    overflow_flags = None
    if loss_scale.skip_nonfinite:
        limits = {dtype: state.adapter.get_gradient_limit(dtype, step.variables) for dtype in layout.dtypes}
        overflow_flags = check.compute_overflow_flags(step.plan, layout, sums, divisor, limits)

        if inputs.loss is not None and step.plan.skip == "branch" and _private.tensorflow.is_in_xla():
            # Never true. It orders the loss before the branch, or XLA would copy every weight that the loss reads.
            overflow_flags |= tf.math.is_finite(inputs.loss) & tf.math.is_nan(inputs.loss)

    # 3. Unscale and update, or skip.
    applied, overflow_flags = update.apply_or_skip(step, replicas, inputs, overflow_flags)

    # 4. Update the scale unless the loss was not finite, count the step, and keep or roll back the forward pass.
    peak = None
    if loss_scale.needs_peak:
        peak = check.compute_max_magnitude(layout, sums) / (1.0 if divisor is None else divisor)
    loss_finite = None if inputs.loss is None else tf.math.is_finite(inputs.loss)
    writes = []
    for copy in replicas.create_copy_contexts(state.counters.steps):
        with copy, _variables.depend_on(applied):
            if overflow_flags is None:
                writes.append(state.counters.count_step())
                continue
            old_state = _variables.read_values(loss_scale.state)
            new_state = loss_scale.next_state(old_state, applied, peak)
            is_stalled = scale <= loss_scale.min_scale
            if loss_finite is not None:
                new_state = {name: tf.where(loss_finite, value, old_state[name]) for name, value in new_state.items()}
                is_stalled |= ~loss_finite
            writes += _variables.assign_values(loss_scale.state, new_state)
            writes += state.counters.record_step(applied, overflow_flags, step.variables, is_stalled)
            saved = inputs.saved or [target.get_saved_values() for target in step.targets]
            writes += rollback.restore_targets(step.targets, saved, applied, loss_finite)
    return _variables.add_control_dependencies(writes, applied)
