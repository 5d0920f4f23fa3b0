"""Many runs in order, and each case's change points and drift."""

import dataclasses
import functools
import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from lossscale_bench.analysis import change_points, counts, environment_diff, verdicts
from lossscale_bench.analysis.intervals import Estimate
from lossscale_bench.analysis.samples import Samples
from lossscale_bench.analysis.verdicts import Metrics, VerdictKind
from lossscale_bench.store.schema import Result, Run

NOT_INSTALLED = "not installed: "  # The prefix of each case's stored reason in a release that did not install.


@dataclasses.dataclass
class CaseChange:
    """A change of one case's metric. Drift extends from the one run in `before` through those in `after`."""

    result: Result  # In the first run after the change.
    metric: str
    before: list[Run]
    after: list[Run]
    is_rise: bool
    mean_before: float = 0  # As a log.
    change: Estimate | None = None
    counts: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    is_drift: bool = False
    is_truncated: bool = False  # Whether later runs are left out of `after`, although no change point follows.

    @property
    def sides(self) -> tuple[Run, Run]:
        """The runs between which its cause lies."""
        return self.before[-1], self.after[-1 if self.is_drift else 0]


@dataclasses.dataclass
class History:
    runs: list[Run]  # In order, each with a unique title.
    metrics: Metrics
    threshold: float
    changes: list[CaseChange] = dataclasses.field(default_factory=list)
    tracked_ids: set[str] = dataclasses.field(default_factory=set)  # The cases that two or more runs can compare.
    read_errors: list[str] = dataclasses.field(default_factory=list)  # Of the files that were left out.

    @property
    def metric(self) -> str:
        return verdicts.get_leading_metric(self.metrics)

    @functools.cached_property
    def column(self) -> str:
        """The summary table's column for the first metric."""
        if self.metrics == ("counts",):
            return counts.choose_main_count(result for run in self.runs for result in run.results)
        return "step_seconds" if self.metric == "time" else self.metrics[0]

    @functools.cached_property
    def measured(self) -> list[Run]:
        """The runs that have samples. A release that did not install has none."""
        return [run for run in self.runs if has_samples(run)]

    @functools.cached_property
    def comparisons(self) -> list[verdicts.Comparison]:
        """The comparison of each measured run with the one before."""
        pairs = list(itertools.pairwise(self.measured))
        return [verdicts.compare_runs(*pair, self.metrics, self.threshold, len(pairs)) for pair in pairs]

    @functools.cached_property
    def is_sequential(self) -> bool:
        pairing = self.runs[0].pairing
        return self.metric != "counts" and pairing is not None and all(run.pairing == pairing for run in self.runs)

    @property
    def is_pooled(self) -> bool:
        """Whether one model is fitted to all runs. Counts are exact, and a sequential test has already decided."""
        return len(self.measured) > 2 and self.metric != "counts" and not self.is_sequential


def has_samples(run: Run) -> bool:
    return any(result.samples and result.status == "ok" for result in run.results)


def _parse_version(label: str) -> Version | None:
    try:
        return Version(label)
    except InvalidVersion:
        return None


def sort_runs(runs: Sequence[Run], order: str) -> list[Run]:
    """`order` is "version" (by date unless every title is a version), "date" or "given"."""
    ordered = list(runs)
    if order != "given" and all(run.created for run in runs):
        ordered.sort(key=lambda run: run.created.timestamp() if run.created else 0)
    if order == "version" and all(_parse_version(run.title) for run in runs):
        ordered.sort(key=lambda run: Version(run.title))
    return ordered


def assign_unique_titles(runs: Sequence[Run]) -> list[Run]:
    """Returns copies of `runs` in which a repeated title is extended by the run's date."""
    title_counts = Counter(run.title for run in runs)
    day_counts = Counter((run.title, run.created.date()) for run in runs if run.created)
    date_format = "%Y-%m-%d" if set(day_counts.values()) == {1} else "%Y-%m-%d %H:%M"
    by_title: dict[str, Run] = {}
    for number, run in enumerate(runs, 1):
        title = run.title
        if title_counts[title] > 1 and run.created:
            date = run.created.strftime(date_format)
            title = f"{title} {date}" if len(title_counts) > 1 or run.label else date
        while title in by_title:
            title += f" #{number}"
        by_title[title] = run.model_copy(update={"label": title})
    return list(by_title.values())


def build_history(
    runs: Sequence[Run], order: str = "version", threshold: float = 0.05, metrics: Metrics = ()
) -> History:
    runs = sort_runs(runs, order)
    history = History(assign_unique_titles(runs), metrics or verdicts.choose_metrics(None, *runs), threshold)
    all_series = _collect_series(history)
    history.tracked_ids = {case_id for case_id, _, _ in all_series}
    for (_, metric, _), points in all_series.items():
        if history.is_pooled:
            history.changes += _find_pooled_changes(points, metric, threshold, len(all_series))
        elif history.metric == "counts":
            history.changes += _find_count_changes(points, metric)
    if not history.is_pooled and history.metric != "counts":
        history.changes = [change for each in history.comparisons for change in _list_comparison_changes(each)]
    indices = {run.title: index for index, run in enumerate(history.runs)}
    history.changes.sort(
        key=lambda change: (indices[change.sides[1].title], not change.is_rise, history.metrics.index(change.metric))
    )
    return history


class _Point(NamedTuple):
    run: Run
    result: Result
    logs: list[float]  # Empty for counts.


def _collect_series(history: History) -> dict[tuple[str, str, int], list[_Point]]:
    """Groups by case, metric and hardware. All metrics but time continue on new hardware, unless hosts alternate."""
    host_ids = environment_diff.assign_host_ids(history.measured)
    do_hosts_alternate = len(list(itertools.groupby(host_ids))) > len(set(host_ids))
    all_series: dict[tuple[str, str, int], list[_Point]] = {}
    for samples, host_id in zip(map(Samples, history.measured), host_ids):
        for result in (result for result in samples.results.values() if result.status == "ok"):
            for metric in verdicts.get_case_metrics(result, history.metrics):
                is_count = verdicts.is_count_metric(metric)
                logs = [] if is_count else samples.get_logs(result, metric)
                if logs or (is_count and verdicts.select_counts(counts.get_known_counts(result), metric)):
                    is_per_host = do_hosts_alternate or (metric == "time" and history.is_pooled)
                    key = result.case_id, metric, host_id if is_per_host else 0
                    all_series.setdefault(key, []).append(_Point(samples.run, result, logs))
    return {key: points for key, points in all_series.items() if len(points) > 1}


def _find_pooled_changes(points: Sequence[_Point], metric: str, threshold: float, test_count: int) -> list[CaseChange]:
    runs = [point.run for point in points]
    detected = change_points.find_change_points([point.logs for point in points], threshold, test_count)
    boundaries = {len(runs), *(each.position for each in detected)}
    changes = []
    for start, position, stop, mean_before, change in detected:
        first = position or start + 1
        changes.append(
            CaseChange(
                points[first].result,
                metric,
                before=runs[start:first],
                after=runs[first:stop],
                is_rise=change.value > 0,
                mean_before=mean_before,
                change=change,
                is_drift=position is None,
                is_truncated=stop not in boundaries,
            )
        )
    return changes


def _find_count_changes(points: Sequence[_Point], metric: str) -> list[CaseChange]:
    """Compares each count with the last run that stored it."""
    changes = []
    last_runs: dict[str, Run] = {}
    last_counts: dict[str, int] = {}
    for run, result, _ in points:
        current = verdicts.select_counts(counts.get_known_counts(result), metric)
        changed = {name: (last_counts[name], n) for name, n in current.items() if last_counts.get(name, n) != n}
        if changed:
            is_rise = any(after > before for before, after in changed.values())
            changes.append(CaseChange(result, metric, [last_runs[next(iter(changed))]], [run], is_rise, counts=changed))
        last_runs |= dict.fromkeys(current, run)
        last_counts |= current
    return changes


def _list_comparison_changes(comparison: verdicts.Comparison) -> list[CaseChange]:
    base = Samples(comparison.base)
    new = Samples(comparison.new)
    return [
        CaseChange(
            new.results[case.case_id],
            metric,
            before=[comparison.base],
            after=[comparison.new],
            is_rise=verdict == VerdictKind.REGRESSION,
            mean_before=statistics.fmean(base.get_logs(base.results[case.case_id], metric)),
            change=getattr(case, metric),
        )
        for case in comparison.cases
        for metric, verdict in case.by_metric.items()
        if verdict in (VerdictKind.REGRESSION, VerdictKind.IMPROVEMENT)
    ]
