"""Names each launch on a GPU, and finds the operation that made it."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lossscale_bench import metrics
from lossscale_bench.worker.counters import mock_driver, sources, traces
from lossscale_bench.worker.counters.operations import StepOperations
from lossscale_bench.worker.counters.traces import Event, Trace

DEVICE_COPY = "MemcpyD2D"

_COPY_COUNTS = {
    DEVICE_COPY: metrics.DEVICE_COPIES,
    "MemcpyD2H": metrics.DEVICE_TO_HOST,
    "MemcpyH2D": metrics.HOST_TO_DEVICE,
    "MemcpyP2P": metrics.PEER_COPIES,
}
PROFILER_COUNTS = (metrics.KERNELS, metrics.MEMSETS, *_COPY_COUNTS.values())
_MODULE_SUFFIX = ":XLA GPU module"
_MAX_NAME_LENGTH = 80


class Launch(NamedTuple):
    """A kernel, a library call or a device copy, and the context in which the host launched it."""

    name: str
    time_ns: int = 0
    node: tuple[str, str] | None = None  # The name and the type of the graph node.
    module_name: str = ""  # Of the XLA program.
    instruction_name: str = ""
    seconds: float = 0  # On a real GPU.


def classify_gpu_event(event: Event) -> metrics.Count | None:
    """Returns the count that an event on a real GPU's stream adds to."""
    if "kernel_details" in event.stats:
        return metrics.KERNELS
    return metrics.MEMSETS if "memset_details" in event.stats else _COPY_COUNTS.get(event.name)


def list_gpu_launches(trace: Trace) -> list[Launch]:
    """Returns a real GPU's launches. A kernel and the driver call that launched it share a correlation id."""
    launch_times = {
        event.stats["correlation_id"]: event.start_ns
        for thread in trace.host_threads
        for event in thread
        if "correlation_id" in event.stats
    }
    return [
        Launch(
            event.name,
            launch_times.get(event.stats.get("correlation_id"), event.start_ns),
            traces.parse_node(str(event.stats.get("tf_op", ""))),
            str(event.stats.get("hlo_module", "")),
            str(event.stats.get("hlo_op", "")),
            event.duration_ns / 1e9,
        )
        for event in trace.gpu_events
        if classify_gpu_event(event) in metrics.LAUNCH_TERMS
    ]


def list_mock_launches(trace: Trace, log: Sequence[mock_driver.LogEntry]) -> list[Launch]:
    """Returns the launches in the mock driver's `log`, each with the context of the host events around it.

    The profiler does not store a thread's system id. A thread of the log is therefore matched with the profiler's
    thread on which the most of its launches fall inside an operation, and of several the one with the shortest
    such operations.
    """
    by_thread = defaultdict(list)
    for entry in log:
        by_thread[entry.thread_id].append(entry)
    launches = []
    for entries in by_thread.values():
        candidates = [_add_contexts(entries, events, trace) for events in trace.host_threads or [[]]]
        launches += min(candidates, key=lambda candidate: candidate[0])[1]
    return sorted(launches, key=lambda launch: launch.time_ns)


def _add_contexts(
    entries: Sequence[mock_driver.LogEntry], events: Sequence[Event], trace: Trace
) -> tuple[tuple[int, float], list[Launch]]:
    """Returns how poorly `events` fit `entries`, and the launches with their contexts among `events`."""
    durations: dict[int, float] = {}
    times = [entry.time_ns for entry in entries]
    launches = [Launch(entry.name or DEVICE_COPY, entry.time_ns) for entry in entries]
    for event in events:  # Outer events come first, and inner ones overwrite them.
        instruction_name = str(event.stats.get("hlo_op", event.name))
        indices = range(bisect.bisect_left(times, event.start_ns), bisect.bisect_right(times, event.end_ns))
        for index in indices:
            launch = launches[index]
            if event.name.endswith(_MODULE_SUFFIX):
                launches[index] = launch._replace(module_name=event.name.rpartition(":")[0])
            elif (program := trace.load_program(launch.module_name)) and program.has_kernel(instruction_name):
                launches[index] = launch._replace(instruction_name=instruction_name)
            elif event.node and not launch.module_name:
                launches[index] = launch._replace(node=event.node)
            elif "eager_op" in event.stats and not int(event.stats.get("is_func", 0)):
                launches[index] = launch._replace(node=("", event.stats["eager_op"]))
            else:
                continue
            durations[index] = event.duration_ns
        if event.name.endswith(_MODULE_SUFFIX) and indices:
            _match_library_calls(launches, indices, trace)
    return (-len(durations), sum(durations.values())), launches


def _match_library_calls(launches: list[Launch], indices: range, trace: Trace) -> None:
    """Matches the library calls of one execution by their order, as TensorFlow 2.19 has no event for an instruction."""
    program = trace.load_program(launches[indices[0]].module_name)
    instruction_names = program.list_library_calls() if program else []
    calls = [index for index in indices if launches[index].name.startswith(("cublas", "cudnn"))]
    if len(calls) == len(instruction_names):
        for index, name in zip(calls, instruction_names):
            launches[index] = launches[index]._replace(instruction_name=name)


def match_totals(launches: Sequence[Launch], totals: Counter[str]) -> Iterator[Launch]:
    """Yields exactly `totals` launches of each name. Those that `launches` lacks have no context.

    The two can differ, since XLA runs a branch or a loop outside its CUDA graph while the profiler is active.
    """
    remaining = totals.copy()
    for launch in launches:
        if remaining[launch.name] > 0:
            remaining[launch.name] -= 1
            yield launch
    yield from map(Launch, remaining.elements())


def describe_launch(launch: Launch, trace: Trace, operations: StepOperations) -> tuple[str, str]:
    """Returns the name of a launch in a breakdown, such as "fusion (Lgamma)", and its source."""
    name = shorten_kernel_name(launch.name)
    operation = None
    if program := trace.load_program(launch.module_name):
        if program.has_kernel(launch.name):  # XLA numbers its kernels, and names them after arbitrary instructions.
            name = "gemm_fusion" if launch.name.startswith("gemm_fusion") else "fusion"
        if work := program.count_work(launch.instruction_name) or program.count_work(launch.name):
            operation = operations.find_compiled_operation(launch.module_name, work)
    if operation is None and launch.module_name:  # The call's own event may end after the trace does.
        operation = operations.find_launch(launch.module_name)
    if operation is None and launch.time_ns:
        operation = operations.find_operation(*(launch.node or ("", "")), launch.time_ns)
    if operation is None or not operation.type:
        return name, sources.UNKNOWN
    return f"{name} ({operation.type})", operation.source


def shorten_kernel_name(name: str) -> str:
    """Returns a C++ function's name, mangled or not, without namespaces, template arguments and parameters."""
    if mangled := re.match(r"_Z(N?)", name):
        rest = name[mangled.end() :]
        while component := re.match(r"L?(\d+)", rest):
            end = component.end() + int(component[1])
            name = rest[component.end() : end]
            rest = rest[end:] if mangled[1] else ""
    name = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return re.split(r"::| ", name.strip())[-1][:_MAX_NAME_LENGTH]
