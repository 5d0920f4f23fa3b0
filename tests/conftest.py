import atexit
import gc
import os
import shutil

import pytest

# Importing and tracing TensorFlow make millions of long-lived objects, which frequent collections would walk in vain.
gc.set_threshold(100_000)
atexit.register(gc.freeze)  # So would the last one.

# Tests see a host with no GPU, whatever it has.
_HOST = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "PATH")}
if "LOSSSCALE_TEST_KEEP_GPUS" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@pytest.fixture(scope="session", autouse=True)
def _driver_lists_no_gpu(tmp_path_factory):
    if shutil.which("nvidia-smi") and "LOSSSCALE_TEST_KEEP_GPUS" not in os.environ:
        silent = tmp_path_factory.mktemp("driver") / "nvidia-smi"
        silent.write_text("#!/bin/sh\n")
        silent.chmod(0o755)
        os.environ["PATH"] = f"{silent.parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def host_variables():
    """What gives a child process the host's GPUs back."""
    return _HOST
