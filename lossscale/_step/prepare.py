"""Prepares a step: its plan, its buffer layout, and a trace to reuse."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from lossscale import _gradients, _private, _variables
from lossscale._gradients import Gradient
from lossscale._rollback.roles import Role
from lossscale._rollback.rollback import SavedValues, Target
from lossscale._step import compile, plan, settings, stacks
from lossscale._step.layout import Layout
from lossscale._step.plan import Plan, PlanInputs
from lossscale._variables import Variable, WeakIdentityRef
from lossscale._wrapper_state import WrapperState

_MAX_TRACES = 8  # Past this many, settings or variables change too often for tracing to pay.


class Inputs(NamedTuple):
    """The tensors that one step reads."""

    sums: list[Gradient]  # The buffers, added up over the replicas.
    divisor: tf.Tensor | None
    rates: list[tf.Tensor]  # The learning rates that come from the user's own code.
    saved: list[SavedValues]  # For each of `Step.targets`.
    loss: tf.Tensor | None  # Finite only if the unscaled losses are. None if they are unknown, or part of `sums`.


@dataclasses.dataclass(frozen=True)
class Step:
    """The static part of one call of the wrapper. Each call has its own, so threads share nothing."""

    state: WrapperState
    variables: Sequence[Variable]
    targets: Sequence[Target]  # The variables to roll back.
    has_loss: bool
    plan: Plan
    layout: Layout
    programs: dict[str, compile.Program]  # What is traced already, by device.


@dataclasses.dataclass
class _Trace:
    """A plan and programs that eager steps reuse while the settings stay equal. It keeps no variable alive."""

    variables: list[WeakIdentityRef]
    call: Any
    settings: Any
    plan: Plan
    layout: Layout
    programs: dict[str, compile.Program] = dataclasses.field(default_factory=dict)


def collect_plan_inputs(variables: Sequence[Variable], jit_compile: bool | str = "auto", **fields: Any) -> PlanInputs:
    mode: plan.Mode = "eager" if tf.executing_eagerly() else "v1 graph" if _variables.is_in_v1_graph() else "function"
    mode = "xla" if _private.tensorflow.is_in_xla() else mode
    device, requested_device = _variables.get_device_type(variables), os.environ.get("LOSSSCALE_PLAN_DEVICE", "")
    if requested_device not in ("", "CPU", "GPU"):
        raise ValueError(f"LOSSSCALE_PLAN_DEVICE must be CPU or GPU, got {requested_device!r}.")
    release = tuple(map(int, tf.__version__.split(".")[:2]))
    xla_failure_reason = compile.get_xla_failure_reason(device) if jit_compile == "auto" and mode != "xla" else ""
    device = requested_device if requested_device and device != "several" else device
    return PlanInputs(mode, device, jit_compile, release, xla_failure_reason=xla_failure_reason, **fields)


class Planner:
    """Prepares one wrapper's steps. In a graph each is traced anew, so it sees the current settings."""

    def __init__(self, state: WrapperState, jit_compile: bool | str) -> None:
        self._state, self.jit_compile = state, jit_compile
        self.latest: Plan | None = None
        self.traces: list[_Trace] = []
        self._trace_count = 0
        self._untraced: _Trace | None = None

    def prepare(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        scaled: bool,
        has_loss: bool,
        spans_calls: bool,
    ) -> Step:
        targets = self._state.rollback.get_targets(variables, spans_calls)
        # A loss tracker is restored together with the counters, so it needs a copy wherever they have one.
        copy_count = len(_variables.get_copies(self._state.counters.steps))
        targets = [t for t in targets if t.role is Role.STATE or len(_variables.get_copies(t.variable)) == copy_count]
        trace = self._get_trace(gradients, variables, (scaled, has_loss), targets)
        self.latest = trace.plan
        return Step(self._state, variables, targets, has_loss, trace.plan, trace.layout, trace.programs)

    def finish(self, step: Step) -> None:
        """Records the settings after tracing, since v1 optimizers rewrite their attributes while they are traced."""
        if self._untraced is not None and self._untraced.programs is step.programs:
            self._untraced.settings = settings.freeze_settings(self._state.adapter, self._state.scale, step.variables)
            self._untraced = None

    def _get_trace(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable], options: Any, targets: Sequence[Target]
    ) -> _Trace:
        state, eager = self._state, tf.executing_eagerly()
        own_code, untraceable_reason, frozen = state.adapter.own_code, "", None
        if self.jit_compile is not False:
            try:
                frozen = settings.freeze_settings(state.adapter, state.scale, variables)
            except settings.UserCodeError as error:
                own_code = own_code or str(error)
                untraceable_reason = (
                    f"{error} is your own code, whose result may change from step to step" if eager else ""
                )
        key = [
            WeakIdentityRef(_variables.get_tf_variable(v))
            for v in [*variables, *(target.variable for target in targets)]
        ]
        sources = [(target.write is None, target.backup is None) for target in targets]
        call = options, _gradients.get_kinds(gradients), own_code, sources
        self.traces = [trace for trace in self.traces if all(v.get() is not None for v in trace.variables)]
        matches = (t for t in self.traces if (t.call, t.settings, t.variables) == (call, frozen, key))
        if eager and tf.config.functions_run_eagerly():
            untraceable_reason = "functions run eagerly"
        elif eager and frozen is not None and (trace := next(matches, None)):
            return trace
        elif eager and self._trace_count >= _MAX_TRACES:
            untraceable_reason = f"the settings or the variables have changed {_MAX_TRACES} times"
        if not all(hasattr(_variables.get_tf_variable(v), "handle") for v in variables):
            untraceable_reason = "no function can update a v1 reference variable"
        step_plan = plan.choose_plan(
            self._collect_plan_inputs(gradients, variables, targets, own_code, untraceable_reason)
        )
        layout = Layout(gradients, step_plan.packing, list(map(_variables.follows_scale, variables)))
        trace = _Trace(key, call, frozen, step_plan, layout)
        if eager and step_plan.run != "plain":
            self._trace_count, self._untraced = self._trace_count + 1, trace
            self.traces.append(trace)
        return trace

    def _collect_plan_inputs(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        targets: Sequence[Target],
        own_code: str,
        untraceable_reason: str,
    ) -> PlanInputs:
        state, adapter, sparse = self._state, self._state.adapter, any(map(_gradients.is_sparse, gradients))
        accessed = [
            *variables,
            *adapter.get_variables(),
            *state.scale.state.values(),
            *(target.variable for target in targets),
        ]
        stackable = (
            stacks.find_stackable(adapter.optimizer, gradients, variables) if adapter.supports_per_copy() else []
        )
        return collect_plan_inputs(
            [*accessed, state.counters.steps],
            self.jit_compile,
            distributed=state.strategy is not None,
            per_copy=adapter.supports_per_copy(),
            needs_function=adapter.needs_function,
            own_code=own_code,
            untraceable_reason=untraceable_reason,
            sparse=sparse,
            scatters=sparse and adapter.scatters_rows(),
            compiles_rows=adapter.compiles_rows(),
            deterministic=_private.tensorflow.is_deterministic(),
            half=any(_variables.get_dtype(v) == tf.float16 for v in variables),
            stackable=sum(map(len, stackable)),
            sizes=tuple(math.prod(v.shape) for v in variables),
        )
