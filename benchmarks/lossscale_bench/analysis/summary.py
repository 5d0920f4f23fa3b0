"""Builds the table behind summary.csv and every report."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lossscale_bench import metrics
from lossscale_bench.analysis import counts, intervals
from lossscale_bench.analysis.counts import BYTES
from lossscale_bench.analysis.samples import Samples
from lossscale_bench.cases import REFERENCE_POLICY, Case
from lossscale_bench.store.schema import Result, Run


def _list_interval_columns(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"]


_ADDED_COUNTS = [count.name for count in metrics.COUNTS.values() if count.has_added_column]
_CASE_COLUMNS = ["case_id", "name", *(field.name for field in dataclasses.fields(Case)), "job", "status", "reason"]
_FLOAT_COLUMNS = [
    *_list_interval_columns("step_seconds"),
    "added_seconds",
    *_list_interval_columns("overhead"),
    "added_to_compiled_seconds",
    *_list_interval_columns("over_compiled"),
    *("examples_per_second", "speedup", "first_step_seconds", "warmup_seconds", "alone_first_step_seconds"),
    *_list_interval_columns("over_stock"),
    *_list_interval_columns("over_float32"),
    *(f"{name}_over_bare" for name in BYTES),
    *(f"{name}_over_float32" for name in (*BYTES, "device_peak_bytes")),
]
_INTEGER_COLUMNS = [
    *("processes", "steps_to_break_even"),
    *metrics.COUNTS,
    *(f"{name}_added" for name in _ADDED_COUNTS),
    *("worker_peak_bytes", "device_peak_bytes", "alone_peak_bytes"),
]
_SAMPLE_FIELDS = ["cpu_seconds", "first_step_seconds", "warmup_seconds", "worker_peak_bytes", "device_peak_bytes"]
_RUN_COLUMNS = ["tensorflow", "keras", "release", "hardware"]
COLUMNS = [*_CASE_COLUMNS, *_FLOAT_COLUMNS, *_INTEGER_COLUMNS, "plan", "plan_reason", *_RUN_COLUMNS]
_DTYPES = dict.fromkeys(_FLOAT_COLUMNS, "float64") | dict.fromkeys(
    ["devices", "hosts", "size", "batch_size", *_INTEGER_COLUMNS], "Int64"
)


def build_summary(runs: Sequence[Run]) -> pd.DataFrame:
    """Returns one row for each case and run. A case that an interrupted sweep never reached has none."""
    rows = []
    for run in runs:
        samples = Samples(run)
        run_columns = {"release": run.title, "hardware": run.host.summary}
        if run.software:
            run_columns |= {"tensorflow": run.software.tensorflow, "keras": run.software.keras}
        for result in samples.results.values():
            row = _get_case_columns(result) | run_columns
            if result.status == "ok":
                row |= _compute_count_columns(result, samples)
                if not run.settings.counts_only:
                    row |= _compute_time_columns(result, samples)
            rows.append(row)
    return pd.DataFrame(rows, columns=COLUMNS).astype(_DTYPES)


def build_sample_frame(runs: Sequence[Run]) -> pd.DataFrame:
    """Returns one row for each case, run and process. These values are the unit of every interval and verdict."""
    rows = []
    for run in runs:
        samples = Samples(run)
        for result in (result for result in run.results if result.status == "ok"):
            times = samples.get_logs_by_process(result, "time")
            overheads = samples.get_logs_by_process(result, "overhead")
            for sample in result.samples:
                row = _get_case_columns(result) | sample.model_dump(include={"process", *_SAMPLE_FIELDS})
                row["step_seconds"] = math.exp(times.get(sample.process, math.nan))
                row["overhead"] = math.expm1(overheads.get(sample.process, math.nan))
                rows.append(row | {"rounds": len(sample.seconds), "release": run.title})
    values = ["step_seconds", "overhead", *_SAMPLE_FIELDS]
    columns = [*_CASE_COLUMNS, "process", "rounds", *values, "release"]
    frame = pd.DataFrame(rows, columns=columns).drop(columns=["status", "reason"])
    return frame.astype(dict.fromkeys(values, "float64") | {name: _DTYPES[name] for name in columns if name in _DTYPES})


def _get_case_columns(result: Result) -> dict[str, Any]:
    case = result.case
    axes = {"name": case.name, "job": case.job, **vars(case)} if case else {"name": result.case_id}
    return {"case_id": result.case_id, "status": result.status, "reason": result.reason, **axes}


def _compute_step_seconds(result: Result, samples: Samples) -> float:
    return math.exp(statistics.fmean(samples.get_logs(result, "time")))


def _get_byte_counts(result: Result | None) -> dict[str, int]:
    peaks = [sample.device_peak_bytes for sample in result.samples if sample.device_peak_bytes] if result else []
    sizes = {name: count for name, count in counts.get_known_counts(result).items() if name in BYTES}
    return sizes | ({"device_peak_bytes": max(peaks)} if peaks else {})


def _compute_count_columns(result: Result, samples: Samples) -> dict[str, Any]:
    known = counts.get_known_counts(result)
    bare = counts.get_known_counts(samples.get_partner(result))
    shared = known.keys() & bare.keys()
    row: dict[str, Any] = {name: known[name] for name in metrics.COUNTS if name in known}
    row |= {f"{name}_added": known[name] - bare[name] for name in _ADDED_COUNTS if name in shared}
    row |= {f"{name}_over_bare": known[name] / bare[name] - 1 for name in BYTES if name in shared}
    sizes = _get_byte_counts(result)
    if result.case and result.case.policy != REFERENCE_POLICY:
        float32 = _get_byte_counts(samples.get_partner(result, REFERENCE_POLICY))
        row |= {f"{name}_over_float32": sizes[name] / float32[name] - 1 for name in sizes.keys() & float32.keys()}
    if result.plan:
        row |= {"plan": result.plan.run, "plan_reason": result.plan.reason}
    return row | sizes | {"processes": len(result.samples)}


def _compute_first_step_seconds(result: Result) -> float | None:
    seconds = [sample.first_step_seconds for sample in result.samples if sample.first_step_seconds is not None]
    return statistics.median(seconds) if seconds else None


def _compute_steps_to_break_even(result: Result, samples: Samples) -> int | None:
    """Returns the steps that amortize a first step slower than stock's, or None without a significant gain."""
    stock = samples.get_partner(result, "stock")
    ratio = samples.estimate_ratio(result, "stock")
    # The interval over the rounds of one process is too narrow to establish a gain.
    if stock is None or ratio is None or len(samples.get_logs_by_process(result, "overhead", "stock")) < 2:
        return None
    first_step = _compute_first_step_seconds(result)
    stock_first_step = _compute_first_step_seconds(stock)
    if first_step is None or stock_first_step is None or not ratio.interval[1] < 1:
        return None
    saved_seconds = (1 - ratio.ratio) * _compute_step_seconds(stock, samples)
    return max(0, math.ceil(round((first_step - stock_first_step) / saved_seconds, 6)))


def _build_ratio_columns(column: str, ratio: intervals.Estimate) -> dict[str, float]:
    return {name: value - 1 for name, value in zip(_list_interval_columns(column), (ratio.ratio, *ratio.interval))}


def _compute_time_columns(result: Result, samples: Samples) -> dict[str, Any]:
    time = intervals.estimate_mean(samples.get_logs(result, "time"))
    row: dict[str, Any] = dict(zip(_list_interval_columns("step_seconds"), (time.ratio, *time.interval)))
    for column in ("first_step_seconds", "warmup_seconds", "worker_peak_bytes"):
        if values := [value for sample in result.samples if (value := getattr(sample, column)) is not None]:
            row[column] = max(values) if column.endswith("bytes") else statistics.median(values)
    if result.alone:
        row["alone_peak_bytes"] = result.alone.device_peak_bytes or result.alone.peak_bytes
        row["alone_first_step_seconds"] = result.alone.first_step_seconds
    case = result.case
    if case is None:
        return row
    baselines = [("bare", "overhead", "added_seconds")]
    if case.compiles:
        baselines.append(("compiled", "over_compiled", "added_to_compiled_seconds"))
    for implementation, ratio_column, seconds_column in baselines:
        if (partner := samples.get_partner(result, implementation)) and (
            ratio := samples.estimate_ratio(result, implementation)
        ):
            row |= _build_ratio_columns(ratio_column, ratio)
            row[seconds_column] = (ratio.ratio - 1) * _compute_step_seconds(partner, samples)
    if case.implementation.startswith("lossscale") and (ratio := samples.estimate_ratio(result, "stock")):
        row |= _build_ratio_columns("over_stock", ratio)
        row["steps_to_break_even"] = _compute_steps_to_break_even(result, samples)
    if case.policy != REFERENCE_POLICY and (ratio := samples.estimate_ratio(result, REFERENCE_POLICY)):
        row |= _build_ratio_columns("over_float32", ratio)
    if examples := result.samples[0].examples:
        row["examples_per_second"] = examples / time.ratio
    single = samples.results.get(dataclasses.replace(case, devices=1, hosts=1).case_id)
    if single and single.status == "ok":  # Each replica has its own batch, so the work grows with the device count.
        row["speedup"] = case.devices * _compute_step_seconds(single, samples) / time.ratio
    return row
