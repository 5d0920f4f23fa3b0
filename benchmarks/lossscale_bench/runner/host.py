"""The host's hardware, its load, and the device placements that it allows."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lossscale_bench import protocol
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import gpus as driver
from lossscale_bench.runner import mock_cuda, process
from lossscale_bench.store import text
from lossscale_bench.store.schema import Host

_RECORDED_PREFIXES = (
    "TF_",
    "XLA_",
    "KERAS_",
    "LOSSSCALE_PLAN_",
    "CUDA_",
    "NCCL_",
    "NVIDIA_TF32",
    "OMP_",
    "MALLOC_",
    "KMP_",
    "MKL_",
    "ONEDNN_",
)
_IGNORED_PREFIXES = ("TF_CONFIG", "TF_CPP_", "CUDA_HOME", "CUDA_PATH", "TF_CLI_", "TF_VAR_")  # The last two: Terraform.
_SECRET_WORDS = ("TOKEN", "SECRET", "KEY", "PASSWORD")
_MAX_LOGICAL_CPUS = 8
_DEVICE_CHECK_SECONDS = 120


class Cluster(NamedTuple):
    hosts: int = 1
    is_chief: bool = True


def _capture_output(*command: str, cwd: str | Path | None = None) -> str:
    """Returns the output of `command`, or "" if it is missing or fails."""
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", check=True, timeout=60, cwd=cwd
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def list_usable_gpus() -> list[driver.Gpu]:
    """Returns the GPUs that a worker may use. Raises `UsageError` if the driver fails."""
    return [
        {key: value for key, value in gpu.items() if key != "uuid"} for gpu in driver.filter_visible(driver.list_gpus())
    ]


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_host(stand_in_gpus: int | None = None, device_type: str = "auto") -> Host:
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(":")[2].strip() for line in info.read_text().splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    cpu = names[0] if names else platform.machine()
    system = f"{platform.system()} {platform.machine()}"
    gpus = [mock_cuda.GPU] * (stand_in_gpus or 0)
    try:
        gpus = gpus or list_usable_gpus()
    except UsageError:
        if device_type != "CPU":  # The CPU can be measured with a broken driver.
            raise
    return Host(cpu=cpu, cores=count_cores(), memory_bytes=psutil.virtual_memory().total, system=system, gpus=gpus)


def get_recorded_variables() -> dict[str, str]:
    return {
        text.escape_surrogates(name): text.escape_surrogates(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(_RECORDED_PREFIXES)
        and not name.startswith(_IGNORED_PREFIXES)
        and not any(word in name for word in _SECRET_WORDS)
    }


def get_own_commit() -> str | None:
    """Returns the commit of the checkout that this code runs from, or None if it is installed."""
    source = Path(__file__).resolve()
    if not _capture_output("git", "ls-files", source.name, cwd=source.parent):
        return None
    return get_commit_at(source.parent)


def get_commit_at(directory: Path) -> str | None:
    return (
        _capture_output("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*", cwd=directory) or None
    )


def find_disturbances(device_type: str) -> list[str]:
    warnings = []
    cpu_percent = psutil.cpu_percent(interval=0.5)
    if cpu_percent > 25:
        warnings.append(f"The CPU was {cpu_percent:.0f}% busy before the sweep began, which makes timings noisy.")
    if device_type == "GPU" and (process_count := driver.count_gpu_processes()):
        warnings.append(f"Another process was using a GPU ({process_count} in all), which makes timings noisy.")
    return warnings


def get_cluster() -> Cluster:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config:
            return Cluster()
        jobs = config["cluster"]
        task = config["task"]
        jobs[task["type"]][task["index"]]
        is_chief = task["type"] == ("chief" if "chief" in jobs else "worker") and task["index"] == 0
        return Cluster(len(jobs.get("chief", ())) + len(jobs.get("worker", ())), is_chief)
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"TF_CONFIG must be JSON with a cluster and one of its tasks, but gives {error!r}.") from error


def _count_visible_gpus(python: str) -> int:
    """Returns how many GPUs TensorFlow sees. Raises `UsageError` if it cannot use those that the driver lists."""
    try:
        events = list(process.stream_events(protocol.GpuCountJob(), timeout=60, python=python))
    except process.WorkerError as error:
        raise UsageError(f"TensorFlow did not start: {error}") from error
    software = next(event.software for event in events if isinstance(event, protocol.SoftwareImported))
    counted = next(event for event in events if isinstance(event, protocol.GpusCounted))
    driver.check_cudnn_supports(list_usable_gpus(), software["cudnn"])
    if not counted.count and (listed := driver.list_gpus()):
        raise driver.make_invisible_gpu_error(len(listed), counted.missing_libraries)
    return counted.count


def check_gpus_compute(count: int, python: str = sys.executable) -> None:
    """Seeing a GPU does not show that TensorFlow has code for it, or a driver and a compiler that fit."""
    job = protocol.DeviceCheckJob([f"GPU:{i}" for i in range(count)])
    version = ""
    # Warnings are logged, since one of them says that the build has no code for the card.
    environment = {"TF_CONFIG": None, "TF_CPP_MIN_LOG_LEVEL": "1"}
    try:
        for event in process.stream_events(job, timeout=_DEVICE_CHECK_SECONDS, python=python, environment=environment):
            if isinstance(event, protocol.SoftwareImported):
                version = event.software["tensorflow"]
    except process.WorkerError as error:
        if error.case_id is None:
            raise UsageError(f"TensorFlow did not start: {error}") from error
        raise driver.make_compute_error(error.case_id, version, error.reason, error.log) from error


def get_available_devices(device_type: str, python: str = sys.executable) -> tuple[str, int]:
    """Returns the device type to use, and the number of such devices on one host."""
    if device_type == "CPU":
        return "CPU", max(count_cores(), _MAX_LOGICAL_CPUS)
    if device_type == "auto" and not driver.list_gpus():
        return "CPU", max(count_cores(), 2)
    return "GPU", _count_visible_gpus(python)


def list_dry_run_placements(gpus: int, counts: Sequence[int] | None) -> list[dict[str, Any]]:
    """Returns the placements of a host with this many `gpus`, on logical CPU devices."""
    if get_cluster().hosts > 1:
        raise UsageError("--rehearse_gpus simulates one host, but TF_CONFIG names several.")
    if counts and max(counts) > gpus:
        raise UsageError(f"--devices asks for {max(counts)}, but the simulated host has {gpus} GPUs.")
    counts = counts or sorted({1, min(2, gpus), gpus})
    return [{"device_type": "CPU", "devices": count, "hosts": 1, "rehearsed": True} for count in counts]


def list_placements(
    device_type: str, counts: Sequence[int] | None, python: str = sys.executable, stand_in_gpus: int = 0
) -> list[dict[str, Any]]:
    """Returns the device fields of a sweep's cases. Those that span the cluster come first."""
    host_count = get_cluster().hosts
    if stand_in_gpus and host_count > 1:
        raise UsageError("--stand_in_gpus mocks one host, but TF_CONFIG names several.")
    if stand_in_gpus:
        mock_cuda.get_environment(stand_in_gpus, python)  # Raises for a missing tool before anything is stored.
    device_type, local_count = ("GPU", stand_in_gpus) if stand_in_gpus else get_available_devices(device_type, python)
    if host_count > 1 and device_type == "CPU":
        local_count = 1
    if counts is None and host_count > 1:
        counts = [1, local_count * host_count]
    elif counts is None:
        defaults = (1, 2, local_count) if device_type == "GPU" else (1, 2)
        counts = [count for count in defaults if 0 < count <= local_count] or [1]
    placements = []
    for count in dict.fromkeys(counts):
        if count > local_count * host_count:
            raise UsageError(
                f"--devices asks for {count}, but {_describe_capacity(device_type, local_count, host_count)}"
            )
        if count > local_count and count % host_count:
            raise UsageError(f"--devices={count} cannot be split evenly over {host_count} hosts.")
        hosts = host_count if count > local_count else 1
        placements.append({"device_type": device_type, "devices": count, "hosts": hosts})
    return sorted(placements, key=lambda placement: placement["hosts"] == 1)


def _describe_capacity(device_type: str, local_count: int, host_count: int) -> str:
    subject = "this host" if host_count == 1 else f"each of the {host_count} hosts"
    if device_type == "GPU":
        return f"{subject} has {local_count} GPUs."
    sentence = f"{subject} has no GPU in use and {count_cores()} cores, so room for {local_count} CPU devices."
    if host_count == 1 and local_count < _MAX_LOGICAL_CPUS:
        return f"{sentence} --device_type=CPU allows up to {_MAX_LOGICAL_CPUS}."
    return sentence
