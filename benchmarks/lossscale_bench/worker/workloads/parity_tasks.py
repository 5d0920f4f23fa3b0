"""Four small models from situations in which more devices tend to change the numbers."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.worker.task import Reduce
from lossscale_bench.worker.workloads import classifier, photographs

layers = keras.layers


def _cast_to_float32(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32)


def image() -> dict[str, Any]:
    """A denoiser whose loss has terms of different shapes and a weight penalty."""
    clean = photographs.load_patches(8, 256)
    noisy = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape).astype(np.float32)
    model = keras.Sequential(
        [
            keras.Input([8, 8, 3]),
            layers.Conv2D(8, 3, padding="same", activation="tanh"),
            layers.Conv2D(3, 3, padding="same"),
        ]
    )
    filters = np.random.default_rng(1).normal(0, 0.3, (3, 3, 3, 6)).astype(np.float32)

    def extract_features(images: tf.Tensor) -> tf.Tensor:
        return tf.tanh(tf.nn.conv2d(images, filters, 2, "VALID"))

    def compute_loss(model: keras.Model, batch: Any, reduce: Reduce) -> tf.Tensor:
        output = _cast_to_float32(model(batch[0]))
        target = batch[1]
        perceptual = tf.square(extract_features(output) - extract_features(target))
        l1 = tf.abs(output - target)
        penalty = tf.add_n([tf.nn.l2_loss(layer.kernel.value) for layer in model.layers])
        return 0.7 * reduce(perceptual) + 0.3 * reduce(l1) + 1e-3 * reduce(penalty)

    note = (
        "a convolutional denoiser on photographs: alpha * perceptual (fixed random filters) + beta * l1 + a "
        "weight penalty"
    )
    return {
        "model": model,
        "loss": compute_loss,
        "data": (noisy, clean),
        "optimizer": lambda: keras.optimizers.SGD(0.05, 0.5),
        "note": note,
    }


def lstm() -> dict[str, Any]:
    model = keras.Sequential(
        [
            keras.Input([8, 8]),
            layers.LSTM(12, use_cudnn=False),  # The cuDNN kernel rejects an empty shard.
            layers.RepeatVector(8),
            layers.LSTM(12, return_sequences=True, use_cudnn=False),
            layers.Dense(8),
        ]
    )
    return {
        "model": model,
        "loss": lambda model, rows, reduce: reduce(tf.square(_cast_to_float32(model(rows)) - rows)),
        "data": classifier.load_digit_data()[0].reshape(-1, 8, 8),
        "optimizer": lambda: keras.optimizers.Adam(0.01, epsilon=1e-4),
        "note": "an LSTM autoencoder that reads handwritten digits row by row",
    }


def speech() -> dict[str, Any]:
    """Classifies the pitch in each frame of a synthetic utterance. Each shard is padded to its own longest."""
    random = np.random.default_rng(0)
    example_count = 256
    maximum_length = 24
    pitches = random.integers(5, size=(example_count, maximum_length // 4)).repeat(4, 1)
    lengths = random.integers(4, maximum_length + 1, example_count)
    waves = np.sin(2 * np.pi * (2 + 2.5 * pitches[..., None]) * np.arange(32) / 32) + random.normal(
        0, 0.7, (example_count, maximum_length, 32)
    )
    spectra = np.log1p(np.abs(np.fft.rfft(waves))).astype(np.float32)
    model = keras.Sequential(
        [keras.Input([None, 17]), layers.Conv1D(16, 3, padding="causal", activation="tanh"), layers.Dense(5)]
    )

    def compute_loss(model: keras.Model, batch: Any, reduce: Reduce) -> tf.Tensor:
        frames = tf.reduce_max(tf.concat([batch[2], [1]], 0))
        mask = tf.sequence_mask(batch[2], frames)
        return classifier.compute_cross_entropy(
            model, (batch[0][:, :frames], batch[1][:, :frames]), lambda losses: reduce(losses, mask)
        )

    return {
        "model": model,
        "loss": compute_loss,
        "data": (spectra, np.int32(pitches), np.int32(lengths)),
        "optimizer": lambda: keras.optimizers.SGD(
            keras.optimizers.schedules.CosineDecay(0.2, 40), 0.5, global_clipnorm=1.0
        ),
        "variables_on_cpu": True,
        "note": (
            "a frame classifier on synthetic speech: variables on the CPU, shards of different lengths, global "
            "clipping, a schedule"
        ),
    }


def metrics() -> dict[str, Any]:
    images, digits = classifier.load_digit_data()
    return {
        "model": keras.Sequential([keras.Input([64]), layers.Dense(16, "tanh"), layers.Dense(2)]),
        "loss": classifier.compute_cross_entropy,
        "data": (images[:321], digits[:321] % 2),
        "optimizer": lambda: keras.optimizers.SGD(0.1, 0.5),
        "predict": lambda model, batch: (batch[1], tf.argmax(model(batch[0]), -1)),
        "note": "odd or even digits, with an epoch's loss, precision and recall; the last batch has one row",
    }
