"""Checks the optimizer's arithmetic, on copies of the optimizer and of the weights."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale import _variables
from lossscale._diagnosis import tensors
from lossscale._private import layers as private_layers


@dataclasses.dataclass
class UpdateFault:
    """An update that is not finite.

    Attributes:
        optimizer: the one that does the arithmetic, inside any wrapper.
        weight: the first weight whose update is not finite, if known.
        nonfinite_slot: the path of a variable of the optimizer that was not finite before the step.
    """

    optimizer: Any
    weight: Any = None
    dtype: str = "float32"
    largest_gradient: float = 0.0
    nonfinite_slot: str | None = None


def sample_gradients(gradients: Sequence[Any]) -> list[Any]:
    """Returns all gradients if one has 16 bits, or else the smallest and largest magnitude of each."""
    if any(gradient is not None and gradient.dtype.size == 2 for gradient in gradients):
        return list(gradients)

    def get_extremes(gradient: Any) -> np.ndarray:
        magnitudes = np.abs(tensors.to_numpy(gradient))
        smallest = 0 if isinstance(gradient, tf.IndexedSlices) else magnitudes.min(initial=1)
        return np.array([smallest, magnitudes.max(initial=0)], np.float32)

    return [None if gradient is None else get_extremes(gradient) for gradient in gradients]


def _unwrap_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_multi_optimizer(optimizer: Any) -> bool:
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def find_update_fault(optimizer: Any, weights: Sequence[Any], samples: Sequence[Any]) -> UpdateFault | None:
    """Checks an optimizer of Keras 3 on the result of `sample_gradients`. Raises if it cannot be copied."""
    optimizer = _unwrap_optimizer(optimizer)
    if _is_multi_optimizer(optimizer):
        groups = collections.defaultdict[Any, list[Any]](list)
        for weight, sample in zip(weights, samples):
            groups[private_layers.get_delegate_optimizer(optimizer, weight)].append((weight, sample))
        faults = (find_update_fault(delegate, *zip(*pairs)) for delegate, pairs in groups.items())
        return next(filter(None, faults), None)
    indices = [index for index, sample in enumerate(samples) if sample is not None]
    if not isinstance(optimizer, keras.optimizers.Optimizer) or not indices:
        return None
    for slot in optimizer.variables:
        if not tensors.is_finite(_variables.get_tf_variable(slot)):
            return UpdateFault(optimizer, nonfinite_slot=_variables.get_path(slot))
    if isinstance(samples[indices[0]], np.ndarray):  # One small variable has a row for each weight.
        rows = np.stack([samples[index] for index in indices])
        is_faulty = _get_nonfinite_masks(optimizer, [np.ones_like(rows)], [tf.constant(rows)], [])[0].any(axis=1)
        index = indices[int(np.argmax(np.where(is_faulty, rows[:, 1], -1)))] if is_faulty.any() else None
    else:
        state = [slot.numpy() for slot in optimizer.variables]
        masks = _get_nonfinite_masks(optimizer, [weight.numpy() for weight in weights], samples, state)
        index = next((index for index in indices if masks[index].any()), None)
    if index is None:
        return None
    dtype = _variables.get_dtype(weights[index]).name
    return UpdateFault(optimizer, weights[index], dtype, tensors.get_max_abs(samples[index]))


def find_zero_gradient_fault(optimizer: Any) -> UpdateFault | None:
    """Checks an optimizer with float16 slots on a gradient of 0, which needs no batch."""
    optimizer = _unwrap_optimizer(optimizer)
    if _is_multi_optimizer(optimizer):
        return next(filter(None, map(find_zero_gradient_fault, optimizer.optimizers)), None)
    if isinstance(optimizer, keras.optimizers.Optimizer) and any(v.dtype == "float16" for v in optimizer.variables):
        zeros = np.zeros([2, 2], np.float16)
        if _get_nonfinite_masks(optimizer, [zeros + 1], [tf.constant(zeros)], [])[0].any():
            return UpdateFault(optimizer, dtype="float16")
    return None


def _get_nonfinite_masks(
    optimizer: Any, values: list[np.ndarray], gradients: Sequence[Any], state: list[np.ndarray]
) -> list[np.ndarray]:
    """Returns for each weight the elements at which one step leaves it or one of its slots not finite."""
    config = {**optimizer.get_config(), "learning_rate": float(tf.convert_to_tensor(optimizer.learning_rate))}
    config.update(gradient_accumulation_steps=None, loss_scale_factor=None)

    def run_update() -> list[np.ndarray]:
        copy = type(optimizer).from_config(config)
        weights = [keras.Variable(value, dtype=value.dtype.name, name=f"copy{i}x") for i, value in enumerate(values)]
        copy.build(weights)
        if [value.shape for value in state] == [tuple(slot.shape) for slot in copy.variables]:
            copy.set_weights(state)
        copy.apply_gradients([pair for pair in zip(gradients, weights) if pair[0] is not None])
        masks = [np.array(~np.isfinite(tensors.to_numpy(weight.value))) for weight in weights]
        for slot in (slot for slot in copy.variables if not tensors.is_finite(slot.value)):
            for weight, mask in zip(weights, masks):
                if weight.name in slot.path:
                    mask |= ~np.isfinite(tensors.to_numpy(slot.value)) if slot.shape == weight.shape else True
        return masks

    # Strategies, tapes and Keras's name counters are thread-local, so a new thread neither uses nor changes them.
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(run_update).result()
