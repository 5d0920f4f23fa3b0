"""Stores origins on the tensors and variables that they describe, so that they are freed with them."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _variables
from lossscale._gradients import Gradient
from lossscale._provenance.origin import Origin, Scaling
from lossscale._variables import Variable

_ORIGIN = "_lossscale_origin"
_OVERWRITES = "_lossscale_overwrites"
_WRAPPED = "_lossscale_wrapped"
_PASSES = "_lossscale_backward_passes"


class _ThreadState(threading.local):
    # Both are reset when a tape is entered and when a step is taken.
    argument_origin: Origin | None = None  # Of the latest marked eager tensor that was passed to a `tf.function`.
    has_plain_gradients = False  # An eager tape has returned gradients of a loss that was not scaled.


thread_state = _ThreadState()


def reset_thread_state() -> None:
    thread_state.argument_origin = None
    thread_state.has_plain_gradients = False


def set_origin(gradient: Gradient, origin: Origin) -> None:
    tensor = _gradients.get_values(gradient)
    if not isinstance(tensor, tf.Tensor):
        return
    vars(tensor)[_ORIGIN] = origin
    is_gradient = origin.scaling in (Scaling.SCALED, Scaling.UNSCALED) and not origin.is_reduction
    if is_gradient and not tf.is_symbolic_tensor(tensor):
        _private.tapes.call_on_function_argument(tensor, _record_argument)


def _record_argument(tensor: tf.Tensor) -> None:
    thread_state.argument_origin = get_origin(tensor)


def get_origin(gradient: Any) -> Origin | None:
    return getattr(_gradients.get_values(gradient), "__dict__", {}).get(_ORIGIN)


def follows_scale(gradient: Gradient) -> bool:
    """Returns False if a tape returned `gradient` as the next value of a variable with `overwrite_with_gradient`."""
    return _OVERWRITES not in getattr(_gradients.get_values(gradient), "__dict__", {})


def mark_backward_pass(gradients: Sequence[Gradient], sources: Sequence[Any], origin: Origin) -> bool:
    """Marks a tape's results. Returns whether any source now has scaled gradients that no step has used."""
    is_scaled, has_scaled_pass = origin.scaling is Scaling.SCALED, False
    reference = (lambda: origin) if tf.executing_eagerly() else weakref.ref(origin)  # No variable keeps a graph alive.
    for gradient, source in zip(gradients, sources):
        if gradient is None:
            continue
        set_origin(gradient, origin)
        if not _variables.follows_scale(source):
            vars(_gradients.get_values(gradient))[_OVERWRITES] = True
        if _variables.is_variable(source):
            passes = vars(_variables.get_tf_variable(source)).setdefault(_PASSES, {})
            passes.pop(is_scaled, None)
            passes[is_scaled] = reference
            has_scaled_pass |= True in passes
    return has_scaled_pass or is_scaled


def get_backward_passes(variable: Variable) -> list[Origin]:
    """Returns the latest scaled and the latest other backward pass for `variable` since its last step, oldest first."""
    references = list(vars(_variables.get_tf_variable(variable)).get(_PASSES, {}).values())
    return [origin for reference in references if (origin := reference()) is not None]


def mark_wrapped(variables: Sequence[Variable]) -> None:
    for variable in variables:
        vars(_variables.get_tf_variable(variable))[_WRAPPED] = True


def is_wrapped(source: Any) -> bool:
    """Returns whether `source` is a variable that a wrapper has trained."""
    return _variables.is_variable(source) and _WRAPPED in vars(_variables.get_tf_variable(source))


def clear_backward_passes(variables: Sequence[Variable]) -> None:
    for variable in variables:
        vars(_variables.get_tf_variable(variable)).pop(_PASSES, None)
