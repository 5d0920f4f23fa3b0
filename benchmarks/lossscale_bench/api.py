"""The functions that load and compare stored results, for notebooks. None of them imports TensorFlow."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from lossscale_bench.store.schema import Run

# Workers import this package in environments without pandas or pydantic, so each function imports what it needs.

PathLike = str | os.PathLike[str]


def _read_runs(paths: tuple[PathLike, ...]) -> list["Run"]:
    from lossscale_bench.analysis import history
    from lossscale_bench.store import reader

    if not paths:
        raise TypeError("At least one path is required: a run's directory, its run.json, or a directory of runs.")
    runs = [run for path in paths for run in reader.read_runs(Path(path).expanduser())]
    return history.assign_unique_titles(runs)


def load_summary(*paths: PathLike) -> "pd.DataFrame":
    """Returns the table of summary.csv, with a row for each case and run.

    Args:
        *paths: run directories, run.json files, directories of runs, or other tools' files. The column `release`
            tells the runs apart.

    Raises:
        UsageError: if a path cannot be read.
    """
    from lossscale_bench.analysis import summary

    return summary.build_summary(_read_runs(paths))


def load_samples(*paths: PathLike) -> "pd.DataFrame":
    """Returns a row for each case and process, with its `step_seconds` and `overhead`. See `load_summary`."""
    from lossscale_bench.analysis import summary

    return summary.build_sample_frame(_read_runs(paths))


def load_breakdown(*paths: PathLike) -> "pd.DataFrame":
    """Returns the table of breakdown.csv: each case's operations and kernels by function. See `load_summary`."""
    from lossscale_bench.analysis import breakdown

    return breakdown.build_frame(_read_runs(paths))


def compare_runs(base: PathLike, new: PathLike, threshold: float = 0.05, metric: str | None = None) -> "pd.DataFrame":
    """Returns the verdicts of `lossscale compare`, with a row for each case.

    Args:
        base: a run, or a directory of runs.
        new: a run.
        threshold: the smallest change of a time that counts, as a fraction.
        metric: "overhead", "time", "counts", or the name of one count. By default, all that both runs can be judged by.

    Raises:
        UsageError: if a path cannot be read, or an argument is invalid.
    """
    from lossscale_bench.analysis import gate
    from lossscale_bench.report import comparison_data

    comparison = gate.compare_paths(Path(base).expanduser(), Path(new).expanduser(), threshold, metric)
    return comparison_data.build_frame(comparison)
