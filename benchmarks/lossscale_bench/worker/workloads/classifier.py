"""A classifier for the UCI handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from lossscale_bench.worker.task import Reduce


def load_digit_data() -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels.astype(np.int32)


def compute_cross_entropy(model: keras.Model, batch: tuple[tf.Tensor, tf.Tensor], reduce: Reduce) -> tf.Tensor:
    logits = tf.cast(model(batch[0], training=True), tf.float32)
    return reduce(-tf.reduce_sum(tf.one_hot(batch[1], logits.shape[-1]) * tf.nn.log_softmax(logits), -1))


def task() -> dict[str, Any]:
    layers = [keras.layers.Dense(64, "relu", name=f"hidden_{i}") for i in (1, 2, 3)]
    return {
        "model": keras.Sequential([keras.Input([64]), *layers, keras.layers.Dense(10, name="logits")]),
        "loss": compute_cross_entropy,
        "data": load_digit_data(),
        "batch_size": 128,
        "optimizer": lambda: keras.optimizers.Adam(0.001),
        "steps": 600,
        "note": "a 64-64-64-64-10 classifier on scikit-learn's 1,797 handwritten digits",
    }


def drift() -> dict[str, Any]:
    note = "the classifier with its loss multiplied by a gain that rises from 1 to 1000 over the run"
    return {**task(), "gain": lambda progress: 1000**progress, "note": note}
