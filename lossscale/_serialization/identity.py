"""Whether a file's optimizer state belongs to this run. Keras stores the values by index, without their meaning."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from lossscale import _private, _variables
from lossscale._adapters.base import Adapter, is_framework

KEY = "inner_optimizer"
_CREATION_RATE_KEY = "learning_rate_at_creation"
_SAME_SLOTS = {"adamw": "adam"}
_SAMPLED_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000)
_FINISHED_FRACTION = 1e-6  # Of a schedule's earlier learning rates.


class Identity(NamedTuple):
    """An optimizer's update rule, and the learning rate or schedule of its run. None stands for unknown."""

    rule: str | None = None  # The Keras class that it is or derives from.
    rate: Any = None  # At the first step.
    creation_rate: Any = None  # When the wrapper was created. A callback may change it before the first step.
    may_be_lowered: bool = False  # A wrapper's file without a first rate, which may have been any higher one.


def get_identity(adapter: Adapter) -> Identity:
    optimizer = adapter.optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer) or _variables.is_in_v1_graph():
        return Identity()
    with tf.init_scope():
        return Identity(find_rule([cls.__name__ for cls in type(optimizer).__mro__]), _describe_rate(optimizer))


def get_constant_rate(adapter: Adapter) -> list[float] | None:
    """Returns the value of a Keras optimizer's learning rate variable as a list, or None if it has none."""
    if not isinstance(adapter.optimizer, keras.optimizers.Optimizer) or _variables.is_in_v1_graph():
        return None
    with tf.init_scope(), contextlib.suppress(*_variables.UNINITIALIZED_ERRORS):
        return _read_rate_variable(adapter.optimizer)
    return None


def _read_rate_variable(optimizer: Any) -> list[float] | None:
    return [float(v.numpy()) for v in optimizer.variables if v.name == "learning_rate"][:1] or None


def _describe_rate(optimizer: Any) -> Any:
    rate = _private.keras.get_callable_learning_rate(optimizer)
    if rate is None:
        return _read_rate_variable(optimizer)
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return None
    # A user's schedule may have no config, or an incomplete one, so its values identify it.
    settings = rate.get_config() if is_framework(rate) else [f"{x:.5g}" for x in _sample_schedule(rate, _SAMPLED_STEPS)]
    return json.dumps([type(rate).__name__, settings], default=str, sort_keys=True)


def _sample_schedule(schedule: Any, steps: Sequence[int]) -> list[float]:
    """Returns the learning rate at each step, or NaN where the schedule is undefined."""
    rates = []
    for step in steps:
        try:
            rates.append(float(schedule(tf.constant(step, tf.int64))))
        except (ArithmeticError, LookupError, TypeError, ValueError, tf.errors.OpError):
            rates.append(float("nan"))
    return rates


def is_schedule_finished(adapter: Adapter, step_count: int) -> bool:
    """Returns whether the optimizer's schedule has decayed to 0 for good at `step_count`."""
    schedule = _private.keras.get_callable_learning_rate(adapter.optimizer)
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule) or step_count == 0:
        return False
    step = step_count // (getattr(adapter.optimizer, "gradient_accumulation_steps", None) or 1)
    *earlier, current, following = _sample_schedule(schedule, [0, step // 2, step, step + 1])
    return max(current, following) <= _FINISHED_FRACTION * max(earlier)


def find_rule(names: Sequence[str]) -> str | None:
    """Returns the first of `names` that is a Keras optimizer class, or its automatic name, such as `adam_1`."""
    rules = {name.lower(): name for name in dir(keras.optimizers) if not name.endswith("Optimizer")}
    matches = (rules.get(re.sub(r"_\d+$|_", "", name).lower()) for name in names)
    return next(filter(None, matches), None)


def describe_rule_mismatch(saved: Identity, current: Identity) -> str:
    """Returns why the saved slots mean something else, or "" if they are not known to."""
    rules = {_SAME_SLOTS.get(rule.lower(), rule.lower()) for rule in (saved.rule, current.rule) if rule}
    return f"belongs to {saved.rule} and not to {current.rule}" if len(rules) > 1 else ""


def is_same_run(saved: Identity, current: Identity, rate_pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Returns whether to resume: if the current learning rate is the saved run's first or last.

    Args:
        saved: the identity in the file.
        current: that of this optimizer.
        rate_pairs: the current and the saved value of the learning rate variable, if there is one.
    """
    if current.rate is not None and current.rate in (saved.rate, saved.creation_rate):
        return True
    if not rate_pairs:
        return saved.rate is None
    return all(np.allclose(rate, last, atol=0) or (saved.may_be_lowered and last < rate) for rate, last in rate_pairs)


def write_identity(identity: Identity, store: Any) -> None:
    store[KEY] = np.frombuffer(json.dumps([identity.rule, identity.rate]).encode(), np.uint8)
    if identity.creation_rate not in (None, identity.rate):
        store[_CREATION_RATE_KEY] = np.asarray(identity.creation_rate, np.float64)


def read_identity(values: Mapping[str, np.ndarray]) -> Identity:
    rule, rate = json.loads(values[KEY].tobytes())
    return Identity(rule, rate, values[_CREATION_RATE_KEY].tolist() if _CREATION_RATE_KEY in values else None)
