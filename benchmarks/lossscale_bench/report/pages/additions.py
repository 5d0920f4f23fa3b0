"""What loss scaling adds to the bare step, by source function, for lossscale and for stock."""

from collections.abc import Mapping, Sequence

import pandas as pd

from lossscale_bench.analysis import breakdown
from lossscale_bench.analysis.breakdown import FunctionTotal, Level
from lossscale_bench.report.page import Picture, Section, Table, format_count, format_duration, make_compact_table
from lossscale_bench.report.pages import causes, settings
from lossscale_bench.report.plots import addition_plots
from lossscale_bench.store.schema import Run

_MAX_FUNCTIONS = 8
_IMPLEMENTATIONS = ("lossscale", "lossscale_plain", "stock")
_LEGEND = (
    "Each row is the difference from the bare step, in the function that created the operations. A function that XLA "
    "compiles is one operation, and its contents are under 'in XLA'. A fused kernel belongs to the function that does "
    "the most of its work. breakdown.csv has every operation and kernel of every case."
)

Additions = Mapping[str, Sequence[FunctionTotal]]  # By implementation.


def _compute_additions(run: Run, setting: settings.Setting) -> Additions:
    results = {result.case_id: result for result in run.results if result.status == "ok"}
    rows = {name: breakdown.get_rows(results.get(row.case_id)) for name, row in setting.by.items()}
    additions = {
        name: breakdown.sum_by_function(breakdown.compare_rows(rows.get("bare", {}), rows.get(name, {})))
        for name in _IMPLEMENTATIONS
    }
    return {name: totals for name, totals in additions.items() if totals}


def _select_largest(totals: Sequence[FunctionTotal], measure: addition_plots.Measure) -> list[FunctionTotal]:
    """Returns the largest by `measure`, and the sum of the others as one more."""
    ranked = sorted(totals, key=lambda total: (-abs(measure.get_value(total)), -sum(map(abs, total.changes.values()))))
    if len(ranked) <= _MAX_FUNCTIONS + 1:
        return ranked
    others = ranked[_MAX_FUNCTIONS:]
    return [*ranked[:_MAX_FUNCTIONS], breakdown.sum_totals(format_count(len(others), "other function"), others)]


def _build_table(additions: Additions, caption: str) -> Table:
    def format_cells(total: FunctionTotal) -> list[str]:
        changes = [total.changes[level] for level in (Level.KERNEL, Level.OP, Level.COMPILED)]
        return [*(f"{change:+,}" if change else "" for change in changes), format_duration(total.seconds, "+")]

    rows = []
    for name, totals in additions.items():
        for total in totals:
            source = causes.format_source(total.source)
            rows.append([name, source, *format_cells(total), causes.format_names(total.operations)])
        rows.append([name, "total", *format_cells(breakdown.sum_totals("", totals)), ""])
    headers = ["scaling", "function", "launches", "operations", "in XLA", "profiled time", "operations by type"]
    return make_compact_table(headers, rows, 1, caption)


def build_sections(run: Run, frame: pd.DataFrame) -> list[Section]:
    """Returns a table and a plot for the first setting of each workload, and folded tables for its other settings."""
    first_parts: list[str | Table | Picture] = []
    other_tables: list[Table] = []
    plotted_jobs = set()
    main, others = settings.group_settings(frame)
    for setting in main + others:
        if not (additions := _compute_additions(run, setting)):
            continue
        measure = addition_plots.choose_measure([total for totals in additions.values() for total in totals])
        additions = {name: _select_largest(totals, measure) for name, totals in additions.items()}
        title = f"{settings.describe_setting(setting)}, with a {setting.row.loss_scaling} scale"
        table = _build_table(additions, f"Added to the bare step on {title}.")
        if (job := (setting.row.job, setting.row.optimizer)) in plotted_jobs:
            other_tables.append(table)
        else:
            plotted_jobs.add(job)
            first_parts += [table, addition_plots.plot_additions(additions, measure, title, "-".join(job))]
    sections = []
    if first_parts:
        sections.append(Section("What scaling adds", [_LEGEND, *first_parts]))
    if other_tables:
        sections.append(Section("What scaling adds in the other settings", [*other_tables], folded=True))
    return sections
