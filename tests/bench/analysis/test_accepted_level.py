"""The test of one series against its accepted level, on seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.gate_errors import SimulationConfig
from lossscale_bench.analysis import accepted_level


def simulate_logs(levels, day_deviation=0.01, process_deviation=0.01, seed=0):
    generator = np.random.default_rng(seed)
    days = np.log(levels) + generator.normal(0, day_deviation, len(levels))
    return (days[:, None] + generator.normal(0, process_deviation, (len(levels), 8))).tolist()


def judge(run_logs, threshold=0.2, accepted_index=None):
    return accepted_level.judge_latest_run(run_logs, threshold, 3, accepted_index)


@pytest.mark.parametrize("run_count", [1, 2, 3, 8, 20])
@pytest.mark.parametrize("deviations", [(0.05, 0.01), (0.02, 0.08)], ids=str)
def test_both_error_rates_are_at_most_one_percent(run_count, deviations):
    assert SimulationConfig(run_count, *deviations).simulate_rates(0, 200)[1] <= 0.01
    assert SimulationConfig(run_count, *deviations, time_only=True).simulate_rates(0.2, 500)[0] <= 0.01
    assert SimulationConfig(run_count, *deviations).simulate_rates(2, 20)[1] == 1


@pytest.mark.parametrize("slow_run_count", [1, 2, 10])
def test_a_slowdown_of_40_percent_fails_on_every_night(slow_run_count):
    config = SimulationConfig(19 + slow_run_count, slow_run_count=slow_run_count)
    assert config.simulate_rates(0.4, 100)[1] >= 0.98


def test_a_regression_too_early_to_prove_does_not_pass():
    config = SimulationConfig(22, 0.05, 0.01, slow_run_count=20, time_only=True)  # Three runs came before it.
    assert config.simulate_rates(0.2, 300)[0] <= 0.01


def test_the_interval_is_the_textbook_prediction_interval():
    means = np.random.default_rng(0).normal(0, 0.03, 12)
    change = judge([[mean - 0.001, mean + 0.001] for mean in [*means, 0.0205]]).change
    expected = stats.t.interval(0.95, 11, 0.0205 - means.mean(), means.std(ddof=1) * (1 + 1 / 12) ** 0.5)
    assert np.log(change.interval) == pytest.approx(expected)


def test_one_process_or_scattered_processes_are_less_certain():
    earlier = np.random.default_rng(0).normal(0, 0.08, (20, 16)).tolist()
    kinds = [judge([*earlier, new], 0.05).verdict for new in ([0.15] * 16, [0.15], [0] * 15 + [2.4])]
    assert kinds == ["regression", "inconclusive", "inconclusive"]


@pytest.mark.parametrize(
    "levels, expected",
    [
        ([100] * 9 + [140] * 2, "regression"),
        ([100] * 4 + [140] * 60, "regression"),
        ([100] + [140] * 9, "regression"),
        ([100, 300, 300], "regression"),
        ([100] * 9 + [140] * 5 + [100], "unchanged"),
        ([100] * 9 + [200] * 5 + [140] * 5, "regression"),  # Only a part was fixed.
        ([100] * 9 + [113] * 9 + [128], "regression"),  # Two rises, each below the threshold.
        ([100] * 9 + [300, 130], "regression"),
        ([100] * 9 + [300, 100], "unchanged"),
        ([100] * 9 + [30, 100], "unchanged"),
        ([100] * 9 + [30, 30, 100], "unchanged"),
        ([100, 100, 100, 30] * 4 + [100], "unchanged"),
        ([100] * 9 + [70] * 3 + [100], "regression"),
        ([100] * 9 + [88] * 9 + [112], "regression"),  # A lasting improvement below the threshold counts too.
        ([100] * 9 + [70, 70, 20, 70], "unchanged"),
        ([300] + [100] * 5 + [130], "regression"),
        ([300, 100, 130], "inconclusive"),
        ([*(100 * 0.99 ** np.arange(40)), 90], "regression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_lasting_improvement_moves_the_baseline(levels, expected):
    assert [judge(simulate_logs(levels, seed=seed)).verdict for seed in range(5)] == [expected] * 5


@pytest.mark.parametrize("noise", [0.001, 0.01, 0.02])
def test_drift_never_passes_above_the_threshold_and_then_fails(noise):
    run_logs = simulate_logs(1.012 ** np.arange(30), noise, noise)
    kinds = [judge(run_logs[:stop], 0.05).verdict for stop in range(6, 31)]  # The sixth run is 6.1% slower.
    assert set(kinds) <= {"inconclusive", "regression"}
    assert kinds[-12:] == ["regression"] * 12


def test_consecutive_runs_prove_together_what_one_cannot():
    run_logs = simulate_logs([1] * 20 + [1.1] * 25, 0, 0.1)
    assert judge(run_logs[:21], 0.05).verdict == "inconclusive"
    assert [judge(run_logs[:stop], 0.05).verdict for stop in range(35, 46)].count("regression") >= 9


@pytest.mark.parametrize(
    "levels, accepted_index, expected",
    [
        ([100] * 9 + [140] * 2, 9, "unchanged"),
        ([100] * 9 + [140] * 5, 11, "unchanged"),
        ([100] * 9 + [140] * 5, 8, "regression"),
        ([100] * 9 + [140] * 3 + [200] * 3, 9, "regression"),
        ([100] * 9 + [140] * 2 + [100] * 3 + [140], 9, "regression"),  # It was fixed, and has come back.
        ([100] * 9 + [30, 100, 100], 9, "unchanged"),
        ([*(100 * 1.012 ** np.arange(30)), 141], 29, "unchanged"),
    ],
)
def test_accepting_a_run_moves_the_baseline_up_to_it(levels, accepted_index, expected):
    assert judge(simulate_logs(levels, 0.003, 0.003), 0.05, accepted_index).verdict == expected


def test_the_projected_number_of_runs_decides():
    def make_logs(run_count):
        means = np.resize([-1.0, 1.0], run_count)
        return [[mean] for mean in [*(0.04 * (means - means.mean()) / means.std(ddof=1)), 0]]

    needed = judge(make_logs(2)).runs_needed
    # The margin t(n - 1, 0.996) * 0.04 * sqrt(1 + 1 / n) is 0.215 for 5 runs and 0.184 for 6, and log(1.2) is 0.182.
    assert needed == 7
    assert [judge(make_logs(count)).verdict for count in (needed - 1, needed)] == ["inconclusive", "unchanged"]
