"""A case's operations and kernels by source function, and the differences between two cases."""

import dataclasses
import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lossscale_bench.store.schema import Result, Run

if TYPE_CHECKING:
    import pandas as pd


class Level(enum.StrEnum):
    OP = "op"
    COMPILED = "compiled"  # An operation inside a function that XLA compiled. It is no part of `ops`.
    KERNEL = "kernel"


class Key(NamedTuple):
    level: Level
    name: str
    source: str  # "file:function", or empty if it is unknown.


@dataclasses.dataclass(frozen=True)
class Row:
    count: int = 0
    seconds: float | None = None  # None without a profile.
    line: int | None = None  # The one that created the most.


@dataclasses.dataclass(frozen=True)
class Difference:
    """A key in two breakdowns. `bare_change` is the part of `change` that the unscaled baseline has too."""

    key: Key
    base: Row
    new: Row
    bare_change: int = 0

    @property
    def change(self) -> int:
        return self.new.count - self.base.count

    @property
    def seconds_change(self) -> float | None:
        if self.base.seconds is None or self.new.seconds is None:
            return None
        return self.new.seconds - self.base.seconds

    @property
    def line(self) -> int | None:
        return self.new.line or self.base.line


@dataclasses.dataclass
class FunctionTotal:
    """The differences of one source function, summed."""

    source: str
    changes: Counter[Level] = dataclasses.field(default_factory=Counter)
    operations: Counter[str] = dataclasses.field(default_factory=Counter)  # By type, in or outside XLA.
    seconds: float | None = None


def _flatten_rows(
    stored: Mapping[Any, Mapping[str, Mapping[str, float]]] | None,
) -> dict[Key, dict[int | None, float]]:
    """Returns the values of each key by line."""
    rows: dict[Key, dict[int | None, float]] = defaultdict(dict)
    for level, locations in (stored or {}).items():
        for location, values in locations.items():
            source, _, line = location.rpartition(":")
            has_line = line.isdecimal() and len(line) < 10
            for name, value in values.items():
                rows[Key(Level(level), name, source if has_line else location)][int(line) if has_line else None] = value
    return rows


def get_rows(result: Result | None) -> dict[Key, Row]:
    """Returns the breakdown of `result`, which is empty if the run stores none."""
    samples = result.samples if result else []
    counts = _flatten_rows(next((sample.breakdown for sample in samples if sample.breakdown), None))
    seconds = _flatten_rows(next((sample.profile for sample in samples if sample.profile), None))
    rows = {}
    for key in sorted(counts.keys() | seconds.keys()):
        by_line = counts.get(key) or seconds[key]
        rows[key] = Row(
            int(sum(counts.get(key, {}).values())),
            sum(seconds.get(key, {}).values()) if seconds else None,
            max(by_line, key=by_line.__getitem__),
        )
    return rows


def compare_rows(base: Mapping[Key, Row], new: Mapping[Key, Row]) -> list[Difference]:
    """Returns every key of both. Operations or kernels that one side did not count are unknown, and left out."""

    def list_counted(rows: Mapping[Key, Row]) -> set[bool]:
        return {key.level is Level.KERNEL for key, row in rows.items() if row.count}

    def get_row(rows: Mapping[Key, Row], key: Key) -> Row:
        is_profiled = next(iter(rows.values())).seconds is not None
        return rows.get(key) or Row(seconds=0.0 if is_profiled else None)

    counted = list_counted(base) & list_counted(new)
    keys = [key for key in sorted(base.keys() | new.keys()) if (key.level is Level.KERNEL) in counted]
    return [Difference(key, get_row(base, key), get_row(new, key)) for key in keys]


def _merge_levels(key: Key) -> Key:
    return key._replace(level=Level.OP) if key.level is Level.COMPILED else key


def sum_changes(differences: Iterable[Difference]) -> Counter[Key]:
    """Returns each key's change. An operation counts as `Level.OP` whether XLA compiled it or not."""
    changes: Counter[Key] = Counter()
    for difference in differences:
        changes[_merge_levels(difference.key)] += difference.change
    return changes


def compute_overlap(first: int, second: int) -> int:
    """Returns the one that is nearer to 0, or 0 if their signs differ."""
    return min(first, second, key=abs) if first * second > 0 else 0


def assign_bare_changes(differences: Sequence[Difference], bare: Iterable[Difference]) -> list[Difference]:
    """Returns `differences` with `bare_change` set. An operation of the bare step may be compiled in the scaled one."""
    bare_changes = sum_changes(bare)
    remaining = {key: compute_overlap(change, bare_changes[key]) for key, change in sum_changes(differences).items()}
    assigned = []
    for difference in differences:
        key = _merge_levels(difference.key)
        bare_change = compute_overlap(difference.change, remaining[key])
        remaining[key] -= bare_change
        assigned.append(dataclasses.replace(difference, bare_change=bare_change))
    return assigned


def select_timed(differences: Sequence[Difference]) -> list[Difference]:
    """Returns those whose times add up to the step's: the kernels on a GPU, and the operations on a CPU."""
    timed = [difference for difference in differences if difference.seconds_change is not None]
    return [difference for difference in timed if difference.key.level is Level.KERNEL] or timed


def sum_by_function(differences: Sequence[Difference]) -> list[FunctionTotal]:
    """Returns the functions whose counts differ. Any other function's change of time is noise."""
    totals: dict[str, FunctionTotal] = {}
    for difference in differences:
        level, name, source = difference.key
        total = totals.setdefault(source, FunctionTotal(source))
        total.changes[level] += difference.change
        if level is not Level.KERNEL:
            total.operations[name] += difference.change
    for difference in select_timed(differences):
        total = totals[difference.key.source]
        total.seconds = (total.seconds or 0) + (difference.seconds_change or 0)
    return [total for total in totals.values() if any(total.changes.values()) or any(total.operations.values())]


def sum_totals(source: str, totals: Sequence[FunctionTotal]) -> FunctionTotal:
    combined = FunctionTotal(source)
    for total in totals:
        combined.changes.update(total.changes)
        combined.operations.update(total.operations)
        if total.seconds is not None:
            combined.seconds = (combined.seconds or 0) + total.seconds
    return combined


def build_frame(runs: Sequence[Run]) -> "pd.DataFrame":
    """Returns the table of breakdown.csv. It has `seconds` only if some case has a profile."""
    import pandas as pd  # `compare` uses this module, and starts faster without pandas.

    records: list[dict[str, object]] = []
    for run in runs:
        for result in run.results:
            merged: dict[Key, dict[Level, Row]] = defaultdict(dict)
            for key, row in get_rows(result if result.status == "ok" else None).items():
                merged[_merge_levels(key)][key.level] = row
            for key, by_level in merged.items():
                times = [row.seconds for row in by_level.values() if row.seconds is not None]
                records.append(
                    {
                        "case_id": result.case_id,
                        "level": key.level.value,
                        "name": key.name,
                        "source": key.source,
                        "count": by_level.get(key.level, Row()).count,
                        "seconds": sum(times) if times else None,
                        "compiled_count": by_level.get(Level.COMPILED, Row()).count,
                        "line": next(iter(by_level.values())).line,
                        "release": run.title,
                    }
                )
    columns = ["case_id", "level", "name", "source", "count", "seconds", "compiled_count", "line", "release"]
    dtypes = {"count": "int64", "seconds": "float64", "compiled_count": "int64", "line": "Int64"}
    frame = pd.DataFrame(records, columns=columns).astype(dtypes)
    return frame if frame.seconds.notna().any() else frame.drop(columns="seconds")
