"""A workload with what needs special handling on a GPU: int32 data, a sparse gradient and a convolution."""

import keras
import numpy as np
import tensorflow as tf


def task():
    layers = [keras.layers.Embedding(9, 8), keras.layers.Conv1D(8, 2, use_bias=False)]
    return {
        "model": keras.Sequential([keras.Input([4], dtype="int32"), *layers]),
        "loss": lambda model, batch, reduce: reduce(tf.square(tf.cast(model(batch), tf.float32))),
        "data": np.arange(64, dtype=np.int32).reshape(16, 4) % 9,
        "batch_size": 16,
    }
