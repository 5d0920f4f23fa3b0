import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from examples import gan_model
from tests.support import small_models
from tests.support.dtype_policies import use_policy
from tests.support.harness import NAN, dynamic, parametrize_harness, sgd
from tests.support.small_models import build_with_optimizer
from tests.support.stored_model import compiled, train


class InfiniteGradient(keras.layers.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * np.inf))(x)


def fit_with_monitor(harness, middle, x, initial_scale=16, **kwargs):
    with harness.scope():
        layers = [keras.layers.Dense(1, name="early"), middle(), keras.layers.Dense(1, name="late")]
        model = keras.Sequential([keras.Input([1]), *layers], name="m")
        model.compile(
            harness.create_wrapper(sgd(1e-3), dynamic(initial_scale)), "mse", jit_compile=harness.mode == "xla"
        )
    monitor = lossscale.LossScaleMonitor(every=4, patience=8, **kwargs)
    history = model.fit(x, np.ones_like(x), batch_size=2, shuffle=False, verbose=0, callbacks=[monitor])
    return monitor, history.history


@parametrize_harness(["one", "two"], ["function", "xla"])
def test_distinguishes_gradient_overflow_from_nan_input(harness, caplog):
    monitor, _ = fit_with_monitor(harness, InfiniteGradient, np.ones([60, 1]))
    assert "not finite for m/early/kernel, m/early/bias. The loss was finite" in monitor.diagnosis
    assert [r.message for r in caplog.records if r.name == "lossscale"] == [monitor.diagnosis]
    monitor, history = fit_with_monitor(harness, keras.layers.Identity, np.full([60, 1], NAN), 1, stop_when_stuck=True)
    assert "m/late/bias. The loss was already non-finite" in monitor.diagnosis
    assert history["skipped_steps"] == [8]


def test_tolerates_initial_skips_and_rare_nan_batches(harness, tmp_path):
    x = np.ones([600, 1])
    x[:8] = x[::50] = NAN
    monitor, history = fit_with_monitor(harness, keras.layers.Identity, x, 1, stop_when_stuck=True, log_dir=tmp_path)
    assert (monitor.diagnosis, history["skipped_steps"], history["loss_scale"]) == (None, [15], [1])
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    logged = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "skipped_steps"]
    assert (len(logged), logged[0], logged[-1]) == (75, (4, 4), (300, 15))


@pytest.mark.parametrize("early, cause", [(True, "already non-finite"), (False, "is unknown")])
@parametrize_harness(["one"], ["function"])
def test_stops_a_custom_loop(harness, early, cause):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), dynamic(1))
    step = tf.function(lambda factor: optimizer.minimize(lambda: w * factor, [w]), autograph=False)
    if not early:
        step(tf.constant(1.0))
    monitor = lossscale.LossScaleMonitor(optimizer, every=2, patience=4, stop_when_stuck=True)
    assert [(step(tf.constant(NAN)), monitor.step())[1] for _ in range(4)] == [False, False, False, True]
    assert cause in monitor.diagnosis


def test_second_fit_counts_losses_too():
    model, monitor = train(compiled(), 1.0), lossscale.LossScaleMonitor(patience=2)
    model.fit(np.full([4, 1], np.inf), np.ones([4, 1]), batch_size=1, verbose=0, callbacks=[monitor])
    assert "already non-finite" in monitor.diagnosis


def test_rejects_optimizer_without_loss_scaling():
    with pytest.raises(ValueError, match="SGD, which does not scale"):
        compiled(lambda inner: inner).fit(np.ones([1, 1]), np.ones([1, 1]), callbacks=[lossscale.LossScaleMonitor()])


def test_watches_the_optimizer_given_and_not_the_models():
    w, other = keras.Variable(1.0), lossscale.LossScaleOptimizer(keras.optimizers.SGD(), dynamic(16)())
    other.minimize(lambda: tf.sqrt(w - 1), [w])  # The loss is 0 and its gradient infinite.
    for model in (compiled(), compiled(lambda inner: inner)):
        monitor = lossscale.LossScaleMonitor(other)
        history = model.fit(np.ones([2, 1]), np.ones([2, 1]), verbose=0, callbacks=[monitor]).history
        assert (history["loss_scale"], history["skipped_steps"]) == ([8], [1])


@parametrize_harness(["one", "two"], ["function"])
def test_diagnoses_the_batch_given(harness):
    x = np.ones([24, 1])
    monitor, _ = fit_with_monitor(harness, lambda: InfiniteGradient(name="middle"), x, batch=(x[:2], x[:2]))
    assert (monitor.found.cause, monitor.found.layer.name) == ("backward", "middle")
    assert monitor.diagnosis.endswith(str(monitor.found))


def test_diagnoses_in_a_custom_loop_and_survives_errors():
    model, optimizer = compiled(), lossscale.LossScaleOptimizer(keras.optimizers.SGD())
    monitors = [
        lossscale.LossScaleMonitor(optimizer, every=1, patience=1, **kwargs)
        for kwargs in (
            {"model": model, "batch": ([[NAN]],), "loss": lambda _, outputs: outputs},
            {"model": model, "batch": (np.ones([1, 5]),)},
            {},
            {"model": model, "batch": ([[1.0]], [[1.0]], [NAN])},
        )
    ]
    w = keras.Variable(1.0)
    optimizer.minimize(lambda: w * NAN, [w])
    assert not any(monitor.step() for monitor in monitors)
    assert monitors[0].found.cause == "input"
    assert "sample_weight holds NaN" in monitors[3].found.answer
    assert "could not run on the batch given: ValueError" in monitors[1].diagnosis
    assert "lossscale.diagnose(model, x, y)" in monitors[2].diagnosis
    with pytest.raises(ValueError, match="pass model="):
        lossscale.LossScaleMonitor(optimizer, batch=(1,)).step()
    with pytest.raises(ValueError, match=r"tuple \(x, y\)"):
        lossscale.LossScaleMonitor(batch=np.ones([2, 1]))


@pytest.mark.parametrize("with_batch", [False, True])
def test_reports_update_fault_of_float16_weights(with_batch):
    model, x, y = build_with_optimizer(
        lossscale.LossScaleOptimizer(keras.optimizers.Adam(epsilon=1e-8), dynamic(1)()), "float16"
    )
    monitor = lossscale.LossScaleMonitor(every=1, patience=2, batch=(x, y, np.ones(16)) if with_batch else None)
    model.fit(x, y, batch_size=8, verbose=0, callbacks=[monitor])
    text = " ".join(monitor.diagnosis.split())
    assert ("update is at fault" in text, "epsilon=1e-4" in text, "backward" in text) == (True, True, False)


class GrowingModel(keras.Model):
    """Multiplies its features by a factor that grows with every step, and normalizes their squares."""

    def __init__(self):
        super().__init__()
        self.first = keras.layers.Dense(8, name="first")
        self.norm = small_models.FunctionLayer(small_models.normalize_rms, name="norm")
        self.square = small_models.FunctionLayer(tf.square, name="square")
        self.head = keras.layers.Dense(1, name="head")

    def call(self, inputs):
        features, factor = inputs
        return self.head(self.norm(self.square(self.first(features) * factor) / factor / factor))


def fit_growing_model(policy, monitor=None, **compile_arguments):
    """The factor reaches 1000 after 100 of 400 steps. Squares overflow float16 from a factor of about 100."""
    with use_policy(policy):
        model = GrowingModel()
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.Adam(0.01)), "mse", **compile_arguments)
    generator = np.random.default_rng(0)
    features = generator.normal(size=(400 * 16, 4)).astype(np.float32)
    y = np.tanh(features[:, :1] * features[:, 1:2]) + generator.normal(0, 0.3, (len(features), 1))
    factors = np.minimum(np.geomspace(1, 1000**4, len(features)), 1000)[:, None].astype(np.float32)
    model.fit((features, factors), y, batch_size=16, shuffle=False, verbose=0, callbacks=[monitor] if monitor else [])
    return model, np.mean(np.square(model.predict_on_batch((features, factors)) - y))


@pytest.fixture(scope="module")
def float32_loss():
    return fit_growing_model("float32")[1]


@pytest.mark.parametrize("compile_arguments", [{}, {"jit_compile": True}, {"steps_per_execution": 4}], ids=str)
def test_cures_an_overflow_that_begins_in_mid_training(compile_arguments, float32_loss, caplog):
    monitor = lossscale.LossScaleMonitor(cure=True, stop_when_stuck=True)
    model, loss = fit_growing_model("mixed_float16", monitor, **compile_arguments)
    skip_count = int(model.optimizer.skipped_steps)
    assert 20 <= skip_count < 60
    assert int(model.optimizer.iterations) == 400 - skip_count
    assert loss == pytest.approx(float32_loss, rel=0.05)
    assert (monitor.cures[0].before.name, model.head.compute_dtype) == ("square", "float16")
    assert str(monitor.cures[0]) in caplog.text


def test_keeps_a_series_for_each_wrapper_and_cures_a_gan():
    with use_policy("mixed_float16"):
        task = gan_model.task()
    model = task["model"]
    model.compile(*(lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.0), dynamic(scale)()) for scale in (8, 4)))
    hidden, head = model.generator.layers
    hidden.kernel.assign(hidden.kernel * 1e5)
    head.kernel.assign(head.kernel * 1e-5)
    monitor = lossscale.LossScaleMonitor(every=2, patience=4, cure=True)
    history = model.fit(task["data"], shuffle=False, verbose=0, callbacks=[monitor]).history
    assert [result.keep_float32 for result in monitor.cures] == [["generator/hidden", "generator/head"]]
    for name, scale in [("discriminator_optimizer", 8), ("generator_optimizer", 4)]:
        assert (history[f"{name}_loss_scale"], history[f"{name}_skipped_steps"]) == ([scale], [4])
        assert [record["step"] for record in monitor.history if record["optimizer"] == name] == list(range(2, 17, 2))


@parametrize_harness(["one", "two"], ["function"])
def test_diagnoses_a_skipped_batch_and_backs_off_if_no_cure_helps(harness, capsys):
    x = np.ones([200, 1])
    x[1::2] = NAN  # On two replicas, only the second gets one.
    monitor, history = fit_with_monitor(harness, keras.layers.Identity, x, cure=True)
    assert (monitor.found.cause, monitor.cures, history["skipped_steps"]) == ("input", [], [100])
    assert "On a skipped step's batch, diagnose says: The input is at fault" in monitor.diagnosis
    assert capsys.readouterr().err.count("running the batch") == 4 * harness.replicas  # After 8, 16, 32 and 64 skips.


def test_cure_in_a_custom_loop_needs_a_batch():
    monitor = lossscale.LossScaleMonitor(lossscale.LossScaleOptimizer(keras.optimizers.SGD()), cure=True)
    with pytest.raises(ValueError, match="cure=True needs a batch"):
        monitor.step()
