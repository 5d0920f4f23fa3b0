"""Writes the report of stored runs into a directory."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lossscale_bench.analysis import breakdown, history, summary, verdicts
from lossscale_bench.report.formats import dashboard, render, tensorboard
from lossscale_bench.report.page import Page, Section
from lossscale_bench.report.pages import history as history_page
from lossscale_bench.report.pages import sweep
from lossscale_bench.store.schema import Run


def write_report(runs: Sequence[Run], out: Path) -> None:
    write_history(history.build_history(runs), out)


def write_history(run_history: history.History, out: Path, gate: Section | None = None) -> None:
    """Writes summary.csv, breakdown.csv, report.html, its plots and tensorboard/, and prints the main tables."""
    frame = summary.build_summary(run_history.runs)
    out.mkdir(parents=True, exist_ok=True)
    render.write_csv(frame, out / "summary.csv")
    render.write_csv(breakdown.build_frame(run_history.runs), out / "breakdown.csv")
    latest = (run_history.measured or run_history.runs)[-1]
    page, terminal_sections = sweep.build_page(latest, frame[frame.release == latest.title])
    if len(run_history.runs) > 1:
        page, terminal_sections = history_page.build_page(page, run_history, frame, gate)
    for stale in [*out.glob("history-[0-9].png"), *out.glob("history-[0-9][0-9].png")]:
        stale.unlink()
    path = render.write_html(page, out)
    tensorboard.write_logs(out, dashboard.build_logs(frame, run_history))
    render.print_page(page, terminal_sections)
    tensorboard.print_pointers(path, "custom_scalars")


def write_partial_report(run: Run, out: Path) -> Path:
    """Writes only the page, for a sweep that is still running. It states how many cases have no sample."""
    return render.write_html(sweep.build_page(run, summary.build_summary([run]))[0], out)


def write_comparison(result: verdicts.Comparison, page: Page, out: Path) -> None:
    """Writes the comparison's page with a plot of each case in all its runs."""
    earlier = [result.base] if result.history is None else result.history
    run_history = history.build_history([*earlier, result.new], "given", result.threshold, result.metrics)
    plots = history_page.build_plot_sections(run_history, summary.build_summary(run_history.runs))
    render.write_html(dataclasses.replace(page, sections=page.sections + plots), out)
