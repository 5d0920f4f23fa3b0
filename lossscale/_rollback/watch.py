"""Observing eager writes to the individual variables that a step has found to be forward-pass state."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _recording, _replicas, _variables
from lossscale._recording import Write
from lossscale._rollback import roles
from lossscale._rollback.roles import Role

_ATTRIBUTE = "_lossscale_watch"


class _ThreadState(threading.local):
    ignores_writes = False


_thread = _ThreadState()


@contextlib.contextmanager
def ignore_writes() -> Iterator[None]:
    """Hides the library's own writes, and the nested calls of a write that is recorded already."""
    previous = _thread.ignores_writes
    _thread.ignores_writes = True
    try:
        yield
    finally:
        _thread.ignores_writes = previous


def are_writes_observed() -> bool:
    return not _thread.ignores_writes and tf.executing_eagerly()


def read_copies(variable: tf.Variable) -> dict[str, tf.Tensor]:
    """Returns the eager value of each copy by device, or nothing if `variable` is not initialized yet."""
    with _private.tensorflow.pause_recording(), ignore_writes(), contextlib.suppress(*_variables.UNINITIALIZED_ERRORS):
        return {copy.device: copy.read_value() for copy in _variables.get_copies(variable)}
    return {}


class WatchedVariable:
    """The rollback state of one variable, shared by all wrappers and tapes that run its forward pass.

    Attributes:
        version: the number of eager assignments outside a forward pass. Each invalidates older `Write`s.
        backup: a variable with the value after the last applied step. It exists only if some step needs it.
        initial_backup: the values for `backup`, from a traced forward pass until its step is traced.
        untaped_values: the values before the latest forward pass that ran outside any tape.
        loss_count: for the total of a loss tracker, the tracker's count.
    """

    def __init__(self, variable: tf.Variable) -> None:
        self._reference = weakref.ref(variable)
        self.role = roles.get_role(variable)
        self.version = 0
        self.backup: tf.Variable | None = None
        self.initial_backup: dict[str, tf.Tensor] = {}
        self.untaped_values: dict[str, tf.Tensor] = {}
        self.loss_count: tf.Variable | None = None

    @property
    def variable(self) -> tf.Variable:
        return self._reference()

    def create_backup(self) -> None:
        """Creates `backup`. Call it where variables can be created."""
        variable = self.variable
        if self.backup is not None:
            return
        values = self.initial_backup or (read_copies(variable) if tf.executing_eagerly() else {})
        if tf.executing_eagerly() and not values:
            return  # TensorFlow traces again once it has initialized the variable.
        with contextlib.nullcontext() if tf.distribute.has_strategy() else tf.device(variable.device):
            self.backup = tf.Variable(
                tf.zeros(variable.shape, variable.dtype) if values else variable.initial_value,
                trainable=False,
                synchronization=variable.synchronization,
                aggregation=variable.aggregation,
                name="last_good",
            )
        _variables.mark_internal(self.backup)
        self._assign_backup(values)
        self.initial_backup = {}

    def accept_current_value(self) -> bool:
        """Makes the current value the one to roll back to, if it is finite. Returns whether it is."""
        values = read_copies(self.variable)
        if self.variable.dtype.is_floating and not all(map(_gradients.all_finite, values.values())):
            return False
        self.version += 1
        self.untaped_values = {}
        if self.initial_backup:
            self.initial_backup = values
        self._assign_backup(values)
        return True

    def _assign_backup(self, values: dict[str, tf.Tensor]) -> None:
        if self.backup is not None:
            for copy, value in zip(_variables.get_copies(self.backup), values.values()):
                copy.assign(value)


def find_watch(variable: tf.Variable) -> WatchedVariable | None:
    return vars(variable).get(_ATTRIBUTE)


def watch_variable(variable: tf.Variable) -> WatchedVariable:
    """Returns the rollback state of `variable`. The first call replaces the setters of that one object."""
    watched = find_watch(variable)
    if watched is None:
        watched = WatchedVariable(variable)
        vars(variable)[_ATTRIBUTE] = watched
        _private.patches.replace_setters(variable, _intercept_write)
    return watched


def record_write(variable: tf.Variable, is_opaque: bool = False, reads_values: bool = True) -> None:
    """Adds an eager write that is about to happen to the active recordings that have none for `variable`."""
    recordings = [r for r in _recording.get_active() if r.graph is None and id(variable) not in r.writes]
    if not recordings or _private.keras.is_building_or_optimizing():
        return
    watched = find_watch(variable)
    values = read_copies(variable) if reads_values else {}
    write = Write(variable, None, values, version=watched.version if watched else 0, is_opaque=is_opaque)
    for recording in recordings:
        recording.writes[id(variable)] = write


def _intercept_write(setter: Callable[..., Any], variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
    if not are_writes_observed():
        return setter(variable, *args, **kwargs)
    watched = watch_variable(variable)
    is_taped = bool(_recording.get_active())
    is_untaped_state = not is_taped and watched.role not in (Role.LOSS_TOTAL, Role.LOSS_COUNT)
    if is_taped:
        _clear_nan_count(watched.loss_count)
        record_write(variable)
    old_values = read_copies(variable) if is_untaped_state else {}
    with ignore_writes():
        result = setter(variable, *args, **kwargs)
        if is_untaped_state:
            is_forward_pass = _private.keras.is_in_training_call() or _replicas.is_in_replica()
            if is_forward_pass or not watched.accept_current_value():
                _keep_untaped_values(watched, old_values)
    return result


def _keep_untaped_values(watched: WatchedVariable, old_values: dict[str, tf.Tensor]) -> None:
    """Keeps the latest finite values, so that a skip rolls back at most one finite pass from outside the tapes."""
    if not watched.variable.dtype.is_floating or all(map(_gradients.all_finite, old_values.values())):
        watched.untaped_values = old_values


def _clear_nan_count(count: tf.Variable | None) -> None:
    """Resets the NaN that stands for "no finite loss yet". Keras updates a tracker's total before its count."""
    if count is not None:
        with _private.tensorflow.pause_recording(), ignore_writes():
            value = _variables.get_current_copy(count).read_value()
            _replicas.assign_own_copy(count, tf.where(tf.math.is_nan(value), tf.zeros_like(value), value))
