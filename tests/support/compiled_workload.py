"""Compiled linear models on a shuffled dataset."""

import keras
import numpy as np
import tensorflow as tf

from examples import short_last_batch


def create_dataset():
    x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(64).batch(8)


def create_default_task():
    """Has Keras's default train_step, and a metric that is built lazily."""
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    return {"model": model, "data": create_dataset()}


def create_exact_task():
    """Its train_step reduces with `lossscale.reduce_loss`."""
    inputs = keras.Input([2])
    model = short_last_batch.ExactModel(inputs, keras.layers.Dense(1)(inputs))
    model.compile("sgd", keras.losses.MeanSquaredError(reduction=None))
    return {"model": model, "data": create_dataset()}
