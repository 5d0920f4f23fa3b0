"""What a CPU never shows, read from traced graphs, and the fallbacks for private API."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.framework import kernels

import lossscale
from lossscale import _private
from tests.support.harness import (
    NAN,
    OLDEST_KERAS,
    Negated,
    assert_close,
    compiled_and_plain,
    compute_float16_loss,
    operations,
    parametrize_harness,
    sgd,
)

SCALES = [lambda: lossscale.FixedLossScale(2), lossscale.DynamicLossScale, lossscale.LogMaxLossScale]


def trace_step(harness, run_replica):
    return harness.compile_step(run_replica).function.get_concrete_function(tf.ones([harness.replicas]))


def has_gpu_kernel(node):
    def matches_node(kernel):
        required_types = {c.name: c.allowed_values.list.type for c in kernel.constraint if node.attr[c.name].type}
        return kernel.device_type in ("GPU", "DEFAULT") and all(
            node.attr[n].type in ok for n, ok in required_types.items()
        )

    return any(map(matches_node, kernels.get_registered_kernels_for_op(node.op).kernel))


@pytest.mark.skipif(not tf.test.is_built_with_gpu_support(), reason="this TensorFlow lists no GPU kernels")
@pytest.mark.parametrize("make_scale", SCALES, ids=["fixed", "dynamic", "logmax"])
@parametrize_harness(["two"], ["function"])
def test_every_op_and_variable_has_a_gpu_kernel(harness, make_scale):
    variables = a, b, table, _ = [harness.create_variable(v) for v in (1.0, 1.0, [[1.0], [1.0]], 1.0)]
    optimizer = harness.create_wrapper(sgd(), make_scale, jit=False)
    optimizer.protect([harness.create_variable(1.0)])
    lossscale.LossScaleMonitor(optimizer)
    with harness.scope():
        scale = make_scale()

    def run_replica(g):
        def loss():
            return lossscale.reduce_loss(compute_float16_loss(a * b * tf.gather(table, [0]), g), [g])

        optimizer.minimize(loss, variables)
        with lossscale.LossScaleGradientTape(scale) as tape:
            value = loss()
        return tape.gradient(value, a)

    nodes = operations(trace_step(harness, run_replica))
    assert {node.op for node in nodes if not has_gpu_kernel(node)} == set()
    assert not has_gpu_kernel(tf.compat.v1.NodeDef(op="StringFormat"))
    assert {v.dtype for v in optimizer.variables} == {"float32", "int64"}


@pytest.fixture
def collective_harness(harness, monkeypatch, collective_strategy):
    """Replicas as XLA on several GPUs has them: real collectives, and no merge_call."""
    harness.mode, harness.replicas, harness.strategy, harness.scope = (
        "function",
        2,
        collective_strategy,
        collective_strategy.scope,
    )
    monkeypatch.setattr(type(harness.strategy.extended), "_use_merge_call", lambda self: False)
    monkeypatch.setattr(mirrored_run._MirroredReplicaContext, "_merge_call", None)
    return harness


@pytest.fixture(scope="module")
def collective_strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@compiled_and_plain
def test_wrapper_without_merge_call(collective_harness, jit):
    w, optimizer = (
        collective_harness.create_variable([0.0, 0.0]),
        collective_harness.create_wrapper(sgd(1.0, global_clipnorm=1.0), jit=jit),
    )
    step = collective_harness.create_step(optimizer, [w])
    step([[3, 0], [0, 4]])
    step([[3, 0], [0, NAN]])
    assert_close(collective_harness.read(w), [-0.6, -0.8])
    assert (collective_harness.read(optimizer.dynamic_scale), collective_harness.read(optimizer.iterations)) == (
        16384,
        1,
    )


@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.filterwarnings("ignore:The backward pass")
def test_tape_without_merge_call_has_no_collective_in_a_loop(collective_harness, synchronized):
    w = collective_harness.create_variable(1.0)
    with collective_harness.scope():
        scale = lossscale.DynamicLossScale(256)

    def run_replica(g):
        with lossscale.LossScaleGradientTape(scale) as tape:
            x = tf.distribute.get_replica_context().all_reduce("SUM", w * 1) if synchronized else w
            loss = compute_float16_loss(x, g)
        return tape.gradient(loss, w), tape.finite

    function = trace_step(collective_harness, run_replica)
    assert (
        len(filter_collectives(operations(function))) == len(filter_collectives(function.graph.as_graph_def().node)) > 0
    )
    results = collective_harness.compile_step(run_replica)([1.0, 256.0])
    assert results == (((0, False),) * 2 if synchronized else ((1, True), (256, True)))
    assert collective_harness.read(scale.state["scale"]) == 128


def filter_collectives(nodes):
    return [node for node in nodes if node.op.startswith("Collective")]


@compiled_and_plain
@pytest.mark.parametrize("make", [keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam], ids=["keras", "legacy"])
def test_one_all_reduce_and_none_inside_a_branch(harness, collective_strategy, jit, make):
    harness.mode, harness.replicas, harness.strategy, harness.scope = (
        "function",
        2,
        collective_strategy,
        collective_strategy.scope,
    )
    variables, optimizer = (
        [harness.create_variable(1.0), harness.create_variable(2.0)],
        harness.create_wrapper(make, jit=jit),
    )
    function = trace_step(harness, lambda g: optimizer.minimize(lambda: variables[0] * variables[1] * g, variables))
    assert (
        len(filter_collectives(operations(function)))
        == len(filter_collectives(function.graph.as_graph_def().node))
        == harness.replicas
    )


def list_compiled_functions(function):
    library = function.graph.as_graph_def().library.function
    return [f for f in library if f.attr["_XlaMustCompile"].b]


@pytest.mark.parametrize(
    "jit, version, count", [("auto", "2.21.0-rc1", 1), ("auto", "2.20.0", 0), (True, "2.20.0", 1), (False, "2.21.0", 0)]
)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "mixed"])
@parametrize_harness(["one"], ["function"])
def test_what_is_compiled(harness, jit, version, count, sparse, monkeypatch):
    monkeypatch.setattr(tf, "__version__", version)
    table = harness.create_variable(np.ones([5000, 2]))
    w = harness.create_variable(np.ones([2**19, 2]))  # Large enough to be compiled on a CPU.
    optimizer = harness.create_wrapper(sgd(), jit=jit)

    def compute_loss(g):
        return tf.reduce_sum(w) * g * (tf.gather(table, [3]) if sparse else table)

    function = trace_step(harness, lambda g: optimizer.minimize(lambda: compute_loss(g), [table, w]))
    assert len(list_compiled_functions(function)) == count
    assert not any("Scatter" in node.op for f in list_compiled_functions(function) for node in f.node_def)
    if sparse:
        shapes = [(n.op, shape) for n in operations(function) for shape in n.attr["_output_shapes"].list.shape]
        assert shapes
        assert {op for op, shape in shapes if any(dimension.size == 5000 for dimension in shape.dim)} <= {
            "ReadVariableOp"
        }  # TensorFlow adds an unused one to any scatter.


@parametrize_harness(["one"], ["function"])
def test_own_code_that_xla_cannot_compile_is_left_plain(harness):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd())
    w.constraint = Negated()
    harness.create_step(optimizer, [w])([1.0])
    assert_close(harness.read(w), -0.9)


def test_this_keras_has_what_the_fast_path_needs():
    assert _private.keras.get_local_methods() is not None


def remove_private_method(monkeypatch):
    monkeypatch.delattr(BaseOptimizer, "_backend_increment_gradient_accumulators")


def add_distributing_method(monkeypatch):
    monkeypatch.setattr(
        TFOptimizer, "_new", lambda self: tf.distribute.get_replica_context().all_reduce(), raising=False
    )


@pytest.mark.parametrize("change", [remove_private_method, add_distributing_method])
@parametrize_harness(["one", "two", "central"], ["eager", "function"])
def test_other_keras_takes_a_slower_right_path_and_warns_once(harness, change, monkeypatch, recwarn):
    if OLDEST_KERAS and "Central" in type(harness.strategy).__name__:
        pytest.skip("on this Keras the bare optimizer, which the slower path calls, fails under CentralStorageStrategy")
    change(monkeypatch)
    w, optimizer = harness.create_variable([0.0, 0.0]), harness.create_wrapper(sgd(1.0, global_clipnorm=1.0))
    step = harness.create_step(optimizer, [w])
    step(np.array([[3, 4]] if harness.replicas == 1 else [[3, 0], [0, 4]]))
    step(harness.place_on_last_replica([NAN, 0.0]))
    assert_close(harness.read(w), [-0.6, -0.8])
    assert sum("slower path" in str(warning.message) for warning in recwarn) == 1


@parametrize_harness(["one", "two"], ["function", "xla"])
def test_without_any_private_import(harness, monkeypatch):
    monkeypatch.setattr(_private.lookup, "find_attribute", lambda module, name: None)
    w, optimizer, scale = harness.create_variable(1.0), harness.create_wrapper(sgd()), lossscale.DynamicLossScale()

    def run_replica(g):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = compute_float16_loss(w, g)
        optimizer.apply_unscaled([(tape.gradient(loss, w), w)])

    with pytest.warns(UserWarning, match="slower path"):
        harness.compile_step(run_replica)(harness.place_on_last_replica(4.0))
    assert_close(harness.read(w), 0.6)
