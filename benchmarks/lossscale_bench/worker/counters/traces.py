"""Records steps with TensorFlow's profiler, and reads its events."""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from lossscale_bench.worker import _private
from lossscale_bench.worker.counters import xla_programs

_NODE_EVENT = re.compile(r"([^\s:]+):(\w+)")  # "name:Type"


class _VerboseLevel:
    """Host tracer level 3, below which the profiler omits cheap operations, and so all that launch a GPU's kernels.

    TensorFlow 2.22 converts an `int` option to `bool` and then ignores it. This object converts only to `int`.
    """

    def __index__(self) -> int:
        return 3


class Event(NamedTuple):
    name: str
    start_ns: int  # On the clock of `time.time_ns`.
    duration_ns: float
    stats: dict[str, Any]

    @property
    def end_ns(self) -> int:
        return self.start_ns + round(self.duration_ns)

    @property
    def node(self) -> tuple[str, str] | None:
        """The name and the type of the graph node that a host event executes."""
        if self.name == "ExecutorState::ProcessAsync::Start" and "kernel_type" in self.stats:
            return str(self.stats.get("name")), self.stats["kernel_type"]
        return parse_node(self.name)


def parse_node(text: str) -> tuple[str, str] | None:
    """Splits the profiler's "name:Type"."""
    match = _NODE_EVENT.fullmatch(text)
    return (match[1], match[2]) if match else None


@dataclasses.dataclass
class Trace:
    """Each thread's events are sorted so that an event precedes those nested in it."""

    host_threads: list[list[Event]] = dataclasses.field(default_factory=list)
    gpu_events: list[Event] = dataclasses.field(default_factory=list)
    serialized_programs: dict[str, bytes] = dataclasses.field(default_factory=dict)
    _programs: dict[str, xla_programs.Program | None] = dataclasses.field(default_factory=dict)

    def load_program(self, module_name: str) -> xla_programs.Program | None:
        """Parses one program on demand, since a trace holds those of every case in the process."""
        if module_name not in self._programs:
            data = self.serialized_programs.get(module_name)
            hlo = _private.read_hlo(data) if data else None
            self._programs[module_name] = xla_programs.Program(hlo) if hlo else None
        return self._programs[module_name]


def record_trace(action: Callable[[], object], directory: str | Path | None = None) -> Trace:
    """Runs `action` under the profiler, which saves its file in `directory` if that is given.

    The trace is empty if the profiler is unavailable, as when the workload holds a profiler session of its own.
    """
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=_VerboseLevel())
    with tempfile.TemporaryDirectory() as temporary:
        output_directory = Path(directory or temporary)
        try:
            tf.profiler.experimental.start(str(output_directory), options)
        except tf.errors.OpError:
            action()
            return Trace()
        try:
            action()
        finally:
            tf.profiler.experimental.stop()
        # The profiler names each session's subdirectory by its date.
        paths = sorted(output_directory.rglob("*.xplane.pb"))
        return read_trace(paths[-1].read_bytes()) if paths else Trace()


def read_trace(data: bytes) -> Trace:
    """Reads the contents of an .xplane.pb file."""
    trace = Trace()
    space = _private.read_xspace(data)
    planes = space.planes if space else []
    origin_ns = max((_read_stats(plane, plane.stats).get("profile_start_time", 0) for plane in planes), default=0)
    for plane in planes:
        if plane.name == "/host:metadata":
            for metadata in plane.event_metadata.values():
                module_name = metadata.name.rpartition("(")[0]  # It is followed by the program's id.
                trace.serialized_programs[module_name] = _read_stats(plane, metadata.stats).get("Hlo Proto", b"")
        elif plane.name.startswith("/host:"):
            trace.host_threads += [_read_line(plane, line, origin_ns) for line in plane.lines]
        elif plane.name.startswith("/device:GPU:"):
            for line in plane.lines:
                if line.name.startswith("Stream #"):  # The other lines are derived from these.
                    trace.gpu_events += _read_line(plane, line, origin_ns)
    return trace


def _read_line(plane: Any, line: Any, origin_ns: int) -> list[Event]:
    events = []
    for event in line.events:
        metadata = plane.event_metadata[event.metadata_id]
        start_ns = origin_ns + line.timestamp_ns + event.offset_ps // 1000
        stats = _read_stats(plane, [*metadata.stats, *event.stats])
        events.append(Event(metadata.name, start_ns, event.duration_ps / 1000, stats))
    return sorted(events, key=lambda event: (event.start_ns, -event.duration_ns))


def _read_stats(plane: Any, stats: Iterable[Any]) -> dict[str, Any]:
    values = {}
    for stat in stats:
        field = stat.WhichOneof("value")
        value = getattr(stat, field) if field else None
        values[plane.stat_metadata[stat.metadata_id].name] = (
            plane.stat_metadata[value].name if field == "ref_value" else value
        )
    return values
