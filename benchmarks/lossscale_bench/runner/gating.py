"""Sequential sampling for `releases --until_decided` and `bisect`, with its progress messages."""

import itertools
import math
import sys
import time
import uuid
from collections.abc import Callable, Sequence

from lossscale_bench.analysis import verdicts
from lossscale_bench.runner import sequential_sampling
from lossscale_bench.runner import sweeps as runner
from lossscale_bench.store.schema import Pairing


def pair_sweeps(sweeps: Sequence[runner.Sweep], metrics: verdicts.Metrics, threshold: float) -> None:
    """Marks new runs as sampled together, so that every reader applies the sequential test."""
    fields = {"metric": metrics[0], "overhead_only": metrics == ("overhead",) or None}
    pairing = Pairing.model_validate({"id": uuid.uuid4().hex, "threshold": threshold, **fields})
    for sweep in sweeps:
        sweep.run.pairing = pairing


def sample_until_decided(
    sweeps: Sequence[runner.Sweep],
    metrics: verdicts.Metrics,
    threshold: float,
    budget_minutes: float,
    is_settled: Callable[[verdicts.Comparison], bool] = lambda comparison: False,
) -> str:
    """Samples each sweep against the previous one. Returns how to continue if the budget ends first, or else ""."""
    start = time.monotonic()

    def compare_consecutive() -> list[verdicts.Comparison]:
        # As in a history, a release with no measurable case is skipped.
        runs = [sweep.run for sweep in sweeps if any(result.status == "ok" for result in sweep.run.results)]
        return [verdicts.compare_runs(*pair, metrics, threshold, len(runs) - 1) for pair in itertools.pairwise(runs)]

    def get_pending() -> list[dict[str, int]]:
        pending: dict[int, dict[str, int]] = {id(sweep.run): {} for sweep in sweeps}
        for comparison in itertools.filterfalse(is_settled, compare_consecutive()):
            for case_id, sample_count in _list_pending_samples(comparison):
                for counts in (pending[id(comparison.base)], pending[id(comparison.new)]):
                    counts[case_id] = max(counts.get(case_id, 0), sample_count)
        return list(pending.values())

    def print_progress() -> None:
        cases = [case for each in compare_consecutive() for case in each.cases if case.samples or case.samples_needed]
        decided_count = sum(case.samples_needed is None for case in cases)
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        line = f"{minutes:3}:{seconds:02}  {decided_count} of {len(cases)} cases decided"
        if remaining_seconds := sampler.estimate_remaining_seconds():
            line += f"; about {_format_duration(remaining_seconds)} to go"
        print(line, file=sys.stderr, flush=True)

    sampler = sequential_sampling.Sampler(sweeps, get_pending)
    sampler.sample_within(budget_minutes * 60, print_progress)
    for task in runner.schedule_tasks(sweeps):
        if task.process is None:  # For --memory.
            runner.run_task(task, sampler.announce)
    if not (remaining_seconds := sampler.estimate_remaining_seconds()):
        return ""
    needed = [case.samples_needed for comparison in compare_consecutive() for case in comparison.cases]
    qualifier = "over" if verdicts.MAX_SAMPLES in needed else "about"
    return (
        f"The budget is spent. At this noise it would need {qualifier} {_format_duration(remaining_seconds)} more: "
        f"repeat the command with --resume --budget={math.ceil(1.5 * remaining_seconds / 60)}."
    )


def _format_duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    if minutes == 1:
        return "1 minute"
    return f"{minutes} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"


def _list_pending_samples(comparison: verdicts.Comparison) -> list[tuple[str, int]]:
    """Returns each case id that needs more samples, and how many. A case's overhead needs its baseline's too."""
    cases = {result.case_id: result.case for result in comparison.new.results}
    pending = []
    for verdict in comparison.cases:
        minimum = comparison.new.settings.processes if verdict.samples else 0
        sample_count = max(verdict.samples_needed or 0, minimum) - _count_samples(comparison, verdict)
        if sample_count > 0:
            pending.append((verdict.case_id, sample_count))
            if (case := cases[verdict.case_id]) and "overhead" in comparison.metrics:
                pending.append((case.get_unscaled().case_id, sample_count))
    return pending


def _count_samples(comparison: verdicts.Comparison, verdict: verdicts.Verdict) -> int:
    """A decided verdict counts only the samples up to its decision, and --processes may require more."""
    if verdict.samples_needed:
        return verdict.samples
    results = [*comparison.base.results, *comparison.new.results]
    return min((len(result.samples) for result in results if result.case_id == verdict.case_id), default=0)
