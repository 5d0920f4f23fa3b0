"""Statistics of a tensor, and of its difference from the float32 reference."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

FLOAT16_MAX = 65504.0
_EXPONENTS = np.arange(255) - 127
_UNDERFLOW_EXPONENT = -25  # float16 rounds magnitudes below 2**-25 to 0.
_SUBNORMAL_ROUNDING_ERROR = 2.0**-24 / np.sqrt(12)  # The root mean square, for float16.


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def get_float_tensors(structure: Any) -> list[tf.Tensor]:
    """Returns the floating-point tensors in `structure`. A ragged or sparse tensor contributes its values."""
    leaves = [leaf for leaf in keras.tree.flatten(structure) if tf.is_tensor(leaf)]
    return list(filter(is_float_tensor, tf.nest.flatten(leaves, expand_composites=True)))


def to_numpy(tensor: Any) -> np.ndarray:
    """Returns a read-only float32 array. Unlike `numpy()`, it does not copy a float32 tensor on the host."""
    values = tensor.values if isinstance(tensor, tf.IndexedSlices) else tf.convert_to_tensor(tensor)
    return np.asarray(memoryview(tf.cast(values, tf.float32)))


def compute_squared_norm(tensor: Any) -> float:
    values = to_numpy(tensor).ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        return float(values @ values)


def is_finite(tensor: Any) -> bool:
    return tensor is None or bool(np.isfinite(to_numpy(tensor)).all())


def get_max_abs(tensor: Any) -> float:
    values = to_numpy(tensor)
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def has_overflow(values: np.ndarray) -> bool:
    """Returns whether there is a NaN or +inf. Masks produce -inf on purpose, so it counts only if it propagates."""
    return not values.max(initial=0) < np.inf


def has_rounded_integers(values: np.ndarray, reference: np.ndarray) -> bool:
    """Returns whether `reference` holds only integers, such as token ids, and rounding changed one."""
    return bool((values != reference).any() and (reference == np.rint(reference)).all())


def get_unmasked_max_abs(tensor: tf.Tensor) -> float:
    """Like `get_max_abs`, but ignores a mask constant: a minimum that lies far below all other values."""
    values = to_numpy(tensor)
    low = float(values.min(initial=0))
    high = float(values.max(initial=0))
    return -low if -low > high and ((values > 0.99 * low) & (values < 0.01 * low)).any() else high


def compute_relative_error(tensor: tf.Tensor, reference_tensor: tf.Tensor) -> float:
    """Returns the norm of the difference over the reference's norm, without the elements that both mask."""
    values = to_numpy(tensor).astype(np.float64)
    reference = to_numpy(reference_tensor).astype(np.float64)
    unmasked = ~((values == -np.inf) & (reference < -FLOAT16_MAX))
    difference_norm = float(np.linalg.norm(values[unmasked] - reference[unmasked]))
    error = difference_norm / max(float(np.linalg.norm(reference[unmasked])), 1e-30)
    return np.inf if np.isnan(error) else error


def substitute_values(tensor: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns a new tensor with `values`, and with the mask and logits that Keras attached to `tensor`.

    Its gradient flows to `tensor`, since the model may compute gradients in its forward pass.
    """
    result = tf.identity(tensor) if values is tensor else tf.grad_pass_through(lambda _: tf.identity(values))(tensor)
    vars(result).update(vars(tensor))
    return result


@dataclasses.dataclass
class ExponentHistogram:
    """Counts finite nonzero values by their binary exponent, and tracks the largest magnitude."""

    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(255, np.int64))
    largest: float = 0.0

    def add_tensor(self, tensor: Any) -> Self:
        magnitudes = np.abs(to_numpy(tensor)).ravel()
        counts = np.bincount(magnitudes.view(np.int32) >> 23, minlength=256)
        if counts[255]:
            magnitudes = magnitudes[np.isfinite(magnitudes)]
        self.largest = max(self.largest, float(magnitudes.max(initial=0)))
        self.counts[1:] += counts[1:255]
        return self

    def __add__(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts, max(self.largest, other.largest))

    @property
    def smallest(self) -> float:
        """The smallest magnitude, rounded down to a power of two."""
        return float(2.0 ** _EXPONENTS[self.counts > 0][0]) if self.counts.any() else 0.0

    def get_underflow_fraction(self, exponent: int = 0) -> float:
        """Returns the fraction of the values that float16 rounds to 0 at the scale `2**exponent`."""
        return float(self.counts[_EXPONENTS + exponent < _UNDERFLOW_EXPONENT].sum() / max(self.counts.sum(), 1))

    def estimate_underflow_error(self, exponent: int) -> float:
        """Returns the error from float16's subnormal rounding at the scale `2**exponent`, relative to the norm."""
        magnitudes = 1.5 * 2.0 ** (_EXPONENTS + exponent)
        squared_error = self.counts @ np.minimum(magnitudes, _SUBNORMAL_ROUNDING_ERROR) ** 2
        squared_norm = self.counts @ magnitudes**2
        return float(np.sqrt(squared_error / squared_norm)) if squared_norm else 0.0


def _to_matrix(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


class Difference:
    """Compares finite values with their float32 reference. A row is a slice along the last axis.

    `is_random` means that the values depend on random draws. Those differ between dtypes, so only norms are compared.
    """

    def __init__(self, values: np.ndarray, reference: np.ndarray) -> None:
        self._values = _to_matrix(values)
        self._reference = _to_matrix(reference)
        self._errors = self._values - self._reference
        self._row_norms = np.einsum("ij,ij->i", self._reference, self._reference, dtype=np.float64)  # Squared.
        self._row_errors = np.einsum("ij,ij->i", self._errors, self._errors, dtype=np.float64)

    @property
    def relative_error(self) -> float:
        return float(np.sqrt(self._row_errors.sum() / max(self._row_norms.sum(), 1e-60)))

    def is_widespread(self, is_random: bool) -> bool:
        """Returns whether a quarter of the rows are 10% off. A few may differ, as when rounding changes an argmax."""
        if is_random:
            return self._reference.size >= 256 and self._has_different_norm(8)
        wrong_row_count = (self._row_errors > 0.01 * self._row_norms).sum()
        return self.relative_error > 0.1 and wrong_row_count * 4 >= (self._row_norms > 0).sum()

    def is_large_anywhere(self, is_random: bool) -> bool:
        """Returns whether a significant row is 50% off, or a significant value has become 0."""
        if is_random:
            zero_row_count = (~self._values.any(axis=1)).sum()
            return self._has_different_norm(2) or zero_row_count > 1.5 * (self._row_norms == 0).sum()
        if (self._row_errors > 0.25 * np.maximum(self._row_norms, 0.01 * np.median(self._row_norms))).any():
            return True
        return bool((np.abs(self._reference[self._values == 0]) > 0.1).any())

    def has_wrong_column(self) -> bool:
        """Returns whether a column of typical size is 25% off."""
        norms = np.einsum("ij,ij->j", self._reference, self._reference, dtype=np.float64)
        errors = np.einsum("ij,ij->j", self._errors, self._errors, dtype=np.float64)
        return bool((errors > np.maximum(norms, 0.25 * norms.mean()) / 16).any())

    def _has_different_norm(self, factor: float) -> bool:
        squared_norm = np.einsum("ij,ij->", self._values, self._values, dtype=np.float64)
        return not self._row_norms.sum() / factor**2 <= squared_norm <= self._row_norms.sum() * factor**2
