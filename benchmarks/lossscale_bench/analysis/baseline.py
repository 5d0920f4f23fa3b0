"""Compares a new run with a history: which earlier runs make up each case's series, and what the verdict is."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lossscale_bench.analysis import accepted_level, counts, environment_diff, verdicts
from lossscale_bench.analysis.intervals import Estimate
from lossscale_bench.analysis.samples import Samples
from lossscale_bench.analysis.verdicts import Comparison, Metrics, Note, NoteKind, Verdict, VerdictKind
from lossscale_bench.store.schema import Result, Run

RETIREMENT_RUN_COUNT = 3  # A case is missing until this many runs have gone without it.
_SECONDS_PER_DAY = 24 * 3600


class _Measurement(NamedTuple):
    """One case in one run."""

    run_index: int
    host_id: int
    samples: Samples
    result: Result

    @property
    def run(self) -> Run:
        return self.samples.run


class _Point(NamedTuple):
    """One metric of a `_Measurement`."""

    run_index: int
    host_id: int
    run: Run
    logs: list[float]


def compare_with_history(
    runs: Sequence[Run], new: Run, metrics: Metrics, threshold: float, accepted_index: int | None = None
) -> Comparison:
    """Judges each case of `new` against its accepted level.

    Args:
        runs: the earlier runs, in chronological order.
        new: the run to judge.
        metrics: what to judge.
        threshold: the smallest slowdown that is a regression, as a fraction.
        accepted_index: the index in `[*runs, new]` of the run up to which regressions are accepted.
    """
    all_runs = [*runs, new]
    host_ids = environment_diff.assign_host_ids(all_runs)
    indices = [index for index in range(len(runs)) if host_ids[index] == host_ids[-1]]
    history = [runs[index] for index in indices]
    comparison = Comparison((history or runs or [new])[-1], new, metrics, threshold, history=history)
    comparison.other_hardware_count = len(runs) - len(history)
    comparison.accepted = None if accepted_index is None else all_runs[accepted_index]
    measurements: dict[str, list[_Measurement]] = {}
    for index, samples in enumerate(map(Samples, all_runs)):
        for result in samples.results.values():
            if result.status == "ok":
                measurements.setdefault(result.case_id, []).append(
                    _Measurement(index, host_ids[index], samples, result)
                )
    base_results = _select_base_results(all_runs, indices, measurements, accepted_index or 0)
    matched = verdicts.match_cases(comparison, base_results)
    test_count = sum(len(verdicts.get_case_metrics(pair[1], metrics)) for _, pair in matched)
    for case, _ in matched:
        if accepted_index == len(runs):
            case.set_verdicts(dict.fromkeys(metrics, VerdictKind.UNCHANGED))
            case.notes.append(Note(NoteKind.ACCEPTED))
            case.baseline = [new]
            case.samples = len(measurements[case.case_id][-1].result.samples)
        elif comparison.metric == "counts":
            _judge_counts(case, measurements[case.case_id], metrics[0], accepted_index)
        else:
            _judge_times(case, measurements[case.case_id], comparison, test_count, accepted_index)
    for case in comparison.cases:
        if case.newly_failed and case.case_id in measurements:
            last_index = measurements[case.case_id][-1].run_index
            case.between = runs[last_index], next((runs[index] for index in indices if index > last_index), new)
    if comparison.metric != "counts":
        changes = [change.value for case, _ in matched if (change := getattr(case, comparison.metric))]
        comparison.overall = Estimate(statistics.fmean(changes)) if changes else None
    comparison.cases.sort(key=lambda case: case.verdict.rank)
    return comparison


def _select_base_results(
    runs: Sequence[Run], indices: Sequence[int], measurements: dict[str, list[_Measurement]], accepted_index: int
) -> dict[str, Result]:
    """Returns an earlier result for each case that the last of `runs` has or is expected to have.

    `indices` are those of the earlier runs on its hardware.
    """
    new_index = len(runs) - 1
    recent_indices = [index for index in indices[-RETIREMENT_RUN_COUNT:] if index >= accepted_index]
    expected_ids = {result.case_id for index in [*recent_indices, new_index] for result in runs[index].results}
    results = {result.case_id: result for index in indices for result in runs[index].results if not result.waiting}
    failures = {result.case_id: result for result in runs[-1].results if result.status == "failed"}
    for case_id, series in measurements.items():
        earlier = [measurement for measurement in series if measurement.run_index < new_index]
        # A failure stays new until it is accepted.
        if earlier and (case_id not in failures or earlier[-1].run_index >= accepted_index):
            results[case_id] = earlier[-1].result
    if accepted_index == new_index:
        results |= failures
    return {case_id: result for case_id, result in results.items() if case_id in expected_ids}


def _judge_counts(case: Verdict, measurements: Sequence[_Measurement], metric: str, accepted_index: int | None) -> None:
    """Counts are exact, so each one's baseline is its lowest value since the accepted run, on the same GPU models."""
    new = measurements[-1]
    gpu_names = {gpu.get("name") for gpu in new.run.host.gpus}
    series = [each for each in measurements if {gpu.get("name") for gpu in each.run.host.gpus} == gpu_names]
    if len(series) == 1:
        case.notes.append(Note(NoteKind.NO_RUN_ON_HARDWARE))
        case.set_verdicts({metric: VerdictKind.INCONCLUSIVE})
        return
    known_counts = [counts.get_known_counts(each.result) for each in series]
    base_counts: dict[str, int] = {}
    positions: dict[str, int] = {}  # Of the latest run that is at each count's baseline.
    for position, measurement in enumerate(series[:-1]):
        is_accepted = accepted_index is not None and measurement.run_index <= accepted_index
        if is_accepted and known_counts[position]:
            base_counts.clear()
        for name, count in known_counts[position].items():
            base_count = base_counts.get(name, count)
            is_outlier = count < base_count == known_counts[position + 1].get(name)
            if count <= base_count and not is_outlier:
                base_counts[name] = count
                positions[name] = position
    profiled = (
        each
        for each, known in zip(series[-2::-1], known_counts[-2::-1])
        if known and not counts.lacks_kernels(each.result)
    )
    base = next(profiled, series[-2])
    verdicts.judge_counts(case, base_counts, (base.result, new.result), metric)
    judged = verdicts.select_counts({name: after - before for name, (before, after) in case.counts.items()}, metric)
    if risen_positions := [positions[name] for name, change in judged.items() if change > 0]:
        base, first = series[min(risen_positions) : min(risen_positions) + 2]
        case.between = base.run, first.run
        if first is not new:
            case.notes.append(Note(NoteKind.ABOVE_BASELINE_SINCE, first.run.title))
    case.baseline = [base.run]


def _judge_times(
    case: Verdict,
    measurements: Sequence[_Measurement],
    comparison: Comparison,
    test_count: int,
    accepted_index: int | None,
) -> None:
    new = measurements[-1]
    by_metric = dict.fromkeys(verdicts.get_case_metrics(new.result, comparison.metrics), VerdictKind.INCONCLUSIVE)
    if not by_metric:
        case.verdict = VerdictKind.UNCHANGED
        case.notes.append(Note(NoteKind.IS_BARE))
        return
    judged: dict[str, tuple[list[_Point], accepted_level.BaselineComparison]] = {}
    for metric in by_metric:
        points = [
            _Point(each.run_index, each.host_id, each.run, logs)
            for each in measurements
            if (metric == "overhead" or each.host_id == new.host_id)
            and (logs := each.samples.get_logs(each.result, metric))
        ]
        if len(points) < 2 or points[-1].run is not new.run:
            case.notes.append(Note(NoteKind.NO_BARE_SAMPLES if metric == "overhead" else NoteKind.NO_RUN_ON_HARDWARE))
            continue
        points = _select_hardware_lineage(points, comparison.threshold)
        accepted = [point for point in points if accepted_index is not None and point.run_index <= accepted_index][-1:]
        series = _select_independent_points(points, accepted)
        position = series.index(accepted[0]) if accepted else None
        result = accepted_level.judge_latest_run(
            [point.logs for point in series], comparison.threshold, test_count, position
        )
        judged[metric] = series, result
        by_metric[metric] = result.verdict
        setattr(case, metric, result.change)
        case.samples = len(series[-1].logs)
    case.set_verdicts(by_metric)
    if not judged:
        return
    series, result = min(judged.values(), key=lambda each: each[1].verdict.rank)
    case.baseline = [series[position].run for position in result.baseline]
    case.history_length = len(series) - 1
    if series[result.baseline[0]].host_id != new.host_id:
        case.notes.append(Note(NoteKind.OTHER_HARDWARE_BASELINE))
    if result.verdict == VerdictKind.REGRESSION:
        case.between = _find_cause_runs(series, result)
        if result.onset < len(series) - 1:
            case.notes.append(Note(NoteKind.ABOVE_BASELINE_SINCE, series[result.onset].run.title))
    needed = [each.runs_needed for _, each in judged.values() if each.verdict == VerdictKind.INCONCLUSIVE]
    if case.verdict == VerdictKind.INCONCLUSIVE and needed and None not in needed:
        case.runs_needed = max(filter(None, needed))


def _find_cause_runs(series: Sequence[_Point], result: accepted_level.BaselineComparison) -> tuple[Run, Run]:
    """Returns the last run before the regression, and the first that shows most of it."""
    level = statistics.fmean(statistics.fmean(series[position].logs) for position in result.baseline)
    slow = (
        point for point in series[result.onset :] if statistics.fmean(point.logs) - level > 0.75 * result.change.value
    )
    return series[result.onset - 1].run, next(slow, series[-1]).run


def _select_hardware_lineage(points: Sequence[_Point], threshold: float) -> list[_Point]:
    """Returns the points on the last one's hardware, after those of the hardware that it took over from.

    Overhead carries over to other hardware, so a regression that arrives with a new machine is not adopted. The
    predecessor is left out if it has run again without that change, which shows that the hardware caused it.
    """
    lineage: list[_Point] = []
    while points:
        own = [point for point in points if point.host_id == points[-1].host_id]
        lineage = own + lineage
        before = [point for point in points if point.run_index < own[0].run_index]
        predecessor = [point for point in points if before and point.host_id == before[-1].host_id]
        if later := [point for point in predecessor if point.run_index > own[0].run_index]:
            old_level = _compute_median(predecessor[: -len(later)])
            gap = abs(_compute_median(own) - old_level)
            if gap > max(math.log1p(threshold) / 2, 2 * abs(_compute_median(later) - old_level)) and len(own) > 1:
                break
        points = before
    return lineage


def _compute_median(points: Sequence[_Point]) -> float:
    return statistics.median(statistics.fmean(point.logs) for point in points)


def _select_independent_points(points: Sequence[_Point], accepted: Sequence[_Point]) -> list[_Point]:
    """Returns the first earlier point of each day, `accepted` and the last point, unless all lie within 24 hours.

    The runs of one day share that day's noise. Counted separately, they would make a fast day a lasting improvement.
    """
    dates = [point.run.created for point in points if point.run.created]
    timestamps = [date.timestamp() for date in dates]
    if len(dates) < len(points) or max(timestamps) - min(timestamps) < _SECONDS_PER_DAY:
        return list(points)
    first_indices = {date.date(): point.run_index for date, point in zip(dates[::-1], points[::-1])}
    kept_indices = {*first_indices.values(), *(point.run_index for point in accepted), points[-1].run_index}
    return [point for point in points if point.run_index in kept_indices]
