"""How each dtype policy and loss scale affected training, and which scales fit a model's gradients."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lossscale_bench.analysis.advice import STALLED_STEP_COUNT

# In float16, values below 2**-25 round to 0, and 2**16 overflows.
UNDERFLOW_EXPONENT = -25
OVERFLOW_EXPONENT = 16
MAXIMUM_UNDERFLOW_FRACTION = 0.01


class RunStatus(enum.StrEnum):
    """The values of `status` in numerics.csv."""

    OK = "ok"
    DIVERGED = "diverged"
    STALLED = "stuck"
    ERROR = "error"


def collect_probes(results: Sequence[dict[str, Any]], task: str) -> pd.DataFrame:
    """Returns the unscaled gradients' histograms from the float32 run: step, layer, kind, exponent and count."""
    rows = [row for result in results if result["task"] == task for row in result["probes"]]
    return pd.DataFrame(rows, columns=["step", "layer", "kind", "exponent", "count"])


def compute_underflow_fraction(probes: pd.DataFrame, scales: Any) -> float:
    """Returns the fraction of non-zero values that float16 rounds to 0. `scales` is one scale, or one per step."""
    if probes.empty:
        return np.nan
    shift = np.log2(np.asarray(scales)[probes.step] if np.ndim(scales) else np.asarray(scales))
    return float(probes["count"][probes.exponent + shift < UNDERFLOW_EXPONENT].sum() / probes["count"].sum())


def find_safe_exponents(probes: pd.DataFrame) -> tuple[int, int]:
    """Returns `low` and `high`: scales from 2**low to 2**high lose at most 1% of any layer's gradients to underflow,
    and none to overflow. The range may be empty."""

    def find_minimum_exponent(rows: pd.DataFrame) -> int:
        fractions = rows.groupby("exponent")["count"].sum().cumsum() / rows["count"].sum()
        return UNDERFLOW_EXPONENT - int(fractions.index[fractions > MAXIMUM_UNDERFLOW_FRACTION][0])

    low = max(find_minimum_exponent(rows) for _, rows in probes.groupby(["layer", "kind"]))
    # Values from 65520 round to infinity, so the largest exponent is left unused.
    return low, OVERFLOW_EXPONENT - 2 - int(probes.exponent.max())


def get_status(result: dict[str, Any]) -> RunStatus:
    if result.get("error"):
        return RunStatus.ERROR
    if not np.isfinite(result["final_loss"]):
        return RunStatus.DIVERGED
    return RunStatus.STALLED if all(result["skipped"][-STALLED_STEP_COUNT:]) else RunStatus.OK


def build_table(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    probes = {task: collect_probes(results, task) for task in {result["task"] for result in results}}
    rows = []
    for result in results:
        underflow_fraction = np.nan
        if result["dtype_policy"] == "mixed_float16" and result["scales"]:
            underflow_fraction = compute_underflow_fraction(probes[result["task"]], result["scales"])
        rows.append(
            {
                **{key: result[key] for key in ("task", "dtype_policy", "loss_scaling", "seed", "final_loss")},
                "skipped_steps": int(sum(result["skipped"])),
                "status": get_status(result).value,
                "final_scale": result["scales"][-1] if result["scales"] else np.nan,
                "underflowed": underflow_fraction,
                "settled_loss": np.median(result.get("late_losses", result["final_loss"])),
            }
        )
    return pd.DataFrame(rows)
