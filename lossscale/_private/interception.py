"""Replaces a callable temporarily, for the calling thread only."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercept_calls(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Routes this thread's calls of the method, property or module function `name` to `handler(original, ...)`."""
    attribute = vars(owner)[name]
    original = attribute.fget if isinstance(attribute, property) else attribute
    assert original is not None
    thread_id: int | None = threading.get_ident()

    @functools.wraps(original)  # AutoGraph then treats it like the original.
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread_id:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    replacement = property(dispatch_call) if isinstance(attribute, property) else dispatch_call
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        thread_id = None
        if vars(owner)[name] is replacement:  # If other code has wrapped it meanwhile, it remains and only forwards.
            setattr(owner, name, attribute)
