"""What differs in one case's step between two runs."""

import dataclasses
from collections import Counter, defaultdict

from lossscale_bench.analysis import breakdown, counts
from lossscale_bench.analysis.breakdown import Difference, Key, Level
from lossscale_bench.store import schema
from lossscale_bench.store.schema import Plan, Result, Run

# A row's time is noisy. It is a cause if its change is this fraction of the profiled step's time, and this factor.
_MIN_STEP_FRACTION = 0.05
_MIN_FACTOR = 1.25


@dataclasses.dataclass
class Cause:
    """The changes of one case. In `bare` and `scaling`, an operation has `Level.OP` whether it is compiled or not.

    Attributes:
        counts: the base and the new value of each count that changed.
        plans: the base and the new plan, if they differ.
        without_breakdown: the runs that store no breakdown of the case.
        differences: every key that both runs counted, changed or not.
        bare: the changes that the unscaled baseline has too.
        scaling: the other changes.
        moved: the operations and launches that only have another source now, which `bare` and `scaling` omit.
        newly_compiled: the operations that moved into XLA, or if it is negative out of it.
        times: the keys whose profiled time changed, the largest change first.
    """

    case_id: str
    counts: dict[str, tuple[int, int]]
    plans: tuple[Plan, Plan] | None
    without_breakdown: list[Run]
    differences: list[Difference]
    bare: dict[Key, int]
    scaling: dict[Key, int]
    moved: Counter[Level]
    newly_compiled: int
    times: list[Difference]


def find_result(run: Run, case_id: str) -> Result | None:
    """Returns the result of `case_id`, if it has samples."""
    return next((r for r in run.results if r.case_id == case_id and r.status == "ok" and r.samples), None)


def find_cause(case_id: str, base: Run, new: Run) -> Cause | None:
    """Returns None unless both runs measured the case, and it is one of this suite's."""
    if not base.format == new.format == schema.FORMAT:
        return None
    base_result = find_result(base, case_id)
    new_result = find_result(new, case_id)
    if base_result is None or new_result is None or new_result.case is None:
        return None
    base_rows = breakdown.get_rows(base_result)
    new_rows = breakdown.get_rows(new_result)
    bare_id = new_result.case.get_unscaled().case_id
    bare_differences = breakdown.compare_rows(*(breakdown.get_rows(find_result(run, bare_id)) for run in (base, new)))
    differences = breakdown.assign_bare_changes(breakdown.compare_rows(base_rows, new_rows), bare_differences)
    bare = breakdown.sum_changes(_with_change(each, each.bare_change) for each in differences)
    scaling = breakdown.sum_changes(_with_change(each, each.change - each.bare_change) for each in differences)
    moved = _cancel_moves(bare) + _cancel_moves(scaling)
    base_counts = counts.get_known_counts(base_result)
    new_counts = counts.get_known_counts(new_result)
    return Cause(
        case_id,
        {name: (old, new_counts[name]) for name, old in base_counts.items() if new_counts.get(name, old) != old},
        _find_plan_change(base_result.plan, new_result.plan),
        [run for run, rows in ((base, base_rows), (new, new_rows)) if not rows],
        differences,
        {key: change for key, change in bare.items() if change},
        {key: change for key, change in scaling.items() if change},
        moved,
        _count_newly_compiled(differences),
        _find_time_changes(differences),
    )


def has_step_changed(case_id: str, base: Run, new: Run) -> bool:
    """Returns whether the plan changed, or any operation or launch came or went."""
    cause = find_cause(case_id, base, new)
    return cause is not None and bool(cause.plans or cause.bare or cause.scaling or cause.newly_compiled)


def _with_change(difference: Difference, change: int) -> Difference:
    return Difference(difference.key, breakdown.Row(), breakdown.Row(change))


def _find_plan_change(base: Plan | None, new: Plan | None) -> tuple[Plan, Plan] | None:
    """A reason that is only worded differently is no change."""
    if base is None or new is None or (base.run, base.description) == (new.run, new.description):
        return None
    return base, new


def _cancel_moves(changes: Counter[Key]) -> Counter[Level]:
    """Removes from `changes` each name whose total is unchanged, as after a function is renamed. Returns how many."""
    by_name: dict[tuple[Level, str], list[Key]] = defaultdict(list)
    for key, change in changes.items():
        if change:
            by_name[key.level, key.name].append(key)
    moved: Counter[Level] = Counter()
    for (level, _), keys in by_name.items():
        if not sum(changes[key] for key in keys):
            moved[level] += sum(max(0, changes.pop(key)) for key in keys)
    return moved


def _count_newly_compiled(differences: list[Difference]) -> int:
    """An operation moved if its type became as much rarer outside XLA as it became more frequent inside."""
    changes: dict[Level, Counter[str]] = defaultdict(Counter)
    for difference in differences:
        changes[difference.key.level][difference.key.name] += difference.change
    return sum(
        breakdown.compute_overlap(change, -changes[Level.OP][name]) for name, change in changes[Level.COMPILED].items()
    )


def _find_time_changes(differences: list[Difference]) -> list[Difference]:
    timed = breakdown.select_timed(differences)
    step_seconds = max(sum(each.base.seconds or 0 for each in timed), sum(each.new.seconds or 0 for each in timed))
    changed = []
    for difference in timed:
        shorter, longer = sorted([difference.base.seconds or 0, difference.new.seconds or 0])
        if longer - shorter >= _MIN_STEP_FRACTION * step_seconds and longer > _MIN_FACTOR * shorter:
            changed.append(difference)
    return sorted(changed, key=lambda difference: -abs(difference.seconds_change or 0))
