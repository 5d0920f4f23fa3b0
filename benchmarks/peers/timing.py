"""Interleaved timing of several implementations of one step. It needs only the standard library."""

import random
import time
from collections.abc import Callable, Mapping

RunSteps = Callable[[int], object]  # Runs this many steps, and returns when the device has finished them.

ROUND_COUNT = 15
_SECONDS_PER_ROUND = 0.08


def measure_step_seconds(run_steps: RunSteps, step_count: int) -> float:
    start = time.perf_counter()
    run_steps(step_count)
    return (time.perf_counter() - start) / step_count


def measure_interleaved(runners: Mapping[str, RunSteps]) -> dict[str, list[float]]:
    """Returns the seconds per step of each runner in each round. Each round takes them in a new random order."""
    step_count = max(3, round(_SECONDS_PER_ROUND / measure_step_seconds(runners["bare"], 5)))
    samples: dict[str, list[float]] = {name: [] for name in runners}
    generator = random.Random(0)
    for _ in range(ROUND_COUNT):
        for name in generator.sample(list(runners), len(runners)):
            samples[name].append(measure_step_seconds(runners[name], step_count))
    return samples
