"""Observing gradient tapes, operations and the arguments of traced functions."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lossscale._private import lookup

_RECORD = "tensorflow.python.eager.record"
_CALLBACKS = "tensorflow.python.framework.op_callbacks"


def call_on_backward(output: tf.Tensor, source: tf.Tensor, callback: Callable[[], None], is_identity: bool) -> bool:
    """Records `output` as computed from `source`, so that a backward pass through it calls `callback`.

    With `is_identity` the gradient flows on to `source`. Fallback: returns False, and records nothing.
    """
    record_operation = lookup.find_attribute(_RECORD, "record_operation")
    if record_operation is None:
        return False

    def compute_backward(gradient: tf.Tensor) -> list[tf.Tensor | None]:
        callback()
        return [gradient if is_identity else None]

    record_operation("lossscale_marker", [output], [source], compute_backward, lambda tangent: [tangent])
    return True


def is_watched(tensor: tf.Tensor) -> bool:
    """Returns whether an active tape can differentiate `tensor`. Fallback: False, so no mixed loss is detected."""
    should_record = lookup.find_attribute(_RECORD, "should_record_backprop")
    return should_record is not None and bool(should_record([tensor]))


def add_operation_callback(callback: Callable[[str, Any, Any], None]) -> Callable[[], None]:
    """Calls `callback(type, inputs, outputs)` after each operation of this thread, and returns how to remove it.

    Fallback: it is never called.
    """
    add = lookup.find_attribute(_CALLBACKS, "add_op_callback")
    remove = lookup.find_attribute(_CALLBACKS, "remove_op_callback")
    if add is None or remove is None:
        return lambda: None

    def forward_call(op_type: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        callback(tf.compat.as_str(op_type), inputs, outputs)

    add(forward_call)
    return functools.partial(remove, forward_call)


def call_on_function_argument(tensor: tf.Tensor, callback: Callable[[tf.Tensor], None]) -> None:
    """Calls `callback(tensor)` when the eager `tensor` is passed to a `tf.function`. Fallback: it is never called."""
    vars(tensor)["__tf_tracing_type__"] = functools.partial(_get_tracing_type, weakref.ref(tensor), callback)


def _get_tracing_type(reference: Callable[[], Any], callback: Callable[[tf.Tensor], None], context: Any) -> Any:
    tensor = reference()
    callback(tensor)
    return type(tensor).__tf_tracing_type__(tensor, context)
