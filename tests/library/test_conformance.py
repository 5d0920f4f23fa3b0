"""Drives every scale, the wrapper and the tape through every mode, path and topology."""

import inspect
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.harness import INF, NAN, assert_close, compute_loss_with_gradient, pairs, sgd

# With settings other than the defaults, and whether a skip halves them.
SCALES = {
    lossscale.FixedLossScale: (lambda: lossscale.FixedLossScale(64), False),
    lossscale.DynamicLossScale: (lambda: lossscale.DynamicLossScale(64, 2, 4, backoff=0.5, max_scale=512), True),
    lossscale.LogMaxLossScale: (lambda: lossscale.LogMaxLossScale(64, 0.01, 0.9, min_scale=0.5), True),
}
DRIVEN_BELOW = {lossscale.LossScaleOptimizer, lossscale.LossScaleGradientTape, lossscale.LossScaleMonitor}
every_scale = pytest.mark.parametrize("make_scale, halves", SCALES.values(), ids=[cls.__name__ for cls in SCALES])
PATHS = ["auto", "compiled", "plain", "gpu_plan"]


def combinations(all_setups, paths=PATHS):
    """The dynamic scale in every setup, and the others, which differ only in arithmetic, in two."""
    two = [("eager", "one"), ("function", "two")]
    found = [
        pytest.param(setup, path, *entry, id="-".join([*setup, path, cls.__name__]))
        for cls, entry in SCALES.items()
        for setup in (all_setups if cls is lossscale.DynamicLossScale else two)
        for path in paths
    ]
    return pytest.mark.parametrize("harness, jit, make_scale, halves", found, indirect=["harness", "jit"])


def test_no_public_class_is_left_out():
    public = {thing for thing in vars(lossscale).values() if inspect.isclass(thing) and not inspect.isabstract(thing)}
    assert public == SCALES.keys() | DRIVEN_BELOW


@combinations(pairs())
def test_wrapper_is_transparent_and_safe(harness, jit, make_scale, halves):
    variables = [harness.create_variable(value) for value in (1.0, 2.0, [1.0, -1.0])]
    optimizer = harness.create_wrapper(sgd(momentum=0.5, global_clipnorm=1.0), make_scale, jit)
    step, random = harness.create_step(optimizer, variables), np.random.default_rng(0)
    weights, velocity = np.array([1.0, 2.0, 1.0, -1.0]), 0
    for fault in (None, NAN, None, -INF, None):
        gradients = random.normal(size=(harness.replicas, 4))
        if fault is None:
            total = gradients.sum(0)
            velocity = 0.5 * velocity - 0.1 * total / max(1, np.linalg.norm(total))
            weights += velocity
        else:
            gradients[-1, 1] = fault
            scale, *before = harness.read_all([optimizer.loss_scale(), *optimizer.inner_optimizer.variables])
        step(gradients[:, 0], gradients[:, 1], gradients[:, 2:])
        skipped, *actual = harness.read_all([optimizer.last_step_skipped, *variables])
        assert_close(np.hstack(actual), weights)
        assert skipped == (fault is not None)
        if fault is not None:
            after = harness.read_all([optimizer.loss_scale(), *optimizer.inner_optimizer.variables])
            np.testing.assert_equal(after, [scale / (2 if halves else 1), *before])
            assert optimizer.overflowed_variables() == [variables[1].path]
    assert harness.read_all([optimizer.iterations, optimizer.skipped_steps]) == [3, 2]
    assert all(np.isfinite(value).all() for value in harness.read_all(optimizer.variables))


@combinations(pairs(), ["compiled", "gpu_plan"])
def test_tape_gives_unscaled_gradients_and_one_verdict(harness, jit, make_scale, halves):
    if harness.mode == "xla" and tf.__version__.startswith("2.17."):
        pytest.skip("this XLA drops a cast to float16 and back, so nothing overflows")
    w = harness.create_variable([1.0, 1.0])
    with harness.scope():
        scale = make_scale()

    def run_replica(g):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = tf.reduce_sum(tf.cast(tf.cast(w, tf.float16), tf.float32) * g)
        return tape.gradient(loss, w), tape.finite

    step = harness.compile_step(run_replica)
    results = step(harness.place_on_last_replica([4096.0, 1.0]))  # Fits float16 at a scale of 8, not of 16.
    assert [finite for _, finite in results] == [halves] * harness.replicas
    if halves:
        assert_close([gradient for gradient, _ in results], harness.place_on_last_replica([4096, 1]))
        assert harness.read(scale.state["scale"]) <= 8
    small = [[2.0**-26, replica / 4] for replica in range(harness.replicas)]  # 2**-26 is 0 in unscaled float16.
    if harness.read(scale()) >= 4:
        np.testing.assert_array_equal([gradient for gradient, _ in step(small)], small)
    before = harness.read(scale())
    assert not any(finite for _, finite in step(harness.place_on_last_replica([NAN, 1.0])))
    assert harness.read(scale()) == before


@combinations([("function", "one"), ("xla", "one"), ("eager", "one"), ("function", "two")])
def test_fit(harness, jit, make_scale, halves):
    with harness.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
        optimizer = harness.create_wrapper(sgd(), make_scale, jit)
        model.compile(
            optimizer,
            keras.losses.MeanSquaredError("sum"),
            jit_compile=harness.mode == "xla",
            run_eagerly=harness.mode == "eager",
        )
    x = np.array([[1.0], [1.0], [1.0], [NAN], [1.0], [1.0]], np.float32)
    monitor = lossscale.LossScaleMonitor()
    history = model.fit(x, np.zeros_like(x), batch_size=2, shuffle=False, verbose=0, callbacks=[monitor]).history
    assert_close(harness.read(model.weights[0]), [[0.6**2]])
    assert model.optimizer is optimizer
    assert (history["skipped_steps"], history["loss_scale"]) == ([1], [harness.read(optimizer.loss_scale())])


@every_scale
def test_scale_survives_config_pickle_and_checkpoint(make_scale, halves, tmp_path):
    scale, w = make_scale(), keras.Variable(1.0)
    lossscale.LossScaleOptimizer(keras.optimizers.SGD(), scale).minimize(
        lambda: compute_loss_with_gradient(w, NAN), [w]
    )
    restored = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(scale))
    assert repr(restored) == repr(scale)
    tf.train.Checkpoint(scale=restored).restore(tf.train.Checkpoint(scale=scale).save(tmp_path / "c")).assert_consumed()
    for copy in (restored, pickle.loads(pickle.dumps(scale))):
        assert float(copy()) == (32 if halves else 64)
        assert {k: float(v) for k, v in copy.state.items()} == {k: float(v) for k, v in scale.state.items()}


def reload_optimizer(optimizer, variables, directory):
    fresh = type(optimizer).from_config(optimizer.get_config())
    fresh.set_weights(optimizer.get_weights())
    return fresh


def restore_checkpoint(optimizer, variables, directory):
    fresh, path = type(optimizer).from_config(optimizer.get_config()), str(directory / "c")
    tf.train.Checkpoint(optimizer=fresh).read(tf.train.Checkpoint(optimizer=optimizer).write(path)).expect_partial()
    return fresh


def protect_variable(optimizer, variables, directory):
    optimizer.protect([keras.Variable(0.0)])
    return optimizer


def unscale_for_log(optimizer, variables, directory):
    optimizer.unscale([tf.constant(INF), tf.constant(1.0)])
    return optimizer


def skip_step_on_subset(optimizer, variables, directory):
    before = optimizer.get_weights()
    optimizer.minimize(lambda: variables[0] * NAN, variables[:1])
    optimizer.set_weights(before)
    return optimizer


# What users do between steps. Each gives the optimizer to go on with, and must not change the run.
BETWEEN_STEPS = [reload_optimizer, restore_checkpoint, protect_variable, unscale_for_log, skip_step_on_subset]


@pytest.mark.parametrize("between", BETWEEN_STEPS)
@pytest.mark.parametrize("jit", ["gpu_plan", "plain"], indirect=True)
@every_scale
def test_what_is_done_between_steps_changes_nothing(harness, jit, make_scale, halves, between, tmp_path):
    variables, optimizer = (
        [harness.create_variable(1.0), harness.create_variable(1.0)],
        harness.create_wrapper(sgd(momentum=0.5), make_scale, jit),
    )
    for gradient in (1.0, NAN):
        harness.create_step(optimizer, variables)([gradient], [2.0])
    scale = harness.read(optimizer.loss_scale())
    optimizer = between(optimizer, variables, tmp_path)
    assert harness.read(optimizer.loss_scale()) == scale
    harness.create_step(optimizer, variables)([1.0], [2.0])
    assert_close(harness.read_all([*variables, optimizer.iterations, optimizer.skipped_steps]), [0.75, 0.5, 2, 1])
