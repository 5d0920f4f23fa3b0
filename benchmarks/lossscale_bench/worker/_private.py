"""The suite's uses of private TensorFlow API. Each function states its fallback."""

import contextlib
import gc
import importlib
import inspect
import math
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf


class Frame(NamedTuple):
    path: str
    line: int
    function: str


class Function(NamedTuple):
    name: str
    graph: tf.Graph
    is_compiled: bool  # By XLA.


class EagerCall(NamedTuple):
    """One operation or function that an eager step executed."""

    type: str
    frames: list[Frame]  # Innermost first.
    inputs: list[Hashable]  # The ids of its tensors.
    outputs: list[Hashable]
    function: Function | None
    end_ns: int  # On the clock of `time.time_ns`.


class EagerTrace(NamedTuple):
    calls: list[EagerCall]
    host_reads: int


def get_function(graph: tf.Graph, name: str) -> Function:
    """Returns a function that `graph` calls. No fallback: all supported releases store functions this way."""
    return _wrap_function(graph._get_function(name))


def list_function_op_types(graph: tf.Graph) -> list[str]:
    """Returns the type of each operation in the functions that `graph` calls, directly or not."""
    return [node.op for function in graph._functions.values() for node in function.cached_definition.node_def]


def list_function_graphs() -> list[tf.Graph]:
    """Returns the graph of every live traced function in the process."""
    graph_type = tf.__internal__.FuncGraph
    return [each for each in gc.get_objects() if type(each) is graph_type]


def _wrap_function(atomic: Any) -> Function:
    attributes = atomic.cached_definition.attr
    is_compiled = "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
    name = tf.compat.as_str(atomic.name)
    if hasattr(atomic, "graph"):
        return Function(name, atomic.graph, is_compiled)
    # A function that came with an imported GraphDef has only its definition.
    converter = importlib.import_module("tensorflow.python.framework.function_def_to_graph")
    return Function(name, converter.function_def_to_graph(atomic.cached_definition), is_compiled)


def _walk_stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)  # The caller of the op callback.
    while frame is not None:
        yield frame
        frame = frame.f_back


def trace_eager_step(step: Callable[[], None]) -> EagerTrace | None:
    """Runs `step` and returns what it executed. Fallback: None, and an eager case has no operation counts."""
    try:
        callbacks = importlib.import_module("tensorflow.python.framework.op_callbacks")
        atomic_type = importlib.import_module(
            "tensorflow.python.eager.polymorphic_function.atomic_function"
        ).AtomicFunction
        has_function = importlib.import_module("tensorflow.python.eager.context").context().has_function
        tensor_type = type(tf.constant(0)).__base__
        read = tensor_type._numpy  # type: ignore[union-attr]
    except (ImportError, AttributeError):
        step()
        return None
    calls: list[EagerCall] = []

    def record_call(op_type: Any, inputs: Any, attributes: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        end_ns = time.time_ns()
        if not tf.executing_eagerly():  # The step is tracing a function, whose call is recorded next.
            return
        op_type = tf.compat.as_str(op_type)
        stack = list(_walk_stack())
        function = None
        if has_function(op_type):
            receivers = (frame.f_locals.get("self") for frame in stack)
            function = next((_wrap_function(each) for each in receivers if isinstance(each, atomic_type)), None)
        frames = [Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in stack]
        input_ids = [tensor._id for tensor in inputs if isinstance(tensor, tf.Tensor)]
        output_ids = [tensor._id for tensor in outputs or () if isinstance(tensor, tf.Tensor)]
        calls.append(EagerCall(op_type, frames, input_ids, output_ids, function, end_ns))

    callbacks.add_op_callback(record_call)
    try:
        with mock.patch.object(tensor_type, "_numpy", autospec=True, side_effect=read) as reads:
            step()
    finally:
        callbacks.remove_op_callback(record_call)
    return EagerTrace(calls, reads.call_count)


def map_gradient_functions() -> dict[tuple[str, str], set[str]]:
    """Returns the forward operation types of each gradient function, by its file and name.

    Fallback: empty, and the source of a gradient operation is TensorFlow's gradient function.
    """
    forward_types: dict[tuple[str, str], set[str]] = {}
    with contextlib.suppress(ImportError, AttributeError):
        registry = importlib.import_module("tensorflow.python.framework.ops")._gradient_registry
        for op_type in registry.list():
            if inspect.isfunction(function := registry.lookup(op_type)):
                key = function.__code__.co_filename, function.__code__.co_name
                forward_types.setdefault(key, set()).add(op_type)
    return forward_types


def read_xspace(data: bytes) -> Any:
    """Parses an .xplane.pb file. Fallback: None, and neither a real GPU's counts nor any profile is known."""
    try:
        return importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XSpace.FromString(data)
    except (ImportError, AttributeError):
        return None


def read_hlo(data: bytes) -> Any:
    """Parses an `HloProto`. Fallback: None, and nothing is counted in XLA's programs."""
    try:
        return importlib.import_module("tensorflow.compiler.xla.service.hlo_pb2").HloProto.FromString(data)
    except (ImportError, AttributeError):
        return None


def get_element_bytes(shape: Any) -> int:
    """Returns the element size of an HLO shape. A type's first number is its bits, as in F16. A token has none."""
    name = shape.DESCRIPTOR.fields_by_name["element_type"].enum_type.values_by_number[shape.element_type].name
    bits = re.search(r"\d+", name)
    return math.ceil(int(bits[0]) / 8) if bits else int(name == "PRED")
