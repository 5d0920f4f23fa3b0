"""Your own model for `run --workload`, `parity --task` and `numerics --task`, and one with a mistake to find."""

import keras
import numpy as np
import tensorflow as tf


def task():
    x = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])

    def compute_loss(model, batch, reduce):
        inputs, targets = batch
        return reduce(tf.square(tf.cast(model(inputs, training=True), tf.float32) - targets))

    return {"model": model, "loss": compute_loss, "data": (x, np.sin(x[:, :1]))}


def with_a_factor_of_n():
    """Each replica takes its own mean, and the optimizer adds them up."""
    correct = task()
    return {**correct, "loss": lambda model, batch, reduce: correct["loss"](model, batch, tf.reduce_mean)}
