"""The long tables of a sweep, with a row for each case."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from lossscale_bench import metrics
from lossscale_bench.report.page import Table, format_duration, format_megabytes, format_number, make_compact_table
from lossscale_bench.report.pages import settings
from lossscale_bench.report.pages.answer import format_overhead

Columns = dict[str, Callable[[Any], str]]
_KEYS = ["workload", "devices", "step", "case"]


def _list_keys(row: Any, optimizer_count: int) -> list[str]:
    workload = f"{row.job}, {row.optimizer}" if optimizer_count > 1 else row.job
    step = f"{row.mode}, tape" if row.gradient_type == "gradient_tape" else row.mode
    case = row.implementation if row.loss_scaling == "none" else f"{row.implementation}, {row.loss_scaling}"
    return [workload, settings.describe_devices(row), step, case]


def _build_case_table(frame: pd.DataFrame, columns: Columns) -> Table:
    if frame.implementation.isna().any():  # Another tool's cases have only a name.
        rows = [[row.case_id, *(cell(row) for cell in columns.values())] for row in frame.itertuples()]
        return make_compact_table(["case", *columns], rows)
    optimizer_count = frame.optimizer.nunique()
    rows = [
        [*_list_keys(row, optimizer_count), *(cell(row) for cell in columns.values())]
        for row in settings.sort_rows(frame).itertuples()
    ]
    return make_compact_table([*_KEYS, *columns], rows, len(_KEYS) - 1)


def build_time_table(ok: pd.DataFrame) -> Table:
    columns: Columns = {
        "time": lambda r: format_duration(r.step_seconds),
        "added to bare": lambda r: "" if r.implementation == "bare" else format_duration(r.added_seconds, "+"),
        "over bare": lambda r: "" if r.implementation == "bare" else format_overhead(r),
        "added to compiled": lambda r: format_duration(r.added_to_compiled_seconds, "+"),
        "over stock": lambda r: format_overhead(r, "over_stock"),
        "examples/s": lambda r: format_number(r.examples_per_second),
        "first step": lambda r: format_duration(r.first_step_seconds),
        "steps to break even with stock": lambda r: format_number(r.steps_to_break_even),
        "samples": lambda r: format_number(r.processes),
        "worker's peak memory": lambda r: format_megabytes(r.worker_peak_bytes),
        "peak memory alone": lambda r: format_megabytes(r.alone_peak_bytes),
    }
    return _build_case_table(ok, columns)


def build_count_table(ok: pd.DataFrame) -> Table:
    def make_formatter(column: str) -> Callable[[Any], str]:
        return lambda row: format_number(getattr(row, column))

    columns: Columns = {count.plural: make_formatter(name) for name, count in metrics.COUNTS.items()}
    return _build_case_table(ok, columns | {"plan": lambda row: row.plan if isinstance(row.plan, str) else ""})


def build_plan_table(ok: pd.DataFrame) -> Table:
    """Returns each plan and reason once, with the cases that share them."""
    groups = ok.groupby(["plan", "plan_reason"], sort=False)
    rows = [[plan, reason, case_id] for (plan, reason), group in groups for case_id in group.case_id]
    return Table(["plan", "reason", "case"], rows, keys=2)


def build_speedup_table(rows: pd.DataFrame) -> Table:
    columns: Columns = {
        "speed-up over 1 device": lambda r: format_number(r.speedup, ".2f"),
        "over bare": lambda r: "" if r.implementation == "bare" else format_overhead(r),
    }
    return _build_case_table(rows, columns)


def build_reason_table(rows: pd.DataFrame) -> Table:
    """Returns each reason once, with the cases that share it."""
    cells = [[reason, case] for reason, group in rows.groupby("reason", sort=False) for case in group.case_id]
    return Table(["reason", "case"], cells, keys=1)
