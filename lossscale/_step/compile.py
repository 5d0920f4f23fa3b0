"""Tracing and XLA compilation. Equal steps share one program, since TensorFlow never frees compiled programs."""

import concurrent.futures
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _variables
from lossscale._gradients import Gradient

_CACHE_SIZE = 32
_NAME_ATTRIBUTES = ("_class", "_user_specified_name")


def create_function(python_function: Callable[..., Any], compiled: bool) -> Any:
    """Returns a `tf.function` to trace with `get_specs`. It may capture tensors, and returns one tensor or None."""
    return tf.function(python_function, jit_compile=compiled or None, autograph=False)


def get_specs(inputs: Any) -> Any:
    def get_spec(value: Gradient) -> tf.TypeSpec | None:
        if not _gradients.is_sparse(value):
            return None if value is None else tf.TensorSpec(value.shape, value.dtype)
        rows = [None if tf.executing_eagerly() else value.values.shape[0]]
        return tf.IndexedSlicesSpec([None, *value.values.shape[1:]], value.dtype, value.indices.dtype, None, rows)

    return tf.nest.map_structure(get_spec, inputs)


def pad_sparse_rows(buffers: Sequence[Gradient], compiled: bool) -> list[Gradient]:
    """Pads a variable row count to a power of two with zeros, since XLA recompiles for each row count."""

    def pad_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        values, indices = gradient.values, gradient.indices
        if compiled and (tf.executing_eagerly() or indices.shape[0] is None):
            count, powers = tf.size(indices), tf.constant([2**exponent for exponent in range(6, 31)])
            # A power that is too small wraps round. tf.where would run on the GPU, and the host would wait for it.
            padding = [[0, tf.reduce_min((powers - count) % tf.int32.max)]]
            values, indices = tf.pad(values, padding + [[0, 0]] * (values.shape.rank - 1)), tf.pad(indices, padding)
            values.set_shape([None, *gradient.values.shape[1:]])
        return tf.IndexedSlices(values, indices)

    return [pad_rows(buffer) if _gradients.is_sparse(buffer) else buffer for buffer in buffers]


class Program:
    """A traced function that tapes do not record. If compiled, it runs on `device`."""

    def __init__(self, traced: Any, device: str, compiled: bool) -> None:
        self._call = traced
        if not compiled:
            return
        shared = _get_shared_program(traced)

        def loss_scaled_call(*arguments: Any) -> tf.Tensor | None:
            with tf.device(device):  # XLA reaches only the variables of the device that it is called on.
                if shared is None:
                    return traced(*arguments)
                flat_inputs = [item for item in tf.nest.flatten(arguments, expand_composites=True) if item is not None]
                outputs = shared(*flat_inputs, *traced.captured_inputs)
            return outputs[0] if traced.outputs else None

        self._call = loss_scaled_call
        if tf.executing_eagerly():  # A function that captures its variables is called faster than one given them.
            self._call = create_function(loss_scaled_call, False).get_concrete_function(
                *traced.structured_input_signature[0]
            )

    def __call__(self, *arguments: Any) -> Any:
        with _private.tensorflow.pause_recording():
            return self._call(*arguments)


def get_xla_failure_reason(device_type: str) -> str:
    """Returns why XLA cannot compile for `device_type`, or "". A GPU needs CUDA's libdevice and ptxas."""
    if device_type != "GPU":
        return ""
    if _variables.is_in_v1_graph() and not _private.tensorflow.are_devices_initialized():
        return "trying XLA would take the GPU's memory before the session has said how much to take"
    return _try_xla(device_type)


@functools.cache
def _try_xla(device_type: str) -> str:
    def run_probe() -> None:
        with _private.tensorflow.enter_eager_mode(), tf.device(f"{device_type}:0"):
            create_function(lambda x: tf.sqrt(tf.pow(x, x + 1)), compiled=True)(tf.constant([2.0])).numpy()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # Free of the caller's graph, tapes and replica.
        try:
            thread.submit(run_probe).result()
        except tf.errors.OpError as error:
            lines = error.message.strip().splitlines()
            cause = next((line for line in lines if "libdevice" in line), lines[0])
            return f"XLA cannot compile for this {device_type}: {cause}"
    return ""


def _get_shared_program(traced: Any) -> Any:
    """Returns the program shared by all equal traces. It takes their arguments, then their captured inputs."""
    graph, inputs = traced.graph.as_graph_def(), [tensor.name for tensor in traced.inputs]
    results = [tensor.name for tensor in traced.outputs] + [f"^{op.name}" for op in traced.graph.control_outputs]
    library = {item.signature.name: item for item in graph.library.function}
    digest = hashlib.sha256(repr(_canonicalize_graph(graph.node, [], inputs + results, library)).encode()).digest()
    signature = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in traced.inputs)
    return _import_program(digest, signature, _Source(graph, inputs, results))


@dataclasses.dataclass(frozen=True)
class _Source:
    """A graph that holds no variable, since their handles are among its inputs. It is no part of the cache's key."""

    graph: Any = dataclasses.field(compare=False)
    inputs: list[str] = dataclasses.field(compare=False)
    results: list[str] = dataclasses.field(compare=False)


@functools.lru_cache(_CACHE_SIZE)
def _import_program(_: bytes, signature: Sequence[tf.TensorSpec], source: _Source) -> Any:
    def loss_scaled_update(*inputs: tf.Tensor) -> list[tf.Tensor]:
        flat_inputs = {name: tensor for name, tensor in zip(source.inputs, inputs, strict=True) if name in read_names}
        output_names = [name.lstrip("^") for name in source.results]
        outputs = tf.graph_util.import_graph_def(source.graph, flat_inputs, output_names, name="")
        with tf.control_dependencies([item for item in outputs if not tf.is_tensor(item)]):
            return [tf.identity(item) for item in list(filter(tf.is_tensor, outputs)) or [True]]

    if not _private.tensorflow.register_functions(source.graph.library.function):
        return None
    read_names = {f"{name.removesuffix(':0')}:0" for node in source.graph.node for name in node.input}
    for node in source.graph.node:
        node.attr.pop("_class", None)  # It may name a node outside, and all of a program runs on one device.
        if f"{node.name}:0" in source.inputs:  # Before TensorFlow 2.22, XLA refuses even a placeholder that is unread.
            node.op = "NoOp"
            node.ClearField("attr")
    with tf.init_scope(), tf.device(None):
        return tf.function(loss_scaled_update, jit_compile=True, autograph=False).get_concrete_function(*signature)


def _canonicalize_graph(
    nodes: Sequence[Any], arguments: Sequence[Any], output_names: Sequence[str], library: dict[str, Any]
) -> Any:
    """Returns the structure of a graph with indices for node names, which differ between optimizers."""
    node_indices = {item.name: i for i, item in enumerate([*arguments, *nodes])}

    def canonicalize_edges(names: Sequence[str]) -> Any:
        data = [(node_indices[name.partition(":")[0]], name.partition(":")[2]) for name in names if name[0] != "^"]
        return data, sorted(node_indices[name[1:]] for name in names if name[0] == "^")

    def canonicalize_attribute(value: Any) -> Any:
        if not value.HasField("func"):
            return value.SerializeToString(deterministic=True)
        called = library[value.func.name]
        results = [called.ret[result.name] for result in called.signature.output_arg]
        results += [f"^{name}" for name in called.control_ret.values()]
        return _canonicalize_graph(called.node_def, called.signature.input_arg, results, library)

    rows = [
        (
            n.op,
            n.device,
            canonicalize_edges(n.input),
            [(k, canonicalize_attribute(n.attr[k])) for k in sorted(n.attr) if k not in _NAME_ATTRIBUTES],
        )
        for n in nodes
    ]
    return [argument.type for argument in arguments], rows, canonicalize_edges(output_names)
