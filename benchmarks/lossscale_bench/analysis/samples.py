"""One number per process: the unit of every interval and verdict."""

import math
import statistics

from lossscale_bench.analysis import intervals
from lossscale_bench.store.schema import Result, Run, Sample


class Samples:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.results = {result.case_id: result for result in run.results if not result.waiting}
        self._runnable_ids = {result.case_id for result in run.results if result.status == "ok"}

    def get_partner(self, result: Result, implementation: str = "bare") -> Result | None:
        """Returns the case that was interleaved with `result`: an unscaled baseline, or another implementation."""
        partner = result.case and self.results.get(result.case.get_rival(implementation).case_id)
        return partner if partner and partner.status == "ok" else None

    def baseline_can_run(self, result: Result) -> bool:
        return result.case is not None and result.case.get_unscaled().case_id in self._runnable_ids

    def get_logs(self, result: Result, metric: str) -> list[float]:
        return list(self.get_logs_by_process(result, metric).values())

    def get_logs_by_process(self, result: Result, metric: str, implementation: str = "bare") -> dict[int, float]:
        """Returns the log of each process's time, or of its `1 + overhead`: its time over its partner's."""
        if metric == "time":
            return {
                s.process: statistics.fmean(
                    math.log(statistics.median(rounds)) for rounds in s.split_by_build(s.seconds)
                )
                for s in result.samples
                if s.seconds
            }
        return {
            sample.process: statistics.fmean(map(statistics.median, sample.split_by_build(logs)))
            for sample, logs in self._pair_rounds(result, implementation)
        }

    def get_round_logs(self, result: Result, metric: str) -> dict[int, list[list[float]]]:
        """Returns the log of `metric` for each round of each build of each process."""
        if metric == "time":
            return {s.process: s.split_by_build(list(map(math.log, s.seconds))) for s in result.samples if s.seconds}
        return {sample.process: sample.split_by_build(logs) for sample, logs in self._pair_rounds(result, "bare")}

    def _pair_rounds(self, result: Result, implementation: str) -> list[tuple[Sample, list[float]]]:
        partner = self.get_partner(result, implementation)
        partner_seconds = {sample.process: sample.seconds for sample in partner.samples} if partner else {}
        return [
            (sample, [math.log(a / b) for a, b in zip(sample.seconds, partner_seconds[sample.process])])
            for sample in result.samples
            if partner_seconds.get(sample.process)
        ]

    def estimate_ratio(self, result: Result, implementation: str = "bare") -> intervals.Estimate | None:
        """Estimates the time over the partner's. With one process it uses the rounds, so the interval is too narrow."""
        rounds = self._pair_rounds(result, implementation)
        if len(rounds) == 1:
            return intervals.estimate_median(rounds[0][1])
        return (
            intervals.estimate_mean(list(self.get_logs_by_process(result, "overhead", implementation).values()))
            if rounds
            else None
        )
