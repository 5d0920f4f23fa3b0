"""The counts of a step's operations, their sources and their times."""

import collections
import contextlib
import copy
import sys

import keras
import pandas as pd
import pytest
import tensorflow as tf

import lossscale
from lossscale_bench import cases
from lossscale_bench.analysis import breakdown
from lossscale_bench.store import reader
from lossscale_bench.store.schema import Result, Sample
from lossscale_bench.worker import _private, devices
from lossscale_bench.worker.counters import operations, step_counts
from lossscale_bench.worker.steps import case_step
from lossscale_bench.worker.validation import adam_step
from tests.support.run_factory import read_summary, run_cli

keras.config.set_dtype_policy("mixed_float16")
TWO_CPUS = devices.Devices("CPU", 2)


def count_sweep(**axes):
    """Checks the first step of each case of a small sweep, as a worker does, and returns its counts."""
    placement = {"device_type": "CPU", "devices": axes.pop("devices", 1)}
    host, size = copy.copy(TWO_CPUS), axes.pop("size", 2)
    host.count = placement["devices"]
    defaults = {"workload": "scalars", "optimizer": "keras_adam", "gradient_type": "optimizer"}
    defaults |= {"loss_scaling": "fixed dynamic", "implementation": "lossscale stock", "policy": "mixed_float16"}
    sweep = cases.expand_cases(
        {name: values.split() for name, values in (defaults | axes).items()}, [placement], size=[size]
    )
    reference, costs = adam_step.AdamReference(sweep[0]), {}
    for case in (case for case in sweep if not case.unsupported):
        with contextlib.closing(case_step.Step(case, host)) as step:
            step.prepare()
            step.write(reference.weights)
            step.run(1)
            reference.check_first_step(step)
            costs[case.gradient_type, case.implementation, case.loss_scaling] = step_counts.count_step(step, None)[
                "costs"
            ]
            step.run(3)
            adam_step.check_nothing_was_skipped(step)
    return pd.DataFrame.from_dict(costs, orient="index").sort_index()


def test_large_weights_are_never_copied(tmp_path):
    flags = ["--workload=weights", "--size=1100000", "--devices=1", "--mode=xla", "--gradient_type=optimizer"]
    assert (
        run_cli("run", "--device_type=CPU", "--counts_only", "--loss_scaling=dynamic", *flags, f"--out={tmp_path}") == 0
    )
    rows = read_summary(tmp_path).set_index(["gradient_type", "implementation", "loss_scaling"])
    assert rows.large_copies["optimizer", "lossscale", "dynamic"] == 0
    assert rows.large_copies["optimizer", "stock", "dynamic"] > 0  # So the count does see copies.
    assert set(rows.ops) == {1}
    bare = reader.read_run(tmp_path).results[0].costs
    assert bare["device_bytes"] >= 3 * 4 * 1_100_000  # Each weight and its two moments,
    assert bare["bytes_moved"] >= 2 * 3 * 4 * 1_100_000  # read and written.


def test_counts_on_two_replicas():
    rows = count_sweep(
        size=8, devices=2, mode="tf_function", implementation="lossscale", gradient_type="optimizer gradient_tape"
    )
    ours = rows.xs("lossscale", level=1)
    # The tape leaves the gradients' all-reduce to the optimizer, and adds one of a few numbers.
    assert list(ours.collectives["gradient_tape"] - rows.collectives["gradient_tape", "bare", "none"]) == [1, 1]
    assert list(ours.collectives["optimizer"]) == [1, 1]
    assert list(ours.host_reads["optimizer"]) == [4, 0]  # Dynamic: two predicates on each replica. Fixed: none.
    bare_ops = rows.ops["optimizer", "bare", "none"]
    assert ours.ops["optimizer", "fixed"] < ours.ops["optimizer", "dynamic"] < bare_ops  # The update is compiled.
    assert bare_ops < ours.ops["gradient_tape", "fixed"] < ours.ops["gradient_tape", "dynamic"]


@pytest.mark.parametrize(
    "optimizer, mode, devices", [("tf_keras_adam", "eager", 1), ("v1_adam", "graph", 2), ("keras_adam", "graph", 1)]
)
def test_every_optimizer_family_passes_the_correctness_check(optimizer, mode, devices):
    rows = count_sweep(devices=devices, mode=mode, optimizer=optimizer)
    assert len(rows) == (6 if devices == 1 else 5)
    assert rows.host_reads["optimizer", "lossscale", "dynamic"] == 2


def test_eager_counts_are_unknown_without_the_private_hook(monkeypatch):
    trace = _private.trace_eager_step(lambda: float(tf.constant(1.0) + 1))
    assert ([call.type for call in trace.calls], trace.host_reads) == (["AddV2"], 1)
    monkeypatch.setitem(sys.modules, "tensorflow.python.framework.op_callbacks", None)
    assert _private.trace_eager_step(lambda: None) is None


def apply_sine(x):
    return tf.sin(x)


def apply_two_sines(x):
    return tf.add_n([tf.sin(x * factor) for factor in (2.0, 3.0)])


def differentiate(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = apply_two_sines(apply_sine(x))
    return tape.gradient(y, x)


def count_by_function(step_operations, op_type):
    """Returns the counts of `op_type` by function name, and by whether XLA compiled it."""
    counts = collections.Counter()
    for operation, count in step_operations.totals.operations.items():
        if operation.type == op_type:
            path, function, _ = operation.source.split(":")
            assert path == "tests/bench/worker/counters/test_operations.py"
            counts[function, operation.is_compiled] += count
    return counts


@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "imported"])
def test_operations_and_their_gradients_name_the_function_that_created_them(mode):
    x = tf.ones([2])
    step_operations = operations.StepOperations()
    traced = tf.function(differentiate, jit_compile=mode == "xla", autograph=False).get_concrete_function(x)

    def call_imported(x):
        return tf.graph_util.import_graph_def(traced.graph.as_graph_def(), {"x:0": x}, [traced.outputs[0].name], "")

    if mode == "eager":
        step_operations.add_eager_trace(_private.trace_eager_step(lambda: differentiate(x)))
    else:
        callee = tf.function(call_imported, autograph=False) if mode == "imported" else traced
        step_operations.add_graph(tf.function(lambda: callee(x), autograph=False).get_concrete_function().graph)
    expected = {("apply_sine", mode == "xla"): 1, ("apply_two_sines", mode == "xla"): 2}
    assert count_by_function(step_operations, "Sin") == expected
    assert count_by_function(step_operations, "Cos") == expected  # One for the gradient of each Sin.
    assert (step_operations.totals.count_ops() == 1) == (mode == "xla")


@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "fit"])
def test_breakdown_adds_up_and_profile_ranks_the_expensive_function_first(mode, tmp_path):
    workload = "tests.support.lgamma_workload:with_lgamma"
    case = cases.Case(workload, "keras_adam", "optimizer", mode, "dynamic", "stock", "CPU", 1)
    host = copy.copy(TWO_CPUS)
    host.count = 1
    lossscale.LossScaleOptimizer(keras.optimizers.SGD())  # Another case of the process installs the library's patches.
    with contextlib.closing(case_step.Step(case, host)) as step:
        step.prepare()
        step.run(1)
        fields = step_counts.count_step(step, None) | step_counts.profile_step(step, tmp_path)
    rows = breakdown.get_rows(Result(case_id="any", samples=[Sample(process=0, seconds=[], **fields)]))
    assert sum(row.count for key, row in rows.items() if key.level == "op") == fields["costs"]["ops"]
    check = "keras/src/optimizers/loss_scale_optimizer.py:check_finite"
    assert rows["compiled" if mode == "xla" else "op", "IsFinite", check].count == 2  # The kernel and the bias.
    assert not [key for key in rows if key.source.startswith("lossscale/")]
    slowest = sorted(rows, key=lambda key: -rows[key].seconds)[:3]
    assert "tests/support/lgamma_workload.py:add_log_gamma" in [key.source for key in slowest]
    assert len(list(tmp_path.rglob("*.xplane.pb"))) == 1


def test_fit_passes_the_correctness_check():
    rows = count_sweep(workload="dense", size=1, mode="fit", loss_scaling="dynamic").droplevel([0, 2])
    assert (len(rows), rows.host_reads["bare"]) == (4, 0)
    assert rows.ops["stock"] > rows.ops["bare"]  # So Keras has not wrapped the bare optimizer by itself.


@pytest.mark.parametrize(
    "runtime_name",
    [
        "StatefulPartitionedCall/cond/then/_3/dense/add",
        "dense/add_tfg_inlined_cond_0",
        "dense/add-0-TransposeNHWCToNCHW-LayoutOptimizer",
        "dense/ArithmeticOptimizer/AddOpsRewrite_Leaf_1_add",
    ],
)
def test_a_node_is_found_under_the_name_that_the_graph_optimizer_gave_it(runtime_name):
    nodes = {name: operations.Operation("AddV2", name) for name in ("add", "cond", "dense/add")}
    assert operations.Body(nodes=nodes).find_node(runtime_name).source == "dense/add"
