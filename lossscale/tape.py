"""The gradient tape."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from lossscale import _gradients, _ownership, _private, _recording, _replicas, _variables, scales
from lossscale._gradients import Gradient
from lossscale._provenance import follower, hooks, marks, overflows
from lossscale._provenance.origin import Origin, Scaling
from lossscale._rollback import rollback
from lossscale._rollback.roles import Role
from lossscale._step import check, compile, plan, prepare
from lossscale._step.layout import Layout
from lossscale._step.retry import Retry


@dataclasses.dataclass
class _SharedState:
    """What the tapes of one scale keep between steps."""

    rollback: rollback.Rollback
    programs: dict[str, compile.Program] = dataclasses.field(default_factory=dict)


_shared_states: weakref.WeakKeyDictionary[scales.LossScale, _SharedState] = weakref.WeakKeyDictionary()


class _Attempt(NamedTuple):
    """One backward pass. Sparse buffers are held by their values: their rows never change."""

    scale: tf.Tensor
    finite: tf.Tensor
    values: list[tf.Tensor]


class LossScaleGradientTape(tf.GradientTape):
    """A tape that scales the backward pass and returns UNSCALED gradients, for any plain optimizer.

    With a scale that can move, an overflow repeats the backward pass at a lower scale until the
    gradients are finite: down to `min_scale` if that was set, or else to 2**-14. A loss that is
    itself not finite is not retried and leaves the scale alone. If the gradients end up non-finite,
    the tape returns zeros, rolls back what its forward pass wrote, and sets `finite` to false. It
    cannot skip a step, and zeros still advance an optimizer's momentum, so check `finite`.

    >>> w = tf.Variable(3.0)
    >>> scale = DynamicLossScale()
    >>> with LossScaleGradientTape(scale) as tape:
    ...     loss = tf.cast(w, tf.float16) * 8
    >>> float(tape.gradient(loss, w)), bool(tape.finite), float(scale())
    (8.0, True, 4096.0)

    Args:
        loss_scale: a `LossScale` that outlives the tape. Tapes can share one with each other.
        persistent: whether `gradient` may be called again. The scale counts one step per tape.
        watch_accessed_variables: as for `tf.GradientTape`.
    """

    def __init__(
        self, loss_scale: scales.LossScale, persistent: bool = False, watch_accessed_variables: bool = True
    ) -> None:
        if not isinstance(loss_scale, scales.LossScale):
            raise ValueError(
                f"loss_scale must be a LossScale, got {loss_scale!r}. Create a DynamicLossScale() or a "
                "FixedLossScale(number) once, outside the training step, and give it to each tape."
            )
        _ownership.claim_scale(loss_scale, "LossScaleGradientTape", is_shared=True)
        hooks.install_patches()
        if loss_scale not in _shared_states:
            _shared_states[loss_scale] = _SharedState(rollback.Rollback(_replicas.get_strategy_or_none()))
        self._shared = _shared_states[loss_scale]
        super().__init__(persistent=True, watch_accessed_variables=watch_accessed_variables)
        self.loss_scale = loss_scale
        self._is_persistent, self._entered, self._used = persistent, False, False
        self._watched: Any = None
        self._finite: Callable[[], tf.Tensor] | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        self._entered = True
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered = False
        super().__exit__(*exception)

    @property
    def finite(self) -> tf.Tensor:
        """Whether the latest `gradient` call gave finite gradients on every replica, a bool tensor."""
        if self._finite is None:
            raise RuntimeError("tape.finite describes the gradients. Call tape.gradient first.")
        return self._finite()

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """As `tf.GradientTape.gradient`. In eager code, a scale that can move makes it wait for the device."""
        if self._used and not self._is_persistent:
            raise RuntimeError("This tape has given its gradients. Create it with persistent=True to ask again.")
        _replicas.require_replica_context("LossScaleGradientTape.gradient")
        if target is None:
            raise TypeError("target is None. Pass the loss.")
        if self._entered and not self._is_persistent:
            self.__exit__(None, None, None)
        targets = [
            tf.convert_to_tensor(t) if not isinstance(t, tf.Variable) else t for t in tf.nest.flatten(target, True)
        ]
        seeds = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients, True)
        self._has_output_gradients = output_gradients is not None
        source_list, origins = tf.nest.flatten(sources), list[Origin]()
        flat_sources = list(map(_variables.get_tf_variable, source_list))

        def run_backward(scale: tf.Tensor) -> list[Gradient]:
            scaled = [_create_seed(t, seed, scale) for t, seed in zip(targets, seeds, strict=True)]
            gradients = list(tf.GradientTape.gradient(self, targets, flat_sources, scaled, unconnected_gradients))
            origins.extend(filter(None, map(marks.get_origin, gradients)))
            return gradients

        with follower.pause_following():
            gradients = self._compute_unscaled_gradients(run_backward, targets, source_list)
            is_checked = self.loss_scale.skip_nonfinite and any(gradient is not None for gradient in gradients)
            if is_checked:
                self._roll_back(source_list)
            origin = self._describe_gradients(origins[0], source_list, is_checked) if origins else None
        self._used = True
        if not self._is_persistent:
            self._watched = self.watched_variables()
            with self:
                self.reset()  # Frees the activations.
        if origin is not None:
            hooks.mark_gradients(self, gradients, source_list, origin)
        return tf.nest.pack_sequence_as(sources, gradients)

    def _roll_back(self, sources: list[Any]) -> None:
        """Restores the state that the forward pass wrote, unless the gradients are finite."""
        recording, state = _recording.get_recording(self), self._shared.rollback
        if recording is None or _variables.is_in_v1_graph():
            return
        state.claim_writes([recording])
        targets = [target for target in state.get_targets(sources) if target.role is Role.STATE]
        if _private.tensorflow.is_exporting():  # Only a wrapper tracks backups.
            targets = [dataclasses.replace(target, backup=None) for target in targets]
        state.finish_step(list(filter(_variables.is_variable, sources)), covers_all_variables=False)
        with _private.tensorflow.pause_recording():
            if targets and tf.executing_eagerly() and self.finite:
                targets = [target for target in targets if target.backup is not None]
            rollback.restore_targets(targets, [target.get_saved_values() for target in targets], self.finite, None)

    def _describe_gradients(self, backward_pass: Origin, sources: list[Any], is_checked: bool) -> Origin:
        """Returns the origin of the results, which tells a wrapper's `apply_unscaled` to skip in place of zeros."""
        origin = backward_pass
        if origin.scaling is Scaling.UNKNOWN and not self._has_output_gradients:
            origin = origin.replace(scaling=Scaling.UNSCALED_BY_TAPE)
        if not is_checked:
            return origin
        if hooks.trackers and not _variables.is_in_v1_graph():
            overflows.write_tape_verdict(sources, self.finite)
        return origin.replace(finite_flags=(self.finite,))

    def watched_variables(self) -> Any:
        return super().watched_variables() if self._watched is None else self._watched

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A LossScaleGradientTape gives gradients only. Use a tf.GradientTape for Jacobians.")

    batch_jacobian = jacobian

    def _compute_unscaled_gradients(
        self, run_backward: Callable[[tf.Tensor], list[Gradient]], targets: list[Any], sources: list[Any]
    ) -> list[Gradient]:
        loss_scale, start = self.loss_scale, self.loss_scale._read_value()
        collectives = _private.tensorflow.count_traced_collectives()
        scaled = run_backward(start)
        repeatable = _private.tensorflow.count_traced_collectives() == collectives
        variables = [*filter(_variables.is_variable, sources[:1])] or list(loss_scale.state.values())
        own_code = "" if type(loss_scale).__module__.startswith("lossscale.") else type(loss_scale).__name__
        unscale_plan = plan.choose_unscale_plan(
            prepare.collect_plan_inputs(variables, own_code=own_code), retries=bool(loss_scale.state)
        )
        # A tensor that is the gradient of several sources, as those of a sum are, is unscaled and checked once.
        first_indices: dict[tuple[int, bool], int] = {}
        follows = list(map(_variables.follows_scale, sources))
        shared = [first_indices.setdefault((id(g), follows[i]), i) for i, g in enumerate(scaled)]
        layout = Layout([g if shared[i] == i else None for i, g in enumerate(scaled)], unscale_plan.packing, follows)
        if not layout.groups:
            self._finite = lambda: tf.constant(True)
            return scaled
        first = check.unscale(layout, layout.pack(scaled), start)
        del scaled

        def unpack(buffers: list[Gradient]) -> list[Gradient]:
            gradients = layout.unpack(buffers)
            return [gradients[i] for i in shared]

        def to_buffers(values: list[tf.Tensor]) -> list[Gradient]:
            return [_gradients.replace_values(buffer, new) for buffer, new in zip(rows, values, strict=True)]

        def run_attempt(scale: tf.Tensor, unscaled: list[Gradient] | None = None) -> _Attempt:
            if unscaled is None:
                unscaled = check.unscale(layout, layout.pack(run_backward(scale)), scale)
            return _Attempt(
                scale, check.all_finite(unscale_plan, layout, unscaled), list(map(_gradients.get_values, unscaled))
            )

        rows = [buffer if isinstance(buffer, tf.IndexedSlices) else None for buffer in first]
        if not loss_scale.skip_nonfinite and not tf.distribute.has_strategy():
            self._finite = lambda: run_attempt(start, first).finite  # Checked only if asked for.
            return unpack(first)
        floats = [t for t in targets if loss_scale.state and (t.dtype.is_floating or t.dtype.is_complex)]
        loss_finite = functools.reduce(tf.logical_and, list(map(_gradients.all_finite, floats)) or [tf.constant(True)])
        result, retry = (
            run_attempt(start, first),
            Retry(
                loss_scale,
                unscale_plan,
                _variables.get_tf_variable(variables[0]).device if variables else "",
                self._shared.programs,
            ),
        )
        if loss_scale.state:
            result = self._retry_until_finite(result, run_attempt, retry, loss_finite, repeatable)
        peak = check.compute_max_magnitude(layout, result.values) if loss_scale.needs_peak else start
        finite = retry.update_loss_scale(
            [start, result.scale, peak, result.finite, loss_finite], counts_as_step=not self._used
        )
        self._finite = lambda: finite
        values = [_variables.add_control_dependencies(finite, value) for value in result.values]
        if not loss_scale.skip_nonfinite:
            return unpack(to_buffers(values))
        # A branch costs no kernel, but synchronizes. With a scale that can move, the retry has done so already.
        can_branch = bool(loss_scale.state) or unscale_plan.packing == "stacked"
        gradients = unpack(to_buffers(_zero_unless(finite, values, can_branch)))
        for index, source in enumerate(sources):
            if not follows[index] and gradients[index] is not None:  # This "gradient" is the variable's next value.
                gradients[index] = tf.where(finite, gradients[index], _variables.get_tf_variable(source))
        return gradients

    def _retry_until_finite(
        self,
        first: _Attempt,
        run_attempt: Callable[[tf.Tensor], _Attempt],
        retry: Retry,
        loss_finite: tf.Tensor,
        repeatable: bool,
    ) -> _Attempt:
        def retry_once(last: _Attempt, run_attempt: Callable[[tf.Tensor], _Attempt]) -> tuple[tf.Tensor, _Attempt]:
            new = run_attempt(retry.lower_scale(last.scale))
            for old_value, new_value in zip(last.values, new.values, strict=True):
                new_value.set_shape(old_value.shape)
            return retry.should_retry(new.finite, loss_finite, new.scale), new

        should_retry, last = retry.should_retry(first.finite, loss_finite, first.scale), first
        if tf.executing_eagerly():
            while should_retry:
                should_retry, last = retry_once(last, run_attempt)
            return last
        differentiated = _private.tensorflow.is_tape_recording()
        if repeatable:
            try:
                # Traced while tapes record: a gradient function may open its own, as tf.recompute_grad does.
                traced = tf.function(run_attempt, autograph=False).get_concrete_function(tf.TensorSpec([]))
                with _private.tensorflow.pause_recording():
                    _, last = tf.while_loop(
                        lambda should_retry, _: should_retry,
                        lambda _, last: retry_once(last, traced),
                        (should_retry, last),
                        parallel_iterations=1,
                        name="loss_scale_retry",
                    )
                # An outer tape gets a pass of its own: through a failed one, 0 * inf would reach its gradients.
                return run_attempt(tf.stop_gradient(last.scale)) if differentiated else last
            except RuntimeError as error:
                if "merge_call" not in str(error):
                    raise
        warnings.warn(
            "The backward pass holds an all-reduce (synchronized batch normalization?), which a traced loop "
            "cannot repeat. An overflow will lower the scale for the next step and leave tape.finite false. "
            "Check it, or use LossScaleOptimizer.",
            stacklevel=5,
        )
        return first._replace(scale=tf.where(first.finite, first.scale, retry.lower_scale(first.scale)))


def _zero_unless(finite: tf.Tensor, values: list[tf.Tensor], can_branch: bool) -> list[tf.Tensor]:
    if not can_branch or _private.tensorflow.is_in_xla() or _private.tensorflow.is_tape_recording():
        return [tf.where(finite, value, tf.zeros([], value.dtype)) for value in values]
    return tf.nest.flatten(tf.cond(finite, lambda: values, lambda: list(map(tf.zeros_like, values))))


def _create_seed(target: Any, output_gradient: Any, scale: tf.Tensor) -> tf.Tensor | None:
    """Returns the initial gradient of the backward pass, as if `target` had been multiplied by `scale`."""
    if not (target.dtype.is_floating or target.dtype.is_complex):
        return None
    dtype = _gradients.get_wide_dtype(target.dtype)
    if output_gradient is None and target.shape.rank == 0:
        return _gradients.cast(scale, target.dtype)
    if output_gradient is None:
        return tf.fill(tf.shape(target), tf.cast(scale, target.dtype))
    return tf.cast(
        tf.cast(tf.convert_to_tensor(output_gradient, dtype_hint=dtype), dtype) * tf.cast(scale, dtype), target.dtype
    )
