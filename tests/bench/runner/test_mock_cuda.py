"""The mock CUDA driver, and sweeps under it."""

import sys

import pandas as pd
import pytest

from lossscale_bench.errors import UsageError
from lossscale_bench.runner import mock_cuda as runner
from lossscale_bench.store import reader
from lossscale_bench.worker.counters import mock_driver as driver
from tests.support import mock_cuda
from tests.support.run_factory import ENVIRONMENT, read_summary, run_cli

TOKENS = "--workload=tests.support.token_workload:task"


def launch_three_kernels_and_two_copies():
    import numpy as np
    import tensorflow as tf

    def step():
        with tf.device("GPU:1"):
            x = tf.identity(np.ones(1000, np.float32))
            return tf.tanh(x * x + x).numpy()

    return len(tf.config.list_physical_devices("GPU")), driver.count_steady_step(step), driver.read_names()


def test_driver_counts_kernels_and_copies():
    gpus, counts, names = mock_cuda.call_function(2, launch_three_kernels_and_two_copies)
    assert gpus == 2
    assert {name: count for name, count in counts.items() if count} == {
        "launches": 3,
        "kernels": 3,
        "device_to_host": 1,
        "host_to_device": 1,
    }
    assert sorted(name.partition("_")[0] for name in names) == ["AddV2", "Mul", "Tanh"]


def run_sweep(out, monkeypatch, gpus, *flags):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    shared = [f"--stand_in_gpus={gpus}", f"--devices={gpus}", "--gradient_type=optimizer", "--loss_scaling=dynamic"]
    status = run_cli("run", *shared, "--timeout=200", *flags, f"--out={out}")
    rows = read_summary(out)
    assert (status, set(rows.status)) == (0, {"ok"}), list(rows.reason)
    assert set(rows.hardware) == {f"{gpus} x stand-in H100"}
    assert rows.filter(like="seconds").isna().all(axis=None)
    assert (rows.kernels > 0).all()
    assert list(rows.launches) == list(rows.kernels + rows.library_calls + rows.device_copies)
    breakdown = pd.read_csv(out / "breakdown.csv")
    totals = breakdown.pivot_table("count", "case_id", "level", "sum").loc[rows.case_id]
    assert (list(totals.op), list(totals.kernel)) == (list(rows.ops), list(rows.launches))
    kernels = breakdown[breakdown.level == "kernel"]
    assert kernels[kernels.source.isna()]["count"].sum() <= 0.1 * kernels["count"].sum()
    rows = rows.set_index(["implementation", "mode"])
    # An operation of ours on the host would need a copy each way.
    for column in ("device_to_host", "host_to_device"):
        assert (rows[column]["lossscale"] <= rows[column]["bare"]).all()
    return rows


def test_one_gpu(tmp_path, monkeypatch):
    rows = run_sweep(tmp_path, monkeypatch, 1, TOKENS, "--mode=xla,fit")
    assert set(rows.ops) == {1}  # Keras has compiled the whole step of fit too.
    assert list(rows.host_to_device["bare"]) == [0, 1]  # fit copies its batch.
    assert "stand-in" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "google_benchmark.json").exists()
    software = reader.read_run(tmp_path).software
    assert (software.cuda, software.cudnn[:2]) == ("12.9", "9.")


def test_two_gpus_in_a_v1_graph(tmp_path, monkeypatch):
    rows = run_sweep(tmp_path, monkeypatch, 2, "--size=2", "--mode=graph")
    assert set(rows.all_reduces) == {1}
    assert rows.device_to_host["stock", "graph"] > 0  # So a read by the host does show.


def test_two_gpus_with_a_sparse_gradient(tmp_path, monkeypatch):
    rows = run_sweep(tmp_path, monkeypatch, 2, TOKENS, "--mode=xla,fit")
    assert rows.library_calls["bare", "fit"] == 2 * 3  # On each GPU, the convolution and its two gradients.


def detect_cudnn_rnn():
    import keras
    import tensorflow as tf

    from lossscale_bench.worker.workloads import parity_tasks

    models = [parity_tasks.lstm()["model"], keras.Sequential([keras.Input([8, 8]), keras.layers.LSTM(2)])]
    traces = [tf.function(model).get_concrete_function(tf.TensorSpec([None, 8, 8])) for model in models]
    return ["CudnnRNN" in str(trace.graph.as_graph_def()) for trace in traces]


def test_lstm_of_parity_avoids_cudnn_which_rejects_an_empty_shard():
    assert mock_cuda.call_function(1, detect_cudnn_rnn) == [False, True]


def test_missing_requirements_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner.build, "_prepare_driver", runner.build._prepare_driver.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert run_cli("run", "--stand_in_gpus=1", f"--out={tmp_path / 'out'}") == 2
    message = capsys.readouterr().err
    assert ("no-such-compiler" in message, "nvcc" in message) == (True, False)
    monkeypatch.delenv("CC")
    monkeypatch.setattr(runner.build, "get_search_path", lambda python: ())
    with monkeypatch.context() as bare:
        bare.setattr(sys, "path", [])
        with pytest.raises(UsageError, match=f"{runner.NVCC}.* and a CUDA build of TensorFlow"):
            runner.get_environment(1)
    assert not list(tmp_path.iterdir())


def test_counts_that_never_converge_raise(monkeypatch):
    steps = []
    monkeypatch.setattr(driver, "reset_counts", lambda: None)
    monkeypatch.setattr(driver, "_wait_for_final_counts", lambda: {"kernels": len(steps)})
    with pytest.raises(RuntimeError, match="still differ"):
        driver.count_steady_step(lambda: steps.append(1))
