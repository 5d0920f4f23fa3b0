"""usage: lossscale report RUN... [FLAGS]

Writes summary.csv, report.html, plots and TensorBoard logs. Several runs give a history, with each case's change
points and drift. A RUN is a run's directory, a directory of runs, Google Benchmark JSON, or TensorFlow's
BenchmarkEntries files. Given the directory of `parity` or `numerics`, it writes that command's report again.

Example: lossscale report results/monday results/friday --out=history
"""

from pathlib import Path

from absl import flags

from lossscale_bench.cli import common
from lossscale_bench.errors import UsageError

TAKES_PATHS = True


def define_flags(values: flags.FlagValues) -> None:
    common.define_output_flag(values)
    help_text = "How to order the runs. version orders by date unless every label is a version."
    flags.DEFINE_enum("order", "version", ["version", "date", "given"], help_text, flag_values=values)
    common.define_metric_flag(values, "both overhead and time, or time for other tools' files")
    common.define_threshold_flag(values)


def main(values: flags.FlagValues, *arguments: str) -> int:
    if not arguments:
        raise UsageError("report needs at least one run: lossscale report RUN... --out=DIR")
    from lossscale_bench.store import labels, reader, run_directory, studies

    paths = [Path(argument) for argument in arguments]
    output_directory = common.get_output_directory(values, "report")
    if study_directories := list(filter(None, map(studies.find_study, paths))):
        source = study_directories[0]
        if len(paths) > 1:
            raise UsageError(f"{source} holds the results of parity or numerics, which are reported alone.")
        study = studies.read_study(source)
        run_directory.check_report_target(output_directory, study_directories)
        from lossscale_bench.report import studies as study_report

        study_report.write_study_report(study, source, output_directory)
        return 0
    stored = reader.read_combined_history(paths)
    runs = [entry.run for entry in stored.entries]
    labels.assign_default_labels(runs)
    run_directory.check_report_target(output_directory, paths)
    from lossscale_bench.analysis import history, verdicts
    from lossscale_bench.report import output

    metrics = verdicts.choose_metrics(values.metric, *runs)
    run_history = history.build_history(runs, values.order, common.get_threshold(values, runs), metrics)
    run_history.read_errors = stored.read_errors
    output.write_history(run_history, output_directory)
    if len(runs) == 1:  # The page of a single run has no notes about a history.
        for error in stored.read_errors:
            common.print_exit_reason(0, f"Left out of the history. {error}")
    return 0
