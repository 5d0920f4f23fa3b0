"""The overflows that `unscale` has seen, which the user's clipping could hide from the step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lossscale import _gradients, _private, _replicas, _variables
from lossscale._gradients import Gradient
from lossscale._variables import Variable

_FLAG_COUNT = 1024  # Beyond this many gradients, indices share a flag.
_TAPE_VERDICT = "_lossscale_tape_verdict"


class OverflowRecord:
    """The overflows since the last step, for gradients whose origin is incomplete."""

    def __init__(self) -> None:
        self.flags = _variables.create_per_replica_variable("overflows_by_hand", np.zeros(_FLAG_COUNT, np.float32))
        self.vectorized_count = _variables.create_per_replica_variable("vectorized_overflows", np.zeros(3, np.int64))
        self._length = 0
        self._is_vectorized = False

    def add_flags(self, overflow_flags: tf.Tensor) -> Any:
        """Records `overflow_flags`, and returns what the unscaled gradients must depend on."""
        self._length = overflow_flags.shape[0]
        if "loop_body" in tf.get_current_name_scope():
            # `tf.vectorized_map` can only run operations with outputs, and this one adds to a variable on any device.
            self._is_vectorized = True
            delta = tf.cast(tf.reduce_any(overflow_flags), tf.uint64)
            handle = _variables.get_current_copy(self.vectorized_count).handle
            return tf.raw_ops.RngReadAndSkip(resource=handle, alg=tf.random.Algorithm.PHILOX.value, delta=delta)
        padded = tf.pad(tf.cast(overflow_flags, tf.float32), [[0, -self._length % _FLAG_COUNT]])
        folded = tf.reduce_max(tf.reshape(padded, [-1, _FLAG_COUNT]), 0)
        return self.flags.assign_add(folded)

    def pop_flags(self, gradients: Sequence[Gradient]) -> tf.Tensor:
        """Returns the flags once `gradients` are computed, and clears them."""
        with tf.control_dependencies([_gradients.get_values(g) for g in gradients if g is not None]):
            flags = self.flags.read_value() > 0
            if self._is_vectorized:
                flags |= self.vectorized_count.read_value()[0] > 0
                self.vectorized_count.assign(tf.zeros([3], tf.int64))
        cleared = self.flags.assign(_variables.add_control_dependencies(flags, tf.zeros([_FLAG_COUNT])))
        return _variables.add_control_dependencies(cleared, tf.gather(flags, np.arange(self._length) % _FLAG_COUNT))


def write_tape_verdict(sources: Sequence[Variable], finite: tf.Tensor) -> None:
    """Stores a scaling tape's `finite` with its first variable, since a step in another function sees only zeros."""
    variables = [_variables.get_tf_variable(source) for source in sources if _variables.is_variable(source)]
    if not variables or _private.tensorflow.is_exporting():  # No exported object tracks the verdict.
        return
    attributes = vars(variables[0])

    def create_verdict() -> None:
        attributes[_TAPE_VERDICT] = _variables.create_variable("tape_finite", True, "bool").value

    if _TAPE_VERDICT not in attributes:
        _replicas.run_in_creation_scope(_replicas.get_strategy_or_none(), create_verdict)
    _replicas.assign_own_copy(attributes[_TAPE_VERDICT], finite)


def pop_tape_overflows(variables: Sequence[Variable]) -> list[tf.Tensor]:
    """Returns the negation of each verdict that is stored with `variables`, and resets the verdict."""
    flags = []
    for variable in variables:
        verdict = vars(_variables.get_tf_variable(variable)).get(_TAPE_VERDICT)
        if verdict is not None and not _private.tensorflow.is_exporting():
            flags.append(~verdict.read_value())
            _replicas.assign_own_copy(verdict, tf.constant(True))
    return flags


def restore_overflows(gradients: list[Gradient], overflow_flags: Sequence[tf.Tensor]) -> list[Gradient]:
    """Makes each flagged gradient NaN, so that all replicas see it. Flags of another length apply to all gradients."""
    if not overflow_flags:
        return gradients
    count = len(gradients)
    per_gradient = [flags for flags in overflow_flags if flags.shape == [count]]
    shared = [tf.reduce_any(flags) for flags in overflow_flags if flags.shape != [count]]
    combined = tf.zeros([count], tf.bool)
    for flags in [*per_gradient, *shared]:
        combined |= flags
    return list(map(_gradients.multiply, gradients, tf.unstack(tf.where(combined, math.nan, 1.0), count)))
