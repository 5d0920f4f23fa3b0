"""Simulates the error rates of `compare HISTORY NEW`: `tools/bazel run //benchmarks:gate_errors`.

A case is a bare step and a scaled one, which gives three series: two times and an overhead. Each step has noise of its
own, between processes and between days, so the overhead is the noisiest series.
"""

import dataclasses
import sys
from collections import Counter

import numpy as np

from lossscale_bench.analysis import accepted_level, outcome
from lossscale_bench.analysis.verdicts import VerdictKind
from lossscale_bench.report.formats import render
from lossscale_bench.report.page import Table

ERROR_TRIAL_COUNT = 2000
DETECTION_TRIAL_COUNT = 500


@dataclasses.dataclass(frozen=True)
class SimulationConfig:
    run_count: int = 20  # The earlier runs.
    day_deviation: float = 0.02
    process_deviation: float = 0.08
    process_count: int = 8
    threshold: float = 0.2
    slow_run_count: int = 1  # How many of the last runs have the slowdown, including the one that is judged.
    time_only: bool = False  # One series, as in another tool's files.

    def simulate_exit_status(self, generator: np.random.Generator, slowdown: float) -> int:
        shape = (2, self.run_count + 1)
        days = generator.normal(0, self.day_deviation, (*shape, 1))
        bare, scaled = days + generator.normal(0, self.process_deviation, (*shape, self.process_count))
        scaled[-self.slow_run_count :] += np.log1p(slowdown)
        all_series = [scaled] if self.time_only else [scaled, scaled - bare, bare]
        status = outcome.PASSED
        for series in all_series:
            verdict = accepted_level.judge_latest_run(series.tolist(), self.threshold, len(all_series)).verdict
            if verdict == VerdictKind.REGRESSION:
                return outcome.FAILED
            if verdict == VerdictKind.INCONCLUSIVE:
                status = outcome.UNDECIDED
        return status

    def simulate_rates(self, slowdown: float, trial_count: int) -> dict[int, float]:
        """Returns the fraction of trials with each exit status."""
        generator = np.random.default_rng(0)
        counts = Counter(self.simulate_exit_status(generator, slowdown) for _ in range(trial_count))
        return {status: counts[status] / trial_count for status in outcome.ExitStatus}


def build_row(config: SimulationConfig) -> list[str]:
    unchanged = config.simulate_rates(0, ERROR_TRIAL_COUNT)
    strict = dataclasses.replace(config, threshold=0.05).simulate_rates(0, ERROR_TRIAL_COUNT)
    # One series is the worst case, since with three a false pass needs both the time and the overhead to pass.
    at_threshold = dataclasses.replace(config, time_only=True).simulate_rates(config.threshold, ERROR_TRIAL_COUNT)
    return [
        f"{config.day_deviation:.0%}, {config.process_deviation:.0%}",
        str(config.run_count),
        f"{unchanged[outcome.FAILED]:.2%}",
        f"{strict[outcome.FAILED]:.2%}",
        f"{at_threshold[outcome.PASSED]:.2%}",
        f"{unchanged[outcome.PASSED]:.0%}",
        *(f"{config.simulate_rates(slowdown, DETECTION_TRIAL_COUNT)[outcome.FAILED]:.0%}" for slowdown in (0.4, 1, 2)),
    ]


def main() -> None:
    headers = ["Noise: days, processes", "Earlier runs", "Unchanged exits 1", "The same at a threshold of 5%"]
    headers += ["+20% exits 0", "Unchanged exits 0", "+40% exits 1", "+100% exits 1", "+200% exits 1"]
    table = Table(headers, [])
    for day_deviation, process_deviation in ((0.05, 0.01), (0.02, 0.08)):
        for run_count in (1, 2, 3, 8, 20):
            table.rows.append(build_row(SimulationConfig(run_count, day_deviation, process_deviation)))
            print(*table.rows[-1], sep=" | ", file=sys.stderr)
    print(render.render_markdown_table(table, escape=False))


if __name__ == "__main__":
    main()
