"""Where `numerics` and `parity` get a task: from a function, or from saved files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

import lossscale
from lossscale_bench.cases import DEFAULT_POLICY, BuiltinTask
from lossscale_bench.worker import task
from lossscale_bench.worker.saved_model import SavedModel
from lossscale_bench.worker.steps.train_step import TrainStepInfo


class _ModelWithLoss(keras.Layer):
    def __init__(self, loaded: task.Task) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.model = loaded.model
        self._compute_loss = loaded.loss
        self.built = True

    def call(self, batch: Any) -> tf.Tensor:
        return self._compute_loss(self.model, batch, lossscale.reduce_loss)


def _cure_compiled_model(loaded: task.Task, batch: Any) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    return lossscale.cure(loaded.model, x, y, sample_weight=sample_weight)


def _format_set_policy(policy: str, keep_float32: Sequence[str]) -> str:
    arguments = f", keep_float32={list(keep_float32)!r}" if keep_float32 else ""
    return f'lossscale.set_policy(model, "{policy}"{arguments})'


def _format_optimizer_lines(info: TrainStepInfo, scale_code: str | None, had_loss_scale_factor: bool) -> list[str]:
    """Returns the lines that give each optimizer of a compiled model the scale `scale_code`, or none."""
    paths = [path for use in info.uses for path in use.paths]
    sequences = dict.fromkeys(path.rpartition("[")[0] for path in paths if path[-1] == "]" and path[-2].isdigit())
    lines = [f"{sequence} = list({sequence})" for sequence in sequences]  # A tuple's items cannot be assigned.
    for use in info.uses:
        path, *aliases = use.paths
        # Whether Keras has wrapped the optimizer depends on the dtype policy when the model was compiled or loaded.
        lines.append(f'plain = getattr({path}, "inner_optimizer", {path})')
        if had_loss_scale_factor:
            lines.append("plain.loss_scale_factor = None")
        lines.append(f"{path} = lossscale.LossScaleOptimizer(plain, {scale_code})" if scale_code else f"{path} = plain")
        lines += [f"{alias} = {path}" for alias in aliases]
    return lines


class FunctionSource:
    """A task that the function `name` builds."""

    has_fixed_weights = False

    def __init__(self, name: str, builtins: Mapping[str, BuiltinTask], command: str) -> None:
        self.name = name
        self._builtins = builtins
        self._command = command
        self._ignored_policies: set[str] = set()
        self._is_keras_model = False
        self._had_loss_scale_factor = False

    def load_task(self, policy: str, seed: int = 0, keep_float32: Sequence[str] = ()) -> task.Task:
        keras.config.set_dtype_policy(policy)
        loaded = task.require_examples(task.load_task(self.name, self._builtins, seed=seed), self.name, self._command)
        if keep_float32:
            lossscale.set_policy(loaded.model, policy, keep_float32=keep_float32)
        if loaded.ignores_global_policy:
            self._ignored_policies.add(policy)
        self._is_keras_model = isinstance(loaded.model, keras.Model)
        self._had_loss_scale_factor = loaded.had_loss_scale_factor
        return loaded

    def format_code(
        self, info: TrainStepInfo | None, policy: str, keep_float32: Sequence[str], scale_code: str | None
    ) -> list[str]:
        """Returns the lines that reproduce `load_task` and add the scale. `info` is None for a task with a loss."""
        lines = [f'keras.config.set_dtype_policy("{policy}")  # Before the model is built.']
        if info:
            lines.append("# After the model is compiled:")
        if keep_float32 or policy in self._ignored_policies:
            lines.append(_format_set_policy(policy, keep_float32))
        if info:
            lines += _format_optimizer_lines(info, scale_code, self._had_loss_scale_factor)
        elif scale_code:
            lines.append(f"optimizer = lossscale.LossScaleOptimizer(optimizer, {scale_code})")
        elif policy == DEFAULT_POLICY and self._is_keras_model:
            lines.append("# For fit, add your loss. By default compile would add Keras's loss scaling.")
            lines.append("model.compile(optimizer, auto_scale_loss=False)")
        return lines

    def cure_model(self, loaded: task.Task, batch: Any) -> Any:
        """Returns the result of `lossscale.cure`, with layer paths that are relative to the task's model."""
        if loaded.feed:
            return _cure_compiled_model(loaded, batch)
        result = lossscale.cure(_ModelWithLoss(loaded), batch, loss=lambda _, loss: loss)
        model_names = (loaded.model.name, f"{type(loaded.model).__name__}#0")

        def strip_model_name(path: str) -> str:
            first, _, rest = path.partition("/")
            return rest or "*" if first in model_names else path

        before = dataclasses.replace(result.before, name=result.before.name and strip_model_name(result.before.name))
        if isinstance(before.layer, _ModelWithLoss):
            cause = "loss" if before.cause == "forward" else before.cause
            before = dataclasses.replace(
                before, cause=cause, layer=None, answer="The task's loss function is at fault."
            )
        return dataclasses.replace(result, before=before, keep_float32=list(map(strip_model_name, result.keep_float32)))


class FileSource:
    """A task from `--model` and `--data`. It has the interface of `FunctionSource`."""

    has_fixed_weights = True

    def __init__(self, saved: SavedModel) -> None:
        self.name = saved.name
        self._saved = saved
        self._had_loss_scale_factor = False

    def load_task(self, policy: str, seed: int = 0, keep_float32: Sequence[str] = ()) -> task.Task:
        keras.utils.set_random_seed(seed)
        loaded = self._saved.load_task(policy, keep_float32)
        self._had_loss_scale_factor = loaded.had_loss_scale_factor
        return loaded

    def format_code(
        self, info: TrainStepInfo | None, policy: str, keep_float32: Sequence[str], scale_code: str | None
    ) -> list[str]:
        assert info is not None
        return [
            *self._saved.format_loading_code(),
            _format_set_policy(policy, keep_float32),
            *_format_optimizer_lines(info, scale_code, self._had_loss_scale_factor),
        ]

    def cure_model(self, loaded: task.Task, batch: Any) -> Any:
        """The file of a functional model stores its layers' names, so they replace paths such as `Dense#0`."""
        result = _cure_compiled_model(loaded, batch)
        names: dict[str, str] = {}
        for layer in loaded.model.layers if isinstance(loaded.model, keras.Sequential | keras.Function) else ():
            prefix = f"{type(layer).__name__}#"
            names[f"{prefix}{sum(path.startswith(prefix) for path in names)}"] = layer.name
        return dataclasses.replace(result, keep_float32=[names.get(path, path) for path in result.keep_float32])


TaskSource = FunctionSource | FileSource
