"""`Model.fit` on several devices with a short last batch, giving one device's loss and weights.

Keras averages each replica's mean, which is wrong when the shards differ in size and NaN when one is empty.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import lossscale


class ExactModel(keras.Model):
    """Compile it with a loss that does not reduce, such as `MeanSquaredError(reduction=None)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.epoch_loss = keras.metrics.Mean(name="loss")

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.epoch_loss]

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            losses = self.loss(y, self(x, training=True))
            loss = lossscale.reduce_loss(losses, weights) + sum(map(lossscale.reduce_loss, self.losses))
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        self.epoch_loss.update_state(losses, weights)
        return {"loss": self.epoch_loss.result()}


def padded(dataset: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
    """Evens batches out with rows of weight 0. Needed only if the *first* batch is uneven, which crashes fit."""

    def pad(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rows = tf.shape(x)[0]
        index = tf.range(rows + -rows % replicas)
        return tf.gather(x, index % rows), tf.gather(y, index % rows), tf.cast(index < rows, tf.float32)

    return dataset.map(pad)


def train(strategy: tf.distribute.Strategy) -> tuple[float, np.ndarray]:
    x = np.linspace(-1, 1, 18, dtype=np.float32).reshape(9, 2)  # Batches of 4, 4 and 1.
    with strategy.scope():
        inputs = keras.Input([2])
        model = ExactModel(inputs, keras.layers.Dense(1, kernel_initializer="ones")(inputs))
        model.compile(
            lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.1)), keras.losses.MeanSquaredError(reduction=None)
        )
    history = model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(4), shuffle=False, verbose=0)
    return history.history["loss"][0], model.get_weights()[0].ravel()


if __name__ == "__main__":
    from devices import compare

    compare(train)
