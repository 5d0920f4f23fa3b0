"""Change points and drift in one case's series of runs.

The model: the log of a run's value is a segment mean plus noise. Optimal partitioning finds the segmentation that fits
best, with a fixed penalty for each boundary, and its residuals give the noise. Boundaries that fail a t-test against
that noise are removed, the least significant first. One that remains is a change point if it reaches the threshold and
fits better than a straight line. Between change points, a slope that passes the test is drift.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lossscale_bench.analysis.intervals import FAMILYWISE_ERROR_RATE, Estimate

# A short series cannot estimate the variance between runs. Until it has this many degrees of freedom, the missing ones
# are given the variance of its processes plus `PRIOR_RUN_DEVIATION` squared.
PRIOR_DEGREES_OF_FREEDOM = 6
PRIOR_RUN_DEVIATION = 0.01
PENALTY_FACTOR = 4  # Variances per log of the length: twice Schwarz's penalty, since the variance is a rough estimate.
_MIN_VARIANCE = 1e-12  # For runs that agree exactly.
_CHI_SQUARE_MEDIAN = 0.455  # With one degree of freedom.

Logs = Sequence[float]  # The logs of one run's values, one for each process.


class ChangePoint(NamedTuple):
    """A change within the runs from `start` up to `stop`."""

    start: int
    position: int | None  # The first run of the new segment, or None for drift.
    stop: int
    mean_before: float  # As a log.
    change: Estimate


class LinearFit(NamedTuple):
    intercept: float
    slope: float
    slope_weight: float  # The variance of a run of weight 1 over the variance of `slope`.
    sum_of_squares: float


class Series:
    """The mean of each run's logs, and the noise that its processes imply for that mean."""

    def __init__(self, run_logs: Sequence[Logs]) -> None:
        process_counts = np.array([len(logs) for logs in run_logs])
        means = [math.fsum(logs) / len(logs) for logs in run_logs]
        sum_of_squares = sum((value - mean) ** 2 for logs, mean in zip(run_logs, means) for value in logs)
        repeat_count = int(process_counts.sum()) - len(means)
        self.means = np.array(means)
        self.has_repeats = repeat_count > 0
        self.process_variance = sum_of_squares / max(repeat_count, 1)
        self.min_variance = max(self.process_variance * float((1 / process_counts).sum()) / len(means), _MIN_VARIANCE)
        # A run of few processes has less weight. The weights are 1 if all runs have equally many.
        variances = self.process_variance / process_counts + PRIOR_RUN_DEVIATION**2
        self.weights = variances.sum() / len(means) / variances

    def __len__(self) -> int:
        return len(self.means)

    def estimate_noise(self, sum_of_squares: float, degrees_of_freedom: int) -> tuple[float, int]:
        """Returns the variance of a run of weight 1 and its degrees of freedom, from residuals and the prior."""
        prior_count = max(PRIOR_DEGREES_OF_FREEDOM - degrees_of_freedom, 0) if self.has_repeats else 0
        total = degrees_of_freedom + prior_count
        if not total:
            return math.inf, 1
        variance = (sum_of_squares + prior_count * (self.min_variance + PRIOR_RUN_DEVIATION**2)) / total
        return max(variance, self.min_variance), total

    def fit_segments(self, starts: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the mean and the weight of each segment, and the residual of each run."""
        weights = np.add.reduceat(self.weights, starts)
        means = np.add.reduceat(self.weights * self.means, starts) / weights
        lengths = [stop - start for start, stop in itertools.pairwise([*starts, len(self)])]
        return means, weights, self.means - means.repeat(lengths)

    def fit_line(self, start: int, stop: int, regressor: np.ndarray) -> LinearFit:
        """Fits `intercept + slope * regressor` to the runs from `start` up to `stop`."""
        weights = self.weights[start:stop]
        regressor_mean = float(weights @ regressor / weights.sum())
        value_mean = float(weights @ self.means[start:stop] / weights.sum())
        x = regressor - regressor_mean
        y = self.means[start:stop] - value_mean
        slope_weight = float(weights @ x**2)
        slope = float(weights @ (x * y)) / slope_weight
        return LinearFit(
            value_mean - slope * regressor_mean, slope, slope_weight, float(weights @ (y - slope * x) ** 2)
        )


def partition_series(series: Series, variance: float | None = None) -> list[int]:
    """Returns the start of each segment of the optimal partition. `variance` is that of a run of weight 1."""
    count = len(series)
    penalty = PENALTY_FACTOR * math.log(count + 1) * (variance or _estimate_variance_from_neighbors(series))
    weights = np.concatenate([[0], series.weights.cumsum()])
    sums = np.concatenate([[0], (series.weights * (series.means - series.means[0])).cumsum()])
    costs = np.zeros(count + 1)
    last_starts = [0]
    for stop in range(1, count + 1):  # The sum of the squared values is the same for every partition.
        candidates = costs[:stop] - (sums[stop] - sums[:stop]) ** 2 / (weights[stop] - weights[:stop])
        last_starts.append(int(candidates.argmin()))
        costs[stop] = candidates[last_starts[stop]] + penalty
    starts = [last_starts[count]]
    while starts[-1]:
        starts.append(last_starts[starts[-1]])
    return starts[::-1]


def _estimate_variance_from_neighbors(series: Series) -> float:
    """Uses the median difference of consecutive runs, since a change point affects only one difference."""
    squares = np.sort(np.diff(series.means) ** 2 / (1 / series.weights[1:] + 1 / series.weights[:-1]))
    variance = float(squares[(len(squares) - 1) // 2]) / _CHI_SQUARE_MEDIAN
    degrees_of_freedom = len(squares) // 2
    if series.has_repeats and len(series) <= PRIOR_DEGREES_OF_FREEDOM:  # Most of so few may be change points.
        degrees_of_freedom = 0
    return series.estimate_noise(variance * degrees_of_freedom, degrees_of_freedom)[0]


def find_change_points(run_logs: Sequence[Logs], threshold: float, test_count: int) -> list[ChangePoint]:
    """Returns the change points and drifts of at least `threshold`. `test_count` series share the error rate."""
    count = len(run_logs)
    if count < 2:
        return []
    series = Series(run_logs)
    error_rate = FAMILYWISE_ERROR_RATE / test_count
    starts = partition_series(series)
    residuals = series.fit_segments(starts)[2]
    variance, degrees_of_freedom = series.estimate_noise(float(series.weights @ residuals**2), count - len(starts))
    abrupt = {
        position
        for start, position, stop in zip(starts, starts[1:], [*starts[2:], count])
        if _is_abrupt(series, start, position, stop)
    }
    while True:
        means, weights, _ = series.fit_segments(starts)
        errors = np.sqrt(variance * (1 / weights[1:] + 1 / weights[:-1]))
        changes = [Estimate(*pair, degrees_of_freedom) for pair in zip(np.diff(means).tolist(), errors.tolist())]
        if not changes:
            break
        weakest = int((abs(np.diff(means)) / errors).argmin())
        if changes[weakest].p_value * math.comb(count, 2) <= error_rate:  # Any range of runs could have been selected.
            break
        del starts[weakest + 1]
    candidates = map(ChangePoint, starts, starts[1:], [*starts[2:], count], means.tolist(), changes)
    min_change = math.log1p(threshold)
    points = [point for point in candidates if point.position in abrupt and abs(point.change.value) >= min_change]
    ranges = list(itertools.pairwise([0, *(point.position or 0 for point in points), count]))
    for start, stop in ranges:
        if stop - start > 2:
            line = series.fit_line(start, stop, np.linspace(0, 1, stop - start))
            variance, degrees_of_freedom = series.estimate_noise(line.sum_of_squares, stop - start - 2)
            change = Estimate(line.slope, math.sqrt(variance / line.slope_weight), degrees_of_freedom)
            # Drift gets a quarter of the error rate.
            if change.p_value * 4 * len(ranges) <= error_rate and abs(line.slope) >= min_change:
                points.append(ChangePoint(start, None, stop, line.intercept, change))
    return points


def _is_abrupt(series: Series, start: int, position: int, stop: int) -> bool:
    """Returns whether a step function fits better than a line. Partitioning also splits a steady slope."""
    if stop - start == 2:
        return True
    indices = np.arange(start, stop, dtype=float)
    step_fit = series.fit_line(start, stop, (indices >= position).astype(float))
    return step_fit.sum_of_squares < series.fit_line(start, stop, indices).sum_of_squares
