"""Interleaved timing of several cases. It does not import TensorFlow, so it is tested with a fake clock."""

import dataclasses
import math
import random
import time
from collections.abc import Callable, Mapping

# The time that one case runs in one round: well above the clock's cost, and short enough that drift affects all alike.
BATCH_SECONDS = 0.05
# A shared CPU's speed varies by a fifth within that time, so there a round is split into interleaved slices.
SLICES = 10
MIN_ROUNDS = 5

RunSteps = Callable[[int], None]


@dataclasses.dataclass
class Timing:
    steps_per_round: int = 1
    warmup_seconds: float = 0.0
    cpu_seconds: float = 0.0  # Per step, over all threads.
    seconds: list[float] = dataclasses.field(default_factory=list)  # Per step, one for each round.


@dataclasses.dataclass
class Timer:
    """Times cases in rounds, each of which runs every case once, in random order.

    Attributes:
        announce: is called with a case's name before it runs.
        agree: returns the same value on all hosts, so that they take the same branches.
        wait_at_barrier: lets the workers of other releases run their slice, and returns the maximum of all values.
    """

    rounds: int
    budget_seconds: float
    shuffler: random.Random
    announce: Callable[[str], None] = lambda name: None
    agree: Callable[[float], float] = lambda value: value
    clock: Callable[[], float] = time.perf_counter
    wait_at_barrier: Callable[[float], float] = lambda value: value
    slices: int = 1

    def time_steps(self, run_steps: RunSteps, step_count: int) -> float:
        start = self.clock()
        run_steps(step_count)
        return self.clock() - start

    def measure_interleaved(
        self, cases: Mapping[str, RunSteps], earlier: Mapping[str, Timing] | None = None, builds: int = 1
    ) -> dict[str, Timing]:
        """Times one of `builds`, with its fraction of the rounds and the budget. It extends the `earlier` timings."""
        order = sorted(cases)
        batch_seconds = BATCH_SECONDS
        if self.slices > 1:  # A small budget shortens the rounds before it reduces their number.
            affordable_seconds = self.budget_seconds / self.rounds / max(len(cases), 1)
            batch_seconds = min(max(affordable_seconds, BATCH_SECONDS / 2), BATCH_SECONDS)
        timings = {}
        for name in order:
            self.announce(name)
            timings[name] = (earlier or {}).get(name, self._warm_up(cases[name], batch_seconds))
        elapsed = 0.0
        for round_index in range(self.rounds // builds):
            if round_index >= MIN_ROUNDS and self.agree(self.wait_at_barrier(elapsed)) >= self.budget_seconds / builds:
                break
            elapsed += self._run_round(cases, timings, order)
        return timings

    def _warm_up(self, run_steps: RunSteps, batch_seconds: float) -> Timing:
        """Doubles the step count until it takes `batch_seconds`, and derives the steps per round from the last."""
        step_count = 1
        total_seconds = 0.0
        while True:
            seconds = self.agree(self.time_steps(run_steps, step_count))
            total_seconds += seconds
            if seconds >= batch_seconds:
                return Timing(math.ceil(batch_seconds * step_count / seconds), total_seconds)
            step_count *= 2

    def _run_round(self, cases: Mapping[str, RunSteps], timings: dict[str, Timing], order: list[str]) -> float:
        """Appends one time to each case's. It is a mean, so it includes a cost that only every tenth step pays."""
        elapsed = 0.0
        wall_seconds = dict.fromkeys(order, 0.0)
        cpu_seconds = dict.fromkeys(order, 0.0)
        for index in range(self.slices):
            self.wait_at_barrier(0.0)
            start = self.clock()
            self.shuffler.shuffle(order)
            for name in order:
                total_steps = timings[name].steps_per_round
                step_count = total_steps * (index + 1) // self.slices - total_steps * index // self.slices
                if not step_count:
                    continue
                self.announce(name)
                if 1 < self.slices < total_steps:
                    # Untimed steps warm the caches. Their count varies, or a periodic cost could always fall here.
                    cases[name](self.shuffler.choice((1, 1, 1, 2)))
                cpu_seconds[name] -= time.process_time()
                wall_seconds[name] += self.time_steps(cases[name], step_count)
                cpu_seconds[name] += time.process_time()
            elapsed += self.clock() - start
        for name, timing in timings.items():
            timing.seconds.append(wall_seconds[name] / timing.steps_per_round)
            cpu_seconds_per_step = cpu_seconds[name] / timing.steps_per_round
            timing.cpu_seconds += (cpu_seconds_per_step - timing.cpu_seconds) / len(timing.seconds)
        return elapsed
