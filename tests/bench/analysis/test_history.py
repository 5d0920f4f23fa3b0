"""Change points and drift in a series of runs."""

import dataclasses
import re

import numpy as np
import pytest

from lossscale_bench.analysis import change_points, history, summary
from lossscale_bench.report import conclusions
from lossscale_bench.report.pages import history as history_page
from lossscale_bench.report.plots import drawing, timeline
from lossscale_bench.store import reader
from tests.support.run_factory import (
    BARE,
    OURS,
    PROCESS_FACTORS,
    ROOT,
    make_run,
    make_typical_times,
    run_cli,
    write_history,
)

pytestmark = pytest.mark.usefixtures("no_pictures")


def simulate_logs(generator, levels, noise=0.05, days=0.0, samples=5):
    return [
        (np.log(level) + generator.normal(0, days) + generator.normal(0, noise, samples)).tolist() for level in levels
    ]


def simulate_changes(levels, repeats=100, tests=1, **options):
    """Returns the change points and the drifts of each of `repeats` histories."""
    generator = np.random.default_rng(0)
    fits = [
        change_points.find_change_points(simulate_logs(generator, levels, **options), 0.05, tests)
        for _ in range(repeats)
    ]
    return [
        ([point for point in fit if point.position], [point for point in fit if not point.position]) for fit in fits
    ]


def describe_changes(runs):
    return history_page.build_change_section(history.build_history(runs)).parts


def test_the_stored_releases_stepped_between_2_19_and_2_21(tmp_path, capsys):
    assert run_cli("report", ROOT / "tests/bench/stored/releases", f"--out={tmp_path}") == 0
    printed = capsys.readouterr().out
    assert re.findall(r"(\S+) +weights/keras_adam/(\w+)/\S+ +(improvement|regression|drift).* overhead", printed) == [
        ("2.21.0", name, "improvement") for name in ("compiled", "lossscale")
    ]
    # The geometric means of +21.8% and +15.1%, and of -23.6% and -24.5%.
    assert re.search(
        r"At 2.21.0, the overhead of lossscale .* fell from \+18.4% to -24.0%. That compares 2.21.0 and 2.22.0 with "
        r"2.17.1 and 2.19.1.",
        printed,
    )
    assert "tensorflow from 2.19.1 to 2.21.0, keras from 3.11.2 to 3.13.2" in printed


def test_a_step_of_the_whole_machine_is_named_with_its_commits():
    runs = [
        make_typical_times(machine=machine, day=day, label=f"n{day}") for day, machine in enumerate([1, 1, 1, 2, 2])
    ]
    for run in runs:
        run.commit = f"c-{run.label}"
    sentence, *_, cause, _, table = describe_changes(runs)
    assert re.fullmatch(
        r"At n3, the step time of lossscale .* rose from 9.00 ms to 18.0 ms. .* n0, n1 and n2.", sentence
    )
    assert (len(table.rows), "the commit went from c-n2 to c-n3" in cause) == (4, True)


def test_machines_that_alternate_are_separate_series():
    runs = [
        make_typical_times(ours, 1 + day % 2, cpu=str(day % 2), day=day, label=f"n{day}")
        for day, ours in enumerate([0.9, 2] * 4)
    ]
    assert history.build_history(runs).changes == []
    runs.append(make_typical_times(1.2, cpu="0", day=9, label="last"))
    assert {(step.sides[0].title, step.sides[1].title) for step in history.build_history(runs).changes} == {
        ("n6", "last")
    }


@pytest.mark.parametrize("count", [2, 3])
def test_runs_with_no_case_in_common_say_so(count):
    sizes = [
        {dataclasses.replace(case, size=size): PROCESS_FACTORS for case in (BARE, OURS)} for size in range(1, count + 1)
    ]
    (sentence,) = describe_changes([make_run(times, day=day) for day, times in enumerate(sizes)])
    assert "no measured case in common" in sentence


def test_the_labels_of_30_nights_do_not_overlap(tmp_path, monkeypatch):
    write_history(tmp_path, [1] * 30)
    run_history = history.build_history([run.model_copy(update={"label": ""}) for run in reader.read_runs(tmp_path)])
    monkeypatch.setattr(drawing, "make_picture", lambda figure, name, caption: figure)
    (figure,) = timeline.plot_history(run_history, summary.build_summary(run_history.runs))
    figure.draw_without_rendering()
    labels = figure.axes[0].get_xticklabels()
    assert [labels[0].get_text(), labels[-1].get_text()] == ["2026-01-02", "2026-01-31"]
    boxes = [label.get_window_extent() for label in labels]
    assert len(boxes) == 5
    assert all(left.x1 <= right.x0 for left, right in zip(boxes, boxes[1:]))  # noqa: RUF007


@pytest.mark.parametrize("levels", [[100, 96, 125], [100, 92, 120], [100, 104, 80], [100, 100, 100, 96, 125]], ids=str)
def test_a_small_dip_does_not_hide_a_step(levels):
    assert (
        sum(
            len(levels) - 1 in [step.position for step in steps]
            for steps, _ in simulate_changes(levels, 20, 40, noise=0.01)
        )
        == 20
    )


@pytest.mark.parametrize(
    "count, options",
    [
        (3, {}),
        (4, {"noise": 0.15}),
        (20, {"noise": 0.15}),
        (30, {"days": 0.05}),
        (5, {"samples": 1}),
        (30, {"samples": 1}),
    ],
    ids=str,
)
def test_a_flat_history_raises_few_alerts(count, options, record_property):
    alerts = np.mean([any(each) for each in simulate_changes([1] * count, 500, **options)])
    record_property("alerts", alerts)
    assert alerts <= 0.01


def test_pooling_finds_a_step_that_neighbours_cannot(record_property):
    generator, levels = np.random.default_rng(0), [1] * 10 + [1.08] * 10
    pooled = [[step.position for step in steps] for steps, _ in simulate_changes(levels)]
    alone = []
    for _ in range(10):
        runs = [
            make_run({BARE: [1] * 5, OURS: np.exp(logs)}, label=str(i))
            for i, logs in enumerate(simulate_logs(generator, levels))
        ]
        alone.append(any("regression" in each.counts for each in history.build_history(runs).comparisons))
    record_property("detected", (pooled.count([10]), sum(map(bool, pooled)), np.mean(alone)))
    assert pooled.count([10]) >= 75
    assert np.mean(alone) <= 0.1


@pytest.mark.parametrize("levels", [[1, 1, 1.5, 1.8], [1, 1.2, 1.8, 1.8], [1.3, 1.3, 0.85, 0.7]], ids=str)
def test_a_smaller_change_does_not_hide_a_step(levels, record_property):
    correct = sum(2 in [step.position for step in steps] for steps, _ in simulate_changes(levels, noise=0.1))
    record_property("detected", correct)
    assert correct >= 80


@pytest.mark.parametrize("count, max_rate", [(4, 0.1), (10, 0.01)])
def test_days_that_differ_raise_more_alerts_in_a_short_history(count, max_rate, record_property):
    alerts = np.mean([any(each) for each in simulate_changes([1] * count, 500, days=0.05)])
    record_property("alerts", alerts)
    assert alerts <= max_rate


@pytest.mark.parametrize(
    "levels, expected",
    [
        ([1, 1, 1.3, 1, 1], [(2, 1.3), (3, 1 / 1.3)]),
        ([1, 1.02, 1.3, 1.32], [(2, 1.297)]),
        ([1, 1, 1, 1.2, 1.2, 1.5, 1.5], [(3, 1.2), (5, 1.25)]),
        ([1, 1, 1, 1, 1.1], [(4, 1.1)]),
        ([1, 1.3, 1.69, 2.197], [(1, 1.3), (2, 1.3), (3, 1.3)]),
        ([1] * 40 + [2] + [1] * 40, [(40, 2), (41, 0.5)]),
        ([1, 1, 1.03, 1.03], []),
    ],
)
def test_steps_are_placed_and_sized(levels, expected):
    steps, drift = simulate_changes(levels, 1, noise=0.005)[0]
    assert [step.position for step in steps] == [at for at, _ in expected]
    assert ([step.change.ratio for step in steps], drift) == (pytest.approx([r for _, r in expected], rel=0.01), [])


@pytest.mark.parametrize("noise", [0.002, 0.03])
def test_drift_is_told_from_a_step(noise):
    correct = [
        not steps and [(c.start, c.stop) for c in drift] == [(0, 20)] and abs(drift[0].change.ratio - 1.01**19) < 0.05
        for steps, drift in simulate_changes(1.01 ** np.arange(20), noise=noise)
    ]
    assert sum(correct) >= 65  # The others are taken for one step.


def test_drift_is_shown_and_fails_a_gate():
    run_history = history.build_history([make_typical_times(0.9 * 1.02**i, tensorflow=f"2.{i}") for i in range(8)])
    row = history_page.build_change_section(run_history).parts[-1].rows[0]
    assert (row[:3], row[3][:6], row[5]) == (["2.7", OURS.case_id, "drift up"], "+14.9%", "2.0")
    assert (
        {step.is_drift for step in run_history.changes},
        conclusions.describe_history_outcome(run_history).status,
    ) == ({True}, 1)


def test_a_release_without_samples_is_no_pass():
    empty = make_typical_times(label="b")
    for result in empty.results:
        result.status, result.samples = "unsupported", []
    run_history = history.build_history([make_typical_times(label="a"), empty, make_typical_times(label="c")], "given")
    assert conclusions.describe_history_outcome(run_history).status == 2
