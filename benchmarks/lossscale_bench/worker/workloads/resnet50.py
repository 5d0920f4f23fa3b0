"""ResNet-50 on patches of photographs, with arbitrary labels."""

from typing import Any

import keras
import numpy as np

from lossscale_bench.worker.workloads import classifier, photographs


def task(full_size: bool) -> dict[str, Any]:
    side, batch_size = (224, 64) if full_size else (64, 4)
    images = photographs.load_patches(side, 256, stride=24)  # Without overlap, the photographs hold four large ones.
    model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3), classifier_activation=None)
    return {
        "model": model,
        "loss": classifier.compute_cross_entropy,
        "data": (images, np.arange(len(images), dtype=np.int32)),
        "batch_size": batch_size,
        "note": f"ResNet-50 on {side}x{side} images" + ("" if full_size else " (shrunk from 224x224 for a CPU)"),
    }
