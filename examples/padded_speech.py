"""Variables on the CPU, differently padded shards, global clipping and a schedule. The mask weights the loss."""

import keras
import numpy as np
import tensorflow as tf
from devices import compare, fit

import lossscale


def train(strategy: tf.distribute.Strategy) -> list[float]:
    keras.utils.set_random_seed(0)
    utterances = tf.ragged.constant(
        [np.random.rand(n, 4).astype(np.float32) for n in (2, 9, 4, 3, 7, 1, 5)], ragged_rank=1
    )
    with strategy.scope():
        model = keras.Sequential([keras.Input([None, 4]), keras.layers.Dense(4)])
        schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
        # The optimizer clips the sum of the replicas' gradients.
        optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(schedule, global_clipnorm=0.5))

    def compute_loss(shard: tf.RaggedTensor) -> tf.Tensor:
        frames = shard.to_tensor()
        return lossscale.reduce_loss(tf.square(model(frames) - frames), tf.sequence_mask(shard.row_lengths()))

    return fit(strategy, model, optimizer, compute_loss, tf.data.Dataset.from_tensor_slices(utterances).batch(4))


if __name__ == "__main__":
    compare(train, variables_on_cpu=True)
