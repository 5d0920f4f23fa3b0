"""Chooses the values that a skipped step restores, and restores them."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from lossscale import _private, _replicas, _variables
from lossscale._recording import Recording, Write
from lossscale._rollback import roles, traced, watch
from lossscale._rollback.discovery import Discovery
from lossscale._rollback.roles import Role
from lossscale._variables import Variable


class _Coverage(enum.Enum):
    """Why every step restores a variable from its backup, whether or not it has observed a write."""

    UNOBSERVABLE = enum.auto()  # The forward pass runs in another function or call than the step.
    PROTECTED = enum.auto()  # It was passed to `protect`.


class SavedValues(NamedTuple):
    """The tensors that restore the current copy of one target."""

    old_value: tf.Tensor | None
    increment: tf.Tensor | None


@dataclasses.dataclass(frozen=True)
class Target:
    """A variable that one step restores: from `write` if that is known, and otherwise from `backup`."""

    variable: tf.Variable
    role: Role
    write: Write | None
    backup: tf.Variable | None

    def get_saved_values(self) -> SavedValues:
        if self.write is None:
            return SavedValues(None, None)
        device = _variables.get_current_copy(self.variable).device
        return SavedValues(self.write.old_values.get(device), (self.write.increments or {}).get(device))


class Rollback:
    """The forward-pass writes since the last step of one wrapper, or of the tapes of one scale."""

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self._strategy = strategy
        self._discovery = Discovery()
        self._pending: dict[int, Write] = {}  # By the `id` of the variable, the first write since the last step.
        self._covered: dict[int, tuple[tf.Variable, _Coverage]] = {}
        self.trackable = tf.Module()  # For checkpoints: the backups of the variables passed to `protect`.

    def get_backups(self) -> list[tf.Variable]:
        backups = [watch.watch_variable(variable).backup for variable, _ in self._covered.values()]
        return [backup for backup in backups if backup is not None]

    def is_covered(self, variable: Variable) -> bool:
        """Returns whether steps that are already traced restore `variable`."""
        variable = _variables.get_tf_variable(variable)
        return self._is_protected(variable) or (watch.find_watch(variable) is not None and not variable.trainable)

    def protect_variables(self, variables: Sequence[Variable]) -> None:
        for given in variables:
            variable = _variables.get_tf_variable(given)
            if self._is_protected(variable):
                continue
            index = sum(coverage is _Coverage.PROTECTED for _, coverage in self._covered.values())
            self._covered[id(variable)] = variable, _Coverage.PROTECTED
            self._create_backups([variable])
            name = f"{index}_{_variables.get_path(given).rpartition('/')[2]}_{variable.shape.num_elements()}"
            setattr(self.trackable, name, watch.watch_variable(variable).backup)

    def claim_writes(self, recordings: Iterable[Recording]) -> None:
        """Makes the next step responsible for the writes of these forward passes."""
        for recording in recordings:
            traced.scan_recording(recording)
            for variable in recording.reads.values():
                if roles.get_role(variable) is Role.STATE:
                    watch.watch_variable(variable)
            recording.reads.clear()
            for write in recording.writes.values():
                self._claim_write(write)
            _link_loss_trackers(write.variable for write in recording.writes.values())

    def _claim_write(self, write: Write) -> None:
        key, watched = id(write.variable), watch.watch_variable(write.variable)
        if write.graph is None:
            if write.version != watched.version:
                return
            write = write._replace(old_values=watched.untaped_values or write.old_values)
            watched.untaped_values = {}
        first = self._pending.get(key)
        is_state = watched.role is Role.STATE
        if first is None or (first.graph is None and first.version != watched.version):
            self._pending[key] = write
            if is_state and watched.backup is None:
                with tf.init_scope():
                    is_eager = write.graph is None
                    watched.initial_backup = write.old_values if is_eager else watch.read_copies(write.variable)
        elif first.graph is write.graph:
            # Each replica adds its own copy, in place: the first replica has prepared the step by then.
            first.old_values.update(write.old_values | first.old_values)
            if first.increments is not None:
                first.increments.update((write.increments or {}) | first.increments)
        elif is_state:
            self._cover_variable(write.variable)
        else:
            self._pending[key] = write
        if write.is_opaque:
            self._cover_variable(write.variable)

    def get_targets(self, variables: Sequence[Variable], spans_calls: bool = False) -> list[Target]:
        """Returns what a step on `variables` restores. Other trainable variables may be another optimizer's.

        Args:
            variables: the variables that the step trains.
            spans_calls: whether the gradients may include those of earlier calls of a traced function.
        """
        if not self._pending and not self._covered:
            return []
        usable = {key: write for key, write in self._pending.items() if self._is_usable(write, spans_calls)}
        candidates = {key: write.variable for key, write in usable.items()}
        candidates |= {key: variable for key, (variable, _) in self._covered.items()}
        trained = {id(_variables.get_tf_variable(variable)) for variable in variables}
        candidates = {
            key: v for key, v in candidates.items() if not v.trainable or key in trained or self._is_protected(v)
        }
        self._create_backups([variable for key, variable in candidates.items() if key in self._covered])
        targets = []
        for key, variable in candidates.items():
            watched = watch.watch_variable(variable)
            is_unobservable = key in self._covered and not self._is_protected(variable)
            write = None if is_unobservable else usable.get(key)
            if write is not None or watched.backup is not None:
                role = Role.STATE if key in self._covered else watched.role
                targets.append(Target(variable, role, write, watched.backup))
        return targets

    def _is_usable(self, write: Write, spans_calls: bool) -> bool:
        """Returns whether the step can read the old values of `write`. If not, state is covered by a backup."""
        watched = watch.watch_variable(write.variable)
        if write.graph is None and tf.executing_eagerly():
            return bool(write.old_values) and write.version == watched.version
        is_visible = bool(write.old_values) and _private.graphs.is_visible(write.graph)
        if watched.role is Role.STATE and (spans_calls or not is_visible):
            self._cover_variable(write.variable)
            return False
        return is_visible

    def finish_step(self, variables: Sequence[Variable], covers_all_variables: bool) -> None:
        for write in self._pending.values():
            if id(write.variable) not in self._covered:
                watch.watch_variable(write.variable).initial_backup = {}
        self._pending = {}
        self._discovery.finish_step(variables, covers_all_variables)
        traced.mark_step_end()

    def accept_current_values(self) -> None:
        """Makes the current finite values the ones to roll back to, after loading."""
        for variable, _ in self._covered.values() if tf.executing_eagerly() else ():
            watch.watch_variable(variable).accept_current_value()

    def _is_protected(self, variable: tf.Variable) -> bool:
        return id(variable) in self._covered and self._covered[id(variable)][1] is _Coverage.PROTECTED

    def _cover_variable(self, variable: tf.Variable) -> None:
        self._covered.setdefault(id(variable), (variable, _Coverage.UNOBSERVABLE))

    def _create_backups(self, variables: Sequence[tf.Variable]) -> None:
        missing = [watched for watched in map(watch.watch_variable, variables) if watched.backup is None]

        def create_missing() -> None:
            for watched in missing:
                watched.create_backup()

        if missing:
            _replicas.run_in_creation_scope(self._strategy, create_missing)


def _link_loss_trackers(variables: Iterable[tf.Variable]) -> None:
    """Gives each tracker's total its count. Keras writes them in that order."""
    total = None
    for variable in variables:
        watched = watch.watch_variable(variable)
        if watched.role is Role.LOSS_COUNT and total is not None:
            total.loss_count = variable
        total = watched if watched.role is Role.LOSS_TOTAL else None


def restore_targets(
    targets: Sequence[Target], saved: Sequence[SavedValues], applied: tf.Tensor, loss_finite: tf.Tensor | None
) -> list[tf.Operation]:
    """On the current copy, restores state unless `applied`, and loss trackers unless `loss_finite`."""
    writes = []
    with watch.ignore_writes():
        for target, (old_value, increment) in zip(targets, saved, strict=True):
            if target.role is Role.STATE:
                writes += _restore_state(target, old_value, applied)
            elif loss_finite is not None and old_value is not None:
                writes.append(_restore_loss_tracker(target, old_value, increment, loss_finite))
    return writes


def _restore_state(target: Target, old_value: tf.Tensor | None, applied: tf.Tensor) -> list[tf.Operation]:
    variables = [target.variable]
    if target.backup is not None:
        variables.append(target.backup)
        backup_value = target.backup.read_value()
        if old_value is None:
            old_value = backup_value
        elif old_value.dtype.is_floating:  # Code that the step cannot observe may have corrupted it already.
            old_value = tf.where(tf.math.is_finite(old_value), old_value, backup_value)
    if old_value is None:
        return []
    value = tf.where(applied, target.variable.read_value(), old_value)
    return [_replicas.assign_own_copy(variable, value) for variable in variables]


def _restore_loss_tracker(
    target: Target, old_value: tf.Tensor, increment: tf.Tensor | None, loss_finite: tf.Tensor
) -> tf.Operation:
    """A count of 0 would read as a loss of 0, so until the first finite loss the count is NaN."""
    value = target.variable.read_value()
    can_clear_nan = increment is not None or (target.write is not None and target.write.graph is None)
    if target.role is Role.LOSS_COUNT and can_clear_nan:
        if increment is not None:
            value = tf.where(tf.math.is_nan(old_value), increment, value)
        old_value = tf.where(tf.equal(old_value, 0), tf.constant(math.nan, old_value.dtype), old_value)
    return _replicas.assign_own_copy(target.variable, tf.where(loss_finite, value, old_value))
