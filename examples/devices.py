"""Runs an example on one device and on two, and shows that the results agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def compare(train: Callable[[tf.distribute.Strategy], Any], variables_on_cpu: bool = False) -> None:
    """Uses two logical CPUs, so that it runs anywhere. On GPUs, `MirroredStrategy()` takes them all."""
    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if variables_on_cpu:
        two = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], parameter_device="CPU:0")
    else:
        two = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    results = [np.hstack(train(strategy)) for strategy in (tf.distribute.get_strategy(), two)]
    print(f"1 device:  {results[0]}\n2 devices: {results[1]}")
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4)


def fit(
    strategy: tf.distribute.Strategy, model: Any, optimizer: Any, loss: Callable[..., tf.Tensor], dataset: Any
) -> list[float]:
    """One epoch. Each replica's loss is its share, so the shares are summed."""

    @tf.function(reduce_retracing=True)
    def step(batch: Any) -> tf.Tensor:
        def on_replica(batch: Any) -> tf.Tensor:
            with tf.GradientTape() as tape:
                share = loss(batch)
                scaled = optimizer.scale_loss(share)
            optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
            return share

        return strategy.reduce("SUM", strategy.run(on_replica, (batch,)), axis=None)

    return [float(step(batch)) for batch in strategy.experimental_distribute_dataset(dataset)]
