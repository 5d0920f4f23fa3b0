"""Finding the writes of a traced forward pass in its graph, and the values before them."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from lossscale import _private, _recording, _variables
from lossscale._recording import Recording, Write
from lossscale._rollback import roles
from lossscale._rollback.roles import Role

_STEP_END = "_lossscale_step_end"
_WRITTEN_VARIABLES = "_lossscale_written_variables"
_NON_FORWARD_FUNCTIONS = ("apply", "apply_gradients", "build")


def mark_step_end() -> None:
    """Records that the operations of the current graph so far belong to earlier steps."""
    if tf.inside_function():
        graph = tf.compat.v1.get_default_graph()
        _private.graphs.get_attributes(graph)[_STEP_END] = _private.graphs.count_operations(graph)


def list_written_variables(graph: tf.Graph) -> list[tf.Variable]:
    """Returns the forward-pass state that the finished function `graph` writes."""
    if _WRITTEN_VARIABLES not in _private.graphs.get_attributes(graph):
        variables = {id(variable): variable for _, _, variable, _ in find_writes(graph, graph.get_operations())}
        _private.graphs.get_attributes(graph)[_WRITTEN_VARIABLES] = [
            v for v in variables.values() if roles.get_role(v) is Role.STATE
        ]
    return list(_private.graphs.get_attributes(graph)[_WRITTEN_VARIABLES])


def scan_recording(recording: Recording) -> None:
    """Adds the writes of a traced forward pass to `recording.writes`.

    They are those inside the tape, and those of layers that ran outside every tape since the previous step.
    """
    graph, span = recording.graph, recording.span
    if graph is None or span is None:
        return
    operations = graph.get_operations()
    if recording.scanned_end is None:
        untaped = set(range(_private.graphs.get_attributes(graph).get(_STEP_END, 0), span.start))
        for other in _recording.get_spans(graph):
            untaped.difference_update(range(other.start, span.start if other.end is None else other.end))
        _add_writes(recording, [operations[index] for index in sorted(untaped)], is_taped=False)
        recording.scanned_end = span.start
    end = len(operations) if span.end is None else span.end
    _add_writes(recording, operations[recording.scanned_end : end], is_taped=True)
    recording.scanned_end = end


def find_writes(
    graph: tf.Graph, operations: Sequence[tf.Operation]
) -> Iterator[tuple[tf.Operation, tf.Tensor, tf.Variable, tf.Variable]]:
    """Yields (operation, handle, variable, written copy of that variable) for each write among `operations`."""
    writes = [(op, handle) for op in operations for handle in _private.graphs.get_written_handles(op)]
    copies = _private.graphs.index_variables_by_handle(graph) if writes else {}
    for operation, handle in writes:
        if id(handle) in copies:
            yield operation, handle, _private.graphs.get_container(copies[id(handle)]), copies[id(handle)]


def _add_writes(recording: Recording, operations: Sequence[tf.Operation], is_taped: bool) -> None:
    is_current = recording.graph is _variables.get_current_graph()
    for operation, handle, variable, copy in find_writes(recording.graph, operations):
        role = roles.get_role(variable)
        if role is Role.IGNORED or id(variable) in recording.writes:
            continue
        # The operations of all replicas are interleaved in one graph, and each replica records its own.
        if is_current and copy.device != _variables.get_current_copy(variable).device:
            continue
        if not _is_forward_write(operation, is_taped):
            continue
        old_value = _private.graphs.read_before(operation, handle, copy) if is_current else None
        increment = _find_increment(operation) if role is Role.LOSS_COUNT else None
        recording.writes[id(variable)] = Write(
            variable,
            recording.graph,
            old_values={} if old_value is None else {copy.device: old_value},
            increments=None if increment is None else {copy.device: increment},
        )


def _is_forward_write(operation: tf.Operation, is_taped: bool) -> bool:
    """Decides by the innermost known function in the traceback that TensorFlow stored with `operation`."""
    for frame in reversed(list(operation.traceback or ())):
        name = frame.name.removeprefix("tf__")  # AutoGraph adds that prefix.
        if name == "call" or name in _NON_FORWARD_FUNCTIONS:
            return name == "call"
    return is_taped


def _find_increment(write: tf.Operation) -> tf.Tensor | None:
    """Returns `n` if `write` is `count.assign_add(n)` or `count.assign(count + n)`."""
    if write.type == "AssignAddVariableOp":
        return write.inputs[1]
    if write.type == "AssignVariableOp" and write.inputs[1].op.type in ("Add", "AddV2"):
        return write.inputs[1].op.inputs[1]
    return None
