"""Samples several sweeps side by side, until every case has a verdict or the time budget is spent."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from lossscale_bench import cases as axes
from lossscale_bench.cases import Case
from lossscale_bench.runner import process, sweeps
from lossscale_bench.runner.sweeps import Sweep, WorkerTask

# For each sweep, by case id, the estimated number of further samples that a verdict needs.
PendingSamples = Sequence[dict[str, int]]
_Worker = Iterator[process.Spawned | process.Blocked]


def run_in_lockstep(tasks: Sequence[WorkerTask], announce: Callable[[str], None]) -> None:
    """Takes one sample of each task. The workers start concurrently, and then alternate between barriers.

    A machine's speed drifts within seconds, and differently for each kind of step. Alternating exposes all to the same.
    """
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(sweeps.follow_worker(task, announce, True))) for task in tasks
        ]
        for worker in workers:
            next(worker)  # Spawns it.
        blocked = _wait_until_blocked(workers)
        while blocked:
            value = max(barrier.value for _, barrier in blocked)
            is_exclusive = any(barrier.exclusive for _, barrier in blocked)
            batches = [[pair] for pair in blocked] if is_exclusive else [blocked]
            blocked = []
            for batch in batches:
                for _, barrier in batch:
                    barrier.release(value)
                blocked += _wait_until_blocked([worker for worker, _ in batch])


def _wait_until_blocked(workers: Sequence[_Worker]) -> list[tuple[_Worker, process.Blocked]]:
    """Returns the workers that reached a barrier. The others have finished."""
    return [(worker, event) for worker in workers if isinstance(event := next(worker, None), process.Blocked)]


@dataclasses.dataclass
class Sampler:
    sweeps: Sequence[Sweep]
    get_pending: Callable[[], PendingSamples]
    announce: Callable[[str], None] = lambda case_id: None
    clock: Callable[[], float] = time.monotonic
    # Both identify a group of cases by its baseline.
    _last_sample_seconds: dict[Case, float] = dataclasses.field(default_factory=dict)
    _serialized_groups: set[Case] = dataclasses.field(default_factory=set)

    def sample_within(self, budget_seconds: float, on_sample: Callable[[], None] = lambda: None) -> None:
        """Takes at least one sample, and then none that is expected to end after `budget_seconds`."""
        deadline = self.clock() + budget_seconds
        pending = self.get_pending()
        has_sampled = True
        while has_sampled:
            has_sampled = False
            for group in self._group_cases():
                baseline = group[0].get_unscaled()
                start = self.clock()
                tasks = self._create_tasks(group, pending)
                if not tasks or (self._last_sample_seconds and start + self._estimate_seconds(baseline) > deadline):
                    continue
                self._take_sample(baseline, tasks)
                self._last_sample_seconds[baseline] = self.clock() - start
                pending = self.get_pending()
                has_sampled = True
                on_sample()

    def estimate_remaining_seconds(self) -> float:
        """Returns the time to decide the undecided cases, if further samples resemble those so far."""
        pending = self.get_pending()
        seconds = 0.0
        for group in self._group_cases():
            if sample_count := max(counts.get(case.case_id, 0) for case in group for counts in pending):
                seconds += sample_count * self._estimate_seconds(group[0].get_unscaled())
        return seconds

    def _estimate_seconds(self, baseline: Case) -> float:
        return self._last_sample_seconds.get(baseline) or statistics.fmean(self._last_sample_seconds.values())

    def _group_cases(self) -> list[list[Case]]:
        return axes.group_cases(result.case for result in self.sweeps[0].run.results if result.case)

    def _create_tasks(self, group: list[Case], pending: PendingSamples) -> list[WorkerTask]:
        """All sweeps run the same cases, since the other cases in a process affect a case's time."""
        group_ids = {case.case_id for case in group}
        pending_ids = {case_id for counts in pending for case_id in counts if case_id in group_ids}
        results = [result for sweep in self.sweeps for result in sweep.run.results if result.case_id in group_ids]
        index = 1 + max((sample.process for result in results for sample in result.samples), default=-1)
        tasks = [
            WorkerTask(sweep, [result for result in sweep.run.results if result.case_id in pending_ids], index)
            for sweep, counts in zip(self.sweeps, pending, strict=True)
            if not pending_ids.isdisjoint(counts)
        ]
        tasks = [task for task in tasks if task.pending_results]
        offset = index % max(len(tasks), 1)
        return tasks[offset:] + tasks[:offset]

    def _take_sample(self, baseline: Case, tasks: list[WorkerTask]) -> None:
        # Two workers on one GPU would compete for its memory, which changes the kernels that they choose.
        if baseline.device_type == "CPU" and baseline not in self._serialized_groups:
            try:
                run_in_lockstep(tasks, self.announce)
            except process.WorkerError as error:
                # They may not fit in memory together. Running them serially shows whether a case is at fault.
                self._serialized_groups.add(baseline)
                for task in tasks:
                    task.sweep.run.warnings.append(
                        f"The workers of {baseline.job} ran one at a time, after this error: {error}."
                    )
        for task in tasks:
            sweeps.run_task(task, self.announce)
