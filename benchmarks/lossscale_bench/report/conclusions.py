"""The sentences of a gate: each verdict's note, and the last line, which claims only what was judged."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lossscale_bench.analysis import accepted_level, environment_diff, history, outcome, verdicts
from lossscale_bench.analysis.history import History
from lossscale_bench.analysis.outcome import ExitStatus, UnusableCause
from lossscale_bench.analysis.verdicts import Comparison, NoteKind, Verdict, VerdictKind
from lossscale_bench.report.page import format_count, format_list

_SHORT_HISTORY_LENGTH = 8  # In a shorter history, the estimate of the noise is itself too uncertain to project from.


class Outcome(NamedTuple):
    status: ExitStatus
    cause: str


def _format_samples_needed(needed: int) -> str:
    return f"{'over' if needed == verdicts.MAX_SAMPLES else 'about'} {needed:,}"


_NOTES: dict[NoteKind, Callable[[Any], str]] = {
    NoteKind.ABSENT: "the new run does not have it".format,
    NoteKind.SKIPPED: "skipped: {}".format,
    NoteKind.INTERRUPTED: "the run was interrupted before it".format,
    NoteKind.SKIPPED_IN_BASE: "in the base, skipped: {}".format,
    NoteKind.INTERRUPTED_IN_BASE: "the base run was interrupted before it".format,
    NoteKind.FAILED: "{}".format,
    NoteKind.FAILED_IN_BOTH: "{} (it failed before too)".format,
    NoteKind.FAILED_IN_BASE: "it failed before".format,
    NoteKind.IS_BARE: "the unscaled baseline: its overhead is 0 by definition".format,
    NoteKind.NO_BARE_SAMPLES: "its bare step has no samples".format,
    NoteKind.SEQUENTIAL_SAMPLES: "after {} samples a side".format,
    NoteKind.SAMPLES_NEEDED: lambda counts: (
        f"it has {format_count(counts[0], 'sample')} a side, and needs {_format_samples_needed(counts[1])}"
    ),
    NoteKind.KERNELS_UNKNOWN: lambda sides: (
        f"its kernels are unknown in the {' and the '.join(sides)} run, where the profiler saw none"
    ),
    NoteKind.NO_COUNTS: "the {0[0]} run stores no {0[1]} for it".format,
    NoteKind.COUNTS_LOST: lambda names: f"the new run did not count {', '.join(names)}",
    NoteKind.COUNTS_ADDED: lambda names: f"the base run did not count {', '.join(names)}",
    NoteKind.ABOVE_BASELINE_SINCE: "it has been above its baseline since {}".format,
    NoteKind.OTHER_HARDWARE_BASELINE: "the baseline of its overhead includes runs on other hardware".format,
    NoteKind.NO_RUN_ON_HARDWARE: "no earlier run on this hardware measured it".format,
    NoteKind.ACCEPTED: "accepted as the baseline".format,
}
_UNUSABLE_CAUSES = {
    UnusableCause.ONE_SAMPLE: (
        "with one sample on a side, as from --quick or --processes=1, the noise is unknown. Take more processes or "
        "repetitions, or judge --metric=counts"
    ),
    UnusableCause.NO_COMMON_CASE: "the runs have no case in common",
    UnusableCause.NO_COMMON_COUNT: "none was counted in both runs",
    UnusableCause.NO_BARE_STEP: "none was measured with its bare step",
}
_DIRECTIONS = {VerdictKind.REGRESSION: "rose", VerdictKind.IMPROVEMENT: "fell", VerdictKind.INCONCLUSIVE: "undecided"}


def describe_directions(count_changes: Iterable[Mapping[str, tuple[int, int]]]) -> str:
    """Returns which counts rose and which fell, such as "host_reads rose; ops fell"."""
    changes = [item for each in count_changes for item in each.items()]
    risen = list(dict.fromkeys(name for name, (before, after) in changes if after > before))
    fallen = list(dict.fromkeys(name for name, (before, after) in changes if after < before))
    return "; ".join(f"{format_list(names)} {verb}" for names, verb in ((risen, "rose"), (fallen, "fell")) if names)


def describe_metrics(by_metric: Mapping[str, VerdictKind], verdict: VerdictKind) -> str:
    """Returns which metrics gave `verdict`, such as "overhead and time rose"."""
    names = [metric for metric, own_verdict in by_metric.items() if own_verdict == verdict]
    return f"{' and '.join(names)} {_DIRECTIONS[verdict]}" if names and verdict in _DIRECTIONS else ""


def format_note(case: Verdict) -> str:
    if any(map(verdicts.is_count_metric, case.by_metric)):
        summary = describe_directions([case.counts])
    else:
        summary = describe_metrics(case.by_metric, case.verdict)
    return "; ".join(filter(None, [summary, *(_NOTES[note.kind](note.value) for note in case.notes)]))


def describe_unknown(comparison: Comparison, case: Verdict | None) -> str:
    """Returns why `case`, or without one the whole comparison, shows neither a regression nor a pass."""
    return f"{case.verdict}: {format_note(case)}" if case else describe_outcome(comparison).cause


def make_undecided(cause: str, strict: bool) -> Outcome:
    if strict:
        return Outcome(outcome.FAILED, f"Not passed for lack of evidence: {cause}")
    return Outcome(outcome.UNDECIDED, f"Undecided: {cause}")


def describe_outcome(comparison: Comparison, strict: bool = False) -> Outcome:
    """Returns the exit status and the last line. `strict` turns an undecided comparison into a failure."""
    status = outcome.get_exit_status(comparison)
    if status == outcome.FAILED:
        return Outcome(status, _describe_failure(comparison))
    if status == outcome.PASSED:
        return Outcome(status, _describe_pass(comparison))
    if cause := outcome.find_unusable_cause(comparison):
        return Outcome(status, f"No case can be judged: {_UNUSABLE_CAUSES[cause]}.")
    if comparison.history == []:
        run_count = 1 if comparison.metric == "counts" else accepted_level.TYPICAL_MIN_RUN_COUNT
        return make_undecided(
            f"the history has no earlier run on {comparison.new.host.summary}. Keep this one in it. A verdict needs "
            f"about {format_count(run_count, 'earlier run')}, or more if they are noisy.",
            strict,
        )
    obstacles = _list_obstacles(comparison)
    return make_undecided(f"{'; '.join(obstacles)}. {' '.join(obstacles.values())}", strict)


def _describe_failure(comparison: Comparison) -> str:
    regressions = [case for case in comparison.cases if case.rose]
    metric_counts = Counter(" and ".join(case.rose) for case in regressions)
    failures = [f"{metrics} rose in {format_count(count, 'case')}" for metrics, count in metric_counts.items()]
    advice = []
    if regressions and comparison.metrics == ("counts",):
        failures[0] += f" ({describe_directions(case.counts for case in regressions)})"
        if any(after < before for case in regressions for before, after in case.counts.values()):
            advice.append("--metric=NAME judges one count alone.")
    if failed_count := sum(case.newly_failed for case in comparison.cases):
        failures.append(f"{format_count(failed_count, 'case')} newly failed")
    if comparison.history is not None:
        advice.append("It fails until that is fixed, or accepted with --accept=RUN.")
    return " ".join([f"Failed: {'; '.join(failures)}.", *advice])


def _list_obstacles(comparison: Comparison) -> dict[str, str]:
    """Maps each obstacle to a pass to what would remove it."""
    obstacles = {}
    if inconclusive := [case for case in comparison.cases if case.verdict == VerdictKind.INCONCLUSIVE]:
        obstacles[f"{format_count(len(inconclusive), 'case')} inconclusive"] = _describe_remedy(
            comparison, inconclusive
        )
    if count := comparison.counts.get(VerdictKind.MISSING):
        obstacles[f"{format_count(count, 'case')} missing"] = "Measure every case of the base in the new run."
    if count := comparison.counts.get(VerdictKind.FAILED):
        obstacles[f"{format_count(count, 'case')} failed on both sides"] = "Fix what fails, or leave it out of both."
    for run in outcome.list_unfinished_runs(comparison):
        obstacles[f"the run {run.title} is unfinished"] = f"Complete {run.title} with --resume."
    return obstacles or {"no case has results on both sides": "Measure a base on which the cases run."}


def _describe_remedy(comparison: Comparison, cases: Sequence[Verdict]) -> str:
    if comparison.metric == "counts":
        return f"Count {cases[0].case_id} again, since {format_note(cases[0])}."
    changes = [
        getattr(case, metric)
        for case in cases
        for metric, verdict in case.by_metric.items()
        if verdict == VerdictKind.INCONCLUSIVE
    ]
    if not all(changes) and not any(case.samples_needed for case in cases):
        if any(note.kind == NoteKind.NO_RUN_ON_HARDWARE for case in cases for note in case.notes):
            return f"A verdict needs about {accepted_level.TYPICAL_MIN_RUN_COUNT} earlier runs on this hardware."
        return "Measure both sides again, each case with its bare step."
    changes = list(filter(None, changes))
    sentences = []
    tail_probability = 0.025 if comparison.history is None else accepted_level.FALSE_PASS_RATE
    bounds = [change.apply_margin(change.compute_margin(tail_probability))[1] for change in changes]
    likely_ratios = [change.ratio for change in changes if change.interval[0] > 1 + comparison.threshold]
    if likely_ratios:
        sentences.append(f"A slowdown of about {max(likely_ratios) - 1:.0%} is likely, but not proven.")
    elif bounds and not any(map(math.isnan, bounds)) and max(bounds) > 1 + comparison.threshold:
        sentences.append(f"A slowdown of up to {math.ceil(100 * (max(bounds) - 1))}% is not ruled out.")
    if needed := max(case.samples_needed or 0 for case in cases):
        samples = _format_samples_needed(needed).capitalize()
        sentences.append(f"{samples} samples a side (--processes, or repetitions) would decide it.")
    elif comparison.history is not None:
        sentences.append(_describe_runs_needed(cases, is_slowdown_likely=bool(likely_ratios)))
    return " ".join(sentences)


def _describe_runs_needed(cases: Sequence[Verdict], is_slowdown_likely: bool) -> str:
    shortest = min(case.history_length for case in cases)
    length = f"The history has {format_count(shortest, 'independent run')}"
    if all(case.runs_needed for case in cases):
        return f"{length}, and about {max(case.runs_needed or 0 for case in cases)} runs would decide it."
    if shortest < _SHORT_HISTORY_LENGTH:
        return f"{length}, and at this noise at least {_SHORT_HISTORY_LENGTH} runs are needed to decide it."
    if is_slowdown_likely:
        return "If it lasts, the next runs prove it together."
    return "One run is too noisy to decide it: take more --processes, or set --threshold above that."


def _describe_pass(comparison: Comparison) -> str:
    judged = format_count(sum(bool(case.by_metric) for case in comparison.cases), "case")
    note_kinds = {note.kind for case in comparison.cases for note in case.notes}
    if NoteKind.ACCEPTED in note_kinds:
        return f"Passed: {comparison.new.title} was accepted as the baseline, in {judged}."
    threshold = f"{comparison.threshold * 100:g}%"
    claim = {
        ("counts",): "no count rose",
        ("time",): f"no step time rose by {threshold}",
        ("overhead",): f"no overhead rose by {threshold} of the step",
        verdicts.BOTH: f"neither step time nor overhead rose by {threshold}",
    }.get(comparison.metrics, f"{comparison.metrics[0]} did not rise")
    sentences = [f"Passed: {claim}, in {judged}."]
    is_other_hardware = comparison.history is None and environment_diff.find_host_change(
        comparison.base.host, comparison.new.host
    )
    if comparison.metrics == ("overhead",):
        sentences.append(f"Step times were not judged{', since the hardware differs' if is_other_hardware else ''}.")
    elif comparison.metric == "time" and is_other_hardware:
        sentences.append("The machines differ, which may hide a slowdown.")
    elif NoteKind.COUNTS_ADDED in note_kinds:
        sentences.append("Counts that the base lacks were not judged.")
    if new_count := comparison.counts.get(VerdictKind.NEW):
        sentences.append(f"{format_count(new_count, 'case')} had no base to be judged against.")
    return " ".join(sentences)


def describe_history_outcome(releases: History, strict: bool = False) -> Outcome:
    """Returns the worst outcome of each run against the one before, and of the changes that only pooling detects."""
    is_series = len(releases.comparisons) > 1
    outcomes = []
    for comparison in releases.comparisons:
        status, cause = describe_outcome(comparison, strict)
        prefix = f"{comparison.new.title} against {comparison.base.title}. " if is_series else ""
        outcomes.append(Outcome(status, prefix + cause))
    if releases.is_pooled and (rise := next((change for change in releases.changes if change.is_rise), None)):
        predicate = f"{'drifted up until' if rise.is_drift else 'rose at'} {rise.sides[1].title}"
        outcomes.append(Outcome(outcome.FAILED, f"Failed: the {rise.metric} of {rise.result.case_id} {predicate}."))
    for index, run in enumerate(releases.runs):
        if not history.has_samples(run):
            outcomes.append(_describe_run_without_samples(releases, index, strict))
    if len(releases.runs) == 1 and any(result.status == "failed" for result in releases.runs[0].results):
        return Outcome(outcome.FAILED, f"Failed: a case failed in {releases.runs[0].title}.")
    if not outcomes:
        return Outcome(outcome.PASSED, "One release was measured, and nothing was compared.")
    status = outcome.select_worst_status(each.status for each in outcomes)
    if is_series and status == outcome.PASSED:
        claims = {describe_outcome(comparison).cause for comparison in releases.comparisons}
        if len(claims) == 1:
            return Outcome(status, f"Each release against the one before. {claims.pop()}")
        return Outcome(status, " ".join(each.cause for each in outcomes))
    return next(each for each in outcomes if each.status == status)


def _describe_run_without_samples(releases: History, index: int, strict: bool) -> Outcome:
    run = releases.runs[index]
    failures = [result for result in run.results if result.status == "failed"]
    if not failures:
        return Outcome(outcome.UNUSABLE, f"No case can be judged for {run.title}: it has no samples.")
    if failures[0].reason.startswith(history.NOT_INSTALLED):
        return Outcome(outcome.FAILED, f"Failed: {run.title} does not install.")
    if index:
        comparison = verdicts.compare_runs(releases.runs[index - 1], run, releases.metrics, releases.threshold)
        return describe_outcome(comparison, strict)
    return make_undecided(f"every case failed in {run.title}. Start from a release on which they run.", strict)
