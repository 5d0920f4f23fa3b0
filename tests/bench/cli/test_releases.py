"""`releases --until_decided` and `--resume`, on fake workers but for one test."""

import dataclasses
import os
import re
import sys
import types

import pytest

from lossscale_bench.cli import main, sweep_flags
from lossscale_bench.runner import environments, sequential_sampling
from lossscale_bench.runner import sweeps as runner
from lossscale_bench.store import reader
from lossscale_bench.store.schema import Result, Run, Sample, Settings
from tests.support.git_repositories import (
    BROKEN,
    CASE,
    create_repository,
)
from tests.support.run_factory import BARE, OURS, read_summary, run_cli

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def gate(tmp_path):
    def create_command(*sources):
        commits = ",".join(create_repository(tmp_path / "repo", *sources))
        locations = [f"--repo={tmp_path / 'repo'}", f"--commits={commits}", f"--out={tmp_path / 'out'}"]
        return lambda *flags: run_cli("releases", *CASE, *locations, *flags)

    return create_command


def count_samples(out):
    """Returns the sample count of each implementation, in each run."""
    return [{r.case.implementation: len(r.samples) for r in run.results} for run in reader.read_runs(out)]


def read_stored_files(out):
    return {path: path.read_bytes() for path in out.rglob("*.json")}


@pytest.mark.usefixtures("fake_workers")
class TestWithFakeWorkers:
    @pytest.mark.parametrize("slowdown, status", [(1, 0), (1.1, 1), (0.5, 0)])
    def test_verdict_and_interleaving(self, gate, tmp_path, monkeypatch, slowdown, status):
        monkeypatch.setenv("FAKE_WORKER_LOG", str(tmp_path / "tasks"))
        assert gate("", f"SLOWDOWN = {slowdown}")("--until_decided") == status
        assert count_samples(tmp_path / "out") == [{"bare": 5, "compiled": 5, "lossscale": 5, "stock": 5}] * 2
        assert (tmp_path / "tasks").read_text() == ("01" * 5 + "10" * 5) * 2 + "01" * 5

    def test_only_undecided_cases_are_sampled_and_a_spent_budget_is_no_pass(self, gate, tmp_path, capsys):
        run, out = gate(*["NOISE = {'stock': 0.02}"] * 2), tmp_path / "out"
        assert run("--until_decided", "--budget=0.0001") == 3
        assert re.search(r"it would need about 1 minute more.*--resume", capsys.readouterr().err)
        assert count_samples(out)[0]["stock"] == 1
        assert run_cli("compare", *sorted(path.parent for path in out.glob("*/run.json"))) == 3
        assert run("--resume") == 0
        for counts in count_samples(out):
            assert 5 == counts["lossscale"] == counts["compiled"] < counts["stock"] == counts["bare"]

    def test_three_releases_skip_one_that_does_not_install(self, gate, capsys):
        assert gate("", BROKEN, "SLOWDOWN = 1.2")("--until_decided", "--metric=time", "--threshold=10%") == 1
        printed = capsys.readouterr()
        assert "no wheel today" in printed.err
        assert re.search(r"threshold of 10%.*/lossscale/\S+ +regression", printed.out, re.DOTALL)

    def test_workers_that_crash_in_lockstep_run_serially(self, gate, tmp_path, monkeypatch):
        monkeypatch.setenv("FAKE_WORKER_CRASH", "1")
        assert gate("", "")("--until_decided") == 0
        assert ["one at a time" in run.warnings[0] for run in reader.read_runs(tmp_path / "out")] == [True, True]

    def test_a_slower_step_fails_though_its_overhead_stays(self, gate, tmp_path, capsys):
        assert gate("", "MACHINE = 3")("--until_decided") == 1
        base, new = reader.read_runs(tmp_path / "out")
        printed = capsys.readouterr()
        assert printed.err.endswith("Failed: time rose in 4 cases.\n")
        assert {base.project_commit, new.project_commit} == set(
            re.search(r"commit went from (\w+) to (\w+)", printed.out).groups()
        )

    def test_overhead_alone_is_judged_where_that_was_asked(self, gate, tmp_path, capsys):
        assert gate("", "MACHINE = 3")("--until_decided", "--metric=overhead") == 0
        assert run_cli("compare", *(path.parent for path in (tmp_path / "out").glob("*/run.json"))) == 0
        assert capsys.readouterr().err.count("Step times were not judged.") == 2

    def test_a_failure_on_both_sides_is_no_pass(self, gate):
        run = gate(*["FAILS = 'no memory'"] * 2)
        assert (run("--processes=2"), run("--resume", "--strict")) == (3, 1)

    def test_one_sample_a_side_is_no_verdict(self, gate, capsys):
        assert gate("", "SLOWDOWN = 2")("--quick") == 2
        assert "one sample" in capsys.readouterr().err

    @pytest.mark.parametrize("ops, metric, status", [(0, "counts", 0), (1, "counts", 1), (1, "ops", 1)])
    def test_counts_decide_at_once(self, gate, ops, metric, status):
        run_releases = gate("", f"OPS = {ops}")
        assert run_releases("--until_decided", f"--metric={metric}") == status
        assert run_releases("--resume", f"--metric={metric}") == status

    def test_release_that_cannot_be_installed_does_not_stop_the_others(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        flags = ["--env=../<b>=tensorflow==0.0.1", f"--python={sys.executable}", "--quick", f"--out={tmp_path / 'out'}"]
        assert run_cli("releases", *CASE, "--implementation=stock", *flags) == 1
        rows = read_summary(tmp_path / "out")
        assert list(rows.status) == ["failed", "failed", "ok", "ok"]
        assert rows.release[0] == "../<b>"
        assert rows.reason[0].startswith("not installed: ")
        assert environments.list_cached() == {}
        assert set(os.listdir(tmp_path)) <= {"cache", "out", "uv"}

    @pytest.mark.parametrize(
        "reason, status",
        [("OSError: [Errno 28] No space left on device", "ok"), ("out of memory", "ok"), ("wrong step", "failed")],
    )
    def test_resume_retries_only_failures_of_the_host(self, tmp_path, monkeypatch, reason, status):
        monkeypatch.setenv("FAKE_WORKER_FAILURE", reason)
        assert run_cli("run", *CASE, "--processes=2", f"--out={tmp_path / 'out'}") == 1
        monkeypatch.delenv("FAKE_WORKER_FAILURE")
        assert run_cli("run", "--resume", f"--out={tmp_path / 'out'}") == int(status == "failed")
        results = reader.read_run(tmp_path / "out").results
        assert {(result.status, len(result.samples)) for result in results} == {(status, 2 if status == "ok" else 0)}

    def test_counts_from_a_full_temporary_directory_are_rejected_and_retried(self, tmp_path, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=0))
            assert run_cli("run", *CASE, "--counts_only", f"--out={tmp_path / 'out'}") == 1
        assert "No space left on device" in reader.read_run(tmp_path / "out").results[0].reason
        assert run_cli("run", "--resume", f"--out={tmp_path / 'out'}") == 0

    def test_text_that_is_not_utf8(self, gate, tmp_path, monkeypatch):
        label = os.fsdecode(b"caf\xe9")
        monkeypatch.setenv("TF_NOTE", label)
        assert gate("", f"FAILS = {label!a}")("--until_decided") == 1
        assert {r.reason for run in reader.read_runs(tmp_path / "out") for r in run.results} == {"", r"caf\udce9"}
        assert run_cli("run", *CASE, "--processes=1", f"--label={label}", f"--out={tmp_path / 'one'}") == 0
        assert reader.read_run(tmp_path / "one").label == r"caf\udce9"

    def test_resume_rejects_whatever_would_mix_samples(self, tmp_path, monkeypatch, capsys):
        out, source = tmp_path / "out", tmp_path / "planted/__init__.py"
        source.parent.mkdir()
        source.write_text("")
        monkeypatch.chdir(tmp_path)
        assert run_cli("run", *CASE, "--processes=2", f"--out={out}") == 0
        before = read_stored_files(out)

        def assert_rejected(cause, *flags):
            assert run_cli("run", "--resume", "--processes=3", f"--out={out}", *flags) == 2
            assert (cause in capsys.readouterr().err, read_stored_files(out)) == (True, before)

        for flag in ("--rounds=6", "--seconds=1", "--builds=2", "--memory", "--counts_only", "--processes=1"):
            assert_rejected(flag.partition("=")[0], flag)
        for name, cause in (("FAKE_WORKER_TENSORFLOW", "TensorFlow was 2.22.0 and is 9"), ("OMP_NUM_THREADS", "OMP_")):
            with monkeypatch.context() as patch:
                patch.setenv(name, "9")
                assert_rejected(cause)
        with monkeypatch.context() as patch:
            patch.setattr("lossscale_bench.__version__", "9")
            assert_rejected("lossscale was")
        source.write_text("SLOWDOWN = 2")
        assert_rejected("lossscale's source")
        source.write_text("")
        assert run_cli("run", *CASE, "--resume", "--processes=3", "--timeout=99", f"--out={out}") == 0
        assert set(count_samples(out)[0].values()) == {3}

    def test_resume_of_releases_loses_nothing(self, gate, tmp_path, monkeypatch, capsys):
        run = gate("", "")
        assert run("--until_decided", "--budget=0.0001") == 3
        before = read_stored_files(tmp_path / "out")
        for flag in ("--threshold=20%", "--metric=time", "--nountil_decided", "--commits=HEAD,HEAD~"):
            assert run("--resume", flag) == 2
        monkeypatch.setenv("UV_PYTHON_PREFERENCE", "no such thing")
        assert run("--resume") == 2
        assert read_stored_files(tmp_path / "out") == before


def build_without_time_limit():
    """A workload whose worker repeats its builds however long they take_sample on this machine."""
    from lossscale_bench.worker import benchmark
    from lossscale_bench.worker.workloads import synthetic

    assert benchmark._MAXIMUM_REBUILD_SECONDS > 0
    benchmark._MAXIMUM_REBUILD_SECONDS = float("inf")
    return synthetic.scalars(2)


@pytest.mark.usefixtures("offline")
def test_real_workers_build_several_times_in_lockstep(gate, tmp_path):
    flags = ["--mode=eager", "--implementation=stock", "--rounds=10", "--builds=2", "--budget=0.01"]
    flags += ["--workload=tests.bench.cli.test_releases:build_without_time_limit", "--optimizer=keras_adam"]
    assert gate("", "")("--until_decided", *flags) == 3
    runs = reader.read_runs(tmp_path / "out")
    samples = [sample for run in runs for result in run.results for sample in result.samples]
    assert [warning for run in runs for warning in run.warnings if "one at a time" in warning] == []
    assert [sample.builds for sample in samples] == [[5, 5]] * 4
    assert all(sample.costs and sample.first_step_seconds for sample in samples)


def test_releases_rotate_their_order(tmp_path):
    sweeps = [runner.Sweep(runner.create_run([BARE, OURS], Settings(processes=3), label), tmp_path) for label in "abc"]
    assert "".join(task.sweep.run.label for task in runner.schedule_tasks(sweeps)) == "abcbcacab"


def test_no_sample_starts_that_would_pass_the_budget(monkeypatch):
    run, now = Run(results=[Result(case_id=case.case_id, case=case) for case in (BARE, OURS)]), [0]

    def take_sample(self, key, tasks):
        now[0] += 25
        run.results[1].samples.append(Sample(process=tasks[0].process, seconds=[1]))

    monkeypatch.setattr(sequential_sampling.Sampler, "_take_sample", take_sample)
    get_pending = lambda: [{OURS.case_id: 10 - len(run.results[1].samples)}]  # noqa: E731
    sampler = sequential_sampling.Sampler([runner.Sweep(run, None)], get_pending, clock=lambda: now[0])
    sampler.sample_within(90)
    assert (now, sampler.estimate_remaining_seconds()) == ([75], 7 * 25)


def test_keras_releases_share_one_tensorflow(tmp_path, monkeypatch, capsys):
    specs = []

    def fail_to_install(requested, preferred_python):
        specs.extend(requested)
        return {spec.label: environments.InstallError("no index") for spec in requested}

    monkeypatch.setattr(environments, "ensure_environments", fail_to_install)
    start = ["releases", "--device_type=CPU", f"--out={tmp_path}"]
    assert run_cli(*start, "--keras=3.12,3.9.2", "--tensorflow=2.19.1") == 2
    assert [(spec.label, *spec.requirements, spec.dated) for spec in specs] == [
        ("3.9.2", "tensorflow==2.19.1", "keras==3.9.2", None),
        ("3.12", "tensorflow==2.19.1", "keras==3.12.*", None),
    ]
    for flags, cause in (
        (["--keras=3.9,3.12", "--tensorflow=2.19,2.21"], "one --tensorflow"),
        (["--keras=2.15,3.12"], "Keras 3"),
        (["--keras=new"], "takes versions"),
        (["--keras=3.9", "--until_decided"], "two releases"),
        ([f"--python={sys.executable}", "--budget=5"], "--until_decided"),
    ):
        assert (run_cli(*start, *flags), cause in capsys.readouterr().err) == (2, True)


def test_a_wide_sweep_takes_fewer_processes():
    values = main.load_command("run")[1]
    values(["run"])
    cases = [dataclasses.replace(BARE, size=size) for size in range(1, 8)]
    assert [sweep_flags.build_settings(values, cases[:count]).processes for count in (6, 7)] == [8, 3]
