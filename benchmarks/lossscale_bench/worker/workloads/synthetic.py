"""Workloads with a trivial loss, so that the optimizer is all that is timed."""

import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def _create_task(values: list[Any], loss: Callable[[list[tf.Variable]], tf.Tensor], note: str) -> dict[str, Any]:
    model = types.SimpleNamespace(trainable_variables=[tf.Variable(value) for value in values])
    return {"model": model, "data": (), "loss": lambda model, *_: loss(model.trainable_variables), "note": note}


def scalars(size: int) -> dict[str, Any]:
    """TensorFlow's own workload: the cost of each variable."""
    return _create_task([float(i % 200) for i in range(size)], tf.add_n, f"{size} float32 scalars and their sum")


def weights(size: int) -> dict[str, Any]:
    """The cost of each weight: about `size` of them, in 32 matrices of three shapes."""
    fractions = [1, 2, 1, 4] * 8
    rows = [max(1, round(size * fraction / sum(fractions) / 512)) for fraction in fractions]
    values = [lambda n=n, i=i: tf.random.stateless_normal([n, 512], [0, i]) for i, n in enumerate(rows)]
    note = f"{sum(rows) * 512:,} float32 weights in {len(rows)} matrices and half their sum of squares"
    return _create_task(values, lambda variables: tf.add_n([tf.nn.l2_loss(v) for v in variables]), note)
