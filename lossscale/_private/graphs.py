"""Inspecting and editing a function graph while it is traced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from lossscale import _variables
from lossscale._private import lookup
from lossscale._private import tensorflow as private_tf

# TensorFlow conservatively counts these as writes of their resource inputs.
_NON_WRITING_TYPES = ("Identity", "IdentityN", "VarIsInitializedOp", "DisableCopyOnRead")


def count_operations(graph: tf.Graph) -> int:
    """Returns `len(graph.get_operations())`. Fallback: it builds that list."""
    return int(graph.num_operations() if hasattr(graph, "num_operations") else len(graph.get_operations()))


def is_visible(graph: tf.Graph | None) -> bool:
    """Returns whether the current code can use tensors of `graph`, where None stands for eager code."""
    current = _variables.get_current_graph()
    while current is not None and current is not graph and hasattr(current, "outer_graph"):
        current = current.outer_graph
        if graph is None:
            return False
    return current is graph


def get_external_captures(graph: tf.Graph) -> dict[int, tf.Tensor]:
    """Returns the outer tensor behind each captured tensor of `graph`, by the `id` of the latter."""
    return {id(internal): external for external, internal in getattr(graph, "captures", ())}


def get_container(variable: tf.Variable) -> tf.Variable:
    """Returns the distributed variable that has `variable` as a component, or `variable`. Fallback: `variable`."""
    attributes = vars(variable)
    handle_attributes = getattr(attributes.get("_handle"), "__dict__", {})
    reference = attributes.get("_aggregating_container") or handle_attributes.get("_distributed_container")
    container = None if reference is None else reference()
    return variable if container is None else container


def index_variables_by_handle(graph: tf.Graph) -> dict[int, tf.Variable]:
    """Returns the variable copies that `graph` uses, by the `id` of their handles in it. Fallback: none."""
    used = getattr(graph, "variables", ()) or getattr(graph, "_watched_variables", ())
    # The result of `assign` is another object with the same handle.
    variables = [variable for variable in used if type(variable).__name__ != "_UnreadVariable"]
    copies = {id(copy.handle): copy for variable in variables for copy in _variables.get_copies(variable)}
    captures = get_external_captures(graph)
    return {internal: copies[id(external)] for internal, external in captures.items() if id(external) in copies}


def get_written_handles(operation: tf.Operation) -> list[tf.Tensor]:
    """Returns the resources that `operation` may write, also inside a function, branch or loop. Fallback: none."""
    handles = [tensor for tensor in operation.inputs if tensor.dtype == tf.resource]
    if not handles or operation.type in _NON_WRITING_TYPES:
        return []
    module = "tensorflow.python.framework.auto_control_deps_utils"
    split_inputs = lookup.find_attribute(module, "get_read_write_resource_inputs")
    written = () if split_inputs is None else split_inputs(operation)[1]
    return [handle for handle in handles if handle in written]


def read_before(write: tf.Operation, handle: tf.Tensor, variable: tf.Variable) -> tf.Tensor | None:
    """Returns the value of `variable` just before `write`, inserting a read if there is none. Fallback: None."""
    earlier = [op for op in handle.consumers() if private_tf.get_serial(op) < private_tf.get_serial(write)]
    latest = max(earlier, key=private_tf.get_serial, default=None)
    if latest is not None and latest.type == "ReadVariableOp":
        return latest.outputs[0]
    manager = getattr(write.graph, "experimental_acd_manager", None)
    if manager is None or not hasattr(write, "_add_control_input"):
        return None
    with private_tf.pause_recording(), tf.control_dependencies(None), tf.control_dependencies(earlier):
        with tf.device(write.device or None):
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
        value.set_shape(variable.shape)
    manager.run_independently(value.op)  # Automatic control dependencies would order it after `write`.
    write._add_control_input(value.op)
    return value


def insert_read(
    handle: tf.Tensor, variable: tf.Variable, after: Sequence[tf.Operation], before: Sequence[tf.Operation]
) -> tf.Tensor:
    """Reads `variable` between existing operations. Call it from a callback of `call_before_return`."""
    with tf.control_dependencies(after):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    _order_before(value.op, before)
    return value


def insert_assignment(handle: tf.Tensor, value: tf.Tensor, before: Sequence[tf.Operation]) -> None:
    """Assigns `value` before existing operations. Call it from a callback of `call_before_return`."""
    _order_before(tf.raw_ops.AssignVariableOp(resource=handle, value=value), before)


def _order_before(operation: tf.Operation, successors: Sequence[tf.Operation]) -> None:
    operation.graph.experimental_acd_manager.run_independently(operation)
    for successor in successors:
        successor._add_control_input(operation)


def call_before_return(graph: tf.Graph, callback: Callable[[], None]) -> None:
    """Calls `callback` once the Python function of `graph` has returned a tensor. Fallback: it is never called."""
    manager: Any = getattr(graph, "experimental_acd_manager", None)
    if not (hasattr(manager, "mark_as_return") and hasattr(tf.Operation, "_add_control_input")):
        return

    def mark_as_return(tensor: Any) -> Any:
        del manager.mark_as_return
        callback()
        return manager.mark_as_return(tensor)

    manager.mark_as_return = mark_as_return


def replace_assigned_value(assignment: tf.Operation, value: tf.Tensor) -> None:
    """Makes an `AssignVariableOp` write `value`. Fallback: another assignment follows it."""
    if hasattr(assignment, "_update_input"):
        assignment._update_input(1, value)
    else:
        tf.raw_ops.AssignVariableOp(resource=assignment.inputs[0], value=value)


def get_assigned_values(operations: Iterable[Any]) -> list[tf.Tensor]:
    return [op.inputs[1] for op in operations if op.type.startswith("Assign") and op.type.endswith("VariableOp")]


def get_attributes(graph: Any) -> dict[str, Any]:
    """Returns a dictionary that belongs to `graph`, and is freed with it."""
    if not hasattr(graph, "_lossscale_attributes"):
        graph._lossscale_attributes = {}
    return graph._lossscale_attributes
