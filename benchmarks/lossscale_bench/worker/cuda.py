"""NVIDIA's libraries as this process finds them. Call it after importing TensorFlow, which loads the same ones."""

import ctypes
from collections.abc import Mapping

_RUNTIME = "libcudart.so.12"
_CUDNN = ("libcudnn.so.9", "libcudnn.so.8")
# Without any one of these, or cuDNN, TensorFlow sees no GPU.
_REQUIRED = ("libcuda.so.1", _RUNTIME, "libcublas.so.12", "libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12")


def _load_library(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def list_missing_libraries() -> list[str]:
    return [names[0] for names in (*zip(_REQUIRED), _CUDNN) if not _load_library(*names)]


def get_library_versions(packages: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the version of each library that loads, which may be the system's, or else its wheel's, or None.

    TensorFlow's own build info holds only the versions that it was built with, if any.
    """
    wheels = {"cuda": "nvidia-cuda-runtime", "cudnn": "nvidia-cudnn-cu", "nccl": "nvidia-nccl"}
    versions = {
        key: next((version for name, version in packages.items() if name.startswith(prefix)), None)
        for key, prefix in wheels.items()
    }
    number = ctypes.c_int()
    parts = [ctypes.c_int() for _ in range(3)]
    if (runtime := _load_library(_RUNTIME)) and not runtime.cudaRuntimeGetVersion(ctypes.byref(number)):
        versions["cuda"] = f"{number.value // 1000}.{number.value % 1000 // 10}"
    cudnn = _load_library(*_CUDNN)
    if cudnn and not any(cudnn.cudnnGetProperty(index, ctypes.byref(part)) for index, part in enumerate(parts)):
        versions["cudnn"] = ".".join(str(part.value) for part in parts)
    return versions
