"""Replica and cross-replica contexts, and variable creation from either."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lossscale import _private, _variables


def require_replica_context(call: str) -> tf.distribute.ReplicaContext:
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(f"{call} was called in a strategy's scope but outside a replica. Call it inside strategy.run.")
    return context


def get_strategy_or_none() -> tf.distribute.Strategy | None:
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def is_in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def supports_merge_call() -> bool:
    """Returns whether a strategy is active and its replicas can use `merge_call`."""
    return tf.distribute.has_strategy() and _private.tensorflow.uses_merge_call(tf.distribute.get_strategy())


def lacks_merge_call() -> bool:
    return tf.distribute.has_strategy() and not supports_merge_call()


def assign_own_copy(variable: tf.Variable, value: tf.Tensor) -> Any:
    """Assigns the current replica's copy without communication, or every copy outside a replica."""
    if is_in_replica():
        return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    return variable.assign(value, read_value=False)


def run_in_creation_scope(strategy: tf.distribute.Strategy | None, function: Callable[[], None]) -> None:
    """Calls `function` in a context that can create variables for all replicas of `strategy`."""
    if not is_in_replica():
        with tf.init_scope(), contextlib.nullcontext() if strategy is None else strategy.scope():
            function()
    elif _variables.is_in_v1_graph():
        tf.distribute.get_replica_context().merge_call(lambda _: run_in_creation_scope(strategy, function))
    else:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # Only a new one is free of this replica's context.
            thread.submit(run_in_creation_scope, strategy, function).result()
