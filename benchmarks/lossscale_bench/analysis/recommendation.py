"""Which dtype policy to use on the measured host: one that trains as well as float32, and is faster or smaller."""

import enum
import math
from typing import Any

import pandas as pd

from lossscale_bench.analysis.advice import TrainingVerdict
from lossscale_bench.cases import REFERENCE_POLICY

TIME_THRESHOLD = 0.05  # The whole confidence interval must show at least this fraction of the time saved.
MEMORY_THRESHOLD = 0.2  # Or this fraction of the memory, with at most TIME_THRESHOLD more time.
MINIMUM_SAVED_BYTES = 2**26


class PolicyOutcome(enum.StrEnum):
    """Why a policy is or is not recommended. The values are stored in advice.json."""

    FASTER = "faster"
    SMALLER = "smaller"
    SLOWER = "slower"
    NO_GAIN = "no gain shown"
    NOT_TIMED = "not timed"
    TRAINS_WORSE = "trains worse"
    TRAINING_INCONCLUSIVE = "training not shown"


def _nan_to_none(value: Any) -> Any:
    return None if pd.isna(value) else value


def _judge_policy(verdict: str | None, row: Any, float32_row: Any) -> PolicyOutcome:
    if verdict == TrainingVerdict.WORSE:
        return PolicyOutcome.TRAINS_WORSE
    if verdict != TrainingVerdict.AS_WELL:
        return PolicyOutcome.TRAINING_INCONCLUSIVE
    if row is None or pd.isna(row.over_float32_high):
        return PolicyOutcome.NOT_TIMED
    if row.over_float32_high < -TIME_THRESHOLD:
        return PolicyOutcome.FASTER
    saved_fraction = -(_nan_to_none(row.device_peak_bytes_over_float32) or 0)
    if (
        saved_fraction > MEMORY_THRESHOLD
        and saved_fraction * float32_row.device_peak_bytes > MINIMUM_SAVED_BYTES
        and row.over_float32_high < TIME_THRESHOLD
    ):
        return PolicyOutcome.SMALLER
    return PolicyOutcome.SLOWER if row.over_float32_low > 0 else PolicyOutcome.NO_GAIN


def recommend_policy(advice: dict[str, Any], timed: pd.DataFrame) -> dict[str, Any]:
    """Returns the keys that advice.json gains from the summary `timed`, which has one case for each policy."""
    rows = {row.policy: row for row in timed[timed.status == "ok"].itertuples()}
    outcomes = {
        policy: _judge_policy(recipe["verdict"], rows.get(policy), rows.get(REFERENCE_POLICY))
        for policy, recipe in advice["recipes"].items()
        if policy != REFERENCE_POLICY
    }

    def get_rank(policy: str) -> tuple[bool, float]:
        return outcomes[policy] != PolicyOutcome.FASTER, _nan_to_none(rows[policy].step_seconds) or math.inf

    candidates = [policy for policy in outcomes if outcomes[policy] in (PolicyOutcome.FASTER, PolicyOutcome.SMALLER)]
    best = min(candidates, key=get_rank, default=REFERENCE_POLICY)

    def get_column(column: str, value_type: type) -> dict[str, Any]:
        values = {policy: _nan_to_none(getattr(rows.get(policy), column, None)) for policy in advice["recipes"]}
        return {policy: None if value is None else value_type(value) for policy, value in values.items()}

    return {
        "recommended": best,
        "recommended_code": advice["recipes"][best]["code"] if advice["trains"][REFERENCE_POLICY] else None,
        "reasons": outcomes,
        "step_seconds": get_column("step_seconds", float),
        "peak_bytes": get_column("device_peak_bytes", int),
    }
