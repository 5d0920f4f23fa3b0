"""The five callables that stay replaced once a wrapper or a scaling tape exists, and the marks on losses and scales.

Each returns what the original returns, and none adds an operation to a graph that does not use a loss scale.
"""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _gradients, _private, _recording, _variables
from lossscale._provenance import follower, marks
from lossscale._provenance.origin import Origin, Scaling, merge_origins
from lossscale._recording import Recording
from lossscale._rollback import discovery

_STOCK_WRAPPER = keras.optimizers.LossScaleOptimizer
_MAX_LOSS_SIZE = 2**16  # A larger target is not kept until the step.

# The latest results of `LossScale.__call__` outside a tape. A later tape can tell whether its loss depends on one.
_scale_reads: collections.deque[weakref.ref[tf.Tensor]] = collections.deque(maxlen=16)

# By loss scale, the `ScaleTracker` of each wrapper that uses it.
trackers: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.passed: list[Origin] = []  # The scaled losses and scales that the running backward pass went through.


_thread = _ThreadState()


@functools.cache
def install_patches() -> None:
    replace_method = _private.patches.replace_method
    replace_method(tf.GradientTape, "__enter__", _intercept_enter)
    replace_method(tf.GradientTape, "__exit__", _intercept_exit)
    replace_method(tf.GradientTape, "gradient", _intercept_gradient)
    replace_method(_STOCK_WRAPPER, "scale_loss", _intercept_stock_scale_loss)
    replace_method(_STOCK_WRAPPER, "apply", _intercept_stock_apply)


def mark_scaled_loss(scaled_loss: tf.Tensor, origin: Origin) -> tf.Tensor:
    """Returns `scaled_loss`, such that the gradients of whatever is computed from it have the scale of `origin`."""
    recordings = _recording.get_active()
    if recordings:
        with _private.tensorflow.pause_recording():
            result = tf.identity(scaled_loss)
        if _private.tapes.call_on_backward(result, scaled_loss, lambda: _thread.passed.append(origin), True):
            scaled_loss = result
        else:
            for recording in recordings:
                recording.scale_reads.update({key: values[0] for key, values in origin.scales.items()})
        follower.start_following()
    marks.set_origin(scaled_loss, origin)
    return scaled_loss


def mark_scale_read(loss_scale: Any, value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, which the user has read from `loss_scale`, marked so that its uses can be recognized."""
    with follower.pause_following():
        unmarked, value = value, tf.identity(value)
    marks.set_origin(value, Origin(Scaling.SCALE, {loss_scale: (unmarked,)}))
    recordings = _recording.get_active()
    for recording in recordings:  # Inside a tape, it may also become a Python number that multiplies the loss.
        recording.scale_reads[loss_scale] = unmarked
    if not recordings:
        _remember_scale_read(value)
    if recordings or (marks.thread_state.has_plain_gradients and tf.executing_eagerly()):
        follower.start_following()
    return value


def _remember_scale_read(value: tf.Tensor) -> None:
    others = [tensor for reference in list(_scale_reads) if (tensor := reference()) is not None and tensor is not value]
    _scale_reads.clear()
    _scale_reads.extend(map(weakref.ref, [*others, value]))


def _watch_scale_reads(tape: tf.GradientTape) -> None:
    values = [tensor for reference in list(_scale_reads) if (tensor := reference()) is not None]
    values = [v for v in values if not tf.is_symbolic_tensor(v) or _private.graphs.is_visible(v.graph)]
    if not values:
        return
    with tf.init_scope():
        anchor = tf.constant(0.0)
    tape.watch(anchor)
    for value in values:
        _private.tapes.call_on_backward(value, anchor, functools.partial(_record_scale_use, value), False)


def _record_scale_use(value: tf.Tensor) -> None:
    origin = marks.get_origin(value)
    if origin is not None:
        _thread.passed.append(origin)
    _remember_scale_read(value)  # A scale that is read once and reused must outlast those that are logged.


def _intercept_enter(enter: Callable[..., Any], tape: tf.GradientTape) -> Any:
    result = enter(tape)
    if not _recording.get_active():
        follower.stop_following()
        marks.reset_thread_state()
    discovery.patch_until_exit(_recording.begin_recording(tape))
    if _scale_reads:
        _watch_scale_reads(tape)
    return result


def _intercept_exit(exit_tape: Callable[..., Any], tape: tf.GradientTape, *exception: Any) -> Any:
    _recording.end_recording(tape)
    if not _recording.get_active() and not vars(tape).get("_lossscale_follows_gradients"):
        follower.stop_following()
    return exit_tape(tape, *exception)


def _intercept_gradient(
    gradient: Callable[..., Any],
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    outer_passed, _thread.passed = _thread.passed, []
    try:
        with follower.pause_following():
            gradients = gradient(tape, target, sources, output_gradients, *args, **kwargs)
        passed = _thread.passed
    finally:
        _thread.passed = outer_passed
    recording = _recording.get_recording(tape)
    if recording is not None:
        flat_gradients = tf.nest.flatten(gradients)
        origin = _describe_backward_pass(recording, tf.nest.flatten(target), output_gradients, passed)
        mark_gradients(tape, flat_gradients, tf.nest.flatten(sources), origin)
    return gradients


def mark_gradients(tape: tf.GradientTape, gradients: Sequence[Any], sources: Sequence[Any], origin: Origin) -> None:
    """Marks the results of `tape`, and in eager code follows their edits if a wrapper is going to apply them."""
    if not tf.executing_eagerly():
        marks.mark_backward_pass(gradients, sources, origin)
        is_own_graph = origin.recordings[0].graph is _variables.get_current_graph()
        for loss_scale, values in origin.scales.items() if is_own_graph and type(tape) is tf.GradientTape else ():
            for tracker in list(trackers.get(loss_scale, ())):
                tracker.record_gradients(gradients, values[-1])
        return
    serials = (_private.tensorflow.get_serial(_gradients.get_values(g)) for g in gradients if g is not None)
    origin = origin.replace(serial=min(serials, default=0))
    has_scaled_pass = marks.mark_backward_pass(gradients, sources, origin)
    marks.thread_state.has_plain_gradients |= origin.scaling is Scaling.NOT_SCALED
    hides_overflow = bool(origin.finite_flags) and any(map(marks.is_wrapped, sources))
    if hides_overflow or (has_scaled_pass and set(origin.scales) != {_STOCK_WRAPPER}):
        vars(tape)["_lossscale_follows_gradients"] = True
        follower.start_following()


def _describe_backward_pass(
    recording: Recording, targets: list[Any], output_gradients: Any, passed: list[Origin]
) -> Origin:
    seeds = [] if output_gradients is None else map(marks.get_origin, tf.nest.flatten(output_gradients))
    passed = [*passed, *(seed for seed in seeds if seed is not None and seed.scaling is Scaling.SCALE)]
    losses = [t for t in targets if isinstance(t, tf.Tensor) and t.dtype.is_floating]
    small_losses = tuple(
        t for t in losses if t.shape.rank is not None and math.prod(n or 1 for n in t.shape) <= _MAX_LOSS_SIZE
    )
    if not passed and not recording.scale_reads:
        scaling = Scaling.NOT_SCALED if output_gradients is None else Scaling.UNKNOWN  # A seed may hold the scale.
        return Origin(scaling, losses=small_losses, recordings=(recording,))

    scaled_losses = [origin for origin in passed if origin.scaling is Scaling.SCALED_LOSS]
    origin = merge_origins(scaled_losses, is_sum=True) if scaled_losses else Origin()
    manual = {key: () if value is None else (value,) for key, value in recording.scale_reads.items()}
    used = {key: values for read in passed if read.scaling is Scaling.SCALE for key, values in read.scales.items()}
    is_scaled_twice = bool(used.keys() & origin.scales.keys())
    manual = {key: values for key, values in (manual | used).items() if key not in origin.scales}
    if manual.keys() - {_STOCK_WRAPPER} and not scaled_losses:
        # Only NaN is evidence here: a loss that the user has scaled may be infinite because of the scale.
        with _private.tensorflow.pause_recording(), follower.pause_following():
            origin = Origin(losses=tuple(tf.where(tf.math.is_nan(t), t, tf.zeros_like(t)) for t in small_losses))
    if recording.graph is _variables.get_current_graph() and not recording.is_loss_recorded:
        recording.is_loss_recorded = True
        for loss_scale, values in manual.items():
            for tracker in list(trackers.get(loss_scale, ())):
                tracker.record_loss(next(iter(values)), origin.losses, [recording])
    is_mixed = is_scaled_twice or _has_unscaled_term(losses)
    scaling = Scaling.MIXED if is_mixed else Scaling.SCALED
    return Origin(scaling, {**manual, **origin.scales}, origin.losses, recordings=(recording,))


def _has_unscaled_term(losses: Sequence[tf.Tensor]) -> bool:
    kinds = {origin.scaling if (origin := marks.get_origin(loss)) else Scaling.NOT_SCALED for loss in losses}
    return Scaling.MIXED in kinds or {Scaling.SCALED_LOSS, Scaling.NOT_SCALED} <= kinds


def _intercept_stock_scale_loss(scale_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for recording in _recording.get_active():
        recording.scale_reads[_STOCK_WRAPPER] = None
    return scale_loss(*args, **kwargs)


def _intercept_stock_apply(
    apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Rejects a scaling tape's gradients, which Keras's wrapper would unscale again. `compile` adds it by default."""
    variables = _private.keras.get_built_variables(optimizer) if trainable_variables is None else trainable_variables
    if isinstance(variables, list | tuple):
        latest_passes = [passes[-1] for passes in map(marks.get_backward_passes, variables) if passes]
        if any(origin.scaling is Scaling.UNSCALED_BY_TAPE for origin in latest_passes):
            raise ValueError(
                "These gradients come from a LossScaleGradientTape, which has unscaled them, and Keras's "
                "LossScaleOptimizer would divide them by its own scale as well. model.compile adds that wrapper "
                "to a mixed_float16 model: pass auto_scale_loss=False to compile. Or compile with "
                "lossscale.LossScaleOptimizer, and differentiate its scale_loss(loss) with a tf.GradientTape."
            )
        marks.clear_backward_passes(variables)
    return apply(optimizer, grads, trainable_variables)
