"""The report of `parity`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lossscale_bench.analysis.parity import NAIVE, MismatchCause, Trace
from lossscale_bench.report.formats import render, tensorboard
from lossscale_bench.report.page import Page, Picture, Section, Table, format_count, format_number, make_compact_table
from lossscale_bench.report.plots import drawing

_CAUSES = {
    MismatchCause.ALL_STEPS_SKIPPED: "every step was skipped, so nothing was compared",
    MismatchCause.ACCUMULATED_ERROR: "no single step differs: the epoch's metrics do, or rounding errors accumulated",
    MismatchCause.NON_FINITE_LOSS: "the loss is not finite even on one device",
    MismatchCause.RANDOMNESS: (
        "dropout or other randomness: each replica draws its own numbers. Turn it off for this check"
    ),
    MismatchCause.SUM_OF_MEANS: (
        "a factor of N: the gradient is {devices} times too large, as each replica's mean is summed. Use {remedy}"
    ),
    MismatchCause.DIVIDED_TWICE: (
        "a factor of N: the gradient is {devices} times too small, as it is divided by the replica count twice"
    ),
    MismatchCause.UNSYNCHRONIZED_NORMALIZATION: (
        "unsynchronized batch normalization in {layers}: pass synchronized=True"
    ),
    MismatchCause.OPTIMIZER: (
        "the gradients agree, so the optimizer amplifies their rounding errors, as with a tiny epsilon, or depends on "
        "the replica count"
    ),
    MismatchCause.UNEVEN_SHARDS: (
        "a mean of means: even shards agree, but a batch of {batch_size} does not split evenly over {devices}. "
        "Use {remedy}"
    ),
    MismatchCause.WEIGHTED_SHARDS: (
        "a mean of means over masked or weighted shards, or a term such as a weight penalty that is off by a "
        "factor of N. Pass every term through {remedy}"
    ),
}


def _describe_cause(row: Any, traces: Sequence[Trace]) -> str:
    if row.matches:
        return ""
    trace = next(trace for trace in traces if trace.task == row.task)
    return _CAUSES[row.cause].format(
        devices=row.devices,
        layers=", ".join(trace.unsynchronized[:3]),
        batch_size=None if pd.isna(row.first_step) else trace.batch_sizes[row.first_step - 1],
        remedy="lossscale.reduce_loss in the model's train_step" if row.reduction == "own" else "reduce_loss",
    )


def _format_run_name(trace: Trace) -> str:
    return "1 device" if trace.devices == 1 else f"{trace.reduction}, {trace.devices} devices"


def _plot_curves(task: str, traces: Sequence[Trace]) -> Picture:
    figure, (loss_axes, distance_axes) = drawing.create_panels(2, 2, 5.5, 3)
    reference = traces[0]
    device_counts = sorted({trace.devices for trace in traces})
    steps = np.arange(1, len(reference.losses) + 1)
    loss_axes.plot(steps, reference.losses, color="#c5c9d1", linewidth=6, label=_format_run_name(reference))
    for trace in traces[1:]:
        style = {
            "color": drawing.PALETTE[1 if trace.reduction == NAIVE else 0],
            "linestyle": ("-", "--", ":")[(device_counts.index(trace.devices) - 1) % 3],
        }
        loss_axes.plot(steps, trace.losses, label=_format_run_name(trace), linewidth=1.3, **style)
        distance = np.abs(trace.weights - reference.weights).max(1) / np.abs(reference.weights).max(1)
        distance_axes.semilogy(steps, np.maximum(distance, 1e-9), **style)
    loss_axes.set(title=f"{drawing.format_label(task)}: loss", xlabel="step")
    distance_axes.set(title="weights' distance from one device", xlabel="step")
    return drawing.make_picture(figure, f"parity-{task}", f"{task}: {reference.note or 'your task'}.")


def _describe_result(judged: pd.DataFrame, naive: pd.DataFrame, tolerance: float) -> str:
    if judged.empty:
        return "No run on several devices finished."
    runs = f"{format_count(len(judged), 'run')} on several devices"
    if mismatch_count := int((~judged.matches).sum()):
        text = f"Of {runs}, {mismatch_count} did not match one device within {tolerance:g}."
    else:
        text = (
            f"{len(judged)} of {runs} matched one device within {tolerance:g}. The largest weight error is "
            f"{judged.weight_error.max():.1e}."
        )
    if len(naive):
        text += f" The naive reduction, run for contrast, matches in {int(naive.matches.sum())} of {len(naive)}."
    return text


def _build_result_section(compared: pd.DataFrame, tolerance: float) -> Section:
    is_naive = compared.reduction == NAIVE
    rows = [
        [
            row.task,
            str(row.devices),
            row.reduction,
            f"{row.loss_error:.1e}",
            f"{row.weight_error:.1e}",
            "yes" if row.matches else "no",
        ]
        for row in pd.concat([compared[~is_naive], compared[is_naive]]).itertuples()
    ]
    legend = "An error is the largest difference from one device, divided by the largest magnitude."
    if (compared.reduction == "own").any():
        legend += " own is the reduction in a compiled model's train_step."
    if is_naive.any():
        legend += " naive is a mean of per-replica means, a common mistake, and is expected to differ."
    table = Table(["task", "devices", "reduction", "loss error", "weight error", "matches"], rows)
    return Section("The answer", [_describe_result(compared[~is_naive], compared[is_naive], tolerance), table, legend])


def _build_cause_sections(title: str, mismatches: pd.DataFrame) -> list[Section]:
    if mismatches.empty:
        return []
    rows = [
        [row.task, str(row.devices), format_number(row.first_step), row.first_variable, row.cause]
        for row in mismatches.itertuples()
    ]
    return [Section(title, [make_compact_table(["task", "devices", "first step", "variable", "likely cause"], rows)])]


def write_report(
    table: pd.DataFrame,
    traces: Sequence[Trace],
    output_directory: Path,
    tolerance: float,
    subtitle: str,
    warnings: list[str],
) -> None:
    table = table.assign(cause=[_describe_cause(row, traces) for row in table.itertuples()])
    render.write_csv(table, output_directory / "parity.csv")
    mismatches = table[~table.matches]
    summary = [
        _build_result_section(table[(table.devices > 1) | ~table.matches], tolerance),
        *_build_cause_sections("Mismatches", mismatches[mismatches.reduction != NAIVE]),
    ]
    batch_sizes = ", ".join(map(str, traces[0].batch_sizes[:8]))
    plots = [_plot_curves(task, [trace for trace in traces if trace.task == task]) for task in table.task.unique()]
    sections = [*summary, Section("Curves", [f"Global batches of {batch_sizes} rows, repeated.", *plots])]
    epoch_rows = [
        [trace.task, _format_run_name(trace), *(f"{value:.6f}" for value in trace.epoch.values())]
        for trace in traces
        if trace.epoch
    ]
    if epoch_rows:
        sections.append(Section("Epoch metrics", [Table(["task", "run", "loss", "precision", "recall"], epoch_rows)]))
    sections += _build_cause_sections("Mismatches of the naive reduction", mismatches[mismatches.reduction == NAIVE])
    logs: dict[str, list[tuple[int, object]]] = {}
    for trace in traces:
        logs.setdefault(f"{trace.reduction}_{trace.devices}", []).extend(
            tensorboard.build_curves({f"loss/{trace.task}": list(trace.losses)})
        )
    tensorboard.write_logs(output_directory, logs)
    page = Page("N devices compared with one", subtitle, warnings, sections)
    render.print_page(page, summary)
    tensorboard.print_pointers(render.write_html(page, output_directory))
