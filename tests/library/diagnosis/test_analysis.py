import concurrent.futures
import random
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import lossscale
from lossscale._diagnosis import backward
from tests.support import small_models
from tests.support.dtype_policies import use_mixed_policy  # noqa: F401
from tests.support.injected_faults import INJECTED_FAULTS
from tests.support.small_models import FunctionLayer, X, Y, build_rescaling, build_sequential


def get_cause_and_layer(diagnosis):
    return diagnosis.cause, diagnosis.layer and diagnosis.layer.name


@pytest.mark.parametrize("name", INJECTED_FAULTS)
def test_reports_cause_and_layer(name):
    cause, layer, build_case = INJECTED_FAULTS[name]
    diagnosis = lossscale.diagnose(*build_case())
    assert get_cause_and_layer(diagnosis) == (cause, layer), diagnosis
    assert layer is None or repr(layer) in str(diagnosis)
    assert (diagnosis.scales is not None) == (cause == "none")
    assert len(str(diagnosis).splitlines()) <= 8
    assert "does not run in float32" not in diagnosis.answer


def build_linear(dtype=None):
    """w x, with w = 1. For x = 1, the gradient of the output and of w are both what the loss multiplies by."""
    return keras.Sequential([keras.Input([1]), layers.Dense(1, None, False, "ones", name="w", dtype=dtype)])


def build_linear_loss(factor):
    return lambda _, outputs: factor * tf.cast(outputs, tf.float32)


@pytest.mark.parametrize(
    "gradient, scales",
    [
        (3.0, (1, 2**14)),  # 3 * 2**14 = 49152 fits, and twice that does not.
        (1.5 * 2**-30, (2**11, 2**24)),  # Rounding by 2**-24 / sqrt(12) is 0.6% of 1.5 * 2**-19, and 1.2% of half.
    ],
)
def test_reports_scale_range(gradient, scales):
    diagnosis = lossscale.diagnose(build_linear(), [[1.0]], loss=build_linear_loss(gradient))
    assert diagnosis.scales == scales
    assert f"from 2**{int(np.log2(scales[0]))} to 2**{int(np.log2(scales[1]))} work" in diagnosis.answer


def test_uses_the_optimizers_scale_limits():
    def diagnose_with(scale):
        model = build_linear()
        model.compile(lossscale.LossScaleOptimizer(keras.optimizers.SGD(), scale))
        return lossscale.diagnose(model, [[1.0]], loss=build_linear_loss(2.0**18))

    diagnosis = diagnose_with("dynamic")
    assert (get_cause_and_layer(diagnosis), "finite at 2**-3" in diagnosis.answer) == (("backward", "w"), True)
    assert diagnose_with(lossscale.DynamicLossScale(min_scale=2**-5)).scales == (2**-5, 2**-3)
    model = build_linear()
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.SGD(), lossscale.FixedLossScale(2**15)))
    assert "fixed scale, 32768, is outside" in lossscale.diagnose(model, [[1.0]], loss=build_linear_loss(3.0)).answer


@pytest.mark.parametrize("guess", [-9, 0, 3, 7, 8, 24, 99])
def test_finds_highest_exponent_from_any_guess(guess):
    for edge in range(-1, 26):
        assert backward.find_highest_exponent(edge.__ge__, guess, 0, 24) == (None if edge < 0 else min(edge, 24))


def test_reports_layer_ranges():
    x = [[2.0**-30], [0.0], [0.75], [-300.0], [1.0]]
    diagnosis = lossscale.diagnose(build_linear(), x, loss=build_linear_loss(5 * 2.0**-28))
    assert diagnosis.layers[0] == lossscale.diagnosis.LayerRange("w", "float16", 2**-30, 300, 0.25, 2**-28, 1, 0)
    assert diagnosis.table().splitlines()[1].split() == [
        "w",
        "float16",
        "9.3e-10",
        "300",
        "25.0%",
        "3.73e-09",
        "100.0%",
        "0.0%",
    ]


@pytest.mark.parametrize("loss", [None, "mae", "MeanAbsoluteError", lambda y, outputs: tf.cast(outputs, tf.float32)])
def test_applies_sample_weights(loss):
    model = build_linear()
    model.compile("sgd", "mae")
    diagnosis = lossscale.diagnose(model, [[1.0], [1.0]], [[0.0], [0.0]], loss=loss, sample_weight=[0.0, 6.0])
    assert diagnosis.scales == (1, 2**14)  # The gradient is (0 + 6) / 2.


def test_checks_update_with_a_copy_of_the_slots():
    model, x, y = small_models.build_with_optimizer(keras.optimizers.Adam(epsilon=1e-8), "float16")
    assert "epsilon of 1e-08 is lost" in lossscale.diagnose(model, x, y).answer
    assert not model.optimizer.built
    model.optimizer.build(model.trainable_weights)
    slots = [v for v in model.optimizer.variables if "velocity" in v.path]
    for slot in slots:
        slot.assign(np.ones(slot.shape))
    assert lossscale.diagnose(model, x, y).cause == "none"  # No velocity is 0 now.
    assert (int(model.optimizer.iterations), {value for v in slots for value in v.numpy().flat}) == (0, {1})


def test_loss_is_optional_and_can_be_named():
    model, x, y = build_sequential(FunctionLayer(small_models.build_steep_identity(1e4)))
    assert "were not checked" in lossscale.diagnose(model, x).answer
    assert lossscale.diagnose(model, x.tolist(), y, loss="mae").cause == "backward"
    assert lossscale.diagnose(build_sequential(*small_models.build_hidden_overflow())[0], x).cause == "forward"


@pytest.mark.parametrize("policy, cause", [("float32", "none"), ("mixed_bfloat16", "none"), ("float16", "forward")])
def test_supports_other_policies(policy, cause):
    keras.config.set_dtype_policy(policy)
    assert lossscale.diagnose(*build_sequential(*small_models.build_hidden_overflow())).cause == cause


def test_reports_overflow_without_a_float32_reference():
    diagnosis = lossscale.diagnose(*build_sequential(FunctionLayer(lambda x: x * tf.constant(6e4, tf.float16))))
    assert (get_cause_and_layer(diagnosis), "does not run in float32" in diagnosis.answer) == (
        ("forward", "faulty"),
        True,
    )


class StatefulLayer(keras.Layer):
    """Changes every kind of state that a layer can reach, and fails in the call that it is told to."""

    def __init__(self, failing_call):
        super().__init__()
        self.calls = 0
        self.failing_call = failing_call
        self.count = tf.Variable(0, trainable=False)
        self.generator = tf.random.Generator.from_seed(1)
        self.mean = keras.metrics.Mean()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.count.assign_add(1)
        self.mean.update_state(x)
        noise = self.generator.normal([]) + tf.random.normal([]) + keras.random.normal([])
        noise += tf.random.get_global_generator().normal([]) + random.random() + np.random.rand()
        self.calls += 1
        if self.calls == self.failing_call:
            raise KeyboardInterrupt("interrupted")
        return x + tf.cast(noise, x.dtype)


@pytest.mark.parametrize("failing_call", [None, 1, 2, 3])
def test_restores_all_state(failing_call):
    def run_scenario(is_diagnosed):
        keras.backend.clear_session(free_memory=False)
        keras.config.set_dtype_policy("mixed_float16")
        keras.utils.set_random_seed(1)
        tf.random.get_global_generator().reset_from_seed(1)
        stateful = StatefulLayer(None)
        model, x, y = build_sequential(layers.BatchNormalization(), layers.Dropout(0.5), stateful)
        model(x, training=True)
        stateful.calls = 0
        stateful.failing_call = failing_call
        if is_diagnosed and failing_call:
            with pytest.raises(KeyboardInterrupt, match="interrupted"):
                lossscale.diagnose(model, x, y)
        elif is_diagnosed:
            assert lossscale.diagnose(model, x, y).cause == "none"
        stateful.failing_call = None
        assert not any("call" in vars(layer) for layer in [model, *model.layers])
        variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables, stateful.count]
        policies = [keras.config.dtype_policy().name, *(layer.dtype_policy.name for layer in model.layers)]
        settings = policies, tf.config.functions_run_eagerly(), model.optimizer.built
        return settings, [v.numpy().tolist() for v in variables], model(x, training=True).numpy().tolist()

    assert run_scenario(True) == run_scenario(False)


def test_metrics_of_several_outputs_stay_at_zero():
    inputs = keras.Input([8])
    model = keras.Model(inputs, {name: layers.Dense(1, name=name)(inputs) for name in "ab"})
    model.compile("sgd", {"a": "mse", "b": "mae"})
    assert lossscale.diagnose(model, X, {"a": Y, "b": Y}).scales is not None
    assert not any(v.numpy().any() for v in model.metrics_variables)
    diagnosis = lossscale.diagnose(model, X, {"a": Y, "b": small_models.replace_element(Y, np.nan)})
    assert "y['b'] holds NaN or infinity in 1 of 16 values, the first at [3, 0]" in diagnosis.answer


def test_rejects_invalid_arguments():
    model, x, y = build_sequential()
    with pytest.raises(TypeError, match="Keras 3 model or layer, got builtins"):
        lossscale.diagnose(len, x)
    with pytest.raises(TypeError, match="one batch"):
        lossscale.diagnose(model, tf.data.Dataset.from_tensors((x, y)))
    with pytest.raises(ValueError, match="no examples"):
        lossscale.diagnose(model, x[:0], y[:0])
    with pytest.raises(ValueError, match=r"\(16, 5\)"):
        lossscale.diagnose(model, x[:, :5], y)
    with pytest.raises(TypeError, match="loss must be a function"):
        lossscale.diagnose(model, x, y, loss=3)
    with pytest.raises(ValueError, match="one loss for each weight"):
        lossscale.diagnose(model, x, y, loss=lambda _, outputs: tf.reduce_sum(outputs), sample_weight=y)
    with pytest.raises(RuntimeError, match="eager code"):
        tf.function(lambda: lossscale.diagnose(model, x, y), autograph=False)()


def test_mentions_mask_constant_only_if_present():
    masked, plain = (
        lossscale.diagnose(*INJECTED_FAULTS[name][2]()).answer for name in ("0 times a mask's constant", "overflow")
    )
    assert ("-1e9" in masked, "-1e9" in plain, "values reach" in plain) == (True, False, True)


def test_float32_model_loaded_under_a_mixed_policy_can_be_made_mixed(tmp_path):
    build_linear("float32").save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    lossscale.set_policy(model, "mixed_float16")
    assert model.layers[0].compute_dtype == "float16"


def test_float32_pass_is_not_narrowed_by_a_nested_models_own_input():
    model, x, y = build_sequential(build_rescaling(6e4, "faulty"), keras.Sequential([build_rescaling(1e-4, "after")]))
    ranges = {layer.name: layer.largest for layer in lossscale.diagnose(model, x, y).layers}
    assert ranges["faulty"] > 65504
    assert ranges["after"] == pytest.approx(ranges["faulty"] * 1e-4)
    assert model.layers[2].inputs[0].dtype == "float16"


def test_does_not_modify_policy_map():
    policies = keras.dtype_policies.DTypePolicyMap("mixed_float16")
    model = build_linear(policies)
    assert lossscale.diagnose(model, [[1.0]], loss=build_linear_loss(3.0)).scales == (1, 2**14)
    assert (model.layers[0].dtype_policy is policies, len(policies)) == (True, 0)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer")
@pytest.mark.parametrize("epsilon, expected", [(1e-8, ("update", "faulty")), (1e-3, ("none", None))])
def test_checks_each_delegate_of_a_multi_optimizer(epsilon, expected):
    sgd = keras.optimizers.SGD()
    adam = keras.optimizers.Adam(epsilon=epsilon)
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: adam if variable.name == "kernel" else sgd)
    diagnosis = lossscale.diagnose(*small_models.build_with_optimizer(optimizer, "float16"))
    assert get_cause_and_layer(diagnosis) == expected
    assert "could not be copied" not in diagnosis.answer


def test_concurrent_calls_leave_other_threads_and_classes_unchanged():
    def get_callables():
        classes = (type(tf.function(len)), tf.GradientTape, keras.optimizers.Optimizer)
        return [dict(vars(instrumented)) for instrumented in classes]

    def pause_pass(x):
        if threading.current_thread() is not threading.main_thread():
            is_paused.set()
            assert may_continue.wait(60)
        return x

    is_paused = threading.Event()
    may_continue = threading.Event()
    cases = [build_sequential(FunctionLayer(pause_pass)) for _ in range(2)]
    callables = get_callables()
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(lossscale.diagnose, *case) for case in (*cases, cases[0])]
        assert is_paused.wait(60)
        ran_eagerly = tf.function(lambda: tf.constant(tf.executing_eagerly()), autograph=False)()
        may_continue.set()
        assert [future.result().cause for future in futures] == ["none"] * 3
    assert (bool(ran_eagerly), tf.config.functions_run_eagerly()) == (False, False)
    assert get_callables() == callables
    assert {layer.compute_dtype for model, _, _ in cases for layer in model.layers} == {"float16"}
