"""Operations on dense, sparse, missing and complex gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lossscale import _variables

Gradient = Any  # A tf.Tensor, a tf.IndexedSlices or None.


def get_max_value(dtype: tf.DType) -> float:
    return float(dtype.real_dtype.max)


def is_within_bound(tensor: tf.Tensor, bound: Any = None) -> tf.Tensor:
    """Element by element, whether it is within `bound`, by default its dtype's range. NaN is not.

    Not always `is_finite`: XLA may hold a float16 value in float32, where it is finite until it is stored. And not
    `<=`: TensorFlow's graph optimizer rewrites "not <=" as ">", which lets NaN through.
    """
    if bound is None and tensor.dtype in (tf.float32, tf.float64):
        return tf.math.is_finite(tensor)
    bound = get_max_value(tensor.dtype) if bound is None else bound
    sizes = [tf.abs(cast(part, get_wide_dtype(part.dtype))) for part in split_complex(tensor)]
    return functools.reduce(tf.logical_and, (tf.equal(tf.minimum(size, bound), size) for size in sizes))


def all_finite(tensor: tf.Tensor) -> tf.Tensor:
    return is_within_bound(tensor) if tensor.shape.rank == 0 else tf.reduce_all(is_within_bound(tensor))


def get_wide_dtype(dtype: tf.DType) -> tf.DType:
    """Returns `dtype` if it is float64 or complex, and float32 otherwise."""
    return dtype if dtype.is_complex or dtype == tf.float64 else tf.float32


def cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts `tensor`, avoiding the eager overhead of `tf.cast` if the dtype already matches."""
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def split_complex(tensor: tf.Tensor) -> list[tf.Tensor]:
    return [tf.math.real(tensor), tf.math.imag(tensor)] if tensor.dtype.is_complex else [tensor]


def is_sparse(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def get_values(gradient: Gradient) -> tf.Tensor:
    return gradient.values if is_sparse(gradient) else gradient


def replace_values(gradient: Gradient, new: tf.Tensor) -> Gradient:
    return tf.IndexedSlices(new, gradient.indices, gradient.dense_shape) if is_sparse(gradient) else new


def multiply(gradient: Gradient, factor: tf.Tensor) -> Gradient:
    if gradient is None:
        return None
    dtype = get_wide_dtype(gradient.dtype)
    return replace_values(gradient, cast(cast(get_values(gradient), dtype) * cast(factor, dtype), gradient.dtype))


def to_dense(gradient: Gradient, variable: _variables.Variable) -> Gradient:
    if not is_sparse(gradient):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])


def get_kinds(gradients: Sequence[Gradient]) -> list[Any]:
    """Returns, for each gradient, its index dtype if it is sparse, and otherwise whether it is present."""
    return [g.indices.dtype.name if is_sparse(g) else g is not None for g in gradients]


def convert_gradient(gradient: Any, dtype_hint: tf.DType = tf.float32) -> Gradient:
    if gradient is None or isinstance(gradient, tf.Tensor):
        return gradient
    if is_sparse(gradient):
        converted = tf.convert_to_tensor(gradient.values, dtype_hint=dtype_hint)
        return tf.IndexedSlices(converted, tf.convert_to_tensor(gradient.indices), gradient.dense_shape)
    return tf.convert_to_tensor(gradient, dtype_hint=dtype_hint)


def validate_gradients(gradients: Sequence[Any], variables: Sequence[_variables.Variable]) -> list[Gradient]:
    """Returns each gradient with the dtype and static shape of its variable, or raises on a mismatch."""
    if len(gradients) != len(variables):
        raise ValueError(f"Got {len(gradients)} gradients for {len(variables)} variables. Pass one for each, or None.")
    for variable in variables:
        if not _variables.is_variable(variable):
            raise TypeError(f"Expected a variable, got {type(variable).__name__}. The order is (gradient, variable).")
    if gradients and all(g is None for g in gradients):
        raise ValueError("No gradients provided for any variable. Call scale_loss inside the gradient tape.")
    return list(map(_validate_gradient, gradients, variables))


def _validate_gradient(gradient: Any, variable: _variables.Variable) -> Gradient:
    dtype, shape = _variables.get_dtype(variable), variable.shape
    gradient = convert_gradient(gradient, dtype)
    if gradient is None or (isinstance(gradient, tf.Tensor) and gradient.dtype == dtype and gradient.shape == shape):
        return gradient
    tensor = get_values(gradient)
    expected = tf.TensorShape([None, *shape[1:]]) if is_sparse(gradient) else shape
    dtype_fits = tensor.dtype.is_floating or (tensor.dtype.is_complex and dtype.is_complex)
    if not dtype_fits or not tensor.shape.is_compatible_with(expected):
        raise ValueError(
            f"The gradient for {_variables.get_path(variable)} is {tensor.dtype.name} with shape "
            f"{tensor.shape}, but the variable is {dtype.name} with shape {shape}. Pass gradients and variables in "
            "the same order."
        )
    tensor = tf.cast(tensor, dtype)
    if not tensor.shape.is_subtype_of(expected):
        tensor = tf.ensure_shape(tensor, expected)
    return replace_values(gradient, tensor)
