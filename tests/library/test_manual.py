"""The examples in the docstrings and the manual run, and the public names stay."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import keras
import pytest

import lossscale

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
SIGNATURES = {
    "DynamicLossScale": "initial_loss_scale increment_period multiplier backoff min_scale max_scale hysteresis",
    "FixedLossScale": "loss_scale skip_nonfinite",
    "LogMaxLossScale": "initial_loss_scale overflow_probability decay min_scale max_scale",
    "LossScale": "",
    "LossScaleGradientTape": "loss_scale persistent watch_accessed_variables",
    "LossScaleMonitor": "optimizer every patience stop_when_stuck log_dir batch model loss cure",
    "LossScaleOptimizer": "inner_optimizer loss_scale jit_compile initial_scale dynamic_growth_steps name settings",
    "cure": "model x y loss sample_weight",
    "diagnose": "model x y loss sample_weight",
    "set_policy": "model policy keep_float32",
    "gather": "per_replica_values strategy pad_value",
    "reduce_loss": "losses weights denominator",
}


def test_public_names_and_arguments():
    things = {name: getattr(lossscale, name) for name in lossscale.__all__}
    functions = {name: thing.__init__ if inspect.isclass(thing) else thing for name, thing in things.items()}
    found = {name: " ".join(p for p in inspect.signature(f).parameters if p != "self") for name, f in functions.items()}
    assert found == SIGNATURES


@pytest.mark.parametrize("name", sorted(SIGNATURES.keys() - {"LossScale"}))
def test_docstring_example(name):
    thing = getattr(lossscale, name)
    names = {**vars(inspect.getmodule(thing)), **vars(lossscale)}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's Python blocks are one program, with its own assertions."""
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(program)
    try:
        assert "lossscale" in runpy.run_path("page.py")
    finally:
        keras.config.set_dtype_policy("float32")
