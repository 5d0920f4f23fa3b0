"""TensorFlow's eager runtime: watching its operations, and its seeds."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from lossscale._private import lookup


@contextlib.contextmanager
def observe_operations(record: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Calls `record(type, inputs, outputs)` after each operation of this thread. Fallback: it is never called."""
    module = "tensorflow.python.framework.op_callbacks"
    add, remove = lookup.find_attribute(module, "add_op_callback"), lookup.find_attribute(module, "remove_op_callback")

    def callback(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        record(tf.compat.as_str(kind), inputs, outputs)

    with contextlib.ExitStack() as undo:
        if add is not None and remove is not None:
            add(callback)
            undo.callback(remove, callback)
        yield


@contextlib.contextmanager
def isolate_operation_seeds() -> Iterator[None]:
    """Spares the sequence that `tf.random.set_seed` began. Fallback: unseeded `tf.random` calls move it on."""
    context = lookup.find_attribute("tensorflow.python.eager.context", "context")
    own = vars(context()) if context else {}
    with contextlib.ExitStack() as undo:
        if "_rng" in own:
            undo.callback(own.__setitem__, "_rng", own["_rng"])
            own["_rng"] = type(own["_rng"])("diagnose")
        yield
