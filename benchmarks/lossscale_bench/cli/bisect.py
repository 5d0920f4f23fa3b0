"""usage: lossscale bisect --repo=DIR GOOD BAD [FLAGS]

Finds the first commit after GOOD that slowed the step, or with --counts_only raised a count. The repository may be
lossscale's or that of any package that the step runs. The last line printed holds the hash. Exits 0 if it is found, 2
if BAD is not slower, and 3 if the commits that cannot be judged leave several.

Example: lossscale bisect --repo=. v0.1.0 main --workload=weights --devices=1 --mode=tf_function --out=found
"""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from lossscale_bench.cli import common, selection, sweep_flags
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.analysis.trial import Trial
    from lossscale_bench.runner.bisection import Bisection
    from lossscale_bench.runner.commits import Repository
    from lossscale_bench.runner.sweeps import Sweep

TAKES_PATHS = True


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("repo", ".", "The git repository. It is not modified.", flag_values=values)
    common.define_positive_flag(values, "budget", 10, "The maximum minutes of sampling for one commit.")
    common.define_metric_flag(values, "time")
    common.define_threshold_flag(values)
    sweep_flags.define_flags(values)
    flags.DEFINE_string("label", "", "A name for the search, in its report.", flag_values=values)


def _print_trial(trial: "Trial", is_finished: bool) -> None:
    from lossscale_bench.report.formats import render
    from lossscale_bench.report.pages import bisection

    if is_finished:
        line = f"{trial.commit[:12]}: {'  '.join([*bisection.describe_trial(trial), trial.note])}"
    else:
        line = f"Trying {trial.commit[:12]} {trial.subject}"
    print(render.escape_unprintable(line), file=sys.stderr)


def _create_bisection(
    values: flags.FlagValues, repository: "Repository", endpoints: tuple[str, str], output_directory: Path
) -> "Bisection":
    from lossscale_bench.report import conclusions
    from lossscale_bench.runner import gating
    from lossscale_bench.runner.bisection import BisectConfig, Bisection, Callbacks

    def measure_pair(sweeps: list["Sweep"], metric: str, threshold: float) -> str:
        if metric in common.COUNT_METRICS:
            sweep_flags.measure_sweeps(sweeps)
            return ""
        with sweep_flags.store_on_exit(sweeps):
            return gating.sample_until_decided(
                sweeps, (metric,), threshold, values.budget, lambda comparison: "regression" in comparison.counts
            )

    if values.resume:
        config = BisectConfig.from_directory(output_directory, *endpoints)
        config.metric = sweep_flags.get_metric(values, config.settings, config.metric)
    else:
        cases = selection.select_cases(values)
        settings = sweep_flags.build_settings(values, cases, until_decided=True)
        config = BisectConfig(cases, settings, sweep_flags.get_metric(values, settings, "time"), values.threshold)
    callbacks = Callbacks(measure_pair, _print_trial, conclusions.describe_unknown)
    bisection = Bisection(config, repository, endpoints, output_directory, callbacks)
    if values.resume:
        values["label"].present = 0  # It names the report, and the runs are named after their commits.
        for sweep in bisection.endpoint_sweeps:
            sweep_flags.resume_sweep(values, sweep)
    return bisection


def main(values: flags.FlagValues, *revisions: str) -> int:
    if values.metric in common.COUNT_METRICS:
        values["counts_only"].value = True
    sweep_flags.check_flags(values)
    if values.list:
        sweep_flags.print_cases(selection.select_cases(values))
        return 0
    if len(revisions) != 2:
        raise UsageError(f"bisect takes two commits, GOOD and BAD, but got {len(revisions)}.")
    from lossscale_bench.report.formats import render
    from lossscale_bench.report.pages import bisection as bisection_page
    from lossscale_bench.runner import commits
    from lossscale_bench.store import run_directory

    sweep_flags.check_one_host("bisect")
    output_directory = common.get_output_directory(values, "bisect")
    with tempfile.TemporaryDirectory(prefix="lossscale-") as scratch:
        repository = commits.Repository(Path(values.repo).expanduser().absolute(), Path(scratch))
        good, bad = repository.resolve_endpoints(*revisions)
        if not values.resume:
            run_directory.check_unused(output_directory, ", or add --resume")
        with run_directory.lock_directory(output_directory):
            bisection = _create_bisection(values, repository, (good, bad), output_directory)
            result = bisection.find_first_slow_commit()
            page, terminal_sections = bisection_page.build_page(
                values.label, good, list(bisection.trials.values()), result.notes, result.answer, result.first_slow
            )
            render.write_html(page, output_directory)
    render.print_page(page, terminal_sections)
    print(f"\n{render.escape_unprintable(result.answer)}")
    return result.exit_status
