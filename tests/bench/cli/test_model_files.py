"""What `numerics --model --data` rejects, and the forms of a file that it accepts."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from lossscale_bench.cli import model_files
from lossscale_bench.errors import UsageError
from lossscale_bench.worker.saved_model import SavedModel
from lossscale_bench.worker.steps import train_step
from tests.support.run_factory import run_cli

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = X[:, :2]


class PickleSentinel:
    """Leaves a file behind if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def save_model(*hidden_layers, loss="mse", name="m.keras"):
    model = keras.Sequential([keras.Input([4]), *hidden_layers, keras.layers.Dense(2)])
    if loss:
        model.compile("sgd", loss)
    model.save(name)


@pytest.fixture(autouse=True)
def good_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    np.savez("d.npz", x=X, y=Y)
    yield
    assert not Path("unpickled").exists()


def write_archive(name, **members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as file:
        for member, content in members.items():
            file.writestr(member, content)


def write_config(text):
    write_archive("m.keras", **{"config.json": text, "model.weights.h5": b""})


def write_header_only(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    write_archive("d.npz", **{"x.npy": header.getvalue(), "y.npy": header.getvalue()})


def truncate_file(name):
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])


REJECTED_BEFORE_LOADING = {
    "m.keras does not exist": lambda: Path("m.keras").unlink(),
    "m.keras is not a valid Keras 3 model file": lambda: truncate_file("m.keras"),
    "holds no config.json": lambda: Path("m.keras").write_bytes(Path("d.npz").read_bytes()),
    "holds no model.weights.h5": lambda: write_archive("m.keras", **{"config.json": "{}", "model.weights.npz": b""}),
    "pickled PyTorch module": lambda: write_config(json.dumps({"layers": [{"class_name": "TorchModuleWrapper"}]})),
    "does not know 'Unknown'. Name the module": lambda: save_model(Unknown()),
    "nested too deeply": lambda: write_config("[" * 10**6),
    "unpacks to 65 MiB, and the limit is 64 MiB": lambda: write_config(" " * 65 * 2**20),
    "d.npz is not a valid .npz file": lambda: Path("d.npz").write_bytes(pickle.dumps(PickleSentinel())),
    "Write one with np.savez": lambda: truncate_file("d.npz"),
    "no key x. It needs x, and y if the model has targets, but has: arr_0, arr_1": lambda: np.savez("d.npz", X, Y),
    "has sample_weight but no key y": lambda: np.savez("d.npz", x=X, sample_weight=np.ones(6)),
    "has both x and keys": lambda: np.savez("d.npz", x=X, y=Y, **{"x/a": X}),
    "holds Python objects": lambda: np.savez("d.npz", x=np.array([PickleSentinel()] * 6), y=Y),
    "must hold real numbers, but holds <U3": lambda: np.savez("d.npz", x=X, y=["cat"] * 6),
    "x has the shape (6, 4), y has the shape (5, 2)": lambda: np.savez("d.npz", x=X, y=Y[:5]),
    "sample_weight has the shape (5,)": lambda: np.savez("d.npz", x=X, y=Y, sample_weight=np.ones(5)),
    "x has the shape (0, 4)": lambda: np.savez("d.npz", x=X[:0], y=Y[:0]),
    "unpacks to 8,192 MiB, and the limit is 2,048 MiB": lambda: write_header_only((2**20, 2**10)),
}


@pytest.mark.parametrize("message", REJECTED_BEFORE_LOADING)
@pytest.mark.parametrize("command", ["numerics", "parity", "run"])
def test_rejected_before_anything_starts(command, message, capsys, monkeypatch):
    monkeypatch.delattr("lossscale_bench.runner.process.stream_events")
    REJECTED_BEFORE_LOADING[message]()
    assert run_cli(command, "--model=m.keras", "--data=d.npz", "--out=out") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--model=m.keras", "needs --data"),
        ("--data=d.npz", "goes with --model"),
        ("--model=m.keras --data=d.npz --task=drift", "not both"),
        ("--model=d.npz --data=m.keras", "takes a .keras file"),
        ("--model=m.keras --data=.", "is not a file"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, capsys):
    assert (run_cli("numerics", *flags.split()), message in capsys.readouterr().err) == (2, True)


def read_files(loss=None):
    model_files.check_model(Path("m.keras"))
    model_files.check_data(Path("d.npz"))
    return SavedModel("m.keras", "d.npz", loss, 4, []).check()


class Unknown(keras.Layer):
    def call(self, x):
        return x


def save_two_input_model():
    a, b = keras.Input([4], name="a"), keras.Input([4], name="b")
    model = keras.Model({"a": a, "b": b}, keras.layers.Dense(2)(a - b))
    model.compile("sgd", "mse")
    model.save("m.keras")


@keras.saving.register_keras_serializable("tests")
class CustomCompileModel(keras.Sequential):
    def compile(self):
        super().compile("sgd", "mse")


def save_model_with_custom_compile():
    model = CustomCompileModel([keras.Input([4]), keras.layers.Dense(2)])
    model.compile()
    model.save("m.keras")


def compute_loss(loaded):
    recorder = train_step.TrainStepRecorder(loaded.model, dry_run=True)
    with recorder.install():
        return float(recorder.run_step(tf.nest.map_structure(tf.constant, loaded.feed.data)).get_loss())


REJECTED_ON_LOADING = {
    "safe mode runs no code": lambda: save_model(keras.layers.Lambda(lambda x: x + 1)),
    "does not know 'Unknown'.*--import": lambda: save_model(Unknown()),
    "has no loss.*--loss=mse": lambda: save_model(loss=None),
    "Cannot load m.keras": lambda: write_config("{}"),
    "has no key y, which the loss of m.keras needs": lambda: np.savez("d.npz", x=X),
    "overrides compile. Also override get_compile_config": save_model_with_custom_compile,
    "Cannot read d.npz": lambda: write_header_only((6, 4)),
    r"has the shape \(N, 3\), and the model takes \(N, 4\)": lambda: np.savez("d.npz", x=X[:, :3], y=Y),
    r"y in d.npz has the shape \(N, 3\)": lambda: np.savez("d.npz", x=X, y=X[:, :3]),
    r"y in d.npz has the shape \(N, 1\)": lambda: np.savez("d.npz", x=X, y=X[:, :1]),  # Keras would broadcast it.
    "in 1 of its examples, first in row 5": lambda: np.savez("d.npz", x=np.where(X == 21, np.nan, X), y=Y),
    r"sample_weight in d.npz has the shape \(N, 4\)": lambda: np.savez("d.npz", x=X, y=Y, sample_weight=X),
    "first in row 2": lambda: np.savez("d.npz", x=X, y=Y, sample_weight=[1, 1, np.inf, 1, 1, 1]),
    "needs the keys x/a, x/b": save_two_input_model,
}


@pytest.mark.parametrize("message", REJECTED_ON_LOADING)
def test_rejected_on_loading(message):
    REJECTED_ON_LOADING[message]()
    with pytest.raises(UsageError, match=message):
        read_files()


@pytest.mark.parametrize("x", [X.astype(">f8"), X.astype(np.uint8), X.astype(np.float16), np.asfortranarray(X)])
def test_any_form_of_the_same_numbers_gives_the_same_loss(x):
    np.savez_compressed("d.npz", x=x, y=Y.astype(">i8"), notes=np.array([PickleSentinel()]))
    loaded = read_files().load_task("float32")
    kernel, bias = loaded.model.get_weights()
    expected = np.mean((X @ kernel + bias - Y) ** 2)
    assert compute_loss(loaded) == pytest.approx(expected, rel=1e-5)
    assert "keys notes were not used" in loaded.note


def test_sample_weights_count():
    np.savez("d.npz", x=X, y=Y, sample_weight=[0, 0, 0, 0, 0, 6])
    loaded = read_files().load_task("float32")
    kernel, bias = loaded.model.get_weights()
    expected = np.mean((X[5] @ kernel + bias - Y[5]) ** 2)
    assert compute_loss(loaded) == pytest.approx(expected, rel=1e-5)
    assert "not used" not in loaded.note


def test_a_wrong_label_far_into_the_data_is_named(capsys, no_workers):
    save_model(loss="sparse_categorical_crossentropy")
    np.savez("d.npz", x=X, y=[0, 1, 0, 1, 0, 7])
    assert (
        run_cli("numerics", "--model=m.keras", "--data=d.npz", "--batch_size=2", "--device_type=CPU", "--out=out") == 2
    )
    assert "even in float32: Received a label value of 7" in capsys.readouterr().err


def test_several_inputs_and_a_named_loss():
    save_two_input_model()
    np.savez("d.npz", y=Y, **{"x/b": X, "x/a": X})
    loaded = read_files("mae").load_task("float32")
    assert compute_loss(loaded) == pytest.approx(Y.mean())  # a - b is 0.
    with pytest.raises(UsageError, match="not the name of a Keras loss"):
        read_files("msee")


def test_a_model_is_timed_with_its_saved_optimizer_whatever_the_global_policy():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(7)
    model.save("m.keras")
    saved = read_files()
    keras.config.set_dtype_policy("mixed_float16")
    loaded = saved.load_for_timing("mixed_float16")
    assert (int(loaded.model.optimizer.iterations), loaded.model.layers[0].compute_dtype) == (7, "float16")
