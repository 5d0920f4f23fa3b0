"""Seeded simulation of the test that is evaluated after every sample."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

from lossscale_bench.analysis import sequential, verdicts

NOISES = {
    "normal": lambda r, shape: r.normal(0, 0.02, shape),
    "heavy_tails": lambda r, shape: 0.02 * r.standard_t(2, shape),
    "skewed": lambda r, shape: r.exponential(0.02, shape),
    "two_modes": lambda r, shape: r.normal(0, 0.02, shape) + 0.1 * r.integers(2, size=shape),
}


def simulate_verdicts(noise, shape, threshold=0.05, slowdown=0.0):
    """`shape` is comparisons, cases and samples."""
    generator = np.random.default_rng(0)
    changes = NOISES[noise](generator, shape) - NOISES[noise](generator, shape) + math.log1p(slowdown)
    return [[verdicts.decide_sequentially(case, threshold, shape[1]) for case in cases] for cases in changes.tolist()]


def test_evidence_is_the_likelihood_ratio_of_the_t_statistic():
    values = np.random.default_rng(0).normal(0.05, 0.03, 8)
    t, prior = stats.ttest_1samp(values, 0).statistic, stats.norm(0, 10**0.5)
    mixed = integrate.quad(lambda effect: stats.nct.pdf(t, 7, effect * 8**0.5) * prior.pdf(effect), -1, 8)[0]
    *_, estimate = sequential.iterate_estimates(values)
    assert estimate.p_value == pytest.approx(stats.t.pdf(t, 7) / mixed, rel=1e-3)
    for bound in estimate.interval:
        assert list(sequential.iterate_estimates(values - math.log(bound)))[-1].p_value == pytest.approx(0.05)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("shape, threshold", [((2000, 1, 100), 0), ((500, 20, 30), 0.05)], ids=["never_stops", "wide"])
def test_at_most_one_comparison_in_a_hundred_raises_a_false_alert(noise, shape, threshold, record_property):
    results = simulate_verdicts(noise, shape, threshold)
    alerts = np.mean([any(verdict in ("regression", "improvement") for verdict, _ in cases) for cases in results])
    record_property("alerts", alerts)
    assert alerts <= 0.01


def test_a_plain_t_test_would_not_survive_repeated_testing():
    values, count = np.random.default_rng(0).normal(size=(2000, 100)), np.arange(1, 101)
    means = values.cumsum(1) / count
    t = means[:, 4:] / np.sqrt(((values**2).cumsum(1) / count - means**2)[:, 4:] / (count[4:] - 1))
    assert (np.abs(t) > stats.t.isf(0.005, count[4:] - 1)).any(1).mean() > 0.05


@pytest.mark.parametrize(
    "slowdown, passes, failures", [(0, (0.99, 1), (0, 0.005)), (0.05, (0, 0.025), (0.8, 1)), (0.1, (0, 0), (1, 1))]
)
def test_what_passes_and_what_fails(slowdown, passes, failures, record_property):
    results = [cases[0] for cases in simulate_verdicts("normal", (1000, 1, 200), slowdown=slowdown)]
    passed = np.mean([verdict in ("unchanged", "not slower", "improvement") for verdict, _ in results])
    failed = np.mean([verdict == "regression" for verdict, _ in results])
    record_property("detected", (passed, failed, np.median([estimate.sample_count for _, estimate in results])))
    assert passes[0] <= passed <= passes[1]
    assert failures[0] <= failed <= failures[1]


def test_the_samples_that_it_asks_for_are_enough_and_hardly_more():
    changes = [0.1, -0.1] * 100
    needed = verdicts.estimate_samples_needed(
        list(sequential.iterate_estimates(changes))[19].project_estimate, 20, 0.05, 1
    )
    taken = verdicts.decide_sequentially(changes, 0.05, 1)[1].sample_count
    assert taken <= needed <= 1.25 * taken
