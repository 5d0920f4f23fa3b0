"""Propagates origins from the inputs of each operation to its outputs, since an eager tensor has no history.

It runs from `scale_loss` until the tape exits, and from a scaled gradient until the step or the next tape.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from lossscale import _private, _recording
from lossscale._provenance import marks
from lossscale._provenance.origin import ADDITIVE_TYPES, UNKNOWN, Origin, Scaling, carries_origin, propagate_origin

# After this many consecutive operations without a marked input, the step is assumed to be discarded.
_MAX_IDLE_OPERATIONS = 1000
_LOSS_TERM = Origin(Scaling.NOT_SCALED)


class _Follower:
    def __init__(self) -> None:
        self._variable_origins: dict[int, Origin | None] = {}  # By the serial of the variable's handle.
        self._idle_count = 0
        self.remove_callback = _private.tapes.add_operation_callback(self._propagate)

    def _propagate(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        is_taped = bool(_recording.get_active())
        if _thread.is_paused or not (is_taped or tf.executing_eagerly()):
            return
        origins = [self._get_input_origin(value) for value in inputs]
        if op_type.startswith("Assign") and op_type.endswith("VariableOp"):
            origin = propagate_origin(op_type, origins[1:] if op_type == "AssignVariableOp" else origins)
            if tf.executing_eagerly():
                serial = _private.tensorflow.get_serial(inputs[0])
                self._variable_origins[serial] = origin and origin.replace(is_complete=False)
            return
        if not any(origins):
            self._idle_count += 1
            if self._idle_count > _MAX_IDLE_OPERATIONS and not is_taped:
                stop_following()
            return
        self._idle_count = 0
        if op_type in ADDITIVE_TYPES:
            origins = _add_unmarked_terms(inputs, origins, is_taped)
        origin = propagate_origin(op_type, origins)
        for output in outputs or ():
            if origin is not None and carries_origin(output):
                marks.set_origin(output, origin)

    def _get_input_origin(self, value: Any) -> Origin | None:
        if not isinstance(value, tf.Tensor):
            return None
        if value.dtype == tf.resource:
            return self._variable_origins.get(_private.tensorflow.get_serial(value))
        return marks.get_origin(value)


def _add_unmarked_terms(inputs: Sequence[Any], origins: list[Origin | None], is_taped: bool) -> list[Origin | None]:
    """In a loss, a differentiable unmarked term is not scaled. In a gradient, it may be an earlier batch's."""
    unmarked = [value for value, origin in zip(inputs, origins) if origin is None and carries_origin(value)]
    losses = [origin for origin in origins if origin and origin.scaling in (Scaling.SCALED_LOSS, Scaling.SCALE)]
    if losses and is_taped and any(map(_private.tapes.is_watched, unmarked)):
        return [losses[0].replace(scaling=Scaling.SCALED_LOSS), _LOSS_TERM]
    if not losses and any(value.shape.rank for value in unmarked):
        return [*origins, UNKNOWN]
    return origins


class _ThreadState(threading.local):
    follower: _Follower | None = None
    is_paused = False


_thread = _ThreadState()


def start_following() -> None:
    if _thread.follower is None:
        _thread.follower = _Follower()


def stop_following() -> None:
    if _thread.follower is not None:
        _thread.follower.remove_callback()
        _thread.follower = None


@contextlib.contextmanager
def pause_following() -> Iterator[None]:
    """Hides a backward pass, or the library's own operations."""
    previous = _thread.is_paused
    _thread.is_paused = True
    try:
        yield
    finally:
        _thread.is_paused = previous
