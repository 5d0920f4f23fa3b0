"""Cross-replica reduction with no strategy, with `merge_call`, and with collectives, behind one interface."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _replicas, _variables
from lossscale._gradients import Gradient
from lossscale._variables import Variable


class OneDevice:
    """No strategy, or a single copy of the variables."""

    distributed = False

    def all_reduce(self, buffers: Sequence[Any], destinations: Variable | None) -> list[Any]:
        """Sums `buffers` over all replicas, onto the devices of `destinations`, or onto their own if it is None."""
        return list(buffers)

    def create_copy_contexts(self, variable: Variable) -> list[AbstractContextManager[Any]]:
        """Returns a context for each copy of `variable`, in which mirrored variables resolve to that copy."""
        return [contextlib.nullcontext()]

    def select_replica(self, values: Any, index: int) -> Any:
        """Returns the components of replica `index` from a structure of per-replica `values`."""
        return values

    def select_first_copy(self, sums: Any) -> Any:
        """Returns the first copy of a result of `all_reduce`."""
        return sums


class MergeCall(OneDevice):
    """Inside `merge_call`: one thread acts for all replicas of this process."""

    distributed = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy

    def all_reduce(self, buffers: Sequence[Any], destinations: Variable | None) -> list[Any]:
        sums: dict[int, Any] = {}
        for batch in _group_by_dtype(self.select_replica(buffers, 0)):
            pairs = [
                (buffers[i], buffers[i] if destinations is None else _variables.get_tf_variable(destinations))
                for i in batch
            ]
            sums.update(zip(batch, self.strategy.extended.batch_reduce_to("SUM", pairs), strict=True))
        return [sums[i] for i in range(len(buffers))]

    def create_copy_contexts(self, variable: Variable) -> list[AbstractContextManager[Any]]:
        variable = _variables.get_tf_variable(variable)
        if getattr(variable, "distribute_strategy", None) is not self.strategy:
            return [tf.device(variable.device)]
        return _private.tensorflow.create_copy_contexts([copy.device for copy in _variables.get_copies(variable)])

    def select_replica(self, values: Any, index: int) -> Any:
        def select_local(value: Any) -> Any:
            is_distributed = isinstance(value, tf.distribute.DistributedValues)
            return self.strategy.experimental_local_results(value)[index] if is_distributed else value

        return tf.nest.map_structure(select_local, values)

    def select_first_copy(self, sums: Any) -> Any:
        """A graph drops NCCL's operation on a device whose copy nothing uses, and the others then wait for ever."""

        def wait_for_all_copies(total: Any) -> Gradient:
            copies = self.strategy.experimental_local_results(total)
            with tf.control_dependencies(list(map(_gradients.get_values, copies))):
                return _gradients.replace_values(copies[0], tf.identity(_gradients.get_values(copies[0])))

        return tf.nest.map_structure(wait_for_all_copies, sums)


class Collectives(OneDevice):
    """Replicas without `merge_call`, as with XLA on several GPUs. Each runs the whole step."""

    distributed = True

    def all_reduce(self, buffers: Sequence[Any], destinations: Variable | None) -> list[Any]:
        context, sums = tf.distribute.get_replica_context(), dict[int, Any]()
        for batch in _group_by_dtype(buffers):
            sums.update(zip(batch, context.all_reduce("SUM", [buffers[i] for i in batch]), strict=True))
        return [sums[i] for i in range(len(buffers))]

    def create_copy_contexts(self, variable: Variable) -> list[AbstractContextManager[Any]]:
        return [_private.tensorflow.use_own_copy()]


def get_reducer() -> OneDevice:
    """Returns the reducer for the current strategy. Call it inside `merge_call` if the strategy supports that."""
    if not tf.distribute.has_strategy():
        return OneDevice()
    return MergeCall(tf.distribute.get_strategy()) if _replicas.supports_merge_call() else Collectives()


def _group_by_dtype(buffers: Sequence[Gradient]) -> list[list[int]]:
    """One all-reduce for each dtype: GPU all-reduces join their inputs, which needs them to match."""
    batches = defaultdict(list)
    for i, buffer in enumerate(buffers):
        batches[buffer.dtype].append(i)
    return list(batches.values())


def copy_per_replica(buffers: Sequence[Gradient]) -> list[Gradient]:
    """Returns identities of `buffers`, since `merge_call` sums a tensor that all replicas share only once."""
    return [_gradients.replace_values(b, tf.identity(_gradients.get_values(b))) for b in buffers]


def check_replicas_agree(kinds: Any) -> None:
    """Raises `ValueError` unless all replicas pass equal `kinds`. Call it in a replica context."""

    def compare_kinds(strategy: tf.distribute.Strategy, per_replica_kinds: Any) -> None:
        if len(set(strategy.experimental_local_results(per_replica_kinds))) > 1:
            raise ValueError(
                "The replicas disagree on which gradients are missing or sparse, so they cannot be added up. "
                "Give every replica a gradient of the same kind for each variable, zeros if need be."
            )

    tf.distribute.get_replica_context().merge_call(compare_kinds, args=(str(kinds),))
