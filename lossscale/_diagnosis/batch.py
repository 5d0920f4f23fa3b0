"""Converts the user's batch and loss as `fit` does."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale._diagnosis import tensors

LossFunction = Callable[[Any], tf.Tensor | None]


def _is_scalar_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, int | float | str) or _is_scalar_list(v) for v in value)


def convert_to_tensors(name: str, structure: Any) -> Any:
    def convert_leaf(leaf: Any) -> Any:
        if leaf is None or (tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable)):
            return leaf
        if not (hasattr(leaf, "__array__") or np.isscalar(leaf) or _is_scalar_list(leaf)):
            raise TypeError(
                f"{name} must be one batch: arrays or tensors, or a list or dict of them, but contains a "
                f"{type(leaf).__name__}. For a dataset, use `x, y = next(iter(dataset))`."
            )
        array = np.asarray(leaf)
        if array.ndim and not len(array):
            raise ValueError(f"{name} has no examples: its shape is {array.shape}.")
        tensor = tf.constant(array)
        return tf.cast(tensor, keras.config.floatx()) if tensor.dtype == tf.float64 else tensor

    return convert_leaf(structure) if _is_scalar_list(structure) else keras.tree.map_structure(convert_leaf, structure)


def describe_nonfinite_values(**structures: Any) -> str | None:
    """Returns a text such as "x['image'] holds NaN or infinity in 3 of 64 values, the first at [2, 0]", or None."""
    for name, structure in structures.items():
        if isinstance(structure, dict | list | tuple):
            items = structure.items() if isinstance(structure, dict) else enumerate(structure)
            if description := describe_nonfinite_values(**{f"{name}[{key!r}]": value for key, value in items}):
                return description
            continue
        for tensor in tensors.get_float_tensors(structure):
            if len(indices := np.argwhere(~np.isfinite(tensors.to_numpy(tensor)))):
                counts = f"{len(indices):,} of {tensor.shape.num_elements():,} values"
                return f"{name} holds NaN or infinity in {counts}, the first at {indices[0].tolist()}"
    return None


def _compute_weighted_mean(loss: Any, y: Any, outputs: Any, sample_weight: Any) -> tf.Tensor:
    """Divides the weighted sum by the number of losses, as Keras does."""
    if sample_weight is not None and isinstance(loss, keras.Loss):
        return tf.reduce_mean(tf.cast(loss(y, outputs, sample_weight), tf.float32))
    losses = tf.cast(loss(y, outputs), tf.float32)
    if sample_weight is None:
        return tf.reduce_mean(losses)
    weights = tf.cast(sample_weight, tf.float32)
    if weights.shape.rank == losses.shape.rank + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape.rank > losses.shape.rank or any(n not in (1, m) for n, m in zip(weights.shape, losses.shape)):
        raise ValueError(
            f"sample_weight has the shape {weights.shape}, and loss returns the shape {losses.shape}. "
            "It must return one loss for each weight."
        )
    return tf.reduce_mean(losses * weights[(..., *[None] * (losses.shape.rank - weights.shape.rank))])


def _resolve_loss(loss: Any) -> Any:
    if isinstance(loss, str):
        function = keras.losses.get(loss)
        if isinstance(function, keras.Loss):
            return function
        return lambda y, outputs: function(y, tf.cast(outputs, tf.float32))
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function loss(y, outputs) or the name of a Keras loss, got {loss!r}.")
    return loss


def build_loss_function(model: keras.Layer, loss: Any, x: Any, y: Any, sample_weight: Any) -> LossFunction:
    """Returns a function from the outputs to the total loss with regularization terms, or to None if there is none."""
    loss = _resolve_loss(loss)
    has_compiled_loss = getattr(model, "loss", None) is not None
    has_custom_loss = isinstance(model, keras.Model) and type(model).compute_loss is not keras.Model.compute_loss

    def compute_total_loss(outputs: Any) -> tf.Tensor | None:
        if loss is None and (has_custom_loss or (has_compiled_loss and y is not None)):
            kwargs = {"training": True} if "training" in inspect.signature(model.compute_loss).parameters else {}
            terms = [model.compute_loss(x, y, outputs, sample_weight, **kwargs)]
        elif loss is None and (has_compiled_loss or y is not None):
            return None
        else:
            terms = [] if loss is None else [_compute_weighted_mean(loss, y, outputs, sample_weight)]
            terms += model.losses
        return tf.add_n([tf.reduce_sum(tf.cast(term, tf.float32)) for term in terms]) if terms else None

    return compute_total_loss
