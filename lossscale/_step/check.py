"""The finiteness and range check of gradients, and unscaling."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lossscale import _gradients, _private
from lossscale._gradients import Gradient, cast, get_max_value, get_values, get_wide_dtype, is_sparse, is_within_bound
from lossscale._step.layout import SMALL, Layout, get_dense_size
from lossscale._step.plan import Plan

_MAX_OPERANDS = 90  # XLA puts at most 96 inputs and outputs in one kernel.
_TARGET_ROW_COUNT = 2048  # About this many rows in one pass, each a block of threads: enough to fill a GPU.


class _Bound(NamedTuple):
    """The largest accepted magnitude in one buffer, before and after unscaling."""

    scaled: tf.Tensor
    unscaled: tf.Tensor
    divisor: tf.Tensor | None


def unscale(layout: Layout, buffers: Sequence[Gradient], divisor: tf.Tensor | None) -> list[Gradient]:
    if divisor is None:
        return list(buffers)
    # Never in half precision, which holds neither a large scale nor its reciprocal.
    dtypes = dict.fromkeys(map(get_wide_dtype, layout.dtypes))
    inverses = {dtype: cast(tf.math.reciprocal(cast(divisor, dtype.real_dtype)), dtype) for dtype in dtypes}

    def divide(tensor: tf.Tensor) -> tf.Tensor:
        inverse = inverses[get_wide_dtype(tensor.dtype)]
        return cast(tf.multiply(cast(tensor, inverse.dtype), inverse), tensor.dtype)

    pairs = zip(layout.groups, buffers, strict=True)
    return [_gradients.replace_values(b, divide(get_values(b))) if group.scaled else b for group, b in pairs]


def compute_max_magnitude(layout: Layout, buffers: Sequence[Gradient]) -> tf.Tensor:
    """Returns the largest magnitude among the gradients that follow the scale."""
    scaled = [get_values(buffer) for group, buffer in zip(layout.groups, buffers, strict=True) if group.scaled]
    magnitudes = [
        tf.cast(tf.reduce_max(tf.abs(p)), tf.float32) for tensor in scaled for p in _gradients.split_complex(tensor)
    ]
    return tf.reduce_max(tf.stack([tf.constant(0.0), *magnitudes]))


def compute_overflow_flags(
    plan: Plan,
    layout: Layout,
    buffers: Sequence[Gradient],
    divisor: tf.Tensor | None = None,
    limits: Mapping[tf.DType, Any] | None = None,
) -> tf.Tensor:
    """Returns, for each gradient, whether an element is non-finite or exceeds `limits` once unscaled."""
    bounds = _compute_bounds(layout, divisor, limits or {})
    if plan.check == "one pass":
        return _check_in_one_pass(layout, buffers, bounds, plan.outputs_first)
    if plan.check == "each":
        return _check_each_gradient(layout, buffers, bounds)
    # A good step reads the gradients once, for their norm. No element is larger than that, and no sum of n rows
    # larger than the root of n times it. Only a norm that is too large gets an exact second look.
    squares = []
    for buffer in buffers:
        rows = tf.cast(tf.size(buffer.indices), tf.float32) if is_sparse(buffer) else None
        for part in _gradients.split_complex(get_values(buffer)):
            half_square = cast(tf.nn.l2_loss(cast(part, get_wide_dtype(part.dtype))), tf.float32)
            squares.append(half_square if rows is None else half_square * rows)
    distinct = {bound.scaled.ref(): bound.scaled for bound in bounds}.values()
    min_bound = functools.reduce(tf.minimum, (cast(bound, tf.float32) for bound in distinct))
    is_norm_within_bound = tf.sqrt(2.5 * tf.add_n(squares)) < min_bound
    return tf.cond(
        is_norm_within_bound,
        lambda: tf.zeros([layout.length], tf.bool),
        lambda: _check_each_gradient(layout, buffers, bounds),
    )


def all_finite(plan: Plan, layout: Layout, buffers: Sequence[Gradient]) -> tf.Tensor:
    if layout.packing != "joined":
        return ~tf.reduce_any(compute_overflow_flags(plan, layout, buffers))
    # With no branch and no tf.unique, either of which would wait for the device. Magnitudes bound a sum of rows.
    sums = [tf.reduce_sum(tf.abs(b.values), 0) if is_sparse(b) else b for b in buffers]
    return functools.reduce(tf.logical_and, map(_gradients.all_finite, sums))


def _compute_bounds(layout: Layout, divisor: tf.Tensor | None, limits: Mapping[tf.DType, Any]) -> list[_Bound]:
    bounds: dict[tuple[tf.DType, bool], _Bound] = {}
    for dtype, scaled in dict.fromkeys(group[1:] for group in layout.groups):
        real_dtype, max_value = get_wide_dtype(dtype).real_dtype, get_max_value(dtype)
        unscaled = tf.cast(
            tf.convert_to_tensor(limits.get(dtype, max_value) if scaled else max_value, dtype_hint=real_dtype),
            real_dtype,
        )
        if scaled and divisor is not None:
            bounds[dtype, scaled] = _Bound(
                tf.minimum(unscaled * cast(divisor, real_dtype), max_value), unscaled, divisor
            )
        else:
            bounds[dtype, scaled] = _Bound(unscaled, unscaled, None)
    return [bounds[group[1:]] for group in layout.groups]


def _get_checked_tensors(gradient: Gradient, bound: _Bound) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns (tensor, bound) pairs: the gradient, and for a sparse one also its summed duplicate rows."""
    if not is_sparse(gradient):
        return [(gradient, bound.scaled)]
    rows = cast(gradient.values, get_wide_dtype(gradient.dtype))
    rows = rows if bound.divisor is None else rows / tf.cast(bound.divisor, rows.dtype)
    return [(gradient.values, bound.scaled), (_sum_duplicate_rows(gradient, rows), bound.unscaled)]


def _sum_duplicate_rows(gradient: tf.IndexedSlices, rows: tf.Tensor) -> tf.Tensor:
    indices, count = gradient.indices, tf.size(gradient.indices)
    if gradient.dense_shape is None or not _private.tensorflow.is_in_xla():
        return tf.math.unsorted_segment_sum(rows, tf.unique(indices).idx, count)
    # XLA would turn tf.unique into a loop over the rows. Here each row finds the first one with its index.
    first = tf.math.unsorted_segment_min(tf.range(count), indices, gradient.dense_shape[0])
    return tf.math.unsorted_segment_sum(rows, tf.gather(first, indices), count)


def _check_each_gradient(layout: Layout, buffers: Sequence[Gradient], bounds: Sequence[_Bound]) -> tf.Tensor:
    """Checks each gradient separately. A stack is checked as one tensor, to keep the graph small."""
    stacks, singles, stacked_order, single_order = [], [], list[int](), list[int]()
    for group, buffer, bound in zip(layout.groups, buffers, bounds, strict=True):
        if layout.packing == "stacked" and len(group.positions) > 1:
            stacks.append(tf.reduce_all(is_within_bound(buffer, bound.scaled), list(range(1, buffer.shape.rank))))
            stacked_order += group.positions
            continue
        for member in layout.split(group, buffer):
            finite_flags = (tf.reduce_all(is_within_bound(*entry)) for entry in _get_checked_tensors(member, bound))
            singles.append(functools.reduce(tf.logical_and, finite_flags))
        single_order += group.positions
    finite_flags = tf.concat(stacks + ([tf.stack(singles)] if singles else []), 0)
    return _scatter_flags(~finite_flags, stacked_order + single_order, layout.length)


def _scatter_flags(flags: tf.Tensor, positions: Sequence[int], length: int) -> tf.Tensor:
    """Returns a vector of `length` with `flags` at `positions`, and False elsewhere."""
    if list(positions) == list(range(length)):
        return flags
    sources = np.full(length, len(positions))
    sources[list(positions)] = np.arange(len(positions))
    return tf.gather(tf.concat([flags, [False]], 0), sources)


def _check_in_one_pass(
    layout: Layout, buffers: Sequence[Gradient], bounds: Sequence[_Bound], transpose: bool
) -> tf.Tensor:
    """Checks up to `_MAX_OPERANDS` gradients per kernel. XLA on a GPU fuses the padding and concatenation."""
    checked = [
        (i, *entry)
        for group, buffer, bound in zip(layout.groups, buffers, bounds, strict=True)
        for i, member in zip(group.positions, layout.split(group, buffer), strict=True)
        for entry in _get_checked_tensors(member, bound)
    ]
    static_entries = [entry for entry in checked if get_dense_size(entry[1])]
    flags = [
        tf.reduce_all(is_within_bound(tensor, bound))[None]
        for _, tensor, bound in checked
        if not get_dense_size(tensor)
    ]
    owners = [i for i, tensor, _ in checked if not get_dense_size(tensor)]
    for start in range(0, len(static_entries), _MAX_OPERANDS):
        chunk = static_entries[start : start + _MAX_OPERANDS]
        width = max(
            SMALL, 2 ** math.ceil(math.log2(sum(get_dense_size(t) or 0 for _, t, _ in chunk) / _TARGET_ROW_COUNT))
        )
        blocks = []
        for i, tensor, bound in chunk:
            if transpose and tensor.shape.rank > 3:  # Then reading it needs no launch of its own.
                tensor = tf.transpose(tensor, np.roll(np.arange(tensor.shape.rank), 1))
            flat = tf.reshape(is_within_bound(tensor, bound), [-1])
            padded = tf.pad(flat, [[0, -flat.shape[0] % width]], constant_values=True)
            blocks.append(tf.reshape(padded, [-1, width]))
            owners += [i] * blocks[-1].shape[0]
        flags.append(tf.reduce_all(tf.concat(blocks, 0), 1))
    owned = tf.equal(np.array(owners, np.int32), tf.range(layout.length)[:, None])
    return tf.reduce_any(~tf.concat(flags, 0) & owned, 1)
