"""The time of each operation and kernel in a profiler's trace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lossscale_bench.worker.counters import kernels, sources
from lossscale_bench.worker.counters.operations import XLA_LAUNCH, Operation, StepOperations
from lossscale_bench.worker.counters.traces import Event, Trace

RowKey = tuple[str, str, str]  # The level, the source and the name.

# The executor schedules an asynchronous operation's successors inside its event. That time belongs to no operation.
_EXECUTOR = Operation("", sources.UNKNOWN)


def get_row_key(operation: Operation) -> RowKey:
    return "compiled" if operation.is_compiled else "op", operation.source, operation.type


def sum_step_seconds(trace: Trace, operations: StepOperations, start_ns: int, end_ns: int) -> dict[RowKey, float]:
    """Returns the seconds of each row of a breakdown, for the step that ran from `start_ns` to `end_ns`.

    An operation has the host's time, and a kernel the GPU's. No operation's time includes another's.
    """
    seconds: dict[RowKey, float] = defaultdict(float)
    for thread in trace.host_threads:
        events = [event for event in thread if start_ns <= event.start_ns < end_ns]
        for operation, duration_ns in _list_self_times(events, operations):
            seconds[get_row_key(operation)] += duration_ns / 1e9
    launch_seconds = {key: value for key, value in seconds.items() if key[2] == XLA_LAUNCH}
    compiled_seconds = 0.0
    for operation, duration_ns in _list_cpu_kernel_times(trace, operations, start_ns, end_ns):
        seconds[get_row_key(operation)] += duration_ns / 1e9
        compiled_seconds += duration_ns / 1e9
    for key, value in launch_seconds.items():  # On a CPU, a launch lasts until its program has finished.
        seconds[key] = value * max(0.0, 1 - compiled_seconds / sum(launch_seconds.values())) if value else 0.0
    for launch in kernels.list_gpu_launches(trace):
        if start_ns <= launch.time_ns < end_ns:
            name, source = kernels.describe_launch(launch, trace, operations)
            seconds["kernel", source, name] += launch.seconds
    return seconds


def _identify_operation(event: Event, operations: StepOperations) -> Operation | None:
    if event.name == "ExecutorState::ProcessAsync::Done":
        return _EXECUTOR
    if event.name == "EagerExecute":
        operation = operations.find_operation("", "", event.start_ns)
        return operation if operation.type == event.stats.get("eager_op") else None
    if event.node is None or "hlo_op" in event.stats:
        return None
    node_name, node_type = event.node
    operation = operations.find_operation(node_name, node_type, event.start_ns)
    # The graph optimizer may have replaced the node by one of another type, such as _FusedMatMul.
    return operation if operation.type == XLA_LAUNCH else Operation(node_type, operation.source)


def _list_self_times(events: Sequence[Event], operations: StepOperations) -> list[tuple[Operation, float]]:
    """Returns each operation of one thread with its duration, less that of the operations nested in it."""
    identified = [(event, operation) for event in events if (operation := _identify_operation(event, operations))]
    durations = [event.duration_ns for event, _ in identified]
    enclosing: list[int] = []
    for index, (event, _) in enumerate(identified):
        while enclosing and identified[enclosing[-1]][0].end_ns <= event.start_ns:
            enclosing.pop()
        if enclosing:
            durations[enclosing[-1]] -= event.duration_ns
        enclosing.append(index)
    return [
        (operation, max(0.0, duration))
        for (_, operation), duration in zip(identified, durations)
        if operation is not _EXECUTOR
    ]


def _list_cpu_kernel_times(
    trace: Trace, operations: StepOperations, start_ns: int, end_ns: int
) -> Iterator[tuple[Operation, float]]:
    """Yields the kernels of XLA's CPU programs. A multithreaded one ends at an event on another thread."""
    if trace.gpu_events:
        return
    events = [event for thread in trace.host_threads for event in thread if start_ns <= event.start_ns < end_ns]
    end_times = {event.stats.get("_c"): event.start_ns for event in events if event.name.startswith("end: ")}
    for event in events:
        if "hlo_op" not in event.stats:
            continue
        module_name = str(event.stats.get("hlo_module", ""))
        instruction_name = str(event.stats["hlo_op"])
        program = trace.load_program(module_name)
        if program is None or program.is_control_flow(instruction_name):
            continue
        if work := program.count_work(instruction_name):
            operation = operations.find_compiled_operation(module_name, work)
        else:
            operation = Operation(instruction_name.partition(".")[0], sources.UNKNOWN, is_compiled=True)
        end_time = end_times.get(event.stats.get("_p", "none"), event.end_ns)
        yield operation, max(event.duration_ns, end_time - event.start_ns)
