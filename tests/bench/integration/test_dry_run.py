"""A GPU host's sweep on the CPU. `//benchmarks:rehearsal` runs all of it, and this a build_small_model part."""

import dataclasses
import os
import re

import pytest

from lossscale_bench.store import reader
from tests.support.run_factory import BARE, ENVIRONMENT, read_summary, run_cli


def list_cases(capsys, *flags):
    assert run_cli("run", "--list", *flags) == 0
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_its_cases_are_those_of_the_gpu_host(capsys, monkeypatch, gpus):
    monkeypatch.setattr("lossscale_bench.runner.host.get_available_devices", lambda *_: ("GPU", gpus))
    rehearsed = list_cases(capsys, f"--rehearse_gpus={gpus}")
    as_on_gpus = [re.sub(r"_rehearsed|-batch\d", "", line).replace("CPU", "GPU") for line in rehearsed]
    assert as_on_gpus == list_cases(capsys)


def build_task_with_gpu_plan():
    from lossscale_bench.worker.workloads import dense

    assert os.environ["LOSSSCALE_PLAN_DEVICE"] == "GPU"
    return dense.task(1)


def test_fit_is_one_program_that_is_checked_timed_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    flags = [
        "--workload=tests.bench.integration.test_dry_run:build_task_with_gpu_plan",
        "--mode=fit",
        "--loss_scaling=dynamic",
    ]
    assert run_cli("run", "--rehearse_gpus=1", *flags, f"--out={tmp_path}") == 0
    rows = read_summary(tmp_path)
    assert (list(rows.implementation), set(rows.ops)) == (["bare", "lossscale", "stock"], {1})
    assert (rows.step_seconds > 0).all()
    # Adam reads and writes the 512 x 512 weights and their two moments.
    assert all(result.costs["bytes_moved"] > 6 * 2**20 for result in reader.read_run(tmp_path).results)
    assert "This is a dry run" in (tmp_path / "report.html").read_text()


def test_resnet50_has_its_full_size_and_a_gpus_batch_of_distinct_images(monkeypatch):
    import keras
    import numpy as np

    from lossscale_bench.worker.steps import case_step

    def build_small_model(input_shape, **_):
        return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(1)])

    monkeypatch.setattr(keras.applications, "ResNet50", build_small_model)
    loaded = case_step.load_task(dataclasses.replace(BARE, workload="resnet50", rehearsed=True))
    images, _ = loaded.get_rows(np.arange(loaded.batch_size))
    assert (images.shape, len({image.tobytes() for image in images})) == ((64, 224, 224, 3), 64)
