"""The declaration of each count. The worker, the summary, the reports and the gate all read this table."""

import dataclasses
import enum
from collections.abc import Mapping


class Origin(enum.Enum):
    """What a count is read from."""

    GRAPH = enum.auto()  # The operations of the step.
    DRIVER = enum.auto()  # The mock CUDA driver, or the profiler on a real GPU.
    XLA = enum.auto()  # The programs that XLA compiled.


@dataclasses.dataclass(frozen=True)
class Count:
    """A cost of one step that does not depend on the machine's speed. Lower is better.

    Attributes:
        name: the key in run.json, the column in summary.csv, and the value of `--metric`.
        singular: the name of one unit in a report.
        plural: the name of several units, and the column header in a report.
        origin: what it is read from.
        is_bytes: whether it is a size, which is known only for a step that is one XLA program.
        has_added_column: whether summary.csv also has its difference from the bare step, as `NAME_added`.
        driver_kind: the mock driver's kind of work that it counts.
    """

    name: str
    singular: str
    plural: str
    origin: Origin
    is_bytes: bool = False
    has_added_column: bool = False
    driver_kind: str | None = None

    def format_value(self, value: int, sign: str = "") -> str:
        """Returns text such as "1 launch", or with `sign` "+" such as "+1,200 launches"."""
        return f"{value:{sign},} {self.singular if abs(value) == 1 else self.plural}"


LAUNCHES = Count("launches", "launch", "launches", Origin.DRIVER, has_added_column=True)
KERNELS = Count("kernels", "kernel", "kernels", Origin.DRIVER, has_added_column=True, driver_kind="kernels")
LIBRARY_CALLS = Count("library_calls", "library call", "library calls", Origin.DRIVER, driver_kind="library")
DEVICE_COPIES = Count("device_copies", "device copy", "device copies", Origin.DRIVER, driver_kind="d2d")
DEVICE_TO_HOST = Count("device_to_host", "copy to the host", "copies to the host", Origin.DRIVER, driver_kind="d2h")
HOST_TO_DEVICE = Count("host_to_device", "copy to a device", "copies to a device", Origin.DRIVER, driver_kind="h2d")
PEER_COPIES = Count("peer_copies", "peer copy", "peer copies", Origin.DRIVER, driver_kind="peer")
MEMSETS = Count("memsets", "memset", "memsets", Origin.DRIVER, driver_kind="memsets")
ALL_REDUCES = Count("all_reduces", "all-reduce", "all-reduces", Origin.DRIVER)
OPS = Count("ops", "operation", "operations", Origin.GRAPH, has_added_column=True)
COLLECTIVES = Count("collectives", "collective", "collectives", Origin.GRAPH)
HOST_READS = Count("host_reads", "host read", "host reads", Origin.GRAPH)
LARGE_COPIES = Count("large_copies", "large copy", "large copies", Origin.XLA)
LOOPS = Count("loops", "loop", "loops", Origin.XLA)
LOOP_TRIPS = Count("loop_trips", "loop trip", "loop trips", Origin.XLA)
BYTES_MOVED = Count("bytes_moved", "byte moved", "bytes moved", Origin.XLA, is_bytes=True)
DEVICE_BYTES = Count("device_bytes", "device byte", "device bytes", Origin.XLA, is_bytes=True)

# Every count above by name, in the order of a report's columns.
COUNTS: dict[str, Count] = {count.name: count for count in list(globals().values()) if isinstance(count, Count)}

LAUNCH_TERMS = (KERNELS, LIBRARY_CALLS, DEVICE_COPIES)

# The counts that a report can lead with, best first, each with its count of reads that block the host.
# Runs that were stored without device copies have no `launches`, and lead with `kernels`.
MAIN_COUNTS = {LAUNCHES.name: DEVICE_TO_HOST.name, KERNELS.name: DEVICE_TO_HOST.name, OPS.name: HOST_READS.name}


def add_launches(counts: Mapping[str, int]) -> dict[str, int]:
    """Returns `counts` with `launches`, if both kernels and device copies are known.

    A real GPU has no `library_calls`, because the profiler reports the kernels of cuBLAS and cuDNN as kernels.
    """
    if KERNELS.name not in counts or DEVICE_COPIES.name not in counts:
        return dict(counts)
    return {LAUNCHES.name: sum(counts.get(term.name, 0) for term in LAUNCH_TERMS), **counts}
