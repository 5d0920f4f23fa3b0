"""Two workloads that differ by one `tf.math.lgamma` in a function of its own."""

import keras
import numpy as np
import tensorflow as tf


def add_log_gamma(outputs):
    return tf.math.lgamma(outputs)


def _make_workload(transform):
    def compute_loss(model, batch, reduce):
        outputs = tf.square(tf.cast(model(batch), tf.float32)) + 3
        return reduce(transform(outputs))

    return {
        "model": keras.Sequential([keras.Input([4]), keras.layers.Dense(256)]),
        "loss": compute_loss,
        "data": np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32),
        "batch_size": 256,
    }


def with_lgamma():
    return _make_workload(add_log_gamma)


def without_lgamma():
    return _make_workload(tf.identity)
