import gc
import os
import sys
import zlib

import pytest

# Keras would take seconds to import these, just because they are there.
_UNUSED = {"sklearn", "matplotlib"} - sys.modules.keys()
sys.modules.update(dict.fromkeys(_UNUSED))
import tensorflow as tf  # noqa: E402

from tests.support.harness import Harness  # noqa: E402

for name in _UNUSED:
    del sys.modules[name]

# Logical devices are fixed once TensorFlow starts, so every library test gets four.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


gc.freeze()  # Spares every collection a walk through TensorFlow's own objects.


@pytest.fixture
def harness(request):
    with Harness(*getattr(request, "param", ())) as made:
        yield made


@pytest.fixture
def jit(request, monkeypatch):
    """A value for `jit_compile`. Three names also change what the plan is told, for the wrapper and the tape."""
    if request.param == "gpu_plan":
        monkeypatch.setenv("LOSSSCALE_PLAN_DEVICE", "GPU")
    if request.param in ("compiled", "older_xla"):  # As for a model whose variables are large enough.
        monkeypatch.setattr("lossscale._step.plan.MIN_COMPILED_VARIABLE_SIZE", 0)
        monkeypatch.setattr("lossscale._step.plan.MIN_COMPILED_WEIGHTS", 0)
    if request.param == "older_xla":
        monkeypatch.setattr(tf, "__version__", "2.21.0")
    return False if request.param == "plain" else "auto"


def _choices(item):
    """Its set-up, its path, and all its other parameters as one."""
    given = dict(item.callspec.params)
    return {("harness", given.pop("harness", None)), ("jit", given.pop("jit", None)), ("case", repr(given))}


def _covering(items):
    """Few of one test's combinations, among which each choice occurs. Which ones differs from test to test."""
    items = sorted(items, key=lambda item: zlib.crc32(item.name.encode()))
    choices = {item: _choices(item) for item in items}
    missing = set().union(*choices.values())
    while missing:
        yield (best := max(items, key=lambda item: len(choices[item] & missing)))
        missing -= choices[best]


def pytest_collection_modifyitems(config, items):
    """Tracing is slow, so a test runs each of its set-ups, paths and cases, but not in every combination."""
    if os.environ.get("LOSSSCALE_TEST_ALL"):
        return
    tests = {}
    for item in items:
        chooses_itself = item.path.name == "test_conformance.py"
        if not chooses_itself and hasattr(item, "callspec") and {"harness", "jit"} & item.callspec.params.keys():
            tests.setdefault(item.function, []).append(item)
    left_out = {item for found in tests.values() for item in set(found) - set(_covering(found))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
