"""The plots of a history: one small picture for each case, so that they wrap on any screen."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from lossscale_bench.analysis.history import CaseChange, History
from lossscale_bench.report.page import Picture
from lossscale_bench.report.plots import drawing
from lossscale_bench.report.plots.drawing import COLORS, format_label

MAX_PICTURES = 48
MOCK_PREFIX = "stand-in/"
_ALERT_COLOR = "#b3261e"
_AXIS_LABELS = {"overhead": "overhead over bare", "step_seconds": "step time"}


def add_series_columns(frame: pd.DataFrame, history: History) -> pd.DataFrame:
    """Adds `is_mock`, and `series`: the case id without the implementation, so that implementations share a chart.

    Results of the mock CUDA driver are a series of their own, even if a real GPU measured the same case.
    """
    is_mock = frame.release.isin([run.title for run in history.runs if run.host.stand_in])
    names = [
        str(case_id) if pd.isna(implementation) else str(case_id).replace(f"/{implementation}/", "/")
        for case_id, implementation in zip(frame.case_id, frame.implementation)
    ]
    return frame.assign(
        is_mock=is_mock, series=[MOCK_PREFIX + name if mock else name for name, mock in zip(names, is_mock)]
    )


def describe_legend(history: History) -> str:
    bands = "" if history.metric == "counts" else "Bands are the 95% intervals of each run's own processes. "
    return f"{bands}Cases that changed or failed come first. There are {MAX_PICTURES} plots at most."


def plot_history(history: History, frame: pd.DataFrame) -> Iterator[Picture]:
    """Plots the first metric of each case, and its time as well if that changed."""
    frame = add_series_columns(frame, history)
    changes: dict[tuple[str, str], list[CaseChange]] = {}
    for change in history.changes:
        column = "step_seconds" if change.metric == "time" else history.column
        changes.setdefault((change.result.case_id, column), []).append(change)
    charts = []
    for column in dict.fromkeys([history.column, *(column for _, column in changes)]):
        for _, rows in frame[(frame.implementation != "bare") | (column != "overhead")].groupby("series", sort=False):
            has_changed = any((case_id, column) in changes for case_id in rows.case_id.unique())
            if rows[column].notna().any() and (has_changed or column == history.column):
                charts.append((has_changed or (rows.status == "failed").any(), column, rows))
    charts.sort(key=lambda chart: not chart[0])
    titles = [run.title for run in history.runs]
    for number, (_, column, rows) in enumerate(charts[:MAX_PICTURES], 1):
        figure, (ax,) = drawing.create_panels(1, 1, 4.3, 2.7, min_width=0)
        for case_id, case_rows in rows.groupby("case_id", sort=False):
            _plot_case(ax, case_rows, column, titles, changes.get((case_id, column), []))
        _label_axes(ax, rows, column, titles)
        caption = f"{ax.get_ylabel().capitalize()}: {rows.series.iloc[0]}"
        yield drawing.make_picture(figure, "history" if number == 1 else f"history-{number}", caption)


def _plot_case(ax: Any, rows: pd.DataFrame, column: str, titles: Sequence[str], changes: Sequence[CaseChange]) -> None:
    implementation = None if pd.isna(rows.implementation.iloc[0]) else rows.implementation.iloc[0]
    color = COLORS[implementation or "lossscale"]
    rows = rows.set_index("release").reindex(titles)  # A run without this case leaves a gap.
    x = np.arange(len(titles))
    y = rows[column].astype(float)
    ax.plot(x, y, "o-", color=color, markersize=3 if len(x) <= 100 else 1, linewidth=1.2, label=implementation)
    if f"{column}_low" in rows:
        ax.fill_between(x, rows[f"{column}_low"], rows[f"{column}_high"], color=color, alpha=0.15, linewidth=0)
    abrupt = []
    for change in changes:
        first, last = (rows.index.get_loc(run.title) for run in change.sides)
        if change.is_drift and change.change:
            fraction = np.linspace(0, 1, 20)
            trend = np.exp(change.mean_before + fraction * change.change.value)
            offset = 1 if column == "overhead" else 0
            ax.plot(first + fraction * (last - first), trend - offset, "--", color=_ALERT_COLOR, label="drift")
        else:
            abrupt.append(last)
    if abrupt:
        ax.plot(abrupt, y.iloc[abrupt], "o", markersize=11, color=_ALERT_COLOR, fillstyle="none", label="change point")
    if len(failed := x[rows.status == "failed"]):
        label = f"{implementation or 'it'} failed"
        ax.plot(
            failed, np.full(len(failed), 0.95), "X", color=_ALERT_COLOR, transform=ax.get_xaxis_transform(), label=label
        )


def _label_axes(ax: Any, rows: pd.DataFrame, column: str, titles: Sequence[str]) -> None:
    ticks = np.unique(np.linspace(0, len(titles) - 1, 5).round().astype(int))
    names = [titles[tick] for tick in ticks]
    dates = {match[0]: None for name in names if (match := re.search(r"\d{4}-\d\d-\d\d", name))}
    if len(dates) == len(names):
        names = list(dates)
    labels = [format_label(name if len(name) <= 17 else f"…{name[-16:]}") for name in names]
    ax.set_xticks(ticks, labels, fontsize=8, rotation=30, ha="right", rotation_mode="anchor")
    ax.set_xlim(-0.5, len(titles) - 0.5 + len(titles) / 50)
    ax.set_title(format_label(rows.series.iloc[0].replace("/", " / "), 48), fontsize=9)
    ax.set_ylabel(_AXIS_LABELS.get(column, f"stand-in {column}" if rows.is_mock.iloc[0] else column), fontsize=9)
    if column == "overhead":
        ax.axhline(0, color=drawing.INK, linewidth=0.8)
        ax.yaxis.set_major_formatter(drawing.make_percent_formatter())
    elif column == "step_seconds":
        ax.yaxis.set_major_formatter(ticker.EngFormatter("s"))
    else:
        ax.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
