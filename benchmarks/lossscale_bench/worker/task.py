"""The contract for a task, which `run`, `parity` and `numerics` share. docs/numerics.md describes it."""

import contextlib
import dataclasses
import functools
import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.cases import BuiltinTask
from lossscale_bench.errors import UnsupportedError, UsageError
from lossscale_bench.worker import model_tree, release, workloads
from lossscale_bench.worker.steps import data_feed

Reduce = Callable[..., tf.Tensor]


@dataclasses.dataclass(eq=False)  # Hashable, so that it can be an argument of a tf.function.
class Task:
    """A task function returns the fields up to `note` as a dict.

    Attributes:
        loss: None for a compiled model, whose `train_step` runs instead.
        feed: the batches of a compiled model, and None for any other task.
        ignores_global_policy: whether the dtype policy had to be set with `lossscale.set_policy`.
        had_loss_scale_factor: whether an optimizer of the compiled model came with a `loss_scale_factor`.
    """

    model: Any
    data: Any
    loss: Any = None
    batch_size: int = 32
    optimizer: Callable[[], Any] | None = None
    steps: int = 300
    variables_on_cpu: bool = False
    predict: Callable[[Any, Any], tuple[tf.Tensor, tf.Tensor]] | None = None
    gain: Callable[[float], float] | None = None
    note: str = ""
    feed: data_feed.DataFeed | None = dataclasses.field(default=None, init=False)
    ignores_global_policy: bool = dataclasses.field(default=False, init=False)
    had_loss_scale_factor: bool = dataclasses.field(default=False, init=False)

    @property
    def variables(self) -> list[Any]:
        return list(self.model.trainable_variables)

    @property
    def has_optimizer(self) -> bool:
        return self.feed is not None or self.optimizer is not None

    @property
    def example_count(self) -> int:
        """The number of rows in `data`, which must be arrays."""
        arrays = tf.nest.flatten(self.data)
        return len(arrays[0]) if arrays else 0

    def get_rows(self, indices: np.ndarray) -> Any:
        """Returns the examples at `indices`, modulo the number of examples."""
        return tf.nest.map_structure(lambda array: array[indices % len(array)], self.data)


def load_task(
    name: str,
    builtins: Mapping[str, BuiltinTask],
    size: int | None = None,
    seed: int | None = 0,
    full_size: bool = False,
) -> Task:
    """Builds a new task under the current strategy and dtype policy. A GPU always gets the `full_size`."""
    builtin = builtins.get(name)
    module, _, attribute = (f"{workloads.__name__}.{builtin.function}" if builtin else name).partition(":")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(
            f"Cannot import {name}: {type(error).__name__}: {error}. The search path includes the current directory."
        ) from error
    if builtin and builtin.size:
        function = functools.partial(function, size or builtin.size)
    if builtin and builtin.rehearsed_batch:
        function = functools.partial(function, full_size or bool(tf.config.get_visible_devices("GPU")))
    if seed is None:
        # These seed Keras's initializers. Setting TensorFlow's seed would also clear its kernel cache.
        random.seed(0)
        np.random.seed(0)
    else:
        keras.utils.set_random_seed(seed)
    policy = keras.mixed_precision.global_policy()
    task = _parse_task(name, function())
    if task.feed:
        _enforce_policy(task, policy)
    return task


def _parse_task(name: str, fields: Any) -> Task:
    if not isinstance(fields, Mapping):
        raise UsageError(f"{name} must return a dict with model and data, but returned {type(fields).__name__}.")
    if missing := [key for key in ("model", "data") if key not in fields]:
        raise UsageError(f"The dict that {name} returns has no {' and no '.join(missing)}.")
    valid_keys = [field.name for field in dataclasses.fields(Task) if field.init]
    if unknown := [key for key in fields if key not in valid_keys]:
        raise UsageError(
            f"The dict that {name} returns has the unknown key {unknown[0]!r}. Valid: {', '.join(valid_keys)}."
        )
    task = Task(**fields)
    if task.optimizer is not None and not callable(task.optimizer):
        raise UsageError(f"The optimizer of {name} must be a function that makes one, such as keras.optimizers.Adam.")
    if not isinstance(task.data, tf.data.Dataset):
        task.data = tf.nest.map_structure(np.asarray, _drop_absent_parts(task.data))
        shapes = [array.shape for array in tf.nest.flatten(task.data)]
        if len({shape[:1] for shape in shapes}) > 1 or any(not shape or not shape[0] for shape in shapes):
            raise UsageError(
                f"The data of {name} must be arrays with one row per example, but has the shapes {shapes}."
            )
    if "loss" not in fields:
        prepare_compiled_model(task, name, rebatch="batch_size" in fields)
        return task
    if not callable(task.loss):
        raise UsageError(f"The loss of {name} must be a function loss(model, batch, reduce).")
    if isinstance(task.data, tf.data.Dataset):
        raise UsageError(f"The data of {name} is a tf.data.Dataset, which requires a compiled model and no loss.")
    if not getattr(task.model, "trainable_variables", None):
        raise UsageError(f"The model of {name} has no trainable_variables. Build it before returning it.")
    return task


def _drop_absent_parts(data: Any) -> Any:
    """Turns `(x, None)` into `(x,)` and `(x, y, None)` into `(x, y)`."""
    while isinstance(data, tuple | list) and data and data[-1] is None:
        data = data[:-1]
    return data


def prepare_compiled_model(task: Task, name: str, rebatch: bool = True) -> None:
    """Prepares `task.model` to run its `train_step`, unscaled. A dataset keeps its batches unless `rebatch` is set."""
    model = task.model
    if release.is_keras_2() and isinstance(model, keras.Model):
        raise UnsupportedError(f"a compiled model requires Keras 3, and this release has Keras {keras.__version__}")
    if not getattr(model, "compiled", False):
        raise UsageError(f"The dict that {name} returns has no loss. Only a compiled Keras model needs no loss.")
    if not tf.executing_eagerly():
        raise UnsupportedError("a compiled Keras 3 model takes no step in a v1 graph")
    if task.optimizer is not None:
        model.optimizer = task.optimizer()
    optimizers = model_tree.find_optimizers(model).values()
    if not optimizers:
        raise UsageError(f"The model of {name} was compiled with no optimizer.")
    task.had_loss_scale_factor = any(model_tree.unwrap_optimizer(each).loss_scale_factor for each in optimizers)
    model_tree.remove_loss_scaling(model)
    keeps_batches = isinstance(task.data, tf.data.Dataset) and not rebatch
    task.feed = data_feed.DataFeed(task.data, name, None if keeps_batches else task.batch_size)
    is_custom = model_tree.has_custom_train_step(model)
    if not model.built:
        inputs = keras.utils.unpack_x_y_sample_weight(task.feed.first_batch)[0]
        # A custom train_step may pass `call` other inputs, or not use it. Tracing that step then builds the model.
        with contextlib.suppress(Exception) if is_custom else contextlib.nullcontext():
            model(inputs)
    if not is_custom and not model.trainable_variables:
        raise UsageError(f"The model of {name} has no trainable_variables.")


def _enforce_policy(task: Task, policy: Any) -> None:
    """A model that is loaded from a file, or that sets its own policy, ignores the global `policy`."""
    layers = model_tree.list_leaf_layers(task.model) or [task.model]
    if {layer.compute_dtype for layer in layers} - {"float32"} != {policy.compute_dtype} - {"float32"}:
        release.import_lossscale().set_policy(task.model, policy.name)
        task.ignores_global_policy = True


def require_examples(task: Task, name: str, command: str) -> Task:
    if task.feed is None and not task.example_count:
        raise UsageError(f"The data of {name} is empty, and {command} needs examples to train on.")
    return task


def compute_local_mean(losses: Any, weights: Any = None) -> tf.Tensor:
    """Returns the weighted mean on this replica alone. The arguments are those of `lossscale.reduce_loss`."""
    losses = tf.cast(losses, tf.float32)
    if weights is None:
        return tf.math.divide_no_nan(tf.reduce_sum(losses), tf.cast(tf.size(losses), tf.float32))
    weights = tf.cast(weights, tf.float32)
    for _ in range(losses.shape.rank - weights.shape.rank):
        weights = weights[..., None]
    weights = tf.broadcast_to(weights, tf.shape(losses))
    return tf.math.divide_no_nan(tf.reduce_sum(losses * weights), tf.reduce_sum(weights))


def get_tf_variable(variable: Any) -> tf.Variable:
    """Tests for `path`, since in Keras 3.6 a layer's weights are not instances of `keras.Variable`."""
    return variable.value if hasattr(variable, "path") else variable


def get_variable_path(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)
