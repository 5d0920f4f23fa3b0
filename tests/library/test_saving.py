import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from tests.support.harness import INF, Harness, assert_close, sgd
from tests.support.state_transfer import (
    TRANSFERS,
    create_checkpoint,
    get_values,
    leave_unwrapped,
    load_by_checkpoint,
    load_by_keras_file,
    load_by_lists,
    load_by_weights_file,
    wrap_in_stock,
)
from tests.support.stored_model import STORED, compiled, ours, train

FIRST, REST = (1.0, INF, INF, 2.0), (0.5, 1.0, INF, 1.0)


def nadam():
    # A summed loss: Keras releases differ in whether they divide a mean by the replica count.
    return compiled(inner=keras.optimizers.Nadam, loss=keras.losses.MeanAbsoluteError("sum"))


@pytest.fixture(scope="module")
def stopped():
    return train(nadam(), *FIRST)


@pytest.fixture(scope="module")
def never_stopped():
    return train(nadam(), *FIRST, *REST)


def assert_resumes(model, never_stopped):
    train(model, *REST)
    assert_close(model.get_weights(), never_stopped.get_weights())
    for actual, expected in zip(get_values(model.optimizer), get_values(never_stopped.optimizer), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("topology, built", [("one", False), ("two", True)])
@pytest.mark.filterwarnings("error:Skipping")
def test_resumed_run_equals_one_never_stopped(stopped, never_stopped, transfer, topology, built, tmp_path):
    with Harness("function", topology).scope():
        model = nadam()
        if built:
            model.optimizer.build(model.trainable_variables)
    transfer(stopped, model, tmp_path)
    assert_resumes(model, never_stopped)


@pytest.mark.parametrize("transfer", ["file", "pickle"])
def test_whole_model(stopped, never_stopped, transfer, tmp_path):
    stopped.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras") if transfer == "file" else pickle.loads(pickle.dumps(stopped))
    assert repr(model.optimizer.loss_scale) == repr(stopped.optimizer.loss_scale)
    assert_resumes(model, never_stopped)


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("built", [False, True], ids=["unbuilt", "built"])
@pytest.mark.parametrize("wrap, scale", [(leave_unwrapped, 1024), (wrap_in_stock, 64)], ids=["bare", "stock"])
def test_state_of_a_bare_or_stock_optimizer_loads(wrap, scale, transfer, built, tmp_path):
    model = compiled()
    if built:
        model.optimizer.build(model.trainable_variables)
    transfer(train(compiled(wrap), 1.0), model, tmp_path)
    assert_close(train(model, 1.0).get_weights(), [[[0.71]]])
    assert (float(model.optimizer.loss_scale()), int(model.optimizer.iterations)) == (scale, 2)


@pytest.mark.parametrize("transfer", [load_by_weights_file, load_by_keras_file])
def test_our_state_loads_into_a_bare_optimizer(transfer, tmp_path):
    model = compiled(leave_unwrapped)
    model.optimizer.build(model.trainable_variables)
    transfer(train(compiled(), 1.0), model, tmp_path)
    assert_close(train(model, 1.0).get_weights(), [[[0.71]]])


def test_our_checkpoint_loads_into_a_stock_wrapper(tmp_path):
    model = compiled(wrap_in_stock)
    model.optimizer.build(model.trainable_variables)
    load_by_checkpoint(train(compiled(), 1.0), model, tmp_path)
    assert_close(train(model, 1.0).get_weights(), [[[0.71]]])


def test_state_of_another_optimizer_raises(stopped, tmp_path):
    model = train(compiled(), 1.0)
    before = get_values(model.optimizer)
    with pytest.raises(ValueError, match="does not fit"):
        load_by_lists(stopped, model, tmp_path)
    np.testing.assert_equal(get_values(model.optimizer), before)


def trained_after_loading(wrap, inner, path):
    model = compiled(wrap, inner)
    model.load_weights(path)
    return train(model, 1.0, 2.0)


@pytest.mark.parametrize("saver", [leave_unwrapped, wrap_in_stock, ours])
@pytest.mark.parametrize("gradient", [1.0, -1.0], ids=["negative_momentum", "positive_momentum"])
@pytest.mark.parametrize(
    "inner",
    [
        lambda: keras.optimizers.RMSprop(0.1),
        sgd(1e-5, momentum=0.9),
        sgd(keras.optimizers.schedules.CosineDecay(1.0, 3)),
    ],
    ids=["other_rule", "other_rate", "schedule"],
)
def test_a_new_optimizer_starts_afresh_as_a_bare_one_does(saver, gradient, inner, tmp_path):
    saved = compiled(saver)
    saved.optimizer.build(saved.weights)
    saved.optimizer.apply([saved.optimizer.scale_loss(tf.constant([[gradient]]))], saved.weights)
    saved.save_weights(path := tmp_path / "m.weights.h5")
    expected = compiled(leave_unwrapped, inner)
    expected.set_weights(saved.get_weights())
    with pytest.warns(UserWarning, match="Skipping the saved optimizer state"):
        model = trained_after_loading(ours, inner, path)
    assert_close(model.get_weights(), train(expected, 1.0, 2.0).get_weights())
    assert int(model.optimizer.iterations) == 2


@pytest.mark.parametrize("built", [False, True], ids=["unbuilt", "built"])
@pytest.mark.filterwarnings("ignore:Skipping")
def test_momentum_in_a_file_that_names_no_optimizer_never_becomes_a_square(built):
    model = compiled(inner=lambda: keras.optimizers.RMSprop(0.1, epsilon=1e-12))
    if built:
        model.optimizer.build(model.weights)
    model.load_weights(STORED / "format_1" / "model.weights.h5")
    assert_close(train(model, 1.0).get_weights(), [[[0.9 - 0.1 / 0.1**0.5]]])


@pytest.mark.parametrize("rate, expected", [(1.0, 0.71), (0.01, 0.89)], ids=["resumes", "fine_tunes"])
@pytest.mark.filterwarnings("ignore:Skipping", "ignore:The saved learning rate")
def test_a_stored_file_that_names_no_first_rate_may_have_lowered_it(rate, expected):
    model = compiled(inner=sgd(rate, momentum=0.9))
    model.load_weights(STORED / "format_1" / "model.weights.h5")
    assert_close(train(model, 1.0).get_weights(), [[[expected]]])


@pytest.mark.parametrize("by_way_of_load_model", [False, True])
@pytest.mark.filterwarnings("error:Skipping", "ignore:The saved learning rate")
def test_a_run_whose_rate_was_lowered_resumes_at_that_rate(by_way_of_load_model, tmp_path):
    saved, model = train(compiled(), 1.0), compiled()
    saved.optimizer.learning_rate = 0.01
    if by_way_of_load_model:
        saved.save(tmp_path / "m.keras")
        saved = keras.saving.load_model(tmp_path / "m.keras")
    load_by_weights_file(saved, model, tmp_path)
    assert_close(train(model, 1.0).get_weights(), [[[0.9 - 0.09 - 0.01]]])


def test_newer_format_raises(stopped, tmp_path):
    store = {}
    stopped.optimizer.save_own_variables(store)
    assert (store["format"], store["scale"], store["skipped_steps"]) == (1, 256, 2)
    with pytest.raises(ValueError, match="Upgrade lossscale"):
        compiled().optimizer.load_own_variables({**store, "format": 2})
    path = tf.train.Checkpoint(optimizer=tf.train.Checkpoint(lossscale_format_2=tf.Variable(1))).write(
        str(tmp_path / "c")
    )
    with pytest.raises(ValueError, match="Upgrade lossscale"):
        create_checkpoint(compiled()).read(path)


OLDER = {
    "legacy": tf_keras.optimizers.legacy.SGD,
    "tf_keras": tf_keras.optimizers.SGD,
    "v1": tf.compat.v1.train.MomentumOptimizer,
}


@pytest.mark.parametrize("make", OLDER.values(), ids=OLDER)
def test_older_families(make, tmp_path):
    w, saved = tf.Variable(1.0), ours(make(0.1, 0.9))
    saved.minimize(lambda: w * 1, [w])
    path = tf.train.Checkpoint(w=w, optimizer=saved).write(str(tmp_path / "c"))
    restored, listed = ours(make(0.1, 0.9)), ours(make(0.1, 0.9))
    listed.set_weights(saved.get_weights())
    copies = [restored, listed] + ([] if make is OLDER["v1"] else [pickle.loads(pickle.dumps(saved))])
    for optimizer in copies:
        v = tf.Variable(0.9)
        if optimizer is restored:
            tf.train.Checkpoint(w=v, optimizer=optimizer).read(path).expect_partial()
        optimizer.minimize(lambda: v * 1, [v])  # noqa: B023
        assert_close(v.numpy(), 0.71)


def test_checkpoint_of_a_bare_legacy_optimizer_raises(tmp_path):
    w, inner = tf.Variable(1.0), OLDER["legacy"](0.1, 0.9)
    inner.minimize(lambda: w * 1, [w])
    path = tf.train.Checkpoint(w=w, optimizer=inner).write(str(tmp_path / "c"))
    with pytest.raises(ValueError, match="inner_optimizer"):
        tf.train.Checkpoint(w=w, optimizer=ours(OLDER["legacy"](0.1, 0.9))).read(path)


def test_config_of_ours_and_of_the_stock_wrapper():
    optimizer = lossscale.LossScaleOptimizer(
        sgd(0.5)(), lossscale.FixedLossScale(8, skip_nonfinite=False), jit_compile=False, name="o"
    )
    copy = lossscale.LossScaleOptimizer.from_config(optimizer.get_config())
    assert (copy.name, copy.jit_compile, float(copy.learning_rate)) == ("o", False, 0.5)
    assert repr(copy.loss_scale) == "FixedLossScale(loss_scale=8.0, skip_nonfinite=False)"
    assert lossscale.LossScaleOptimizer.from_config(wrap_in_stock(sgd()()).get_config()).initial_scale == 64


def test_exported_training_step(tmp_path):
    module = tf.Module()
    module.w, module.optimizer = tf.Variable(1.0), ours(sgd()())
    module.step = tf.function(
        lambda g: module.optimizer.minimize(lambda: module.w * g, [module.w]), [tf.TensorSpec([])]
    )
    module.step(1.0)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(INF), loaded.step(1.0)
    assert_close(loaded.w.numpy(), 0.8)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "checkpoint", "optimizer.pickle"])
def test_stored_files_of_format_1(name):
    """Saved after the gradients inf, inf, 1."""
    path, model = STORED / "format_1" / name, compiled()
    if name == "model.keras":
        model = keras.saving.load_model(path)
    elif name == "model.weights.h5":
        model.load_weights(path)
    elif name == "checkpoint":
        create_checkpoint(model).read(str(path)).expect_partial()
    else:
        model.set_weights([np.array([[0.9]])])
        model.compile(pickle.loads(path.read_bytes()), "mae")
    optimizer = model.optimizer
    assert (float(optimizer.loss_scale()), int(optimizer.step_counter), int(optimizer.skipped_steps)) == (256, 1, 2)
    assert_close(train(model, 1.0, INF).get_weights(), [[[0.71]]])
    assert float(optimizer.loss_scale()) == 64  # The overflows that count towards hysteresis were kept too.
