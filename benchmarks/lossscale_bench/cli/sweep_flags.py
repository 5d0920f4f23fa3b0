"""What `run` and `releases` share: the sweep's flags, and running it with a progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from absl import flags

from lossscale_bench import cases as axes
from lossscale_bench.cases import Case
from lossscale_bench.cli import common, model_files, selection
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.runner.sweeps import Sweep
    from lossscale_bench.store.schema import Settings

_SELECTION_FLAGS = (
    *(axis.name for axis in axes.AXES),
    "model",
    "devices",
    "device_type",
    "size",
    "batch_size",
    "benchmark_filter",
    "quick",
    "stand_in_gpus",
    "rehearse_gpus",
)
# A sweep with more groups of cases than this takes fewer samples by default.
_MAX_NARROW_GROUP_COUNT = 6
_WIDE_SWEEP_PROCESSES = 3
_QUICK_DEFAULTS = {"processes": 1, "seconds": 3}
_DRY_RUN_DEFAULTS = {"processes": 1, "rounds": 2}
# A process takes seconds to start, and on a noisy host less timing than this gives a sample that is mostly noise.
_SEQUENTIAL_DEFAULTS = {"processes": 1, "builds": 3, "rounds": 90, "seconds": 4}


def define_flags(values: flags.FlagValues) -> None:
    common.define_output_flag(values)
    flags.DEFINE_bool(
        "quick",
        False,
        "One process and one device, on scalars and autoencoder. Too noisy to gate on.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "counts_only", False, "Store each case's counts, with no timing and no correctness check.", flag_values=values
    )
    text = "Run under a mock CUDA driver with this many GPUs. It counts launches and computes nothing."
    flags.DEFINE_integer("stand_in_gpus", None, text + " Implies --counts_only.", 1, 16, flag_values=values)
    text = "Dry-run the sweep for this many GPUs on the CPU, with a GPU's plan and small batches, to check it."
    flags.DEFINE_integer("rehearse_gpus", None, text, 1, 8, flag_values=values)
    flags.DEFINE_bool("list", False, "Print the cases and run nothing.", flag_values=values)
    flags.DEFINE_bool(
        "resume", False, "Complete the sweep in --out, and retry the cases that the host failed.", flag_values=values
    )
    for axis in axes.AXES:
        flags.DEFINE_list(axis.name, list(axis.default), f"{axis.help}: {', '.join(axis.values)}.", flag_values=values)
    model_files.define_flags(values)
    flags.DEFINE_list(
        "devices", None, "Device counts. Default: 1, 2 and all of the GPUs; 1, 2 on CPU.", flag_values=values
    )
    common.define_device_type_flag(values)
    flags.DEFINE_list(
        "size", None, "How many variables for scalars, weights for weights, and layers for dense.", flag_values=values
    )
    flags.DEFINE_integer("batch_size", None, "Examples per device, for workloads with data.", 1, flag_values=values)
    flags.DEFINE_string(
        "benchmark_filter", None, "A regular expression for benchmark method names or case ids.", flag_values=values
    )
    text = (
        f"Samples per case, each from a fresh process. {_WIDE_SWEEP_PROCESSES} if the sweep takes over "
        f"{_MAX_NARROW_GROUP_COUNT} workers for each sample, and 1 with --quick. In sequential sampling, the minimum."
    )
    flags.DEFINE_integer("processes", 8, text, 1, flag_values=values)
    text = "How often a process builds the cases, if that takes under 3 s. 3 in sequential sampling."
    flags.DEFINE_integer("builds", 1, text, 1, flag_values=values)
    text = f"The maximum repetitions in a process. {_SEQUENTIAL_DEFAULTS['rounds']} in sequential sampling."
    flags.DEFINE_integer("rounds", 30, text, 2, flag_values=values)
    text = (
        "The time budget of a process's repetitions, once each build has had 5. 3 with --quick, "
        f"{_SEQUENTIAL_DEFAULTS['seconds']} in sequential sampling."
    )
    common.define_positive_flag(values, "seconds", 6, text)
    common.define_positive_flag(values, "timeout", 600, "Seconds that one case may take in one process.")
    flags.DEFINE_bool(
        "memory", False, "Also run each case alone in a process, for its peak memory.", flag_values=values
    )
    flags.DEFINE_bool(
        "profile",
        False,
        "Store the time of each operation and kernel, and save a profiler trace of each case under profile/.",
        flag_values=values,
    )


def check_flags(values: flags.FlagValues) -> None:
    """Raises `UsageError` for any invalid flag that can be detected before a process starts."""
    for axis in axes.AXES:
        axis.check(getattr(values, axis.name))
    model_files.parse_model_files(values, "workload")
    for name in ("devices", "size"):
        if values[name].present:
            common.parse_counts(name, getattr(values, name))
    if values.benchmark_filter is not None:
        axes.compile_filter(values.benchmark_filter)
    counting_flag = "--stand_in_gpus" if values.stand_in_gpus else "--counts_only"
    for name in ("memory", "profile"):
        if getattr(values, name) and (values.stand_in_gpus or values.counts_only):
            raise UsageError(f"{counting_flag} gives counts alone, so it does not go with --{name}.")
    if values.stand_in_gpus and values.device_type == "CPU":
        raise UsageError("--stand_in_gpus does not go with --device_type=CPU. For a CPU's counts, use --counts_only.")
    if values.rehearse_gpus and (values.stand_in_gpus or values.device_type == "GPU"):
        raise UsageError(
            "--rehearse_gpus runs on the CPU, so it goes with neither --stand_in_gpus nor --device_type=GPU."
        )


def check_one_host(feature: str) -> None:
    from lossscale_bench.runner import host

    if host.get_cluster().hosts > 1:
        raise UsageError(f"{feature} works on one host only, but TF_CONFIG names several.")


def build_settings(values: flags.FlagValues, cases: Sequence[Case] = (), until_decided: bool = False) -> "Settings":
    from lossscale_bench.store.schema import Settings

    defaults: dict[str, float] = (
        {"processes": _WIDE_SWEEP_PROCESSES} if len(axes.group_cases(cases)) > _MAX_NARROW_GROUP_COUNT else {}
    )
    if until_decided:
        defaults |= _SEQUENTIAL_DEFAULTS
    elif values.rehearse_gpus:
        defaults |= _DRY_RUN_DEFAULTS
    elif values.quick:
        defaults |= _QUICK_DEFAULTS
    names = Settings.model_fields.keys() - {"files"}
    explicit = {name: values[name].value for name in names if values[name].present or name not in defaults}
    settings = Settings.model_validate(
        defaults | explicit | {"files": model_files.parse_model_files(values, "workload")}
    )
    settings.counts_only = bool(settings.counts_only or settings.stand_in_gpus) or None
    if settings.counts_only:  # Counts are exact, so one sample is all there is.
        settings.processes = 1
    return settings


def resume_sweep(values: flags.FlagValues, sweep: "Sweep") -> None:
    from lossscale_bench.runner import resuming

    requested = {name: values[name].value for name in values if values[name].present}
    if values.quick and sweep.run.pairing is None and not sweep.run.settings.counts_only:
        requested["seconds"] = build_settings(values).seconds
    model_files.check_unchanged(stored := sweep.run.settings.files)
    if values.model and model_files.parse_model_files(values, "workload") != stored:
        raise UsageError(f"{sweep.out} was measured with other files or flags. With --resume, --out is enough.")
    resuming.prepare_resume(
        sweep, selection.select_cases(values, sweep.python) if requested.keys() & _SELECTION_FLAGS else None, requested
    )
    resuming.reset_host_failures(sweep.run)


def get_metric(values: flags.FlagValues, settings: "Settings", default: str) -> str:
    if settings.counts_only and values.metric not in (None, *common.COUNT_METRICS):
        raise UsageError(f"A run of counts only has no times, so it does not go with --metric={values.metric}.")
    return str(values.metric or ("counts" if settings.counts_only else default))


def print_cases(cases: Sequence[Case]) -> None:
    for case in cases:
        print(case.case_id + (f"  (unsupported: {case.unsupported})" if case.unsupported else ""))


@contextlib.contextmanager
def store_on_exit(sweeps: Sequence["Sweep"]) -> Iterator[None]:
    """Checks and stores `sweeps` before sampling, and exports their results however the sampling ends."""
    from lossscale_bench.store import google_benchmark

    for sweep in sweeps:
        sweep.check_report_files_are_new()
    for sweep in {sweep.python: sweep for sweep in sweeps}.values():
        sweep.check_gpus()
    for sweep in sweeps:
        sweep.save()
    try:
        yield
    except (KeyboardInterrupt, OSError):
        print(
            "\nWhat finished is stored. `report` shows it, and the same command with --resume and --out completes it.",
            file=sys.stderr,
        )
        raise
    finally:
        for sweep in sweeps:
            if sweep.out is not None and not sweep.run.settings.counts_only:
                google_benchmark.write_run(sweep.run, sweep.out / "google_benchmark.json")


def measure_sweeps(sweeps: Sequence["Sweep"], between_workers: Callable[[], None] = lambda: None) -> None:
    """Runs the pending tasks. `between_workers` is called while nothing is being timed."""
    from lossscale_bench.runner import sweeps as runner

    tasks = runner.schedule_tasks(sweeps)
    weights = [len(task.pending_results) * task.case.devices for task in tasks]
    with store_on_exit(sweeps), common.show_progress(sum(weights) or 1) as update_progress:
        for index, (task, weight) in enumerate(zip(tasks, weights)):
            if index:
                between_workers()
            runner.run_task(task, lambda case_id: update_progress(case_id, 0))
            prefix = f"{task.sweep.run.title}: " if len(sweeps) > 1 else ""
            update_progress(f"{prefix}{task.case.job} {task.case.name.removesuffix('_no_loss_scaling')}", weight)


def has_failures(sweeps: Sequence["Sweep"]) -> bool:
    return any(result.status == "failed" for sweep in sweeps for result in sweep.run.results)
