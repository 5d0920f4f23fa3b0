"""A transformer language model on random tokens. Its embedding has a sparse gradient."""

from typing import Any

import keras
import numpy as np

from lossscale_bench.worker.workloads import classifier


def task(full_size: bool) -> dict[str, Any]:
    depth, width, length, words, batch_size = (6, 512, 256, 32_000, 32) if full_size else (2, 128, 32, 4000, 4)
    tokens = keras.Input([length], dtype="int32")
    x = keras.layers.Embedding(words, width)(tokens)
    for _ in range(depth):
        normal = keras.layers.LayerNormalization()(x)
        x += keras.layers.MultiHeadAttention(width // 64, 64)(normal, normal, use_causal_mask=True)
        x += keras.layers.Dense(width)(keras.layers.Dense(4 * width, "gelu")(keras.layers.LayerNormalization()(x)))
    text = np.random.default_rng(0).integers(words, size=(256, length + 1), dtype=np.int32)
    shrunk = "" if full_size else " (shrunk from 6 layers of 512 for a CPU)"
    return {
        "model": keras.Model(tokens, keras.layers.Dense(words)(keras.layers.LayerNormalization()(x))),
        "loss": classifier.compute_cross_entropy,
        "data": (text[:, :-1], text[:, 1:]),
        "batch_size": batch_size,
        "note": f"a transformer of {depth} layers of {width}, {length} tokens long, {words:,} words{shrunk}",
    }
