"""Histograms of the binary exponents of a model's gradients, by layer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from lossscale_bench.worker import model_tree, task

# Returns the losses that a step differentiates, and each variable with its gradient.
RunStep = Callable[[], tuple[Sequence[tf.Tensor], Sequence[tuple[Any, Any]]]]


def count_exponents(model: Any, run_step: RunStep) -> list[dict[str, Any]]:
    """Returns how many non-zero elements of each layer's gradients have each exponent. `run_step` runs eagerly."""
    layers = model_tree.list_leaf_layers(model)
    outputs: list[tuple[str, tf.Tensor]] = []

    def record_outputs(layer: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            output = type(layer).call(layer, *args, **kwargs)
            if tf.executing_eagerly():
                tensors = [part for part in tf.nest.flatten(output) if tf.is_tensor(part) and part.dtype.is_floating]
                outputs.extend((layer.name, tensor) for tensor in tensors)
            return output

        return mock.patch.dict(vars(layer), call=call)

    with contextlib.ExitStack() as stack, tf.GradientTape(persistent=True) as tape:
        for layer in layers:
            stack.enter_context(record_outputs(layer))
        losses, weight_gradients = run_step()
    gradients = [
        (name, "activations", gradient)
        for loss in losses
        for (name, _), gradient in zip(outputs, tape.gradient(loss, [output for _, output in outputs]))
    ]
    owners = {id(variable): layer.name for layer in layers for variable in layer.trainable_variables}
    for variable, gradient in weight_gradients:
        gradients.append((owners.get(id(variable)) or task.get_variable_path(variable), "weights", gradient))
    return [
        {"layer": name, "kind": kind, "exponent": int(exponent), "count": int(count)}
        for name, kind, gradient in gradients
        if gradient is not None
        for exponent, count in zip(*_compute_histogram(gradient))
    ]


def _compute_histogram(gradient: Any) -> tuple[np.ndarray, np.ndarray]:
    magnitudes = np.abs(np.float32(getattr(gradient, "values", gradient))).ravel()
    magnitudes = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    return np.unique(np.frexp(magnitudes)[1] - 1, return_counts=True)
