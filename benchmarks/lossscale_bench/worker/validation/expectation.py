"""The gradients that a correct step may have, given the model's sensitivity to rounding. It needs only NumPy.

No fixed tolerance works: two correct float16 gradients of a new ResNet-50 differ by half their norm in most layers, and
by 1% in the last. So each tolerance follows the differences between gradients that are known to be correct.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]

TOLERANCE = 0.2  # The error allowed in a variable's gradient in addition to its noise, as a fraction of its norm.
_NOISE_FACTOR = 3  # A correct gradient lies within this multiple of the observed noise.
_MINIMUM_ELEMENT_COUNT = 256  # In fewer elements, the observed noise may be small by chance.
_NEGLIGIBLE_FRACTION = 1e-3  # Of the typical element. A gradient that should be zero holds this much rounding error.
_MAXIMUM_FACTOR = math.sqrt(2)  # Halfway to a missing factor of 2.
_STABLE_NOISE = 0.05  # If even the most stable variables have more relative noise, one sample does not bound it.
_NOISY_SAMPLE_COUNT = 16
_MINIMUM_NOISE_ELEMENT_COUNT = 8  # Rounding errors in fewer elements may repeat by chance.


class WrongStepError(Exception):
    pass


def compute_norm(array: np.ndarray) -> float:
    flat = np.ravel(array)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


class Expectation:
    """Bounds for a gradient, from correct ones.

    Args:
        exact: the gradient in float32.
        repeated: the same, with other random numbers.
        rounded: the gradient in the case's dtype policy, at weights that are perturbed by one rounding error.
        names: the variables' names.
        replica_count: how many replicas' gradients are summed.
    """

    def __init__(
        self, exact: Arrays, repeated: Arrays, rounded: Arrays, names: Sequence[str], replica_count: int
    ) -> None:
        self._exact = exact
        self._names = names
        self._replica_count = replica_count
        self._sizes = np.array([gradient.size for gradient in exact])
        self._norms = np.array([[compute_norm(gradient) for gradient in exact]])  # A row for each sample.
        self._noise = np.zeros(len(exact))  # The largest distance of a sample from `exact`.
        total_norm = compute_norm(self._norms[0])
        self.add_sample(repeated)
        self._is_random = compute_norm(self._noise) > _NEGLIGIBLE_FRACTION * total_norm
        self.add_sample(rounded)
        if not all(0 < compute_norm(row) < np.inf for row in self._norms):
            raise WrongStepError("the workload's first gradient is zero or not finite, so no step can be checked")
        self._negligible = _NEGLIGIBLE_FRACTION * total_norm * np.sqrt(self._sizes / self._sizes.sum())

    def add_sample(self, gradients: Arrays) -> None:
        distances = [compute_norm(gradient - exact) for gradient, exact in zip(gradients, self._exact, strict=True)]
        self._noise = np.maximum(self._noise, distances)
        self._norms = np.vstack([self._norms, [compute_norm(gradient) for gradient in gradients]])

    @property
    def _has_many_samples(self) -> bool:
        return len(self._norms) > 3

    @property
    def needs_more_samples(self) -> bool:
        return self._compute_spread(self._select_stable_variables()) > _STABLE_NOISE

    def check(self, gradients: Arrays) -> None:
        """`gradients` is the sum over the replicas, which all had the same batch."""
        norms = np.array([compute_norm(gradient) for gradient in gradients]) / self._replica_count
        self._check_no_gradient_is_missing(norms)
        self._check_stable_norm(norms)
        self._check_total_norm(norms)
        self._check_each_variable(gradients)

    def _get_norm_noise(self) -> np.ndarray:
        """Rounding changes a gradient's direction far more than its norm, but it takes many samples to show that."""
        return np.asarray(self._norms.std(0, ddof=1)) if self._has_many_samples else self._noise

    def _compute_spread(self, indices: np.ndarray) -> float:
        """Returns the mean relative noise in the norms of these variables."""
        spreads = self._get_norm_noise()[indices] / self._norms.mean(0)[indices]
        return float(np.average(spreads, weights=self._sizes[indices]))

    def _find_significant_gradients(self) -> np.ndarray:
        """Returns, by sample and variable, whether the gradient is more than rounding error.

        In a deep normalized network the first layers' gradients exceed the last one's by orders of magnitude. So a
        relatively small gradient also counts, if it is well above a noise that was observed in enough elements.
        """
        is_noise_known = (self._noise > 0) & (self._sizes >= _MINIMUM_NOISE_ELEMENT_COUNT)
        return np.asarray((self._norms > self._negligible) | (is_noise_known & (self._norms > 2 * self._noise)))

    def _select_stable_variables(self) -> np.ndarray:
        """Returns the indices of the variables whose norms vary least, with enough elements between them."""
        usable = np.flatnonzero(self._find_significant_gradients()[0])
        spreads = self._get_norm_noise()[usable] / self._norms.mean(0)[usable]
        ranked = usable[np.argsort(spreads, kind="stable")]
        return ranked[: np.searchsorted(np.cumsum(self._sizes[ranked]), _MINIMUM_ELEMENT_COUNT) + 1]

    def _check_stable_norm(self, norms: np.ndarray) -> None:
        """Catches a wrong factor in the whole gradient. Each norm counts relative to its own mean."""
        stable = self._select_stable_variables()

        def compute_ratio(row: np.ndarray) -> float:
            return float(np.average(row[stable] / self._norms.mean(0)[stable], weights=self._sizes[stable]))

        # Underflow can separate the rounded samples from the float32 ones, and a correct step lies in between.
        expected = [compute_ratio(self._norms[:2].mean(0)), compute_ratio(self._norms[2:].mean(0))]
        if abs(expected[0] - expected[1]) < _NOISE_FACTOR * self._compute_spread(stable) and self._has_many_samples:
            expected = [compute_ratio(self._norms.mean(0))]
        half_a_replica = min(0.5 / self._replica_count, TOLERANCE)
        # Noise this large is skewed, so only a factor that is nearer to 2 than to 1 counts.
        noise = _NOISE_FACTOR * self._compute_spread(stable) * (2 if self._has_many_samples else 1)
        _check_ratio(compute_ratio(norms), expected, min(1 + max(half_a_replica, noise), _MAXIMUM_FACTOR))

    def _check_total_norm(self, norms: np.ndarray) -> None:
        spread = compute_norm(self._get_norm_noise()) / compute_norm(self._norms.mean(0))
        expected = [compute_norm(row) for row in self._norms]
        _check_ratio(compute_norm(norms), expected, max(1 + _NOISE_FACTOR * spread, _MAXIMUM_FACTOR))

    def _check_no_gradient_is_missing(self, norms: np.ndarray) -> None:
        is_present = self._find_significant_gradients()
        if self._is_random and np.any(is_present.any(0) & (self._norms == 0).any(0)):
            return  # The model drops whole layers at random.
        if missing := [name for name, is_missing in zip(self._names, is_present.all(0) & (norms == 0)) if is_missing]:
            raise WrongStepError(f"wrong step: the optimizer got no gradient for {missing[0]}")

    def _check_each_variable(self, gradients: Arrays) -> None:
        total_noise = compute_norm(self._noise) / compute_norm(self._norms[0])
        for index, (gradient, exact) in enumerate(zip(gradients, self._exact, strict=True)):
            is_small = gradient.size < _MINIMUM_ELEMENT_COUNT
            if self._is_random and (is_small or not gradient.any() or not self._norms[:, index].all()):
                continue  # The samples say too little about this variable.
            norm = self._norms[:, index].max()
            noise = self._noise[index]
            if is_small and not self._has_many_samples:
                noise = max(noise, total_noise * norm)
            tolerance = TOLERANCE * norm + _NOISE_FACTOR * noise + self._negligible[index]
            if not compute_norm(gradient / self._replica_count - exact) <= tolerance:
                raise WrongStepError(f"wrong step: the optimizer saw another gradient for {self._names[index]}")


def _check_ratio(actual: float, expected: Sequence[float], factor: float) -> None:
    if not min(expected) / factor < actual < max(expected) * factor:
        raise WrongStepError(
            f"wrong step: the optimizer saw another gradient, {actual / expected[0]:.3g} times as large"
        )


def sample_until_bounded(expectations: Sequence[Expectation], draw_sample: Callable[[int], Sequence[Arrays]]) -> None:
    """Adds rounded samples if any of `expectations` is noisy. `draw_sample(seed)` returns one for each of them."""
    if not any(expectation.needs_more_samples for expectation in expectations):
        return
    for seed in range(1, _NOISY_SAMPLE_COUNT):
        for expectation, sample in zip(expectations, draw_sample(seed), strict=True):
            if all(np.isfinite(gradient).all() for gradient in sample):
                expectation.add_sample(sample)
