"""The choice of how a step runs."""

import inspect
import itertools
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from lossscale import _private
from lossscale._step.plan import PlanInputs, choose_plan, choose_unscale_plan
from tests.support.harness import parametrize_harness, sgd

KERAS = {"per_copy": True, "sizes": (2**20,)}
SMALL = {"per_copy": True, "sizes": (2**16,) * 100}
MOSTLY_SMALL = {"per_copy": True, "sizes": (2**20, *[64] * 200)}


@pytest.mark.parametrize(
    "facts, run, skip, reason",
    [
        (PlanInputs("eager", "CPU", **KERAS), "compiled", "branch", "one pass"),
        (PlanInputs("function", "CPU", stackable=200, **MOSTLY_SMALL), "split", "branch", "stacked"),
        (PlanInputs("function", "CPU", **SMALL), "plain", "branch", "only for large variables"),
        (PlanInputs("eager", "CPU", **SMALL), "traced", "branch", "only for large variables"),
        (PlanInputs("function", "CPU", jit_compile=True, **SMALL), "compiled", "branch", "one pass"),
        (PlanInputs("function", "CPU", sparse=True, **KERAS), "split", "branch", "number of rows"),
        (PlanInputs("function", "CPU", tensorflow=(2, 20), **KERAS), "traced", "branch", "before TensorFlow 2.21"),
        (PlanInputs("xla", "CPU", **KERAS), "plain", "branch", "whole step"),
        (PlanInputs("eager", "GPU", tensorflow=(2, 17), stackable=200, **KERAS), "compiled", "select", "launches"),
        (PlanInputs("xla", "GPU", distributed=True, **KERAS), "plain", "select", "whole step"),
        (PlanInputs("xla", "GPU", sparse=True, scatters=True, **KERAS), "plain", "branch", "whole step"),
        (PlanInputs("function", "GPU", own_code="Mine"), "plain", "branch", "Mine is your own code"),
        (PlanInputs("function", "GPU", own_code="Mine", jit_compile=True), "compiled", "branch", "launches"),
        (PlanInputs("function", "GPU", jit_compile=False, **KERAS), "plain", "branch", "jit_compile is False"),
        (PlanInputs("function", "several", **KERAS), "traced", "branch", "several devices"),
        (PlanInputs("function", "GPU", xla_failure_reason="no libdevice", **KERAS), "traced", "branch", "no libdevice"),
        (PlanInputs("function", "GPU", sparse=True, compiles_rows=True, **KERAS), "compiled", "select", "launches"),
        (PlanInputs("function", "GPU", sparse=True, **KERAS), "split", "branch", "cannot compile"),
        (
            PlanInputs("eager", "GPU", sparse=True, compiles_rows=True, deterministic=True, **KERAS),
            "split",
            "branch",
            "loop",
        ),
    ],
)
def test_choice(facts, run, skip, reason):
    plan = choose_plan(facts)
    assert (plan.run, plan.skip) == (run, skip)
    first, second = str(plan).splitlines()
    assert first.startswith(run)
    assert reason in second


@pytest.mark.parametrize(
    "mode, tensorflow, wrapper, tape",
    [
        ("function", (2, 22), "sum", "sum"),
        ("function", (2, 21), "each", "sum"),
        ("function", (2, 20), "sum", "sum"),
        ("xla", (2, 22), "sum", "sum"),
        ("xla", (2, 21), "each", "each"),
        ("xla", (2, 17), "each", "each"),
    ],
)
def test_older_xla_takes_no_norm_on_a_cpu(mode, tensorflow, wrapper, tape):
    facts = PlanInputs(mode, "CPU", tensorflow=tensorflow, **KERAS)
    assert (choose_plan(facts).check, choose_unscale_plan(facts).check) == (wrapper, tape)


@pytest.mark.parametrize(
    "jit, run, skip",
    [("plain", "plain", "branch"), ("gpu_plan", "compiled", "select")],
    indirect=["jit"],
)
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_wrapper_shows_its_latest_plan(harness, jit, run, skip):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=jit)
    assert optimizer.plan is None
    harness.create_step(optimizer, [w])(harness.place_on_last_replica(1.0))
    assert (optimizer.plan.run, optimizer.plan.skip) == (run, skip)


@pytest.mark.parametrize("jit", ["compiled", "plain", "gpu_plan"], indirect=True)
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_the_calls_of_a_step_go_down_as_the_manual_lists_them(harness, jit, monkeypatch):
    root, seen, update = Path(lossscale.__file__).parent, [], keras.optimizers.SGD.update_step

    def spy(*arguments):
        files = [Path(frame.filename) for frame in reversed(inspect.stack(0))]
        names = [str(f.relative_to(root).with_suffix("")) for f in files if f.is_relative_to(root)]
        seen.append([name for name, _ in itertools.groupby(names)])
        update(*arguments)

    monkeypatch.setattr(keras.optimizers.SGD, "update_step", spy)
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=jit)
    harness.compile_step(lambda g: optimizer.apply([optimizer.scale_loss(g)], [w]))(harness.place_on_last_replica(1.0))
    listed = re.findall(r"^\| \d \| `([\w/]+)\.py`", (root.parent / "docs/architecture.md").read_text(), re.MULTILINE)
    assert len(set(listed)) == len(listed)
    assert seen[0] == listed or (harness.replicas > 1 and seen[0] == listed[1:])  # merge_call runs on another thread.


@pytest.mark.parametrize("jit, check", [("gpu_plan", "one pass"), ("older_xla", "each")], indirect=["jit"])
@parametrize_harness(["one"], ["function", "xla"])
def test_check_finds_a_single_element_in_any_shape(harness, jit, check):
    shapes = [(), (1025,), (3, 2, 5, 7), (), (2, 2, 2, 3, 4)]
    variables, optimizer = (
        [harness.create_variable(np.ones(shape)) for shape in shapes],
        harness.create_wrapper(sgd(), jit=jit),
    )
    step = harness.create_step(optimizer, variables)
    for bad, place in itertools.product(range(len(shapes)), (0, -1)):
        gradients = [np.ones([1, *shape]) for shape in shapes]
        gradients[bad].flat[place] = np.nan
        step(*gradients)
        assert optimizer.overflowed_variables() == [variables[bad].path]
    step(*(np.ones([1, *shape]) for shape in shapes))
    assert optimizer.plan.check == check
    assert optimizer.plan.outputs_first == (harness.mode == "xla" and check == "one pass")
    np.testing.assert_allclose(np.hstack([value.ravel() for value in harness.read_all(variables)]), 0.9)


@parametrize_harness(["one", "two"], ["eager", "function"])
def test_split_step_compiles_only_the_large_variable(harness, monkeypatch):
    shapes, compiled_shapes, update = [(2**20,), *[(3,)] * 8, (5,)], set(), keras.optimizers.SGD.update_step

    def spy(optimizer, gradient, *arguments):
        if _private.tensorflow.is_in_xla():
            compiled_shapes.add(tuple(gradient.shape))
        update(optimizer, gradient, *arguments)

    monkeypatch.setattr(keras.optimizers.SGD, "update_step", spy)
    monkeypatch.setattr(tf, "__version__", "2.22.0")
    variables, optimizer = [harness.create_variable(np.ones(shape)) for shape in shapes], harness.create_wrapper(sgd())
    step = harness.create_step(optimizer, variables)
    for value in (np.nan, 1.0):
        step(*(np.full([harness.replicas, *shape], value / harness.replicas) for shape in shapes))
    assert (optimizer.plan.run, compiled_shapes) == ("split", {(2**20,)})
    np.testing.assert_allclose(np.hstack([value.ravel() for value in harness.read_all(variables)]), 0.9)
