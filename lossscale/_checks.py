"""Validation of settings."""

import numbers
from typing import Any

# Within these, a scale and its reciprocal are both normal float32 numbers.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def validate_scale(name: str, value: Any) -> float:
    if not (_is_real(value) and SMALLEST_SCALE <= float(value) <= LARGEST_SCALE):
        raise ValueError(f"{name} must be a positive, finite number from 2**-126 to 2**126, got {value!r}.")
    return float(value)


def validate_interval(name: str, value: Any, low: float, high: float) -> float:
    if not (_is_real(value) and low < float(value) < high):
        raise ValueError(f"{name} must be a number above {low:g} and below {high:g}, got {value!r}.")
    return float(value)


def validate_count(name: str, value: Any) -> int:
    if not (_is_real(value) and 1 <= value < 2**63 and value == int(value)):
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}.")
    return int(value)


def validate_scale_range(initial: Any, low: Any, high: Any) -> tuple[float, float, float]:
    initial, low, high = (
        validate_scale("initial_loss_scale", initial),
        validate_scale("min_scale", low),
        validate_scale("max_scale", high),
    )
    if not low <= initial <= high:
        raise ValueError(
            f"initial_loss_scale ({initial:g}) must lie between min_scale ({low:g}) and max_scale ({high:g}). "
            "Change it, or widen the range."
        )
    return initial, low, high
