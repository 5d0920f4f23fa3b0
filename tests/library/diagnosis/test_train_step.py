"""`diagnose` and `cure` on models with their own `train_step`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import lossscale
from examples import distiller, gan_model, vae
from tests.support.dtype_policies import use_mixed_policy  # noqa: F401
from tests.support.harness import strategy_for
from tests.support.small_models import X, Y


def wrap_adam():
    return lossscale.LossScaleOptimizer(keras.optimizers.Adam(0.01))


def load_example(create_task):
    """Returns the model with wrapped optimizers, those optimizers, and one batch as `(x,)` or `(x, y)`."""
    task = create_task()
    model = task["model"]
    optimizers = [wrap_adam() for _ in range(2 if isinstance(model, gan_model.GAN) else 1)]
    model.compile(*optimizers)
    if isinstance(task["data"], tuple):
        return model, optimizers, [array[:32] for array in task["data"]]
    return model, optimizers, [next(iter(task["data"]))]


def read_state(model, optimizers):
    variables = [*model.variables, *model.metrics_variables, *(v for o in optimizers for v in o.variables)]
    return [variable.numpy().tolist() for variable in variables]


@pytest.mark.parametrize("example", [vae, gan_model, distiller], ids=lambda module: module.__name__)
def test_healthy_step_is_diagnosed_and_trains_as_if_it_had_not_been(example):
    def train(is_diagnosed):
        keras.utils.set_random_seed(0)
        model, optimizers, batch = load_example(example.task)
        for _ in range(2):  # Before and after the optimizers are built.
            if is_diagnosed:
                result = lossscale.cure(model, *batch)
                assert (result.keep_float32, result.diagnosis.cause) == ([], "none")
                assert [scale_range.optimizer for scale_range in result.diagnosis.scale_ranges] == optimizers
            model.train_step(keras.utils.pack_x_y_sample_weight(*batch))
        return read_state(model, optimizers)

    assert train(is_diagnosed=True) == train(is_diagnosed=False)


def test_cures_overflow_in_the_loss_of_a_vae(tmp_path):
    model, _, (x,) = load_example(vae.overflowing_task)
    assert np.isinf(model.train_step(x)["loss"])
    result = lossscale.cure(model, x)
    assert (result.before.cause, result.diagnosis.cause) == ("loss", "none")
    assert "first overflows in its Exp" in result.before.answer
    assert "encoder/log_variance" in result.keep_float32
    assert model.decoder.layers[-1].compute_dtype == "float16"
    model.save(tmp_path / "m.keras")
    losses = keras.saving.load_model(tmp_path / "m.keras").fit(x, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


def test_attributes_overflow_between_layers_to_the_step():
    model, _, (x,) = load_example(lambda: vae.task(initial_log_variance=24.0))
    diagnosis = lossscale.diagnose(model, x)
    assert (diagnosis.cause, diagnosis.layer) == ("forward", model)
    assert "the train_step of" in diagnosis.answer
    assert lossscale.cure(model, x).diagnosis.cause == "none"


@pytest.mark.parametrize("example, network", [(gan_model, "generator"), (distiller, "teacher")])
def test_cures_a_network_that_only_the_step_calls(example, network):
    model, optimizers, batch = load_example(example.task)
    hidden, head = getattr(model, network).layers
    hidden.kernel.assign(hidden.kernel * 1e5)
    head.kernel.assign(head.kernel * 1e-5)
    result = lossscale.cure(model, *batch)
    assert (result.before.layer, result.diagnosis.cause) == (hidden, "none")
    assert result.keep_float32 == [f"{network}/hidden", f"{network}/{head.name}"]
    for optimizer in optimizers:
        optimizer.reset_loss_scale(result.diagnosis.scales[0])
    model.train_step(keras.utils.pack_x_y_sample_weight(*batch))
    assert {int(optimizer.skipped_steps) for optimizer in optimizers} == {0}


class Regressor(keras.Model):
    """Its step is `take_step(self, compute_loss)`. The gradient of its output and of its weight is 3 for x = 1."""

    def __init__(self, take_step):
        super().__init__()
        self.dense = layers.Dense(1, None, False, "ones")
        self.take_step = take_step

    def train_step(self, data):
        x, _ = data
        self.take_step(self, lambda: 3 * tf.reduce_sum(tf.cast(self.dense(x), tf.float32)))
        return {}


def apply_scaled(model, compute_loss, optimizer=None):
    optimizer = optimizer or model.optimizer
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(compute_loss())
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))


def apply_clipped(model, compute_loss):
    with tf.GradientTape() as tape:
        loss = model.optimizer.scale_loss(compute_loss())
    gradients = model.optimizer.unscale(tape.gradient(loss, model.trainable_weights))
    model.optimizer.apply_unscaled(zip(tf.clip_by_global_norm(gradients, 1.0)[0], model.trainable_weights))


def apply_without_scaling(model, compute_loss):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def assign_with_scaling_tape(model, compute_loss):
    with lossscale.LossScaleGradientTape(model.tape_scale) as tape:
        loss = compute_loss()
    gradient = tape.gradient(loss, model.dense.kernel)
    if tape.finite:
        model.dense.kernel.assign_sub(gradient)
        model.dense.kernel.value.assign_sub(gradient)


STEPS = {
    "scale_loss": apply_scaled,
    "unscale": apply_clipped,
    "minimize": lambda model, compute_loss: model.optimizer.minimize(compute_loss, lambda: model.trainable_weights),
    "tf.function": tf.function(apply_scaled),
    "scaling tape and direct writes": assign_with_scaling_tape,
}


@pytest.mark.parametrize("name", STEPS)
def test_finds_the_scale_range_of_each_kind_of_step_without_updating(name):
    model = Regressor(STEPS[name])
    model.compile(wrap_adam())
    model.tape_scale = lossscale.DynamicLossScale()
    diagnosis = lossscale.diagnose(model, [[1.0]], [[0.0]])
    assert diagnosis.scales == (1, 2**14)  # 3 * 2**14 = 49152 fits float16, and twice that does not.
    assert (model.dense.kernel.numpy().item(), model.optimizer.built, float(model.tape_scale())) == (1, False, 2**15)


def test_does_not_update_an_optimizer_that_the_model_does_not_hold():
    optimizer = keras.optimizers.Adam()
    model = Regressor(lambda model, compute_loss: apply_scaled(model, compute_loss, optimizer))
    assert lossscale.diagnose(model, [[1.0]], [[0.0]]).scale_ranges[0].optimizer is optimizer
    assert (model.dense.kernel.numpy().item(), optimizer.built) == (1, False)


def test_diagnoses_a_step_before_compile():
    model = Regressor(apply_scaled)
    assert lossscale.diagnose(model, [[1.0]], [[0.0]]).scales == (1, 2**14)
    assert getattr(model, "optimizer", None) is None


@pytest.mark.parametrize("auto_scale_loss, cause", [(True, "update"), (False, "none")])
def test_reports_a_wrapper_whose_loss_is_not_scaled(auto_scale_loss, cause):
    model = Regressor(apply_without_scaling)
    model.compile("sgd", auto_scale_loss=auto_scale_loss)
    diagnosis = lossscale.diagnose(model, [[1.0]], [[0.0]])
    assert (diagnosis.cause, "never calls" in diagnosis.answer) == (cause, auto_scale_loss)


def test_says_when_the_step_did_not_run():
    model, _, (x, y) = load_example(distiller.task)
    assert "train_step was not checked" in lossscale.diagnose(model, x).answer
    assert "because loss= was given" in lossscale.diagnose(model, x, y[:, None], loss="mse").answer
    with pytest.raises(ValueError, match="values to unpack"):
        lossscale.diagnose(Regressor(apply_scaled), X)


def test_diagnoses_a_mirrored_model_inside_its_scope():
    with strategy_for("two").scope():
        model, optimizers, (x,) = load_example(vae.overflowing_task)
        state = read_state(model, optimizers)
        assert lossscale.cure(model, x).diagnosis.cause == "none"
    assert read_state(model, optimizers) == state


def test_runs_a_step_that_extends_the_default_one():
    class Extended(keras.Sequential):
        def train_step(self, data):
            x, y = data
            return super().train_step((x * 1e5, y))

    model = Extended([keras.Input([8]), layers.Dense(1, kernel_regularizer="l2")])
    model.compile("sgd", "mse", metrics=["mae"])
    assert lossscale.cure(model, X, Y).before.cause == "forward"
    assert {variable.numpy().item() for variable in model.metrics_variables} == {0}
