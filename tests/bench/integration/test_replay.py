"""The saved steps and their checks. JAX is not in the lock, so TensorFlow's own operation runs the StableHLO here."""

import json
import re

import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from replay import __main__ as command
from replay import checks


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("steps")
    assert command.main([f"--out={out}", "--programs=small,small_update", "--save_only"]) == 0
    return out


def load_program(path, change=lambda text: text):
    stored = json.loads(path.read_text())
    types = re.findall(r"tensor<([\dx]*)(\w\d+)>", re.search(r"func.func @main.* -> (.*)", stored["stablehlo"])[1])
    shapes = [[int(size) for size in shape.split("x")[:-1]] for shape, _ in types]
    dtypes = [{"f32": tf.float32, "i64": tf.int64, "i32": tf.int32, "i1": tf.bool}[name] for _, name in types]
    options = {
        "module": change(stored["stablehlo"]),
        "version": 9,
        "platforms": ["CPU"],
        "Sout": shapes,
        "Tout": dtypes,
    }
    execute = tf.function(lambda values: xla.call_module(values, **options), jit_compile=True, autograph=False)
    return checks.Program(stored, execute, tf.constant)


def test_the_directory_needs_nothing_else(directory):
    steps = {f"{name}.{each}.json" for name in ("small", "small_update") for each in checks.IMPLEMENTATIONS}
    assert {path.name for path in directory.iterdir()} == {*steps, "run.py", "checks.py"}


def test_the_whole_step_trains_and_skips(directory):
    results = checks.check_programs(
        {each: load_program(directory / f"small.{each}.json") for each in checks.IMPLEMENTATIONS}
    )
    assert (results["right"], results["skipped"], results["applied"]["bare"]) == (True, 3, 1 + checks.WARM_UP_STEPS)


def test_the_update_is_adams_and_skips_each_injected_fault(directory):
    results = checks.check_programs({"lossscale": load_program(directory / "small_update.lossscale.json")})
    assert (results["right"], results["skipped"]) == (True, 2 * 3)


def test_a_wrong_update_is_detected(directory):
    broken = load_program(
        directory / "small_update.lossscale.json", lambda text: text.replace("stablehlo.sqrt", "stablehlo.abs")
    )
    assert not checks.check_programs({"lossscale": broken})["right"]


def test_the_command_runs_the_directory_and_gives_its_status(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "save_programs", lambda out, names: (out / "run.py").write_text("raise SystemExit(1)"))
    assert command.main([f"--out={tmp_path}", f"--python={command.sys.executable}"]) == 1
    with pytest.raises(SystemExit, match="2"):
        command.main([f"--out={tmp_path}"])
