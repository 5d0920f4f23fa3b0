"""TensorFlow's graphs, tapes and strategies."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from lossscale._private import lookup

_CONTEXT, _DISTRIBUTE = "tensorflow.python.eager.context", "tensorflow.python.distribute.distribute_lib"


def is_in_xla() -> bool:
    """Whether XLA will compile what is being traced. Fallback: no, which only costs a nested function."""
    check = lookup.find_attribute("tensorflow.python.ops.control_flow_util", "GraphOrParentsInXlaContext")
    return not tf.executing_eagerly() and check is not None and bool(check(tf.compat.v1.get_default_graph()))


def is_exporting() -> bool:
    """Returns whether `tf.saved_model.save` is running, which traces each function again. Fallback: False."""
    check = lookup.find_attribute("tensorflow.python.saved_model.save_context", "in_save_context")
    return check is not None and bool(check())


def uses_merge_call(strategy: tf.distribute.Strategy) -> bool:
    """False where replicas never meet on the host: XLA on several GPUs. Fallback: they do."""
    return bool(getattr(strategy.extended, "_use_merge_call", lambda: True)())


def count_traced_collectives() -> int:
    """How many operations of the graph being traced talk to other replicas. Fallback: calls are not looked into."""
    if tf.executing_eagerly() or not tf.distribute.has_strategy():
        return 0

    def is_collective(op: tf.Operation) -> bool:
        if op.type.endswith("PartitionedCall") and "_collective_manager_ids" in op.node_def.attr:
            return bool(op.get_attr("_collective_manager_ids"))
        return bool(op.type.startswith("Collective"))

    return sum(map(is_collective, tf.compat.v1.get_default_graph().get_operations()))


def is_tape_recording() -> bool:
    """Whether any gradient tape is active. Fallback: yes, which costs one more backward pass."""
    check = lookup.find_attribute("tensorflow.python.eager.record", "could_possibly_record")
    return check is None or bool(check())


def pause_recording() -> contextlib.AbstractContextManager[Any]:
    """Hides an update from active tapes. Fallback: they record it, and nothing asks them about it."""
    return (lookup.find_attribute("tensorflow.python.eager.record", "stop_recording") or contextlib.nullcontext)()


def create_copy_contexts(devices: Sequence[str]) -> list[contextlib.AbstractContextManager[Any]]:
    """Inside `merge_call`, a context for each of a variable's devices, in which mirrored variables mean that copy.

    Fallback: one context that does nothing, in which a variable is read from its first copy and written to all.
    """
    update_context = lookup.find_attribute(_DISTRIBUTE, "UpdateContext")

    @contextlib.contextmanager
    def enter_copy(index: int) -> Iterator[None]:
        with tf.device(devices[index]), update_context(index):
            yield

    return [contextlib.nullcontext()] if update_context is None else list(map(enter_copy, range(len(devices))))


@contextlib.contextmanager
def use_own_copy() -> Iterator[None]:
    """In a replica, makes each mirrored variable mean this replica's copy.

    Fallback: it stays replica code, where a variable's own aggregation applies.
    """
    names = ("UpdateContext", "_CrossReplicaThreadMode", "_push_per_thread_mode", "_pop_per_thread_mode")
    update_context, mode, push, pop = private_api = [lookup.find_attribute(_DISTRIBUTE, name) for name in names]
    replica_id = lookup.find_attribute("tensorflow.python.distribute.values_util", "get_current_replica_id_as_int")
    with contextlib.ExitStack() as exit_stack:
        if all(private_api) and replica_id:
            index = replica_id()
            push(mode(tf.distribute.get_strategy()))
            exit_stack.callback(pop)
            exit_stack.enter_context(update_context(index))
        yield


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` is on. Fallback: yes, which only keeps sparse updates out of XLA."""
    check = lookup.find_attribute("tensorflow.python.framework.config", "is_op_determinism_enabled")
    return check is None or bool(check())


def are_devices_initialized() -> bool:
    """Whether eager code has taken the devices' memory already. Fallback: no, and a v1 graph does without XLA."""
    context = lookup.find_attribute(_CONTEXT, "context")
    return context is not None and bool(getattr(context(), "_initialized", False))


def enter_eager_mode() -> contextlib.AbstractContextManager[Any]:
    """For a new thread. Fallback: that is eager by itself, unless eager execution has been disabled."""
    return (lookup.find_attribute(_CONTEXT, "eager_mode") or contextlib.nullcontext)()


def register_functions(definitions: Sequence[Any]) -> bool:
    """Lets these functions outlive the trace that made them. Fallback: False, and no compiled program is shared."""
    context = lookup.find_attribute(_CONTEXT, "context")
    if context is None or not hasattr(context(), "add_function_def"):
        return False
    for definition in definitions:
        context().add_function_def(definition)
    return True


def get_serial(value: Any) -> int:
    """Returns a number that grows with each new eager tensor, or each operation of a graph. Fallback: 0."""
    return int(getattr(value, "_id", 0))
