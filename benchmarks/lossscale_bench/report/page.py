"""A report's content, independent of its output format, and the formatting of numbers."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    keys: int = 0  # How many leading columns group the rows.
    caption: str = ""

    def group_rows(self) -> list[list[tuple[int, list[str]]]]:
        """Groups the rows by their first key. Each comes with the number of its keys that repeat the row above."""
        groups: list[list[tuple[int, list[str]]]] = []
        for above, row in zip([[], *self.rows], self.rows):
            repeated_count = sum(above[: i + 1] == row[: i + 1] for i in range(self.keys))
            if not groups or (self.keys and not repeated_count):
                groups.append([])
            groups[-1].append((repeated_count, row))
        return groups

    def groups(self) -> list[list[list[str]]]:
        """Returns the rows of `group_rows` with their repeated keys left blank."""
        return [[[""] * count + row[count:] for count, row in group] for group in self.group_rows()]


@dataclasses.dataclass
class Picture:
    file_name: str
    caption: str
    png: bytes


@dataclasses.dataclass
class Code:
    """Lines to paste."""

    lines: str


@dataclasses.dataclass
class Section:
    title: str
    parts: list[str | Table | Picture | Code]
    folded: bool = False
    is_gallery: bool = False  # Whether its pictures are small, and stand side by side.


@dataclasses.dataclass
class Page:
    title: str
    subtitle: str
    warnings: list[str]
    sections: list[Section]
    opening: int = 1  # How many sections come before the warnings.


def mark_mock_tables(sections: list[Section], label: str = "From the mock CUDA driver (stand-in GPUs).") -> None:
    """Adds `label` to each caption, so that a table that is copied out of the page is not taken for a measurement."""
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Table) and "stand-in" not in part.caption:
            part.caption = f"{part.caption} {label}".strip()


def is_known(value: Any) -> bool:
    """Returns False for None, NaN and `pandas.NA`, without the cost of importing pandas."""
    return isinstance(value, numbers.Real) and not math.isnan(value)


def format_percent(value: float, low: float = math.nan, high: float = math.nan) -> str:
    if not is_known(value):
        return ""
    return f"{value:+.1%}" + (f" [{low:+.1%}, {high:+.1%}]".replace("%", "") if is_known(low) else "")


def format_duration(seconds: Any, sign: str = "") -> str:
    """Formats `seconds` with three significant digits and a unit."""
    if not is_known(seconds):
        return ""
    if not seconds:
        return "0"
    unit, name = next((u for u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if abs(seconds) >= u[0]), (1e-9, "ns"))
    decimals = sum(abs(seconds) < limit * unit for limit in (10, 100))
    return f"{seconds / unit:{sign}.{decimals}f} {name}"


def format_number(value: Any, style: str = ",.0f") -> str:
    return format(value, style) if is_known(value) else ""


def format_megabytes(value: Any) -> str:
    if not is_known(value):
        return ""
    return f"{value / 1e6:,.0f} MB" if value >= 1e8 else f"{value / 1e6:.3g} MB" if value >= 1e6 else f"{value:,.0f} B"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if int(count) == 1 else f"{count:,} {noun}s"


def format_list(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def make_compact_table(headers: list[str], rows: list[list[str]], keys: int = 0, caption: str = "") -> Table:
    """Returns a table without the columns that are empty in every row."""
    used = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    cells = [[row[i] for i in used] for row in rows]
    return Table([headers[i] for i in used], cells, sum(i < keys for i in used), caption)
