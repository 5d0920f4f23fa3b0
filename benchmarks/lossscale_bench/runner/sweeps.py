"""Runs a sweep: one worker at a time, each result stored as it arrives."""

import contextlib
import dataclasses
import datetime
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import filelock

import lossscale_bench
from lossscale_bench import cases as axes
from lossscale_bench import protocol
from lossscale_bench.cases import Case
from lossscale_bench.errors import UsageError, find_host_failure
from lossscale_bench.files import write_text
from lossscale_bench.runner import gpus, host, mock_cuda, process
from lossscale_bench.store import run_directory, text
from lossscale_bench.store.schema import IsolatedMeasurement, ModelFiles, Result, Run, Sample, Settings, Software

_REPORT_PREFIX = "TEST_REPORT_FILE_PREFIX"
_DRY_RUN_WARNING = "This is a dry run: a CPU ran these cases with a GPU's plan. Its times say nothing of a GPU's."


def create_run(cases: Sequence[Case], settings: Settings, label: str = "") -> Run:
    results = [
        Result(
            case_id=case.case_id,
            case=case,
            status="unsupported" if case.unsupported else "ok",
            reason=case.unsupported or "",
        )
        for case in cases
    ]
    warnings = [_DRY_RUN_WARNING] if cases[0].rehearsed else []
    if not settings.counts_only:
        warnings += host.find_disturbances(cases[0].device_type)
    return Run(
        label=text.escape_surrogates(label),
        created=datetime.datetime.now(datetime.UTC).replace(microsecond=0),
        lossscale=lossscale_bench.__version__,
        commit=host.get_own_commit(),
        project_commit=host.get_commit_at(Path()),
        host=host.describe_host(settings.stand_in_gpus, cases[0].device_type),
        variables=host.get_recorded_variables(),
        warnings=warnings,
        settings=settings,
        results=results,
    )


@dataclasses.dataclass
class Sweep:
    """A run, where it is stored (nowhere, on hosts other than the chief), and the interpreter that measures it."""

    run: Run
    out: Path | None
    python: str = sys.executable
    report_prefix: str | None = dataclasses.field(default_factory=lambda: os.environ.get(_REPORT_PREFIX))
    overlay: Path | None = None  # Packages that take precedence over that interpreter's own.

    def save(self) -> None:
        if self.out is not None:
            run_directory.save_run(self.run, self.out)

    def check_gpus(self) -> None:
        """Raises `UsageError` if a real GPU that the sweep will use cannot compute."""
        cases = [r.case for r in self.run.results if r.case and r.status == "ok" and r.case.device_type == "GPU"]
        if cases and not self.run.host.stand_in:
            host.check_gpus_compute(max(case.devices // case.hosts for case in cases), self.python)

    def check_report_files_are_new(self) -> None:
        if self.report_prefix is None or self.out is None:
            return
        for result in self.run.results:
            path = Path(f"{self.report_prefix}{axes.BENCHMARK_CLASS}.{result.case_id.replace('/', '__')}")
            if path.exists() and len(result.samples) < self.run.settings.processes:
                raise UsageError(f"{path} exists already. Choose another {_REPORT_PREFIX}.")
            path.parent.mkdir(parents=True, exist_ok=True)


@dataclasses.dataclass
class WorkerTask:
    """The work of one worker: sample number `process` of a group of cases, or with None one case in isolation."""

    sweep: Sweep
    results: list[Result]
    process: int | None

    @property
    def pending_results(self) -> list[Result]:
        def is_pending(result: Result) -> bool:
            if self.process is None:
                return result.alone is None
            return all(sample.process != self.process for sample in result.samples)

        return [result for result in self.results if result.status == "ok" and is_pending(result)]

    @property
    def case(self) -> Case:
        assert self.results[0].case is not None
        return self.results[0].case


def schedule_tasks(sweeps: Sequence[Sweep]) -> list[WorkerTask]:
    """Returns the pending tasks, ordered so that drift favours no sweep and an interrupted run covers every case."""
    tasks: list[WorkerTask] = []
    settings = sweeps[0].run.settings
    results_by_case = [{result.case: result for result in sweep.run.results} for sweep in sweeps]
    groups = axes.group_cases(case for case in results_by_case[0] if case is not None)
    for sample_index in range(settings.processes):
        for group_index, group in enumerate(groups):
            group_tasks = [
                WorkerTask(sweep, [results[case] for case in group], sample_index)
                for sweep, results in zip(sweeps, results_by_case)
            ]
            offset = (sample_index + group_index) % len(group_tasks)
            tasks += group_tasks[offset:] + group_tasks[:offset]
    if settings.memory:
        tasks += [WorkerTask(sweep, [result], None) for sweep in sweeps for result in sweep.run.results]
    # The other hosts take part only in the tasks that span the cluster, and exit after those.
    tasks.sort(key=lambda task: task.case.hosts == 1)
    return [task for task in tasks if task.pending_results and (task.sweep.out is not None or task.case.hosts > 1)]


def run_task(task: WorkerTask, announce: Callable[[str], None]) -> None:
    """Runs workers until each case of `task` has a sample or has failed."""
    while task.pending_results:
        results = {r.case_id: r for r in task.results if r.status == "ok"}
        try:
            with _get_gpu_lock(task):
                list(follow_worker(task, announce))
            if task.pending_results:
                raise process.WorkerError("the worker ended without a result", None, "")
        except process.WorkerError as error:
            if task.case.hosts > 1:
                raise UsageError(
                    f"The sweep across hosts stopped: {error}. Another host's worker may have died. What "
                    "finished is kept."
                ) from error
            for result in [results[error.case_id]] if error.case_id in results else results.values():
                _record_failure(task.sweep, result, error.reason, error.log)


def follow_worker(
    task: WorkerTask, announce: Callable[[str], None], in_lockstep: bool = False
) -> Generator[process.Spawned | process.Blocked]:
    """Runs one worker and stores its results. With `in_lockstep`, yields after spawning it and at each barrier."""
    # After an interruption the finished cases run again too: a sample is paired with its baseline's.
    results = {result.case_id: result for result in task.results if result.status == "ok"}
    for result in results.values():
        result.samples = [sample for sample in result.samples if sample.process != task.process]
    with tempfile.TemporaryDirectory(prefix="lossscale-") as scratch:
        job = _prepare_job(task, list(results.values()), Path(scratch), in_lockstep, announce)
        with contextlib.closing(_start_worker(task, job, in_lockstep)) as events:
            for event in events:
                if isinstance(event, process.Spawned | process.Blocked):
                    yield event
                else:
                    _record_event(task, results, event, announce)


def query_software(sweep: Sweep) -> Software:
    """Returns what a worker would import now."""
    job = protocol.SoftwareJob()
    try:
        events = list(process.stream_events(job, timeout=60, python=sweep.python, overlay=sweep.overlay))
    except process.WorkerError as error:
        raise UsageError(f"TensorFlow did not start: {error}") from error
    return next(Software(**event.software) for event in events if isinstance(event, protocol.SoftwareImported))


def inspect_workloads(
    workloads: Sequence[str], files: ModelFiles | None, policy: str, python: str, timeout: float
) -> dict[str, protocol.WorkloadInspected]:
    """Returns what each of a user's `workloads` provides. Raises `UsageError` if `files` cannot be used.

    A workload that cannot be built is omitted, and its cases will report the error.
    """
    job = protocol.InspectionJob(list(workloads), files.model_dump() if files else None, policy)
    environment = {"TF_CONFIG": None, "CUDA_VISIBLE_DEVICES": ""}
    inspected = {}
    try:
        for event in process.stream_events(job, timeout=timeout, python=python, environment=environment):
            if isinstance(event, protocol.WorkloadInspected):
                inspected[event.workload] = event
    except process.WorkerError as error:
        if files:
            raise UsageError(str(error) if error.is_usage_error else f"Cannot load {files.model}: {error}") from error
        if error.case_id in workloads and (remaining := workloads[workloads.index(error.case_id) + 1 :]):
            inspected |= inspect_workloads(remaining, None, policy, python, timeout)
    return inspected


def _get_gpu_lock(task: WorkerTask) -> contextlib.AbstractContextManager[Any]:
    """Returns the lock that keeps this user's other commands off the real GPUs, or a null context."""
    if task.case.device_type != "GPU" or task.case.hosts > 1 or task.sweep.run.host.stand_in:
        return contextlib.nullcontext()
    return filelock.FileLock(Path(tempfile.gettempdir(), f"lossscale-gpus-{os.getuid()}.lock"))


def _prepare_job(
    task: WorkerTask, results: list[Result], scratch: Path, in_lockstep: bool, announce: Callable[[str], None]
) -> protocol.CaseJob:
    """Returns the job for `results`. If their counts need a worker of their own, it runs that worker first."""
    sweep = task.sweep
    settings = sweep.run.settings
    cases = [result.case for result in results if result.case]
    saved = settings.files.model_dump() if settings.files else None
    if task.process is None:
        return protocol.IsolatedJob(cases, saved)
    on_gpu = task.case.device_type == "GPU"
    on_real_gpu = on_gpu and not settings.stand_in_gpus  # There the timing worker measures memory.
    compares_policies = len({result.case.policy for result in sweep.run.results if result.case}) > 1
    measure_memory = bool(settings.stand_in_gpus or compares_policies) and not on_real_gpu and task.case.hosts == 1
    counting_job = protocol.CountingJob(cases, saved, str(scratch / "counted"), measure_memory)
    if settings.counts_only:
        return counting_job
    is_first_sample = not all(result.samples for result in results)
    # Counting needs autotuning off on a GPU, and measuring memory needs another allocator on a CPU.
    counts_separately = is_first_sample and (on_gpu or measure_memory)
    counts_here = is_first_sample and not counts_separately
    # Dumping XLA's programs slows the first step, and scalars have no large array to copy.
    needs_programs = task.case.workload != "scalars" or task.case.whole_step_in_xla
    profiled = results if settings.profile and is_first_sample and sweep.out else []
    return protocol.TimingJob(
        cases,
        saved,
        process=task.process,
        rounds=settings.rounds,
        seconds=settings.seconds,
        builds=settings.builds or 1,
        # To time first steps, a GPU builds each case twice, and workers in lockstep build one after the other.
        time_first_steps=is_first_sample or not (in_lockstep or on_gpu),
        count_operations=counts_here,
        dump_directory=str(scratch / "timed") if counts_here and needs_programs else None,
        counted=_run_counting_job(task, counting_job, announce) if counts_separately else {},
        earlier_medians={
            result.case_id: [statistics.median(sample.seconds) for sample in result.samples if sample.seconds]
            for result in results
        },
        profile={r.case_id: f"{sweep.out}/profile/{run_directory.make_slug(r.case_id)}" for r in profiled},
    )


def _run_counting_job(
    task: WorkerTask, job: protocol.CountingJob, announce: Callable[[str], None]
) -> dict[str, protocol.Fields]:
    """Returns each case's sample fields but `seconds`. A case's own failure is reported by the worker that times it."""
    counted = {}
    with contextlib.closing(_start_worker(task, job)) as events:
        for event in events:
            match event:
                case protocol.Started():
                    announce(event.name or task.case.job)
                case protocol.CaseFailed() if find_host_failure(event.reason):
                    raise process.WorkerError(event.reason, event.case_id, event.log)
                case protocol.SampleMeasured():
                    counted[event.case_id] = {key: value for key, value in event.sample.items() if key != "seconds"}
    return counted


def _start_worker(task: WorkerTask, job: protocol.CaseJob, in_lockstep: bool = False) -> Generator[protocol.Event]:
    sweep = task.sweep
    settings = sweep.run.settings
    # TensorFlow raises if a benchmark's file exists, so the last worker reports for all.
    is_last = task.process == settings.processes - 1
    environment = {_REPORT_PREFIX: sweep.report_prefix if is_last and sweep.out else None}
    if task.case.hosts == 1:
        environment["TF_CONFIG"] = None
    if task.case.rehearsed:
        environment["LOSSSCALE_PLAN_DEVICE"] = "GPU"
    if settings.stand_in_gpus:
        environment |= mock_cuda.get_environment(settings.stand_in_gpus, sweep.python)
    elif isinstance(job, protocol.CountingJob) and task.case.device_type == "GPU":
        environment |= gpus.get_no_autotune_variables()
    elif isinstance(job, protocol.CountingJob) and job.measure_memory:
        environment["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The allocator that keeps statistics, as on a GPU.
    if isinstance(job, protocol.CountingJob | protocol.TimingJob) and job.dump_directory:
        xla_flags = environment.get("XLA_FLAGS") or os.environ.get("XLA_FLAGS", "")
        environment["XLA_FLAGS"] = f'{xla_flags} --xla_dump_to="{job.dump_directory}" --xla_dump_hlo_as_proto'.strip()
    return process.stream_events(
        job,
        timeout=settings.timeout,
        python=sweep.python,
        environment=environment,
        overlay=sweep.overlay,
        in_lockstep=in_lockstep,
    )


def _record_event(
    task: WorkerTask, results: dict[str, Result], event: protocol.Event, announce: Callable[[str], None]
) -> None:
    run = task.sweep.run
    match event:
        case protocol.Started():
            announce(event.name or task.case.job)
            return
        case protocol.SoftwareImported():
            software = Software(**event.software)
            if run.software and (changes := run.software.list_changes(software)):
                raise UsageError(f"The software changed during the run: {'; '.join(changes)}. What finished is kept.")
            run.software = software
        case protocol.WorkloadDescribed():
            run.workloads[event.job] = event.note
            run.what_ran |= event.what_ran
        case protocol.SampleMeasured():
            results[event.case_id].samples.append(Sample(process=task.process or 0, **event.sample))
        case protocol.IsolatedMeasured():
            results[event.case_id].alone = IsolatedMeasurement(**event.measurement)
        case protocol.CaseUnsupported():
            results[event.case_id].status = "unsupported"
            results[event.case_id].reason = event.reason
        case protocol.CaseFailed():
            _record_failure(task.sweep, results[event.case_id], event.reason, event.log)
        case _:
            return
    task.sweep.save()


def _record_failure(sweep: Sweep, result: Result, reason: str, log: str) -> None:
    result.status = "failed"
    result.reason = text.escape_surrogates(reason)
    sweep.save()
    if sweep.out is not None:
        write_text(sweep.out / "logs" / f"{run_directory.make_slug(result.case_id)}.log", log)
