"""A recurrent model with a fixed global batch size and learning rate: `reduce_loss` is the only normalization."""

import functools

import keras
import numpy as np
import tensorflow as tf
from devices import compare, fit

import lossscale


def train(strategy: tf.distribute.Strategy) -> list[float]:
    keras.utils.set_random_seed(0)
    series = np.sin(np.random.rand(11, 1, 1) * np.arange(6)[:, None]).astype(np.float32)
    with strategy.scope():
        lstm = functools.partial(keras.layers.LSTM, use_cudnn=False)  # cuDNN rejects an empty replica batch.
        layers = [lstm(4), keras.layers.RepeatVector(6), lstm(1, return_sequences=True)]
        model = keras.Sequential([keras.Input([6, 1]), *layers])
        optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.5))
        optimizer.build(model.trainable_weights)
    dataset = tf.data.Dataset.from_tensor_slices(series).batch(4)
    return fit(
        strategy, model, optimizer, lambda batch: lossscale.reduce_loss(tf.square(model(batch) - batch)), dataset
    )


if __name__ == "__main__":
    compare(train)
