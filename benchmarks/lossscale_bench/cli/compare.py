"""usage: lossscale compare BASE NEW [FLAGS]

Gives each case a verdict. Exits 0 if every case passes, 1 on a regression or a newly failed case, 2 on unusable input,
and 3 if a case is undecided.

BASE and NEW are runs' directories, Google Benchmark JSON, or TensorFlow's BenchmarkEntries files. BASE may also be a
history, a directory of runs. Each case is then compared with its accepted baseline, so a regression fails every later
run until it is fixed or accepted with --accept.

Given two results of `numerics`, it judges the final loss and the skipped steps across seeds.

Example: lossscale compare history history/tonight --threshold=20% --accept=night-41 --format=markdown
Example: lossscale compare before after --metric=launches
"""

import json
from pathlib import Path

from absl import flags

from lossscale_bench import metrics
from lossscale_bench.cli import common
from lossscale_bench.errors import UsageError

TAKES_PATHS = True
CSV_FILE = "comparison.csv"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "metric",
        None,
        ["overhead", "time", "counts", *metrics.COUNTS, "final_loss", "skipped_steps"],
        "What to judge. counts judges every count, and a count's name only that one. Default: overhead and time on "
        "the same hardware, overhead on other hardware, time for other tools' files, counts for runs of counts only, "
        "and final_loss and skipped_steps for results of numerics.",
        flag_values=values,
    )
    common.define_threshold_flag(values)
    flags.DEFINE_string(
        "accept",
        None,
        "A run of the history, by its label or its directory's name. Regressions up to it become the baseline. "
        "Nothing is stored, so pass it to every later comparison.",
        flag_values=values,
    )
    flags.DEFINE_enum("format", "text", ["text", "markdown", "json"], "What to print.", flag_values=values)
    common.define_strict_flag(values)
    flags.DEFINE_string("out", None, f"A directory for report.html and {CSV_FILE}.", flag_values=values)


def main(values: flags.FlagValues, *paths: str) -> int:
    if len(paths) != 2:
        raise UsageError(f"compare takes two runs, BASE and NEW, or a HISTORY and NEW, but got {len(paths)}.")
    from lossscale_bench.analysis import gate
    from lossscale_bench.analysis.verdicts import Comparison
    from lossscale_bench.report import comparison_data, conclusions
    from lossscale_bench.report.formats import render
    from lossscale_bench.report.pages import comparison as comparison_page
    from lossscale_bench.report.pages import numerics_comparison
    from lossscale_bench.store import run_directory

    threshold = values.threshold if values["threshold"].present else None
    comparison = gate.compare_paths(Path(paths[0]), Path(paths[1]), threshold, values.metric, values.accept)
    if isinstance(comparison, Comparison):
        page = comparison_page.build_page(comparison, values.strict)
        status, cause = conclusions.describe_outcome(comparison, values.strict)
    else:
        page = numerics_comparison.build_page(comparison, values.strict)
        status, cause = numerics_comparison.describe_outcome(comparison, values.strict)
    if values.out:
        output_directory = Path(values.out).expanduser()
        run_directory.check_report_target(output_directory, [])
        render.write_csv(comparison_data.build_frame(comparison), output_directory / CSV_FILE)
        if isinstance(comparison, Comparison):
            from lossscale_bench.report import output

            output.write_comparison(comparison, page, output_directory)
        else:
            render.write_html(page, output_directory)
    if values.format == "json":
        print(json.dumps(comparison_data.build_document(comparison, values.strict), indent=2))
    elif values.format == "markdown":
        print(render.render_markdown(page), end="")
    else:
        render.print_page(page)
    return common.print_exit_reason(int(status), cause)
