"""Runs the workers of `parity` and `numerics`, and stores each result as it arrives."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lossscale_bench
from lossscale_bench import protocol
from lossscale_bench.cases import DEFAULT_POLICY, Case
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import host, process, resuming, sweeps
from lossscale_bench.store import reader, run_directory, studies, text
from lossscale_bench.store.schema import ModelFiles, Settings, Software
from lossscale_bench.store.studies import Study, Trace, Training

UpdateProgress = Callable[[str, float], None]

# glibc would return each step's tensors to the kernel, and spend a quarter of the time on page faults.
_KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**28),
}
# oneDNN, the default on recent x86 CPUs, gives the convolution of an empty shard its input's shape.
_NO_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "0"}
_TIMING = {"rounds": 30, "seconds": 3}


def create_study(command: str, flags: dict[str, Any], job: dict[str, Any], notes: list[str]) -> Study:
    fields = {"command": command, "flags": flags, "job": job, "notes": notes, "lossscale": lossscale_bench.__version__}
    created = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    return Study.model_validate({**fields, "created": created, "host": host.describe_host(None, job["device_type"])})


def check_same_host(study: Study, directory: Path) -> None:
    if (current := host.describe_host(None, study.job["device_type"]).summary) != study.host.summary:
        raise UsageError(
            f"{directory} cannot be resumed, since the hardware was {study.host.summary} and is {current}."
        )


def count_remaining_runs(study: Study) -> float:
    """Reworker_tasks the total of the progress bar, in training runs."""
    job = study.job
    if study.command == "parity":
        return float(len(job["tasks"]) * (2 * len(job["counts"]) - 1) - len(study.traces))
    tasks = (len(job["tasks"]) or 1) - sum(entry["finished"] for entry in study.advice.values())
    completed = [run for run in study.trainings if not run.trial and not study.advice.get(run.task, {}).get("finished")]
    timings = job["processes"] * len(job["settings"]) / 2 if job["saved"] else 0
    return float(tasks * (job["seeds"] * len(job["settings"]) + job["advice_runs"]) - len(completed) + timings)


def run_parity(study: Study, directory: Path, timeout: float, update_progress: UpdateProgress) -> None:
    (directory / studies.TRACES).mkdir(exist_ok=True)
    _check_gpus(study, max(study.job["counts"]))
    for count in study.job["counts"]:
        completed = [[trace.task, trace.reduction] for trace in study.traces if trace.devices == count]
        if len(completed) < len(study.job["tasks"]) * min(count, 2):
            job = protocol.ParityJob(
                tasks=study.job["tasks"],
                device_type=study.job["device_type"],
                device_count=count,
                device_counts=study.job["counts"],
                dtype_policy=study.job["dtype_policy"],
                steps=study.job["steps"],
                trace_directory=str(directory / studies.TRACES),
                completed=completed,
                saved=study.job.get("saved"),
            )
            _run_worker(study, directory, job, timeout, _NO_ONEDNN, update_progress)


def run_numerics(study: Study, directory: Path, timeout: float, update_progress: UpdateProgress) -> None:
    _check_gpus(study, 1)
    finished = [task for task, entry in study.advice.items() if entry["finished"]]
    if len(finished) < (len(study.job["tasks"]) or 1):
        job = protocol.NumericsJob(
            tasks=study.job["tasks"],
            saved=study.job["saved"],
            device_type=study.job["device_type"],
            seeds=study.job["seeds"],
            steps=study.job["steps"],
            settings=study.job["settings"],
            advice_runs=study.job["advice_runs"],
            completed=[training.model_dump() for training in study.trainings],
            finished_tasks=finished,
        )
        _run_worker(study, directory, job, timeout, _KEEP_MEMORY, update_progress)
    if study.job["saved"]:
        _time_policies(study, directory / studies.SPEED, timeout, update_progress)


def _check_gpus(study: Study, count: int) -> None:
    if study.job["device_type"] == "GPU":
        host.check_gpus_compute(count)


def _run_worker(
    study: Study,
    directory: Path,
    job: protocol.Job,
    timeout: float,
    environment: Mapping[str, str],
    update_progress: UpdateProgress,
) -> None:
    current_name = ""
    for event in process.stream_events(job, timeout=timeout, environment={"TF_CONFIG": None, **environment}):
        match event:
            case protocol.SoftwareImported():
                software = Software(**event.software)
                if study.software and (changes := study.software.list_changes(software)):
                    raise UsageError(f"The study cannot continue, since {'; '.join(changes)}. What finished is kept.")
                study.software = software
            case protocol.Started():
                current_name = event.name or ""
                update_progress(current_name, 0)
            case protocol.Progress():
                update_progress(current_name, event.advance)
            case protocol.AdviceUpdated():
                study.advice[event.task] = event.advice
                studies.save_study(study, directory)
            case protocol.TraceRecorded():
                study.traces.append(Trace(**event.trace))
                studies.save_study(study, directory)
                update_progress(current_name, 1)
            case protocol.TrainingFinished():
                study.trainings.append(Training(**event.training))
                studies.save_study(study, directory)
                if not study.trainings[-1].trial:
                    update_progress(current_name, 1)


def _time_policies(study: Study, directory: Path, timeout: float, update_progress: UpdateProgress) -> None:
    """Times the saved model's own step in each policy, with the advised scale and float32 layers."""
    job = study.job
    (recipes,) = [entry["recipes"] for entry in study.advice.values()]
    if (directory / run_directory.RUN_FILE).exists():
        run = reader.read_run(directory)
        resuming.reset_host_failures(run)
    else:
        files = ModelFiles(**job["saved"] | {"keep_float32": recipes[DEFAULT_POLICY]["keep_float32"]})
        name = text.escape_surrogates(Path(files.model).name)
        bare = Case(name, "own", "optimizer", "fit", "none", "bare", job["device_type"], 1)
        cases = [
            dataclasses.replace(bare, policy=policy)
            if recipe["loss_scaling"] == "none"
            else dataclasses.replace(
                bare, policy=policy, loss_scaling=recipe["loss_scaling"], implementation="lossscale"
            )
            for policy, recipe in recipes.items()
        ]
        run = sweeps.create_run(
            cases, Settings.model_validate({**_TIMING, "processes": job["processes"], "files": files})
        )
    run.settings.timeout = timeout
    sweep = sweeps.Sweep(run, directory, report_prefix=None)
    worker_tasks = sweeps.schedule_tasks([sweep])
    for worker_task in worker_tasks:
        sweeps.run_task(worker_task, lambda case_id: update_progress(f"timing {case_id}", 0))
        update_progress("timing the policies", job["processes"] * len(job["settings"]) / 2 / len(worker_tasks))
