"""The host's GPUs as the driver lists them, and what a worker needs in order to use them."""

import csv
import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from lossscale_bench.errors import UsageError

Gpu = dict[str, str]

_FIELDS = ("name", "driver_version", "memory.total", "clocks.max.sm", "clocks.max.memory", "clocks.sm", "compute_cap")
_CPU_HINT = "To measure the CPU on purpose, pass --device_type=CPU."
# cuDNN 9.11 dropped everything before Turing: V100, P100 and older.
_TURING = (7, 5)
_CUDNN_WITHOUT_VOLTA = (9, 11)
_LAST_CUDNN_WITH_VOLTA = "nvidia-cudnn-cu12==9.10.2.21"
_FIRST_DRIVER_WITH_SEVERAL_INSTANCES = (570,)
# The first pattern that matches applies.
_REMEDIES = {
    r"UNSUPPORTED_PTX_VERSION|unsupported toolchain|INSUFFICIENT_DRIVER|driver version is insufficient|NEWER_DRIVER": (
        "The driver is too old for this build of TensorFlow: update it."
    ),
    r"INVALID_PTX|NO_BINARY_FOR_GPU|no kernel image|not built with CUDA kernel binaries": (
        "This build has no code for the card: install a later TensorFlow. Blackwell needs 2.21."
    ),
    r"libdevice|ptxas|PTX compilation provider": (
        "It lacks NVIDIA's compiler or its libdevice: `pip install nvidia-cuda-nvcc-cu12`, or name a CUDA toolkit in "
        "XLA_FLAGS=--xla_gpu_cuda_data_dir=DIRECTORY."
    ),
    r"out.of.memory": "Its memory is full: see what else is using it with nvidia-smi.",
    r"": "Check that this build supports the card, and that the driver is new enough for it.",
}


def _run_nvidia_smi(*arguments: str) -> list[str]:
    """Returns the output lines, or none without nvidia-smi. If it fails, the host has a broken driver: `UsageError`."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        process = subprocess.run(["nvidia-smi", *arguments], capture_output=True, errors="replace", timeout=60)
        if not process.returncode:
            return [line for line in process.stdout.splitlines() if line.strip()]
        cause = " ".join(f"{process.stdout} {process.stderr}".split())[:300] or f"exit status {process.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise UsageError(f"nvidia-smi is installed but fails: {cause.rstrip('.')}. Repair the driver. {_CPU_HINT}")


def list_gpus() -> list[Gpu]:
    fields = (*_FIELDS, "uuid")
    lines = _run_nvidia_smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader")
    return [dict(zip(fields, row)) for row in csv.reader(lines, skipinitialspace=True) if len(row) > 1]


def _list_mig_instances(gpus: Sequence[Gpu]) -> dict[int, dict[str, str]]:
    """Returns, by the index of each GPU that is partitioned, its instances' profiles by their UUIDs."""
    blocks = re.split(r"^GPU \d+:", "\n".join(_run_nvidia_smi("-L")), flags=re.MULTILINE)[1 : len(gpus) + 1]
    instances = {
        index: {uuid: profile for profile, uuid in re.findall(r"MIG (\S+) .*UUID: (MIG-[^)\s]+)", block)}
        for index, block in enumerate(blocks)
    }
    return {index: profiles for index, profiles in instances.items() if profiles}


def filter_visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the devices that CUDA enumerates. A MIG instance is a device, with its profile in its name."""
    instances = _list_mig_instances(gpus) if gpus else {}
    devices: list[tuple[int, str | None]] = []  # The index of a GPU, and the UUID of an instance of it.
    for index in range(len(gpus)):
        devices += [(index, uuid) for uuid in instances.get(index, ())] or [(index, None)]
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = _parse_visible_devices(variable, gpus, devices)
    partitions = [(index, uuid) for index, uuid in devices if uuid]
    if not partitions:
        return [gpus[index] for index, _ in devices]
    # CUDA hides whole GPUs if it enumerates an instance, and earlier drivers enumerate only one.
    if _parse_major_minor(gpus[0].get("driver_version", "")) < _FIRST_DRIVER_WITH_SEVERAL_INSTANCES:
        partitions = partitions[:1]
    return [_describe_instance(gpus[index], instances[index][uuid]) for index, uuid in partitions]


def _describe_instance(gpu: Gpu, profile: str) -> Gpu:
    """The profile states the instance's memory, so the whole GPU's is omitted."""
    fields = {key: value for key, value in gpu.items() if key != "memory.total"}
    return fields | {"name": f"{gpu['name']} MIG {profile}"}


def _parse_visible_devices(
    variable: str, gpus: Sequence[Gpu], devices: Sequence[tuple[int, str | None]]
) -> list[tuple[int, str | None]]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first that matches not exactly one."""
    first_devices = {index: (index, uuid) for index, uuid in reversed(devices)}
    visible = []
    for entry in map(str.strip, variable.split(",")):
        if entry.startswith("MIG-"):
            matches = [device for device in devices if device[1] == entry]
            matches = matches or [(index, uuid) for index, uuid in devices if uuid and uuid.startswith(entry)]
        elif entry.startswith("GPU-"):
            matches = [first_devices[index] for index, gpu in enumerate(gpus) if gpu.get("uuid", "").startswith(entry)]
        else:
            matches = [first_devices[int(entry)]] if entry.isdecimal() and int(entry) < len(gpus) else []
        if len(matches) != 1:
            break
        if matches[0] in visible:  # CUDA rejects a list with a duplicate.
            return []
        visible += matches
    return visible


def count_gpu_processes() -> int:
    """Returns the number of compute processes on the visible GPUs."""
    uuids = {gpu.get("uuid", "") for gpu in filter_visible(list_gpus())}
    ids = ",".join(sorted(uuid for uuid in uuids if uuid.startswith("GPU-")))
    return len(_run_nvidia_smi("--query-compute-apps=pid", "--format=csv,noheader", *([f"--id={ids}"] if ids else [])))


def _parse_major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_cudnn_supports(gpus: Sequence[Gpu], cudnn: str | None) -> None:
    """Raises `UsageError` if version `cudnn`, or with None the latest, does not support one of `gpus`."""
    unsupported = [gpu for gpu in gpus if () < _parse_major_minor(gpu.get("compute_cap", "")) < _TURING]
    if unsupported and (cudnn is None or _parse_major_minor(cudnn) >= _CUDNN_WITHOUT_VOLTA):
        raise UsageError(
            f"{unsupported[0]['name']} has compute capability {unsupported[0]['compute_cap']}, which cuDNN dropped in "
            f"9.11{f' (this is {cudnn})' if cudnn else ''}. Make an environment with "
            f"`pip install '.[cuda]' {_LAST_CUDNN_WITH_VOLTA}` and run `lossscale` from it, or name its Python in "
            f"LOSSSCALE_PYTHON for Bazel. With `releases`, add {_LAST_CUDNN_WITH_VOLTA} to each --env. {_CPU_HINT}"
        )


def make_invisible_gpu_error(count: int, missing: Sequence[str]) -> UsageError:
    """Explains why TensorFlow sees none of the driver's GPUs. `missing` are the libraries that did not load."""
    if not filter_visible(list_gpus()):
        cause = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} names none of them."
    elif missing:
        cause = (
            f"It cannot load {', '.join(missing)}. Install the CUDA build (the cuda extra, or --config=cuda with "
            "Bazel)."
        )
    else:
        cause = "Check that it is a CUDA build of TensorFlow, and that the driver is new enough for it."
    return UsageError(f"The driver lists {count} GPU(s), but TensorFlow sees none. {cause} {_CPU_HINT}")


def make_compute_error(check: str, tensorflow: str, reason: str, log: str) -> UsageError:
    """Explains why a GPU failed `check`. TensorFlow's error often names only the operation, and its log the cause."""
    output = f"{reason}\n{log}"
    remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, output, re.IGNORECASE))
    return UsageError(
        f"TensorFlow {tensorflow} cannot run {check}. {remedy} The error was: {reason.rstrip('.')}. {_CPU_HINT}"
    )


def get_no_autotune_variables() -> dict[str, str]:
    """Returns the variables that turn autotuning off, so that the choice of kernels is deterministic."""
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    return {"XLA_FLAGS": flags, "TF_CUDNN_USE_AUTOTUNE": "0", "TF_MATMUL_AUTOTUNE_ENABLE": "0"}


@functools.cache
def get_search_path(python: str) -> tuple[str, ...]:
    """Returns the interpreter's `sys.path`, or nothing if it does not start, which its worker then reports."""
    try:
        command = [python, "-c", "import json, sys; print(json.dumps(sys.path))"]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
        return tuple(filter(None, json.loads(process.stdout.splitlines()[-1])))
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return ()


def get_worker_variables(python: str, variables: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the additions to a worker's `variables`.

    NVIDIA's wheels go last on the library path, since a release may not look in all of them: TensorFlow 2.21 misses
    cuSOLVER's, and then sees no GPU. CUDA is told to number the GPUs as nvidia-smi does, not fastest first.
    """
    wheels = [str(lib) for directory in get_search_path(python) for lib in sorted(Path(directory).glob("nvidia/*/lib"))]
    path = os.pathsep.join(filter(None, [variables.get("LD_LIBRARY_PATH"), *wheels]))
    order = variables.get("CUDA_DEVICE_ORDER") or "PCI_BUS_ID"
    return {"CUDA_DEVICE_ORDER": order, **({"LD_LIBRARY_PATH": path} if wheels else {})}
