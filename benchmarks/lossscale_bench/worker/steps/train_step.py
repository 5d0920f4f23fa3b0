"""Observes a compiled model's `train_step`: which optimizers it applies, to which variables, and for which loss."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from lossscale_bench.errors import UsageError
from lossscale_bench.worker import model_tree, task

UNKNOWN_LOSS = (
    "The loss of the train_step is unknown. Pass it to the optimizer's scale_loss, or return it under the key 'loss'."
)


@dataclasses.dataclass(frozen=True)
class OptimizerUse:
    """An optimizer that a `train_step` applies. It holds for every instance of the model.

    Attributes:
        paths: the expressions that refer to the optimizer, such as `model.generator_optimizer`.
        variable_indices: the variables that it updates, as indices into `model.variables`.
        is_scaled: whether the step calls its `scale_loss`.
    """

    paths: tuple[str, ...]
    variable_indices: tuple[int, ...]
    is_scaled: bool = True

    def get_optimizer(self, model: keras.Model) -> Any:
        return model_tree.find_optimizers(model)[self.paths[0]]

    def get_variables(self, model: keras.Model) -> list[Any]:
        variables = model.variables
        return [variables[index] for index in self.variable_indices]


@dataclasses.dataclass(frozen=True)
class TrainStepInfo:
    uses: tuple[OptimizerUse, ...]
    variable_count: int  # Of the fully built model.

    @property
    def unscaled_paths(self) -> list[str]:
        return [use.paths[0] for use in self.uses if not use.is_scaled]

    def build_model(self, loaded: task.Task) -> None:
        """Creates the variables of the layers that only the `train_step` calls."""
        if len(loaded.model.variables) < self.variable_count:
            inspect_train_step(loaded)


@dataclasses.dataclass
class StepRecord:
    """One call of `train_step` on one replica."""

    logs: Any = None
    losses: list[tuple[Any, tf.Tensor]] = dataclasses.field(default_factory=list)  # Optimizer and unscaled loss.
    updates: list[tuple[Any, Any, Any]] = dataclasses.field(default_factory=list)  # Optimizer, variable and gradient.

    def get_loss(self) -> tf.Tensor | None:
        """Returns the sum of the losses passed to `scale_loss`, or else of the logged losses, or else None."""
        losses = [loss for _, loss in self.losses]
        is_complete = {id(each) for each, *_ in self.updates} <= {id(each) for each, _ in self.losses}
        if not (losses and is_complete and all(map(is_in_scope, losses))):
            logs = self.logs if isinstance(self.logs, Mapping) else {}
            totals = [logs[key] for key in ("loss", "total_loss") if key in logs]
            losses = totals[:1] or [value for key, value in logs.items() if "loss" in key.lower()]
        return tf.add_n([tf.reduce_mean(tf.cast(loss, tf.float32)) for loss in losses]) if losses else None


def is_in_scope(tensor: Any) -> bool:
    """Whether `tensor` can be used here. One from a nested `tf.function`, `tf.cond` or loop cannot."""
    tensor = getattr(tensor, "values", tensor)
    return not tf.is_symbolic_tensor(tensor) or tensor.graph is tf.compat.v1.get_default_graph()


class TrainStepRecorder:
    """Runs the `train_step` of `model`. With `dry_run`, its optimizers update nothing.

    A `tf.function` that the step calls caches its dry-run trace, so such a model must not be trained afterwards.
    """

    def __init__(self, model: keras.Model, dry_run: bool = False, unscale_gradients: bool = False) -> None:
        self._model = model
        self._dry_run = dry_run
        self._unscale_gradients = unscale_gradients
        self._local = threading.local()  # A strategy traces each replica in its own thread.

    @contextlib.contextmanager
    def install(self) -> Iterator[None]:
        """Intercepts the calls to the model's optimizers. `run_step` must be traced or called inside it."""
        optimizers = {id(optimizer): optimizer for optimizer in model_tree.find_optimizers(self._model).values()}
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers.values():
                stack.enter_context(mock.patch.dict(vars(optimizer), self._create_hooks(optimizer)))
            yield

    def _create_hooks(self, optimizer: Any) -> dict[str, Callable[..., Any]]:
        original_scale_loss = optimizer.scale_loss
        original_apply = optimizer.apply

        def scale_loss(loss: Any) -> Any:
            self._local.record.losses.append((optimizer, loss))
            return original_scale_loss(loss)

        def apply(grads: Iterable[Any], trainable_variables: Iterable[Any] | None = None) -> Any:
            grads = list(grads)
            variables = None if trainable_variables is None else list(trainable_variables)
            recorded = optimizer.unscale(grads) if self._unscale_gradients and hasattr(optimizer, "unscale") else grads
            for variable, gradient in zip(variables or self._model.trainable_variables, recorded):
                self._local.record.updates.append((optimizer, variable, gradient))
            return None if self._dry_run else original_apply(grads, variables)

        def apply_gradients(grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
            return apply(*zip(*grads_and_vars))

        hooks = (scale_loss, apply, apply_gradients)
        return {hook.__name__: tf.autograph.experimental.do_not_convert(hook) for hook in hooks}

    def run_step(self, batch: Any) -> StepRecord:
        """The metrics are reset first, so the logs describe `batch` alone."""
        record = StepRecord()
        self._local.record = record
        self._model.reset_metrics()
        train_step = self._model.train_step
        record.logs = getattr(train_step, "python_function", train_step)(batch)
        return record


def compile_step(model: Any, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Returns `function` as a `tf.function`, unless `model` was compiled with `run_eagerly=True`."""
    return function if getattr(model, "run_eagerly", False) else tf.function(function, **options)


def build_metrics(model: keras.Model, batch: Any, strategy: tf.distribute.Strategy) -> None:
    """Creates the variables of the compiled loss and metrics, which a step on several replicas cannot do in a trace.

    Only `fit` builds them first, so this takes an eager dry run, and then restores the model's state.
    """
    if strategy.num_replicas_in_sync == 1:
        return
    state = [(variable, variable.numpy()) for variable in model.non_trainable_variables]
    recorder = TrainStepRecorder(model, dry_run=True)
    with recorder.install():
        strategy.run(lambda: recorder.run_step(batch).logs)
    for variable, value in state:
        variable.assign(value)


def _reject_hidden_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    raise UsageError(
        f"The train_step applies an optimizer ({type(optimizer).__name__}) that is not an attribute of the model or "
        "of one of its layers, so it cannot be wrapped. Store it on the model, as in self.critic_optimizer."
    )


def inspect_train_step(loaded: task.Task) -> TrainStepInfo:
    """Finds the optimizers that the `train_step` applies. A custom one is traced, so pass a disposable `loaded`."""
    model = loaded.model
    if model_tree.has_custom_train_step(model):
        record = _trace_dry_run(loaded)
    else:
        updates = [(model.optimizer, variable, None) for variable in model.trainable_variables]
        record = StepRecord(losses=[(model.optimizer, None)], updates=updates)
    indices = {id(task.get_tf_variable(variable)): index for index, variable in enumerate(model.variables)}
    updated: dict[int, dict[int, None]] = {}
    for optimizer, variable, _ in record.updates:
        if (index := indices.get(id(task.get_tf_variable(variable)))) is None:
            raise UsageError(
                f"The train_step updates {task.get_variable_path(variable)}, which is not in model.variables. "
                "Create it with add_weight."
            )
        updated.setdefault(id(optimizer), {})[index] = None
    if not updated:
        raise UsageError("The train_step applies no optimizer of the model, so there is no loss scaling to measure.")
    optimizers = model_tree.find_optimizers(model)
    scaled = {id(optimizer) for optimizer, _ in record.losses}
    uses = tuple(
        OptimizerUse(tuple(path for path, each in optimizers.items() if id(each) == key), tuple(own), key in scaled)
        for key, own in updated.items()
    )
    return TrainStepInfo(uses, len(model.variables))


def _trace_dry_run(loaded: task.Task) -> StepRecord:
    assert loaded.feed is not None
    recorder = TrainStepRecorder(loaded.model, dry_run=True)
    records: list[StepRecord] = []

    def record_step(batch: Any) -> None:
        records.append(recorder.run_step(batch))

    step = functools.partial(tf.distribute.get_strategy().run, record_step)
    reject = tf.autograph.experimental.do_not_convert(_reject_hidden_optimizer)
    with recorder.install(), mock.patch.object(keras.optimizers.Optimizer, "apply", reject):
        if loaded.model.run_eagerly:
            step((loaded.feed.first_batch,))
        else:
            tf.function(lambda batch: step((batch,))).get_concrete_function(loaded.feed.first_batch)
    return records[0]
