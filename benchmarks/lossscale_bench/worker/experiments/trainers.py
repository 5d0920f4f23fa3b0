"""The training step of `numerics`: a compiled model's own `train_step`, or ours around a task's loss."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench.errors import UsageError
from lossscale_bench.worker import model_tree, task
from lossscale_bench.worker.experiments import gradient_sizes
from lossscale_bench.worker.steps import optimizers, train_step

CreateScale = Callable[[], lossscale.LossScale] | None


class Trainer(Protocol):
    def install(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which the other methods are called."""

    def run_step(self, batch: Any, gain: tf.Tensor) -> Sequence[Any]:
        """Returns the loss, the scale that the step used, and whether the step was skipped."""

    def evaluate_losses(self, batches: Sequence[Any]) -> list[float]:
        """Returns each batch's training loss at the current weights."""

    def count_exponents(self, batch: Any, gain: tf.Tensor) -> list[dict[str, Any]]:
        """Returns the histograms of the unscaled gradients at the current weights."""


def _run_with_scales(wrappers: Sequence[Any], run_step: Callable[[], Any]) -> tuple[Any, Any, Any]:
    """With several optimizers, the smallest scale is reported, and a step counts as skipped if any update is."""
    if not wrappers:
        return run_step(), 1.0, False
    scale = tf.reduce_min([wrapper.loss_scale() for wrapper in wrappers])
    loss = run_step()
    return loss, scale, tf.reduce_any([wrapper.last_step_skipped for wrapper in wrappers])


class LossTrainer:
    def __init__(self, loaded: task.Task, create_scale: CreateScale) -> None:
        self._task = loaded
        self._optimizer = (loaded.optimizer or keras.optimizers.Adam)()
        self._wrappers = []
        if create_scale:
            self._optimizer = lossscale.LossScaleOptimizer(self._optimizer, create_scale())
            self._wrappers.append(self._optimizer)
        self._optimizer.build(loaded.variables)
        self._traced_loss = tf.function(self._compute_loss)
        self._traced_step = tf.function(
            lambda batch, gain: _run_with_scales(self._wrappers, lambda: self._minimize(batch, gain))
        )

    def _compute_loss(self, batch: Any) -> tf.Tensor:
        return tf.cast(self._task.loss(self._task.model, batch, lossscale.reduce_loss), tf.float32)

    def _minimize(self, batch: Any, gain: tf.Tensor) -> tf.Tensor:
        variables = self._task.variables
        with tf.GradientTape() as tape:
            loss = self._compute_loss(batch)
            scaled_loss = self._optimizer.scale_loss(loss * gain)
        self._optimizer.apply(tape.gradient(scaled_loss, variables), variables)
        return loss

    def install(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run_step(self, batch: Any, gain: tf.Tensor) -> Sequence[Any]:
        return tuple(self._traced_step(batch, gain))

    def evaluate_losses(self, batches: Sequence[Any]) -> list[float]:
        return [float(self._traced_loss(batch)) for batch in batches]

    def count_exponents(self, batch: Any, gain: tf.Tensor) -> list[dict[str, Any]]:
        losses: list[tf.Tensor] = []

        def compute_loss() -> tf.Tensor:
            losses.append(self._compute_loss(batch) * gain)
            return losses[0]

        def run_step() -> tuple[list[tf.Tensor], list[Any]]:
            variables = self._task.variables
            return losses, list(zip(variables, optimizers.compute_gradients(compute_loss, variables)))

        return gradient_sizes.count_exponents(self._task.model, run_step)


class TrainStepTrainer:
    """Trains `loaded` with each optimizer wrapped. Losses are evaluated by dry runs of the step on a second copy."""

    def __init__(
        self, loaded: task.Task, copy: task.Task, info: train_step.TrainStepInfo, create_scale: CreateScale
    ) -> None:
        self._model = loaded.model
        self._copy = copy.model
        info.build_model(loaded)
        info.build_model(copy)
        self._wrappers = []
        for use in info.uses:
            optimizer = use.get_optimizer(self._model)
            if create_scale:
                self._wrappers.append(lossscale.LossScaleOptimizer(optimizer, create_scale()))
                model_tree.replace_optimizer(self._model, optimizer, self._wrappers[-1])
                optimizer = self._wrappers[-1]
            if not optimizer.built:
                optimizer.build(use.get_variables(self._model))
        self._recorder = train_step.TrainStepRecorder(self._model)
        self._dry_recorder = train_step.TrainStepRecorder(self._copy, dry_run=True)
        self._traced_loss = train_step.compile_step(self._copy, self._compute_loss, reduce_retracing=True)
        self._traced_step = train_step.compile_step(
            self._model,
            lambda batch: _run_with_scales(self._wrappers, lambda: self._train(batch)),
            reduce_retracing=True,
        )

    def _compute_loss(self, batch: Any) -> tf.Tensor:
        loss = self._dry_recorder.run_step(batch).get_loss()
        if loss is None:
            raise UsageError(train_step.UNKNOWN_LOSS)
        return loss

    def _train(self, batch: Any) -> Any:
        loss = self._recorder.run_step(batch).get_loss()
        return np.nan if loss is None else loss

    def _update_copy(self) -> None:
        for target, source in zip(self._copy.variables, self._model.variables, strict=True):
            target.assign(task.get_tf_variable(source))

    def install(self) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        stack.enter_context(self._recorder.install())
        stack.enter_context(self._dry_recorder.install())
        return stack

    def run_step(self, batch: Any, gain: tf.Tensor) -> Sequence[Any]:
        return tuple(self._traced_step(batch))

    def evaluate_losses(self, batches: Sequence[Any]) -> list[float]:
        self._update_copy()
        return [float(self._traced_loss(batch)) for batch in batches]

    def count_exponents(self, batch: Any, gain: tf.Tensor) -> list[dict[str, Any]]:
        def run_step() -> tuple[list[tf.Tensor], list[Any]]:
            record = self._dry_recorder.run_step(batch)
            losses = [loss for _, loss in record.losses if train_step.is_in_scope(loss)]
            gradients = [(variable, each) for _, variable, each in record.updates if train_step.is_in_scope(each)]
            return losses, gradients

        self._update_copy()
        return gradient_sizes.count_exponents(self._copy, run_step)
