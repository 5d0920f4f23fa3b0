"""Recognizes gradients that one traced function has returned and another applies after the scale has moved.

A table has a row for each recent backward pass: its scale, which is 0 in an empty row, and then a fingerprint.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lossscale import _gradients
from lossscale._gradients import Gradient

EMPTY_TABLE = np.zeros([16, 5], np.float32)


def compute_fingerprint(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Returns the extrema of the first and the last gradient, which do not depend on the order of a reduction."""
    present = [_gradients.split_complex(_gradients.get_values(g))[0] for g in gradients if g is not None]
    extrema = [reduce(tensor) for tensor in (present[0], present[-1]) for reduce in (tf.reduce_min, tf.reduce_max)]
    return tf.stack([_gradients.cast(value, tf.float32) for value in extrema])


def compute_argument_fingerprint(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Returns the fingerprint that `gradients` had before the function that is being traced edited them."""
    present = [_gradients.get_values(g) for g in gradients if g is not None]
    return compute_fingerprint([_find_argument(present[0]), _find_argument(present[-1])])


def _find_argument(gradient: tf.Tensor) -> tf.Tensor:
    """Returns the only function argument that reaches `gradient` through tensors of its shape, or else `gradient`."""
    arguments, pending, visited = [], [gradient], set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in visited or not tf.is_symbolic_tensor(tensor):
            continue
        visited.add(id(tensor))
        if any(value.dtype == tf.resource for value in tensor.op.inputs):  # A variable or a call may be the source.
            return gradient
        if tensor.op.type == "Placeholder":
            arguments.append(tensor)
        pending += [value for value in tensor.op.inputs if value.dtype.is_floating and value.shape == gradient.shape]
    return arguments[0] if len(arguments) == 1 else gradient


def append_row(table: tf.Tensor, scale: tf.Tensor, fingerprint: tf.Tensor) -> tf.Tensor:
    return tf.concat([table[1:], tf.concat([scale[None], fingerprint], 0)[None]], 0)


def pop_scale(table: tf.Tensor, fingerprint: tf.Tensor, latest_scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the scale of the gradients with `fingerprint`, and the table without them.

    Gradients that match no row were edited or accumulated. They get `latest_scale`, and the table is cleared.
    """
    scales, rows = table[:, 0], table[:, 1:]
    matches = _are_equal(rows, fingerprint) & (scales > 0)
    is_latest = tf.equal(scales, latest_scale)
    latest_sum = tf.reduce_sum(tf.where(is_latest[:, None], rows, 0.0), 0)
    matches_latest = tf.reduce_any(matches & is_latest) | _are_equal(latest_sum, fingerprint)
    matches &= is_latest | ~matches_latest
    first_match = matches & tf.equal(tf.cumsum(tf.cast(matches, tf.float32)), 1)
    has_match = tf.reduce_any(matches)
    scale = tf.where(has_match, tf.reduce_sum(tf.where(first_match, scales, 0.0)), latest_scale)
    return scale, tf.where((has_match & ~first_match)[:, None], table, 0.0)


def _are_equal(rows: tf.Tensor, fingerprint: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(rows, fingerprint) | (tf.math.is_nan(rows) & tf.math.is_nan(fingerprint)), -1)
