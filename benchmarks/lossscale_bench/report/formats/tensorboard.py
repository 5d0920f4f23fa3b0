"""TensorBoard's event files, written without importing TensorFlow, and so that a running TensorBoard follows them."""

import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from lossscale_bench.store.run_directory import make_slug

Value = summary_pb2.Summary.Value
_FILE_PATTERN = "events.out.tfevents.*.lossscale"


class Point(NamedTuple):
    step: int
    value: Any
    wall_time: float | None = None  # By default, when it is written.


def print_pointers(report: Path, tab: str = "scalars") -> None:
    logs = shlex.quote(str(report.absolute().parent / "tensorboard"))
    print(f"\nReport: {report.absolute()}")
    print(
        f"TensorBoard: run `tensorboard --logdir {logs}` and open http://localhost:6006/?smoothing=0#{tab}&_smoothingWeight=0"
    )


def build_curves(series: Mapping[str, Sequence[float]]) -> list[tuple[int, Any]]:
    return [
        (step, Value(tag=tag, simple_value=value))
        for tag, values in series.items()
        for step, value in enumerate(values)
    ]


def make_metadata(plugin: str, **fields: Any) -> Any:
    return summary_pb2.SummaryMetadata(plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name=plugin), **fields)


def make_plugin_point(plugin: str, tag: str, data: bytes) -> Point:
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[data])
    return Point(0, Value(tag=tag, metadata=make_metadata(plugin), tensor=tensor))


def write_logs(output_directory: Path, runs: Mapping[str, Iterable[tuple[int, Any] | Point]]) -> None:
    """Replaces our earlier logs. TensorBoard lists and colors the runs in the order given.

    A running TensorBoard reads each file once, from where it left off, so every report gets files of a new name.
    """
    root = output_directory / "tensorboard"
    now = time.time()
    old_files = sorted(root.glob(f"*/{_FILE_PATTERN}"))
    timestamp = max([time.time_ns(), *(int(n) + 1 for path in old_files if (n := path.name.split(".")[3]).isdecimal())])
    for position, (name, run_points) in enumerate(runs.items(), 1):
        directory = root / make_slug(name)
        points = sorted((Point(*point) for point in run_points), key=lambda point: point.step)
        directory.mkdir(parents=True, exist_ok=True)
        events = [event_pb2.Event(wall_time=position, file_version="brain.Event:2")]  # Runs are sorted by this time.
        # TensorBoard's Python loader purges a run's points at each such event but the first.
        events.append(event_pb2.Event(wall_time=position, session_log={"status": event_pb2.SessionLog.START}))
        if earlier := [path for path in old_files if path.parent == directory]:
            events += _make_purge_events(earlier, points, now)
        by_step: dict[tuple[int, float], list[Any]] = {}
        for step, value, wall_time in points:  # TensorBoard drops steps that come out of order.
            by_step.setdefault((step, wall_time or now), []).append(value)
        events += [
            event_pb2.Event(wall_time=wall_time, step=step, summary=summary_pb2.Summary(value=values))
            for (step, wall_time), values in by_step.items()
        ]
        with (directory / ".partial").open("wb") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
        (directory / ".partial").replace(directory / _FILE_PATTERN.replace("*", str(timestamp)))
    for path in old_files:
        if path.stat().st_size and path.parent.name in map(make_slug, runs):
            path.write_bytes(b"")  # Its Python loader would wait forever for the file that it read last.
        else:
            path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()


def _make_purge_events(earlier: Sequence[Path], points: Sequence[Point], now: float) -> Iterator[Any]:
    """Yields events that make a running TensorBoard purge what it has read, and that are not displayed.

    Its default loader purges a tag's points from a step on when that step comes again. So a tag whose first point is
    gone gets a value there that is no scalar, which is not shown.
    """
    first_steps = {point.value.tag: point.step for point in reversed(points)}
    seen: set[str] = set()
    scalar = make_metadata("scalars", data_class=summary_pb2.DATA_CLASS_SCALAR)
    for event in (event for path in earlier for event in _read_events(path)):
        for tag in {value.tag for value in event.summary.value if value.HasField("simple_value")} - seen:
            seen.add(tag)
            if tag not in first_steps or first_steps[tag] > event.step:
                blank = Value(tag=tag, metadata=scalar, obsolete_old_style_histogram=b"")
                yield event_pb2.Event(wall_time=now, step=event.step, summary=summary_pb2.Summary(value=[blank]))


def _read_events(path: Path) -> Iterator[Any]:
    """TensorBoard's own reader would import TensorFlow. A record is its length, a checksum, the data and a checksum."""
    data = path.read_bytes()
    start = 12
    while (stop := start + int.from_bytes(data[start - 12 : start - 4], "little")) + 4 <= len(data):
        yield event_pb2.Event.FromString(data[start:stop])
        start = stop + 16
