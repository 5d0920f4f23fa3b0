"""The path that a sweep takes on a real GPU, with the mock CUDA driver in its place and autotuning on."""

import dataclasses
import functools
import json
import os
from pathlib import Path

import pytest

from lossscale_bench import protocol
from lossscale_bench.runner import gpus, host, mock_cuda, process, sweeps
from lossscale_bench.store.schema import Settings
from tests.support import mock_cuda as mock_cuda_support
from tests.support.run_factory import BARE, ENVIRONMENT, OURS, run_cli


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    variables = mock_cuda.get_environment(1) | {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"], "TF_CUDNN_USE_AUTOTUNE": "1"}
    variables["XLA_FLAGS"] = variables["XLA_FLAGS"].replace("autotune_level=0", "autotune_level=1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def disable_checks():
    from lossscale_bench.worker.validation import adam_step, expectation

    def do_nothing(*args):
        pass

    adam_step.Expectation = do_nothing
    adam_step.check_nothing_was_skipped = do_nothing
    adam_step.AdamReference.check_first_step = do_nothing
    expectation.sample_until_bounded = do_nothing


def create_unchecked_task():
    """One layer of 1 MiB. Logs each build, and disables the checks, since the mock driver computes nothing."""
    from lossscale_bench.worker.workloads import dense

    disable_checks()
    with Path("builds").open("a") as file:
        print(json.dumps([os.environ["XLA_FLAGS"], os.environ["TF_CUDNN_USE_AUTOTUNE"]]), file=file)
    return dense.task(1)


def test_counts_memory_and_first_steps_do_not_depend_on_autotuning():
    fields = {"workload": f"{__name__}:create_unchecked_task", "device_type": "GPU", "mode": "xla"}
    cases = [dataclasses.replace(case, **fields) for case in (BARE, OURS)]
    sweep = sweeps.Sweep(sweeps.create_run(cases, Settings(rounds=2, timeout=200)), None)
    sweeps.run_task(sweeps.WorkerTask(sweep, sweep.run.results, 0), lambda _: None)
    assert [result.reason for result in sweep.run.results] == ["", ""]
    builds = [json.loads(line) for line in Path("builds").read_text().splitlines()]
    tuned = [(flags.rpartition("autotune_level=")[2][0], cudnn) for flags, cudnn in builds]
    # Two builds to count. Then the reference and its float32 copy, two builds to tune, and two to time.
    assert tuned == [("0", "0")] * 2 + [("1", "1")] * 6
    for result in sweep.run.results:
        assert result.costs["kernels"] > 0
        # The weights and two moments, and less than as much again for the gradient and the batch.
        assert 3 * 2**20 < result.samples[0].device_peak_bytes < 6 * 2**20
        assert 3 * 2**20 < result.costs["device_bytes"] < 6 * 2**20


def time_cases_on_a_small_gpu():
    """Each case has 48 MiB of weights and slots. Six of them do not fit in 272 MiB."""
    import types

    import tensorflow as tf

    from lossscale_bench.worker import benchmark

    disable_checks()
    (gpu,) = tf.config.list_physical_devices("GPU")
    tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(memory_limit=272)])
    tf.config.experimental.set_memory_growth = lambda *_: None
    fields = {"workload": "weights", "size": 2**22, "device_type": "GPU", "mode": "eager"}
    cases = [dataclasses.replace(BARE, batch_size=index + 1, **fields) for index in range(6)]
    events = []
    channel = types.SimpleNamespace(send=events.append, wait_at_barrier=lambda value, exclusive=True: value)
    benchmark.time_cases(protocol.TimingJob(cases, None, 0, 2, 0.1, 1, False, False, None, {}, {}, {}), channel)
    return [len(event.sample["seconds"]) for event in events if isinstance(event, protocol.SampleMeasured)]


def test_cases_that_fit_only_one_at_a_time_are_timed():
    assert mock_cuda_support.call_function(1, time_cases_on_a_small_gpu) == [2] * 6


def run_saved_models(directory):
    """Runs saved models on two GPUs, with 64 MiB of data. The last one was saved with `jit_compile=True`."""
    import contextlib

    import keras
    import numpy as np

    from lossscale_bench.worker import devices, saved_model
    from lossscale_bench.worker.counters import mock_driver
    from lossscale_bench.worker.steps import case_step

    host = devices.Devices("GPU", 2)
    np.savez(f"{directory}/d.npz", x=np.zeros([2**11, 2, 2**12], np.float32), y=np.zeros([2**11, 1]))
    recurrent_layers = [keras.layers.GRU(1, return_sequences=True), keras.layers.LSTM(1, return_sequences=True)]
    results = []
    for layers in ([*recurrent_layers, keras.layers.SimpleRNN(1, name="loop")], [keras.layers.Flatten()]):
        keras.config.set_dtype_policy("float32")
        model = keras.Sequential([keras.Input([2, 2**12]), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=len(layers) == 1)
        model.save(f"{directory}/m.keras")
        saved = saved_model.SavedModel(f"{directory}/m.keras", f"{directory}/d.npz", None, 2, [])
        case = dataclasses.replace(BARE, optimizer="own", mode="fit", device_type="GPU", devices=2)
        with contextlib.closing(case_step.Step(case, host, saved, case_step.ValidationBatch(step_count=1))) as step:
            step.prepare()
            step.run(2)
            mock_driver.count_steady_step(functools.partial(step.launch, 1))
            results.append(
                {
                    "note": step.task.note,
                    "is_compiled": step.is_one_program,
                    "bytes": max(host.get_allocated_bytes().values()),
                    "library_calls": mock_driver.read_names("library"),
                }
            )
    return results


def test_saved_models_run_on_two_gpus_with_their_data_on_the_host(tmp_path):
    recurrent, dense = mock_cuda_support.call_function(2, run_saved_models, str(tmp_path))
    assert recurrent["library_calls"]["cudnnRNNForward"] == 2 * 2  # Two layers on each GPU.
    assert "; loop counted with unroll=True" in recurrent["note"]
    assert not dense["is_compiled"]
    assert max(recurrent["bytes"], dense["bytes"]) < 8 * 2**20


def test_a_gpu_that_computes_nothing_is_one_error_before_anything_is_stored(monkeypatch, capsys):
    monkeypatch.setattr(host, "get_available_devices", lambda *_: ("GPU", 1))
    assert run_cli("run", "--out=out") == 2
    assert "cannot run a plain operation on GPU:0" in capsys.readouterr().err
    assert not list(Path().rglob("*.json"))


def test_a_device_that_computes_passes_the_check():
    events = process.stream_events(
        protocol.DeviceCheckJob(["CPU:0"]), timeout=60, environment={"CUDA_VISIBLE_DEVICES": "-1"}
    )
    steps = [event.name for event in events if isinstance(event, protocol.Started)]
    assert steps == ["a plain operation on CPU:0", "an XLA function on CPU:0"]


@pytest.mark.parametrize(
    "reason, log, remedy",
    [
        ("'cuLaunchKernel(...)' failed with 'CUDA_ERROR_INVALID_HANDLE'", "'CUDA_ERROR_INVALID_PTX'", "no code for"),
        ("timed out after 120 s", "TensorFlow was not built with CUDA kernel binaries compatible", "no code for"),
        ("Failed to load PTX text as a module: CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "", "driver is too old"),
        ("InternalError: libdevice not found at ./libdevice.10.bc", "", "nvidia-cuda-nvcc-cu12"),
    ],
)
def test_the_cause_is_named(reason, log, remedy):
    error = gpus.make_compute_error("an XLA function on GPU:1", "2.20.0", reason, log)
    assert (remedy in str(error), reason in str(error)) == (True, True)
