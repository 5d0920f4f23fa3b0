"""Values on real GPUs: `tools/bazel test --test_tag_filters=gpu //...`. CPUs and mock GPUs run the same code."""

import re
import shutil
from pathlib import Path

import pytest

from tests.library import on_gpus
from tests.support import mock_cuda
from tests.support.harness import strategy_for


def check_overflow(result):
    assert result["finite"] == [False, True, True]
    assert result["weights"] == pytest.approx([0.9] * 2 * len(result["devices"]))
    assert result["scales"] == [16384, 4096]


def check_fit(result):
    assert result["losses"][-1] < result["losses"][0] / 10


@pytest.mark.gpu
def test_values_on_real_gpus(host_variables):
    has_driver = shutil.which("nvidia-smi", path=host_variables["PATH"])
    result = has_driver and mock_cuda.call_function(None, on_gpus.run_all_checks, 60, **host_variables)
    if not result:
        pytest.skip("TensorFlow sees no GPU on this machine")
    assert result["computes"], "the GPU computes a wrong sum"
    assert len(result["overflows"]) == 3
    for overflow in result["overflows"]:
        assert {device.partition(":")[0] for device in overflow["devices"]} == {"GPU"}
        check_overflow(overflow)
    check_fit(result["fit"])


def test_the_same_values_on_cpus():
    check_overflow(on_gpus.run_overflowing_steps(strategy_for("two"), "auto", xla=False))
    check_fit(on_gpus.fit_an_embedding(60))


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_same_code_runs_on_mock_gpus(gpus):
    result = mock_cuda.call_function(gpus, on_gpus.run_all_checks, 2)
    assert [overflow["devices"] for overflow in result["overflows"]] == [[f"GPU:{i}" for i in range(gpus)]] * 3
    assert (result["computes"], result["fit"]["compiled"]) == (False, True)


def test_a_deterministic_embedding_has_no_loop_over_its_rows(tmp_path):
    flags = f"{mock_cuda.mock_cuda.get_environment(1)['XLA_FLAGS']} --xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    assert mock_cuda.call_function(1, on_gpus.get_embedding_plan, "rmsprop", True, XLA_FLAGS=flags) == "split"
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert programs
    assert not any(" while(" in program for program in programs)


def test_without_libdevice_the_step_does_without_xla(tmp_path):
    """XLA looks for it in this directory, which has only the assembler."""
    flags = mock_cuda.mock_cuda.get_environment(1)["XLA_FLAGS"]
    cuda = Path(re.search(r'cuda_data_dir="(.*?)"', flags)[1])
    (tmp_path / "bin").symlink_to(cuda / "bin")
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    plan = mock_cuda.call_function(1, on_gpus.get_sgd_and_tape_plan, XLA_FLAGS=flags.replace(str(cuda), str(tmp_path)))
    assert plan.startswith("traced")
    assert "libdevice" in plan
