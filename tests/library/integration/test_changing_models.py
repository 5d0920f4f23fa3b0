"""What users do between steps: freeze, replace, load, protect, and throw models away."""

import gc
import itertools
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from lossscale._step import compile
from tests.support.harness import INF, NAN, assert_close, compiled_and_plain, parametrize_harness, sgd
from tests.support.state_transfer import (
    TRANSFERS,
    get_values,
    leave_unwrapped,
    load_by_keras_file,
    load_by_weights_file,
)
from tests.support.stored_model import compiled, ours, train

X = np.ones([2, 1], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:Skipping", "ignore:A total of")


def create_two_layer_model(wrap, outputs=1, inner=lambda: keras.optimizers.SGD(0.01, momentum=0.9)):
    dense = [
        keras.layers.Dense(n, kernel_initializer="ones", name=name) for name, n in (("body", 2), ("head", outputs))
    ]
    model = keras.Sequential([keras.Input([1]), *dense])
    model.compile(wrap(inner()), "mse", run_eagerly=True)
    return model


def step(model):
    model.train_on_batch(X, np.zeros([2, model.output_shape[-1]]))
    return model


def weights(model):
    return np.hstack([w.ravel() for w in model.get_weights()])


@pytest.mark.parametrize("frozen", ["body", "head"])
@pytest.mark.parametrize("thawed", [False, True], ids=["frozen", "thawed"])
def test_frozen_layer_saves_and_loads_as_with_a_bare_optimizer(frozen, thawed, tmp_path):
    def run(wrap):
        model = create_two_layer_model(wrap)
        model.get_layer(frozen).trainable = not thawed
        step(model).get_layer(frozen).trainable = thawed
        model.save(tmp_path / "m.keras")
        return weights(step(keras.saving.load_model(tmp_path / "m.keras")))

    assert_close(run(ours), run(leave_unwrapped))


@pytest.mark.parametrize("built", [False, True], ids=["unbuilt", "built"])
def test_new_head_trains_from_fresh_state(built, tmp_path):
    saved = step(create_two_layer_model(ours))
    saved.save_weights(tmp_path / "m.weights.h5")
    model, expected = create_two_layer_model(ours, 3), create_two_layer_model(leave_unwrapped, 3)
    if built:
        model.optimizer.build(model.trainable_variables)
    expected.get_layer("body").set_weights(saved.get_layer("body").get_weights())
    with pytest.warns(UserWarning, match="Skipping the saved optimizer state, which does not fit"):  # noqa: PT031
        model.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
        step(model)
    assert_close(weights(model), weights(step(expected)))
    assert int(model.optimizer.iterations) == 1


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer")
@pytest.mark.parametrize("transfer, mapped", [("whole", True), *itertools.product(TRANSFERS, [True, False])])
def test_multi_optimizer_loaded_before_its_first_step(transfer, mapped, tmp_path):
    def inner():
        parts = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.1), {".*bias": keras.optimizers.SGD(0.01, 0.9)})
        return keras.optimizers.MultiOptimizer(parts if mapped else lambda variable: parts(variable))

    saved, model = step(step(create_two_layer_model(ours, inner=inner))), create_two_layer_model(ours, inner=inner)
    if transfer == "whole":
        saved.save(tmp_path / "m.keras")
        model = keras.saving.load_model(tmp_path / "m.keras")
    else:
        transfer(saved, model, tmp_path)
        model.set_weights(saved.get_weights())
    assert_close(weights(step(model)), weights(step(saved)))
    for actual, expected in zip(get_values(model.optimizer), get_values(saved.optimizer), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("transfer", [load_by_weights_file, load_by_keras_file])
def test_a_saved_rate_replaces_that_of_a_built_optimizer_and_warns(transfer, tmp_path, recwarn):
    saved = train(compiled(), 1.0)
    for rate, warning_count in ((0.1, 0), (0.5, 1)):
        model = compiled(inner=sgd(rate, momentum=0.9))
        model.optimizer.build(model.trainable_variables)
        transfer(saved, model, tmp_path)
        assert (
            sum("learning rate, 0.1, replaces this optimizer's 0.5" in str(w.message) for w in recwarn) == warning_count
        )
        assert_close(float(model.optimizer.learning_rate), 0.1)


def create_normalizing_model(harness):
    with harness.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization(momentum=0.5)])
        model.compile(harness.create_wrapper(sgd()), "mae")
    return model


def load_by_set_weights(saved, model, directory):
    model.set_weights(saved.get_weights())


def load_by_assign(saved, model, directory):
    for variable, value in zip(model.weights, saved.get_weights()):
        variable.assign(value)


def load_by_model_checkpoint(saved, model, directory):
    path = tf.train.Checkpoint(weights=saved.weights).write(str(directory / "c"))
    tf.train.Checkpoint(weights=model.weights).read(path)


@pytest.mark.parametrize(
    "transfer", [load_by_set_weights, load_by_assign, load_by_weights_file, load_by_model_checkpoint]
)
@parametrize_harness(["one", "two"], ["function"])
def test_protected_values_that_were_loaded_are_kept(harness, transfer, tmp_path):
    saved, model = (
        keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization()]),
        create_normalizing_model(harness),
    )
    saved.set_weights([np.float32([value]) for value in (1, 0, 5, 7)])
    model.optimizer.protect(model.non_trainable_weights)
    transfer(saved, model, tmp_path)
    assert_close(harness.read_all(train(model, INF).non_trainable_weights), [[5], [7]])


def test_protect_after_tracing_raises_until_the_trace_is_dropped(harness):
    model, other = train(create_normalizing_model(harness), 4.0), harness.create_variable(1.0)
    model.optimizer.protect(model.non_trainable_weights)  # The trace has found these by itself.
    with pytest.raises(ValueError, match="traced already"):
        model.optimizer.protect([other])
    model.compile(model.optimizer, "mae")
    model.optimizer.protect([other])
    assert_close(harness.read_all(train(model, INF).non_trainable_weights), [[2], [0.5]])


@compiled_and_plain
def test_protect_between_eager_steps_takes_effect(harness, jit):
    w, total, optimizer = (
        harness.create_variable(1.0),
        harness.create_variable(1.0),
        harness.create_wrapper(sgd(), jit=jit),
    )
    step = harness.compile_step(lambda x: optimizer.minimize(lambda: w * x + 0 * total.assign_add(x), [w]))
    step([1.0])
    optimizer.protect([total])
    step([NAN])
    assert harness.read(total) == 2


@compiled_and_plain
@pytest.mark.parametrize("optimizer_too", [False, True])
@parametrize_harness(["one"], ["eager", "function"])
def test_variables_on_another_device_with_no_strategy(harness, jit, optimizer_too):
    with tf.device("CPU:1"):
        w, far = keras.Variable(1.0), harness.create_wrapper(sgd(momentum=0.5), jit=jit)
    harness.create_step(far if optimizer_too else harness.create_wrapper(sgd(momentum=0.5), jit=jit), [w])([1.0])
    assert_close(harness.read(w), 0.9)


def test_short_lived_variables_never_meet_each_others_traces_and_are_freed():
    optimizer, alive = lossscale.LossScaleOptimizer(tf_keras.optimizers.legacy.SGD(0.1)), []
    for i in range(12):
        w = tf.Variable(float(i), name=f"w{i}")
        optimizer.minimize(lambda: w * 1, [w])  # noqa: B023, F821
        assert_close(w.numpy(), i - 0.1)
        alive.append(weakref.ref(w))
        del w
        gc.collect()
    assert not any(reference() is not None for reference in alive[:-1])
    assert len(optimizer._state.counters.last_overflow_skip_counts) == 1


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_short_lived_wrappers_leave_nothing_behind(mode):
    def train_temporary_wrapper():
        variables = [keras.Variable(1.0) for _ in range(5)]
        optimizer = lossscale.LossScaleOptimizer(keras.optimizers.Adam())
        step = lambda: optimizer.minimize(lambda: tf.add_n(variables), variables)  # noqa: E731
        (step if mode == "eager" else tf.function(step, autograph=False))()
        return weakref.ref(optimizer), weakref.ref(variables[0].value)

    references = [reference for _ in range(3) for reference in train_temporary_wrapper()]
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
    assert len(keras.optimizers.Adam.__subclasses__()) <= 2  # AdamW, and one view for all wrappers.


def test_only_equal_steps_share_a_compiled_program(harness):
    def count_compilations(momentum, rate):
        w, before = harness.create_variable(np.ones(3)), compile._import_program.cache_info().misses
        step = harness.create_step(harness.create_wrapper(sgd(rate, momentum=momentum), jit=True), [w])
        for _ in range(2):
            step([np.ones(3)])
        assert_close(harness.read(w), 1 - rate * (2 + momentum))
        return compile._import_program.cache_info().misses - before

    assert [count_compilations(*settings) for settings in ((0.3, 0.1), (0.3, 0.2), (0.4, 0.1))] == [1, 0, 1]
