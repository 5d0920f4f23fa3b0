import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from lossscale_bench.analysis import verdicts
from tests.support.run_factory import (
    BARE,
    ENVIRONMENT,
    OURS,
    PROCESS_FACTORS,
    STOCK,
    make_run,
    make_typical_times,
    run_cli,
    save_run_to,
    write_google_benchmark,
)

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize(
    "factor, flags, verdict, status",
    [
        (1.15, [], "regression", 1),
        (1.15, ["--threshold=20%"], "unchanged", 0),
        (1.02, [], "unchanged", 0),
        (1.045, [], "inconclusive", 3),
        (1.045, ["--strict"], "inconclusive", 1),
        (0.8, [], "improvement", 0),
        (0.955, [], "not slower", 0),
    ],
)
def test_verdicts(compare, factor, flags, verdict, status):
    actual, by_case, document = compare(make_typical_times(), make_typical_times(0.9 * factor), *flags)
    assert (actual, by_case[OURS.case_id], by_case[STOCK.case_id]) == (status, verdict, "unchanged")
    assert document["overall"]["ratio"] == pytest.approx(factor ** (1 / 3))
    ours = next(case for case in document["cases"] if case["case_id"] == OURS.case_id)
    assert ours["low"] < ours["ratio"] == pytest.approx(factor)


def test_a_slower_step_is_a_regression_on_the_same_hardware(compare):
    status, by_case, document = compare(make_typical_times(), make_typical_times(machine=3))
    assert (status, set(by_case.values()), document["conclusion"]) == (
        1,
        {"regression"},
        "Failed: time rose in 4 cases.",
    )
    assert [(case["rose"], case["ratio"]) for case in document["cases"]] == [(["time"], pytest.approx(3))] * 4
    assert compare(make_typical_times(), make_typical_times(1.2))[2]["cases"][0]["note"] == "overhead and time rose"
    status, _, document = compare(
        make_typical_times(), make_typical_times(1.8, machine=0.5)
    )  # Only bare and the others became faster.
    assert (status, document["cases"][0]["rose"]) == (1, ["overhead"])


@pytest.mark.parametrize("cpu, flags", [("Other CPU", []), ("Test CPU", ["--metric=overhead"])])
def test_a_pass_on_overhead_alone_says_so(compare, cpu, flags):
    status, _, document = compare(make_typical_times(), make_typical_times(machine=3, cpu=cpu), *flags)
    assert (status, document["judged"], bool(document["warnings"])) == (0, ["overhead"], not flags)
    assert "Step times were not judged" in document["conclusion"]


def test_steady_overhead_does_not_pass_a_time_that_is_too_noisy(compare):
    def make_noisy_run(factors):
        return make_run({BARE: factors, OURS: 1.1 * factors})

    status, _, document = compare(make_noisy_run(PROCESS_FACTORS**10), make_noisy_run(PROCESS_FACTORS**10))
    needed = int(re.search(r"About (\d+) samples a side", document["conclusion"])[1])
    # A deviation of 7.9% needs 2 (2.02 x 0.079 / 0.0488)^2 samples, or 21.4.
    assert (status, document["cases"][0]["note"].partition(";")[0], needed) == (3, "time undecided", 22)


def test_a_regression_names_what_changed(compare, tmp_path, capsys):
    base, new = make_typical_times(label="a"), make_typical_times(1.2, label="b")
    for run, commit, numpy, driver in ((base, "aaa", "2.1", "550"), (new, "bbb", "2.2", "570")):
        run.project_commit, run.software.packages = commit, {"numpy": numpy, "six": "1"}
        run.host.gpus = [{"name": "H100", "driver_version": driver}]
    new.variables = {"XLA_FLAGS": "--slow"}
    changed = compare(base, new)[2]["cases"][0]["changed"]
    assert changed["commits"] == {"base": "aaa", "new": "bbb"}
    assert changed["differences"] == {
        "the driver": {"base": "550", "new": "570"},
        "XLA_FLAGS": {"base": None, "new": "--slow"},
        "numpy": {"base": "2.1", "new": "2.2"},
    }
    assert run_cli("compare", tmp_path / "base", tmp_path / "new one") == 1
    assert re.search("from aaa to bbb.* 550 to 570.*XLA_FLAGS.*numpy from 2.1 to 2.2", capsys.readouterr().out)


def test_noise_and_single_samples_are_inconclusive(compare):
    for base, new, expected in (
        (PROCESS_FACTORS**40, 1.15 * PROCESS_FACTORS**40, 3),
        ([1.0], [2.0], 2),
        ([1.0], PROCESS_FACTORS, 2),
    ):
        status, by_case, _ = compare(*(make_run({BARE: np.ones(len(s)), OURS: s}) for s in (base, new)))
        assert (status, by_case[OURS.case_id]) == (expected, "inconclusive")


def test_new_missing_and_failed(compare):
    other = dataclasses.replace(OURS, loss_scaling="fixed")
    base = make_run({BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS, STOCK: PROCESS_FACTORS})
    status, by_case, _ = compare(base, make_run({BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS, other: PROCESS_FACTORS}))
    assert (status, by_case[other.case_id], by_case[STOCK.case_id]) == (3, "new", "missing")
    broken = make_run({BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS, STOCK: "out of memory"})
    assert (compare(base, broken)[0], compare(broken, broken)[0]) == (1, 3)
    assert compare(base, broken)[1][STOCK.case_id] == "failed"
    assert compare(make_run({BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS}), broken)[0] == 1
    assert compare(make_run({OURS: PROCESS_FACTORS}), make_run({other: PROCESS_FACTORS}))[0] == 2
    assert compare(*[make_run({BARE: "why", OURS: "why"})] * 2)[0] == 3
    status, _, document = compare(broken, base)
    assert (status, document["conclusion"].partition("5%")[2]) == (
        0,
        ", in 2 cases. 1 case had no base to be judged against.",
    )


def test_one_sample_a_side_names_the_cause(tmp_path, capsys):
    paths = [write_google_benchmark(tmp_path / f"{i}.json", {"a": [i], "b": [1]}) for i in (1, 2)]
    assert run_cli("compare", *paths) == 2
    assert "one sample" in capsys.readouterr().err


@pytest.mark.parametrize("gap", ["absent", "not reached", "unfinished", "just begun", "unsupported", "failed twice"])
def test_nothing_passes_without_evidence(compare, gap):
    base, new = make_typical_times(), make_typical_times()
    assert compare(base, new, "--strict")[0] == 0
    if gap == "absent":
        del new.results[3]
    elif gap == "not reached":
        new.results[3].samples = []
    elif gap == "unfinished":
        base.settings.processes += 1
    elif gap == "just begun":
        for result in new.results:
            del result.samples[1:]
    elif gap == "unsupported":
        new.results[3].status = "unsupported"
    else:
        base.results[3].status = new.results[3].status = "failed"
    assert (compare(base, new)[0], compare(base, new, "--strict")[0]) == (3, 1)


def make_run_with_counts(timed=False, **costs):
    run = make_run({BARE: [1], OURS: [1]})
    run.settings.counts_only = None if timed else True
    for result, counts in zip(run.results, ({"ops": 1}, costs)):
        result.samples[0].costs, result.samples[0].seconds = counts, [1.0] * timed
    return run


@pytest.mark.parametrize(
    "costs, verdict, status",
    [
        ({"kernels": 1000, "host_reads": 0}, "unchanged", 0),
        ({"kernels": 1001, "host_reads": 0}, "regression", 1),
        ({"kernels": 10, "host_reads": 1}, "regression", 1),
        ({"kernels": 999, "host_reads": 0}, "improvement", 0),
        ({"kernels": 1000, "host_reads": 0, "loops": 3}, "unchanged", 0),
        ({"host_reads": 0}, "inconclusive", 3),
        ({}, "inconclusive", 3),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--metric=counts"]])
def test_any_rise_in_a_count_is_a_regression(compare, costs, verdict, status, flags):
    actual, by_case, _ = compare(
        make_run_with_counts(timed=True, kernels=1000, host_reads=0), make_run_with_counts(**costs), *flags
    )
    assert (actual, by_case[OURS.case_id], by_case[BARE.case_id]) == (status, verdict, "unchanged")


def test_counts_are_shown_and_never_judged_as_times(tmp_path, capsys):
    paths = [save_run_to(make_run_with_counts(ops=ops), tmp_path / str(ops)) for ops in (7, 9)]
    for command, status in (("compare", 1), ("report", 0)):
        assert run_cli(command, *paths, f"--out={tmp_path / command}") == status
        assert "ops 7 to 9" in capsys.readouterr().out
        assert run_cli(command, *paths, "--metric=time", f"--out={tmp_path / command}") == 2
    assert run_cli("compare", paths[0], write_google_benchmark(tmp_path / "g.json", {"a": [1]}), "--metric=counts") == 2


def test_other_gpu_software_is_noticed(compare):
    base, new = make_typical_times(), make_typical_times()
    for run, driver, cudnn in ((base, "550", "9.1"), (new, "570", "9.8")):
        run.host.gpus, run.software.cudnn = [{"name": "H100", "driver_version": driver}], cudnn
    assert "the driver (550 against 570), cuDNN (9.1 against 9.8)" in compare(base, new)[2]["warnings"][0]


@pytest.mark.parametrize("style", ["text", "json"])
def test_a_reader_that_leaves_causes_no_traceback_and_no_verdict(tmp_path, style):
    path, (reading, writing) = save_run_to(make_typical_times(), tmp_path), os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lossscale_bench", "compare", path, path, f"--format={style}"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=ENVIRONMENT, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (
        141,
        "lossscale: Passed: neither step time nor overhead rose by 5%, in 4 cases.\n",
    )


def test_a_full_disk_is_no_verdict(tmp_path):
    command = [
        sys.executable,
        "-m",
        "lossscale_bench",
        "compare",
        save_run_to(make_typical_times(), tmp_path),
        tmp_path,
    ]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=ENVIRONMENT, text=True)
    assert (done.returncode, "No space left" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_crash_is_never_a_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "judge_change", None)
    assert run_cli("compare", save_run_to(make_typical_times(), tmp_path), tmp_path) == 2
