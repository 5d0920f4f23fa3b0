import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from lossscale import DynamicLossScale, FixedLossScale
from lossscale import LossScaleGradientTape as Tape
from tests.support.harness import INF, assert_close, compute_float16_loss, parametrize_harness, sgd

all_modes = parametrize_harness(["one", "two"])


def create_gradient_fn(scale, w, loss):
    def run_replica(x):
        with Tape(scale) as tape:
            value = loss(x)
        return tape.gradient(value, w), tape.finite

    return run_replica


@parametrize_harness(["one"], ["eager", "function"])
def test_only_the_backward_pass_is_repeated(harness):
    w, scale, passes = (
        harness.create_variable(1.0),
        DynamicLossScale(1024, hysteresis=5),
        tf.Variable([0, 0], trainable=False),
    )

    @tf.custom_gradient
    def count_passes(x):
        passes.assign_add([1, 0])

        def count_backward(upstream):
            passes.assign_add([0, 1])
            return upstream

        return tf.identity(x), count_backward

    step = harness.compile_step(create_gradient_fn(scale, w, lambda g: compute_float16_loss(count_passes(w * 1), g)))
    assert (step([1.0]), list(passes.numpy())) == (((1, True),), [1, 1])
    assert (step([256.0]), list(passes.numpy()), float(scale())) == (((256, True),), [2, 5], 128)


@parametrize_harness(["one", "two"], ["eager", "function", "graph"])  # XLA may keep more precision than float16 has.
def test_gives_up_at_the_minimum(harness):
    w, scale = harness.create_variable(1.0), DynamicLossScale(64, min_scale=3)  # Made outside the strategy's scope.
    results = harness.compile_step(create_gradient_fn(scale, w, lambda g: compute_float16_loss(w, g)))(
        harness.place_on_last_replica(1e5)
    )
    assert (results[-1], results[0][1], harness.read(scale())) == ((0, False), False, 3)


@pytest.mark.parametrize("make_scale", [DynamicLossScale, lossscale.LogMaxLossScale])
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_goes_below_one_unless_a_minimum_was_set(harness, make_scale):
    w = harness.create_variable(1.0)
    with harness.scope():
        free, floored = make_scale(4), make_scale(4, min_scale=1)
    free = type(free).from_config(free.get_config())
    steps = [
        harness.compile_step(create_gradient_fn(s, w, lambda g: compute_float16_loss(w * 0.001, g)))
        for s in (free, floored)
    ]
    for _ in range(2):
        assert_close(steps[0](harness.place_on_last_replica(1e5))[-1], (100, True), 1e-3)
    assert (steps[1](harness.place_on_last_replica(1e5))[-1], harness.read(floored())) == ((0, False), 1)
    assert harness.read(free()) <= 0.5


def test_a_gradient_that_no_scale_makes_finite_leaves_the_scale_at_one():
    w, scale = tf.Variable(0.0), DynamicLossScale(4)
    assert (create_gradient_fn(scale, w, lambda _: tf.sqrt(w))(0), float(scale())) == ((0, False), 1)


@pytest.mark.parametrize("jit", ["compiled", "gpu_plan"], indirect=True)
@parametrize_harness(["one"], ["eager", "function"])
def test_one_tensor_as_the_gradient_of_several_sources(harness, jit):
    variables, scale = [harness.create_variable(1.0) for _ in range(3)], DynamicLossScale()
    a, b, c = variables
    step = harness.compile_step(
        create_gradient_fn(scale, variables, lambda g: compute_float16_loss(tf.add_n([a, 3 * b, c]), g))
    )
    assert step([16.0]) == (([16, 48, 16], True),)


@all_modes
def test_persistent_tape_counts_once(harness):
    a, b = harness.create_variable(1.0), harness.create_variable(1.0)
    with harness.scope():
        scale = DynamicLossScale(4, increment_period=2)

    def run_replica(g):
        with Tape(scale, persistent=True) as tape:
            first, second = a * g, b * 2
        return tape.gradient(first, a), tape.gradient(second, b)

    step, scales = harness.compile_step(run_replica), []
    for _ in range(4):
        assert step(harness.place_on_last_replica(3.0))[-1] == (3, 2)
        scales.append(harness.read(scale()))
    assert scales == [4, 8, 8, 16]


@all_modes
@pytest.mark.parametrize("initial", [2, 2**15], ids=["fits", "retries"])
def test_gradient_penalty(harness, initial):
    w = harness.create_variable(3.0)
    with harness.scope():
        inner_scale, outer_scale = DynamicLossScale(initial), DynamicLossScale(initial)

    def run_replica(x):
        with Tape(outer_scale) as outer:
            with Tape(inner_scale) as inner:
                inner.watch(x)
                score = tf.cast(w, tf.float16) * tf.cast(x, tf.float16) ** 2
            penalty = (inner.gradient(score, x) - 1) ** 2  # (2wx - 1)^2
        return outer.gradient(penalty, w)

    assert_close(harness.compile_step(run_replica)([2.0] * harness.replicas), [2 * 11 * 4] * harness.replicas)


@parametrize_harness(["one", "two"], ["eager", "function"])
def test_gan_with_two_plain_optimizers_and_with_two_wrappers(harness):
    def losses(generator, critic):
        return -compute_float16_loss(critic * generator, 1 / harness.replicas), (
            critic * generator - critic
        ) / harness.replicas

    g1, c1, g2, c2 = (harness.create_variable(v) for v in (2.0, 3.0, 2.0, 3.0))
    with harness.scope():
        scale, plain = DynamicLossScale(2**20), [sgd()(), sgd()()]
    wrapped = [harness.create_wrapper(sgd(), lambda: DynamicLossScale(8)), harness.create_wrapper(sgd())]

    def run_replica(_):
        with Tape(scale, persistent=True) as tape:
            pair = losses(g1, c1)
        for optimizer, gradient, v in zip(plain, [tape.gradient(*both) for both in zip(pair, (g1, c1))], (g1, c1)):
            optimizer.apply([gradient], [v])
        with tf.GradientTape(persistent=True) as tape:
            pair = [optimizer.scale_loss(loss) for optimizer, loss in zip(wrapped, losses(g2, c2))]
        for optimizer, gradient, v in zip(wrapped, [tape.gradient(*both) for both in zip(pair, (g2, c2))], (g2, c2)):
            optimizer.apply([gradient], [v])

    harness.compile_step(run_replica)(harness.place_on_last_replica(0.0))
    assert_close([harness.read(v) for v in (g1, c1, g2, c2)], [2.3, 2.9, 2.3, 2.9])


@all_modes
def test_structures_sparse_and_missing(harness):
    table, w, unused, scale = (
        harness.create_variable([[1.0], [1.0]]),
        harness.create_variable(1.0),
        harness.create_variable(1.0),
        DynamicLossScale(),
    )

    def run_replica(g):
        with Tape(scale) as tape:
            targets = [compute_float16_loss(tf.gather(table, [1]), g), w * 2]
        results = tape.gradient(targets, {"table": table, "rest": (w, unused)}, [None, tf.constant(3.0)])
        assert results["rest"][1] is None
        return results["table"].indices, results["table"].values, results["rest"][0]

    np.testing.assert_equal(
        harness.compile_step(run_replica)(harness.place_on_last_replica(16.0))[-1], ([1], [[16]], 6)
    )


@pytest.mark.parametrize("xla", [False, True])
def test_retry_through_a_recurrent_layer(xla):
    layer, x = keras.layers.LSTM(2, dtype="mixed_float16"), tf.ones([1, 3, 2])
    layer.build(x.shape)

    def gradients(tape):
        with tape:
            loss = tf.reduce_sum(tf.cast(layer(x), tf.float32))
        return tape.gradient(loss, layer.trainable_weights)

    scale = DynamicLossScale(2**20)
    results = tf.function(lambda: gradients(Tape(scale)), jit_compile=xla)()
    assert float(scale()) < 2**16
    for actual, expected in zip(results, gradients(tf.GradientTape())):
        assert_close(actual, expected, 2e-2, 1e-3)


@parametrize_harness(["two"], ["eager", "function"])
def test_all_reduce_in_the_backward_pass(harness, recwarn):
    w, scale = harness.create_variable(1.0), DynamicLossScale(2**16)

    def loss(g):
        return compute_float16_loss(tf.distribute.get_replica_context().all_reduce("SUM", w * 1), g)

    step = harness.compile_step(create_gradient_fn(scale, w, loss))
    if harness.mode == "function":
        assert not any(finite for _, finite in step([0.0, 1.0]))
        assert any("cannot repeat" in str(warning.message) for warning in recwarn)
    assert (step([0.0, 1.0]), float(scale())) == (((1, True), (1, True)), 2**15)


def test_unchecked_scale_still_answers_finite():
    w = tf.Variable(1.0)
    assert not create_gradient_fn(FixedLossScale(2, skip_nonfinite=False), w, lambda g: w * g)(INF)[1]


def test_misuse():
    w = tf.Variable(1.0)
    with pytest.raises(ValueError, match="FixedLossScale"):
        Tape(128)
    with Tape(lossscale.FixedLossScale(2)) as tape:
        loss = w * 3
        with pytest.raises(RuntimeError, match=r"Call tape\.gradient first"):
            _ = tape.finite
        assert tape.gradient(loss, w) == 3
    assert tape.watched_variables()[0] is w
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(loss, w)
    with pytest.raises(NotImplementedError, match="Jacobians"):
        tape.jacobian(loss, w)
