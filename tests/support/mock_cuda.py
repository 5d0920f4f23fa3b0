"""Runs tests' code on mock GPUs. That needs a new process, since TensorFlow loads its CUDA driver once.

In that process, `lossscale_bench.worker.counters.mock_driver` resets and reads the counts.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from lossscale_bench.runner import mock_cuda

ROOT = Path(__file__).parents[2]
_CALL = """
import importlib, json, os, sys
module, name, arguments = json.loads(sys.argv[1])
print("\\n" + json.dumps(getattr(importlib.import_module(module), name)(*arguments)), flush=True)
os._exit(0)
"""


def run_python(gpus, *arguments, timeout=600, **variables):
    """Returns the output of `python *arguments`, and fails on an error or a timeout. `gpus` may be None."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    environment = {
        **os.environ,
        **(mock_cuda.get_environment(gpus) if gpus else {}),
        "PYTHONPATH": path,
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    environment["LOSSSCALE_TEST_KEEP_GPUS"] = "1"  # For conftest.py, should the child be pytest.
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: value for name, value in (environment | variables).items() if value is not None},
        cwd=ROOT,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    assert process.returncode == 0, f"{process.stdout[-4000:]}\n{process.stderr[-4000:]}"
    return process.stdout


def call_function(gpus, function, *arguments, **options):
    """Returns `function(*arguments)` of a top-level function under tests/. Arguments and result must be JSON."""
    module = Path(function.__code__.co_filename).absolute().relative_to(ROOT.absolute()).with_suffix("")
    request = json.dumps([".".join(module.parts), function.__name__, arguments])
    return json.loads(run_python(gpus, "-c", _CALL, request, **options).splitlines()[-1])
