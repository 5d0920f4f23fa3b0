"""The page of one sweep."""

from typing import Any

import pandas as pd

from lossscale_bench import metrics
from lossscale_bench.report.page import Page, Section, Table, format_count, format_megabytes, mark_mock_tables
from lossscale_bench.report.pages import additions, answer, details, policies
from lossscale_bench.report.plots import sweep_plots
from lossscale_bench.store import schema
from lossscale_bench.store.schema import Run

_COUNT_LEGEND = (
    "Counts for one step with finite gradients, which do not depend on the machine's speed: operations that TensorFlow "
    "executes (a compiled function is one), collectives per replica, values that the host reads (each branch's "
    "predicate is one), and copies of large arrays in compiled programs."
)
_GPU_COUNT_LEGEND = (
    "Launches are kernels, library calls and device copies. They are totals over all GPUs, and all-reduces are per GPU."
)
_MOCK_WARNING = (
    "The mock CUDA driver shows what TensorFlow places, compiles, launches and copies, and no value or time. "
    "It counts the costliest side of a branch on the device, and a loop's body once."
)
_SPEEDUP_LEGEND = "Speed-up is the work done per second, relative to one device."
_LOGICAL_CPU_LEGEND = "Logical CPU devices share the same cores, so they give no speed-up."


def build_page(run: Run, frame: pd.DataFrame) -> tuple[Page, list[Section]]:
    """Returns the whole page, and the sections for the terminal."""
    ok = frame[frame.status == "ok"]
    failures = _build_status_sections(frame, "failed")
    if run.format == schema.FORMAT:
        title = "What loss scaling costs"
        first, *others = _build_answer_sections(run, frame)
        terminal_sections = [first, *others, *failures]
        body = [*additions.build_sections(run, frame), *others, *_build_detail_sections(ok)]
        if pictures := [*sweep_plots.plot_overheads(ok), *sweep_plots.plot_counts(ok, answer.choose_main_count(ok))]:
            body.insert(0, Section("Plots", [*pictures]))
        annotate_step_kind([first, *body], run)
        sections = [first, *failures, *body]
    else:
        title = "Benchmark times"
        times = Section("Every case", [*answer.list_failure_sentences(frame), details.build_time_table(ok)])
        terminal_sections = [times, *failures]
        sections = [*terminal_sections, Section("Plots", [sweep_plots.plot_imported_times(frame)] if len(ok) else [])]
    sections += _build_status_sections(frame, "unsupported")
    sections.append(Section("How it was measured", [_build_provenance_table(run)]))
    if run.host.stand_in:
        mark_mock_tables(sections)
    return Page(title, _format_subtitle(run, frame), collect_warnings(run), sections), terminal_sections


def _build_answer_sections(run: Run, frame: pd.DataFrame) -> list[Section]:
    """A sweep of several policies opens with their comparison, and what scaling costs comes second."""
    first, *others = answer.build_sections(frame, bool(run.settings.counts_only))
    sections = policies.build_sections(frame)
    if not sections:
        return [first, *others]
    if (frame.loss_scaling != "none").any():
        failure_sentences = answer.list_failure_sentences(frame)
        sections.append(Section("What scaling costs", [part for part in first.parts if part not in failure_sentences]))
    return sections + others


def annotate_step_kind(sections: list[Section], run: Run) -> None:
    """Adds whose step ran to each table's caption, so that a copied table is not mistaken for another step's."""
    note = " ".join(f"{name.rpartition('/')[0]} ran {what}." for name, what in run.what_ran.items())
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Table):
            part.caption = f"{part.caption} {note}".strip()


def _format_subtitle(run: Run, frame: pd.DataFrame) -> str:
    software = f" TensorFlow {run.software.tensorflow}, Keras {run.software.keras}." if run.software else ""
    if run.host.stand_in:
        return f"Counted on {run.host.summary}: no real GPU, and no times.{software}"
    device_types = "/".join(frame.device_type.dropna().unique())
    verb = "Counted, with no times," if run.settings.counts_only else "Measured"
    return f"{verb} on {device_types + ' devices of ' if device_types else ''}{run.host.summary}.{software}"


def _build_status_sections(frame: pd.DataFrame, status: str) -> list[Section]:
    rows = frame[frame.status == status]
    if rows.empty:
        return []
    totals = f"{format_count(len(rows), 'case')}, for {format_count(rows.reason.nunique(), 'reason')}."
    table = details.build_reason_table(rows)
    return [Section(f"{status.capitalize()} cases", [totals, table], folded=status == "unsupported")]


def _build_detail_sections(ok: pd.DataFrame) -> list[Section]:
    sections = []
    if len(timed := ok[ok.step_seconds.notna()]):
        parts: list[Any] = list(sweep_plots.plot_step_times(timed))
        if len(replicated := timed[(timed.devices > 1) & timed.speedup.notna()]):
            legend = _SPEEDUP_LEGEND
            if (replicated.device_type == "CPU").any():
                legend += f" {_LOGICAL_CPU_LEGEND}"
            parts += [legend, details.build_speedup_table(replicated)]
        sections.append(Section("Step time by device count", parts, folded=True))
        sections.append(Section("Every case", [details.build_time_table(timed)], folded=True))
    if len(with_counts := ok[ok[list(metrics.COUNTS)].notna().any(axis=1)]):
        legend = _COUNT_LEGEND
        if ok[metrics.KERNELS.name].notna().any():
            legend += f" {_GPU_COUNT_LEGEND}"
        sections.append(Section("Every count", [legend, details.build_count_table(with_counts)], folded=True))
    if ok.plan.notna().any():
        sections.append(Section("Every plan", [details.build_plan_table(ok)], folded=True))
    return sections


def collect_warnings(run: Run) -> list[str]:
    warnings = list(run.warnings)
    if run.format != schema.FORMAT:
        return warnings
    if run.host.stand_in:
        warnings.append(_MOCK_WARNING)
    if not run.complete:
        warnings.append(
            f"The sweep is not finished, and {sum(r.waiting for r in run.results)} cases have no sample. If it "
            "has stopped, add --resume to complete it."
        )
    if not run.settings.counts_only and any(len(r.samples) == 1 for r in run.results if r.status == "ok"):
        warnings.append(
            "These intervals come from the rounds of one process. They are too narrow to gate on, because "
            "processes differ by more than rounds do."
        )
    return warnings + [f"{job} is {note}." for job, note in run.workloads.items() if "shrunk" in note]


def _build_provenance_table(run: Run) -> Table:
    facts = {
        "label": run.title,
        "date": run.created,
        "hardware": run.host.summary,
        "system": run.host.system,
        "memory": format_megabytes(run.host.memory_bytes),
    }
    gpus = [", ".join(f"{k} {v}" for k, v in gpu.items()) for gpu in run.host.gpus]
    facts |= {"GPU " + ", ".join(str(i) for i, same in enumerate(gpus) if same == gpu): gpu for gpu in gpus}
    facts |= {"lossscale": run.lossscale, "commit": run.commit}
    if run.software:
        facts |= run.software.model_dump(
            exclude={"packages"} if run.host.gpus else {"packages", "cuda", "cudnn", "nccl"}
        )
    if run.format == schema.FORMAT and not run.settings.counts_only:
        facts["samples"] = (
            f"{run.settings.processes} per case, each a fresh process with up to {run.settings.rounds} shuffled rounds"
        )
    properties = facts | run.workloads | run.variables
    return Table(["what", "value"], [[str(name), str(value)] for name, value in properties.items() if value])
