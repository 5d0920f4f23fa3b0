"""The TensorBoard logs of a history: a TensorBoard run for each implementation, and a chart for each case."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from tensorboard.plugins.custom_scalar import layout_pb2

from lossscale_bench import metrics
from lossscale_bench.analysis.history import History
from lossscale_bench.cases import BASELINES
from lossscale_bench.report.formats import render
from lossscale_bench.report.formats.tensorboard import Point, Value, make_metadata, make_plugin_point
from lossscale_bench.report.page import Table, format_duration, format_number, is_known
from lossscale_bench.report.pages import answer, settings
from lossscale_bench.report.pages.history import SHOWN_RUNS
from lossscale_bench.report.plots import drawing, timeline

# A run's step is this times its position. TensorBoard displays that as 1k, 2k and so on, and the steps between two
# runs leave room for `_copy_for_chart`.
STEPS_PER_RUN = 1000
_INTERVAL_COLUMNS = ("overhead", "step_seconds")
_MAX_CHART_POINTS = 500  # TensorBoard keeps 1,000 points of a line.
_MAX_DESCRIBED_RUNS = 30
Lines = dict[str, list[Point]]  # Of one case, by column.


def _describe_steps(history: History, run_count: int) -> str:
    """Maps the steps of the last `run_count` runs to their titles."""
    return ", ".join([f"{position}k = {run.title}" for position, run in enumerate(history.runs, 1)][-run_count:])


def _list_series(frame: pd.DataFrame, main_column: str) -> dict[str, list[str]]:
    """Maps each case id to its series. A count needs a reference, so a baseline joins the series of each scale."""
    cases = frame.drop_duplicates("case_id")
    series = {case_id: [name] for case_id, name in zip(cases.case_id, cases.series)}
    shared: dict[str, list[str]] = {}
    if main_column in metrics.COUNTS:
        counted = frame[frame[main_column].notna()].drop_duplicates("case_id")
        for setting in itertools.chain(*settings.group_settings(counted)):
            for row in filter(None, map(setting.by.get, BASELINES)):
                shared.setdefault(row.case_id, []).extend(series[setting.row.case_id])
    return series | shared


def _list_columns(rows: pd.DataFrame, main_column: str, count_column: str) -> list[str]:
    """Returns the logged columns for which one case's `rows` have values."""
    byte_columns = [count.name for count in metrics.COUNTS.values() if count.is_bytes]
    columns = dict.fromkeys(
        [main_column, "step_seconds", count_column, metrics.MAIN_COUNTS[count_column], *byte_columns]
    )
    if (rows.implementation == "bare").any():
        columns.pop("overhead", None)
    return [column for column in columns if rows[column].notna().any()]


def _add_bounds(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"] if column in _INTERVAL_COLUMNS else [column]


def _build_line(history: History, rows: Mapping[str, Any], column: str, series: str, description: str) -> list[Point]:
    """Returns a point for each run. A missing run gets NaN, or TensorBoard would draw a line through it."""
    points = []
    for position, run in enumerate(history.runs, 1):
        value = getattr(rows.get(run.title), column, None)
        scalar = Value(tag=f"{column}/{series}", simple_value=float(value or 0) if is_known(value) else math.nan)
        points.append(Point(STEPS_PER_RUN * position, scalar, run.created.timestamp() if run.created else None))
    points[0].value.metadata.CopyFrom(make_metadata("scalars", summary_description=description))
    return points


def _is_latest_run_hidden(lines: Sequence[Sequence[Point]], bands: Sequence[Sequence[Point]]) -> bool:
    """TensorBoard leaves the outer 5% of a chart's values off the axis, and draws no band around a lone point."""
    low, high = np.nanquantile([point.value.simple_value for band in bands for point in band], [0.05, 0.95])
    return any(
        len(line) == 1 or line[-1].value.simple_value < low or line[-1].value.simple_value > high for line in lines
    )


def _copy_for_chart(line: Sequence[Point], tag: str, add_bar: bool) -> list[Point]:
    """Copies `line` under `tag`. The bar repeats the latest value once for each run, so that it is not clipped."""
    points = list(line[-_MAX_CHART_POINTS:])
    if add_bar:
        last = points[-1]
        spacing = max((last.step - points[0].step) // (25 * len(points)), 1)
        points += [last._replace(step=last.step + spacing * (index + 1)) for index in range(len(points))]
    return [point._replace(value=Value(tag=tag, simple_value=point.value.simple_value)) for point in points]


def _build_chart(column: str, series: str, lines: Mapping[str, Lines], logs: Mapping[str, list[Point]]) -> Any:
    """Adds the chart's own tags to `logs`. They are the same with and without a bar, since an open page keeps them."""
    names = _add_bounds(column) if column in _INTERVAL_COLUMNS else [column, column, column]  # A count has no band.
    bands = [own[name] for own in lines.values() for name in names]
    add_bar = _is_latest_run_hidden([own[column] for own in lines.values()], bands)
    for (run_name, own), name in itertools.product(lines.items(), dict.fromkeys(names)):
        logs[run_name].extend(_copy_for_chart(own[name], f"~drawn/{name}/{series}", add_bar))
    value, lower, upper = (f"~drawn/{name}/{series}" for name in names)
    band = layout_pb2.MarginChartContent.Series(value=value, lower=lower, upper=upper)
    title = series.rpartition("/")[2]
    if series.startswith(timeline.MOCK_PREFIX):
        title += ", stand-in"
    return layout_pb2.Chart(title=title, margin=layout_pb2.MarginChartContent(series=[band]))


def _format_cell(row: Any, column: str) -> str:
    if row is None or row.status != "ok" or column == "overhead":
        return answer.format_overhead(row)
    if column != "step_seconds":
        return format_number(getattr(row, column))
    value, low, high = (format_duration(getattr(row, name)) for name in _add_bounds(column))
    return f"{value} ({low} to {high})" if low else value


def _make_table_point(tag: str, table: Table) -> Point:
    return make_plugin_point("text", tag, render.render_markdown_table(table).encode())


def _add_case_logs(
    frame: pd.DataFrame, history: History, logs: dict[str, list[Point]]
) -> tuple[dict[str, list[Any]], Point]:
    """Adds the lines of each case in `frame` to `logs`, and returns the charts by category and a table of values."""
    count_column = answer.choose_main_count(frame)
    main_column = history.column if frame[history.column].notna().any() else count_column
    is_mock = frame.is_mock.any()
    titles = [run.title for run in history.runs[-SHOWN_RUNS:]]
    table = Table([f"case, {main_column} on stand-in GPUs" if is_mock else "case", *titles], [])
    description = render.escape_markdown(f"Steps: {_describe_steps(history, _MAX_DESCRIBED_RUNS)}")
    series_by_case = _list_series(frame, main_column)
    chart_lines: dict[tuple[str, str], dict[str, Lines]] = {}
    for case_id, case_rows in frame.groupby("case_id", sort=False):
        rows = {row.release: row for row in case_rows.itertuples()}
        columns = _list_columns(case_rows, main_column, count_column)
        implementation = case_rows.implementation.iloc[0]
        run_name = "time" if pd.isna(implementation) else implementation
        for series, column in itertools.product(series_by_case[case_id], columns):
            lines = {name: _build_line(history, rows, name, series, description) for name in _add_bounds(column)}
            logs.setdefault(run_name, []).extend(itertools.chain(*lines.values()))
            if column in (main_column, "step_seconds"):
                chart_lines.setdefault((column, series), {})[run_name] = lines
        if main_column in columns:
            table.rows.append([str(case_id), *(_format_cell(rows.get(title), main_column) for title in titles)])
    charts: dict[str, list[Any]] = {}
    for (column, series), by_run in sorted(chart_lines.items(), key=lambda chart: chart[0][0] != main_column):
        category = f"{column} {series.rpartition('/')[0]}".strip()
        charts.setdefault(category, []).append(_build_chart(column, series, by_run, logs))
    prefix = timeline.MOCK_PREFIX if is_mock else ""
    return charts, _make_table_point(f"{prefix}{main_column}_by_release", table)


def build_logs(frame: pd.DataFrame, history: History) -> dict[str, list[Point]]:
    """Returns the points of each TensorBoard run. All share one step axis, in the order of `history.runs`."""
    # TensorBoard assigns colors by position, so every run exists, in the order of its color.
    run_names = drawing.TENSORBOARD if frame.implementation.notna().any() else ("overview", "time")
    logs: dict[str, list[Point]] = {name: [] for name in run_names}
    steps = _describe_steps(history, SHOWN_RUNS)
    categories = []
    for _, rows in timeline.add_series_columns(frame, history).groupby("is_mock"):
        charts, table_point = _add_case_logs(rows, history, logs)
        categories += [layout_pb2.Category(title=f"{name} ({steps})", chart=own) for name, own in charts.items()]
        logs["overview"].append(table_point)
    layout = layout_pb2.Layout(category=categories)
    step_rows = [[str(STEPS_PER_RUN * position), run.title] for position, run in enumerate(history.runs, 1)]
    logs["overview"] += [
        make_plugin_point("custom_scalars", "custom_scalars__config__", layout.SerializeToString()),
        _make_table_point("steps", Table(["step", "release"], step_rows)),
    ]
    return logs
