"""Seeded simulation: intervals cover, false alerts are rare, and a real slowdown is found."""

import math

import numpy as np
import pytest
from scipy import stats

from lossscale_bench.analysis import intervals, verdicts
from lossscale_bench.cli import main

PROCESSES = main.load_command("run")[1]["processes"].default
CASES = 45


def test_welch_agrees_with_scipy():
    a, b = np.random.default_rng(0).normal([[0], [0.1]], [[0.05], [0.1]], (2, 6))
    ours, theirs = intervals.estimate_difference(list(a), list(b)), stats.ttest_ind(b, a, equal_var=False)
    assert ours.p_value == pytest.approx(theirs.pvalue)
    assert np.log(ours.interval) == pytest.approx(theirs.confidence_interval())


@pytest.mark.parametrize(
    "estimate",
    [
        lambda r: intervals.estimate_mean(list(r.normal(0.1, 0.05, 3))),
        lambda r: intervals.estimate_mean(list(r.normal(0.1, 0.05, PROCESSES))),
        lambda r: intervals.estimate_difference(
            list(r.normal(0, 0.02, PROCESSES)), list(r.normal(0.1, 0.06, PROCESSES))
        ),
        lambda r: intervals.estimate_median(list(0.1 + 0.05 * r.standard_t(2, 30))),
    ],
    ids=["mean_of_3", "mean", "difference", "median_with_outliers"],
)
def test_intervals_cover_as_often_as_they_claim(estimate, record_property):
    generator = np.random.default_rng(0)
    covered = np.mean(
        [low <= math.exp(0.1) <= high for low, high in (estimate(generator).interval for _ in range(4000))]
    )
    record_property("covered", covered)
    assert 0.935 <= covered <= 0.975


def simulate_verdict(generator, noise, slowdown=0.0, counts=(PROCESSES, PROCESSES)):
    base, new = (list(generator.normal(mean, noise, count)) for mean, count in zip((0, math.log1p(slowdown)), counts))
    return verdicts.judge_change(intervals.estimate_difference(base, new), 0.05, CASES)


@pytest.mark.parametrize("counts", [(PROCESSES, PROCESSES), (3, 3), (3, 10)], ids=str)
def test_false_alerts_in_at_most_one_comparison_in_a_hundred(counts, record_property):
    generator = np.random.default_rng(1)
    noises = np.geomspace(0.02, 0.3, CASES)
    alerts = np.mean(
        [any(simulate_verdict(generator, noise, 0, counts) == "regression" for noise in noises) for _ in range(1000)]
    )
    record_property("alerts", alerts)
    assert alerts <= 0.01


def test_a_slowdown_of_15_percent_is_found_and_never_called_unchanged(record_property):
    generator = np.random.default_rng(2)
    kinds = {
        noise: [simulate_verdict(generator, noise, 0.15) for _ in range(1000)] for noise in (0.02, 0.035, 0.05, 0.08)
    }
    record_property("detected", {noise: each.count("regression") / 1000 for noise, each in kinds.items()})
    assert kinds[0.035].count("regression") >= 950
    assert "unchanged" not in kinds[0.08]
