"""The settings that a trace captures as constants, as one comparable value."""

import numbers
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lossscale import _private, _variables
from lossscale._adapters.base import Adapter, is_framework, is_user_learning_rate
from lossscale._variables import Variable, WeakIdentityRef
from lossscale.scales import LossScale

_MAX_DEPTH = 6


class UserCodeError(Exception):
    """A setting is user code, which may not be traceable or may return another value on each call."""


def freeze_settings(adapter: Adapter, scale: LossScale, variables: Sequence[Variable]) -> Any:
    """Returns a value that changes whenever a captured setting does. Raises `UserCodeError`."""
    parts = adapter.parts
    # A step computes the user's own rates outside its trace, and a MultiOptimizer's map is used only to build it.
    rates = [rate for part in parts if is_user_learning_rate(rate := _private.keras.get_callable_learning_rate(part))]
    excluded = [*parts, *(rates if adapter.supports_per_copy() else ())]
    excluded += [value for value in vars(parts[0]).values() if len(parts) > 1 and callable(value)]

    def freeze(value: Any, depth: int) -> Any:
        if value is None or isinstance(value, numbers.Number | str | np.generic):
            return value
        if depth > _MAX_DEPTH or any(value is candidate for candidate in excluded):
            return "elsewhere"
        if _variables.is_variable(value):
            return WeakIdentityRef(value)
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, tf.Tensor):
            return None if tf.is_symbolic_tensor(value) else value.numpy().tobytes()
        if isinstance(value, Mapping):
            # Keys other than names index slots, and TensorFlow's bookkeeping repeats the other attributes.
            names = (k for k in value if isinstance(k, str) and k.isidentifier() and not k.startswith("_self_"))
            return [(name, freeze(value[name], depth + 1)) for name in names]
        if isinstance(value, list | tuple):
            slots = value and _variables.is_variable(value[0])
            return len(value) if slots else [freeze(item, depth + 1) for item in value]
        if not callable(value):
            return None
        if not is_framework(value) or isinstance(value, types.MethodType):  # Such as a variable's `numpy`.
            raise UserCodeError(getattr(value, "__name__", type(value).__name__))
        return value if isinstance(value, types.FunctionType) else (type(value), freeze(vars(value), depth + 1))

    return [freeze(group, 0) for group in [*map(vars, parts), [v.constraint for v in variables], scale.get_config()]]
