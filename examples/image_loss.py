"""A loss with terms of different shapes and a weight penalty: reduce each term by itself."""

import keras
import numpy as np
import tensorflow as tf
from devices import compare, fit

import lossscale


def train(strategy: tf.distribute.Strategy) -> list[float]:
    keras.utils.set_random_seed(0)
    images = np.random.rand(7, 8, 8, 3).astype(np.float32)
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([8, 8, 3]), keras.layers.Conv2D(3, 3, padding="same", kernel_regularizer="l2")]
        )
        optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.1))

    def loss(batch: tf.Tensor) -> tf.Tensor:
        error = model(batch) - batch
        perceptual = tf.square(tf.nn.avg_pool2d(error, 4, 4, "VALID"))  # Stands in for a feature network.
        penalty = tf.add_n(model.losses)  # A scalar, so it counts once.
        return (
            0.7 * lossscale.reduce_loss(perceptual)
            + 0.3 * lossscale.reduce_loss(tf.abs(error))
            + lossscale.reduce_loss(penalty)
        )

    return fit(strategy, model, optimizer, loss, tf.data.Dataset.from_tensor_slices(images).batch(4))


if __name__ == "__main__":
    compare(train)
