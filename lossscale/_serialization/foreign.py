"""The stored state of a bare optimizer and of Keras's wrapper."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lossscale import _private
from lossscale._variables import Variable


def _starts_with_wrapper_state(values: Sequence[np.ndarray]) -> bool:
    """Returns whether `values` start with a count, a learning rate of 0 and a count, as a delegating optimizer's do."""
    counts = len(values) > 2 and all(v.shape == () and v.dtype.kind in "iu" for v in (values[0], values[2]))
    return counts and not np.any(values[1])


def split_stock_values(values: list[np.ndarray], has_parts: bool) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Splits `values` that Keras's wrapper may have stored into named scale state and the inner optimizer's values."""
    if not _starts_with_wrapper_state(values) or values[0] != 0:
        return {}, values
    # Its own step count and rate, which stay 0, and once built its counter and its scale.
    if len(values) > 4 and (not has_parts or _starts_with_wrapper_state(values[4:])):
        return {"good_steps": values[2], "scale": values[3]}, values[4:]
    return {}, values[2:] if not has_parts or _starts_with_wrapper_state(values[2:]) else values


def restore_checkpoint_entry(
    entry: _private.checkpoints.ForeignEntry, inner: Any, named: Mapping[str, Variable], unused: Sequence[Any]
) -> Any:
    """Restores a foreign checkpoint `entry`. Returns an object that must outlive the restore, or None."""
    if entry.has_slots or "loss_scale" in entry.siblings:
        raise ValueError(
            "This checkpoint holds a tf_keras or v1 optimizer that lossscale did not wrap. Restore it into the "
            "inner optimizer: tf.train.Checkpoint(optimizer=wrapper.inner_optimizer, ...).restore(path)."
        )
    if "inner_optimizer" not in entry.siblings:
        entry.forward_to(inner)
    elif entry.name == "_variables":  # Keras's wrapper, in the order that `split` gives.
        stock = tf.Module()
        for i, variable in enumerate([*unused, named.get("good_steps"), named.get("scale")]):
            setattr(stock, str(i), variable)
        entry.restore(stock)
        return stock
    return None
