"""Tests the latest run of one series against the accepted level of the runs before it.

The series is split into segments. The first one is the accepted level. A later segment replaces it if it contains the
accepted run, or if it is part of a lasting improvement. Every other segment contributes only its residuals, which give
the variance between runs. The tests are exact t-tests on that variance, so they are valid for a history of any length.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from lossscale_bench.analysis import change_points, intervals, verdicts
from lossscale_bench.analysis.change_points import Logs, Series
from lossscale_bench.analysis.intervals import FAMILYWISE_ERROR_RATE, Estimate
from lossscale_bench.analysis.verdicts import VerdictKind

FALSE_PASS_RATE = 0.004  # For a run that is slower by exactly the threshold.
LASTING_RUN_COUNT = 3  # Consecutive faster runs that move the accepted level down.
TYPICAL_MIN_RUN_COUNT = 3  # With fewer earlier runs, only a very quiet machine or a very large change gives a verdict.
# With so few degrees of freedom a t-test can prove almost nothing, so a change is also significant if a standard
# deviation of `MAX_RUN_DEVIATION` between runs could not explain it.
MAX_RUN_DEVIATION = 0.15
_FEW_DEGREES_OF_FREEDOM = 3
_MIN_RUN_DEVIATION = 0.001  # For runs that agree exactly, as rounded times do.
_NOISE_RUN_COUNT = 50  # The latest runs, whose residuals give the variance.
_BOUNDARY_ERROR_RATE = 0.002  # A false boundary makes the noise look smaller, which raises both error rates.
_TEST_COUNT_FACTOR = 1.5  # Leaves a part of the rate of false alerts for false boundaries.
_SLOPE_ERROR_RATE = 1e-4
_MAX_PROJECTED_RUNS = 50
_MAX_PREFIX_LENGTH = 5
_PREFIX_Z_SCORE = 2


class BaselineComparison(NamedTuple):
    verdict: VerdictKind
    change: Estimate
    baseline: list[int]  # The indices of the runs at the accepted level.
    onset: int  # The first of the consecutive runs above the accepted level that end with the latest run.
    runs_needed: int | None = None  # The length of a history that would decide an inconclusive run like this one.


class _Noise(NamedTuple):
    """The variance of a run of weight 1."""

    variance: float
    degrees_of_freedom: int
    min_variance: float  # The part that the processes explain.

    def estimate_change(self, value: float, inverse_weight: float, extra_variance: float = 0) -> Estimate:
        """Returns `value` with the standard error of a difference whose variance is `inverse_weight` times a run's."""
        error = math.sqrt(self.variance * inverse_weight + extra_variance)
        change = Estimate(value, error, self.degrees_of_freedom)
        if self.degrees_of_freedom > _FEW_DEGREES_OF_FREEDOM:
            return change
        max_variance = max(self.variance, self.min_variance + MAX_RUN_DEVIATION**2)
        bounded = Estimate(value, math.sqrt(max_variance * inverse_weight + extra_variance), math.inf)
        if not self.degrees_of_freedom:
            return bounded
        return min(change, bounded, key=lambda estimate: estimate.compute_margin(FALSE_PASS_RATE / 4))


def judge_latest_run(
    run_logs: Sequence[Logs], threshold: float, test_count: int, accepted_index: int | None = None
) -> BaselineComparison:
    """Judges the last of two or more runs.

    Args:
        run_logs: the logs of each run, in chronological order.
        threshold: the smallest slowdown that is a regression, as a fraction.
        test_count: how many series share the rate of false alerts.
        accepted_index: the index of an earlier run whose level is accepted even if it is higher.
    """
    latest = len(run_logs) - 1
    series = Series(run_logs)
    earlier = Series(run_logs[:-1])
    starts = _prune_boundaries(series, change_points.partition_series(series))
    if noise := _estimate_noise_around_drift(earlier, [start for start in starts if start < latest]):
        starts = _prune_boundaries(series, change_points.partition_series(series, noise.variance), noise)
    if accepted_index:
        # The change that was accepted is a boundary, whether or not the later runs confirm it.
        accepted = judge_latest_run(run_logs[: accepted_index + 1], threshold, test_count)
        segment_start = starts[bisect.bisect(starts, accepted_index) - 1]
        if accepted.change.value >= math.log1p(threshold) and segment_start < accepted.onset:
            starts = sorted([*starts, accepted.onset])
    earlier_starts = [start for start in starts if start < latest]
    segments = list(itertools.starmap(range, itertools.pairwise([*earlier_starts, latest])))
    means, weights, residuals = earlier.fit_segments(earlier_starts)
    noise = noise or _estimate_noise(earlier, earlier_starts, residuals, _NOISE_RUN_COUNT)
    selected = _select_baseline(segments, means, weights, noise, accepted_index)
    baseline = [index for number in selected for index in segments[number]]
    baseline_weight = float(weights[selected].sum())
    level = float(means[selected] @ weights[selected]) / baseline_weight

    # A prediction interval: the latest run has noise of its own, which no number of earlier runs averages out.
    extra_variance = _compute_extra_variance(earlier, run_logs[-1])
    change = noise.estimate_change(float(series.means[-1]) - level, 1 + 1 / baseline_weight, extra_variance)
    verdict = _judge_prediction(change, noise, threshold, test_count)
    onset = latest
    for number in reversed(range(selected[-1] + 1, len(segments))):
        if means[number] <= level:
            break
        onset = segments[number].start
    if verdict == VerdictKind.INCONCLUSIVE and baseline[-1] < starts[-1] < latest:
        # The runs of the last segment can prove together what none of them proves alone.
        all_means, all_weights, all_residuals = series.fit_segments(starts)
        pooled = _estimate_noise(series, starts, all_residuals, _NOISE_RUN_COUNT).estimate_change(
            float(all_means[-1]) - level, 1 / all_weights[-1] + 1 / baseline_weight
        )
        # Any run could have been selected as the start, and this test gets half of the error rate.
        pooled_verdict = verdicts.judge_change(pooled, threshold, 2 * test_count * latest)
        if pooled_verdict == VerdictKind.REGRESSION and change.value > pooled.value / 2:
            return BaselineComparison(pooled_verdict, pooled, baseline, onset)
    if verdict == VerdictKind.INCONCLUSIVE:
        for added_count in range(1, _MAX_PROJECTED_RUNS - noise.degrees_of_freedom):
            projected_noise = noise._replace(degrees_of_freedom=noise.degrees_of_freedom + added_count)
            projected = projected_noise.estimate_change(
                change.value, 1 + 1 / (baseline_weight + added_count), extra_variance
            )
            if _judge_prediction(projected, projected_noise, threshold, test_count) != VerdictKind.INCONCLUSIVE:
                return BaselineComparison(verdict, change, baseline, onset, latest + added_count)
    elif verdict != VerdictKind.REGRESSION and not (accepted_index and accepted_index >= baseline[0]):
        # A regression right after the first few runs may never become a significant boundary, so a pass must hold
        # against those runs as well if they look faster than the rest.
        for count in _list_fast_prefix_lengths(earlier, baseline, noise):
            prefix = baseline[:count]
            value = float(series.means[-1] - earlier.means[prefix].mean())
            prefix_change = noise.estimate_change(value, 1 + 1 / count, extra_variance)
            if value + prefix_change.compute_margin(FALSE_PASS_RATE) > math.log1p(threshold):
                return BaselineComparison(VerdictKind.INCONCLUSIVE, prefix_change, prefix, onset)
    return BaselineComparison(verdict, change, baseline, onset)


def _list_fast_prefix_lengths(series: Series, baseline: Sequence[int], noise: _Noise) -> list[int]:
    """Returns each count for which the first runs of `baseline` are `_PREFIX_Z_SCORE` below its other runs."""
    means = series.means[list(baseline)]
    return [
        count
        for count in range(1, min(_MAX_PREFIX_LENGTH + 1, len(means)))
        if means[count:].mean() - means[:count].mean()
        > _PREFIX_Z_SCORE * math.sqrt(noise.variance * (1 / count + 1 / (len(means) - count)))
    ]


def _judge_prediction(change: Estimate, noise: _Noise, threshold: float, test_count: int) -> VerdictKind:
    verdict = verdicts.judge_change(change, threshold, _TEST_COUNT_FACTOR * test_count, FALSE_PASS_RATE)
    if noise.degrees_of_freedom or verdict == VerdictKind.REGRESSION:
        return verdict
    return VerdictKind.INCONCLUSIVE  # No two earlier runs agree, so the baseline itself may be an outlier.


def _compute_extra_variance(earlier: Series, logs: Logs) -> float:
    """Returns the variance that a run adds by having fewer processes than usual, or twice their usual deviation."""
    own_variance = intervals.estimate_mean(logs).error ** 2 * len(logs) if len(logs) > 1 else 0.0
    process_variance = own_variance if own_variance > 4 * earlier.process_variance else earlier.process_variance
    return max(0.0, process_variance / len(logs) - earlier.min_variance)


def _make_noise(series: Series, sum_of_squares: float, degrees_of_freedom: int) -> _Noise:
    if degrees_of_freedom:
        variance = sum_of_squares / degrees_of_freedom
    else:  # This estimate only projects how many runs are needed.
        variance = series.min_variance + change_points.PRIOR_RUN_DEVIATION**2
    return _Noise(max(variance, series.min_variance, _MIN_RUN_DEVIATION**2), degrees_of_freedom, series.min_variance)


def _estimate_noise(series: Series, starts: Sequence[int], residuals: np.ndarray, run_count: int) -> _Noise:
    """Pools the residuals of the last `run_count` runs."""
    first = max(0, len(series) - run_count)
    segment_count = 1 + sum(start > first for start in starts)
    sum_of_squares = float(series.weights[first:] @ residuals[first:] ** 2)
    return _make_noise(series, sum_of_squares, len(series) - first - segment_count)


def _estimate_noise_around_drift(series: Series, starts: Sequence[int]) -> _Noise | None:
    """Returns the noise around a line in each segment, if an F-test shows that the segments drift."""
    ranges = [
        (start, stop)
        for start, stop in itertools.pairwise([*starts, len(series)])
        if stop - start > 2 and stop > len(series) - _NOISE_RUN_COUNT
    ]
    if not ranges:
        return None
    lines = [series.fit_line(start, stop, np.arange(stop - start, dtype=float)) for start, stop in ranges]
    degrees_of_freedom = sum(stop - start - 2 for start, stop in ranges)
    noise = _make_noise(series, sum(line.sum_of_squares for line in lines), degrees_of_freedom)
    statistic = sum(line.slope**2 * line.slope_weight for line in lines) / len(lines) / noise.variance
    return noise if special.fdtrc(len(lines), degrees_of_freedom, statistic) <= _SLOPE_ERROR_RATE else None


def _prune_boundaries(series: Series, starts: list[int], known_noise: _Noise | None = None) -> list[int]:
    """Removes the least significant boundary until each one passes a t-test that allows for its selection."""
    while len(starts) > 1:
        means, weights, residuals = series.fit_segments(starts)
        noise = known_noise or _estimate_noise(series, starts, residuals, len(series))
        differences = np.diff(means)
        inverse_weights = 1 / weights[1:] + 1 / weights[:-1]
        weakest = int((differences**2 / inverse_weights).argmin())
        change = noise.estimate_change(float(differences[weakest]), float(inverse_weights[weakest]))
        if change.p_value * (len(series) - 1) * len(differences) <= _BOUNDARY_ERROR_RATE:
            break
        del starts[weakest + 1]
    return starts


def _select_baseline(
    segments: Sequence[range], means: np.ndarray, weights: np.ndarray, noise: _Noise, accepted_index: int | None
) -> list[int]:
    """Returns the numbers of the segments that are at the accepted level."""
    selected = [0]
    faster: list[int] = []  # The consecutive segments below the accepted level.
    number = 1
    while number < len(segments):
        weight = weights[selected].sum()
        level = means[selected] @ weights[selected] / weight
        change = noise.estimate_change(float(means[number] - level), float(1 / weight + 1 / weights[number]))
        is_different = change.p_value <= FAMILYWISE_ERROR_RATE
        faster = [*faster, number] if is_different and change.value < 0 else []
        # A baseline of one run may be the outlier itself, so two faster runs replace it.
        lasting_count = min(LASTING_RUN_COUNT, 1 + sum(len(segments[each]) for each in selected))
        if accepted_index in segments[number] and change.value > 0:
            selected = [number]
        elif not is_different:
            selected.append(number)
        elif sum(len(segments[each]) for each in faster) >= lasting_count:
            # The slowest of the last few faster runs is the level that has lasted.
            window_start = segments[number].stop - lasting_count
            number = max((each for each in faster if segments[each].stop > window_start), key=means.__getitem__)
            selected = [number]
            faster = []
        number += 1
    return selected
