"""The verdict of each task, dtype policy and loss scale between two results of `numerics`."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from lossscale_bench.analysis import intervals, outcome, verdicts
from lossscale_bench.analysis.intervals import Estimate
from lossscale_bench.analysis.verdicts import VerdictKind
from lossscale_bench.errors import UsageError
from lossscale_bench.store.studies import Study, Training

METRICS = ("final_loss", "skipped_steps")
# The smallest rise of skipped steps that is a regression is the larger of these.
MIN_SKIPPED_STEPS = 2
MIN_SKIPPED_FRACTION = 0.01
_STALLED_STEP_COUNT = 20


@dataclasses.dataclass
class MetricChange:
    """The means over the seeds that trained on both sides."""

    base: float
    new: float
    change: Estimate  # The log of a ratio for the loss, and a difference for skipped steps.


@dataclasses.dataclass
class NumericsVerdict:
    case_id: str
    verdict: VerdictKind = VerdictKind.INCONCLUSIVE
    by_metric: dict[str, VerdictKind] = dataclasses.field(default_factory=dict)
    changes: dict[str, MetricChange] = dataclasses.field(default_factory=dict)
    seed_count: int = 0  # Of the seeds that both sides have.
    base_failure_count: int = 0  # Of the seeds that diverged, stalled or raised an exception.
    new_failure_count: int = 0

    @property
    def rose(self) -> list[str]:
        return [metric for metric, verdict in self.by_metric.items() if verdict == VerdictKind.REGRESSION]


@dataclasses.dataclass
class NumericsComparison:
    base: Study
    new: Study
    titles: tuple[str, str]
    metrics: tuple[str, ...]
    threshold: float
    cases: list[NumericsVerdict]

    @property
    def counts(self) -> dict[VerdictKind, int]:
        return verdicts.count_verdicts(case.verdict for case in self.cases)

    @property
    def exit_status(self) -> outcome.ExitStatus:
        if VerdictKind.REGRESSION in self.counts or VerdictKind.FAILED in self.counts:
            return outcome.FAILED
        is_judged = any(case.by_metric for case in self.cases)
        if outcome.has_undecided_case(self.counts) or self.base.stopped or self.new.stopped or not is_judged:
            return outcome.UNDECIDED
        return outcome.PASSED


def compare_studies(
    base: Study, new: Study, titles: tuple[str, str], threshold: float, metric: str | None = None
) -> NumericsComparison:
    """Judges the final loss at `threshold`, and the skipped steps, of the seeds that both studies trained with."""
    if metric not in (None, *METRICS):
        raise UsageError(f"Results of numerics have no {metric}. Use --metric={' or --metric='.join(METRICS)}.")
    base_cases = _group_trainings(base)
    new_cases = _group_trainings(new)
    common_ids = base_cases.keys() & new_cases.keys()
    if not common_ids and not (base.stopped or new.stopped):
        raise UsageError(f"{titles[0]} and {titles[1]} have no task in common, so no case can be judged.")
    metrics = (metric,) if metric else METRICS
    cases = []
    for case_id in {**new_cases, **base_cases}:
        case = NumericsVerdict(case_id)
        cases.append(case)
        if case_id in common_ids:
            seeds = sorted(base_cases[case_id].keys() & new_cases[case_id].keys())
            pairs = [(base_cases[case_id][seed], new_cases[case_id][seed]) for seed in seeds]
            _judge_case(case, pairs, metrics, threshold, len(metrics) * len(common_ids))
        else:
            case.verdict = VerdictKind.NEW if case_id in new_cases else VerdictKind.MISSING
    cases.sort(key=lambda case: case.verdict.rank)
    return NumericsComparison(base, new, titles, metrics, threshold, cases)


def _group_trainings(study: Study) -> dict[str, dict[int, Training]]:
    """Groups by case id and seed. The trials of the search for a cure differ between studies, and are left out."""
    cases: dict[str, dict[int, Training]] = {}
    for training in study.trainings:
        if training.trial is None:
            case_id = f"{training.task}/{training.dtype_policy}/{training.loss_scaling}"
            cases.setdefault(case_id, {})[training.seed] = training
    return cases


def _has_failed(training: Training) -> bool:
    return (
        bool(training.error) or not math.isfinite(training.final_loss) or all(training.skipped[-_STALLED_STEP_COUNT:])
    )


def _judge_case(
    case: NumericsVerdict,
    pairs: Sequence[tuple[Training, Training]],
    metrics: Sequence[str],
    threshold: float,
    test_count: int,
) -> None:
    case.seed_count = len(pairs)
    case.base_failure_count = sum(_has_failed(base) for base, _ in pairs)
    case.new_failure_count = sum(_has_failed(new) for _, new in pairs)
    if case.new_failure_count > case.base_failure_count:
        # A setting that already failed with some seeds may fail with more by chance.
        case.verdict = VerdictKind.INCONCLUSIVE if case.base_failure_count else VerdictKind.FAILED
    elif pairs and case.base_failure_count == len(pairs):  # Float16 without a suitable scale is expected to fail.
        case.verdict = VerdictKind.UNCHANGED if case.new_failure_count == len(pairs) else VerdictKind.IMPROVEMENT
        return
    trained = [pair for pair in pairs if not any(map(_has_failed, pair))]
    if not trained:
        return
    base, new = zip(*trained)
    step_count = len(base[0].skipped)
    if step_count != len(new[0].skipped):
        raise UsageError(
            f"{case.case_id} trained for {step_count} steps in BASE and for {len(new[0].skipped)} in NEW. "
            "Run numerics with the same --steps."
        )
    if "final_loss" in metrics:
        losses = [[training.final_loss for training in side] for side in (base, new)]
        change = _estimate_difference(*_transform_losses(*losses))
        case.changes["final_loss"] = MetricChange(statistics.fmean(losses[0]), statistics.fmean(losses[1]), change)
        case.by_metric["final_loss"] = _judge_difference(change, threshold, test_count)
    if "skipped_steps" in metrics:
        skips = [[sum(training.skipped) for training in side] for side in (base, new)]
        change = _estimate_difference(*skips)
        case.changes["skipped_steps"] = MetricChange(statistics.fmean(skips[0]), statistics.fmean(skips[1]), change)
        # Rescaled so that the smallest rise that is a regression reads as the log of a ratio of 2.
        unit = math.log(2) / max(MIN_SKIPPED_STEPS, MIN_SKIPPED_FRACTION * step_count)
        rescaled = change._replace(value=unit * change.value, error=unit * change.error)
        case.by_metric["skipped_steps"] = _judge_difference(rescaled, 1, test_count)
    kinds = list(case.by_metric.values())
    if case.new_failure_count > case.base_failure_count:
        kinds.append(case.verdict)
    case.verdict = verdicts.select_most_severe(kinds)


def _transform_losses(base: Sequence[float], new: Sequence[float]) -> list[list[float]]:
    """Returns logs, or, if a loss is not positive, values relative to the base's mean magnitude."""
    if min(*base, *new) > 0:
        return [[math.log(loss) for loss in side] for side in (base, new)]
    magnitude = statistics.fmean(map(abs, base)) or statistics.fmean(map(abs, new)) or 1.0
    return [[loss / magnitude for loss in side] for side in (base, new)]


def _estimate_difference(base: Sequence[float], new: Sequence[float]) -> Estimate:
    """Returns the tighter of the paired and the two-sample t-test. Pairing costs half of the degrees of freedom."""
    paired = intervals.estimate_mean([after - before for before, after in zip(base, new)])
    if len(base) < 2:
        return paired
    unpaired = Estimate(paired.value, intervals.estimate_difference(base, new).error, 2 * (len(base) - 1))
    return min(paired, unpaired, key=lambda estimate: estimate.compute_margin(0.001))


def _judge_difference(change: Estimate, threshold: float, test_count: int) -> VerdictKind:
    """Both error rates are halved, because `change` was selected from two tests."""
    verdict = verdicts.judge_change(change, threshold, 2 * test_count, 0.0125)
    return VerdictKind.UNCHANGED if verdict == VerdictKind.NOT_SLOWER else verdict
