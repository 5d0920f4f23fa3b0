"""The page of a comparison of two results of `numerics`."""

import math
from collections import Counter

from lossscale_bench.analysis import outcome
from lossscale_bench.analysis.numerics_verdicts import NumericsComparison, NumericsVerdict
from lossscale_bench.analysis.verdicts import VerdictKind
from lossscale_bench.report import conclusions
from lossscale_bench.report.conclusions import Outcome
from lossscale_bench.report.page import Page, Section, format_count, format_list, make_compact_table
from lossscale_bench.report.pages import causes
from lossscale_bench.report.pages import comparison as comparison_page
from lossscale_bench.store.schema import Run

_METRIC_NAMES = {"final_loss": "final loss", "skipped_steps": "skipped steps"}


def format_note(case: NumericsVerdict) -> str:
    notes = [conclusions.describe_metrics(case.by_metric, case.verdict)]
    if case.base_failure_count or case.new_failure_count:
        notes.append(
            f"of {format_count(case.seed_count, 'seed')}, {case.base_failure_count} diverged, stalled or raised an "
            f"error in the base run and {case.new_failure_count} in the new run"
        )
    return "; ".join(filter(None, notes))


def describe_outcome(comparison: NumericsComparison, strict: bool = False) -> Outcome:
    counts = comparison.counts
    if comparison.exit_status == outcome.FAILED:
        metric_counts = Counter(metric for case in comparison.cases for metric in case.rose)
        failures = [f"{_METRIC_NAMES[name]} rose in {format_count(n, 'case')}" for name, n in metric_counts.items()]
        if VerdictKind.FAILED in counts:
            failures.append(f"{format_count(counts[VerdictKind.FAILED], 'case')} newly failed to train")
        return Outcome(outcome.FAILED, f"Failed: {'; '.join(failures)}.")
    if comparison.exit_status == outcome.PASSED:
        judged = format_count(sum(bool(case.by_metric) for case in comparison.cases), "case")
        names = format_list([_METRIC_NAMES[metric] for metric in comparison.metrics])
        return Outcome(outcome.PASSED, f"Passed: no regression of {names}, in {judged}.")
    obstacles = {}
    if count := counts.get(VerdictKind.INCONCLUSIVE):
        obstacles[f"{format_count(count, 'case')} inconclusive"] = "Train both sides with more --seeds."
    if count := counts.get(VerdictKind.MISSING):
        obstacles[f"{format_count(count, 'case')} missing"] = "Train every task of the base in the new run."
    for title, study in zip(comparison.titles, (comparison.base, comparison.new)):
        if study.stopped:
            obstacles[f"{title} is unfinished"] = f"Complete {title} with --resume."
    obstacles = obstacles or {"no case trained on both sides": "Start from a base that trains."}
    return conclusions.make_undecided(f"{'; '.join(obstacles)}. {' '.join(obstacles.values())}", strict)


def make_environment_runs(comparison: NumericsComparison) -> list[Run]:
    """Returns a run without results for each side, from which `causes` reads what differs."""
    return [
        Run(label=title, host=study.host, software=study.software, lossscale=study.lossscale, results=[])
        for title, study in zip(comparison.titles, (comparison.base, comparison.new))
    ]


def collect_warnings(comparison: NumericsComparison) -> list[str]:
    base = comparison.base
    new = comparison.new
    warnings = []
    if base.host.summary != new.host.summary:
        warnings.append(f"The hardware differs, and so may rounding: {base.host.summary} against {new.host.summary}.")
    base_files = base.job.get("saved") or {}
    new_files = new.job.get("saved") or {}
    names = {"digest": "the model or its data", "batch_size": "--batch_size", "loss": "--loss"}
    if changed := [name for key, name in names.items() if base_files.get(key) != new_files.get(key)]:
        warnings.append(f"The two sides differ in {format_list(changed)}.")
    return warnings


def _build_row(case: NumericsVerdict) -> list[str]:
    loss = case.changes.get("final_loss")
    skips = case.changes.get("skipped_steps")
    skip_change = ""
    if skips:
        margin = skips.change.compute_margin(0.025)
        skip_change = f"{skips.change.value:+.1f}" + (f" ± {margin:.1f}" if math.isfinite(margin) else "")
    return [
        case.case_id,
        case.verdict.value,
        f"{loss.base:.4g} to {loss.new:.4g}" if loss else "",
        comparison_page.format_change(loss.change) if loss else "",
        f"{skips.base:.1f} to {skips.new:.1f}" if skips else "",
        skip_change,
        format_note(case),
    ]


def build_page(comparison: NumericsComparison, strict: bool = False) -> Page:
    headers = ["case", "verdict", "final loss", "change of loss", "skipped steps", "change of skipped steps", "note"]
    base, new = make_environment_runs(comparison)
    explanation = [causes.describe_environment(base, new)] if comparison.exit_status == outcome.FAILED else []
    section = Section(
        "Verdicts",
        [
            describe_outcome(comparison, strict).cause,
            *explanation,
            comparison_page.format_verdict_counts(comparison.counts),
            make_compact_table(headers, [_build_row(case) for case in comparison.cases]),
        ],
    )
    subtitle = (
        f"{new.title} against {base.title}. Values are means over the seeds, with 95% intervals. The threshold for the "
        f"final loss is {comparison.threshold * 100:g}%."
    )
    return Page("Comparison of numerics", subtitle, collect_warnings(comparison), [section])
