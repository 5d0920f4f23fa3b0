"""The wrapper's step counters, and the variables whose gradients overflowed."""

import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lossscale import _gradients, _variables
from lossscale._variables import Variable

# Training counts as stalled after this many consecutive skips that a lower scale cannot end.
STALL_THRESHOLD = 10


class StepCounters:
    """Counters that a step updates with plain arithmetic, so that XLA can compile it."""

    def __init__(self) -> None:
        names = ("steps", "skipped_steps", "skips_in_a_row", "skips_at_floor")
        self.variables = {name: _variables.create_variable(name, 0, "int64") for name in names}
        # By the paths of a step's variables: for each, the value of skipped_steps when it last overflowed.
        self.last_overflow_skip_counts: dict[tuple[str, ...], Variable] = {}
        self.last_steps: dict[tuple[str, ...], Variable] = {}  # By the same: the count after their latest step.
        self._users: dict[tuple[str, ...], list[_variables.WeakIdentityRef]] = {}
        self.nonfinite_losses: tf.Variable | None = None
        self.losses_are_counted = False
        self._has_warned = False

    @property
    def steps(self) -> Variable:
        """The step count, which has a copy on every device that holds optimizer state."""
        return self.variables["steps"]

    @property
    def device(self) -> str:
        """The device of the current copy of the counters."""
        return str(_variables.get_tf_variable(self.steps).device)

    def is_registered(self, variables: Sequence[Variable]) -> bool:
        return _get_marker(variables) in self._users.get(_get_paths(variables), ())

    def register_variables(self, variables: Sequence[Variable]) -> None:
        """Creates the counters for a list of variables, and drops those of lists that were freed."""
        if not variables or self.is_registered(variables):
            return
        paths = _get_paths(variables)
        self._users.setdefault(paths, []).append(_get_marker(variables))
        self._users = {
            p: live for p, users in self._users.items() if (live := [u for u in users if u.get() is not None])
        }
        self.last_overflow_skip_counts = {
            p: skip_counts for p, skip_counts in self.last_overflow_skip_counts.items() if p in self._users
        }
        self.last_steps = {p: last for p, last in self.last_steps.items() if p in self._users}
        if paths not in self.last_overflow_skip_counts:
            with tf.distribute.get_strategy().extended.colocate_vars_with(_variables.get_tf_variable(self.steps)):
                self.last_overflow_skip_counts[paths] = _variables.create_variable(
                    "overflowed_at", np.zeros(len(paths)), "int64"
                )
                self.last_steps[paths] = _variables.create_variable("last_step", 0, "int64")

    def get_last_step(self, variables: Sequence[Variable]) -> Variable:
        return self.last_steps[_get_paths(variables)]

    def count_step(self) -> tf.Operation:
        return _variables.get_tf_variable(self.steps).assign_add(1, read_value=False)

    def record_step(
        self, applied: tf.Tensor, overflow_flags: tf.Tensor, variables: Sequence[Variable], is_stalled: tf.Tensor
    ) -> list[tf.Operation]:
        if tf.executing_eagerly() and applied:
            zeros = dict.fromkeys(("skips_in_a_row", "skips_at_floor"), tf.constant(0, tf.int64))
            return [self.count_step(), *_variables.assign_values(self.variables, zeros)]
        old, skipped = _variables.read_values(self.variables), tf.cast(~applied, tf.int64)
        new = {
            "steps": old["steps"] + skipped + tf.cast(applied, tf.int64),  # So that XLA writes it with the others.
            "skipped_steps": old["skipped_steps"] + skipped,
            "skips_in_a_row": (old["skips_in_a_row"] + 1) * skipped,
            # Skips that a lower scale cannot end: at `min_scale`, or with a non-finite loss.
            "skips_at_floor": (old["skips_at_floor"] + tf.cast(is_stalled, tf.int64)) * skipped,
        }
        skip_counts = _variables.get_tf_variable(self.last_overflow_skip_counts[_get_paths(variables)])
        marked = skip_counts.assign(
            tf.where(overflow_flags, new["skipped_steps"], skip_counts.read_value()), read_value=False
        )
        return [marked, *_variables.assign_values(self.variables, new)]

    def enable_loss_counting(self) -> None:
        """Makes `count_loss` count non-finite losses. Until then it adds no operation."""
        if self.nonfinite_losses is None:
            self.nonfinite_losses = _variables.create_per_replica_variable("nonfinite_losses", np.int64(0))

    def count_loss(self, loss: tf.Tensor) -> None:
        if self.nonfinite_losses is not None and tf.distribute.get_replica_context() is not None:
            self.losses_are_counted = True
            self.nonfinite_losses.assign_add(tf.cast(~_gradients.all_finite(loss), tf.int64))

    def get_overflowed_paths(self) -> list[str]:
        last = int(_variables.fetch_value(self.variables["skipped_steps"]))
        marked = (
            zip(paths, _variables.fetch_value(skip_counts))
            for paths, skip_counts in self.last_overflow_skip_counts.items()
        )
        return [path for pairs in marked for path, skip_count in pairs if skip_count == last > 0]

    def clear_overflows(self) -> None:
        for skip_counts in self.last_overflow_skip_counts.values():
            skip_counts.assign(np.zeros(skip_counts.shape))

    def warn_if_stalled(self) -> None:
        """Warns once when `skips_at_floor` reaches `STALL_THRESHOLD`. Synchronizes with the device."""
        if not tf.executing_eagerly() or _variables.is_in_v1_graph():
            return
        skips = int(self.variables["skips_at_floor"].numpy())
        had_warned, self._has_warned = self._has_warned, skips >= STALL_THRESHOLD
        if self._has_warned and not had_warned:
            warnings.warn(
                f"The last {skips} steps were skipped with a non-finite loss, or with the loss scale at its floor "
                "(min_scale), so training is stalled. Gradients are not finite, or too large, for "
                f"{format_paths(self.get_overflowed_paths())}. "
                "lossscale.diagnose(model, x, y) tells why, and what to do.",
                RuntimeWarning,
                stacklevel=3,
            )


def _get_paths(variables: Sequence[Variable]) -> tuple[str, ...]:
    return tuple(map(_variables.get_path, variables))


def _get_marker(variables: Sequence[Variable]) -> _variables.WeakIdentityRef:
    return _variables.WeakIdentityRef(_variables.get_tf_variable(variables[-1]))


def format_paths(paths: Sequence[str], max_count: int = 8) -> str:
    listed = ", ".join(paths[:max_count]) or "some variables"
    return f"{listed} and {len(paths) - max_count} more" if len(paths) > max_count else listed
