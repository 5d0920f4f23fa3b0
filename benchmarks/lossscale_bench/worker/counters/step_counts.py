"""The fields of a sample that describe its step: `costs`, `breakdown`, `plan` and `profile`."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from lossscale_bench import metrics
from lossscale_bench.worker import _private
from lossscale_bench.worker.counters import kernels, launches, profiles, traces, xla_programs
from lossscale_bench.worker.counters.operations import StepOperations
from lossscale_bench.worker.counters.profiles import RowKey
from lossscale_bench.worker.steps.case_step import Step

_PROFILED_STEPS = 5


class _StepObserver:
    """Runs steps, and keeps what is needed to list the operations of each."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._eager_traces: list[_private.EagerTrace | None] = []
        self._graph_operations: StepOperations | None = None

    def run_step(self) -> None:
        if self._step.graph is None:
            self._eager_traces.append(_private.trace_eager_step(lambda: self._step.run(1)))
        else:
            self._step.run(1)

    def list_operations(self, step_index: int = -1) -> StepOperations:
        """Returns the operations of one of the steps that were run. They are empty if they are unknown."""
        step = self._step
        operations = StepOperations(uses_library=step.case.implementation not in ("bare", "stock"))
        if step.graph is None:
            if not self._eager_traces:
                self.run_step()
            if trace := self._eager_traces[step_index]:
                operations.add_eager_trace(trace)
            return operations
        if self._graph_operations is None:
            operations.add_graph(step.graph, step.operation, bool(step.fit and step.fit.is_compiled))
            self._graph_operations = operations
        return self._graph_operations


def count_step(
    step: Step, dump_directory: xla_programs.DumpDirectory | None, with_launches: bool = False
) -> dict[str, Any]:
    """Returns `costs`, `breakdown` and `plan`. Call it after the first step. It may take further steps.

    Args:
        step: the step to count.
        dump_directory: where XLA wrote the step's programs, or None if the workload has no large array.
        with_launches: whether to count what the step launches on GPUs.
    """
    costs = {metrics.LARGE_COPIES.name: 0}
    if dump_directory is not None:
        programs = dump_directory.take()
        costs = {} if programs is None else xla_programs.count_programs(programs, step.is_one_program)
    observer = _StepObserver(step)
    totals = observer.list_operations().totals
    rows = {profiles.get_row_key(operation): count for operation, count in totals.operations.items()}
    if rows:
        replica_count = step.case.devices // step.case.hosts
        costs[metrics.OPS.name] = totals.count_ops()
        costs[metrics.COLLECTIVES.name] = math.ceil(totals.count_collectives() / replica_count)
        costs[metrics.HOST_READS.name] = totals.host_reads
    if with_launches and (measured := launches.measure_launches(step, observer.run_step)):
        costs |= measured.counts
        operations = observer.list_operations()
        described = Counter(kernels.describe_launch(launch, measured.trace, operations) for launch in measured.launches)
        rows |= {("kernel", source, name): count for (name, source), count in described.items()}
    return {"costs": costs, "breakdown": _nest_rows(rows) or None, "plan": _describe_plan(step)}


def profile_step(step: Step, trace_directory: str | Path | None) -> dict[str, Any]:
    """Returns `profile`, the least seconds of each row over several steps, and saves their trace."""
    observer = _StepObserver(step)
    boundaries: list[int] = []

    def run_steps() -> None:
        for index in range(_PROFILED_STEPS):
            boundaries.append(time.time_ns())
            with tf.profiler.experimental.Trace("step", step_num=index, _r=1):
                observer.run_step()
        boundaries.append(time.time_ns())

    trace = traces.record_trace(run_steps, trace_directory)
    steps = [
        profiles.sum_step_seconds(trace, observer.list_operations(index), *boundaries[index : index + 2])
        for index in range(_PROFILED_STEPS)
    ]
    # A thread that is preempted inside an operation adds to its time, and nothing subtracts from it.
    minima = {key: min(each.get(key, 0.0) for each in steps) for key in set().union(*steps)}
    return {"profile": _nest_rows({key: float(f"{value:.3g}") for key, value in minima.items() if value}) or None}


def _nest_rows(rows: Mapping[RowKey, float]) -> dict[str, dict[str, dict[str, float]]]:
    nested: dict[str, dict[str, dict[str, float]]] = {}
    for (level, source, name), value in sorted(rows.items()):
        nested.setdefault(level, {}).setdefault(source, {})[name] = value
    return nested


def _describe_plan(step: Step) -> dict[str, str] | None:
    """Only lossscale's wrapper has a plan."""
    plan = next((wrapper.plan for wrapper in step.wrappers), None)
    if plan is None:
        return None
    return {"run": plan.run, "reason": plan.reason, "description": str(plan).splitlines()[0]}
