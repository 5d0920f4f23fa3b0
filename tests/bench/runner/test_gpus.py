"""How the suite reads a host's driver, from a fake nvidia-smi."""

import os
import subprocess
import sys

import pytest

from lossscale_bench import protocol
from lossscale_bench.cli import parity
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import gpus, host, process
from lossscale_bench.worker import cuda
from tests.support.run_factory import run_cli

UUIDS = ["GPU-1a2b-0000", "GPU-1a9f-1111", "GPU-77cc-2222"]
SMI = """#!{python}
import sys
gpus, query = {gpus!r}, sys.argv[1]
for i, gpu in enumerate(gpus):
    if query == "-L":
        print(f"GPU {{i}}: {{gpu['name']}} (UUID: {{gpu['uuid']}})")
    elif query.startswith("--query-gpu="):
        print(", ".join(gpu.get(field, "[N/A]") for field in query.partition("=")[2].split(",")))
    elif i == 0 and gpu["uuid"] in sys.argv[-1]:
        print(4242)
"""


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """Call it with a script, or with each GPU's name and compute capability. A process is using the first."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write_script(script="", **named):
        described = [{"name": n, "compute_cap": cap, "uuid": uuid} for (n, cap), uuid in zip(named.items(), UUIDS)]
        (tmp_path / "nvidia-smi").write_text(script or SMI.format(python=sys.executable, gpus=described))
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write_script


@pytest.mark.parametrize(
    "visible, names",
    [
        ("2,0", "CA"),
        (" 1, 2", "BC"),
        ("GPU-77cc-2222,GPU-1a2", "CA"),
        ("GPU-1a", ""),  # It fits two.
        ("1,7,2", "B"),
        ("0,-1,1", "A"),
        ("0,0", ""),
        ("", ""),
    ],
)
def test_description_holds_the_visible_gpus(smi, monkeypatch, visible, names):
    smi(A="8.0", B="8.0", C="9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "".join(gpu["name"] for gpu in host.describe_host().gpus) == names


def test_only_users_of_the_visible_gpus_disturb(smi, monkeypatch):
    smi(A="8.0", B="8.0")
    assert gpus.count_gpu_processes() == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert gpus.count_gpu_processes() == 0


@pytest.mark.parametrize("command", ["run --list", "parity", "numerics", "releases --tensorflow=2.22.0"])
def test_failing_driver_is_an_error(smi, capsys, tmp_path, command):
    smi("#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18\n")
    assert run_cli(*command.split(), f"--out={tmp_path / 'out'}") == 2
    assert "version mismatch" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_failing_driver_does_not_matter_to_the_cpu_or_the_mock_driver(smi):
    smi("#!/bin/sh\nexit 9\n")
    assert (run_cli("run", "--list", "--device_type=CPU"), run_cli("run", "--list", "--stand_in_gpus=1")) == (0, 0)
    assert host.describe_host(None, "CPU").gpus == []


def mock_visible_gpus(monkeypatch, count, cudnn="9.29.0", missing=()):
    software = protocol.SoftwareImported({"cudnn": cudnn})
    monkeypatch.setattr(process, "stream_events", lambda *a, **k: [software, protocol.GpusCounted(count, missing)])


@pytest.mark.parametrize(
    "capability, cudnn, is_rejected",
    [
        ("7.0", "9.11.0", True),
        ("6.0", None, True),
        ("7.0", "9.10.2", False),
        ("7.5", "9.29", False),
        ("10.0", "9.29", False),
    ],
)
def test_gpus_that_cudnn_has_dropped(smi, monkeypatch, capsys, capability, cudnn, is_rejected):
    smi(Tesla=capability)
    mock_visible_gpus(monkeypatch, 1, cudnn)
    assert run_cli("run", "--list") == 2 * is_rejected
    assert ("nvidia-cudnn-cu12==9.10" in capsys.readouterr().err) == is_rejected


def test_library_that_does_not_load_is_named(smi, monkeypatch):
    smi(A="9.0")
    mock_visible_gpus(monkeypatch, 0, missing=["libcusolver.so.11"])
    with pytest.raises(UsageError, match=r"cannot load libcusolver\.so\.11"):
        host.get_available_devices("auto")


def test_worker_finds_a_wheel_that_tensorflow_does_not_look_in(tmp_path, monkeypatch):
    lib = tmp_path / "nvidia/cusolver/lib"
    lib.mkdir(parents=True)
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", lib / "libcusolver.so.11"], check=True)
    monkeypatch.setattr(gpus, "get_search_path", lambda python: (str(tmp_path),))
    events = process.stream_events(protocol.GpuCountJob(), timeout=60)
    assert "libcusolver.so.11" not in next(e.missing_libraries for e in events if isinstance(e, protocol.GpusCounted))


def test_versions_fall_back_on_the_wheels(monkeypatch):
    monkeypatch.setattr(cuda, "_load_library", lambda *names: None)
    packages = {"nvidia-cudnn-frontend": "1.1", "nvidia-cudnn-cu12": "9.3.0.75", "nvidia-cuda-runtime-cu12": "12.5.82"}
    assert cuda.get_library_versions(packages) == {"cuda": "12.5.82", "cudnn": "9.3.0.75", "nccl": None}
    assert len(cuda.list_missing_libraries()) == 7


@pytest.mark.parametrize(
    "count, kind, counts", [(1, "CPU", [1, 2, 4]), (2, "GPU", [1, 2]), (3, "GPU", [1, 2, 3]), (8, "GPU", [1, 2, 4, 8])]
)
def test_parity_fits_the_host(smi, monkeypatch, count, kind, counts):
    smi(A="9.0")
    mock_visible_gpus(monkeypatch, count)
    described = parity._choose_devices("auto", None)
    assert (*described[:2], len(described[2])) == (kind, counts, count == 1)


@pytest.mark.parametrize(
    "visible, driver_version, expected",
    [
        ("MIG-aa", "580.1", ["A100 MIG 1g.10gb"]),
        ("MIG-bb", "580.1", ["A100 MIG 3g.40gb"]),
        ("MIG-bb,MIG-aa", "580.1", ["A100 MIG 3g.40gb", "A100 MIG 1g.10gb"]),
        ("MIG-bb,MIG-aa", "550.1", ["A100 MIG 3g.40gb"]),
        (None, "550.1", ["A100 MIG 1g.10gb"]),
        ("0", "580.1", ["A100 MIG 1g.10gb"]),
        ("1", "580.1", ["H100"]),
        ("MIG-cc", "580.1", []),
    ],
)
def test_mig_profile_is_part_of_the_hardware(smi, monkeypatch, visible, driver_version, expected):
    listing = (
        "GPU 0: A100 (UUID: GPU-0)\n  MIG 1g.10gb     Device  0: (UUID: MIG-aa)\n"
        "  MIG 3g.40gb     Device  1: (UUID: MIG-bb)\nGPU 1: H100 (UUID: GPU-1)"
    )
    table = f"A100, {driver_version}\nH100, {driver_version}"
    smi(f'#!/bin/sh\ncase "$1" in -L) echo "{listing}";; *) echo "{table}";; esac\n')
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu["name"] for gpu in host.describe_host().gpus] == expected
