"""The model behind the files in stored/.

`python -m tests.support.stored_model` writes those of a new format. Run it on the oldest supported Keras.
"""

import pickle
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import lossscale

STORED = Path(__file__).parents[1] / "library" / "stored"


def ours(inner):
    scale = lossscale.DynamicLossScale(1024, 3, 4, backoff=0.25, min_scale=0.5, max_scale=2**20, hysteresis=2)
    return lossscale.LossScaleOptimizer(inner, scale)


def compiled(wrap=ours, inner=lambda: keras.optimizers.SGD(0.1, momentum=0.9), loss="mae"):
    """One weight, starting at 1, whose gradient is the input."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(wrap(inner()), loss)
    return model


def train(model, *gradients):
    for gradient in gradients:
        # An infinite input would make the loss infinite. With 1e38 only the scaled gradient overflows.
        x = np.full([2, 1], min(gradient, 1e38) if len(model.weights) == 1 else gradient, np.float32)
        model.fit(x, np.full_like(x, -100), batch_size=2, verbose=0)
    return model


if __name__ == "__main__":
    folder = STORED / "format_1"
    folder.mkdir()
    saved = train(compiled(), np.inf, np.inf, 1.0)
    saved.save(folder / "model.keras")
    saved.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(weight=saved.weights[0], optimizer=saved.optimizer).write(str(folder / "checkpoint"))
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(saved.optimizer))
