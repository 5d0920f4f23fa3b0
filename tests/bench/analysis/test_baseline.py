"""`compare HISTORY NEW`, on histories as teams keep them."""

import dataclasses
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.support.run_factory import (
    BARE,
    OURS,
    PROCESS_FACTORS,
    STOCK,
    make_counted_run,
    make_date,
    make_run,
    make_typical_times,
    run_cli,
    save_run_to,
    write_google_benchmark,
    write_history,
)

pytestmark = pytest.mark.usefixtures("no_pictures")
THRESHOLD = "--threshold=20%"


def save_nightly_runs(path, runs):
    for day, run in enumerate(runs):
        save_run_to(run.model_copy(update={"label": f"n{day}", "created": make_date(day)}), path / f"n{day}")
    return path


def write_dated_file(path, day, level, repetitions=PROCESS_FACTORS, **context):
    return write_google_benchmark(path, {"a": level * repetitions}, context={"date": str(make_date(day)), **context})


def test_a_regression_fails_until_it_is_accepted(compare, tmp_path):
    runs = write_history(tmp_path, [1] * 20 + [1.4] * 3, noise=0.04, days=0.02, processes=8)
    for new in runs[20:]:
        status, _, document = compare(tmp_path, new, THRESHOLD)
        case = document["cases"][0]
        assert (status, case["case_id"], case["rose"]) == (1, OURS.case_id, ["overhead", "time"])
        assert (len(case["baseline"]), case["changed"]["commits"]) == (20, {"base": "c020", "new": "c021"})
    assert "above its baseline since night-21" in case["note"]
    assert "--accept=RUN" in document["conclusion"]
    status, _, document = compare(tmp_path, runs[22], THRESHOLD, "--accept=night-21")
    baselines = {case["case_id"]: case["baseline"] for case in document["cases"]}
    assert (status, baselines[OURS.case_id], len(baselines[BARE.case_id])) == (0, ["night-21", "night-22"], 22)
    flags = ["--accept=night-20", "--accept=night-23", f"--accept={runs[20]}/", "--accept="]
    assert [compare(tmp_path, runs[22], THRESHOLD, flag)[0] for flag in flags] == [1, 0, 0, 1]
    runs[20].rename(tmp_path / "renamed")
    assert [compare(tmp_path, runs[22], THRESHOLD, f"--accept={name}")[0] for name in ("renamed", "night-21")] == [0, 0]


def test_accept_needs_exactly_one_run_of_a_history(tmp_path, capsys):
    first, second = (save_run_to(make_typical_times(day=day, label="main"), tmp_path / f"d{day}") for day in (1, 2))
    for base, name, cause in ((tmp_path, "typo", "names no"), (tmp_path, "main", "names 2"), (first, "d1", "history")):
        assert run_cli("compare", base, second, f"--accept={name}") == 2
        assert cause in capsys.readouterr().err


def test_too_little_history_is_undecided_and_says_how_many_runs_decide(compare, tmp_path):
    runs = write_history(tmp_path, [1, 1.4, 1, 1], days=0.05)
    for new in runs:
        status, _, document = compare(tmp_path, new, THRESHOLD)
        assert status == 3
        assert re.search(r"(about|at least) \d+ (earlier )?runs", document["conclusion"])
    assert compare(tmp_path, runs[1], THRESHOLD, "--strict")[0] == 1


def test_a_likely_slowdown_is_not_answered_with_a_higher_threshold(compare, tmp_path):
    history = save_nightly_runs(tmp_path / "history", [make_typical_times(machine=x) for x in [0.9, 1 / 0.9] * 4])
    status, _, document = compare(history, make_typical_times(machine=1.5, day=9))
    assert status == 3
    assert "about 50% is likely, but not proven" in document["conclusion"]
    assert "--threshold" not in document["conclusion"]


def test_only_the_same_hardware_is_a_baseline_for_time(compare, tmp_path):
    runs = [make_typical_times(), make_typical_times(machine=3, cpu="Slow")] * 3
    history = save_nightly_runs(tmp_path / "history", runs)
    status, _, document = compare(history, make_typical_times(day=9, machine=2))
    assert (status, document["cases"][0]["baseline"]) == (1, ["n0", "n2", "n4"])
    assert "3 of the history's 6 runs are from other hardware" in document["warnings"][-1]
    assert compare(history, make_typical_times(day=9, machine=3, cpu="Slow"))[0] == 0
    status, _, document = compare(history, make_typical_times(day=9, cpu="New"))
    assert status == 3
    assert "no earlier run on New" in document["conclusion"]
    assert compare(history, make_typical_times(day=9, cpu="New"), "--metric=overhead")[0] == 0


@pytest.mark.parametrize("cpus", ["BBBBBB", "BCBDDD", "BABABA"])
def test_a_regression_that_arrives_with_new_hardware_fails_by_its_overhead(compare, tmp_path, cpus):
    runs = [make_typical_times(cpu="A")] * 8 + [make_typical_times(2.7, cpu=cpu) for cpu in cpus]
    save_nightly_runs(tmp_path, runs)
    for day in range(8, 14):
        status, _, document = compare(tmp_path, tmp_path / f"n{day}", THRESHOLD)
        assert (status, document["cases"][0]["rose"][0]) == (1, "overhead")
    assert compare(tmp_path, tmp_path / "n13", THRESHOLD, "--accept=n9", "--metric=overhead")[0] == 0


def test_alternating_machines_keep_their_own_overhead(compare, tmp_path):
    save_nightly_runs(tmp_path, [make_typical_times(0.9, cpu="A"), make_typical_times(2, cpu="B")] * 5)
    assert [compare(tmp_path, tmp_path / name, THRESHOLD)[0] for name in ("n8", "n9")] == [0, 0]


@pytest.mark.parametrize(
    "earlier, new, flags, expected",
    [
        ([PROCESS_FACTORS] * 3, "why", [], (1, "failed")),
        ([PROCESS_FACTORS] * 3 + ["why"], "why", [], (1, "failed")),
        ([PROCESS_FACTORS] * 3 + ["why"], "why", ["--accept=n3"], (3, "failed")),
        (["why"] * 3, "why", [], (3, "failed")),
        ([PROCESS_FACTORS] * 3 + ["why"], 2 * PROCESS_FACTORS, [], (1, "regression")),
        ([PROCESS_FACTORS] * 3 + [[]], PROCESS_FACTORS, [], (0, "unchanged")),
        ([PROCESS_FACTORS, None, None], None, [], (3, "missing")),
        ([PROCESS_FACTORS, None, None], None, ["--accept=n1"], (0, None)),
        ([PROCESS_FACTORS, None, None, None], None, [], (0, None)),
        ([PROCESS_FACTORS, None, None, None], 2 * PROCESS_FACTORS, [], (1, "regression")),
        ([None] * 3, PROCESS_FACTORS, [], (0, "new")),
        ([PROCESS_FACTORS] * 4, PROCESS_FACTORS[:2], [], (3, "unchanged")),
    ],
)
def test_failed_missing_and_retired_cases(compare, tmp_path, earlier, new, flags, expected):
    def make_run_with(stock):
        return make_run(
            {BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS} | ({} if stock is None else {STOCK: stock}), day=99
        )

    history = save_nightly_runs(tmp_path / "history", map(make_run_with, earlier))
    status, by_case, _ = compare(history, make_run_with(new), THRESHOLD, *flags)
    assert (status, by_case.get(STOCK.case_id)) == expected


def test_a_history_with_no_case_in_common_is_unusable(compare, tmp_path):
    write_history(tmp_path / "history", [1] * 3)
    other = make_run({dataclasses.replace(case, size=1): PROCESS_FACTORS for case in (BARE, OURS)})
    status, _, document = compare(tmp_path / "history", other)
    assert status == 2
    assert "no case in common" in document["conclusion"]


@pytest.mark.parametrize(
    "ops, flags, expected",
    [
        ([9, 7, None, 7], [], 0),
        ([9, 7, None, 8], [], 1),
        ([7, 9, 9], [], 1),
        ([7, 9, 8], ["--metric=ops"], 1),
        ([7, 9, 9], ["--accept=n1"], 0),
        ([7, 9, 10], ["--accept=n1"], 1),
        ([7, 7, 3, 7, 7], [], 0),
        ([7, 3, 3, 7], [], 1),
    ],
)
def test_a_count_fails_until_it_is_accepted(compare, tmp_path, ops, flags, expected):
    runs = [make_counted_run({OURS: {"ops": n} if n else {}}, cpu=f"CPU {day // 2}") for day, n in enumerate(ops)]
    save_nightly_runs(tmp_path, runs)
    assert compare(tmp_path, tmp_path / f"n{len(ops) - 1}", *flags)[0] == expected


@pytest.mark.parametrize("make_alias", [lambda run, path: path.symlink_to(run), shutil.copytree], ids=["link", "copy"])
def test_a_link_or_a_copy_counts_once(compare, tmp_path, make_alias):
    runs = write_history(tmp_path, [1] * 9 + [1.4])
    make_alias(runs[-1], tmp_path / "latest")
    make_alias(runs[0], tmp_path / "reference")
    (tmp_path / "dangling").symlink_to(tmp_path / "deleted")
    for new in (runs[-1], tmp_path / "latest", runs[-1] / "run.json"):
        status, _, document = compare(tmp_path, new, THRESHOLD)
        assert (status, document["cases"][0]["baseline"]) == (1, [run.name for run in runs[:9]])
    assert run_cli("report", tmp_path, runs[3], f"--out={tmp_path / 'dashboard'}") == 0
    assert list(pd.read_csv(tmp_path / "dashboard/summary.csv").release.unique()) == [run.name for run in runs]


@pytest.mark.parametrize("name", ["{}.json", "night {}/out.json", "2026/01/{:02}/out.json"])
def test_a_history_of_google_benchmark_files_with_notes_and_damaged_files(compare, tmp_path, capsys, name):
    history = tmp_path / "history"
    paths = [
        write_dated_file(history / name.format(day), day, level, np.ones(1), host_name=f"job-{day}", mhz_per_cpu=day)
        for day, level in enumerate([*PROCESS_FACTORS, *PROCESS_FACTORS, 1, 1.4], 1)
    ]
    (history / "latest.json").symlink_to(paths[-1])
    for directory in (history, paths[-1].parent):
        (directory / "README.md").write_text("\n# Results\n")
        (directory / "plot.png").write_bytes(b"\x89PNG\r\n")
    paths[2].write_text("")
    assert [compare(history, path, THRESHOLD)[0] for path in paths[-2:]] == [0, 1]
    _, _, document = compare(history, history / "latest.json", THRESHOLD)
    assert (document["status"], len(document["cases"][0]["baseline"])) == (1, 10)
    assert document["warnings"] == [f"Left out of the history. Cannot read {paths[2]}: it is empty."]
    assert run_cli("compare", history, paths[2]) == 2
    assert "it is empty" in capsys.readouterr().err


def test_a_damaged_run_is_named_and_left_out(compare, tmp_path, capsys):
    runs = write_history(tmp_path, [1] * 6)
    (runs[1] / "run.json").write_text('{"format": "lossscale-run", "res')
    (tmp_path / "crashed").mkdir()
    (tmp_path / "settings.json").write_text("{}")
    status, _, document = compare(tmp_path, runs[-1], THRESHOLD)
    assert (status, len(document["warnings"])) == (0, 1)
    assert run_cli("report", tmp_path, f"--out={tmp_path / 'dashboard'}") == 0
    for text in (document["warnings"][0], (tmp_path / "dashboard/report.html").read_text()):
        assert "night-2/run.json: it is cut off" in text
    assert run_cli("compare", tmp_path, runs[1]) == 2


@pytest.mark.parametrize("is_dated", [True, False])
def test_two_files_of_one_day_are_two_runs(compare, tmp_path, is_dated):
    for name, day, level in (("first", 0.1, 100), ("second", 0.2, 107)):
        path = write_dated_file(tmp_path / f"{name}.json", day, level, **({} if is_dated else {"date": None}))
    status, _, document = compare(tmp_path, path, "--threshold=5%")
    assert (status, document["cases"][0]["ratio"]) == (3, pytest.approx(1.07))


def test_host_names_that_hosted_ci_reuses_by_chance_do_not_split_a_history(compare, tmp_path):
    for day, name in enumerate("abcadefa"):
        new = write_dated_file(tmp_path / f"{day}.json", day, 1, host_name=name)
    status, _, document = compare(tmp_path, new)
    assert (status, len(document["cases"][0]["baseline"])) == (0, 7)


def test_the_runs_of_one_day_share_its_noise(compare, tmp_path):
    """Five runs on a fast day are no lasting improvement, and five on a slow day are no proof."""
    generator = np.random.default_rng(0)
    for day, level in enumerate([1, 1.05, 0.96, 1.03, 0.93, 1.01, 1.07]):
        for hour in range(5):
            new = write_dated_file(tmp_path / f"{day}-{hour}.json", day + hour / 24, level * generator.normal(1, 0.002))
    assert compare(tmp_path, new, "--threshold=5%")[0] == 3
    assert compare(tmp_path, write_dated_file(tmp_path / "slow.json", 6.5, 1.6), THRESHOLD)[0] == 1


@pytest.mark.parametrize("style", ["text", "markdown"])
def test_every_format_names_the_baseline(tmp_path, capsys, style):
    new = write_history(tmp_path / "history", [1] * 5 + [2])[-1]
    assert run_cli("compare", new.parent, new, f"--format={style}", f"--out={tmp_path / 'out'}") == 1
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "the 5 runs from night-1 to night-5" in text
        assert "from c005 to c006" in text
    row = pd.read_csv(tmp_path / "out/comparison.csv").iloc[0]
    assert (row.case_id, row.verdict, row.rose) == (OURS.case_id, "regression", "overhead,time")
    assert row.time_low < row.time_ratio == pytest.approx(2, rel=0.02)
