"""How much training on N devices differs from training on one, and the likely cause."""

import dataclasses
import enum
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from lossscale_bench.errors import UsageError
from lossscale_bench.store import studies

NAIVE = "naive"  # The reduction that is run only for contrast.
# A gradient is a sum with much cancellation, so its tolerance is a multiple of the weights'.
_TOLERANCE_FACTORS = {"gradients": 30, "weights": 1, "losses": 1}


class MismatchCause(enum.Enum):
    ALL_STEPS_SKIPPED = enum.auto()
    ACCUMULATED_ERROR = enum.auto()
    NON_FINITE_LOSS = enum.auto()
    RANDOMNESS = enum.auto()
    SUM_OF_MEANS = enum.auto()
    DIVIDED_TWICE = enum.auto()
    UNSYNCHRONIZED_NORMALIZATION = enum.auto()
    OPTIMIZER = enum.auto()
    UNEVEN_SHARDS = enum.auto()
    WEIGHTED_SHARDS = enum.auto()


class Mismatch(NamedTuple):
    cause: MismatchCause
    first_step: int | None = None  # Counted from 1.
    first_variable: str = ""  # The variable that differs most in that step.


@dataclasses.dataclass
class Trace:
    """One training run. `gradients` and `weights` hold a sample of each variable, with a row for each step."""

    task: str
    devices: int
    reduction: str
    losses: np.ndarray
    gradients: np.ndarray
    weights: np.ndarray
    final: np.ndarray
    owners: np.ndarray  # The index of the variable that each sampled element belongs to.
    variables: list[str]
    batch_sizes: list[int]
    is_random: bool = False
    unsynchronized: Sequence[str] = ()
    skipped_steps: int = 0
    note: str = ""
    epoch: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: studies.Trace, directory: Path) -> Self:
        try:
            with np.load(directory / stored.file, allow_pickle=False) as arrays:
                return cls(**arrays, **stored.model_dump(exclude={"file"}))
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read {directory / stored.file}: {error}") from error


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest difference divided by the largest magnitude, or infinity if a value is not finite."""
    with np.errstate(invalid="ignore"):
        difference = np.max(np.abs(np.float64(actual) - expected))
        return float(np.nan_to_num(difference / (np.max(np.abs(expected)) or 1), nan=np.inf, posinf=np.inf))


def build_table(traces: Sequence[Trace], tolerance: float) -> pd.DataFrame:
    """Returns a row for each trace. Its `cause` is a `MismatchCause`, or None if it matches."""
    references = {trace.task: trace for trace in traces if trace.devices == 1}
    rows = []
    for trace in sorted(traces, key=lambda trace: list(references).index(trace.task)):
        reference = references[trace.task]
        errors = {
            "loss_error": compute_relative_error(trace.losses, reference.losses),
            "weight_error": compute_relative_error(trace.final, reference.final),
        }
        if trace.epoch:
            errors["metric_error"] = max(
                compute_relative_error(value, reference.epoch[name]) for name, value in trace.epoch.items()
            )
        mismatch = None
        if trace.skipped_steps >= len(trace.losses):
            mismatch = Mismatch(MismatchCause.ALL_STEPS_SKIPPED)
        elif max(errors.values()) > tolerance:
            mismatch = diagnose_mismatch(trace, reference, tolerance)
        rows.append(
            {
                "task": trace.task,
                "devices": trace.devices,
                "reduction": trace.reduction,
                **errors,
                "matches": mismatch is None,
                "first_step": mismatch.first_step if mismatch else None,
                "first_variable": mismatch.first_variable if mismatch else "",
                "cause": mismatch.cause if mismatch else None,
                "skipped_steps": trace.skipped_steps,
                **trace.epoch,
            }
        )
    return pd.DataFrame(rows).astype({"first_step": "Int64"})


def diagnose_mismatch(trace: Trace, reference: Trace, tolerance: float) -> Mismatch:
    for step in range(len(trace.losses)):
        for name, factor in _TOLERANCE_FACTORS.items():
            actual = getattr(trace, name)[step]
            expected = getattr(reference, name)[step]
            if compute_relative_error(actual, expected) > tolerance * factor:
                worst_index = np.argmax(np.nan_to_num(np.abs(actual - expected), nan=np.inf))
                variable = "" if name == "losses" else reference.variables[trace.owners[worst_index]]
                return Mismatch(_find_cause(trace, reference, step, name), step + 1, variable)
    return Mismatch(MismatchCause.ACCUMULATED_ERROR)


def _find_cause(trace: Trace, reference: Trace, step: int, differing_array: str) -> MismatchCause:
    actual = np.float64(trace.gradients[step])
    expected = np.float64(reference.gradients[step])
    has_even_shards = trace.batch_sizes[step] % trace.devices == 0
    if not np.isfinite(reference.losses[step]):
        return MismatchCause.NON_FINITE_LOSS
    if reference.is_random:
        return MismatchCause.RANDOMNESS
    if has_even_shards and compute_relative_error(actual, expected * trace.devices) < 0.01:
        return MismatchCause.SUM_OF_MEANS
    if has_even_shards and compute_relative_error(actual, expected / trace.devices) < 0.01:
        return MismatchCause.DIVIDED_TWICE
    if reference.unsynchronized:
        return MismatchCause.UNSYNCHRONIZED_NORMALIZATION
    if differing_array == "weights":
        return MismatchCause.OPTIMIZER
    return MismatchCause.WEIGHTED_SHARDS if has_even_shards else MismatchCause.UNEVEN_SHARDS
