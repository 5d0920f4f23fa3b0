"""Finding the state of an eager forward pass, with variable classes that are patched only inside the first tapes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from lossscale import _private, _recording
from lossscale._private import patches
from lossscale._rollback import roles, traced, watch
from lossscale._variables import Variable

_UNCLAIMED_SCATTER = "_lossscale_unclaimed_scatter"

# While this is not empty, eager tapes run with the patches.
_active_discoveries: "weakref.WeakSet[Discovery]" = weakref.WeakSet()


class Discovery:
    """Whether a wrapper, or the tapes of one scale, may still meet an unknown forward pass."""

    def __init__(self) -> None:
        self._seen_lists: set[tuple[int, ...]] = set()
        _active_discoveries.add(self)

    def finish_step(self, variables: Sequence[Variable], covers_all_variables: bool) -> None:
        """Ends the discovery, unless `variables` is a new list and others may follow. A new list restarts it."""
        key = len(variables), *map(id, [*variables[:1], *variables[-1:]]), tf.executing_eagerly()
        is_new = key not in self._seen_lists
        self._seen_lists.add(key)
        if is_new and not (covers_all_variables and self in _active_discoveries):
            _active_discoveries.add(self)
        else:
            _active_discoveries.discard(self)


def patch_until_exit(recording: _recording.Recording) -> None:
    """Installs the patches until the tape of `recording` exits, if it is eager and any discovery is active."""
    if recording.graph is None and _active_discoveries:
        recording.exit_stack = contextlib.ExitStack()
        recording.exit_stack.enter_context(_PATCHES)


def _is_observed(variable: tf.Variable) -> bool:
    is_recording = bool(_recording.get_active()) and watch.are_writes_observed()
    return is_recording and type(variable).__name__ != "_UnreadVariable"


def _intercept_write(setter: Callable[..., Any], variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
    if not _is_observed(variable):
        return setter(variable, *args, **kwargs)
    container = _private.graphs.get_container(variable)
    if roles.get_role(container) is not roles.Role.IGNORED:
        # Reading a table that is scattered into copies it. One that no step has claimed pays for that only once.
        is_scatter = setter.__name__.startswith(patches.SCATTER_PREFIXES) and not watch.find_watch(container)
        watch.record_write(container, reads_values=not (is_scatter and _UNCLAIMED_SCATTER in vars(container)))
        if is_scatter:
            vars(container)[_UNCLAIMED_SCATTER] = True
    with watch.ignore_writes():
        return setter(variable, *args, **kwargs)


def _intercept_read(read: Callable[..., Any], variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
    """Records state that is only read so far, such as the statistics of a frozen layer that may be trained later."""
    if not variable.trainable and _is_observed(variable):
        container = _private.graphs.get_container(variable)
        for recording in _recording.get_active():
            recording.reads[id(container)] = container
    return read(variable, *args, **kwargs)


def _intercept_function_call(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    if _recording.get_active() and watch.are_writes_observed():
        for variable in traced.list_written_variables(function.graph):
            watch.record_write(variable, is_opaque=True)
    return call(function, *args, **kwargs)


def _list_patches() -> Iterator[tuple[Any, str, patches.Interceptor]]:
    for cls, name in patches.list_variable_methods(patches.SETTER_PREFIXES):
        yield cls, name, _intercept_write
    for cls, name in patches.list_variable_methods((patches.READ_METHOD,)):
        yield cls, name, _intercept_read
    yield *patches.find_function_call_method(), _intercept_function_call


_PATCHES = patches.TemporaryPatches(_list_patches)
