"""The verdict of each case between two runs."""

import dataclasses
import enum
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lossscale_bench.analysis import counts, environment_diff, intervals, sequential
from lossscale_bench.analysis.intervals import FAMILYWISE_ERROR_RATE, Estimate
from lossscale_bench.analysis.samples import Samples
from lossscale_bench.errors import UsageError
from lossscale_bench.store import schema
from lossscale_bench.store.schema import Result, Run

MAX_SAMPLES = 10_000  # The upper limit of `Verdict.samples_needed`.

# What is judged: ("time",), ("overhead",), BOTH, ("counts",) or the name of one count. A report leads with the first.
Metrics = tuple[str, ...]
BOTH = ("overhead", "time")
ResultPair = tuple[Result, Result]


class VerdictKind(enum.StrEnum):
    """The verdicts, the most severe first. The values are those of `compare --format=json`."""

    REGRESSION = "regression"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    MISSING = "missing"
    IMPROVEMENT = "improvement"
    NOT_SLOWER = "not slower"
    UNCHANGED = "unchanged"
    NEW = "new"

    @property
    def rank(self) -> int:
        return list(VerdictKind).index(self)


NoteKind = enum.Enum(
    "NoteKind",
    "ABSENT SKIPPED INTERRUPTED SKIPPED_IN_BASE INTERRUPTED_IN_BASE FAILED FAILED_IN_BOTH FAILED_IN_BASE IS_BARE "
    "NO_BARE_SAMPLES SEQUENTIAL_SAMPLES SAMPLES_NEEDED KERNELS_UNKNOWN NO_COUNTS COUNTS_LOST COUNTS_ADDED "
    "ABOVE_BASELINE_SINCE OTHER_HARDWARE_BASELINE NO_RUN_ON_HARDWARE ACCEPTED",
)


class Note(NamedTuple):
    """A fact behind a verdict. `report.conclusions` has a template for each kind, which takes `value`."""

    kind: NoteKind
    value: Any = None


@dataclasses.dataclass
class Verdict:
    case_id: str
    verdict: VerdictKind = VerdictKind.INCONCLUSIVE
    notes: list[Note] = dataclasses.field(default_factory=list)
    time: Estimate | None = None
    overhead: Estimate | None = None  # Of the ratio of `1 + overhead`.
    by_metric: dict[str, VerdictKind] = dataclasses.field(default_factory=dict)  # `verdict` is the most severe.
    newly_failed: bool = False
    counts: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)  # Base and new, of those that changed.
    samples: int = 0  # The sample count of the side with fewer.
    samples_needed: int | None = None  # The total on each side that would decide it, at the present mean and variance.
    runs_needed: int | None = None  # The same for the runs of a history.
    history_length: int = 0  # The independent runs of a history that measured it.
    baseline: list[Run] = dataclasses.field(default_factory=list)  # The runs of a history at the accepted level.
    between: tuple[Run, Run] | None = None  # The runs on either side of a regression.

    @property
    def rose(self) -> list[str]:
        return [metric for metric, verdict in self.by_metric.items() if verdict == VerdictKind.REGRESSION]

    def set_verdicts(self, by_metric: Mapping[str, VerdictKind]) -> None:
        self.by_metric = dict(by_metric)
        self.verdict = select_most_severe(by_metric.values())


@dataclasses.dataclass
class Comparison:
    base: Run  # Of a history, its latest run on the same hardware, or else its latest run.
    new: Run
    metrics: Metrics
    threshold: float
    cases: list[Verdict] = dataclasses.field(default_factory=list)
    overall: Estimate | None = None  # The geometric mean of the first metric over the judged cases.
    history: list[Run] | None = None  # If the base is a history: its runs on the same hardware.
    other_hardware_count: int = 0  # The history's other runs.
    accepted: Run | None = None
    read_errors: list[str] = dataclasses.field(default_factory=list)  # Of the history's files that were left out.

    @property
    def metric(self) -> str:
        return get_leading_metric(self.metrics)

    @property
    def counts(self) -> dict[VerdictKind, int]:
        return count_verdicts(case.verdict for case in self.cases)

    @property
    def is_sequential(self) -> bool:
        is_paired = self.base.pairing is not None and self.base.pairing == self.new.pairing
        return is_paired and self.metric != "counts" and self.history is None


def select_most_severe(kinds: Iterable[VerdictKind]) -> VerdictKind:
    return min(kinds, key=lambda kind: kind.rank)


def count_verdicts(kinds: Iterable[VerdictKind]) -> dict[VerdictKind, int]:
    counter = Counter(kinds)
    return {kind: counter[kind] for kind in VerdictKind if counter[kind]}


def is_count_metric(metric: str | None) -> bool:
    """Returns whether `metric` is "counts" or the name of one count."""
    return metric is not None and metric not in BOTH


def get_leading_metric(metrics: Metrics) -> str:
    """Returns "overhead", "time" or "counts"."""
    return "counts" if is_count_metric(metrics[0]) else metrics[0]


def judge_change(
    change: Estimate, threshold: float, test_count: float, false_pass_rate: float = (1 - intervals.CONFIDENCE_LEVEL) / 2
) -> VerdictKind:
    """`test_count` tests share the rate of false alerts (Bonferroni). A pass needs every test to pass."""
    min_change = math.log1p(threshold)
    if abs(change.value) >= min_change and change.p_value * test_count <= FAMILYWISE_ERROR_RATE:
        return VerdictKind.REGRESSION if change.value > 0 else VerdictKind.IMPROVEMENT
    margin = change.compute_margin(false_pass_rate)
    if not change.value + margin <= min_change:
        return VerdictKind.INCONCLUSIVE
    return VerdictKind.UNCHANGED if change.value - margin >= -min_change else VerdictKind.NOT_SLOWER


def decide_sequentially(
    differences: Sequence[float], threshold: float, test_count: int
) -> tuple[VerdictKind, sequential.SequentialEstimate]:
    """Returns the first conclusive verdict that the paired `differences` reach in their order, or else the last."""
    for estimate in sequential.iterate_estimates(differences):
        if (verdict := judge_change(estimate, threshold, test_count)) != VerdictKind.INCONCLUSIVE:
            break
    return verdict, estimate


def estimate_samples_needed(
    project_estimate: Callable[[int], Estimate], sample_count: int, threshold: float, test_count: int
) -> int:
    """Returns the first count above `sample_count` for which `project_estimate` gives a conclusive estimate."""
    count = sample_count + 1
    while count < MAX_SAMPLES:
        if judge_change(project_estimate(count), threshold, test_count) != VerdictKind.INCONCLUSIVE:
            return count
        count += 1 + count // 20
    return MAX_SAMPLES


def choose_metrics(requested: str | None, *runs: Run) -> Metrics:
    """Returns `requested` if `runs` have it, or by default all the metrics that they can be judged by."""
    counts_only_runs = [run for run in runs if run.settings.counts_only]
    if any(run.format != schema.FORMAT for run in runs):
        if requested not in (None, "time"):
            raise UsageError(f"Other tools' files have only times, and no {requested}. Use --metric=time.")
        requested = "time"
    if counts_only_runs and requested in BOTH:
        raise UsageError(f"The run {counts_only_runs[0].title} holds counts only, and no times. Use --metric=counts.")
    if requested or counts_only_runs:
        return (requested or "counts",)
    pairing = runs[0].pairing if all(run.pairing == runs[0].pairing for run in runs) else None
    return (pairing.metric,) if pairing and (pairing.metric == "time" or pairing.overhead_only) else BOTH


def get_case_metrics(result: Result, metrics: Metrics) -> Metrics:
    """Returns `metrics` without the overhead of a bare step, which is 0 by definition."""
    is_bare = result.case is not None and result.case.implementation == "bare"
    return tuple(metric for metric in metrics if not (is_bare and metric == "overhead"))


def compare_runs(base: Run, new: Run, metrics: Metrics, threshold: float, comparison_count: int = 1) -> Comparison:
    """Judges each case of two runs. `comparison_count` comparisons share the rate of false alerts."""
    if metrics == BOTH and environment_diff.find_host_change(base.host, new.host):
        metrics = ("overhead",)
    comparison = Comparison(base, new, metrics, threshold)
    matched = match_cases(comparison, {result.case_id: result for result in base.results})
    if comparison.metric == "counts":
        for case, (base_result, new_result) in matched:
            judge_counts(case, counts.get_known_counts(base_result), (base_result, new_result), metrics[0])
    else:
        _judge_times(comparison, matched, comparison_count)
    for case in comparison.cases:
        if case.verdict == VerdictKind.REGRESSION or case.newly_failed:
            case.between = base, new
    comparison.cases.sort(key=lambda case: case.verdict.rank)
    return comparison


def match_cases(comparison: Comparison, base_results: Mapping[str, Result]) -> list[tuple[Verdict, ResultPair]]:
    """Adds every case to `comparison`, and returns those that have samples on both sides and so need a verdict."""
    new_results = {result.case_id: result for result in comparison.new.results}
    matched = []
    for case_id in {**new_results, **base_results}:
        pair = base_results.get(case_id), new_results.get(case_id)
        if all(result is None or (result.status == "unsupported" and result.case) for result in pair):
            continue  # Such as a stock tape, which no release has.
        case = Verdict(case_id)
        comparison.cases.append(case)
        if absence := _judge_absence(*pair, allow_pending=comparison.is_sequential):
            case.verdict, case.notes = absence
            case.newly_failed = any(note.kind == NoteKind.FAILED for note in case.notes)
        else:
            matched.append((case, (base_results[case_id], new_results[case_id])))
    return matched


def _judge_absence(
    base: Result | None, new: Result | None, allow_pending: bool
) -> tuple[VerdictKind, list[Note]] | None:
    """Returns the verdict of a case that has no samples on one side, or None."""
    if new is None:
        return VerdictKind.MISSING, [Note(NoteKind.ABSENT)]
    if new.status == "unsupported":
        return VerdictKind.MISSING, [Note(NoteKind.SKIPPED, new.reason)]
    if new.waiting and not allow_pending:
        return VerdictKind.MISSING, [Note(NoteKind.INTERRUPTED)]
    if new.status == "failed":
        kind = NoteKind.FAILED_IN_BOTH if base and base.status == "failed" else NoteKind.FAILED
        return VerdictKind.FAILED, [Note(kind, new.reason)]
    if base is None:
        return VerdictKind.NEW, []
    if base.status == "unsupported":
        return VerdictKind.NEW, [Note(NoteKind.SKIPPED_IN_BASE, base.reason)]
    if base.waiting and not allow_pending:
        return VerdictKind.NEW, [Note(NoteKind.INTERRUPTED_IN_BASE)]
    if base.status == "failed":
        return VerdictKind.NEW, [Note(NoteKind.FAILED_IN_BASE)]
    return None


def select_counts(known_counts: Mapping[str, int], metric: str) -> dict[str, int]:
    """Returns the counts that `metric` judges: all of them for "counts", and otherwise the one that it names."""
    return {name: count for name, count in known_counts.items() if metric in ("counts", name)}


def judge_counts(case: Verdict, base_counts: Mapping[str, int], results: ResultPair, metric: str) -> None:
    """Sets the verdict of `case`. `case.counts` gets every count that changed, whether or not it is judged."""
    new_counts = counts.get_known_counts(results[1])
    case.counts = {
        name: (count, new_counts[name]) for name, count in base_counts.items() if new_counts.get(name, count) != count
    }
    base = select_counts(base_counts, metric)
    new = select_counts(new_counts, metric)
    changes = [new[name] - count for name, count in base.items() if name in new]
    case.samples = min(len(changes), 1)
    unprofiled = [side for side, result in zip(("base", "new"), results) if counts.lacks_kernels(result)]
    verdict = VerdictKind.INCONCLUSIVE
    if max(changes, default=0) > 0:
        verdict = VerdictKind.REGRESSION
    elif unprofiled and (metric == "counts" or not changes):
        case.notes.append(Note(NoteKind.KERNELS_UNKNOWN, unprofiled))
    elif not (base and new):
        case.notes.append(Note(NoteKind.NO_COUNTS, ("new" if base else "base", metric)))
    elif lost := [name for name in base if name not in new]:
        case.notes.append(Note(NoteKind.COUNTS_LOST, lost))
    else:
        verdict = VerdictKind.IMPROVEMENT if any(changes) else VerdictKind.UNCHANGED
        if added := [name for name in new if name not in base]:
            case.notes.append(Note(NoteKind.COUNTS_ADDED, added))
    case.set_verdicts({metric: verdict})


def _judge_times(comparison: Comparison, matched: list[tuple[Verdict, ResultPair]], comparison_count: int) -> None:
    sides = Samples(comparison.base), Samples(comparison.new)
    is_paired = comparison.is_sequential
    judge_metric = _judge_paired if is_paired else _judge_unpaired
    test_count = comparison_count * sum(len(get_case_metrics(pair[1], comparison.metrics)) for _, pair in matched)
    leading = []
    for case, pair in matched:
        logs = {metric: _collect_logs(sides, pair, metric, is_paired) for metric in get_case_metrics(pair[1], BOTH)}
        case.time = _estimate_change(logs["time"])
        case.overhead = _estimate_change(logs.get("overhead", [[]]))
        metrics = get_case_metrics(pair[1], comparison.metrics)
        if not metrics:
            case.verdict = VerdictKind.UNCHANGED
            case.notes.append(Note(NoteKind.IS_BARE))
            continue
        has_bare = all(side.baseline_can_run(result) for side, result in zip(sides, pair))
        measurable = [
            metric for metric in metrics if all(logs[metric]) or (is_paired and (metric == "time" or has_bare))
        ]
        by_metric = dict.fromkeys(metrics, VerdictKind.INCONCLUSIVE)
        for metric in measurable:
            by_metric[metric] = judge_metric(case, metric, logs[metric], comparison.threshold, test_count)
        case.set_verdicts(by_metric)
        if case.verdict == VerdictKind.REGRESSION:
            case.samples_needed = None
        if case.samples_needed:
            case.notes.append(Note(NoteKind.SAMPLES_NEEDED, (case.samples, case.samples_needed)))
        elif is_paired and measurable:
            case.notes.append(Note(NoteKind.SEQUENTIAL_SAMPLES, case.samples))
        if len(measurable) < len(metrics):
            case.notes.append(Note(NoteKind.NO_BARE_SAMPLES))
        if comparison.metric in measurable and case.samples:
            leading.append((getattr(case, comparison.metric), logs[comparison.metric]))
    if leading:
        # The cases of one process are correlated, so they are averaged within each process first.
        means = [list(map(statistics.fmean, zip(*side))) for side in zip(*(logs for _, logs in leading))]
        value = statistics.fmean(change.value for change, _ in leading)
        comparison.overall = (_estimate_change(means) or Estimate(value))._replace(value=value)


def _project_unpaired(change: Estimate, sample_count: int, projected_count: int) -> Estimate:
    return Estimate(change.value, change.error * math.sqrt(sample_count / projected_count), 2 * (projected_count - 1))


def _judge_unpaired(
    case: Verdict, metric: str, logs: list[list[float]], threshold: float, test_count: int
) -> VerdictKind:
    change = getattr(case, metric)
    case.samples = min(map(len, logs))
    verdict = judge_change(change, threshold, test_count)
    if verdict == VerdictKind.INCONCLUSIVE:
        needed = sequential.MIN_SAMPLES
        if case.samples > 1:
            project_estimate = functools.partial(_project_unpaired, change, case.samples)
            needed = estimate_samples_needed(project_estimate, case.samples, threshold, test_count)
        case.samples_needed = max(needed, case.samples_needed or 0)
    return verdict


def _judge_paired(
    case: Verdict, metric: str, logs: list[list[float]], threshold: float, test_count: int
) -> VerdictKind:
    (differences,) = logs
    needed = sequential.MIN_SAMPLES
    if differences:
        verdict, estimate = decide_sequentially(differences, threshold, test_count)
        setattr(case, metric, estimate)
        case.samples = max(case.samples, estimate.sample_count)
        if verdict != VerdictKind.INCONCLUSIVE:
            return verdict
        if len(differences) > 1:
            needed = estimate_samples_needed(estimate.project_estimate, len(differences), threshold, test_count)
    case.samples_needed = max(needed, case.samples_needed or 0)
    return VerdictKind.INCONCLUSIVE


def _collect_logs(sides: Sequence[Samples], pair: ResultPair, metric: str, is_paired: bool) -> list[list[float]]:
    """Returns each side's value in each process, or, if `is_paired`, one list of their differences."""
    if not is_paired:
        return [side.get_logs(result, metric) for side, result in zip(sides, pair)]
    base, new = (side.get_round_logs(result, metric) for side, result in zip(sides, pair))
    # Rounds with the same index were interleaved, so the machine's drift cancels in their difference.
    differences = [
        statistics.fmean(
            intervals.compute_trimmed_mean([new_log - base_log for base_log, new_log in zip(*build)])
            for build in zip(base[process], new[process])
        )
        for process in sorted(base.keys() & new.keys())
    ]
    return [differences]


def _estimate_change(logs: list[list[float]]) -> Estimate | None:
    if not all(logs):
        return None
    if len(logs) == 2:
        return intervals.estimate_difference(*logs)
    return list(sequential.iterate_estimates(logs[0]))[-1]
