"""What `parity` and `numerics` share: starting or resuming a study, and reporting what finished however it ends."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from lossscale_bench.cli import common, model_files
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.store.studies import Study

Planner = Callable[[flags.FlagValues], tuple[dict[str, Any], list[str]]]
_UNSTORED_FLAGS = ("out", "resume", "timeout")


def define_flags(values: flags.FlagValues, timeout: float) -> None:
    common.define_output_flag(values)
    common.define_device_type_flag(values)
    flags.DEFINE_bool("resume", False, "Complete the stopped study in --out.", flag_values=values)
    common.define_positive_flag(values, "timeout", timeout, "Seconds that one training run may take.")


def run_study(command: str, values: flags.FlagValues, plan: Planner) -> int:
    """Runs or resumes a study. `plan` validates the flags, and returns the job and any notes for the report."""
    output_directory = common.get_output_directory(values, command)
    study = (
        _read_study_to_resume(command, values, output_directory)
        if values.resume
        else _create_study(command, values, output_directory, plan)
    )
    from lossscale_bench.runner import process
    from lossscale_bench.runner import studies as runner
    from lossscale_bench.store import run_directory, studies

    stop_error: BaseException | None = None
    with run_directory.lock_directory(output_directory):
        try:
            with common.show_progress(runner.count_remaining_runs(study) or 1) as update:
                getattr(runner, f"run_{command}")(study, output_directory, values.timeout, update)
        except process.WorkerError as error:
            prefix = "" if error.is_usage_error else f"The worker stopped in {error.case_id or 'its start-up'}: "
            stop_error = UsageError(f"{prefix}{error}")
        except (UsageError, KeyboardInterrupt) as error:
            stop_error = error
        study.stopped = None if stop_error is None else str(stop_error) or "It was interrupted."
        if study.has_results:
            from lossscale_bench.report import studies as report

            studies.save_study(study, output_directory)
            has_passed = report.write_study_report(study, output_directory, output_directory)
    if stop_error is not None:
        raise stop_error
    return int(not has_passed)


def _get_stored_flags(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in values if name not in _UNSTORED_FLAGS}


def _create_study(command: str, values: flags.FlagValues, output_directory: Path, plan: Planner) -> "Study":
    from lossscale_bench.store import run_directory

    is_resumable = (output_directory / run_directory.STUDY_FILE).exists()
    run_directory.check_unused(output_directory, ", or add --resume" if is_resumable else "")
    job, notes = plan(values)
    from lossscale_bench.runner import studies as runner

    return runner.create_study(command, _get_stored_flags(values), job, notes)


def _read_study_to_resume(command: str, values: flags.FlagValues, output_directory: Path) -> "Study":
    from lossscale_bench.runner import studies as runner
    from lossscale_bench.store import schema, studies

    if not values.out:
        raise UsageError("--resume needs --out, the directory of the study to complete.")
    study = studies.read_study(output_directory)
    if study.command != command:
        raise UsageError(f"{output_directory} holds the results of {study.command}, not of {command}.")
    explicit = {name: value for name, value in _get_stored_flags(values).items() if values[name].present}
    if changed := [name for name, value in explicit.items() if value != study.flags.get(name)]:
        raise UsageError(f"{output_directory} was begun with another --{changed[0]}. With --resume, --out is enough.")
    runner.check_same_host(study, output_directory)
    model_files.check_unchanged(schema.ModelFiles(**study.job["saved"]) if study.job.get("saved") else None)
    return study
