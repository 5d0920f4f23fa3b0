"""The report of `numerics`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lossscale_bench.analysis import numerics, recommendation, summary
from lossscale_bench.analysis.advice import DEFAULT_SCALE_EXPONENT, TrainingVerdict
from lossscale_bench.report.formats import render, tensorboard
from lossscale_bench.report.page import Page, Section, Table, format_number, format_percent
from lossscale_bench.report.pages import advice as advice_page
from lossscale_bench.report.pages import recommendation as recommendation_page
from lossscale_bench.report.pages import sweep
from lossscale_bench.report.plots import numerics_plots
from lossscale_bench.store.schema import Run
from lossscale_bench.store.studies import Study

Results = Sequence[dict[str, Any]]


def describe_safe_scales(
    task: str, probes: pd.DataFrame, fixed_verdict: str | None, unscaled_verdict: str | None
) -> str:
    """The verdicts on training with the fixed scale and with none take precedence over the histograms."""
    if probes.empty:
        return f"{task}: no finite non-zero gradient was seen, so no scale can be advised."
    low, high = numerics.find_safe_exponents(probes)
    is_default_safe = low <= DEFAULT_SCALE_EXPONENT <= high
    limits = (
        f"Keeping 99% of each layer's gradients takes a scale of 2^{low} or more, and above 2^{high} some overflow."
    )
    if fixed_verdict == TrainingVerdict.AS_WELL:
        text = f"{task}: the fixed scale of 2^15 trains as well as float32. {limits}"
        return text if is_default_safe else f"{text} What 2^15 loses did no harm in these runs."
    if unscaled_verdict == TrainingVerdict.AS_WELL:
        return f"{task}: it trains as well as float32 with no scale. {limits} The underflow did no harm in these runs."
    if low > high:
        return f"{task}: no fixed scale is safe. {limits} Use a dynamic scale."
    text = f"{task}: fixed scales from 2^{low} to 2^{high} fit the gradients. {limits}"
    if is_default_safe and fixed_verdict == TrainingVerdict.WORSE:
        text += " Yet 2^15 trains worse than float32: see the advice."
    return text


def _get_verdict(advice: dict[str, Any], task: Any, policy: Any, scaling: Any) -> str | None:
    return advice.get(task, {}).get("verdicts", {}).get(policy, {}).get(scaling)


def _build_runs_table(table: pd.DataFrame, advice: dict[str, Any]) -> Table:
    rows = []
    for task, runs in table.groupby("task", sort=False):
        reference = runs[runs.dtype_policy == "float32"].settled_loss.median(skipna=False)
        for (policy, scaling), seeds in runs.groupby(["dtype_policy", "loss_scaling"], sort=False):
            losses = seeds.settled_loss
            loss_range = "not finite"
            if np.isfinite(losses).all():
                loss_range = f"{losses.median():.4g} ({losses.min():.4g} to {losses.max():.4g})"
            rows.append(
                [
                    str(task),
                    numerics_plots.format_setting(seeds.iloc[0]),
                    loss_range,
                    format_percent((losses.median(skipna=False) - reference) / abs(reference)) if reference else "",
                    _get_verdict(advice, task, policy, scaling) or "",
                    f"{seeds.skipped_steps.mean():.1f}",
                    format_number(seeds.underflowed.mean(), ".2%"),
                    ", ".join(seeds.status[seeds.status != "ok"].unique()) or "ok",
                ]
            )
    headers = ["task", "training", "loss: median (range)", "against float32", "verdict", "skipped steps"]
    return Table([*headers, "underflowed", "status"], rows)


def _build_runs_section(table: pd.DataFrame, results: Results, advice: dict[str, Any]) -> Section:
    legend = (
        f"Seeds: {table.seed.nunique()}. A run's loss is the median of five evaluations in its last tenth. Underflowed "
        "is the fraction of the float32 run's non-zero gradients that float16 would lose at that run's scale."
    )
    remarks = []
    for result in results:
        task = result["task"]
        policy = result["dtype_policy"]
        if result["error"]:
            remarks.append(f"{task} raises in {policy}: {result['error']}")
        elif result["starts_non_finite"]:
            remarks.append(f"{task} was not trained in {policy}: its loss is not finite before the first step.")
    return Section("Every run", [_build_runs_table(table, advice), legend, *dict.fromkeys(remarks)])


def _build_task_section(task: str, results: Results, probes: pd.DataFrame) -> Section:
    section = Section(task, [])
    if results[0]["note"]:
        section.parts.append(f"This is {results[0]['note']}.")
    section.parts.append(numerics_plots.plot_curves(task, results))
    if len(probes):
        dynamic_scales = [each["scales"] for each in results if each["loss_scaling"] == "dynamic" and each["scales"]]
        exponent = np.median(np.log2(dynamic_scales[0])).round() if dynamic_scales else DEFAULT_SCALE_EXPONENT
        section.parts.append(numerics_plots.plot_histograms(task, probes, float(2**exponent)))
    return section


def _write_tensorboard_logs(results: Results, output_directory: Path) -> None:
    logs: dict[str, list[tuple[int, Any]]] = {}
    for result in results:
        series = {f"loss/{result['task']}": result["losses"]}
        if result["loss_scaling"] != "none":
            series[f"loss_scale/{result['task']}"] = result["scales"]
        name = f"{result['dtype_policy']}_{result['loss_scaling']}_seed{result['seed']}"
        logs.setdefault(name, []).extend(tensorboard.build_curves(series))
    tensorboard.write_logs(output_directory, logs)


def write_report(study: Study, timing_run: Run | None, output_directory: Path) -> None:
    """`timing_run` times a saved model's policies, and may be incomplete."""
    results = [run.model_dump() for run in study.trainings if not run.trial]
    advice = dict(study.advice)
    table = numerics.build_table(results)
    render.write_csv(table, output_directory / "numerics.csv")
    _write_tensorboard_logs(results, output_directory)
    runs_section = _build_runs_section(table, results, advice)
    task_sections = []
    scales_section = Section("Safe fixed scales", [])
    for task in table.task.unique():
        probes = numerics.collect_probes(results, task)
        task_sections.append(_build_task_section(task, [each for each in results if each["task"] == task], probes))
        verdicts = (_get_verdict(advice, task, "mixed_float16", scaling) for scaling in ("fixed", "none"))
        scales_section.parts.append(describe_safe_scales(task, probes, *verdicts))
    opening = [advice_page.build_section(advice)] if advice else []
    warnings = study.warnings
    if timing_run and timing_run.complete:
        (task,) = advice
        times = summary.build_summary([timing_run])
        advice[task] = advice[task] | recommendation.recommend_policy(advice[task], times)
        opening = [
            recommendation_page.build_section(advice[task], table, timing_run, times),
            advice_page.build_section(advice, "Training in 16 bits, regardless of speed"),
        ]
        warnings += sweep.collect_warnings(timing_run)
    elif study.job["saved"]:
        advice = {task: entry | {"recommended": None, "finished": False} for task, entry in advice.items()}
    if advice:
        advice_page.write_json(advice, output_directory)
    sections = [*opening, runs_section, *task_sections, scales_section]
    page = Page("Training under each dtype policy and loss scale", f"Trained on {study.setting}", warnings, sections)
    render.print_page(page, [*opening, runs_section, scales_section])
    tensorboard.print_pointers(render.write_html(page, output_directory))
