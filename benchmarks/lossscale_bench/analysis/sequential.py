"""A sequential t-test, which stays valid when it is evaluated after every sample.

Its statistic is the likelihood ratio of the t statistic, with a normal prior on the effect in standard deviations
(Lai, 1976). Under the null hypothesis that is a martingale for any variance, so by Ville's inequality the probability
that it ever reaches 1/p is at most p.
"""

import math
from collections.abc import Iterable, Iterator

from lossscale_bench.analysis import intervals

MIN_SAMPLES = 5  # With fewer, the test would depend too much on the noise being normal.
_PRIOR_PRECISION = 0.1  # Tuned to effects of about 3 standard deviations, and valid for any.


class SequentialEstimate(intervals.Estimate):
    """A mean whose interval and p-value hold at all sample sizes at once."""

    @property
    def sample_count(self) -> int:
        return int(self.degrees_of_freedom) + 1

    @property
    def _shrinkage(self) -> float:
        return _PRIOR_PRECISION / (self.sample_count + _PRIOR_PRECISION)

    @property
    def p_value(self) -> float:
        if self.sample_count < MIN_SAMPLES or self.value == 0:
            return 1.0
        noise = self.degrees_of_freedom * self.error**2
        gain = (noise + self.value**2) / (noise + self._shrinkage * self.value**2)
        return math.exp(-max(0.0, (math.log(self._shrinkage) + self.sample_count * math.log(gain)) / 2))

    def compute_margin(self, tail_probability: float) -> float:
        gain = (1 / (2 * tail_probability) / math.sqrt(self._shrinkage)) ** (2 / self.sample_count)
        if self.sample_count < MIN_SAMPLES or self._shrinkage * gain >= 1:
            return math.inf
        return self.error * math.sqrt(self.degrees_of_freedom * (gain - 1) / (1 - self._shrinkage * gain))

    def project_estimate(self, sample_count: int) -> "SequentialEstimate":
        """Returns the estimate that `sample_count` samples with this mean and variance would give."""
        error = self.error * math.sqrt(self.sample_count / sample_count)
        return SequentialEstimate(self.value, error, sample_count - 1)


def iterate_estimates(differences: Iterable[float]) -> Iterator[SequentialEstimate]:
    """Yields the estimate after each sample, by Welford's algorithm."""
    mean = 0.0
    sum_of_squares = 0.0
    for count, value in enumerate(differences, 1):
        deviation = value - mean
        mean += deviation / count
        sum_of_squares += deviation * (value - mean)
        error = math.sqrt(sum_of_squares / (count - 1) / count) if count > 1 else math.inf
        yield SequentialEstimate(mean, error, count - 1)
