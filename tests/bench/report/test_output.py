"""The files of a report."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest

from lossscale_bench.analysis import history
from lossscale_bench.store import reader
from tests.support.run_factory import (
    BARE,
    OURS,
    ROOT,
    STOCK,
    make_run,
    make_typical_times,
    read_summary,
    run_cli,
    save_run_to,
)

REQUIRED_COLUMNS = (
    "case_id name workload optimizer implementation gradient_type device_type devices mode loss_scaling status reason "
    "step_seconds added_seconds overhead overhead_low overhead_high tensorflow keras "
    "device_copies launches plan"
)


def write_report(tmp_path, *runs, flags=()):
    paths = [save_run_to(run, tmp_path / f"run {i}") for i, run in enumerate(runs)]
    assert run_cli("report", *paths, f"--out={tmp_path / 'out'}", *flags) == 0
    return tmp_path / "out"


def test_report_of_one_run(tmp_path, capsys):
    out = write_report(tmp_path, make_typical_times())
    assert set(REQUIRED_COLUMNS.split()) <= set(read_summary(out).columns)
    ours = read_summary(out).set_index("case_id").loc[OURS.case_id]
    assert (ours.overhead, ours.added_seconds, ours.over_compiled) == pytest.approx((-0.1, -0.001, 0.125), rel=1e-3)
    margin = 2.776 * 0.0079057 / math.sqrt(5)  # Student's t for 5 processes, and the deviation of the wobble.
    assert (ours.overhead_low, ours.overhead_high) == pytest.approx(0.9 * np.exp([-margin, margin]) - 1, abs=1e-4)
    html = (out / "report.html").read_text()
    assert re.search(r"by -10\.0%.*stock scaling by \+50\.0%", html[: html.index("<table>")])
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', html)] == ["data:"] * 2
    assert len(list(out.glob("*.png"))) == 2
    assert "?smoothing=0#custom_scalars" in capsys.readouterr().out


@pytest.mark.usefixtures("no_pictures")
def test_rounds_are_paired_so_that_drift_cancels(tmp_path, capsys):
    drift = np.array([1, 9, 2, 5, 3.0])
    two = dataclasses.replace(BARE, devices=2)
    out = write_report(
        tmp_path, make_run({BARE: [drift], OURS: [1.25 * drift], STOCK: "no memory", two: [drift * 1.25]})
    )
    rows = read_summary(out).set_index("case_id")
    assert list(rows.loc[OURS.case_id, ["overhead", "overhead_low", "overhead_high"]]) == pytest.approx([0.25] * 3)
    assert (rows.speedup[two.case_id], rows.status[STOCK.case_id]) == (1.6, "failed")
    assert np.isnan(rows.step_seconds[STOCK.case_id])
    assert "too narrow to gate on" in capsys.readouterr().out


def test_history_names_the_release_of_a_change_point(tmp_path, capsys):
    runs = [
        make_typical_times(1.2, tensorflow="2.12.0", day=1),
        make_typical_times(tensorflow="2.9.1", day=2),
        make_typical_times(tensorflow="2.10.0", day=3),
    ]
    out = write_report(tmp_path, *runs)
    assert list(read_summary(out).release.unique()) == ["2.9.1", "2.10.0", "2.12.0"]
    assert re.search(rf"2\.12\.0 +{OURS.case_id} +regression +\+33\.3%", capsys.readouterr().out)


def test_runs_of_one_version_are_ordered_by_date_and_get_unique_titles():
    run_history = history.build_history(
        [make_typical_times(day=2), make_typical_times(day=1), make_typical_times(day=2)]
    )
    assert [run.title for run in run_history.runs] == ["2026-01-02 00:00", "2026-01-03 00:00", "2026-01-03 00:00 #3"]
    run_history = history.build_history(
        [make_typical_times(day=2), make_typical_times(day=1), make_typical_times(tensorflow="2.21.0")]
    )
    assert [run.title for run in run_history.runs] == ["2.21.0", "2.22.0 2026-01-02", "2.22.0 2026-01-03"]


def test_another_runs_report_is_not_overwritten(tmp_path):
    first, second = save_run_to(make_typical_times(), tmp_path / "a"), save_run_to(make_typical_times(), tmp_path / "b")
    assert run_cli("report", first, f"--out={second}") == 2
    assert run_cli("run", "--quick", f"--out={second}") == 2
    assert [path.name for path in second.iterdir()] == ["run.json"]


def test_stored_run_of_format_1_opens_unchanged():
    path = ROOT / "tests/bench/stored/format_1.json"
    stored = json.loads(path.read_text())
    for result in stored["results"]:
        result["case"] |= {"rehearsed": False, "policy": "mixed_float16"}  # Axes that came later.
    assert json.loads(reader.read_run(path).model_dump_json(exclude_none=True)) == stored | {"what_ran": {}}
