"""Replacing methods of TensorFlow and Keras: permanently, temporarily, or on one object."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from lossscale._private import lookup

Interceptor = Callable[..., Any]  # Called as `interceptor(original, *args, **kwargs)`.

_VARIABLE_CLASSES = {
    "tensorflow.python.ops.resource_variable_ops": ["BaseResourceVariable", "ResourceVariable"],
    "tensorflow.python.distribute.values": ["DistributedVariable", "MirroredVariable", "SyncOnReadVariable"],
    "tensorflow.python.distribute.ps_values": ["AggregatingVariable"],
}
SCATTER_PREFIXES = ("scatter_", "batch_scatter_", "_strided_slice_assign")
SETTER_PREFIXES = ("assign", "_restore_from_tensors", *SCATTER_PREFIXES)
READ_METHOD = "_read_variable_op"


def replace_method(owner: Any, name: str, interceptor: Interceptor) -> Callable[[], None]:
    """Routes `owner.name` through `interceptor`, and returns how to restore it. Fallback: nothing is replaced."""
    original = getattr(owner, "__dict__", {}).get(name)
    if not inspect.isfunction(original):
        return lambda: None

    @functools.wraps(original)  # AutoGraph then treats it as framework code, and does not convert it.
    def call_interceptor(*args: Any, **kwargs: Any) -> Any:
        return interceptor(original, *args, **kwargs)

    setattr(owner, name, call_interceptor)
    return lambda: setattr(owner, name, original)


class TemporaryPatches:
    """Methods that are replaced while at least one thread is inside this context."""

    def __init__(self, list_patches: Callable[[], Iterable[tuple[Any, str, Interceptor]]]) -> None:
        self._list_patches = list_patches
        self._lock = threading.Lock()
        self._user_count = 0
        self._restorers: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._restorers = [replace_method(*patch) for patch in self._list_patches()]
            self._user_count += 1

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            self._user_count -= 1
            while self._user_count == 0 and self._restorers:
                self._restorers.pop()()


def list_variable_methods(prefixes: tuple[str, ...]) -> list[tuple[type, str]]:
    """Returns (class, name) for the variable methods with one of `prefixes`. Fallback: none, so `protect` is needed."""
    classes = [lookup.find_attribute(module, name) for module, names in _VARIABLE_CLASSES.items() for name in names]
    return [(cls, name) for cls in classes if cls is not None for name in vars(cls) if name.startswith(prefixes)]


def replace_setters(variable: Any, interceptor: Interceptor) -> None:
    """Routes the setters of this one object through `interceptor(original, variable, ...)`.

    Neither `copy.deepcopy` nor pickle copies a variable's instance attributes.
    """
    reference = weakref.ref(variable)

    def create_setter(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(type(variable), name))
        def call_interceptor(*args: Any, **kwargs: Any) -> Any:
            target = reference()
            return interceptor(getattr(type(target), name), target, *args, **kwargs)

        return call_interceptor

    vars(variable).update({n: create_setter(n) for n in dir(type(variable)) if n.startswith(SETTER_PREFIXES)})


def call_before_method(variable: Any, name: str, callback: Callable[[], bool]) -> None:
    """Calls `callback` before each call of the method `name` of this one object, until it returns False."""
    reference, previous = weakref.ref(variable), vars(variable).get(name)

    @functools.wraps(getattr(type(variable), name))
    def call_method(*args: Any, **kwargs: Any) -> Any:
        target = reference()
        if not callback() and previous is None and vars(target).get(name) is call_method:
            del vars(target)[name]
        if previous is None:
            return getattr(type(target), name)(target, *args, **kwargs)
        return previous(*args, **kwargs)

    vars(variable)[name] = call_method


def find_function_call_method() -> tuple[Any, str]:
    """Returns the method that every call of a traced function goes through. Fallback: its class is None."""
    module = "tensorflow.python.eager.polymorphic_function.concrete_function"
    return lookup.find_attribute(module, "ConcreteFunction"), "_call_flat"
