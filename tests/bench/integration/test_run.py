"""`run` with real workers, on very small workloads."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import psutil
import pytest

from lossscale_bench.store import reader
from tests.support.run_factory import ENVIRONMENT, ROOT, read_summary, run_cli

SMALL_FLAGS = ["--device_type=CPU", "--rounds=2", "--size=2", "--gradient_type=optimizer", "--loss_scaling=dynamic"]
ONE_CASE_FLAGS = [*SMALL_FLAGS, "--processes=1", "--devices=1", "--mode=tf_function", "--optimizer=keras_adam"]
FAILING_WORKLOADS = "tests.support.failing_workloads"


@pytest.fixture(autouse=True)
def workloads_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])


def start_command(*arguments, cwd=ROOT, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "lossscale_bench", *map(str, arguments)],
        env={**ENVIRONMENT, **variables},
        cwd=cwd,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_sweep_with_tensorflows_report_files(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TEST_REPORT_FILE_PREFIX", f"{tmp_path}/entries/")
    out = tmp_path / "my run"
    assert run_cli("run", *ONE_CASE_FLAGS, "--processes=2", "--profile", f"--out={out}") == 0
    assert all(line.lstrip()[0].isdigit() for line in capfd.readouterr().err.splitlines())  # Only progress.
    rows = read_summary(out).set_index("implementation")
    assert (set(rows.index), set(rows.status), set(rows.processes)) == (
        {"bare", "compiled", "lossscale", "stock"},
        {"ok"},
        {2},
    )
    assert (rows.worker_peak_bytes > 1e8).all()
    assert (rows.first_step_seconds > rows.step_seconds).all()
    assert len(list(out.glob("profile/*/plugins/profile/*/*.xplane.pb"))) == 4
    entries = {r.case_id: r.samples[0].seconds[0] for r in reader.read_run(tmp_path / "entries").results}
    assert entries == pytest.approx(
        {f"LossScaleBenchmark.{r.case_id}": r.step_seconds for r in rows.itertuples()}, rel=1e-4
    )
    assert len(json.loads((out / "google_benchmark.json").read_text())["benchmarks"]) == 8
    assert run_cli("run", *ONE_CASE_FLAGS, f"--out={tmp_path / 'again'}") == 2
    assert "exists already" in capfd.readouterr().err


def test_failing_cases_do_not_affect_the_others(tmp_path):
    reasons = {"crashes": "SIGKILL", "half_step": "0.5 times as large", "skips": "void", "missing": "Cannot import"}
    workloads = ",".join(f"{FAILING_WORKLOADS}:{name}" for name in reasons)
    assert (
        run_cli(
            "run", *ONE_CASE_FLAGS, "--implementation=lossscale_plain", f"--workload={workloads}", f"--out={tmp_path}"
        )
        == 1
    )
    for row in read_summary(tmp_path).itertuples():
        name = row.workload.partition(":")[2]
        if row.implementation == "bare" and name != "missing":
            assert row.status == "ok"
        else:
            assert (row.status, reasons[name] in row.reason) == ("failed", True)
    assert len(list(tmp_path.glob("logs/*"))) == 5


def test_kill_leaves_no_worker_and_resume_completes(tmp_path, monkeypatch):
    (tmp_path / "block").touch()
    out = tmp_path / "out"
    runner = start_command(
        "run",
        *ONE_CASE_FLAGS,
        "--loss_scaling=none",
        "--implementation=stock",
        f"--workload=scalars,{FAILING_WORKLOADS}:waits",
        f"--out={out}",
        cwd=tmp_path,
    )
    try:
        while not ((tmp_path / "pid").exists() and (pid := (tmp_path / "pid").read_text())):
            assert runner.poll() is None
            time.sleep(0.2)
        worker = psutil.Process(int(pid))
    finally:
        runner.kill()
        runner.communicate()
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        worker.wait(5)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert run_cli("report", out, f"--out={tmp_path / 'partial'}") == 0
    assert list(read_summary(tmp_path / "partial").workload) == ["scalars"]
    finished = reader.read_run(out).results[0]
    (tmp_path / "block").unlink()
    monkeypatch.chdir(tmp_path)
    assert run_cli("run", "--resume", "--mode=eager", f"--out={out}") == 2
    assert run_cli("run", "--resume", f"--out={out}") == 0
    assert (reader.read_run(out).results[0], list(read_summary(out).status)) == (finished, ["ok", "ok"])


def test_two_hosts_leave_one_report_and_stop_when_a_worker_dies(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    flags = [
        *ONE_CASE_FLAGS,
        "--devices=2",
        "--timeout=40",
        f"--workload=scalars,{FAILING_WORKLOADS}:dies_on_the_second_host",
        "--implementation=lossscale",
    ]
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
    hosts = [
        start_command("run", *flags, f"--out={tmp_path / str(i)}", TF_CONFIG=config) for i, config in enumerate(configs)
    ]
    try:
        messages = [host.communicate(timeout=400)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [2, 2]
    assert all("across hosts stopped" in message for message in messages)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert run_cli("report", tmp_path / "0", f"--out={tmp_path / '0'}") == 0
    rows = read_summary(tmp_path / "0")
    assert (list(rows.hosts), list(rows.collectives)[1:], set(rows.status)) == ([2, 2, 2], [1, 1], {"ok"})
