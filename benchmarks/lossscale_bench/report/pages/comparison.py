"""The page of a comparison of two runs, or of a run with a history."""

import math
from collections.abc import Mapping, Sequence

from lossscale_bench.analysis.causes import has_step_changed
from lossscale_bench.analysis.intervals import Estimate
from lossscale_bench.analysis.verdicts import Comparison, Verdict, VerdictKind
from lossscale_bench.report import conclusions
from lossscale_bench.report.page import (
    Page,
    Section,
    Table,
    format_count,
    format_list,
    format_percent,
    make_compact_table,
    mark_mock_tables,
)
from lossscale_bench.report.pages import causes, comparability
from lossscale_bench.store import google_benchmark
from lossscale_bench.store.schema import Run

_METRIC_NAMES = {"overhead": "1 + overhead", "time": "step time"}


def format_change(estimate: Estimate | None) -> str:
    return "" if estimate is None else format_percent(estimate.ratio - 1, *(bound - 1 for bound in estimate.interval))


def format_ratio(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    low, high = estimate.interval
    return f"{estimate.ratio:.3f}" + ("" if math.isnan(low) else f" [{low:.3f}, {high:.3f}]")


def format_count_changes(counts: Mapping[str, tuple[int, int]]) -> str:
    """Lists the changes. If they have both directions, each group is named."""
    risen = ", ".join(f"{name} {before:,} to {after:,}" for name, (before, after) in counts.items() if after > before)
    fallen = ", ".join(f"{name} {before:,} to {after:,}" for name, (before, after) in counts.items() if after < before)
    return f"rose: {risen}; fell: {fallen}" if risen and fallen else risen or fallen


def format_run_range(runs: Sequence[Run]) -> str:
    if len(runs) > 3:
        return f"the {len(runs):,} runs from {runs[0].title} to {runs[-1].title}"
    return format_list([run.title for run in runs])


def format_verdict_counts(counts: Mapping[VerdictKind, int]) -> str:
    return (", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No cases") + "."


def mark_mock_runs(sections: list[Section], runs: Sequence[Run]) -> None:
    """Names in each table's caption which of `runs` used the mock CUDA driver."""
    mock_runs = [run for run in runs if run.host.stand_in]
    if len(mock_runs) == len(runs):
        mark_mock_tables(sections)
    elif mock_runs:
        titles = format_list([run.title for run in mock_runs[-3:]])
        others = f" and {len(mock_runs) - 3} more" if len(mock_runs) > 3 else ""
        mark_mock_tables(sections, f"Only {titles}{others} used the mock CUDA driver (stand-in GPUs).")


def get_case_runs(comparison: Comparison, case: Verdict) -> tuple[Run, Run]:
    """Returns the two runs whose differences explain the verdict of `case`."""
    return case.between or (case.baseline[-1] if case.baseline else comparison.base, comparison.new)


def build_verdict_table(comparison: Comparison) -> Table:
    rows = [
        [
            case.case_id,
            case.verdict.value,
            format_ratio(case.overhead),
            format_ratio(case.time),
            format_count_changes(case.counts),
            conclusions.format_note(case),
            format_run_range(case.baseline),
        ]
        for case in comparison.cases
    ]
    headers = ["case", "verdict", "ratio of 1 + overhead", "ratio of time", "counts", "note", "baseline"]
    return make_compact_table(headers, rows)


def describe_method(comparison: Comparison) -> str:
    if comparison.metric == "counts":
        return f"Judged by {comparison.metrics[0]} per step: any rise is a regression."
    base = "base"
    intervals = "intervals that hold after every sample" if comparison.is_sequential else "intervals"
    if comparison.history is not None:
        base = "each case's accepted baseline"
        intervals = "prediction intervals"
    return (
        f"Judged by {format_list([_METRIC_NAMES[metric] for metric in comparison.metrics])} at a threshold of "
        f"{comparison.threshold * 100:g}%. Ratios are new over {base}, with 95% {intervals}."
    )


def describe_build_differences(base: Run, new: Run) -> list[str]:
    """Names what differs in how two Google Benchmark programs were built and run, such as release against debug."""
    differences = [
        f"{key} is {base.variables[key]} in {base.title} and {new.variables[key]} in {new.title}"
        for key in google_benchmark.BUILD_KEYS
        if key in base.variables and new.variables.get(key, base.variables[key]) != base.variables[key]
    ]
    return (
        [f"The builds differ, so their times may not be comparable: {'; '.join(differences)}."] if differences else []
    )


def describe_read_errors(read_errors: Sequence[str]) -> list[str]:
    return [f"Left out of the history. {error}" for error in read_errors]


def collect_warnings(comparison: Comparison) -> list[str]:
    base = comparison.base
    warnings = []
    if comparison.history:  # These runs count as the same hardware, even if CI gave each host another name.
        base = base.model_copy(update={"host": base.host.model_copy(update={"name": None})})
    if comparison.history != []:
        warnings += comparability.list_warnings(base, comparison.new, comparison.metric)
    by_build = {str(run.variables): run for case in comparison.cases for run in case.baseline or [base]}
    warnings += [text for run in by_build.values() for text in describe_build_differences(run, comparison.new)]
    warnings += describe_read_errors(comparison.read_errors)
    if other_count := comparison.other_hardware_count:
        total = other_count + len(comparison.history or [])
        effect = "" if comparison.metric == "counts" else ", so their times were left out"
        warnings.append(f"{other_count} of the history's {total} runs are from other hardware{effect}.")
    return warnings


def _list_changes(comparison: Comparison) -> list[causes.CaseChange]:
    """Returns the cases whose verdict needs a cause, and those whose step changed under any verdict."""
    changes = []
    for case in comparison.cases:
        change = (case.case_id, *get_case_runs(comparison, case))
        if case.between or case.verdict is VerdictKind.IMPROVEMENT or has_step_changed(*change):
            changes.append(change)
    return changes


def build_page(comparison: Comparison, strict: bool = False) -> Page:
    totals = format_verdict_counts(comparison.counts)
    if comparison.overall:
        totals += (
            f" Over all cases, the ratio of {_METRIC_NAMES[comparison.metric]} is {format_ratio(comparison.overall)}."
        )
    changes = _list_changes(comparison)
    conclusion = conclusions.describe_outcome(comparison, strict).cause
    sections = [
        Section("Verdicts", [conclusion, *causes.build_cause_parts(changes), totals, build_verdict_table(comparison)]),
        *causes.build_folded_sections(changes),
    ]
    mark_mock_runs(sections, [comparison.base, comparison.new])
    base = comparison.base.title
    if comparison.history is not None:
        base = f"a history of {format_count(len(comparison.history) + comparison.other_hardware_count, 'run')}"
    if comparison.accepted:
        base += f", accepted up to {comparison.accepted.title}"
    subtitle = f"{comparison.new.title} against {base}. {describe_method(comparison)}"
    return Page("Comparison", subtitle, collect_warnings(comparison), sections)
