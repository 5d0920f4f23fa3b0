"""The plots of a sweep."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from lossscale_bench import metrics
from lossscale_bench.report.page import Picture, format_count
from lossscale_bench.report.pages import settings
from lossscale_bench.report.plots import drawing
from lossscale_bench.report.plots.drawing import COLORS, PALETTE, format_label

MOST_PANELS = 48


def _group_by_job(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, str, str]]:
    """Yields each workload's rows, its title, and the suffix of its file names."""
    for (job, optimizer), selected in settings.sort_rows(rows).groupby(["job", "optimizer"], sort=False):
        yield selected, f"{job} with {optimizer}", f"{job}-{optimizer}"


def plot_overheads(ok: pd.DataFrame) -> Iterator[Picture]:
    for rows, title, name in _group_by_job(ok[(ok.implementation != "bare") & ok.overhead.notna()]):
        yield _plot_overhead(rows, title, f"overhead-{name}")


def plot_step_times(timed: pd.DataFrame) -> Iterator[Picture]:
    for rows, title, name in _group_by_job(timed):
        yield _plot_step_time(rows, title, f"step_time-{name}")


def plot_counts(ok: pd.DataFrame, column: str) -> Iterator[Picture]:
    """Plots the main scaling of each workload beside its baselines."""
    case_ids = [row.case_id for setting in settings.group_settings(ok)[0] for row in setting.by.values()]
    for rows, title, name in _group_by_job(ok[ok.case_id.isin(case_ids) & ok[column].notna()]):
        yield _plot_count(rows, column, title, f"counts-{name}")


def _create_device_panels(rows: pd.DataFrame, lines: list[str], height: float, **options: Any) -> tuple[Any, list[Any]]:
    """Returns a figure with `lines` on its y axis, and a panel with its rows for each device count."""
    groups = [group for _, group in rows.groupby(["devices", "hosts"])]
    width = 4.3 if len(groups) > 2 else 5.5
    figure, axes = drawing.create_panels(len(groups), 3, width, 1 + height * len(lines), sharey=True, **options)
    for ax, group in zip(axes, groups):
        ax.set_title(
            format_label(f"{group.job.iloc[0]} on {settings.describe_devices(next(group.itertuples()))}", 44),
            fontsize=11,
        )
        ax.set_yticks(range(len(lines)), lines)
        ax.set_ylim(len(lines) - 0.5, -0.5)
    return figure, list(zip(axes, groups))


def _plot_overhead(rows: pd.DataFrame, title: str, name: str) -> Picture:
    rows = rows.assign(step=rows["mode"] + np.where(rows.gradient_type == "gradient_tape", ", tape", ""))
    unscaled = rows.loss_scaling == "none"
    if not unscaled.all():  # The compiled baseline is drawn beside each scale.
        lines = rows.loc[~unscaled, ["step", "loss_scaling"]].drop_duplicates()
        rows = pd.concat([rows[~unscaled], lines.merge(rows[unscaled].drop(columns="loss_scaling"), on="step")])
    rows = rows.assign(line=rows.step + ", " + rows.loss_scaling)
    lines = list(rows.line.unique())
    present = [implementation for implementation in COLORS if implementation in set(rows.implementation)]
    figure, panels = _create_device_panels(rows, lines, 0.38, sharex=True)
    for ax, group in panels:
        for implementation, selected in group.groupby("implementation", sort=False):
            y = np.array([lines.index(line) for line in selected.line]) + 0.2 * (
                present.index(implementation) - (len(present) - 1) / 2
            )
            ax.hlines(y, selected.overhead_low, selected.overhead_high, COLORS[implementation])
            ax.plot(selected.overhead, y, "o", color=COLORS[implementation], label=implementation, markersize=5)
        ax.axvline(0, color=drawing.INK, linewidth=1)
        ax.set_xlabel("time added to the bare step")
        ax.xaxis.set_major_formatter(drawing.make_percent_formatter())
    return drawing.make_picture(
        figure, name, f"Overhead of {title}, with 95% intervals. Left of the line is faster than no scaling."
    )


def _plot_count(rows: pd.DataFrame, column: str, title: str, name: str) -> Picture:
    modes = list(rows["mode"].unique())
    present = [implementation for implementation in COLORS if implementation in set(rows.implementation)]
    figure, panels = _create_device_panels(rows, modes, 0.2 * (len(present) + 1))
    thickness = 0.8 / len(present)
    noun = metrics.COUNTS[column].plural
    for ax, group in panels:
        for i, implementation in enumerate(present):
            selected = group[group.implementation == implementation]
            y = np.array([modes.index(mode) for mode in selected["mode"]]) - 0.4 + (i + 0.5) * thickness
            if len(selected):
                bars = ax.barh(
                    y,
                    selected[column].astype(float),
                    thickness * 0.9,
                    color=COLORS[implementation],
                    label=implementation,
                )
                reads = selected[metrics.MAIN_COUNTS[column]].fillna(0)
                texts = [
                    f"{n:,}" + (f", {format_count(r, 'read')}" if r else "") for n, r in zip(selected[column], reads)
                ]
                ax.bar_label(bars, texts, padding=3, fontsize=8)
        ax.set(xlabel=f"{noun} per step", xlim=(0, 1.35 * max(group[column].max(), 1)))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        ax.grid(False, axis="y")
    scale = next((f", {kind} scale" for kind in rows.loss_scaling if kind != "none"), "")
    devices = "mock GPUs" if settings.is_mock_driver(rows) else "devices"
    caption = f"{noun.capitalize()} in one step of {title}{scale}, over all {devices}, and any reads by the host."
    return drawing.make_picture(figure, name, caption)


def _plot_step_time(rows: pd.DataFrame, title: str, name: str) -> Picture:
    groups = rows.groupby(["gradient_type", "mode"], sort=False)
    counts = sorted(rows.devices.unique())
    figure, axes = drawing.create_panels(len(groups), 3, 3.8, 2.9)
    for ax, ((gradient_type, mode), group) in zip(axes, groups):
        series = group.groupby(["implementation", "loss_scaling"], sort=False)
        width = 0.8 / len(series)
        for i, ((implementation, scaling), selected) in enumerate(series):
            x = np.array([counts.index(count) for count in selected.devices]) - 0.4 + (i + 0.5) * width
            text = implementation if scaling == "none" else f"{implementation}, {scaling}"
            hatch = {"fixed": "///", "logmax": "xxx"}.get(scaling)
            ax.bar(
                x,
                selected.step_seconds * 1e3,
                width,
                color=COLORS[implementation],
                hatch=hatch,
                edgecolor="white",
                label=text,
            )
        ax.set_title(f"{gradient_type}, {mode}", fontsize=10)
        ax.set(xlabel=f"{rows.device_type.iloc[0]} devices", ylabel="ms per step")
        ax.set_xticks(range(len(counts)), counts)
    return drawing.make_picture(
        figure, name, f"Step time of {title} by device count. Each device has a batch of its own."
    )


def plot_imported_times(frame: pd.DataFrame) -> Picture:
    """Plots another tool's cases, which have no baseline."""
    rows = frame[frame.status == "ok"].head(MOST_PANELS)
    figure, (ax,) = drawing.create_panels(1, 1, 10, 0.8 + 0.3 * len(rows))
    ax.hlines(range(len(rows)), rows.step_seconds_low, rows.step_seconds_high, PALETTE[0])
    ax.plot(rows.step_seconds, range(len(rows)), "o", color=PALETTE[0])
    ax.set_yticks(range(len(rows)), [format_label(name, 80) for name in rows.case_id])
    ax.set(xscale="log", xlabel="seconds", ylim=(len(rows) - 0.4, -0.6))
    return drawing.make_picture(figure, "times", f"Time of the first {len(rows)} cases, with 95% intervals.")
