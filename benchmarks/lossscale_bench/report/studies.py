"""Writes the report of a stored study."""

from pathlib import Path

from lossscale_bench.analysis import parity
from lossscale_bench.errors import UsageError
from lossscale_bench.report.pages import numerics
from lossscale_bench.report.pages import parity as parity_page
from lossscale_bench.store import reader, run_directory, studies
from lossscale_bench.store.studies import Study


def write_study_report(study: Study, study_directory: Path, output_directory: Path) -> bool:
    """Returns False if `parity` found a mismatch."""
    if not study.has_results:
        raise UsageError(f"{study_directory} holds no finished training run.")
    output_directory.mkdir(parents=True, exist_ok=True)
    if study.command == "numerics":
        timing_path = study_directory / studies.SPEED / run_directory.RUN_FILE
        numerics.write_report(study, reader.read_run(timing_path) if timing_path.exists() else None, output_directory)
        return True
    traces = [parity.Trace.from_stored(trace, study_directory / studies.TRACES) for trace in study.traces]
    tolerance = study.job["tolerance"]
    subtitle = f"{study.job['dtype_policy']} on {study.setting}"
    table = parity.build_table(traces, tolerance)
    parity_page.write_report(table, traces, output_directory, tolerance, subtitle, study.warnings)
    return bool(table[table.reduction != parity.NAIVE].matches.all())
