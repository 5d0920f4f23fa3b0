"""Google Benchmark's JSON, which CI dashboards read. A repetition is a sample."""

import contextlib
import datetime
import json
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from lossscale_bench import files
from lossscale_bench.store import durations
from lossscale_bench.store.schema import Host, Result, Run

FORMAT = "google-benchmark"
# The keys of the context that describe the build and the clock. They are stored as the run's variables.
BUILD_KEYS = ("library_build_type", "library_version", "cpu_scaling_enabled", "aslr_enabled")
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_STATISTIC_SUFFIXES = ("_mean", "_median", "_stddev", "_cv")
_FIT_SUFFIXES = ("_BigO", "_RMS")
_ONLY_AGGREGATES = "only aggregates. Run the benchmark without --benchmark_report_aggregates_only"


class _Row(pydantic.BaseModel):
    name: str
    run_name: str | None = None
    run_type: str | None = None
    family_index: int | None = None
    per_family_instance_index: int | None = None
    repetitions: int = 0
    repetition_index: int | None = None
    real_time: float | None = None
    cpu_time: float | None = None
    time_unit: Literal["ns", "us", "ms", "s"] = "ns"
    error_occurred: bool = False
    error_message: str = "the benchmark reported an error"
    skipped: bool = False
    skip_message: str = "skipped"


class _Cache(pydantic.BaseModel):
    type: str = ""
    level: int = 0
    size: int = 0


class _Context(pydantic.BaseModel, extra="allow", coerce_numbers_to_str=True):
    """`mhz_per_cpu` is the clock at one moment, so it does not identify the hardware. The cache sizes do."""

    date: str | None = None
    host_name: str | None = None
    cpu_model: str = ""
    num_cpus: int | None = None
    caches: Annotated[list[_Cache], pydantic.Field(fail_fast=True)] = []


class _File(pydantic.BaseModel):
    context: _Context = _Context()
    benchmarks: Annotated[list[_Row], pydantic.Field(fail_fast=True)]
    failed_benchmarks: dict[str, str] = {}  # Written by `write_run`: the reason of each case that failed.


def _get_aggregated_name(row: _Row, names: set[str]) -> str | None:
    """Returns the benchmark that `row` aggregates, "" for a fit over a family, or None if `row` is a measurement.

    In files without `run_type` only a suffix marks an aggregate. It counts beside the benchmark's own row or another
    aggregate of it, so that a lone `BM_running_mean` stays a case.
    """
    stem, separator, ending = row.name.rpartition("_")
    suffix = separator + ending
    if row.run_type is not None:
        if row.run_type != "aggregate":
            return None
        return "" if suffix in _FIT_SUFFIXES else row.run_name or stem
    if row.error_occurred or row.skipped:
        return None
    if suffix in _FIT_SUFFIXES:
        return "" if not row.real_time or stem in names or names >= {stem + fit for fit in _FIT_SUFFIXES} else None
    has_sibling = any(stem + other in names for other in ("", *_STATISTIC_SUFFIXES) if other != suffix)
    return stem if suffix in _STATISTIC_SUFFIXES and has_sibling else None


def _assign_case_ids(rows: Sequence[_Row], aggregated_names: Sequence[str | None]) -> list[str]:
    """Returns an id for each measurement. Two benchmarks that are registered under one name must not be pooled.

    Their family indices distinguish them. In older files a repeated repetition index does, or aggregates between them.
    """
    keys = []
    repetition_counts = Counter[Any]()
    aggregate_block_counts = Counter[str]()
    for previous, row, aggregated in zip([None, *aggregated_names], rows, aggregated_names):
        name = unicodedata.normalize("NFC", row.name if aggregated is None else aggregated)
        if aggregated is not None:
            if aggregated != previous:
                aggregate_block_counts[name] += 1
            continue
        family = (-1 if row.family_index is None else row.family_index, row.per_family_instance_index or 0)
        occurrence = 1
        if row.repetitions > 1 and row.repetition_index is not None:
            repetition_counts[name, family, row.repetition_index] += 1
            occurrence = repetition_counts[name, family, row.repetition_index]
        elif row.family_index is None:
            occurrence += aggregate_block_counts[name]
        keys.append((name, family, occurrence))
    case_ids = {}
    family_counts = Counter[str]()
    for key in sorted(set(keys)):
        name = key[0]
        family_counts[name] += 1
        case_ids[key] = name if family_counts[name] == 1 else f"{name} (family {family_counts[name]})"
    return [case_ids[key] for key in keys]


def _select_time_fields(row: _Row, case_id: str) -> dict[str, str]:
    """Returns the field that each case of `row` is judged by.

    The `cpu_time` of a `/process_time` benchmark covers all threads, so either time can rise without the other. The
    one that Google Benchmark uses for it keeps the plain id.
    """
    options = row.name.split("/")[1:]
    if "process_time" not in options:
        return {case_id: "real_time"}
    if "real_time" in options or "manual_time" in options:
        return {case_id: "real_time", f"{case_id} (cpu_time)": "cpu_time"}
    return {case_id: "cpu_time", f"{case_id} (real_time)": "real_time"}


def _build_host(context: _Context) -> Host:
    caches = [
        f"L{cache.level}{cache.type[:1].lower().replace('u', '')} {cache.size / 1024:g} KiB"
        for cache in sorted(context.caches, key=lambda cache: (cache.level, cache.type))
    ]
    cpu = ", ".join(filter(None, [context.cpu_model, *caches]))
    return Host(cpu=cpu, cores=context.num_cpus, name=context.host_name)


def read_document(document: Any) -> Run:
    parsed = _File.model_validate(document)
    names = {row.name for row in parsed.benchmarks}
    names |= {name.partition("/")[0] for name in names if not name.endswith(_STATISTIC_SUFFIXES)}  # Families.
    aggregated_names = [_get_aggregated_name(row, names) for row in parsed.benchmarks]
    rows = [row for row, aggregated in zip(parsed.benchmarks, aggregated_names) if aggregated is None]
    if parsed.benchmarks and not rows:
        raise ValueError(f"it holds {_ONLY_AGGREGATES}")
    results: dict[str, Result] = {}
    errors = []
    for row, row_id in zip(rows, _assign_case_ids(parsed.benchmarks, aggregated_names)):
        for case_id, field in _select_time_fields(row, row_id).items():
            result = results.setdefault(case_id, Result(case_id=case_id))
            if row.error_occurred:
                result.status = "failed"
                result.reason = row.error_message
            elif not row.skipped:
                time = getattr(row, field)
                seconds = None if time is None else time * _UNIT_SECONDS[row.time_unit]
                errors.append(durations.add_duration(result, seconds, field))
            elif result.status == "ok":
                result.status = "unsupported"
                result.reason = row.skip_message
    if errors and all(errors):
        raise ValueError(f"no benchmark in it has a time: {errors[0]}")
    for name in (unicodedata.normalize("NFC", aggregated) for aggregated in aggregated_names if aggregated):
        results.setdefault(name, Result(case_id=name, status="unsupported", reason=f"the file has {_ONLY_AGGREGATES}"))
    for name, reason in parsed.failed_benchmarks.items():
        results[name] = Result(case_id=name, status="failed", reason=reason)
    extra = parsed.context.model_extra or {}
    variables = {key: str(extra[key]).lower() for key in BUILD_KEYS if key in extra}
    run = Run(format=FORMAT, host=_build_host(parsed.context), variables=variables, results=list(results.values()))
    with contextlib.suppress(ValueError):  # Old releases wrote dates in the locale's format.
        run.created = datetime.datetime.fromisoformat(parsed.context.date or "")
    return run


def write_run(run: Run, path: Path) -> None:
    """Writes `run`. A failed case gets no row, because dashboards plot a row's time even if it reports an error."""
    rows = []
    for result in (result for result in run.results if result.status == "ok"):
        for index, sample in enumerate(result.samples):
            row = {
                "name": result.case_id,
                "run_name": result.case_id,
                "run_type": "iteration",
                "threads": 1,
                "time_unit": "ms",
                "repetitions": len(result.samples),
                "repetition_index": index,
                "iterations": len(sample.seconds) * sample.steps_per_round,
                "real_time": statistics.median(sample.seconds) * 1e3,
            }
            if sample.cpu_seconds is not None:
                row["cpu_time"] = sample.cpu_seconds * 1e3
            rows.append(row)
    context = {
        "date": run.created and run.created.isoformat(),
        "executable": "lossscale",
        "cpu_model": run.host.cpu,
        "num_cpus": run.host.cores,
    }
    document: dict[str, Any] = {"context": context, "benchmarks": rows}
    if failures := {result.case_id: result.reason for result in run.results if result.status == "failed"}:
        document["failed_benchmarks"] = failures
    files.write_text(path, json.dumps(document, indent=1) + "\n")
