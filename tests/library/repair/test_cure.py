"""`cure`, what `keep_float32` takes, and that both persist."""

import json
import pickle
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import lossscale
from lossscale._policies.tree import get_paths
from tests.support import small_models
from tests.support.dtype_policies import use_mixed_policy  # noqa: F401
from tests.support.injected_faults import INJECTED_FAULTS
from tests.support.small_models import Block, FunctionLayer, X, Y, build_rescaling, build_sequential

register = keras.saving.register_keras_serializable("test_cure")


def get_compute_dtypes(model):
    """Of every layer that has code of its own."""
    return [
        layer.compute_dtype for layer in get_paths(model) if not isinstance(layer, keras.Sequential | keras.Function)
    ]


@register
class Norm(keras.Layer):
    def call(self, x):
        return small_models.normalize_rms(x)


@register
class Stage(keras.Layer):
    """Its sublayers take the global policy. Their values pass 256, so the norm's square overflows."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.up = build_rescaling(1000)
        self.norm = Norm()
        self.down = layers.Dense(8)

    def call(self, x):
        return self.down(self.norm(self.up(x)))


@register
class LateStage(keras.Layer):
    def build(self, shape):
        self.inner = keras.Sequential([Stage()])
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


@register
class ConfigWithoutPolicy(Norm):
    def __init__(self, **_):
        super().__init__()

    def get_config(self):
        return {}


@register
class StagedModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stages = [Stage(), LateStage()]

    def call(self, x):
        return self.stages[1](self.stages[0](x))


@register
class FunctionalSubclass(keras.Model):
    def __init__(self, units=1, **_):
        x = keras.Input([8])
        super().__init__(x, layers.Dense(units)(Norm()(build_rescaling(1000)(x))))


@pytest.mark.parametrize(
    "name, kept",
    [
        ("overflow that tanh hides", ["faulty", "Activation#0"]),  # The layer that takes 6e4 x must not narrow it.
        ("nested", ["Sequential#0/Block#0/Sequential#0/faulty"]),
        ("in a block's own code", ["faulty"]),
        ("mixed dtypes", ["faulty"]),
        ("underflow", ["Rescaling"]),
        ("square in the loss", ["last"]),
        ("steep gradient", ["Dense#0", "faulty"]),
        ("x too large, no Input", ["Dense#0"]),
        ("an operation without a float16 kernel", ["faulty"]),
        ("one variance of 150 overflows", ["faulty"]),
        ("targets near 600 that differ by 0.01", ["faulty"]),
        ("a mean of 320x320 pixels", ["faulty"]),
    ],
)
def test_keeps_minimal_layers(name, kept):
    model, x, y = INJECTED_FAULTS[name][2]()
    result = lossscale.cure(model, x, y)
    assert (result.keep_float32, result.before.cause, result.diagnosis.cause) == (
        kept,
        INJECTED_FAULTS[name][0],
        "none",
    )
    assert result.error < 0.01
    assert lossscale.diagnose(model, x, y).cause == "none"


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "NaN in x",
        "ids as floats",
        "in float32 too",
        "an infinite moving mean",
        "an epsilon of 0",
        "a gradient that is clipped",
    ],
)
def test_changes_nothing_in_a_healthy_model_or_where_no_layer_helps(name):
    model, x, y = INJECTED_FAULTS[name][2]()
    before = model.layers[0].autocast, model.autocast, [(type(la), la.dtype_policy.name) for la in get_paths(model)]
    result = lossscale.cure(model, x, y)
    assert before == (
        model.layers[0].autocast,
        model.autocast,
        [(type(la), la.dtype_policy.name) for la in get_paths(model)],
    )
    assert (result.keep_float32, result.diagnosis.cause, result.float16_share) == ([], INJECTED_FAULTS[name][0], 1)
    assert str(result).startswith("Nothing was changed")
    assert str(result).endswith(str(result.diagnosis))


def test_changes_nothing_if_every_trial_fails_or_it_is_interrupted():
    def fail_unless_float32(x):
        if interrupted and x.dtype == tf.float32 and model.layers[1].compute_dtype == "float16":
            raise KeyboardInterrupt("interrupted")
        return x * (np.inf if keras.config.dtype_policy().name != "float32" else 1)

    interrupted = False
    model, x, y = build_sequential(FunctionLayer(fail_unless_float32), layers.Dense(8), first=False)
    assert lossscale.cure(model, x, y).keep_float32 == []
    interrupted = True
    with pytest.raises(KeyboardInterrupt, match="interrupted"):
        lossscale.cure(model, x, y)
    assert set(get_compute_dtypes(model)) == {"float16"}


def test_saturated_head_learns_once_cured():
    model, x, y = INJECTED_FAULTS["a softmax that rounds to 0"][2]()
    model.compile(keras.optimizers.SGD(1.0), small_models.SPARSE_LOSS, auto_scale_loss=False, run_eagerly=True)
    assert model.fit(x, y, epochs=2, verbose=0).history["loss"] == pytest.approx([-np.log(1e-7)] * 2, rel=1e-3)
    assert lossscale.cure(model, x, y).keep_float32 == ["faulty"]
    losses = model.fit(x, y, epochs=2, verbose=0).history["loss"]
    assert (losses[0], losses[1] < 29) == (pytest.approx(30), True)


def test_a_class_is_cured_in_one_round_and_the_list_fits_a_second_build(capsys):
    def build_model():
        return build_sequential(*(Stage() for _ in range(4)), Norm(), first=False)  # The last norm gets small values.

    model, x, y = build_model()
    result = lossscale.cure(model, x, y)
    assert (result.keep_float32, result.float16_share) == (["Norm"], 1)
    assert capsys.readouterr().err.count("round") == 2
    assert "Norm (5 Norm layers): it overflows inside" in str(result)
    second = build_model()[0]
    lossscale.set_policy(second, "mixed_float16", keep_float32=json.loads(json.dumps(result.keep_float32)))
    assert get_compute_dtypes(second) == get_compute_dtypes(model)


class MaskedAttention(keras.Layer):
    def __init__(self):
        super().__init__(name="attention")
        self.dense = layers.Dense(8)

    def call(self, x):
        mask = small_models.multiply_mask_constant(tf.zeros_like(x))
        return tf.nn.softmax((scores := self.dense(x)) + tf.cast(mask, scores.dtype))


def test_keeps_own_code_without_sublayers():
    model, x, y = build_sequential(MaskedAttention(), first=False)
    result = lossscale.cure(model, x, y)
    assert (result.keep_float32, result.float16_share) == (["attention/."], 1)
    assert get_compute_dtypes(model) == ["float32", "float16", "float16"]


def test_adds_headroom_only_to_a_failing_model():
    def get_kept_layers(*middle):
        model, x, _ = build_sequential(
            *middle, build_rescaling(4e4, "up"), build_rescaling(1e-4, "down"), x=np.ones([2, 8]), first=False
        )
        return lossscale.cure(model, x).keep_float32

    assert get_kept_layers() == []
    assert get_kept_layers(build_rescaling(1000), FunctionLayer(small_models.normalize_rms)) == ["faulty", "up", "down"]


@pytest.mark.parametrize(
    "keep, expected",
    [
        ([Norm], {"a/norm", "b/norm"}),
        (layers.Dense, {"a/down", "b/down"}),
        (["Norm"], {"a/norm", "b/norm"}),
        (["*/up", "b/Dense#0"], {"a/up", "b/up", "b/down"}),
        (["*/a"], {"a", "a/up", "a/norm", "a/down"}),
        (["Stage/."], {"a", "b"}),
    ],
)
def test_keep_float32_takes_classes_patterns_and_child_keys(keep, expected):
    stages = [Stage(name=name) for name in "ab"]
    for stage in stages:
        stage.up.name, stage.norm.name, stage.down.name = "up", "norm", "down"
    lossscale.set_policy(model := keras.Sequential(stages), "mixed_float16", keep_float32=keep)
    assert {path for layer, path in get_paths(model).items() if layer.compute_dtype == "float32"} == expected


def test_rejects_entries_without_a_match():
    model = build_sequential()[0]
    for entry, error, message in [
        (Norm, ValueError, "no layer of the class Norm"),
        ("*/norm", ValueError, "no layer named"),
        (3, TypeError, "got 3"),
        (int, TypeError, "got <class 'int'>"),
    ]:
        with pytest.raises(error, match=message):
            lossscale.set_policy(model, "float32", keep_float32=[entry])
    assert set(get_compute_dtypes(model)) == {"float16"}


def build_kept_query():
    x = keras.Input([8])
    tokens = layers.Reshape([2, 4])(x)
    model = keras.Model(x, layers.MultiHeadAttention(1, 2)(tokens, tokens))
    lossscale.set_policy(model, "mixed_float16", keep_float32=["*/query"])
    return model, X


def apply_cure(model, x=X):
    assert lossscale.cure(model, x).keep_float32
    return model, x


def build_in_float32():
    keras.config.set_dtype_policy("float32")
    model = keras.Sequential([keras.Input([8]), Stage()])
    lossscale.set_policy(model, "mixed_float16", keep_float32=[Norm])
    return model, X


PERSISTENCE_CASES = {
    "composite layers": lambda: apply_cure(keras.Sequential([keras.Input([8]), Stage(), LateStage()])),
    "subclassed model": lambda: apply_cure(StagedModel()),
    "functional subclass": lambda: apply_cure(FunctionalSubclass()),
    "a config without the policy": lambda: apply_cure(
        keras.Sequential([keras.Input([8]), build_rescaling(1000), ConfigWithoutPolicy()])
    ),
    "a first layer": lambda: apply_cure(keras.Sequential([build_rescaling(1e-6), layers.Dense(1)]), X * 1e6),
    "a part of one of Keras's layers": build_kept_query,
    "built in float32": build_in_float32,
}


@pytest.mark.parametrize("name", PERSISTENCE_CASES)
def test_survives_saving_and_cloning_under_any_global_policy(name, tmp_path):
    model, x = PERSISTENCE_CASES[name]()
    expected = get_compute_dtypes(model), model(x).numpy().tolist()
    for policy in ("float32", "mixed_float16"):  # The second time it is the clone that is saved.
        keras.config.set_dtype_policy(policy)
        model.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras", compile=False)
        assert (get_compute_dtypes(loaded), loaded(x).numpy().tolist()) == expected
        model = keras.models.clone_model(loaded)
        model.set_weights(loaded.get_weights())
        assert (get_compute_dtypes(model), model(x).numpy().tolist()) == expected


def test_survives_export_and_pickling(tmp_path):
    model, x = apply_cure(StagedModel())
    model.export(str(tmp_path))
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(tf.cast(x, served.serve.input_signature[0].dtype)), model(x), atol=0.01)
    assert get_compute_dtypes(pickle.loads(pickle.dumps(model))) == get_compute_dtypes(model)


def test_a_file_needs_lossscale_only_where_keras_would_lose_a_policy(tmp_path, monkeypatch):
    def needs_lossscale(model):
        model.save(tmp_path / "m.keras")
        return b"lossscale>" in zipfile.ZipFile(tmp_path / "m.keras").read("config.json")

    plain = keras.Sequential([keras.Input([2, 8]), build_rescaling(1000), Norm(), layers.GRU(1)])
    assert not needs_lossscale(apply_cure(plain, X.reshape(8, 2, 8))[0])
    model = apply_cure(StagedModel())[0]
    assert needs_lossscale(model)
    with monkeypatch.context() as patch:
        patch.delitem(keras.saving.get_custom_objects(), "lossscale>WithPolicies")
        with pytest.raises(TypeError, match="lossscale>WithPolicies"):
            keras.saving.load_model(tmp_path / "m.keras")
    lossscale.set_policy(model, "float32")
    assert (needs_lossscale(model), type(model)) == (False, StagedModel)


def test_set_policy_takes_names_and_paths():
    keras.config.set_dtype_policy("float32")
    inner = [layers.Dense(8, name="inner") for _ in range(3)]
    model, x, y = build_sequential(*(Block(layer, name=name) for layer, name in zip(inner, "abc")))
    assert model.predict_on_batch(x).dtype == np.float32
    lossscale.set_policy(model, "mixed_float16", keep_float32=["a", "b/inner"])
    assert [layer.compute_dtype for layer in inner] == ["float32", "float32", "float16"]
    assert model.predict_on_batch(x).dtype == np.float16
    assert "c/inner" in [layer.name for layer in lossscale.diagnose(model, x, y).layers]
    lossscale.set_policy(model, "mixed_bfloat16")
    assert [layer.compute_dtype for layer in inner] == ["float32", "float32", "bfloat16"]
    with pytest.raises(ValueError, match="no layer named 'd'"):
        lossscale.set_policy(model, "mixed_float16", keep_float32=["d"])
    with pytest.raises(ValueError, match="policy must be"):
        lossscale.set_policy(model, "float16")


@pytest.mark.parametrize("name", ["a variance that does not fit", "a given variance that does not fit"])
def test_statistics_follow_the_policy(name, tmp_path):
    model, x, y = INJECTED_FAULTS[name][2]()
    lossscale.diagnose(model, x, y)
    assert np.isinf(model.get_layer("faulty").variance).all()
    lossscale.set_policy(model, "mixed_float16", keep_float32=["faulty"])
    model.save(tmp_path / "m.keras")
    for kept_model in (model, keras.saving.load_model(tmp_path / "m.keras")):
        assert np.std(kept_model.get_layer("faulty")(small_models.X * 1000)) == pytest.approx(1, rel=0.1)


def test_kept_first_layer_receives_float32_input():
    model = small_models.build_without_input(build_rescaling(1e-6, "first"))
    assert lossscale.diagnose(model, X * 1e6, Y).cause == "input"
    lossscale.set_policy(model, "mixed_float16", keep_float32=["first"])
    assert lossscale.diagnose(model, X * 1e6, Y).cause == "none"


@pytest.mark.parametrize("is_stock", [False, True])
def test_resets_a_scale_that_has_fallen(is_stock):
    """The gradient is 1.5 * 2**-30, so scales from 2**11 work."""
    model = keras.Sequential([keras.Input([1]), layers.Dense(1, None, False, "ones")])
    wrapper_class = keras.optimizers.LossScaleOptimizer if is_stock else lossscale.LossScaleOptimizer
    model.compile(wrapper_class(keras.optimizers.SGD()), lambda y, outputs: 1.5 * 2**-30 * outputs)
    model.optimizer.build(model.trainable_weights)
    model.optimizer.dynamic_scale.assign(1.0)
    result = lossscale.cure(model, [[1.0]], [[0.0]])
    assert ("The current scale, 1, is too low" in result.before.answer, "No fault" in result.before.answer) == (1, 0)
    assert (result.scale_resets, model.optimizer.dynamic_scale.numpy()) == ([(1, 2**15)], 2**15)
    assert result.diagnosis.answer.startswith("No fault on this batch. Scales from 2**11 to 2**24 work.")
    model.optimizer.dynamic_scale.assign(2.0**12)
    assert lossscale.cure(model, [[1.0]], [[0.0]]).scale_resets == []


def test_cure_resets_the_scale_no_higher_than_works():
    model, x, y = build_sequential(*small_models.build_hidden_overflow(), y=Y + 100)
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.optimizer.reset_loss_scale(1.0)
    result = lossscale.cure(model, x, y)
    assert 1 < float(model.optimizer.loss_scale()) == result.diagnosis.scales[1] < 2**15


@pytest.mark.parametrize("name", ["composite layers", "subclassed model", "a first layer"])
def test_weights_file_restores_the_cure_in_a_new_build(name, tmp_path, monkeypatch):
    model, x = PERSISTENCE_CASES[name]()
    model.save_weights(tmp_path / "m.weights.h5")
    monkeypatch.setitem(globals(), "apply_cure", lambda model, x=X: (model, x))
    for path in ("m.weights.h5", "again.weights.h5"):  # The second file is saved by the first new build.
        new_model = PERSISTENCE_CASES[name]()[0]
        new_model.predict_on_batch(x)
        assert get_compute_dtypes(new_model) != get_compute_dtypes(model)
        new_model.load_weights(tmp_path / path)
        assert get_compute_dtypes(new_model) == get_compute_dtypes(model)
        np.testing.assert_allclose(new_model.predict_on_batch(x), model(x), atol=0.01, equal_nan=False)
        new_model.save_weights(tmp_path / "again.weights.h5")


def test_weights_file_is_plain_unless_cured_and_loads_without_lossscale(tmp_path, monkeypatch):
    def list_entries(model):
        model.save_weights(tmp_path / "m.weights.h5")
        with h5py.File(tmp_path / "m.weights.h5") as file:
            names = []
            file.visit(names.append)
        return set(names)

    def build_model():
        stack = [build_rescaling(1000), Norm(), layers.Dense(1, dtype="float32")]
        return keras.Sequential([keras.Input([8]), *stack])

    with monkeypatch.context() as patch:
        patch.delattr(keras.Model, "lossscale_policies")
        plain_entries = list_entries(build_model())
    model = build_model()
    assert list_entries(model) == plain_entries
    assert {name.partition("/")[0] for name in list_entries(apply_cure(model)[0]) - plain_entries} == {
        "lossscale_policies"
    }
    monkeypatch.delattr(keras.Model, "lossscale_policies")
    new_model = build_model()
    new_model.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(new_model.get_weights()[0], model.get_weights()[0])


def test_cure_of_a_sublayer_is_saved_with_its_parent(tmp_path):
    model = StagedModel()
    model(X)
    assert lossscale.cure(model.stages[0], X).keep_float32 == ["Norm#0"]
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.stages[0].norm.compute_dtype, get_compute_dtypes(loaded)) == ("float32", get_compute_dtypes(model))


def test_cure_of_an_inner_model_retraces_its_callers():
    stack = [build_rescaling(1000), FunctionLayer(tf.square), layers.LayerNormalization()]
    inner = keras.Sequential([keras.Input([8]), *stack])
    outer = keras.Sequential([keras.Input([8]), inner, layers.Dense(1)])
    traced_call = tf.function(outer, autograph=False)
    assert (np.isnan(outer.predict_on_batch(X)).any(), np.isnan(traced_call(X)).any()) == (True, True)
    lossscale.cure(inner, X)
    assert (np.isfinite(outer.predict_on_batch(X)).sum(), np.isfinite(traced_call(X)).sum()) == (16, 16)


def test_kept_first_layer_can_be_quantized(tmp_path):
    keras.config.set_dtype_policy("float32")
    model = keras.Sequential([keras.Input([8]), layers.Dense(8, name="first"), layers.Dense(1)])
    lossscale.set_policy(model, "mixed_bfloat16", keep_float32=["first"])
    model.quantize("int8")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [layer.quantization_mode for layer in model.layers + loaded.layers] == ["int8"] * 4
    np.testing.assert_array_equal(loaded(X), model(X))


@pytest.mark.skipif(keras.__version__.startswith("3.6."), reason="the file's layer configs need a newer Keras")
def test_opens_policies_stored_by_an_earlier_release():
    model = keras.saving.load_model(Path(__file__).with_name("policies_61731a8.keras"))
    dtypes = {path: layer.compute_dtype for layer, path in get_paths(model).items() if path}
    assert dtypes == {"first": "float32", "outer": "float16", "outer/inner": "float32"}
