"""A stack of dense layers: two variables a layer, and little else."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.worker.task import Reduce

_WIDTH = 512
_EXAMPLE_COUNT = 32


def task(size: int) -> dict[str, Any]:
    # He's initializer keeps the activations' size through any number of layers, so float16 has a gradient.
    layers = [keras.layers.Dense(_WIDTH, "relu", kernel_initializer="he_normal") for _ in range(size)]

    def compute_loss(model: keras.Model, batch: tuple[tf.Tensor, tf.Tensor], reduce: Reduce) -> tf.Tensor:
        return reduce(tf.square(tf.cast(model(batch[0]), tf.float32) - batch[1]))

    return {
        "model": keras.Sequential([keras.Input([_WIDTH]), *layers]),
        "loss": compute_loss,
        "data": tuple(np.random.default_rng(0).random((2, _EXAMPLE_COUNT, _WIDTH), np.float32)),
        "batch_size": _EXAMPLE_COUNT,
        "note": f"{size} dense layers of {_WIDTH} ({2 * size} variables) on random numbers",
    }
