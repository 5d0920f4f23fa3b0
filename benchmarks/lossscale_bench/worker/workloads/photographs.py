"""Patches of the two photographs that scikit-learn ships (CC BY 2.0, by danielbuechele and vultilion)."""

import functools

import numpy as np
from sklearn.datasets import load_sample_images


@functools.cache
def load_patches(side: int, limit: int | None = None, stride: int | None = None) -> np.ndarray:
    """Returns patches, `[count, side, side, 3]` from 0 to 1, in a fixed order. Without `stride` none overlap."""
    squares = [
        image[top : top + side, left : left + side]
        for image in load_sample_images().images
        for top in range(0, image.shape[0] - side + 1, stride or side)
        for left in range(0, image.shape[1] - side + 1, stride or side)
    ]
    order = np.random.default_rng(0).permutation(len(squares))[:limit]
    return np.array([squares[i] for i in order], np.float32) / 255
