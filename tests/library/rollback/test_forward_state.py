"""A skipped step leaves the model as it was, with no call to `protect`."""

# ruff: noqa: B023

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from tests.support.harness import (
    INF,
    NAN,
    OLDEST_KERAS,
    all_plans,
    assert_close,
    compute_float16_loss,
    parametrize_harness,
    sgd,
)

L = keras.layers
all_modes = parametrize_harness(["one", "two"], ["eager", "function", "xla"])


class Totals(L.Layer):
    """Adds its inputs up in its state, and in a metric, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(), initializer="ones")
        self.total = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.SUM)
        self.calls = self.add_weight(
            shape=(), initializer="zeros", dtype="int64", trainable=False, aggregation="only_first_replica"
        )
        self.seen, self.seeds = keras.metrics.Sum(), keras.random.SeedGenerator(1)

    def call(self, x):
        self.total.assign_add(x)
        self.calls.assign(self.calls + 1)
        self.seen.update_state(1.0)
        return self.w * x + 0 * keras.random.normal([], seed=self.seeds)


def create_totals_layer(harness):
    with harness.scope():
        layer = Totals()
        layer.build(())
    return layer


def compute_gradients(optimizer, layer, x, forward=None):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss((forward or layer)(x))
    return tape.gradient(loss, [layer.w])


@all_plans
@all_modes
def test_state_is_rolled_back_and_seeds_and_metrics_advance(harness, jit):
    layer, optimizer = create_totals_layer(harness), harness.create_wrapper(sgd(), jit=jit)
    step, history = harness.compile_step(lambda x: optimizer.minimize(lambda: layer(x), [layer.w])), []
    for x in (NAN, 2.0, INF, 3.0):
        step(harness.place_on_last_replica(x))
        history.append(harness.read_all([layer.total, layer.calls]))
    assert history == [[0, 0], [2, 1], [2, 1], [5, 2]]
    assert float(layer.seen.result()) == 4 * (
        1 if OLDEST_KERAS else harness.replicas
    )  # That one reads a single replica.
    assert layer.seeds.state.numpy()[1] >= 4


@all_modes
def test_a_step_that_only_overflows_is_rolled_back_too_and_to_what_came_between(harness):
    layer, optimizer = create_totals_layer(harness), harness.create_wrapper(sgd())
    step = harness.compile_step(lambda x: optimizer.minimize(lambda: layer(x) + 0 * layer.total, [layer.w]))
    step(harness.place_on_last_replica(1.0))
    layer.total.assign(7.0)
    step(harness.place_on_last_replica(1e35))
    assert harness.read_all([layer.total, optimizer.skipped_steps]) == [7, 1]


@pytest.mark.parametrize("mode", ["eager", "function", "xla", "loaded"])
@pytest.mark.parametrize("bad_first", [True, False])
def test_batch_normalization_in_fit(mode, bad_first, tmp_path):
    layers = [L.Dense(1, kernel_initializer="ones", dtype="mixed_float16"), L.BatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input([1]), *layers])
    optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.0), lossscale.DynamicLossScale(2))
    model.compile(optimizer, "mae", run_eagerly=mode == "eager", jit_compile=mode == "xla")
    if mode == "loaded":
        model.save(tmp_path / "m.keras")
        model = keras.saving.load_model(tmp_path / "m.keras")
    good, bad = [[2.0], [6.0]], [[1.0], [INF if mode == "xla" else 7e4]]
    model.fit(np.array(bad + good if bad_first else good + bad), np.zeros([4, 1]), 2, verbose=0, shuffle=False)
    assert_close(model.get_weights()[-2:], [[2], [2.5]])  # Halfway from 0 and 1 to the good batch's mean and variance.
    assert int(model.optimizer.skipped_steps) == 1


@pytest.mark.parametrize("synchronized", [False, True])
@parametrize_harness(["two"], ["function"])
def test_batch_normalization_with_a_bad_batch_on_one_replica(harness, synchronized):
    with harness.scope():
        model = keras.Sequential([keras.Input([1]), L.BatchNormalization(momentum=0.5, synchronized=synchronized)])
        model.compile(harness.create_wrapper(sgd(0.0)), "mae")
    model.fit(np.array([2, 6, 2, NAN, 2, 6, 2, 6]), np.zeros(8), 4, verbose=0, shuffle=False)
    assert_close(harness.read_all(model.non_trainable_weights), [[2], [2.5]])


@pytest.mark.parametrize("cell", [L.SimpleRNN, L.LSTM])
@parametrize_harness(["one"], ["eager", "function", "xla"])
def test_recurrent_state_costs_one_skip(harness, cell):
    model = keras.Sequential([keras.Input([1, 1], batch_size=1), cell(1, stateful=True)])
    optimizer, states = harness.create_wrapper(sgd()), model.layers[0].states
    step = harness.compile_step(
        lambda x: optimizer.minimize(lambda: model(tf.reshape(x, [1, 1, 1])), model.trainable_weights)
    )
    step([1.0])
    tf.function(model)(tf.ones([1, 1, 1]))  # As predict does, between steps.
    before = harness.read_all(states)
    step([NAN])
    np.testing.assert_array_equal(harness.read_all(states), before)
    step([1.0])
    assert harness.read(optimizer.skipped_steps) == 1


@parametrize_harness(["one"], ["eager", "function"])
def test_a_weight_that_the_forward_pass_writes(harness):
    model = keras.Sequential([keras.Input([1]), L.SpectralNormalization(L.Dense(2, kernel_initializer="ones"))])
    optimizer, before = harness.create_wrapper(sgd()), model.get_weights()
    harness.compile_step(
        lambda x: optimizer.minimize(lambda: model(x[None, None], training=True), model.trainable_weights)
    )([NAN])
    np.testing.assert_equal(model.get_weights(), before)


@parametrize_harness(["one"], ["eager", "function"])
def test_tf_keras_layer_that_is_built_in_its_first_step(harness):
    layer, optimizer = (
        tf_keras.layers.BatchNormalization(),
        harness.create_wrapper(lambda: tf_keras.optimizers.legacy.SGD(0.1)),
    )
    step = harness.compile_step(
        lambda x: optimizer.minimize(lambda: layer(x, training=True), lambda: layer.trainable_weights)
    )
    step([[[NAN], [1.0]]])
    assert_close(harness.read_all(layer.non_trainable_weights), [[0], [1]])


@all_modes
def test_another_models_step_stands(harness):
    a, b, bare_one = create_totals_layer(harness), create_totals_layer(harness), create_totals_layer(harness)
    first, second = harness.create_wrapper(sgd()), harness.create_wrapper(sgd())

    def run_replica(x):
        with tf.GradientTape():
            bare_one(tf.ones([]))
        first.minimize(lambda: a(tf.ones([])), [a.w])
        second.minimize(lambda: b(x), [b.w])

    harness.compile_step(run_replica)(harness.place_on_last_replica(NAN))
    assert_close(
        harness.read_all([a.total, a.w, bare_one.total, b.total]),
        [harness.replicas, 1 - 0.1 * harness.replicas, harness.replicas, 0],
    )


@pytest.mark.parametrize("producer, consumer", [(False, False), (True, False), (False, True), (True, True)])
def test_accumulated_batches_in_other_functions_are_rolled_back_together(harness, producer, consumer):
    layer, optimizer = create_totals_layer(harness), harness.create_wrapper(sgd())
    produce, apply = lambda x: compute_gradients(optimizer, layer, x)[0], lambda g: optimizer.apply([g], [layer.w])
    produce, apply = tf.function(produce) if producer else produce, tf.function(apply) if consumer else apply
    history = []
    for batches in ([NAN, 1.0], [1.0, 2.0], [1.0, NAN], [4.0, 0.0]):
        apply(sum(produce(tf.constant(x)) for x in batches))
        history.append(harness.read(layer.total))
    assert history == [0, 3, 3, 7]


def test_a_bad_batch_in_a_function_that_is_traced_after_the_step(harness):
    model = keras.Sequential([keras.Input([1]), L.BatchNormalization(momentum=0.5)])
    optimizer, total = harness.create_wrapper(sgd(0.0)), tf.Variable([0.0], trainable=False)

    @tf.function
    def step(x, applies):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(model(x, training=True) ** 2))
        total.assign_add(tape.gradient(loss, model.weights[0]))
        if applies:
            optimizer.apply([total], model.weights[:1])
            total.assign([0.0])

    for value, applies in ((4.0, True), (NAN, False), (4.0, True)):
        step(tf.fill([2, 1], value), applies)
    assert_close(model.get_weights()[2:], [[2], [0.5]])


@parametrize_harness(["one"], ["eager", "function"])
def test_a_forward_pass_that_was_traced_before(harness):
    layer = create_totals_layer(harness)
    forward = tf.function(layer)
    for optimizer, expected in ((harness.create_wrapper(sgd()), 1), (harness.create_wrapper(sgd()), 2)):
        step = harness.compile_step(
            lambda x: optimizer.apply(compute_gradients(optimizer, layer, x, forward), [layer.w])
        )
        for x in (NAN, 1.0, NAN):
            step([x])
        assert harness.read(layer.total) == expected


@parametrize_harness(["one"], ["eager", "function"])
def test_the_tape_with_apply_unscaled(harness):
    layer, optimizer, scale = create_totals_layer(harness), harness.create_wrapper(sgd()), lossscale.DynamicLossScale()

    def run_replica(x):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = layer(x)
        optimizer.apply_unscaled([(tape.gradient(loss, layer.w), layer.w)])

    harness.compile_step(run_replica)([NAN])
    assert harness.read(layer.total) == 0


def test_a_traced_forward_pass_outside_the_tape(harness):
    student, teacher, optimizer = (
        create_totals_layer(harness),
        create_totals_layer(harness),
        harness.create_wrapper(sgd()),
    )

    @tf.function
    def step(x):
        target = teacher(x)
        optimizer.minimize(lambda: student(x) * target, [student.w])

    for x in (NAN, 1.0, NAN):
        step(tf.constant(x))
    assert harness.read_all([student.total, teacher.total]) == [1, 1]


def test_values_loaded_after_a_pass_that_took_no_step_are_kept(harness):
    layer, optimizer = create_totals_layer(harness), harness.create_wrapper(sgd())
    compute_gradients(optimizer, layer, tf.constant(1.0))
    layer.total.assign(5.0)
    optimizer.apply(compute_gradients(optimizer, layer, tf.constant(NAN)), [layer.w])
    assert harness.read(layer.total) == 5


@pytest.mark.parametrize("swap", [None, False, True], ids=["no_callback", "swap_to_test", "swap_on_epoch"])
def test_an_average_that_was_never_updated_replaces_nothing(swap):
    model = keras.Sequential([keras.Input([1]), L.Dense(1, kernel_initializer="ones", dtype="mixed_float16")])
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.Adam(use_ema=True)), "mse")
    x, y, callbacks = (
        np.ones([2, 1]),
        np.full([2, 1], 101),
        [] if swap is None else [keras.callbacks.SwapEMAWeights(swap)],
    )
    history = model.fit(x, y, epochs=2, verbose=0, validation_data=(x, y), callbacks=callbacks).history
    assert (int(model.optimizer.skipped_steps), history["val_loss"]) == (2, [1e4, 1e4])
    np.testing.assert_equal(model.get_weights(), [[[1]], [0]])


def test_tf_keras_average_that_was_never_updated(harness):
    w, optimizer = tf.Variable(1.0), harness.create_wrapper(lambda: tf_keras.optimizers.SGD(use_ema=True))
    optimizer.minimize(lambda: compute_float16_loss(w, 8.0), [w])
    w.assign(3.0)
    optimizer.finalize_variable_values([w])
    assert harness.read(w) == 3
