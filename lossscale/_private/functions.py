"""The internals of `tf.function`: running one operation by operation, and discarding its traces."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.ops import custom_gradient, gen_math_ops

from lossscale._private.interception import intercept_calls

FUNCTION_CLASS: type = Function


@contextlib.contextmanager
def inline_functions(is_xla: bool) -> Iterator[None]:
    """Runs this thread's `tf.function`s as Python, so that their operations are observable and no trace is cached.

    Unlike `tf.config.run_functions_eagerly`, it leaves other threads alone and keeps XLA's arithmetic: in a function
    with `jit_compile=True`, or everywhere if `is_xla`, 16-bit sums and means accumulate in float32.
    """

    def call_function(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_xla
        if _needs_graph(function):
            return original(function, *args, **kwargs)
        was_xla = is_xla
        is_xla = was_xla or bool(function._jit_compile)
        try:
            return function.python_function(*args, **kwargs)
        finally:
            is_xla = was_xla

    def reduce_tensor(original: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(input, *args, **kwargs)
        if not is_xla or result.dtype not in (tf.float16, tf.bfloat16) or not tf.executing_eagerly():
            return result
        accurate_result = tf.cast(original(tf.cast(input, tf.float32), *args, **kwargs), result.dtype)
        # XLA compiles the 16-bit operation's gradient, so only the value is replaced.
        return tf.grad_pass_through(lambda _: tf.identity(accurate_result))(result)

    with (
        intercept_calls(Function, "__call__", call_function),
        intercept_calls(gen_math_ops, "mean", reduce_tensor),
        intercept_calls(gen_math_ops, "_sum", reduce_tensor),
    ):
        yield


@contextlib.contextmanager
def detect_custom_gradients() -> Iterator[list[str]]:
    """Yields a list that gains an item when this thread calls a `tf.custom_gradient`, or a graph that may hold one."""
    names: list[str] = []

    def record_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names.append(original.__name__)
        return original(*args, **kwargs)

    with (
        intercept_calls(custom_gradient, "_eager_mode_decorator", record_call),
        intercept_calls(ConcreteFunction, "_call_flat", record_call),
    ):
        yield names


def _get_package(function: Any) -> str:
    return str(getattr(function.python_function, "__module__", None)).partition(".")[0]


def _needs_graph(function: Any) -> bool:
    """TensorFlow's vectorization and loaded functions need a graph, and some of Keras's convolutions need XLA."""
    if _get_package(function) == "keras":
        return bool(function._jit_compile) and "conv" in getattr(function.python_function, "__qualname__", "")
    return _get_package(function) == "tensorflow"


def discard_traces(functions: Iterable[Any], variables: Iterable[tf.Variable]) -> None:
    """Makes each of `functions` that has captured one of `variables` trace again on its next call."""
    handle_ids = {id(variable.handle) for variable in variables}
    for function in functions:
        cache = vars(function).get("_function_cache")
        if cache is None or _get_package(function) == "lossscale":  # An optimizer's update depends on no policy.
            continue
        if any(id(tensor) in handle_ids for trace in cache.values() for tensor in trace.captured_inputs):
            cache.clear()
