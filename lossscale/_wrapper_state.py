"""The state that one wrapper keeps between steps."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _private, _replicas, _variables
from lossscale._adapters.base import Adapter
from lossscale._counters import StepCounters
from lossscale._rollback import roles
from lossscale._rollback.rollback import Rollback
from lossscale._serialization.state import SavedState
from lossscale._variables import Variable
from lossscale.scales import LossScale

# Eager steps poll the skip counters at this interval, since polling synchronizes with the device.
_POLL_INTERVAL, _GPU_POLL_INTERVAL = 10, 1000


class WrapperState:
    def __init__(self, adapter: Adapter, scale: LossScale) -> None:
        self.adapter, self.scale, self.strategy = adapter, scale, _replicas.get_strategy_or_none()
        self.counters, self.rollback = StepCounters(), Rollback(self.strategy)
        self.saved = SavedState(adapter, scale, self.counters, self.rollback)
        self.built = False
        self._step_count = 0  # The steps that Python has taken or traced.
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()  # The user's, that hold a step.
        self._lock = threading.RLock()
        self._poll_interval = (
            _GPU_POLL_INTERVAL if _variables.get_device_type([self.counters.steps]) == "GPU" else _POLL_INTERVAL
        )

    def build(self, variables: Sequence[Variable]) -> None:
        def create_state() -> None:
            self.adapter.build(variables)
            self.counters.register_variables(variables)
            self.saved.finish_loading()
            for variable in self.adapter.get_variables():
                _variables.mark_internal(variable)
            self.adapter.fill_unused_averages()
            self.built = True

        if not (self.built and self.counters.is_registered(variables)):
            _replicas.run_in_creation_scope(self.strategy, create_state)

    def get_step_lock(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the lock that serializes eager steps, or a null context if `strategy` is set."""
        return self._lock if self.strategy is None else contextlib.nullcontext()

    def protect(self, target: Any) -> None:
        variables = _list_state(target) if isinstance(target, keras.Layer | tf.Module) else list(target)
        for variable in variables:
            if not _variables.is_variable(variable):
                raise TypeError(f"protect takes a layer, a tf.Module or an iterable of variables, got {variable!r}.")
        if not self.scale.skip_nonfinite:
            raise ValueError("protect rolls back skipped steps, and with skip_nonfinite=False none is skipped.")
        if self._graphs and not all(map(self.rollback.is_covered, variables)):
            gc.collect()  # A function that is gone holds its graph in a cycle.
            if self._graphs:
                raise ValueError(
                    "A step of this optimizer is traced already, and would not protect these variables. Call protect "
                    "before the first step, or drop the traced function first: model.compile does so."
                )
        self.rollback.protect_variables(variables)

    def validate_step(self, variables: Sequence[Variable]) -> None:
        """Raises `ValueError` for a step that cannot run here, before any state changes."""
        _replicas.require_replica_context("apply_gradients")
        if _replicas.get_strategy_or_none() is not self.strategy:
            raise ValueError(
                "The wrapper was created under one strategy and is used under another. Create it and its inner "
                "optimizer inside strategy.scope(), and take steps inside strategy.run."
            )
        self.adapter.prepare(variables)
        loses_updates = (
            self.strategy and self.adapter.needs_function and _variables.is_in_v1_graph() and not tf.inside_function()
        )
        if loses_updates and not self.adapter.supports_per_copy():
            raise ValueError(
                f"On several replicas in a v1 graph, {type(self.adapter.optimizer).__name__} would lose its updates. "
                "Take the step in a tf.function, without a v1 session."
            )

    def finish_step(self, variables: Sequence[Variable]) -> None:
        """Ends a step. It is called once for all replicas that share a `merge_call`."""
        self._step_count += 1
        built_count = len(_private.keras.get_built_variables(self.adapter.optimizer))
        self.rollback.finish_step(variables, covers_all_variables=len(variables) >= built_count)
        if not tf.executing_eagerly():
            self._graphs.add(tf.compat.v1.get_default_graph())
        elif self._step_count % self._poll_interval == 0:
            self.counters.warn_if_stalled()


def _list_state(root: Any) -> list[tf.Variable]:
    """Returns the non-trainable state of a layer or module and its children, without seeds and metrics."""
    state: dict[int, tf.Variable] = {}
    pending, visited = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, keras.metrics.Metric | keras.optimizers.Optimizer):
            continue
        visited.add(id(value))
        if _variables.is_variable(value):
            variable = _variables.get_tf_variable(value)
            if not variable.trainable and roles.get_role(variable) is roles.Role.STATE:
                state[id(variable)] = variable
        elif isinstance(value, keras.Layer | tf.Module):
            if value is root and not getattr(value, "built", True):
                raise ValueError(f"protect needs a built layer, and {value.name!r} is not. Call or build it first.")
            pending += reversed(_private.keras.list_state_attributes(value))
        elif isinstance(value, Mapping):
            pending += reversed(list(value.values()))
        elif isinstance(value, list | tuple):
            pending += reversed(value)
    return list(state.values())
