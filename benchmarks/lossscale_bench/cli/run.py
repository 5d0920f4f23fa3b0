"""usage: lossscale run [FLAGS]

Times loss scaling over a sweep of cases, stores the samples and writes a report. Lists are comma-separated.

Example: lossscale run --workload=weights --mode=tf_function --devices=1 --out=large
Example: lossscale run --model=model.keras --data=data.npz --policy=float32,mixed_float16,mixed_bfloat16
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from lossscale_bench.cli import common, selection, sweep_flags
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.store.schema import Run

FIRST_REPORT_SECONDS = 30
REPORT_EVERY_SECONDS = 300


def define_flags(values: flags.FlagValues) -> None:
    sweep_flags.define_flags(values)
    flags.DEFINE_string(
        "label",
        "",
        "The run's name in reports. Default: its TensorFlow version, and Keras's if only that differs.",
        flag_values=values,
    )


def main(values: flags.FlagValues) -> int:
    sweep_flags.check_flags(values)
    if values.list:
        sweep_flags.print_cases(selection.select_cases(values))
        return 0
    from lossscale_bench.runner import host
    from lossscale_bench.runner import sweeps as runner
    from lossscale_bench.store import reader, run_directory

    output_directory = common.get_output_directory(values, "run")
    cluster = host.get_cluster()
    if values.resume and cluster.hosts > 1:
        raise UsageError(
            "--resume does not work across hosts, since only the chief knows what finished. Start a new run."
        )
    if values.resume and not values.out:
        raise UsageError("--resume needs --out, the directory of the run to complete.")
    if values.resume:
        sweep = runner.Sweep(reader.read_run(output_directory / run_directory.RUN_FILE), output_directory)
        sweep_flags.resume_sweep(values, sweep)
    else:
        if cluster.is_chief:
            run_directory.check_unused(output_directory, ", or add --resume")
        cases = selection.select_cases(values)
        run = runner.create_run(cases, sweep_flags.build_settings(values, cases), values.label)
        sweep = runner.Sweep(run, output_directory if cluster.is_chief else None)
    if not cluster.is_chief:
        sweep_flags.measure_sweeps([sweep])
        return 0
    with run_directory.lock_directory(output_directory):
        # Other hosts would wait while the chief renders a report.
        sweep_flags.measure_sweeps(
            [sweep], _create_partial_reporter(sweep.run, output_directory) if cluster.hosts == 1 else lambda: None
        )
        from lossscale_bench.report import output

        output.write_report([sweep.run], output_directory)
    return int(sweep_flags.has_failures([sweep]))


def _create_partial_reporter(run: "Run", output_directory: Path) -> Callable[[], None]:
    """Returns a function that periodically writes a partial report, so that a long sweep can be read as it runs."""
    next_report_time = time.monotonic() + FIRST_REPORT_SECONDS

    def write_if_due() -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time:
            from lossscale_bench.report import output

            path = output.write_partial_report(run, output_directory)
            print(f"The report so far: {path.absolute()}", file=sys.stderr, flush=True)
            next_report_time = time.monotonic() + REPORT_EVERY_SECONDS

    return write_if_due
