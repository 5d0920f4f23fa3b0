"""A user's `.keras` and `.npz` files as a task. Nothing is unpickled, and Keras's safe mode stays on."""

import importlib
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.errors import UsageError
from lossscale_bench.worker import model_tree, release, task
from lossscale_bench.worker.steps import train_step


class SavedModel:
    """Reads the files, which `cli.model_files` has validated separately. `check` validates them together."""

    def __init__(
        self,
        model: str,
        data: str,
        loss: str | None,
        batch_size: int,
        imports: Sequence[str],
        keep_float32: Sequence[str] = (),
    ) -> None:
        self.path = Path(model)
        self.name = self.path.stem
        self._loss = loss
        self._batch_size = batch_size
        self._imports = imports
        self._keep_float32 = list(keep_float32)
        self._data_name = Path(data).name
        for module in imports:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise UsageError(f"Cannot import {module}: {get_root_cause(error)}") from error
        self._data, unused_keys = _read_arrays(Path(data))
        self._note = f"{self.path.name}, trained from its saved weights on {self._data_name}"
        if unused_keys:
            self._note += f", whose keys {', '.join(unused_keys)} were not used"

    @classmethod
    def from_files(cls, files: Mapping[str, Any]) -> Self:
        """`files` holds the fields of `store.schema.ModelFiles`."""
        return cls(*(files[key] for key in ("model", "data", "loss", "batch_size", "imports", "keep_float32")))

    def check(self) -> Self:
        """Raises `UsageError` if the model cannot be trained on the data."""
        model = self._load_model("float32", [])
        is_custom = model_tree.has_custom_train_step(model) or type(model).compute_loss is not keras.Model.compute_loss
        if model.loss is not None and not is_custom:
            if len(self._data) == 1:
                raise UsageError(f"{self._data_name} has no key y, which the loss of {self.path.name} needs.")
            batch = tf.nest.map_structure(lambda array: array[: self._batch_size], self._data)
            _check_shapes(model, batch, self._data_name)
        else:
            self._check_train_step(self._create_task(model))
        _check_finite(model, self._data, self._data_name)
        return self

    def _check_train_step(self, loaded: task.Task) -> None:
        assert loaded.feed is not None
        recorder = train_step.TrainStepRecorder(loaded.model, dry_run=True)
        try:
            with recorder.install():
                recorder.run_step(loaded.feed.first_batch)
        except Exception as error:
            if "No loss to compute" in str(error):
                raise self._make_no_loss_error() from error
            keys = ", ".join(("x", "y", "sample_weight")[: len(self._data)])
            raise UsageError(
                f"The train_step of {self.path.name} fails on {keys} from {self._data_name}: {get_root_cause(error)}"
            ) from error

    def _make_no_loss_error(self) -> UsageError:
        return UsageError(f"{self.path} has no loss. Compile the model before saving it, or name one: --loss=mse.")

    def load_for_timing(self, policy: str) -> task.Task:
        """The stored `keep_float32` applies only to mixed_float16."""
        random.seed(0)  # For the seeds of random layers.
        return self.load_task(policy, self._keep_float32 if policy == "mixed_float16" else [])

    def load_task(self, policy: str, keep_float32: Sequence[str] = ()) -> task.Task:
        return self._create_task(self._load_model(policy, keep_float32))

    def _create_task(self, model: keras.Model) -> task.Task:
        loaded = task.Task(model, self._data, batch_size=self._batch_size, note=self._note)
        task.prepare_compiled_model(loaded, self.path.name)
        return loaded

    def format_loading_code(self) -> list[str]:
        path = self.path.absolute().relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path
        lines = [*(f"import {module}" for module in dict.fromkeys(["keras", "lossscale", *self._imports])), ""]
        if self._loss is None:
            return [*lines, f"model = keras.saving.load_model({str(path)!r})"]
        return [
            *lines,
            f"model = keras.saving.load_model({str(path)!r}, compile=False)",
            f'model.compile("adam", {self._loss!r}, auto_scale_loss=False)',
        ]

    def _load_model(self, policy: str, keep_float32: Sequence[str]) -> keras.Model:
        lossscale = release.import_lossscale()
        # Under another policy, Keras would wrap the optimizer and lose its state, and make some layers mixed.
        keras.config.set_dtype_policy("float32")
        try:
            model = keras.saving.load_model(self.path, compile=self._loss is None, safe_mode=True)
        except Exception as error:
            raise UsageError(f"Cannot load {self.path}: {_describe_loading_error(error)}") from error
        if not isinstance(model, keras.Model) or not model.trainable_weights:
            raise UsageError(f"{self.path} holds no model with trainable weights. Build it before saving it.")
        if self._loss is not None:
            self._compile_with_named_loss(model)
        if not model.compiled and type(model).compile is not keras.Model.compile:
            raise UsageError(
                f"{self.path} loads without its optimizers, because {type(model).__name__} overrides compile. Also "
                "override get_compile_config and compile_from_config, or build the model in a task function."
            )
        if not model.compiled or not model_tree.find_optimizers(model):
            raise self._make_no_loss_error()
        try:
            lossscale.set_policy(model, policy, keep_float32=keep_float32)
        except ValueError as error:
            raise UsageError(f"{self.path}: {error}") from error
        return model

    def _compile_with_named_loss(self, model: keras.Model) -> None:
        try:
            keras.losses.get(self._loss)
        except ValueError as error:
            raise UsageError(f"--loss={self._loss} is not the name of a Keras loss, such as mse.") from error
        try:
            model.compile("adam", self._loss, auto_scale_loss=False)
        except TypeError as error:
            raise UsageError(f"--loss cannot be used with {self.path}, whose compile is custom: {error}") from error


def get_root_cause(error: BaseException) -> str:
    """Returns the innermost error's message, without the configuration and arguments that Keras adds."""
    while isinstance(error.__context__, Exception) and not error.__suppress_context__:
        error = error.__context__
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    text = re.split(r"\n +\w+Error: ", text)[-1]  # Autograph's traceback comes first.
    if text.startswith("Graph execution error"):  # So does a graph's traceback.
        text = text.partition("\n\t [[")[0].rpartition("\n\n")[2]
    text = re.sub(r"\{\{.*?\}\}|Exception encountered when calling \S+", "", text)
    text = re.split(r"Arguments received by|Full object config|Received: config", text)[0]
    return " ".join(text.split())[:250]


def _describe_loading_error(error: Exception) -> str:
    if "safe_mode" in str(error) or "unsafe_deserialization" in str(error):
        return "it holds a Python lambda, and safe mode runs no code from a file. Make that a registered layer."
    if missing := re.findall(r"Could not locate (?:class|function) '([^']*)'", str(error)):
        return f"Keras does not know {missing[-1]!r}. Name the module that registers it: --import=MODULE."
    return get_root_cause(error)


def _read_arrays(path: Path) -> tuple[tuple[Any, ...], list[str]]:
    """Returns `(x,)`, `(x, y)` or `(x, y, sample_weight)`, and the other keys. Keys such as `x/image` make a dict."""
    part_names = ("x", "y", "sample_weight")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {
                key: _convert_to_native(archive[key]) for key in archive.files if key.partition("/")[0] in part_names
            }
            unused = [key for key in archive.files if key not in arrays]
    except Exception as error:
        raise UsageError(f"Cannot read {path}: {get_root_cause(error)}") from error
    parts = [
        arrays.get(part, {key[len(part) + 1 :]: array for key, array in arrays.items() if key.startswith(f"{part}/")})
        for part in part_names
    ]
    return tuple(part for part in parts if len(part)), unused


def _convert_to_native(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)


def _check_finite(model: keras.Model, data: Any, file_name: str) -> None:
    """NaN is allowed if the model treats it as a missing value."""
    for array in tf.nest.flatten(data):
        if array.dtype.kind == "f" and not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
            rows = np.flatnonzero(~finite)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(tf.nest.map_structure(lambda a: a[rows[:2]], data))  # noqa: B023
            if release.import_lossscale().diagnose(model, x, y, sample_weight=weights).cause == "input":
                raise UsageError(
                    f"The input is at fault: {file_name} holds NaN or infinity in {len(rows):,} of its examples, "
                    f"first in row {rows[0]}. No scale can help. Fix or drop those examples."
                )


def _check_shapes(model: keras.Model, batch: Any, file_name: str) -> None:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)

    def format_shapes(structure: Any) -> Any:
        return keras.tree.map_structure(lambda part: str((None, *part.shape[1:])).replace("None", "N", 1), structure)

    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 and not isinstance(x, dict):
        keys = ", ".join(f"x/{tensor.name}" for tensor in inputs)
        raise UsageError(f"The model has {len(inputs)} inputs, so {file_name} needs the keys {keys}.")
    try:
        outputs = model(tf.nest.map_structure(tf.constant, x))
    except Exception as error:
        expected = (
            f"takes {', '.join(map(format_shapes, inputs))}" if inputs else f"rejects it: {get_root_cause(error)}"
        )
        if inputs and list(map(format_shapes, inputs)) == tf.nest.flatten(format_shapes(x)):
            expected = f"rejects it: {get_root_cause(error)}"
        raise UsageError(f"x in {file_name} has the shape {format_shapes(x)}, and the model {expected}.") from error
    mismatch = (
        f"y in {file_name} has the shape {format_shapes(y)}, which the loss cannot compare with outputs of "
        f"{format_shapes(outputs)}"
    )
    try:
        model.compute_loss(x, tf.nest.map_structure(tf.constant, y), outputs)
    except Exception as error:
        raise UsageError(f"{mismatch}: {get_root_cause(error)}") from error
    # Keras's losses broadcast, and would train on such a mistake silently.
    loss = keras.losses.get(model.loss) if isinstance(model.loss, str) else model.loss
    loss_type = loss if hasattr(loss, "__name__") else type(loss)
    is_elementwise = loss_type.__module__.startswith("keras.") and not re.search(
        "sparse|ctc|circle", loss_type.__name__, re.I
    )
    if is_elementwise and tf.is_tensor(outputs) and isinstance(y, np.ndarray) and y.size != np.prod(outputs.shape):
        raise UsageError(f"{mismatch}.")
    if weights is None:
        return
    mismatch = f"sample_weight in {file_name} has the shape {format_shapes(weights)}, and needs a weight for each loss"
    try:
        model.compute_loss(x, *tf.nest.map_structure(tf.convert_to_tensor, (y, outputs, weights)))
    except Exception as error:
        raise UsageError(f"{mismatch}: {get_root_cause(error)}") from error
    has_one_output = (
        loss_type.__module__.startswith("keras.") and tf.is_tensor(outputs) and isinstance(weights, np.ndarray)
    )
    if has_one_output and weights.size > max(np.prod(outputs.shape[:-1]), len(weights)):
        raise UsageError(f"{mismatch}.")
