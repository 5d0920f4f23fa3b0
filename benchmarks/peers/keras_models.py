"""The Keras models of the comparisons, each with one batch of random data, and the optimizers."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers

import lossscale

ModelAndBatch = tuple[keras.Model, tuple[np.ndarray, np.ndarray]]


def _make_batch(
    shape: Sequence[int], class_count: int, token_count: int = 0, label_rank: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    labels = generator.integers(class_count, size=shape[:label_rank], dtype=np.int32)
    if token_count:
        return generator.integers(token_count, size=shape, dtype=np.int32), labels
    return generator.standard_normal(shape, dtype=np.float32), labels


def build_small() -> ModelAndBatch:
    hidden = [layers.Dense(256, "relu"), layers.BatchNormalization(), layers.Dense(128, "relu")]
    return keras.Sequential([keras.Input([64]), *hidden, layers.Dense(10)]), _make_batch([128, 64], 10)


def build_wide() -> ModelAndBatch:
    hidden = [layers.Dense(4096, "relu") for _ in range(8)]
    return keras.Sequential([keras.Input([4096]), *hidden, layers.Dense(10)]), _make_batch([256, 4096], 10)


def build_mobilenet() -> ModelAndBatch:
    model = keras.applications.MobileNetV2([96, 96, 3], weights=None, classes=100, classifier_activation=None)
    return model, _make_batch([64, 96, 96, 3], 100)


def build_resnet50() -> ModelAndBatch:
    return keras.applications.ResNet50(weights=None, classifier_activation=None), _make_batch([128, 224, 224, 3], 1000)


def _apply_attention_blocks(x: keras.KerasTensor, head_count: int, is_causal: bool) -> keras.KerasTensor:
    width = x.shape[-1]
    for _ in range(8):
        attention = layers.MultiHeadAttention(head_count, width // head_count)
        x = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=is_causal))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return x


def build_transformer() -> ModelAndBatch:
    tokens = keras.Input([256], dtype="int32")
    x = _apply_attention_blocks(layers.Embedding(32000, 768)(tokens), head_count=12, is_causal=True)
    return keras.Model(tokens, layers.Dense(32000)(x)), _make_batch([16, 256], 32000, token_count=32000, label_rank=2)


def build_lstm() -> ModelAndBatch:
    body = [layers.Embedding(20000, 256), layers.LSTM(512, return_sequences=True), layers.LSTM(512), layers.Dense(10)]
    return keras.Sequential([keras.Input([64], dtype="int32"), *body]), _make_batch([64, 64], 10, token_count=20000)


def build_recommender() -> ModelAndBatch:
    row_count = 2_000_000
    body = [layers.Embedding(row_count, 64), layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(10)]
    return keras.Sequential([keras.Input([26], dtype="int32"), *body]), _make_batch([2048, 26], 10, row_count)


BUILDERS: dict[str, Callable[[], ModelAndBatch]] = {
    "small": build_small,
    "wide": build_wide,
    "mobilenet": build_mobilenet,
    "resnet50": build_resnet50,
    "transformer": build_transformer,
    "lstm": build_lstm,
    "recommender": build_recommender,
}


def build_model(name: str) -> ModelAndBatch:
    """`name` is a key of `BUILDERS`, or a model of `keras.applications`, which gets 32 images of 128 by 128."""
    if name in BUILDERS:
        return BUILDERS[name]()
    build = getattr(keras.applications, name)
    model = build(input_shape=(128, 128, 3), weights=None, classes=100, classifier_activation=None)
    return model, _make_batch([32, 128, 128, 3], 100)


def build_compile_time_model(name: str) -> ModelAndBatch:
    """A model with a small batch and regression targets, so that tracing, compiling and the update dominate."""
    batch_size = 64 if name in ("small", "batch_norm") else 4
    if name == "small":
        hidden = [layers.Dense(128, "relu"), layers.BatchNormalization(), layers.Dense(64, "relu")]
        model = keras.Sequential([keras.Input([64]), *hidden, layers.Dense(10)])
    elif name == "batch_norm":
        blocks = [(layers.Dense(64), layers.BatchNormalization(), layers.ReLU()) for _ in range(32)]
        model = keras.Sequential([keras.Input([64]), *(layer for block in blocks for layer in block), layers.Dense(10)])
    elif name == "encoder":
        inputs = keras.Input([32, 128])
        model = keras.Model(inputs, _apply_attention_blocks(inputs, head_count=4, is_causal=False))
    else:
        model = getattr(keras.applications, name)(input_shape=(32, 32, 3), weights=None, classes=10)
    generator = np.random.default_rng(0)
    x = generator.standard_normal([batch_size, *model.input_shape[1:]], dtype=np.float32)
    return model, (x, generator.standard_normal([batch_size, *model.output_shape[1:]], dtype=np.float32))


def build_optimizer(implementation: str, initial_scale: float) -> keras.optimizers.Optimizer:
    """Adam: alone for "bare", in Keras's wrapper for "stock", and in ours for "lossscale"."""
    adam = keras.optimizers.Adam(1e-5)
    if implementation == "bare":
        return adam
    wrapper = {"stock": keras.optimizers.LossScaleOptimizer, "lossscale": lossscale.LossScaleOptimizer}[implementation]
    return wrapper(adam, initial_scale=initial_scale)
