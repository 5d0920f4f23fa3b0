"""Decides what one wrapper divides each gradient by, or raises before anything changes."""

import enum
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from lossscale import _gradients, _private, _recording, _replicas, _variables
from lossscale._gradients import Gradient
from lossscale._provenance import follower, hooks, loss_record, marks, overflows, resolve
from lossscale._provenance.origin import Origin, Scaling, join_unique
from lossscale._recording import Recording
from lossscale._step import check, plan, prepare
from lossscale._step.layout import Layout
from lossscale._variables import Variable
from lossscale._wrapper_state import WrapperState

_NOT_SCALED = (
    "These gradients do not come from a loss that this optimizer has scaled for this step, so dividing them by the "
    "scale would make them far too small. Differentiate optimizer.scale_loss(loss) for each step, or pass unscaled "
    "gradients to apply_unscaled."
)
_UNSCALED_TWICE = "These gradients come from {source}, and would be unscaled twice. Pass them to apply_unscaled."
_STILL_SCALED = (
    "These gradients come from a scaled loss, and apply_unscaled would take a step that is too large by the whole "
    "scale. Pass them to apply_gradients, or call unscale first."
)
_MIXED = (
    "These gradients add up terms with different scales, such as scale_loss(loss) + penalty, so no divisor is right. "
    "Scale the whole loss once: scale_loss(loss + penalty)."
)
_ALREADY_SCALED = (
    "This loss is already scaled, and scaling it again would make the step too large by the whole scale. Pass the "
    "unscaled loss to scale_loss. minimize calls scale_loss itself."
)


class _LossSite(enum.IntEnum):
    """The least observable place in which this wrapper has scaled a loss. It only grows."""

    NOWHERE = 0
    EAGER = 1
    FUNCTION = 2  # Later calls run no Python, so only the loss record shows them.
    NESTED_FUNCTION = 3  # In a function inside the tape, which cannot see it either.


class StepGradients(NamedTuple):
    """The inputs of a step."""

    gradients: list[Gradient]
    divisor: tf.Tensor | None  # None if the gradients are unscaled.
    loss: tf.Tensor | None  # A scalar that is finite only if the unscaled losses are, or None if they are unknown.
    is_complete: bool  # Whether all terms of the gradients were computed in this call.


class ScaleTracker:
    """The provenance state of one wrapper."""

    def __init__(self, state: WrapperState) -> None:
        self._state = state
        self._record = loss_record.LossRecord(state.counters)
        self._overflows: overflows.OverflowRecord | None = None
        self._loss_site = _LossSite.NOWHERE
        self._unscales_in_functions = False
        self._unscale_serial: int | None = None  # Of the first eager `unscale` since the last step.
        hooks.trackers.setdefault(state.scale, weakref.WeakSet()).add(self)

    @property
    def variables(self) -> list[Variable]:
        if self._overflows is None:
            return self._record.variables
        return [*self._record.variables, self._overflows.flags, self._overflows.vectorized_count]

    # Scaling.

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        state, recordings = self._state, _recording.get_active()
        previous = marks.get_origin(loss)
        if previous and state.scale in previous.scales and previous.scaling is not Scaling.SCALED:
            raise ValueError(_ALREADY_SCALED)
        with follower.pause_following():
            loss = _gradients.cast(loss, _gradients.get_wide_dtype(loss.dtype))
            with state.get_step_lock():
                scale = state.scale._read_value()
                state.counters.count_loss(loss)
                self.record_loss(scale, [loss], recordings)
            origin = Origin(Scaling.SCALED_LOSS, {state.scale: (scale,)}, (loss,))
            factor = _gradients.cast(scale, loss.dtype)
            if not recordings and not tf.executing_eagerly():  # The results of `tf.gradients` depend on the factor.
                factor = tf.identity(factor)
                marks.set_origin(factor, origin.replace(scaling=Scaling.SCALED))
            return hooks.mark_scaled_loss(loss * factor, origin)

    def record_loss(self, scale: tf.Tensor, losses: Sequence[tf.Tensor], recordings: Sequence[Recording]) -> None:
        """Records that the forward passes in `recordings` gave `losses`, which are multiplied by `scale`."""
        graph = _variables.get_current_graph()
        site = _LossSite.EAGER if graph is None else _LossSite.FUNCTION
        if tf.inside_function() and all(recording.graph is not graph for recording in recordings):
            site = _LossSite.NESTED_FUNCTION
        self._loss_site = max(self._loss_site, site)
        self._claim_writes([r for r in recordings if r.graph is None or r.graph is graph])
        if not _variables.is_in_v1_graph():
            with _private.tensorflow.pause_recording(), follower.pause_following():
                self._record.write_loss(scale, losses if self._state.scale.skip_nonfinite else [])

    def record_gradients(self, gradients: Sequence[Gradient], scale: tf.Tensor) -> None:
        """Records the scaled results of a traced tape, in case they leave the function."""
        if self._state.scale.state and not _variables.is_in_v1_graph() and any(g is not None for g in gradients):
            with _private.tensorflow.pause_recording(), follower.pause_following():
                self._record.write_gradients(gradients, scale)

    def _claim_writes(self, recordings: Sequence[Recording]) -> None:
        if self._state.scale.skip_nonfinite and not _variables.is_in_v1_graph():
            with follower.pause_following():
                self._state.rollback.claim_writes(recordings)

    # Unscaling.

    def unscale(self, gradients: list[Gradient]) -> list[Gradient]:
        if all(gradient is None for gradient in gradients):
            return gradients
        follows = list(map(marks.follows_scale, gradients))
        built_variables = _private.keras.get_built_variables(self._state.adapter.optimizer)
        if len(built_variables) == len(gradients) and not any(map(marks.get_origin, gradients)):
            follows = list(map(_variables.follows_scale, built_variables))
        origins = resolve.resolve_origins(gradients, [], built_variables, None)
        with follower.pause_following():
            aligned, divisor = self._find_divisor(gradients, origins, follows, None)
            results, overflow_flags = self._divide_and_check(aligned, divisor, follows)

        unscaled = {
            origin: origin.replace(scaling=Scaling.UNSCALED, scales={}, overflow_flags=overflow_flags)
            for origin in origins
        }
        assumed = Origin(Scaling.SCALED, {self._state.scale: ()}, is_complete=False)
        for gradient, result, origin, is_scaled in zip(gradients, results, origins, follows):
            if is_scaled and gradient is not None:
                marks.set_origin(gradient, assumed if origin.scaling is Scaling.UNKNOWN else origin)
                marks.set_origin(result, unscaled[origin])
        for recording in join_unique(origin.recordings for origin in unscaled):
            recording.was_unscaled = True
        if tf.executing_eagerly():
            serial = max(_private.tensorflow.get_serial(_gradients.get_values(result)) for result in results)
            self._unscale_serial = self._unscale_serial or serial
            follower.start_following()
        else:
            self._unscales_in_functions = True
        return results

    def _divide_and_check(
        self, gradients: list[Gradient], divisor: tf.Tensor, follows: list[bool]
    ) -> tuple[list[Gradient], tuple[tf.Tensor, ...]]:
        state = self._state
        unscale_plan = plan.choose_unscale_plan(prepare.collect_plan_inputs([state.counters.steps], jit_compile=False))
        layout = Layout(gradients, unscale_plan.packing, follows)
        buffers = layout.pack(gradients)
        unscaled = check.unscale(layout, buffers, divisor)
        if not state.scale.skip_nonfinite:
            return layout.unpack(unscaled), ()
        if self._overflows is None:
            _replicas.run_in_creation_scope(state.strategy, self._create_overflow_record)
        assert self._overflows is not None
        overflow_flags = check.compute_overflow_flags(unscale_plan, layout, buffers, divisor)
        recorded = self._overflows.add_flags(overflow_flags)
        with tf.control_dependencies([recorded]):  # `tf.vectorized_map` drops operations that no result depends on.
            ordered = [tf.identity(_gradients.get_values(buffer)) for buffer in unscaled]
        return layout.unpack(list(map(_gradients.replace_values, unscaled, ordered))), (overflow_flags,)

    def _create_overflow_record(self) -> None:
        self._overflows = overflows.OverflowRecord()

    # Applying.

    def begin_step(self, gradients: list[Gradient], variables: Sequence[Variable], scaled: bool) -> StepGradients:
        """Returns the inputs of a step. Raises `ValueError` if it would be wrong by the scale."""
        state = self._state
        follower.stop_following()
        origins = resolve.resolve_origins(gradients, variables, variables, self._unscale_serial)
        follows = list(map(_variables.follows_scale, variables))
        used = join_unique([o] for o, g, is_scaled in zip(origins, gradients, follows) if is_scaled and g is not None)
        divisor = None
        if scaled:
            gradients, divisor = self._find_divisor(gradients, origins, follows, variables)
        else:
            for origin in used:
                self._require_unscaled(origin)
        state.build(variables)
        passes = join_unique(map(marks.get_backward_passes, variables))
        self._claim_writes(join_unique(origin.recordings for origin in [*used, *passes[-1:]]))
        is_complete = all(origin.is_complete for origin in used)
        if not state.scale.skip_nonfinite:
            return StepGradients(gradients, divisor, None, is_complete)
        overflow_flags = self._collect_overflow_flags(gradients, used, is_complete, scaled)
        if not is_complete and not scaled:
            overflow_flags += overflows.pop_tape_overflows(variables)
        gradients = overflows.restore_overflows(gradients, overflow_flags)
        if tf.executing_eagerly() and self._loss_site >= _LossSite.FUNCTION and state.scale.state:
            self._record.remember_scale(state.scale._read_value())
        return StepGradients(gradients, divisor, self._get_loss(used, is_complete), is_complete)

    def finish_step(self, variables: Sequence[Variable], is_complete: bool) -> None:
        marks.clear_backward_passes(variables)
        marks.mark_wrapped(variables)
        marks.reset_thread_state()
        self._unscale_serial = None
        if not _variables.is_in_v1_graph():
            self._record.finish_step(variables, is_complete)

    def _get_loss(self, origins: Sequence[Origin], is_complete: bool) -> tf.Tensor | None:
        losses = [loss for loss in join_unique(origin.losses for origin in origins) if _is_visible(loss)]
        if not is_complete and self._loss_site > _LossSite.NOWHERE and not _variables.is_in_v1_graph():
            losses.append(self._record.read_loss_sum())
        with _private.tensorflow.pause_recording():
            return loss_record.sum_losses(losses) if losses else None

    def _collect_overflow_flags(
        self, gradients: list[Gradient], origins: Sequence[Origin], is_complete: bool, scaled: bool
    ) -> list[tf.Tensor]:
        """Uses the recorded flags only for an incomplete origin, since they may belong to a discarded step."""
        flags = [flag for flag in join_unique(origin.overflow_flags for origin in origins) if _is_visible(flag)]
        flags += [~flag for flag in join_unique(origin.finite_flags for origin in origins) if _is_visible(flag)]
        if self._overflows is not None:
            recorded = self._overflows.pop_flags(gradients)
            if not is_complete and not scaled:
                flags.append(recorded)
        return flags

    def _require_unscaled(self, origin: Origin) -> None:
        if origin.scaling is Scaling.MIXED:
            raise ValueError(_MIXED)
        may_be_unscaled = self._unscales_in_functions and not origin.is_complete
        if origin.is_scaled_by(self._state.scale) and not may_be_unscaled:
            raise ValueError(_STILL_SCALED)

    def _find_divisor(
        self,
        gradients: list[Gradient],
        origins: list[Origin],
        follows: list[bool],
        variables: Sequence[Variable] | None,
    ) -> tuple[list[Gradient], tf.Tensor]:
        """Returns one scale for all gradients, and the gradients with any other scale converted to it."""
        indices = [i for i, gradient in enumerate(gradients) if gradient is not None and follows[i]]
        scales_by_origin = {origin: self._get_scale(origin) for origin in dict.fromkeys(origins[i] for i in indices)}
        scales = {i: scales_by_origin[origins[i]] for i in indices}
        if not indices:
            return gradients, self._state.scale._read_value()
        divisor = next((scale for scale in scales.values() if scale is not None), None)
        if divisor is None:
            gradients, divisor = self._read_recorded_scale(gradients, variables)
        gradients = list(gradients)
        for i in indices if self._state.scale.state else ():
            scale = scales[i]
            if scale is None and tf.executing_eagerly():
                scale = self._record.find_earlier_scale(gradients[i])
            if scale is not None and scale is not divisor:
                gradients[i] = _gradients.multiply(gradients[i], divisor / scale)
        return gradients, divisor

    def _get_scale(self, origin: Origin) -> tf.Tensor | None:
        """Returns the scale that `origin` carries, or None if only the loss record can tell."""
        if origin.scaling is Scaling.MIXED:
            raise ValueError(_MIXED)
        if origin.is_scaled_by(self._state.scale):
            values = [value for value in origin.scales[self._state.scale] if _is_visible(value)]
            if tf.executing_eagerly() and any(value != values[0] for value in values[1:]):
                raise ValueError(_MIXED)
            return values[-1] if values else None
        if origin.scaling in (Scaling.UNSCALED, Scaling.INVERSE_SCALE):
            raise ValueError(_UNSCALED_TWICE.format(source="unscale()"))
        unobserved_site = _LossSite.NESTED_FUNCTION if origin.is_complete else _LossSite.FUNCTION
        if origin.scaling is Scaling.UNKNOWN or self._loss_site >= unobserved_site:
            return None
        if origin.scaling is Scaling.UNSCALED_BY_TAPE:
            raise ValueError(_UNSCALED_TWICE.format(source="a LossScaleGradientTape"))
        raise ValueError(_NOT_SCALED)

    def _read_recorded_scale(
        self, gradients: list[Gradient], variables: Sequence[Variable] | None
    ) -> tuple[list[Gradient], tf.Tensor]:
        """Returns the scale of the latest loss, which each list of variables may use once."""
        state = self._state
        if self._loss_site is _LossSite.NOWHERE:
            raise ValueError(_NOT_SCALED)
        if _variables.is_in_v1_graph():
            return gradients, state.scale._read_value()
        scale = self._record.read_scale()
        if variables is None:
            return gradients, scale
        state.build(variables)
        if state.scale.state and self._loss_site >= _LossSite.FUNCTION and not tf.executing_eagerly():
            scale = self._record.pop_scale(gradients)
        is_unused = self._record.is_unused(variables)
        return loss_record.require_condition(is_unused, _NOT_SCALED, gradients, scale, state.scale.skip_nonfinite)


def _is_visible(tensor: tf.Tensor) -> bool:
    """Returns whether the current code can use `tensor`."""
    return _private.graphs.is_visible(tensor.graph) if tf.is_symbolic_tensor(tensor) else True
