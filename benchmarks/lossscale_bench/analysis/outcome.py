"""The exit status of a gate, and its cause. A gate passes only on evidence."""

import enum
from collections.abc import Iterable, Mapping

from lossscale_bench.analysis.verdicts import Comparison, VerdictKind
from lossscale_bench.store.schema import Run


class ExitStatus(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    UNUSABLE = 2
    UNDECIDED = 3


PASSED, FAILED, UNUSABLE, UNDECIDED = ExitStatus


class UnusableCause(enum.Enum):
    """Why two runs could never give a verdict."""

    ONE_SAMPLE = enum.auto()
    NO_COMMON_CASE = enum.auto()
    NO_COMMON_COUNT = enum.auto()
    NO_BARE_STEP = enum.auto()


def select_worst_status(statuses: Iterable[ExitStatus]) -> ExitStatus:
    return min(statuses, key=(FAILED, UNUSABLE, UNDECIDED, PASSED).index)


def has_undecided_case(verdict_counts: Mapping[VerdictKind, int]) -> bool:
    return not verdict_counts.keys().isdisjoint({VerdictKind.INCONCLUSIVE, VerdictKind.MISSING, VerdictKind.FAILED})


def get_exit_status(comparison: Comparison) -> ExitStatus:
    if any(case.rose or case.newly_failed for case in comparison.cases):
        return FAILED
    is_judged = any(case.by_metric for case in comparison.cases)
    if comparison.history == [] and not is_judged:
        return UNDECIDED
    if find_unusable_cause(comparison):
        return UNUSABLE
    if has_undecided_case(comparison.counts) or list_unfinished_runs(comparison) or not is_judged:
        return UNDECIDED
    return PASSED


def list_unfinished_runs(comparison: Comparison) -> list[Run]:
    """An unfinished run in a history has less weight, and does not block a pass."""
    runs = [comparison.base, comparison.new] if comparison.history is None else [comparison.new]
    return [run for run in runs if not run.complete]


def find_unusable_cause(comparison: Comparison) -> UnusableCause | None:
    if not (comparison.base.complete and comparison.new.complete) or comparison.history == []:
        return None
    max_samples = max((case.samples for case in comparison.cases), default=0)
    is_welch_test = comparison.metric != "counts" and comparison.history is None and not comparison.is_sequential
    if max_samples == 1 and is_welch_test:
        return UnusableCause.ONE_SAMPLE
    if max_samples or VerdictKind.FAILED in comparison.counts:
        return None
    new_ids = {result.case_id for result in comparison.new.results}
    base_runs = comparison.history or [comparison.base]
    if new_ids.isdisjoint(result.case_id for run in base_runs for result in run.results):
        return UnusableCause.NO_COMMON_CASE
    if VerdictKind.MISSING in comparison.counts or any(result.status == "failed" for result in comparison.base.results):
        return None
    return UnusableCause.NO_COMMON_COUNT if comparison.metric == "counts" else UnusableCause.NO_BARE_STEP
