"""usage: lossscale releases [FLAGS]

Runs one sweep in several environments, interleaved, and compares each with the previous one. Exits 0 if every case was
shown to be fine, 1 on a regression, a new failure or a release that does not install, and 3 if a case was not shown
either way. With --until_decided it samples until every case has a verdict, or the budget ends.

Example: lossscale releases --keras=3.12.0,3.16.0 --devices=1 --mode=tf_function --until_decided --budget=20
"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from lossscale_bench.cli import common, selection, sweep_flags
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.cli.release_targets import ReleaseTarget
    from lossscale_bench.runner.sweeps import Sweep


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "tensorflow", [], "TensorFlow releases to install, each with the Keras of its release date.", flag_values=values
    )
    flags.DEFINE_bool(
        "latest_keras", False, "Give each release the newest packages that it takes instead.", flag_values=values
    )
    text = "Keras releases to install, all on one TensorFlow: that of --tensorflow, or else this Python's."
    flags.DEFINE_list("keras", [], text, flag_values=values)
    text = "Commits of --repo, each installed on top of this Python's packages."
    flags.DEFINE_list("commits", [], text, flag_values=values)
    flags.DEFINE_string("repo", ".", "The git repository of --commits. It is not modified.", flag_values=values)
    flags.DEFINE_multi_string("env", [], "LABEL=REQUIREMENTS, separated by spaces. Repeatable.", flag_values=values)
    flags.DEFINE_multi_string("python", [], "An existing interpreter with TensorFlow. Repeatable.", flag_values=values)
    flags.DEFINE_bool("list_environments", False, "Print the cached environments.", flag_values=values)
    flags.DEFINE_string(
        "remove_environment", None, "Remove the cached environments with this label, or all.", flag_values=values
    )
    text = "Keep sampling the cases that have no verdict, with a sequential test."
    flags.DEFINE_bool("until_decided", False, text, flag_values=values)
    common.define_positive_flag(values, "budget", 30, "The maximum minutes of sampling, with --until_decided.")
    common.define_metric_flag(values, "both overhead and time")
    common.define_threshold_flag(values)
    common.define_strict_flag(values)
    sweep_flags.define_flags(values)


def _create_sweeps(values: flags.FlagValues, targets: list["ReleaseTarget"], directories: list[Path]) -> list["Sweep"]:
    from lossscale_bench.analysis import verdicts
    from lossscale_bench.runner import gating
    from lossscale_bench.runner import sweeps as runner
    from lossscale_bench.store import text

    cases = selection.select_cases(values, next(target.python for target in targets if not target.error))
    template = runner.create_run(cases, sweep_flags.build_settings(values, cases, values.until_decided))
    sweeps = []
    for directory, target in zip(directories, targets):
        run = template.model_copy(update={"label": text.escape_surrogates(target.label)}, deep=True)
        run.project_commit = target.commit or run.project_commit
        sweeps.append(runner.Sweep(run, directory, target.python, None, target.overlay))
    if values.until_decided and not template.settings.counts_only:
        gating.pair_sweeps(sweeps, verdicts.choose_metrics(values.metric, template), values.threshold)
    return sweeps


def _resume_sweeps(values: flags.FlagValues, targets: list["ReleaseTarget"], directories: list[Path]) -> list["Sweep"]:
    from lossscale_bench.runner import sweeps as runner
    from lossscale_bench.store import reader, run_directory

    output_directory = directories[0].parent
    stored = {path.parent for path in output_directory.glob(f"*/{run_directory.RUN_FILE}")}
    if stored != set(directories):
        names = ", ".join(sorted(directory.name for directory in stored)) or "none"
        raise UsageError(f"--resume needs the releases that {output_directory} holds: {names}.")
    sweeps = []
    for directory, target in zip(directories, targets):
        sweep = runner.Sweep(reader.read_run(directory), directory, target.python, None, target.overlay)
        if target.error and (sweep.run.software or any(result.status == "ok" for result in sweep.run.results)):
            raise UsageError(f"{sweep.run.title} does not install now, so nothing was resumed or changed.")
        sweep_flags.resume_sweep(values, sweep)
        sweeps.append(sweep)
    return sweeps


def _prepare_sweeps(values: flags.FlagValues, output_directory: Path, scratch: Path) -> list["Sweep"]:
    from lossscale_bench.analysis import history
    from lossscale_bench.cli import release_targets
    from lossscale_bench.store import run_directory

    targets = release_targets.prepare_targets(values, scratch)
    if all(target.error for target in targets):
        raise UsageError("No release could be installed.")
    directories = [output_directory / run_directory.make_slug(target.label) for target in targets]
    sweeps = (_resume_sweeps if values.resume else _create_sweeps)(values, targets, directories)
    for sweep, target in zip(sweeps, targets):
        if target.error:
            for result in sweep.run.results:
                result.status = "failed"
                result.reason = history.NOT_INSTALLED + target.error
    return sweeps


def main(values: flags.FlagValues) -> int:
    if values.until_decided and values.metric in common.COUNT_METRICS:
        values["counts_only"].value = True
    sweep_flags.check_flags(values)
    sweep_flags.get_metric(values, sweep_flags.build_settings(values), "overhead")
    if values["budget"].present and not (values.until_decided or values.resume):
        raise UsageError("--budget limits --until_decided, so it needs that flag.")
    from lossscale_bench.runner import environments
    from lossscale_bench.store import run_directory

    if values.remove_environment:
        for directory in environments.remove_environments(values.remove_environment):
            print(f"Removed {directory}")
    if values.list_environments:
        for directory, spec in environments.list_cached().items():
            print(f"{spec.label}\t{' '.join(spec.requirements)}\t{directory}")
    if values.list:
        sweep_flags.print_cases(selection.select_cases(values))
    if values.list or values.list_environments or values.remove_environment:
        return 0
    if values.until_decided:
        sweep_flags.check_one_host("--until_decided")
    output_directory = common.get_output_directory(values, "releases")
    if not values.resume:
        run_directory.check_unused(output_directory, ", or add --resume")
    with tempfile.TemporaryDirectory(prefix="lossscale-") as scratch:
        sweeps = _prepare_sweeps(values, output_directory, Path(scratch))
        return _measure_and_compare(values, sweeps, output_directory)


def _measure_and_compare(values: flags.FlagValues, sweeps: list["Sweep"], output_directory: Path) -> int:
    from lossscale_bench.analysis import history, verdicts
    from lossscale_bench.analysis.outcome import ExitStatus
    from lossscale_bench.runner import gating
    from lossscale_bench.store import run_directory

    runs = [sweep.run for sweep in sweeps]
    metrics = verdicts.choose_metrics(values.metric, *runs)
    threshold = common.get_threshold(values, runs)
    resume_advice = ""
    with run_directory.lock_directory(output_directory):
        if runs[0].pairing:
            with sweep_flags.store_on_exit(sweeps):
                resume_advice = gating.sample_until_decided(sweeps, metrics, threshold, values.budget)
        else:
            sweep_flags.measure_sweeps(sweeps)
        from lossscale_bench.report import conclusions, output
        from lossscale_bench.report.pages import history as history_page

        release_history = history.build_history(runs, "given", threshold, metrics)
        verdict_section = history_page.build_verdict_section(release_history, values.strict)
        output.write_history(release_history, output_directory, verdict_section)
    status, cause = conclusions.describe_history_outcome(release_history, values.strict)
    if conclusions.describe_history_outcome(release_history).status == ExitStatus.UNDECIDED:
        cause = f"{cause} {resume_advice}".strip()
    return common.print_exit_reason(status, cause)
