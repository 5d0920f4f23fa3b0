"""Compares the stored results at two paths: two runs, a history and a run, or two results of `numerics`."""

from collections.abc import Sequence
from pathlib import Path

from lossscale_bench import metrics as metric_table
from lossscale_bench.analysis import baseline, history, numerics_verdicts, verdicts
from lossscale_bench.analysis.numerics_verdicts import NumericsComparison
from lossscale_bench.analysis.verdicts import Comparison
from lossscale_bench.errors import UsageError
from lossscale_bench.store import labels, reader, studies, text
from lossscale_bench.store.schema import Run

DEFAULT_THRESHOLD = 0.05
_METRICS = (*verdicts.BOTH, "counts", *metric_table.COUNTS)


def compare_paths(
    base: Path, new: Path, threshold: float | None = None, metric: str | None = None, accept: str | None = None
) -> Comparison | NumericsComparison:
    """Does what `lossscale compare` does, and prints nothing.

    Args:
        base: a run, a history of runs, or the result of `numerics`.
        new: a run, or the result of `numerics`.
        threshold: the smallest change that counts. By default, the one at which both runs were sampled, or else 0.05.
        metric: what to judge. By default, all that both sides can be judged by.
        accept: the label or directory name of a history's run, up to which regressions become the baseline.

    Raises:
        UsageError: if an argument is invalid, or a file cannot be read.
    """
    if threshold is not None and not 0 <= threshold < 1:
        raise UsageError(f"threshold must be a fraction below 1, such as 0.05, but is {threshold!r}.")
    is_study = bool(studies.find_study(base) or studies.find_study(new))
    if not is_study and metric not in (None, *_METRICS):
        raise UsageError(f"The metric of a run cannot be {metric!r}. Valid values: {', '.join(_METRICS)}.")
    stored = None if is_study else reader.read_history(base, new)
    if stored:
        return _compare_with_history(stored, new, threshold, metric, accept)
    if accept:
        raise UsageError(f"--accept={accept} needs a history as BASE, but {base} is not a directory of runs.")
    titles = text.escape_surrogates(str(base)), text.escape_surrogates(str(new))
    if is_study:
        threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        return numerics_verdicts.compare_studies(_read_numerics(base), _read_numerics(new), titles, threshold, metric)
    runs = reader.read_run(base), reader.read_run(new)
    labels.assign_default_labels(runs)
    if runs[0].title == runs[1].title:
        runs[0].label, runs[1].label = titles
    return verdicts.compare_runs(*runs, verdicts.choose_metrics(metric, *runs), _choose_threshold(threshold, runs))


def _choose_threshold(requested: float | None, runs: Sequence[Run]) -> float:
    if requested is not None:
        return requested
    stored = {run.pairing.threshold if run.pairing else DEFAULT_THRESHOLD for run in runs}
    return stored.pop() if len(stored) == 1 else DEFAULT_THRESHOLD


def _read_numerics(path: Path) -> studies.Study:
    directory = studies.find_study(path)
    if directory is None:
        raise UsageError(f"A result of numerics can be compared only with another, but {path} holds no study.json.")
    study = studies.read_study(directory)
    if study.command != "numerics":
        raise UsageError(f"{path} holds the results of {study.command}. compare takes those of run and numerics.")
    return study


def _compare_with_history(
    stored: reader.StoredHistory, new_path: Path, threshold: float | None, metric: str | None, accept: str | None
) -> Comparison:
    new = reader.read_run(new_path)
    new_entry = stored.find_entry(new_path, new)
    runs = history.sort_runs([entry.run for entry in stored.entries], "date")
    if new_entry is None:
        new_entry = stored.add_run(new_path, new)
        runs.append(new)
    labels.assign_default_labels(runs)
    order = {id(run): index for index, run in enumerate(runs)}
    new_index = order[id(new_entry.run)]
    # A run is no evidence for itself, and neither are the runs after it.
    runs = runs[: new_index + 1]
    if not verdicts.is_count_metric(metric) and not new.settings.counts_only:
        runs = [run for run in runs if not run.settings.counts_only]
    accepted_index = None
    if accept:
        last_accepted = order[id(stored.find_named_run(accept))]
        accepted_count = sum(order[id(run)] <= last_accepted for run in runs)
        accepted_index = accepted_count - 1 if accepted_count else None
    runs = history.assign_unique_titles(runs)
    comparison = baseline.compare_with_history(
        runs[:-1], runs[-1], verdicts.choose_metrics(metric, *runs), _choose_threshold(threshold, runs), accepted_index
    )
    comparison.read_errors = stored.read_errors
    return comparison
