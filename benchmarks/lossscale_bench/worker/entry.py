"""The entry point of every process that imports TensorFlow. Its argument is the descriptor of the runner's socket.

It needs only the standard library, since it also runs in the environments of other releases.
"""

import contextlib
import faulthandler
import gc
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import platform
import resource
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from lossscale_bench import protocol
from lossscale_bench.errors import UsageError, find_host_failure
from lossscale_bench.worker import cuda
from lossscale_bench.worker.channel import Channel


def describe_error(error: BaseException) -> str:
    """Returns one line for a table, and prints the traceback to the worker's log."""
    traceback.print_exception(error)
    message = " ".join(str(error).split())
    # TensorFlow also raises ResourceExhaustedError for a full disk.
    is_exhausted = isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError"
    if is_exhausted and not find_host_failure(message):
        return "out of memory"
    if len(message) > 400:  # TensorFlow puts the cause last.
        message = f"{message[:120]} ... {message[-270:]}"
    if isinstance(error, UsageError) or type(error).__name__ == "WrongStepError":
        return message
    return f"{type(error).__name__}: {message}"


def get_peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts at the parent's.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _list_packages() -> dict[str, str]:
    packages: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        version = distribution.version
        if commit := origin.get("vcs_info", {}).get("commit_id"):
            version += f"+git.{commit}"
        packages.setdefault(distribution.name.lower().replace("_", "-"), version)
    return dict(sorted(packages.items()))


def _import_software() -> protocol.Fields:
    """Imports TensorFlow and Keras, and returns the fields of `Software`."""
    import keras
    import tensorflow as tf

    packages = _list_packages()
    return {
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "keras": getattr(keras, "__version__", None) or packages["keras"],  # Keras 2.13 lacks the attribute.
        **cuda.get_library_versions(packages),
        "packages": packages,
        "library": _hash_source("lossscale"),
    }


@contextlib.contextmanager
def _hide_packages(packages: Sequence[str]) -> Iterator[None]:
    """Makes importing `packages` fail within the block, unless the installed Keras requires them."""
    required = " ".join(r for d in importlib.metadata.distributions(name="keras") for r in d.requires or ())
    names = [name for name in packages if name not in sys.modules and name.replace("sklearn", "scikit") not in required]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def _hash_source(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    sources = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources if path.is_file())).hexdigest()[:12]


def do_nothing(job: protocol.SoftwareJob, channel: Channel) -> None:
    """`main` has already sent `SoftwareImported`."""


def count_gpus(job: protocol.GpuCountJob, channel: Channel) -> None:
    import tensorflow as tf

    channel.send(protocol.GpusCounted(len(tf.config.list_physical_devices("GPU")), cuda.list_missing_libraries()))


def main() -> None:
    faulthandler.register(signal.SIGUSR1, chain=True)  # The runner sends it on a timeout.
    channel = Channel(int(sys.argv[1]))
    job = channel.launch.job
    sys.path += channel.launch.fallback_paths
    try:
        gc.disable()  # Garbage collection takes a fifth of TensorFlow's import, and frees almost nothing.
        with _hide_packages(job.unused_packages):
            channel.send(protocol.SoftwareImported(_import_software()))
        gc.freeze()
        gc.enable()
        pkgutil.resolve_name(job.entry_point)(job, channel)
        channel.send(protocol.JobFinished())
    except Exception as error:
        channel.send(protocol.JobFailed(describe_error(error), isinstance(error, UsageError)))
    sys.stdout.flush()
    os._exit(0)  # Destroying large graphs takes seconds.


if __name__ == "__main__":
    main()
