"""Runs made from given timings, and the command line as a function."""

import dataclasses
import datetime
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd

from lossscale_bench.cases import Case
from lossscale_bench.cli import main
from lossscale_bench.store import run_directory
from lossscale_bench.store.schema import Host, Result, Run, Sample, Settings, Software

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/bench/stored"
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"}  # For the command as a process.
BARE = Case("scalars", "keras_adam", "optimizer", "tf_function", "none", "bare", "CPU", 1)
COMPILED = BARE.get_unscaled("compiled")
OURS = dataclasses.replace(BARE, loss_scaling="dynamic", implementation="lossscale")
STOCK = dataclasses.replace(OURS, implementation="stock")
PROCESS_FACTORS = np.array([0.99, 0.995, 1, 1.005, 1.01])  # Factors for five processes.


def make_date(day):
    return datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(day)


def make_run(times, tensorflow="2.22.0", cpu="Test CPU", day=1, label=""):
    """`times` maps each case to its seconds in each process, or to the reason why it failed."""
    results = [
        Result(case_id=case.case_id, case=case, status="failed", reason=seconds)
        if isinstance(seconds, str)
        else Result(
            case_id=case.case_id,
            case=case,
            samples=[Sample(process=i, seconds=np.atleast_1d(s).tolist()) for i, s in enumerate(seconds)],
        )
        for case, seconds in times.items()
    ]
    return Run(
        label=label,
        created=make_date(day),
        host=Host(cpu=cpu, cores=2),
        software=Software(python="3.11", tensorflow=tensorflow, keras="3.16.0"),
        settings=Settings(processes=max(len(result.samples) for result in results)),
        results=results,
    )


def make_typical_times(ours=0.9, machine=1.0, **options):
    times = {
        BARE: np.ones(5),
        COMPILED: 0.8 * PROCESS_FACTORS,
        OURS: ours * PROCESS_FACTORS,
        STOCK: 1.5 * PROCESS_FACTORS,
    }
    return make_run({case: seconds * machine / 100 for case, seconds in times.items()}, **options)


def make_counted_run(counts_by_case, **options):
    run = make_run({case: [1] for case in counts_by_case}, **options)
    run.settings.counts_only = True
    for result, counts in zip(run.results, counts_by_case.values()):
        result.samples[0].costs = counts
        result.samples[0].seconds = []
    return run


def save_run_to(run, path):
    run_directory.save_run(run, path)
    return path


def write_google_benchmark(path, times, unit="ns", context=None, **fields):
    """`times` maps each benchmark's name to the time of each repetition. `fields` are added to every row."""
    rows = [
        {"name": name, "real_time": time, "cpu_time": time, "time_unit": unit, **fields}
        for name, repetitions in times.items()
        for time in repetitions
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"context": {"num_cpus": 2, **(context or {})}, "benchmarks": rows}, indent=1))
    return path


def write_history(path, levels, noise=0.01, days=0.0, processes=5, seed=0):
    """Writes a nightly run for each of `levels`, the factors of lossscale's time. Returns the runs' directories."""
    generator = np.random.default_rng(seed)
    directories = []
    for day, level in enumerate(levels, 1):
        bare, ours = (1e-4 * generator.lognormal(generator.normal(0, days), noise, processes) for _ in range(2))
        run = make_run({BARE: bare, OURS: level * ours}, day=day, label=f"night-{day}")
        run.project_commit = f"c{day:03}"
        directories.append(save_run_to(run, path / run.label))
    return directories


def run_cli(*arguments):
    return main.run_command([str(argument) for argument in arguments])


def read_summary(output_directory):
    return pd.read_csv(output_directory / "summary.csv")
