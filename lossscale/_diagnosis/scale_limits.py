"""Reads the loss scale of an optimizer or of a tape."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from lossscale.scales import LossScale


@dataclasses.dataclass(frozen=True)
class ScaleLimits:
    """The exponents of the lowest and highest scale to try, the current scale, and whether that can change."""

    lowest_exponent: int = 0
    highest_exponent: int = 24
    current: float | None = None
    is_dynamic: bool = False


def get_scale_limits(scaler: Any) -> ScaleLimits:
    """`scaler` is an optimizer, a `LossScale` or None."""
    scale = getattr(scaler, "loss_scale", None) if isinstance(scaler, keras.optimizers.Optimizer) else scaler
    if isinstance(scale, LossScale):
        current = float(scale())
        is_dynamic = bool(scale.state)
        lowest = scale.min_scale if is_dynamic else min(current, 1.0)
        highest = max(getattr(scale, "max_scale", 2.0**24), current)
        return ScaleLimits(math.floor(math.log2(lowest)), math.floor(math.log2(highest)), current, is_dynamic)
    if isinstance(scaler, keras.optimizers.LossScaleOptimizer):
        current = tf.convert_to_tensor(scaler.dynamic_scale) if scaler.built else scaler.initial_scale
        return ScaleLimits(current=float(current), is_dynamic=True)
    if scaler is None:
        return ScaleLimits()
    return ScaleLimits(current=float(getattr(scaler, "loss_scale_factor", None) or 1))
