"""Reductions that give the same numbers on any number of replicas."""

import functools
import math
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _replicas


@tf.autograph.experimental.do_not_convert
def reduce_loss(losses: Any, weights: Any = None, *, denominator: Any = None) -> tf.Tensor:
    """This replica's share of the weighted mean of `losses` over all replicas, in float32 or wider.

    Summed over replicas, as optimizers sum gradients, the result is
    `sum(weights * losses) / sum(weights)` over every element on every replica, however uneven the
    shards are. No weight at all gives 0. A scalar, such as a weight penalty, counts once.

    >>> float(reduce_loss([[1.0, 3.0], [5.0, float("nan")]], weights=[[1, 1], [1, 0]]))
    3.0

    Args:
        losses: unreduced losses of shape `[batch, ...]`, dense or ragged, or a scalar. What a
            Keras mask on this tensor hides has weight 0.
        weights: lines up with the leading axes of `losses` and is broadcast to all of them; further
            axes of size 1 are dropped. An element of weight 0 counts for nothing, even when it is not finite.
        denominator: a positive number to divide by instead of the sum of weights, which saves the
            all-reduce. Use it for accumulation, and inside `tf.cond` or a nested `tf.function`.
    """
    context = _replicas.require_replica_context("reduce_loss")
    if isinstance(losses, tf.RaggedTensor):
        losses, weights = _pad_ragged(losses, weights)
    mask, losses = _private.keras.get_keras_mask(losses), tf.convert_to_tensor(losses)
    dtype = _gradients.get_wide_dtype(losses.dtype)
    losses = tf.cast(losses, dtype)
    factors = [_broadcast_weights(factor, losses) for factor in (weights, mask) if factor is not None]
    if not factors:
        total, weight = tf.reduce_sum(losses), tf.cast(tf.size(losses, tf.int64), dtype)
    else:
        weights = functools.reduce(tf.multiply, factors)
        counted = tf.where(tf.equal(weights, 0), tf.zeros_like(losses), losses)
        total, weight = tf.reduce_sum(weights * counted), tf.reduce_sum(weights)
    replica_count = context.num_replicas_in_sync if losses.shape.rank == 0 else 1
    if denominator is not None:
        return total / (_validate_denominator(denominator, dtype) * replica_count)
    if losses.shape.rank == 0 and weights is None:
        return total / replica_count
    if context.num_replicas_in_sync > 1:
        try:
            weight = context.all_reduce("SUM", weight)
        except RuntimeError as error:
            raise RuntimeError(
                "reduce_loss cannot add up the replicas' weights inside tf.cond, a loop or a nested tf.function. "
                "Call it outside, or pass denominator=."
            ) from error
    return tf.math.divide_no_nan(total, weight)


def _pad_ragged(losses: tf.RaggedTensor, weights: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the padded losses, and weights that are 0 on the padding."""
    mask = tf.ones_like(losses, _gradients.get_wide_dtype(losses.dtype)).to_tensor()
    if weights is not None:
        mask *= _broadcast_weights(weights.to_tensor() if isinstance(weights, tf.RaggedTensor) else weights, mask)
    return losses.to_tensor(), mask


def _broadcast_weights(weights: Any, losses: tf.Tensor) -> tf.Tensor:
    weights = tf.cast(tf.convert_to_tensor(weights, dtype_hint=losses.dtype), losses.dtype)
    message = "weights must line up with the leading axes of losses, but their shapes are"
    if weights.shape.rank is not None and losses.shape.rank is not None:
        sizes = zip(weights.shape, [*losses.shape, *[1] * weights.shape.rank])
        if any(w not in (1, n, None) and n is not None for w, n in sizes):
            raise ValueError(f"{message} {weights.shape} and {losses.shape}.")
    padded = tf.concat([tf.shape(weights), tf.ones_like(tf.shape(losses))], 0)[: tf.rank(losses)]
    checks = []
    if not (weights.shape.is_fully_defined() and losses.shape.is_fully_defined()):
        is_compatible = tf.reduce_all(tf.equal(padded, 1) | tf.equal(padded, tf.shape(losses)))
        is_compatible &= tf.equal(tf.reduce_prod(padded), tf.size(weights))
        checks.append(tf.debugging.Assert(is_compatible, [message, tf.shape(weights), tf.shape(losses)], summarize=8))
    with tf.control_dependencies(checks):
        return tf.broadcast_to(tf.reshape(weights, padded), tf.shape(losses))


def _validate_denominator(denominator: Any, dtype: tf.DType) -> tf.Tensor:
    message = "denominator must be one finite number above 0, got"
    value = tf.convert_to_tensor(denominator, dtype_hint=dtype)
    static_value = tf.get_static_value(value)
    if value.shape.rank not in (0, None) or (static_value is not None and not 0 < static_value < math.inf):
        raise ValueError(f"{message} {value if static_value is None else static_value}.")
    value = tf.cast(value, dtype)
    if static_value is not None:
        return value
    with tf.control_dependencies([tf.debugging.Assert((value > 0) & tf.math.is_finite(value), [message, value])]):
        return tf.identity(value)


@tf.autograph.experimental.do_not_convert
def gather(per_replica_values: Any, strategy: tf.distribute.Strategy, *, pad_value: Any = 0) -> Any:
    """Joins the replicas' shards along the batch axis, in replica order and across workers.

    Shards may be uneven or empty. Other axes are padded at their end to the longest shard's size;
    ragged and sparse shards are joined as they are.
    Call it outside `strategy.run`, and on every worker.

    >>> gather({"ids": tf.constant([[1, 2]])}, tf.distribute.get_strategy())["ids"].numpy()
    array([[1, 2]], dtype=int32)

    Args:
        per_replica_values: what `strategy.run` returned: tensors of shape `[batch, ...]`, or a nest of them.
        strategy: the strategy that ran it.
        pad_value: what to pad with.
    """
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise ValueError("gather was called inside strategy.run. Return the shards, and gather the result.")
    return tf.nest.map_structure(
        lambda v: v if v is None else _gather_value(v, strategy, pad_value), per_replica_values
    )


def _gather_value(value: Any, strategy: tf.distribute.Strategy, pad_value: Any) -> tf.Tensor:
    shards, count = list(strategy.experimental_local_results(value)), strategy.num_replicas_in_sync
    across_workers = count > 1 and count > len(strategy.extended.worker_devices)
    if isinstance(shards[0], tf.SparseTensor):
        if across_workers:
            raise ValueError("gather cannot join sparse shards across workers. Return them dense or ragged.")
        return tf.sparse.concat(0, shards, expand_nonconcat_dims=True)
    if any(isinstance(shard, tf.RaggedTensor) for shard in shards):
        if not across_workers:
            return tf.concat(shards, 0)
        parts = strategy.run(lambda shard: (shard.values, shard.row_lengths()), (value,))
        return tf.RaggedTensor.from_row_lengths(*(_gather_value(part, strategy, pad_value) for part in parts))
    shards = [tf.convert_to_tensor(shard) for shard in shards]
    ranks = {shard.shape.rank for shard in shards} - {None}
    if 0 in ranks or len(ranks) > 1:
        shapes = ", ".join(str(shard.shape) for shard in shards)
        raise ValueError(
            f"gather needs shards of one rank with a batch axis, got {shapes}. For scalars use strategy.reduce."
        )
    shapes = tf.stack([tf.shape(shard, tf.int64) for shard in shards])
    if across_workers:
        shapes = strategy.gather(strategy.run(lambda shard: tf.shape(shard, tf.int64)[None], (value,)), 0)
    rows = shapes[:, 0]
    # An empty shard's other axes say nothing, unless all are empty.
    defines_shape = tf.cast((rows > 0) | tf.reduce_all(tf.equal(rows, 0)), tf.int64)
    sizes = tf.reduce_max(shapes[:, 1:] * defines_shape[:, None], 0)
    if not across_workers:
        return tf.concat([_resize_shard(shard, tf.shape(shard, tf.int64)[0], sizes, pad_value) for shard in shards], 0)
    # Collectives take neither empty tensors nor every dtype, so they carry equal blocks of a wide one.
    max_rows, dtype = tf.maximum(tf.reduce_max(rows), 1), shards[0].dtype
    transfer_dtype = tf.int64 if dtype.is_integer or dtype.is_bool else _gradients.get_wide_dtype(dtype)
    blocks = strategy.run(
        lambda shard: tf.cast(_resize_shard(shard, max_rows, tf.maximum(sizes, 1), pad_value), transfer_dtype), (value,)
    )
    joined = tf.boolean_mask(strategy.gather(blocks, 0), tf.reshape(tf.sequence_mask(rows, max_rows), [-1]))
    return _resize_shard(tf.cast(joined, dtype), tf.reduce_sum(rows), sizes, pad_value)


def _resize_shard(shard: tf.Tensor, rows: tf.Tensor, sizes: tf.Tensor, pad_value: Any) -> tf.Tensor:
    shape = tf.concat([[rows], sizes], 0)
    kept = tf.minimum(tf.shape(shard, tf.int64), shape)
    if shard.dtype == tf.string:
        fill = pad_value or ""
    else:
        fill = tf.cast(tf.convert_to_tensor(pad_value, dtype_hint=shard.dtype), shard.dtype)
    padding = tf.stack([tf.zeros_like(shape), shape - kept], 1)
    return tf.pad(tf.slice(shard, tf.zeros_like(shape), kept), padding, constant_values=fill)
