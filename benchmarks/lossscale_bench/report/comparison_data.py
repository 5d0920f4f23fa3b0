"""A comparison as data: the JSON document of `compare`, and the table of `comparison.csv` and the Python API."""

import math
from typing import TYPE_CHECKING, Any

from lossscale_bench.analysis.intervals import Estimate
from lossscale_bench.analysis.numerics_verdicts import METRICS, NumericsComparison, NumericsVerdict
from lossscale_bench.analysis.verdicts import BOTH, Comparison, Verdict
from lossscale_bench.report import conclusions
from lossscale_bench.report.pages import causes, numerics_comparison
from lossscale_bench.report.pages import comparison as comparison_page

if TYPE_CHECKING:
    import pandas as pd

_RATIO_KEYS = ("ratio", "low", "high")


def _build_ratio(estimate: Estimate | None) -> dict[str, float | None]:
    if estimate is None:
        return dict.fromkeys(_RATIO_KEYS)
    values = estimate.ratio, *estimate.interval
    return {key: None if math.isnan(value) else value for key, value in zip(_RATIO_KEYS, values)}


def _get_deciding_change(case: Verdict, default_metric: str) -> Estimate | None:
    metric = next((name for name, verdict in case.by_metric.items() if verdict == case.verdict), default_metric)
    return {"overhead": case.overhead, "time": case.time}.get(metric)


def _build_case(comparison: Comparison, case: Verdict) -> dict[str, Any]:
    return {
        "case_id": case.case_id,
        "verdict": case.verdict.value,
        "rose": case.rose,
        **_build_ratio(_get_deciding_change(case, comparison.metric)),
        "overhead": _build_ratio(case.overhead),
        "time": _build_ratio(case.time),
        "counts": {name: {"base": base, "new": new} for name, (base, new) in case.counts.items()},
        "samples": case.samples,
        "runs_needed": case.runs_needed,
        "note": conclusions.format_note(case),
        "baseline": [run.title for run in case.baseline],
    }


def _build_numerics_case(case: NumericsVerdict) -> dict[str, Any]:
    loss = case.changes.get("final_loss")
    means = {
        metric: {side: getattr(case.changes.get(metric), side, None) for side in ("base", "new")} for metric in METRICS
    }
    return {
        "case_id": case.case_id,
        "verdict": case.verdict.value,
        "rose": case.rose,
        **_build_ratio(loss.change if loss else None),
        **means,
        "failed_seeds": {"base": case.base_failure_count, "new": case.new_failure_count},
        "samples": case.seed_count,
        "note": numerics_comparison.format_note(case),
    }


def build_document(comparison: Comparison | NumericsComparison, strict: bool = False) -> dict[str, Any]:
    """Returns what `compare --format=json` prints."""
    if isinstance(comparison, NumericsComparison):
        status, cause = numerics_comparison.describe_outcome(comparison, strict)
        base, new = numerics_comparison.make_environment_runs(comparison)
        details: dict[str, Any] = {
            "metric": comparison.metrics[0],
            "warnings": numerics_comparison.collect_warnings(comparison),
            "changed": causes.build_document(base, new),
            "cases": [_build_numerics_case(case) for case in comparison.cases],
        }
    else:
        status, cause = conclusions.describe_outcome(comparison, strict)
        base = comparison.base
        new = comparison.new
        details = {
            "metric": comparison.metrics[0],
            "overall": _build_ratio(comparison.overall),
            "accepted": comparison.accepted.title if comparison.accepted else None,
            "warnings": comparison_page.collect_warnings(comparison),
            "cases": [
                {
                    **_build_case(comparison, case),
                    "changed": causes.build_document(*case.between) if case.between else None,
                    **causes.build_case_document(case.case_id, *comparison_page.get_case_runs(comparison, case)),
                }
                for case in comparison.cases
            ],
        }
    return {
        "status": int(status),
        "conclusion": cause,
        "base": base.title,
        "new": new.title,
        "hardware": {"base": base.host.summary, "new": new.host.summary},
        "judged": list(comparison.metrics),
        "threshold": comparison.threshold,
        "counts": {verdict.value: count for verdict, count in comparison.counts.items()},
        **details,
    }


def build_frame(comparison: Comparison | NumericsComparison) -> "pd.DataFrame":
    """Returns a row for each case. The columns are the case's JSON keys, with nested keys joined by underscores."""
    import pandas as pd

    if isinstance(comparison, NumericsComparison):
        rows = [_build_numerics_case(case) for case in comparison.cases]
    else:
        rows = [_build_case(comparison, case) for case in comparison.cases]
        for row, case in zip(rows, comparison.cases):
            row["baseline"] = comparison_page.format_run_range(case.baseline)
            row |= row.pop("counts")
    for row in rows:
        row["rose"] = ",".join(row["rose"])
    frame = pd.json_normalize(rows, sep="_") if rows else pd.DataFrame(columns=["case_id", "verdict"])
    ratio_columns = [*_RATIO_KEYS, *(f"{metric}_{key}" for metric in BOTH for key in _RATIO_KEYS)]
    dtypes = {column: "Int64" for column in frame if column.endswith(("_base", "_new", "_needed"))}
    dtypes |= {column: "float64" for column in frame if column in ratio_columns or column.startswith(METRICS)}
    return frame.astype(dtypes)
