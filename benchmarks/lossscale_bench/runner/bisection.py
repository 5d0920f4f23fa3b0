"""The search of `bisect`. Each commit is compared with GOOD, in a directory named after the commit.

Those samples are the only state: a resumed search starts over, and repeats the decided trials without measuring.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from lossscale_bench.analysis import verdicts
from lossscale_bench.analysis.trial import Trial
from lossscale_bench.cases import Case
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import commits, gating, resuming
from lossscale_bench.runner import sweeps as runner
from lossscale_bench.runner.installers import InstallError
from lossscale_bench.store import reader, run_directory
from lossscale_bench.store.schema import Settings


@dataclasses.dataclass
class BisectConfig:
    cases: list[Case]
    settings: Settings
    metric: str
    threshold: float

    @classmethod
    def from_directory(cls, output_directory: Path, good: str, bad: str) -> Self:
        """Returns the configuration of the stored search between the commits `good` and `bad`."""
        directory = output_directory / bad[:12]
        if not (directory / run_directory.RUN_FILE).exists():
            raise UsageError(
                f"{output_directory} holds no search that ends at {bad[:12]}. Give the same --out, GOOD and BAD."
            )
        if (stored_good := reader.read_run(directory / "good").label) != good[:12]:
            raise UsageError(f"The search in {output_directory} began with GOOD at {stored_good}, not {good[:12]}.")
        run = reader.read_run(directory)
        cases = [result.case for result in run.results if result.case]
        if run.pairing:
            return cls(cases, run.settings, run.pairing.metric, run.pairing.threshold)
        return cls(cases, run.settings, "counts", 0.0)


class BisectResult(NamedTuple):
    exit_status: int
    answer: str
    notes: list[str]  # What limits the answer.
    first_slow: Trial | None = None


class Callbacks(NamedTuple):
    """What the search needs from the command.

    Attributes:
        measure: samples GOOD's sweep and a commit's, for a metric and a threshold. Returns how to continue if it runs
            out of budget, or else "".
        announce: is called with each trial and False when it starts, and with True when it ends.
        describe_unknown: returns why a comparison, or one of its cases, has no verdict.
    """

    measure: Callable[[list[runner.Sweep], str, float], str]
    announce: Callable[[Trial, bool], None]
    describe_unknown: Callable[[verdicts.Comparison, verdicts.Verdict | None], str]


class Bisection:
    def __init__(
        self,
        config: BisectConfig,
        repository: commits.Repository,
        endpoints: tuple[str, str],
        output_directory: Path,
        callbacks: Callbacks,
    ) -> None:
        self._config = dataclasses.replace(config)
        self._repository = repository
        self._good, self._bad = endpoints
        self._output_directory = output_directory
        self._callbacks = callbacks
        self._judges_counts = verdicts.is_count_metric(config.metric)
        self._regressed_ids: set[str] = set()  # The cases that are slower at BAD.
        self._smallest_ratio = 1.0  # Among those cases, at the last slow commit.
        self.trials: dict[str, Trial] = {}
        try:
            self.endpoint_sweeps = self._prepare_sweeps(self._bad)
        except InstallError as error:
            raise UsageError(f"GOOD and BAD must both install, but {error}") from error

    def find_first_slow_commit(self) -> BisectResult:
        config = self._config
        config.settings = self.endpoint_sweeps[1].run.settings  # A resumed search may have more processes.
        last_trial = self._run_trial(self._bad, config.threshold)
        if last_trial.is_slow is False:
            return BisectResult(2, "There is nothing to find: BAD is not slower than GOOD in these cases.", [])
        if not last_trial.is_slow:
            status = 3 if last_trial.case and last_trial.case.samples_needed else 2
            return BisectResult(status, f"It is not known whether BAD is slower than GOOD. {last_trial.note}", [])
        needed = [case for case in config.cases if case.case_id in self._regressed_ids]
        if config.metric == "overhead":
            needed += [case.get_unscaled() for case in needed]
        config.cases = [case for case in config.cases if case in needed]
        search, notes = self._search_commits()
        first_slow = self.trials[search.slow]
        if search.undecided:
            notes.append("The commits just before the first slow one cannot be judged, so any may be the cause.")
            candidates = " ".join([*search.undecided, search.slow])
            return BisectResult(3, f"The first slow commit is one of {candidates}", notes, first_slow)
        return BisectResult(0, f"The first slow commit is {search.slow}", notes, first_slow)

    def _search_commits(self) -> tuple[commits.SearchResult, list[str]]:
        """Returns the result of the last search, and notes on what it leaves open."""
        threshold = self._config.threshold
        bad = self._bad
        notes = []
        while True:
            # A threshold at half of the slowdown needs the fewest samples to tell none from all of it.
            coarse_threshold = max(threshold, math.sqrt(self._smallest_ratio) - 1)
            is_slow = functools.partial(self._is_slow, threshold=coarse_threshold)
            search = commits.search_commits(self._repository, self._good, bad, is_slow)
            # A smaller slowdown may have come first, so the last good commits are tested at the real threshold.
            last_good = [commit for commit in self._repository.filter_newest(search.good) if commit != self._good]
            retrials = [self._run_trial(commit, threshold) for commit in last_good if coarse_threshold > threshold]
            if not (earlier := [trial.commit for trial in retrials if trial.is_slow]):
                break
            notes.append(f"The step slowed again later, at {search.slow[:12]} or just before.")
            bad = earlier[0]
        for trial in retrials:
            if trial.is_slow is None:
                trial.is_slow = False
                notes.append(f"An earlier slowdown of under {coarse_threshold:.0%} is not ruled out. {trial.note}")
        return search, notes

    def _is_slow(self, commit: str, threshold: float) -> bool | None:
        return self._run_trial(commit, threshold).is_slow

    def _prepare_sweeps(self, commit: str) -> list[runner.Sweep]:
        """Returns GOOD's sweep and the commit's, from the output directory if they are stored there."""
        config = self._config
        directory = self._output_directory / commit[:12]
        overlays = [self._repository.install_commit(each, self._good) for each in (self._good, commit)]
        is_stored = (directory / run_directory.RUN_FILE).exists()
        template = None if is_stored else runner.create_run(config.cases, config.settings)
        sweeps = []
        for each, path, overlay in zip((self._good, commit), (directory / "good", directory), overlays, strict=True):
            if template:
                run = template.model_copy(update={"label": each[:12], "project_commit": each[:12]}, deep=True)
            else:
                run = reader.read_run(path)
                resuming.reset_host_failures(run)
            sweeps.append(runner.Sweep(run, path, report_prefix=None, overlay=overlay))
        if template and not self._judges_counts:
            gating.pair_sweeps(sweeps, (config.metric,), config.threshold)
        elif template and commit != self._bad:  # GOOD's counts are known.
            good_run = self.endpoint_sweeps[0].run
            results = [result for result in good_run.results if result.case in config.cases]
            sweeps[0].run = good_run.model_copy(update={"results": results})
        return sweeps

    def _run_trial(self, commit: str, threshold: float) -> Trial:
        trial = Trial(commit, self._repository.get_subject(commit), self._config.metric)
        self.trials[commit] = trial
        self._callbacks.announce(trial, False)
        try:
            sweeps = self.endpoint_sweeps if commit == self._bad else self._prepare_sweeps(commit)
            self._judge_trial(trial, sweeps, threshold)
        except InstallError as error:
            trial.note = str(error)
        self._callbacks.announce(trial, True)
        return trial

    def _judge_trial(self, trial: Trial, sweeps: list[runner.Sweep], threshold: float) -> None:
        trial.note = self._callbacks.measure(sweeps, trial.metric, threshold)
        comparison = verdicts.compare_runs(sweeps[0].run, sweeps[1].run, (trial.metric,), threshold)
        cases = [case for case in comparison.cases if case.case_id in self._regressed_ids or trial.commit == self._bad]
        if regressed := [case for case in cases if case.verdict == "regression"]:
            trial.is_slow = True
            trial.case = regressed[0]
            trial.regressions = [(case.case_id, comparison.base, comparison.new) for case in regressed]
            self._regressed_ids = self._regressed_ids or {case.case_id for case in regressed}
            if not self._judges_counts:
                self._smallest_ratio = min(getattr(case, trial.metric).ratio for case in regressed)
        elif unknown := [case for case in cases if case.verdict in ("inconclusive", "failed", "new", "missing")]:
            trial.case = min(unknown, key=lambda case: case.samples_needed is None)
            trial.note = trial.note or self._callbacks.describe_unknown(comparison, trial.case)
        elif judged := [case for case in cases if case.samples]:
            trial.is_slow = False
            trial.case = judged[0]
        else:
            trial.note = self._callbacks.describe_unknown(comparison, None)
