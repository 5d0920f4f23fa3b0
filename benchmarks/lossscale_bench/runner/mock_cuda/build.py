"""Builds the mock CUDA driver against the CUDA headers in an interpreter's TensorFlow, and selects it for a process."""

import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from lossscale_bench.errors import UsageError
from lossscale_bench.runner.gpus import get_search_path

GPU = {"name": "stand-in H100", "compute_cap": "9.0", "driver_version": "stand-in"}
MAX_GPUS = 16
NVCC = "nvidia-cuda-nvcc-cu12"

# One library under every name that TensorFlow asks for, so that there is one set of counts.
_LIBRARY = "liblossscale_mock_cuda.so"
_LIBRARY_ALIASES = (
    *("cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.8", "cudnn.so.9", "cufft.so.11"),
    *("cusolver.so.11", "cusparse.so.12", "cupti.so.12", "nvrtc.so.12", "nccl.so.2", "nvidia-ml.so.1"),
)
_HEADERS = (
    *(f"third_party/gpus/{part}/include" for part in ("cuda", "cuda/libcudacxx", "cuda/nvml", "cudnn")),
    "external/cuda_nccl/include",
    "external/nccl_archive/src",
)
_XLA_FLAGS = (
    "--xla_gpu_autotune_level=0",  # It would time kernels and compare their results.
    # No kernel runs, so its code needs no optimization. XLA chooses the kernels before these passes.
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_gpu_disable_gpuasm_optimizations=true",
)
_ENTRY_POINT_LISTS = "tensorflow/compiler/xla/tsl/cuda"
_LIBRARY_CALL = "submit_work((Work){LIBRARY, __func__}); return 0;"
# The body of each entry point that no C file defines. The first match applies.
_STUBS = {
    r"nccl(Send|Recv|Bcast|AlltoAll)$": "submit_work((Work){COLLECTIVE, __func__}); return 0;",
    r"cublas.*([gG]emm|gemv|trsm|axpy|scal|dot)|cublasLtMatmul$|cufftExec": _LIBRARY_CALL,
    r"cudnn(BackendExecute|TransformTensor|(?!Get|Find).*(Forward|Backward))": _LIBRARY_CALL,
    r".*(Error|Status)(String|Name)$": 'return (long)"rejected by the mock CUDA driver";',
    r"nvml(?!Init|Shutdown|DeviceGetHandle)": "return call_stub(__func__, 3);",  # Not supported.
    r"": "return call_stub(__func__, 0);",
}


def get_environment(gpus: int, python: str = sys.executable) -> dict[str, str]:
    """Returns the environment variables under which `python` sees `gpus` mock GPUs, and no real one."""
    library_directory, nvcc, include = _prepare_driver(python)
    if gpus > 1 and not (include / _ENTRY_POINT_LISTS / "nccl.inc").exists():
        raise UsageError(f"The TensorFlow of {python} has NCCL built in, so it runs on only one mock GPU.")
    xla = f'{" ".join(_XLA_FLAGS)} --xla_gpu_cuda_data_dir="{nvcc}" {os.environ.get("XLA_FLAGS", "")}'
    return {
        "LOSSSCALE_STAND_IN_GPUS": str(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library_directory), os.environ.get("LD_LIBRARY_PATH")])),
        "XLA_FLAGS": xla.strip(),
        "TF_CUDNN_USE_AUTOTUNE": "0",
        "TF_JIT_CACHE_DIR": str(
            library_directory
        ),  # For the kernels that TensorFlow would compile anew in every process.
        # Without it, the allocator spends 2.5 GB of host memory on its index of each 80 GB device.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }


def _find_file(relative: str, directories: list[str]) -> Path | None:
    return next(
        (Path(directory, relative) for directory in directories if directory and Path(directory, relative).exists()),
        None,
    )


@functools.cache
def _prepare_driver(python: str) -> tuple[Path, Path, Path]:
    """Returns the directories of the library, the nvcc wheel and the headers. nvcc may come from this interpreter."""
    directories = list(get_search_path(python))
    compiler = shlex.split(os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc"))
    ptxas = _find_file("nvidia/cuda_nvcc/bin/ptxas", directories + sys.path)
    include = _find_file("tensorflow/include", directories)
    requirements = {
        "Linux": sys.platform == "linux",
        f"a C compiler ({compiler[0]} is not on PATH: install gcc, or set CC)": shutil.which(compiler[0]),
        f"NVIDIA's nvcc wheel (pip install {NVCC}, or lossscale's stand-in extra)": ptxas,
        f"a CUDA build of TensorFlow in {python} (the tensorflow package on x86-64, not tensorflow-cpu)": (
            include and (include / _HEADERS[0] / "cuda.h").exists()
        ),
    }
    if missing := [name for name, is_met in requirements.items() if not is_met]:
        raise UsageError(f"--stand_in_gpus needs {' and '.join(missing)}.")
    assert include is not None
    assert ptxas is not None
    return _build_driver(compiler, include), ptxas.parent.parent, include


def _generate_stubs(include: Path) -> str:
    """Returns C source with a weak function for each entry point that TensorFlow may call."""
    lists = "".join(path.read_text() for path in sorted((include / _ENTRY_POINT_LISTS).glob("*.inc")))
    lines = ['#include "mock_cuda.h"']
    for name in dict.fromkeys(re.findall(r'"(\w+)"', lists)):
        body = next(body for pattern, body in _STUBS.items() if re.match(pattern, name))
        lines.append(f"__attribute__((weak)) long {name}(void) {{ {body} }}")
    return "\n".join(lines) + "\n"


def _build_driver(compiler: list[str], include: Path) -> Path:
    source_directory = Path(__file__).parent
    stubs = _generate_stubs(include)
    inputs = [*sorted(source_directory.glob("*.[ch]")), include / _HEADERS[0] / "cuda.h"]
    contents = [stubs, _LIBRARY_ALIASES, include, *(path.read_bytes() for path in inputs)]
    key = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    library_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lossscale", "stand-in", key)
    library_directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        filelock.FileLock(library_directory.parent / ".lock"),
        tempfile.TemporaryDirectory(dir=library_directory.parent) as temporary,
    ):
        if library_directory.exists():
            return library_directory
        staging = Path(temporary, key)
        staging.mkdir()
        (staging / "stubs.c").write_text(stubs)
        command = [
            # -Bsymbolic, since TensorFlow exports functions of the same names, which forward to these.
            *(*compiler, "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", f"-I{source_directory}"),
            *(f"-isystem{include / directory}" for directory in _HEADERS),
            *map(str, [*source_directory.glob("*.c"), staging / "stubs.c", "-o", staging / _LIBRARY]),
        ]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            cause = next((line for line in process.stderr.splitlines() if "error" in line), process.stderr[-300:])
            raise UsageError(f"{compiler[0]} cannot build the mock CUDA driver against {include}: {cause.strip()}")
        for name in _LIBRARY_ALIASES:
            (staging / f"lib{name}").symlink_to(_LIBRARY)
        staging.rename(library_directory)
    return library_directory
