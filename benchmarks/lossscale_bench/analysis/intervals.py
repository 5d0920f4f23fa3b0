"""Student's t on logarithms, so that ratios are symmetric and slow outliers have less weight."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special  # Importing scipy.stats would take a second.

CONFIDENCE_LEVEL = 0.95
FAMILYWISE_ERROR_RATE = 0.01  # Over a whole comparison or history, regressions and improvements together.
_MAX_LOG_MARGIN = 200  # `math.exp` overflows not far above this.


class Estimate(NamedTuple):
    """The log of a ratio with its standard error, which is infinite if there are too few samples."""

    value: float
    error: float = math.inf
    degrees_of_freedom: float = 1.0

    @property
    def ratio(self) -> float:
        return math.exp(self.value)

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of the ratio, or NaN twice."""
        return self.apply_margin(self.compute_margin((1 - CONFIDENCE_LEVEL) / 2))

    @property
    def p_value(self) -> float:
        """The two-sided p-value for a true ratio of 1."""
        if self.error == 0:
            return float(self.value == 0)
        return float(2 * special.stdtr(self.degrees_of_freedom, -abs(self.value) / self.error))

    def compute_margin(self, tail_probability: float) -> float:
        """Returns the distance from `value` to a one-sided bound that is wrong with `tail_probability`."""
        return self.error * float(special.stdtrit(self.degrees_of_freedom, 1 - tail_probability))

    def apply_margin(self, margin: float) -> tuple[float, float]:
        """Returns the ratios at `value - margin` and `value + margin`, or NaN twice if they are unbounded."""
        if margin < _MAX_LOG_MARGIN:
            return math.exp(self.value - margin), math.exp(self.value + margin)
        return math.nan, math.nan


def estimate_mean(logs: Sequence[float]) -> Estimate:
    count = len(logs)
    if count < 2:
        return Estimate(logs[0])
    mean = math.fsum(logs) / count  # On so few values NumPy takes ten times as long.
    variance = math.fsum((log - mean) ** 2 for log in logs) / (count - 1)
    return Estimate(mean, math.sqrt(variance / count), count - 1)


def estimate_median(logs: Sequence[float]) -> Estimate:
    """Estimates the median of one process's rounds, with an error from two order statistics that ignores outliers."""
    count = len(logs)
    if count < 2:
        return Estimate(logs[0])
    ordered = sorted(logs)
    rank = max(round((count + 1) / 2 - 1.96 * math.sqrt(count) / 2) - 1, 0)  # McKean and Schrader's rule.
    return Estimate(float(np.median(logs)), (ordered[-1 - rank] - ordered[rank]) / (2 * 1.96), count - 1)


def compute_trimmed_mean(logs: Sequence[float]) -> float:
    """Returns the 20% trimmed mean, which ignores outliers and is more efficient than the median."""
    trimmed_count = len(logs) // 5
    return math.fsum(sorted(logs)[trimmed_count : len(logs) - trimmed_count]) / (len(logs) - 2 * trimmed_count)


def estimate_difference(base_logs: Sequence[float], new_logs: Sequence[float]) -> Estimate:
    """Estimates the difference of the means with Welch's test."""
    base = estimate_mean(base_logs)
    new = estimate_mean(new_logs)
    error = math.hypot(base.error, new.error)
    if error in (0, math.inf):
        return Estimate(new.value - base.value, error)
    degrees_of_freedom = 1 / sum((side.error / error) ** 4 / side.degrees_of_freedom for side in (base, new))
    if base.degrees_of_freedom != new.degrees_of_freedom:
        # At small p-values the Welch-Satterthwaite degrees of freedom are too high if the smaller sample
        # underestimates its variance.
        degrees_of_freedom = min(degrees_of_freedom, 2 * min(base.degrees_of_freedom, new.degrees_of_freedom))
    return Estimate(new.value - base.value, error, degrees_of_freedom)
