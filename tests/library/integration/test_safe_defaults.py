"""Inputs that default settings must handle safely. Unless a test says otherwise, w = 1 and SGD's rate is 0.1."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from tests.support.harness import (
    INF,
    NAN,
    Harness,
    all_plans,
    assert_close,
    compute_float16_loss,
    compute_loss_with_gradient,
    parametrize_harness,
    sgd,
)

all_modes = parametrize_harness(["one", "two"], ["eager", "function", "xla"])
eager_and_traced = parametrize_harness(["one"], ["eager", "function"])


def create_problem(harness, jit=False):
    return harness.create_wrapper(sgd(), jit=jit), harness.create_variable(1.0)


def compute_gradient(w, compute_loss):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    return tape.gradient(loss, w)


def create_normalization(harness):
    """One step on the batch [2, 6] moves the statistics from (0, 1) to (2, 2.5)."""
    with harness.scope():
        layers = [keras.layers.Dense(1, kernel_initializer="ones", dtype="mixed_float16")]
        return keras.Sequential([keras.Input([1]), *layers, keras.layers.BatchNormalization(momentum=0.5)])


# Non-finite losses.


@all_plans
@parametrize_harness(["one", "two", "central"])
def test_nonfinite_loss_does_not_move_the_scale(harness, jit):
    optimizer, w = create_problem(harness, jit)

    def run_replica(x):
        result = optimizer.minimize(lambda: compute_float16_loss(w, x), [w])
        return result if harness.mode == "graph" else None

    step = harness.compile_step(run_replica)
    for x in [NAN, INF] * 10:
        step(harness.place_on_last_replica(x))
    counters = optimizer._state.counters.variables
    assert harness.read_all([w, optimizer.dynamic_scale, counters["skips_at_floor"]]) == [1, 32768, 20]
    step(harness.place_on_last_replica(1e35))  # Overflows float32 too, as an old XLA drops the cast to float16.
    assert harness.read(optimizer.dynamic_scale) == 16384


def test_nonfinite_loss_in_another_function_does_not_move_the_scale(harness):
    optimizer, w = create_problem(harness)
    produce = tf.function(lambda x: compute_gradient(w, lambda: optimizer.scale_loss(compute_float16_loss(w, x))))
    consume = tf.function(lambda gradient: optimizer.apply([gradient], [w]))
    scales = []
    for batches in ([NAN, 1.0], [8.0, 1.0]):
        consume(sum(produce(tf.constant(x)) for x in batches))
        scales.append(harness.read(optimizer.dynamic_scale))
    assert scales == [32768, 16384]


def test_stalled_training_is_reported_for_nonfinite_losses(harness):
    optimizer, w = create_problem(harness)
    for _ in range(9):
        optimizer.minimize(lambda: w * NAN, [w])
    with pytest.warns(RuntimeWarning, match="The last 10 steps were skipped with a non-finite loss"):
        optimizer.minimize(lambda: w * NAN, [w])


@pytest.mark.parametrize("mode, topology", [("eager", "one"), ("function", "one"), ("xla", "one"), ("function", "two")])
def test_nan_batch_stays_out_of_the_logged_loss(mode, topology):

    with Harness("eager", topology) as harness, harness.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(harness.create_wrapper(sgd(0.0)), "mae", run_eagerly=mode == "eager", jit_compile=mode == "xla")

    def fit_batches(*values):
        x = np.repeat(np.float32(values), 2)[:, None]
        return model.fit(x, np.zeros_like(x), 2, verbose=0, shuffle=False).history["loss"]

    losses = [fit_batches(1, 3), fit_batches(1, NAN, 3), fit_batches(NAN, INF, 1, 3), fit_batches(1, 3, NAN)]
    np.testing.assert_allclose(losses, [losses[0]] * 4, equal_nan=False)
    assert topology == "two" or losses[0] == [2]
    assert np.isnan(fit_batches(NAN, NAN)).tolist() == [True]


class TwoStepModel(keras.Model):
    """Takes two steps, and updates one tracker before each and one after both."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(), initializer="ones")
        self.before, self.after = keras.metrics.Mean(name="before"), keras.metrics.Mean(name="loss")

    def call(self, x):
        return x

    def train_step(self, x):
        for column in tf.unstack(x, axis=1):
            self.before.update_state(column)
            self.optimizer.minimize(lambda: self.w * column, [self.w])  # noqa: B023
        self.after.update_state(x[:, 0])
        return {"before": self.before.result(), "loss": self.after.result()}


@pytest.mark.parametrize("topology, is_xla", [("one", False), ("one", True), ("two", False), ("central", False)])
def test_nan_batch_stays_out_of_the_compiled_metrics(topology, is_xla):
    if topology == "central" and keras.__version__.startswith("3.6."):
        pytest.skip("this Keras cannot update a metric under CentralStorageStrategy")
    with Harness("eager", topology) as harness, harness.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
        metrics = ["mae", keras.metrics.BinaryAccuracy(name="accuracy", threshold=2.0)]
        model.compile(harness.create_wrapper(sgd(0.0)), "mse", metrics=metrics, jit_compile=is_xla)

    def fit_batches(*values):
        """Only the last row of each batch, and so only the last replica, gets a non-finite value."""
        x = np.float32([[value if np.isfinite(value) else 1, value] for value in values]).reshape(-1, 1)
        batch_logs = {}
        callback = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batch_logs.update({batch: logs})
        )
        history = model.fit(x, np.zeros_like(x), 2, verbose=0, shuffle=False, callbacks=[callback]).history
        return [*history["mae"], *history["accuracy"], float(batch_logs[len(values) - 1]["mae"])]

    expected = fit_batches(1, 3)
    assert topology != "one" or expected == [2, 0.5, 2]
    for values in ([1, NAN, 3], [NAN, INF, 1, 3], [1, 3, NAN]):
        assert fit_batches(*values) == expected
    assert np.isnan(fit_batches(NAN, NAN)).tolist() == [True] * 3


@pytest.mark.parametrize("options", [{"jit_compile": True}, {"jit_compile": False, "steps_per_execution": 2}])
def test_nan_batch_stays_out_of_the_trackers_of_a_custom_train_step(options):
    model = TwoStepModel()
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.0)), **options)
    x = np.float32([[NAN, 1], [1, 2], [9, NAN], [3, 6]])
    assert model.fit(x, batch_size=1, verbose=0, shuffle=False).history == {"before": [3], "loss": [2]}
    history = model.fit(x * NAN, batch_size=1, verbose=0).history
    np.testing.assert_equal(history, {"before": [NAN], "loss": [NAN]})


def test_loss_that_depends_on_a_metric_recovers_from_a_nan_batch():
    class BaselineModel(TwoStepModel):
        def train_step(self, x):
            self.before.update_state(x)
            self.optimizer.minimize(lambda: self.w * self.before.result(), [self.w])
            return {"before": self.before.result()}

    model = BaselineModel()
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.1)), jit_compile=False)
    model.fit(np.float32([[NAN], [2]]), batch_size=1, verbose=0, shuffle=False)
    assert_close(model.w.numpy(), 0.8)


# The tape.


@all_modes
def test_tape_rolls_back_and_returns_zeros(harness):
    model = create_normalization(harness)
    with harness.scope():
        scale = lossscale.DynamicLossScale(2)

    def run_replica(x):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = tf.reduce_sum(model(x[:, None], training=True) ** 3)
        return tape.gradient(loss, model.trainable_weights), tape.finite

    step = harness.compile_step(run_replica)
    good = [[2.0, 6.0]] * harness.replicas
    bad = [*good[1:], [1.0, INF if harness.mode == "xla" else 7e4]]
    for batch, expected in ((bad, [[0], [1]]), (good, [[2], [2.5]]), (bad, [[2], [2.5]])):
        results = step(batch)
        assert_close(harness.read_all(model.non_trainable_weights), expected)
    assert [finite for _, finite in results] == [False] * harness.replicas
    assert {float(value) for gradients, _ in results for g in gradients for value in g.ravel()} == {0}


@pytest.mark.parametrize("traces_tape, traces_step", [(False, False), (True, False), (False, True), (True, True)])
def test_apply_unscaled_skips_the_zeros_of_a_tape(harness, traces_tape, traces_step):
    (optimizer, w), scale = create_problem(harness), lossscale.DynamicLossScale()

    def produce(x):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = w * x
        return tf.clip_by_value(tape.gradient(loss, w), -1, 1)

    def consume(gradient):
        optimizer.apply_unscaled([(gradient, w)])

    produce = tf.function(produce) if traces_tape else produce
    consume = tf.function(consume) if traces_step else consume
    for x in (NAN, 1.0, NAN):
        consume(produce(tf.constant(x)))
    assert_close(harness.read_all([w, optimizer.iterations, optimizer.skipped_steps]), [0.9, 1, 2])


def test_tape_step_is_exported_without_the_state_of_a_wrapper(harness, tmp_path):
    module, optimizer = tf.Module(), harness.create_wrapper(sgd())
    module.w, module.total = tf.Variable(1.0), tf.Variable(0.0, trainable=False)
    module.scale = lossscale.DynamicLossScale()
    optimizer.protect([module.total])

    def train_step(x):
        with lossscale.LossScaleGradientTape(module.scale) as tape:
            module.total.assign_add(x)
            loss = module.w * x
        module.w.assign_sub(0.1 * tape.gradient(loss, module.w))

    module.step = tf.function(train_step, [tf.TensorSpec([])])
    module.step(1.0)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for x in (NAN, 2.0):
        loaded.step(x)
    assert_close([loaded.w.numpy(), loaded.total.numpy()], [0.7, 3])


# Rollback.


@eager_and_traced
def test_saved_model_layer_is_rolled_back(harness, tmp_path):
    source, archive = create_normalization(harness), keras.export.ExportArchive()
    archive.track(source)
    archive.add_endpoint("serve", lambda x: source(x, training=True), [tf.TensorSpec([None, 1])])
    archive.write_out(str(tmp_path))
    layer, optimizer = keras.layers.TFSMLayer(str(tmp_path)), harness.create_wrapper(sgd(0.0), jit=False)
    optimizer.reset_loss_scale(2)
    step = harness.compile_step(lambda x: optimizer.minimize(lambda: layer(x[:, None]), layer.trainable_weights))
    for batch, expected in (([1, NAN], [[0], [1]]), ([2, 6], [[2], [2.5]]), ([1, NAN], [[2], [2.5]])):
        step([batch])
        assert_close(harness.read_all(layer.non_trainable_weights), expected)


@pytest.mark.parametrize("is_taped", [True, False], ids=["inside_the_tape", "outside_the_tape"])
@parametrize_harness(["one"], ["eager", "function", "xla"])
def test_generator_that_runs_for_both_losses_is_rolled_back(harness, is_taped):
    generator, critic = create_normalization(harness), harness.create_variable(1.0)
    optimizers = [harness.create_wrapper(sgd(0.0), lambda: lossscale.FixedLossScale(2), False) for _ in range(2)]

    def train_critic(z):
        fake = None if is_taped else generator(z[:, None], training=True)
        optimizers[0].minimize(lambda: critic * (generator(z[:, None], training=True) if is_taped else fake), [critic])

    def train_generator(z):
        optimizers[1].minimize(lambda: critic * generator(z[:, None], training=True), generator.trainable_weights)

    steps = [harness.compile_step(train_critic), harness.compile_step(train_generator)]
    for z in ([2, 6], [1, NAN]):
        for step in steps:
            step([z])
        assert_close(harness.read_all(generator.non_trainable_weights), [[3], [3.25]])


def test_state_that_is_first_written_after_the_first_step_is_rolled_back(harness):
    model, optimizer = create_normalization(harness), harness.create_wrapper(sgd(), jit=False)
    for x, training in ((1.0, False), (1.0, False), (NAN, True)):
        optimizer.minimize(lambda: model(tf.fill([2, 1], x), training=training), model.trainable_weights)  # noqa: B023
    assert_close(harness.read_all(model.non_trainable_weights), [[0], [1]])


@parametrize_harness(["one", "two"], ["function"])
def test_rollback_within_one_trace_needs_no_variable(harness):
    model, optimizer = create_normalization(harness), harness.create_wrapper(sgd(), jit=False)
    step = harness.compile_step(lambda x: optimizer.minimize(lambda: model(x, training=True), model.trainable_weights))
    step(np.full([harness.replicas, 2, 1], NAN))
    assert_close(harness.read_all(model.non_trainable_weights), [[0], [1]])
    assert optimizer._state.rollback.get_backups() == []


@pytest.mark.parametrize("base", [keras.Layer, tf.Module])
def test_protect_takes_a_layer_or_a_module(harness, base):
    (optimizer, w), owner = create_problem(harness), base()
    owner.children = [base()]
    owner.children[0].total = tf.Variable(1.0, trainable=False)
    owner.calls = keras.metrics.Sum()
    owner.built = True
    optimizer.protect(owner)
    owner.children[0].total.assign_add(NAN)
    owner.calls.update_state(1.0)
    optimizer.minimize(lambda: w * NAN, [w])
    assert [float(owner.children[0].total), float(owner.calls.result())] == [1, 1]
    with pytest.raises(ValueError, match="needs a built layer"):
        optimizer.protect(keras.layers.BatchNormalization())


@pytest.mark.parametrize("topology", ["one", "two"])
def test_unused_moving_average_does_not_undo_set_weights(topology):
    with Harness("eager", topology) as harness, harness.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
        model.compile(harness.create_wrapper(sgd(use_ema=True)), "mae")
        model.optimizer.build(model.trainable_weights)
    model.set_weights([np.float32([[3]])])
    x, y = np.ones([2, 1]), np.zeros([2, 1])
    model.fit(x * NAN, y, verbose=0, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])
    assert_close(model.get_weights(), [[[3]]])

    callback = keras.callbacks.SwapEMAWeights()
    model.fit(x, y, verbose=0, callbacks=[callback])
    averages = model.get_weights()
    model.set_weights([np.float32([[5]])])
    callback.on_test_begin()
    assert_close(model.get_weights(), averages)


# Provenance.

MIXED_LOSSES = {
    "sum": lambda optimizer, w: optimizer.scale_loss(w * 1) + w * w,
    "list": lambda optimizer, w: [optimizer.scale_loss(w * 1), w * w],
    "manual": lambda optimizer, w: 2 * (w * optimizer.loss_scale() - w * w),
}


@pytest.mark.parametrize("compute_loss", MIXED_LOSSES.values(), ids=MIXED_LOSSES)
@all_modes
def test_sum_of_scaled_and_unscaled_terms_raises(harness, compute_loss):
    optimizer, w = create_problem(harness)
    step = harness.compile_step(
        lambda _: optimizer.apply([compute_gradient(w, lambda: compute_loss(optimizer, w))], [w])
    )
    with pytest.raises(ValueError, match="add up terms with different scales"):
        step(harness.place_on_last_replica(0.0))
    assert harness.read(w) == 1


@eager_and_traced
def test_sum_of_scaled_terms_and_constants_is_applied(harness):
    optimizer, w = create_problem(harness)

    def compute_loss():
        return optimizer.scale_loss(w * 1) + optimizer.scale_loss(w * w) + tf.stop_gradient(w * 1) + 1

    harness.compile_step(lambda _: optimizer.apply([compute_gradient(w, compute_loss)], [w]))([0.0])
    assert_close(harness.read(w), 0.7)


@pytest.mark.parametrize("is_manual", [False, True])
@all_modes
def test_minimize_of_a_scaled_loss_raises(harness, is_manual):
    optimizer, w = create_problem(harness)
    scale_loss = (lambda loss: loss * optimizer.loss_scale()) if is_manual else optimizer.scale_loss
    with pytest.raises(ValueError, match="This loss is already scaled"):
        harness.compile_step(lambda x: optimizer.minimize(lambda: 2 * scale_loss(w * x), [w]))([1.0] * harness.replicas)


@pytest.mark.parametrize("is_traced", [False, True])
def test_reading_the_scale_outside_a_tape_excuses_nothing(harness, is_traced):
    optimizer, w = create_problem(harness)

    def produce():
        return tf.clip_by_value(compute_gradient(w, lambda: w * 1), -1, 1)

    logged = [optimizer.loss_scale()]
    gradient = (tf.function(produce) if is_traced else produce)()
    logged.append(float(optimizer.loss_scale()))
    with pytest.raises(ValueError, match="do not come from a loss that this optimizer has scaled"):
        optimizer.apply([gradient], [w])


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_gradient_from_before_a_scale_change_keeps_its_scale(harness, mode):
    optimizer, w = create_problem(harness)
    produce = tf.function(lambda g: compute_gradient(w, lambda: optimizer.scale_loss(compute_loss_with_gradient(w, g))))
    first, second = produce(tf.constant(INF)), produce(tf.constant(1.0))

    def consume(gradient):
        optimizer.apply([gradient], [w])

    consume = consume if mode == "eager" else tf.function(consume, jit_compile=mode == "xla")
    consume(first)
    produce(tf.constant(3.0))
    consume(second)
    assert_close(harness.read_all([w, optimizer.dynamic_scale]), [0.9, 16384])


@pytest.mark.parametrize("is_xla", [False, True])
@pytest.mark.parametrize("applies_older", [True, False])
def test_gradient_that_the_traced_step_edits_keeps_its_scale(harness, is_xla, applies_older):
    optimizer, variables = harness.create_wrapper(sgd(), jit=False), [tf.Variable([1.0, 1.0]) for _ in range(2)]

    @tf.function
    def produce(g):
        return compute_gradient(variables, lambda: optimizer.scale_loss(compute_loss_with_gradient(sum(variables), g)))

    @tf.function(jit_compile=is_xla)
    def consume(gradients):
        clipped, _ = tf.clip_by_global_norm(gradients, 1e9)
        optimizer.apply([gradient / 2 for gradient in clipped], variables)

    overflowed, older = produce(tf.fill([2], INF)), produce(tf.constant([2.0, 4.0]))
    consume(overflowed)
    newer = produce(tf.constant([6.0, 8.0]))
    consume(older if applies_older else newer)
    assert harness.read(optimizer.dynamic_scale) == 16384
    assert_close(harness.read_all(variables), [[0.9, 0.8] if applies_older else [0.7, 0.6]] * 2)


def test_gradient_from_a_nested_function_keeps_its_scale(harness):
    optimizer, w = create_problem(harness)
    optimizer.build([w])
    produce = tf.function(lambda g: compute_gradient(w, lambda: optimizer.scale_loss(compute_loss_with_gradient(w, g))))

    @tf.function
    def run_steps(g):
        overflowed, older = produce(g * INF), produce(g)
        optimizer.apply([overflowed], [w])
        produce(3 * g)
        optimizer.apply([older], [w])

    run_steps(tf.constant(1.0))
    assert_close(harness.read_all([w, optimizer.dynamic_scale]), [0.9, 16384])


@pytest.mark.parametrize("edits_first", [True, False])
@all_modes
def test_second_gradient_for_a_log_does_not_matter(harness, edits_first):
    optimizer, w = create_problem(harness)

    def run_replica(x):
        gradient = compute_gradient(w, lambda: optimizer.scale_loss(w * x))
        gradient = gradient * 2 if edits_first else gradient
        logged = compute_gradient(w, lambda: w * x)
        optimizer.apply([gradient if edits_first else gradient * 2], [w])
        return logged

    harness.compile_step(run_replica)(harness.place_on_last_replica(1.0))
    assert_close(harness.read(w), 0.8)


@eager_and_traced
def test_per_example_clipping_under_vectorized_map(harness):
    optimizer, w = create_problem(harness)

    def clip_example(x):
        gradient = compute_gradient(w, lambda: optimizer.scale_loss(compute_float16_loss(w, x)))
        return tf.clip_by_value(optimizer.unscale(gradient), -1, 1)

    step = harness.compile_step(
        lambda x: optimizer.apply_unscaled([(tf.reduce_mean(tf.vectorized_map(clip_example, x)), w)])
    )
    step([[0.5, 1.5]])
    step([[0.5, 8.0]])
    assert_close(harness.read_all([w, optimizer.skipped_steps]), [0.925, 1])


@parametrize_harness(["one"], ["eager", "function", "xla"])
def test_discarded_step_does_not_skip_the_next(harness):
    optimizer, w = create_problem(harness)
    optimizer.build([w])

    def run_replica(x):
        gradient = optimizer.unscale(compute_gradient(w, lambda: optimizer.scale_loss(w * x)))

        def apply_clipped():
            optimizer.apply_unscaled([(tf.clip_by_value(gradient, -1, 1), w)])

        tf.cond(tf.math.is_finite(gradient), apply_clipped, lambda: None)

    step = harness.compile_step(run_replica)
    step([NAN])
    step([1.0])
    assert_close(harness.read_all([w, optimizer.skipped_steps]), [0.9, 0])


@pytest.mark.parametrize("option", [{"experimental_aggregate_gradients": False}, {"skip_gradients_aggregation": True}])
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_gradients_that_are_already_aggregated(harness, option):
    with harness.scope():
        w = tf.Variable(1.0)
    optimizer = harness.create_wrapper(lambda: tf_keras.optimizers.legacy.SGD(0.1))

    def run_replica(x):
        gradient = compute_gradient(w, lambda: optimizer.scale_loss(w * x))
        optimizer.apply_gradients([(tf.distribute.get_replica_context().all_reduce("SUM", gradient), w)], **option)

    harness.compile_step(run_replica)(harness.place_on_last_replica(1.0))
    assert_close(harness.read(w), 0.9)


@parametrize_harness(["one", "two"], ["eager"])
def test_reset_loss_scale_keeps_the_inner_state(harness):
    optimizer, w = harness.create_wrapper(sgd(momentum=0.5), jit=False), harness.create_variable(1.0)
    step = harness.create_step(optimizer, [w])
    for gradient in (1.0, INF):
        step(harness.place_on_last_replica(gradient))
    optimizer.reset_loss_scale()
    assert harness.read(optimizer.dynamic_scale) == 32768
    optimizer.reset_loss_scale(8)
    step(harness.place_on_last_replica(0.0))
    assert_close(harness.read_all([w, optimizer.dynamic_scale, optimizer.step_counter]), [0.85, 8, 1])
    with pytest.raises(ValueError, match="outside the range from min_scale to max_scale"):
        optimizer.reset_loss_scale(0.5)


# Loading.


class LinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, step_count):
        self.step_count = step_count

    def __call__(self, step):
        return 0.1 * tf.maximum(1 - tf.cast(step, tf.float32) / self.step_count, 0.0)


def create_model(optimizer):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(optimizer, "mae", run_eagerly=True)
    return model


def create_momentum_model(rate):
    return create_model(lossscale.LossScaleOptimizer(keras.optimizers.SGD(rate, momentum=0.5), jit_compile=False))


def fit_steps(model, step_count, **options):
    """Every step has a gradient of 1."""
    model.fit(np.ones([step_count, 1]), np.full([step_count, 1], -100), 1, verbose=0, **options)
    return model


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("saved, loaded, expected", [(2, 100, 1), (2, 2, 1), (10, 100, 1), (10, 10, 3)])
def test_user_schedule_resumes_only_if_it_is_the_same_and_unfinished(saved, loaded, expected, tmp_path):
    fit_steps(create_momentum_model(LinearDecay(saved)), 2).save_weights(tmp_path / "m.weights.h5")
    model = create_momentum_model(LinearDecay(loaded))
    model.load_weights(tmp_path / "m.weights.h5")
    assert int(fit_steps(model, 1).optimizer.iterations) == expected


def test_resume_after_a_callback_changed_the_first_learning_rate(tmp_path):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 * (epoch + 1))]
    saved = fit_steps(create_momentum_model(0.1), 2, callbacks=callbacks)
    saved.save_weights(tmp_path / "m.weights.h5")
    model = create_momentum_model(0.1)
    model.load_weights(tmp_path / "m.weights.h5")
    fit_steps(model, 1, callbacks=callbacks, initial_epoch=1, epochs=2)
    assert_close(model.get_weights()[0], [[1 - 0.01 - 0.015 - 0.0275]])


@pytest.mark.skipif(keras.__version__.startswith("3.6."), reason="this Keras has no sharded files")
@pytest.mark.parametrize("shard_bytes", [8, 16, 24, 1024])
def test_sharded_file_of_another_optimizer_is_skipped(shard_bytes, tmp_path):
    saved = fit_steps(create_model(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1))), 1)
    saved.save_weights(tmp_path / "m.weights.json", max_shard_size=shard_bytes / 2**30)
    model = create_model(lossscale.LossScaleOptimizer(keras.optimizers.Adamax(0.1)))
    with pytest.warns(UserWarning, match="belongs to Adam and not to Adamax"):
        model.load_weights(tmp_path / "m.weights.json")
    assert int(model.optimizer.iterations) == 0
