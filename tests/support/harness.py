"""Runs one training step in any mode on any devices, so that a test states only inputs and results."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale

NAN, INF = float("nan"), float("inf")
REPLICAS = {"one": 1, "two": 2, "four": 4, "central": 2}
OLDEST_KERAS = keras.__version__.startswith("3.6.")
MODES = ("eager", "function", "xla", "graph")


def new_strategy(topology):
    devices = [f"CPU:{i}" for i in range(REPLICAS[topology])]
    if topology == "one":
        return tf.distribute.get_strategy()
    if topology == "central":
        return tf.distribute.experimental.CentralStorageStrategy(devices, parameter_device="CPU:0")
    # Not the default collectives: a second strategy with those can abort all later ones in the process.
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


strategy_for = functools.cache(new_strategy)


def pairs(topologies=tuple(REPLICAS), modes=MODES):
    """XLA around a whole step on several logical CPUs fails with a bare optimizer too."""
    return [(m, t) for t in topologies for m in modes if m != "xla" or t == "one"]


def parametrize_harness(*chosen, **more):
    return pytest.mark.parametrize("harness", pairs(*chosen, **more), ids="-".join, indirect=True)


# The `jit` fixture takes these names.
compiled_and_plain = pytest.mark.parametrize("jit", ["auto", "compiled", "plain"], indirect=True)
all_plans = pytest.mark.parametrize("jit", ["auto", "compiled", "plain", "gpu_plan"], indirect=True)


class Harness(contextlib.ExitStack):
    def __init__(self, mode="eager", topology="one"):
        super().__init__()
        self.mode, self.replicas, self._session, self._initialized = mode, REPLICAS[topology], None, set()
        if mode == "graph":
            self.enter_context(tf.Graph().as_default())
            config = tf.compat.v1.ConfigProto(device_count={"CPU": 4})
            self._session = self.enter_context(tf.compat.v1.Session(config=config))
        self.strategy = (new_strategy if mode == "graph" else strategy_for)(topology)
        self.scope = contextlib.nullcontext if topology == "one" else self.strategy.scope

    def create_variable(self, value, **options):
        with self.scope():
            return keras.Variable(np.asarray(value), **{"dtype": "float32", **options})

    def create_wrapper(self, make_inner, make_scale=lambda: "dynamic", jit="auto"):
        with self.scope():
            return lossscale.LossScaleOptimizer(make_inner(), make_scale(), jit_compile=jit)

    def compile_step(self, run_replica):
        """`call(a, b, ...)` runs `on_replica(a[i], b[i], ...)` on replica i, and gives a list of the results."""

        def step(*inputs):
            def select_inputs(*inputs):
                index = tf.distribute.get_replica_context().replica_id_in_sync_group
                return run_replica(*(x[index] for x in inputs))

            return self.strategy.experimental_local_results(self.strategy.run(select_inputs, inputs))

        if self.mode in ("function", "xla"):
            step = tf.function(step, jit_compile=self.mode == "xla", autograph=False)
        built = {}

        def call(*inputs):
            inputs = [np.asarray(x, np.float32) for x in inputs]
            if self.mode != "graph":
                return tf.nest.map_structure(
                    lambda x: x if x is None else np.asarray(x), step(*map(tf.constant, inputs))
                )
            if not built:
                built["inputs"] = [tf.compat.v1.placeholder(tf.float32, x.shape) for x in inputs]
                built["outputs"] = step(*built["inputs"])
            return self.fetch(built["outputs"], dict(zip(built["inputs"], inputs)))

        call.function = step
        return call

    def create_step(self, optimizer, variables):
        """`step(g, h, ...)` minimizes a finite loss whose gradient for the first variable is `g[i]` on replica i."""

        def run_replica(*gradients):
            def loss():
                return tf.add_n([compute_loss_with_gradient(v, g) for v, g in zip(variables, gradients)])

            result = optimizer.minimize(loss, variables)
            return result if self.mode == "graph" else None

        return self.compile_step(run_replica)

    def place_on_last_replica(self, value):
        """Per-replica inputs: `value` on the last replica and zeros on the others."""
        return [np.zeros_like(value)] * (self.replicas - 1) + [value]

    def fetch(self, fetches, feeds=None):
        if self.mode != "graph":
            return tf.nest.map_structure(lambda x: tf.convert_to_tensor(x).numpy(), fetches)
        uninitialized = [v for v in tf.compat.v1.global_variables() if v.name not in self._initialized]
        for trainable in (True, False):  # The initializer of a tf_keras average reads its weight.
            if new := [v for v in uninitialized if v.trainable == trainable]:
                self._session.run([v.initializer for v in new])
                self._initialized.update(v.name for v in new)
        return self._session.run(fetches, feeds)

    def read(self, value):
        """A variable's or tensor's value, which must be the same on every copy to the bit."""
        return self.read_all([value])[0]

    def read_all(self, values):
        """In one fetch: a v1 session optimizes its graph anew for each."""
        local = [self.strategy.experimental_local_results(v.value if hasattr(v, "path") else v) for v in values]
        fetched = self.fetch([[tf.convert_to_tensor(copy) for copy in copies] for copies in local])
        for first, *others in fetched:
            for other in others:
                np.testing.assert_array_equal(first, other)
        return [first for first, *_ in fetched]


def compute_loss_with_gradient(variable, gradient):
    """Returns a loss of 0 whose gradient for `variable` is `gradient`, which need not be finite."""

    @tf.custom_gradient
    def replace_gradient(value):
        return tf.zeros([]), lambda upstream: tf.broadcast_to(upstream * gradient, tf.shape(value))

    return replace_gradient(tf.cast(variable, tf.float32) * 1)


def sgd(rate=0.1, **options):
    return lambda: keras.optimizers.SGD(rate, **options)


def dynamic(*args, **options):
    return lambda: lossscale.DynamicLossScale(*args, **options)


def assert_close(actual, expected, rtol=1e-5, atol=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def compute_float16_loss(w, gradient):
    """A loss whose gradient for `w` is `gradient`, and passes through float16 on its way."""
    return tf.cast(tf.cast(w, tf.float16), tf.float32) * gradient


class Negated(keras.constraints.Constraint):
    """The user's own code, which XLA cannot compile."""

    def __call__(self, value):
        return tf.ensure_shape(tf.numpy_function(np.negative, [tf.convert_to_tensor(value)], tf.float32), value.shape)


def operations(function):
    """Every node of a concrete function and of the functions that it calls."""
    graph = function.graph.as_graph_def(add_shapes=True)
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
