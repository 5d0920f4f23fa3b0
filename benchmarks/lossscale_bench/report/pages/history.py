"""The page of a history of runs."""

import math
from typing import Any

import pandas as pd

from lossscale_bench.analysis import environment_diff
from lossscale_bench.analysis.history import CaseChange, History
from lossscale_bench.analysis.verdicts import VerdictKind
from lossscale_bench.report import conclusions
from lossscale_bench.report.page import (
    Page,
    Section,
    Table,
    format_count,
    format_duration,
    format_list,
    format_number,
    format_percent,
    is_known,
    make_compact_table,
)
from lossscale_bench.report.pages import answer, causes, comparability, comparison
from lossscale_bench.report.plots import timeline

SHOWN_RUNS = 8
_MAX_DESCRIBED_CHANGES = 4  # Those that get a sentence. The table has all.
_MAX_WARNINGS = 10


def build_plot_sections(history: History, frame: pd.DataFrame) -> list[Section]:
    pictures = list(timeline.plot_history(history, frame))
    return [Section("History", [timeline.describe_legend(history), *pictures], is_gallery=True)] if pictures else []


def _format_means(change: CaseChange) -> str:
    assert change.change is not None
    before = math.exp(change.mean_before)
    after = before * change.change.ratio
    if change.metric == "time":
        return f"from {format_duration(before)} to {format_duration(after)}"
    return f"from {format_percent(before - 1)} to {format_percent(after - 1)}"


def _describe_change(change: CaseChange) -> str:
    case = change.result.case
    name = f"{case.implementation} on {case.job}, {case.name}," if case else change.result.case_id
    first, last = (run.title for run in change.sides)
    if change.change is None:
        counts = comparison.format_count_changes(change.counts)
        return f"At {last}, the counts of {name} changed from those of {first} ({counts})."
    subject = f"the {'overhead' if change.metric == 'overhead' else 'step time'} of {name}"
    if change.is_drift:
        return (
            f"From {first} to {last}, {subject} drifted {'up' if change.is_rise else 'down'} {_format_means(change)}."
        )
    sentences = [
        f"At {last}, {subject} {'rose' if change.is_rise else 'fell'} {_format_means(change)}.",
        f"That compares {comparison.format_run_range(change.after)} with {comparison.format_run_range(change.before)}.",
    ]
    if change.is_truncated:
        sentences.append("Later runs are left out, since they differ again, by less than the threshold.")
    return " ".join(sentences)


def _rank_changes(history: History) -> list[CaseChange]:
    """Orders rises before falls, lossscale before the others, overhead before time, and then the latest first."""

    def get_priority(change: CaseChange) -> tuple[bool, bool, bool]:
        is_lossscale = change.result.case is not None and change.result.case.implementation == "lossscale"
        return change.is_rise, is_lossscale, change.metric == history.metrics[0]

    return sorted(history.changes, key=get_priority)[::-1]


def _build_change_row(change: CaseChange) -> list[str]:
    if change.is_drift:
        verdict = "drift up" if change.is_rise else "drift down"
    else:
        verdict = VerdictKind.REGRESSION.value if change.is_rise else VerdictKind.IMPROVEMENT.value
    return [
        change.sides[1].title,
        change.result.case_id,
        verdict,
        comparison.format_change(change.change) or comparison.format_count_changes(change.counts),
        f"{change.metric} {_format_means(change)}" if change.change else "",
        comparison.format_run_range(change.before),
        comparison.format_run_range(change.after),
    ]


def _describe_scope(history: History) -> str:
    """Says what was tested, and which cases could not be."""
    results = [result for run in history.measured for result in run.results if result.status == "ok" and result.samples]
    measured_ids = {result.case_id for result in results}
    if not history.tracked_ids:
        if len(measured_ids) < len(results):
            return "No case has values that two runs can compare, so nothing is known of what changed."
        return "These runs have no measured case in common, so nothing is known of what changed."
    drift_count = sum(change.is_drift for change in history.changes)
    kind_counts = {"change point": len(history.changes) - drift_count, "drift": drift_count}
    changes = format_list([format_count(count, noun) for noun, count in kind_counts.items() if count])
    size = "" if history.metric == "counts" else f" of {history.threshold * 100:g}% or more"
    sentences = [
        f"From {history.measured[0].title} to {history.measured[-1].title}, {changes or 'no change'}{size} "
        f"{'were' if len(history.changes) > 1 else 'was'} found in the {format_list(history.metrics)} of "
        f"{format_count(len(history.tracked_ids), 'case')}."
    ]
    untracked_ids = measured_ids - history.tracked_ids
    if history.metrics == ("overhead",):
        untracked_ids -= {result.case_id for result in results if result.case and result.case.implementation == "bare"}
    if untracked_ids:
        sentences.append(f"{format_count(len(untracked_ids), 'more case')} had no second run to be compared with.")
    comparisons = [] if history.is_pooled else history.comparisons
    if count := sum(each.counts.get(VerdictKind.INCONCLUSIVE, 0) for each in comparisons):
        sentences.append(f"{format_count(count, 'comparison')} of a case with the run before could not be decided.")
    host_count = len(set(environment_diff.assign_host_ids(history.measured)))
    if host_count > 1 and "time" in history.metrics:
        sentences.append(f"The runs come from {host_count} machines, whose times cannot be compared.")
    return " ".join(sentences)


def _list_changes(history: History) -> list[causes.CaseChange]:
    """Returns the change points in the order of the runs, and at each run the most important first."""
    order = {run.title: index for index, run in enumerate(history.runs)}
    ranked = sorted(_rank_changes(history), key=lambda change: order[change.sides[1].title])
    return [(change.result.case_id, *change.sides) for change in ranked]


def build_change_section(history: History) -> Section:
    """Lists each change with the runs on either side, and what differs between them."""
    described = _rank_changes(history)[:_MAX_DESCRIBED_CHANGES]
    section = Section("What changed", [*map(_describe_change, described), _describe_scope(history)])
    if history.changes:
        section.parts += causes.build_cause_parts(_list_changes(history))
        caption = ""
        if "overhead" in history.metrics:
            caption = "A change of overhead is that of 1 + overhead, the step's time over bare's."
        headers = ["at", "case", "verdict", "change", "segment means", "runs before", "runs after"]
        section.parts.append(
            make_compact_table(headers, list(map(_build_change_row, history.changes)), caption=caption)
        )
    return section


def build_verdict_section(history: History, strict: bool) -> Section:
    """Gives the gate's conclusion, and the verdicts of each release against the one before."""
    conclusion = conclusions.describe_history_outcome(history, strict).cause
    section = Section("Verdicts", [conclusion, *map(comparison.describe_method, history.comparisons[:1])])
    for each in history.comparisons:
        section.parts += [f"{each.new.title} against {each.base.title}:", comparison.build_verdict_table(each)]
    return section


def _build_answer_sections(history: History, frame: pd.DataFrame) -> list[Section]:
    """Says what fails now, what scaling costs now, and what failed before."""
    last_title = history.runs[-1].title
    latest = (history.measured or history.runs)[-1]
    failures = answer.describe_failures(frame[frame.release == last_title])
    section = Section(f"The answer, for {latest.title}", [f"In {last_title}, {text}" for text in failures])
    section.parts += answer.build_headline(frame[frame.release == latest.title], latest)
    earlier = frame[(frame.status == "failed") & (frame.release != last_title)]
    if len(earlier):
        case_ids = earlier.case_id.unique()
        titles = list(earlier.release.unique())
        others = f" and {len(case_ids) - 1} more" if len(case_ids) > 1 else ""
        runs = format_list(titles) if len(titles) <= 3 else f"{len(titles)} runs, last in {titles[-1]}"
        section.parts.append(f"Earlier, {case_ids[0]}{others} failed in {runs}.")
    return [section] if section.parts else []


def _format_value(row: Any, history: History) -> str:
    if history.metric == "counts":
        if row is None or row.status != "ok":
            return row.status if row else ""
        if history.metrics == ("counts",) and not is_known(getattr(row, history.column)) and is_known(row.ops):
            return f"{row.ops:,} ops"  # A CPU's run among those of GPUs.
        return format_number(getattr(row, history.column))
    if row is not None and row.status == "ok" and (history.metric == "time" or row.implementation == "bare"):
        return format_duration(row.step_seconds)
    return answer.format_overhead(row)


def _build_value_section(history: History, frame: pd.DataFrame) -> Section:
    titles = [run.title for run in history.runs[-SHOWN_RUNS:]]
    cells = {(row.case_id, row.release): row for row in frame[frame.release.isin(titles)].itertuples()}
    rows = [
        [case_id, *(_format_value(cells.get((case_id, title)), history) for title in titles)]
        for case_id in frame.case_id.unique()
    ]
    captions = {"overhead": "Overhead over bare, and the bare step's time", "step_seconds": "Step time"}
    caption = captions.get(history.column, f"{history.column.capitalize()} in one step")
    caption += f", in the last {SHOWN_RUNS} runs. summary.csv has all." if len(history.runs) > SHOWN_RUNS else "."
    return Section("By run", [Table(["case", *titles], [row for row in rows if any(row[1:])], caption=caption)])


def _build_run_section(history: History) -> Section:
    rows = [
        [
            run.title,
            f"{run.created:%Y-%m-%d %H:%M}" if run.created else "",
            environment_diff.get_commit(run) or "",
            run.software.tensorflow if run.software else "",
            run.software.keras if run.software else "",
            run.host.summary,
        ]
        for run in history.runs
    ]
    table = make_compact_table(["run", "date", "commit", "TensorFlow", "Keras", "hardware"], rows)
    return Section("The runs", [table], folded=len(rows) > SHOWN_RUNS)


def _collect_warnings(history: History) -> list[str]:
    """Describes the differences between the runs on either side of each change, and between the last two."""
    pairs = [*(change.sides for change in history.changes), *zip(history.measured[-2:-1], history.measured[-1:])]
    warnings = []
    for pair in {(base.title, new.title): (base, new) for base, new in pairs}.values():
        warnings += comparison.describe_build_differences(*pair)
        warnings += comparability.list_warnings(*pair, history.metric)
    return warnings


def build_page(
    latest_page: Page, history: History, frame: pd.DataFrame, gate: Section | None
) -> tuple[Page, list[Section]]:
    """Returns the page, with `latest_page` folded into it, and the sections for the terminal."""
    answers = _build_answer_sections(history, frame)
    findings = [build_change_section(history)]
    if gate or history.is_sequential:
        findings.insert(0, gate or build_verdict_section(history, strict=False))
    tables = [_build_value_section(history, frame)]
    failure_counts = frame[frame.status == "failed"].groupby(["release", "reason"], sort=False).size()
    if len(failure_counts):
        rows = [[*key, str(count)] for key, count in failure_counts.items()]
        tables.append(Section("Failures", [Table(["run", "reason", "cases"], rows)]))
    details = [_build_run_section(history), *causes.build_folded_sections(_list_changes(history))]
    comparison.mark_mock_runs([*findings, *tables, *details], history.runs)
    comparison.mark_mock_runs(answers, (history.measured or history.runs)[-1:])
    sections = [
        *answers,
        *findings,
        *build_plot_sections(history, frame),
        *tables,
        *details,
        *(Section(f"{each.title}, in the latest run", each.parts, folded=True) for each in latest_page.sections),
    ]
    warnings = list(dict.fromkeys(latest_page.warnings + _collect_warnings(history)))[:_MAX_WARNINGS]
    warnings += comparison.describe_read_errors(history.read_errors)
    subtitle = f"{len(history.runs):,} runs. The latest: {latest_page.subtitle}"
    page = Page(f"{latest_page.title}, run by run", subtitle, warnings, sections, len(answers) + len(findings))
    return page, [*answers, *findings, *tables]
