"""A dense autoencoder on photographs. Its gradients are small enough to underflow in float16."""

from typing import Any

import keras
import tensorflow as tf

from lossscale_bench.worker.task import Reduce
from lossscale_bench.worker.workloads import photographs


def task() -> dict[str, Any]:
    data = photographs.load_patches(8).reshape(-1, 192)
    layers = [keras.layers.Dense(units, "relu", name=f"hidden_{i}") for i, units in enumerate((32, 16, 32), 1)]
    model = keras.Sequential([keras.Input([192]), *layers, keras.layers.Dense(192, "sigmoid", name="output")])

    def compute_loss(model: keras.Model, batch: tf.Tensor, reduce: Reduce) -> tf.Tensor:
        return reduce(tf.square(tf.cast(model(batch), tf.float32) - batch))

    return {
        "model": model,
        "loss": compute_loss,
        "data": data,
        "batch_size": len(data),
        "optimizer": lambda: keras.optimizers.Adam(0.003),
        "steps": 500,
        "note": f"a 192-32-16-32-192 autoencoder on {len(data):,} 8x8 patches of scikit-learn's two photographs",
    }
