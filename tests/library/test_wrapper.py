"""The wrapper as Keras and its users see it: attributes, callbacks, misuse and protected variables."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.harness import NAN, assert_close, compiled_and_plain, parametrize_harness, sgd, strategy_for
from tests.support.stored_model import compiled, train

X, Y = np.ones([2, 1], np.float32), np.full([2, 1], -100, np.float32)  # The gradient is 1.


def test_takes_the_stock_wrappers_arguments_and_keeps_its_attributes():
    optimizer = lossscale.LossScaleOptimizer(sgd()(), initial_scale=2.0**30, dynamic_growth_steps=7)
    assert isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    w = keras.Variable(1.0)
    optimizer.build([w])
    optimizer.apply([optimizer.scale_loss(1.0)])
    assert (optimizer.initial_scale, optimizer.dynamic_growth_steps) == (2**30, 7)
    assert (float(optimizer.dynamic_scale), int(optimizer.step_counter), int(optimizer.iterations)) == (2**30, 1, 1)
    optimizer.dynamic_growth_steps = 2
    optimizer.apply([optimizer.scale_loss(1.0)])
    assert int(optimizer.step_counter) == 0


def test_dynamic_and_config_as_with_the_stock_wrapper():
    config = lossscale.LossScaleOptimizer(sgd()(), dynamic=True, initial_scale=8.0, dynamic_growth_steps=3).get_config()
    assert (config["initial_scale"], config["dynamic_growth_steps"]) == (8, 3)
    edited = lossscale.LossScaleOptimizer.from_config({**config, "initial_scale": 4.0})
    assert (float(edited.loss_scale()), edited.dynamic_growth_steps) == (4, 3)
    with pytest.raises(ValueError, match="FixedLossScale"):
        lossscale.LossScaleOptimizer(sgd()(), dynamic=False)


def test_mixed_float16_model_is_not_wrapped_twice():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, dtype="mixed_float16")])
    model.dtype_policy = "mixed_float16"
    optimizer = lossscale.LossScaleOptimizer(sgd()())
    model.compile(optimizer, "mse")
    assert model.optimizer is optimizer


def test_rate_callbacks():
    model = compiled(inner=sgd())
    model.fit(
        X, Y, epochs=2, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.3][epoch])]
    )
    assert_close(model.get_weights(), [[[0.6]]])
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=99)])
    assert_close(float(model.optimizer.inner_optimizer.learning_rate), 0.15)


def test_swap_ema_weights_callback():
    model = compiled(inner=sgd(use_ema=True, ema_momentum=0.5))
    history = model.fit(X, Y, epochs=2, verbose=0, validation_data=(X, Y), callbacks=[keras.callbacks.SwapEMAWeights()])
    assert_close(history.history["val_loss"], [100.9, 100.85])


def test_backup_and_restore_callback(tmp_path):
    def crash(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    with pytest.raises(KeyboardInterrupt):
        compiled().fit(X, Y, epochs=2, verbose=0, callbacks=callbacks)
    model = compiled()
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])
    assert_close(model.get_weights(), [[[0.71]]])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"loss_scale": 128}, "FixedLossScale"),
        ({"loss_scale": "static"}, "dynamic"),
        ({"jit_compile": "yes"}, "jit_compile"),
        ({"clipnorm": 1.0}, "inner_optimizer"),
        ({"loss_scale": lossscale.FixedLossScale(2), "initial_scale": 4}, "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        lossscale.LossScaleOptimizer(sgd()(), **arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"multiplier": 1},
        {"backoff": 1},
        {"hysteresis": 0},
        {"min_scale": 2**16},
        {"max_scale": 4},
        {"increment_period": 1.5},
    ],
    ids=str,
)
def test_bad_scale_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        lossscale.DynamicLossScale(**settings)


def test_not_an_optimizer():
    with pytest.raises(TypeError, match="instance"):
        lossscale.LossScaleOptimizer("adam")


MISUSES = {
    "gradients for": lambda o, w: o.apply([tf.ones([2])] * 2, [w]),
    "same order": lambda o, w: o.apply([tf.ones([3])], [w]),
    "int32": lambda o, w: o.apply([tf.ones([2], tf.int32)], [w]),
    "Expected a variable": lambda o, w: o.apply_gradients([(w, tf.ones([2]))]),
    "No gradients": lambda o, w: o.apply([None], [w]),
    "Unknown variable": lambda o, w: o.apply([tf.constant(NAN)], [keras.Variable(1.0)]),
    "apply_unscaled": lambda o, w: o.apply(o.unscale([tf.ones([2])]), [w]),
    "must be a function": lambda o, w: o.minimize(w * 2, [w]),
    "another": lambda o, w: strategy_for("two").run(lambda: o.apply([tf.ones([2])], [w])),
    "or an iterable of variables": lambda o, w: o.protect([tf.ones([2])]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_names_its_cause_and_changes_nothing(message):
    w, optimizer = keras.Variable([1.0, 1.0]), lossscale.LossScaleOptimizer(sgd()(), jit_compile=False)
    optimizer.minimize(lambda: w * 1, [w])
    before = [w.numpy(), *optimizer.get_weights()]
    with pytest.raises((ValueError, TypeError), match=message):
        MISUSES[message](optimizer, w)
    np.testing.assert_equal([w.numpy(), *optimizer.get_weights()], before)


@parametrize_harness(["two"], ["eager"])
def test_replicas_that_disagree_or_share_a_tensor(harness):
    a, b, optimizer = harness.create_variable(1.0), harness.create_variable([1.0]), harness.create_wrapper(sgd())

    def uneven():
        first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
        optimizer.apply_unscaled([(1.0, a), ([1.0] if first else None, b)])

    with pytest.raises(ValueError, match="replicas disagree"):
        harness.strategy.run(uneven)
    with harness.scope(), pytest.raises(ValueError, match=r"inside strategy\.run"):
        optimizer.apply_unscaled([(1.0, a)])
    shared = tf.constant(1.0)
    harness.strategy.run(lambda: optimizer.apply_unscaled([(shared, a)]))
    assert_close(harness.read(a), 0.8)


@compiled_and_plain
def test_empty_gradients_and_a_step_inside_a_tape(harness, jit):
    w, nothing, optimizer = (
        harness.create_variable(1.0),
        harness.create_variable(np.zeros([0, 2])),
        harness.create_wrapper(sgd(), jit=jit),
    )
    optimizer.apply_gradients([])
    with tf.GradientTape():
        optimizer.minimize(lambda: w + tf.reduce_sum(nothing), [w, nothing])
    assert_close([harness.read(w), harness.read(optimizer.iterations)], [0.9, 1])


@parametrize_harness(["two"], ["function"])
def test_scale_made_outside_the_scope(harness):
    scale = lossscale.DynamicLossScale(8)
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), lambda: scale)
    harness.create_step(optimizer, [w])([1.0, NAN])
    assert harness.read(scale.state["scale"]) == 4


def test_variables_on_two_devices(harness):
    with tf.device("CPU:1"):
        far = keras.Variable(1.0)
    near, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd())
    tf.function(lambda: optimizer.minimize(lambda: near + far, [near, far]))()
    assert_close([near.numpy(), far.numpy()], [0.9, 0.9])


@compiled_and_plain
@parametrize_harness(["one", "two", "central"])
def test_protect_rolls_back_a_skipped_forward_pass(harness, jit):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=jit)
    with harness.scope():
        total = tf.Variable(1.0, trainable=False, aggregation=tf.VariableAggregation.SUM)
    optimizer.protect([total])

    def run_replica(x):
        with tf.control_dependencies([total.assign_add(x)] if harness.mode == "graph" else []):
            if harness.mode != "graph":
                total.assign_add(x)
            return optimizer.minimize(lambda: w * tf.identity(x), [w])

    step, seen = harness.compile_step(run_replica), []
    for x in (NAN, 2.0, NAN, 3.0):
        step(harness.place_on_last_replica(x))
        seen.append(harness.read(total))
    assert seen == [1, 3, 3, 6]


@parametrize_harness(["one", "two"], ["function", "xla"])
def test_protected_batch_normalization_survives_a_bad_batch_after_a_load(harness, tmp_path):
    def make():
        with harness.scope():
            model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization(momentum=0.5)])
            model.compile(harness.create_wrapper(sgd()), "mae", jit_compile=harness.mode == "xla")
        model.optimizer.protect(model.non_trainable_weights)
        return model

    train(make(), 4.0).save_weights(tmp_path / "m.weights.h5")
    model = make()
    model.load_weights(tmp_path / "m.weights.h5")
    train(model, np.inf)
    assert_close([harness.read(v) for v in model.non_trainable_weights], [[2], [0.5]])
    assert np.isfinite(model(X)).all()
