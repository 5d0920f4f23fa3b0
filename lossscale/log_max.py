"""A scale that predicts the next gradient's size."""

import math
import statistics
from typing import Any

import keras
import tensorflow as tf

from lossscale import _checks
from lossscale._variables import State
from lossscale.scales import LossScale

_LOG2_FLOAT16_MAX = math.log2(65504)
_HEADROOM_DECAY = 1 / 2000  # It tries a higher scale as rarely as the default dynamic scale does.
_PRIOR_VARIANCE = 4.0  # Of log2(peak), until it has been seen: a spread of four times either way.


@keras.saving.register_keras_serializable(package="lossscale")
class LogMaxLossScale(LossScale):
    """Sets the scale so that the next step overflows float16 with a chosen probability.

    It keeps the running mean and variance of `log2(largest unscaled gradient)`, takes them for a
    normal distribution with upper quantile `z`, and uses the power of two below

        65504 / 2 ** (mean + max(z * deviation, headroom))

    An overflow at least halves the scale and raises `headroom` to match, since an intermediate
    value may be larger than any weight's gradient. `headroom` fades by 1 in 2000 good steps.

    >>> float(LogMaxLossScale(1024, overflow_probability=1e-5)())
    1024.0

    Args:
        initial_loss_scale: the scale until a finite gradient other than 0 has been seen.
        overflow_probability: the share of steps that may overflow.
        decay: how much of the statistics each step keeps. They span about `1 / (1 - decay)` steps.
        min_scale: its floor. By default 1 in a wrapper, and in a tape whatever makes the gradients finite.
        max_scale: its cap.
    """

    needs_peak = True

    def __init__(
        self,
        initial_loss_scale: float = 2**15,
        overflow_probability: float = 1e-4,
        decay: float = 0.99,
        *,
        min_scale: float | None = None,
        max_scale: float = 2**24,
    ) -> None:
        self._set_range(initial_loss_scale, min_scale, max_scale)
        self.overflow_probability = _checks.validate_interval("overflow_probability", overflow_probability, 0, 0.5)
        self.decay = _checks.validate_interval("decay", decay, 0, 1)
        super().__init__()

    def initial_state(self) -> dict[str, float | int]:
        return {"scale": self.initial_loss_scale, "mean": 0.0, "variance": _PRIOR_VARIANCE, "headroom": 0.0, "seen": 0}

    def next_state(self, state: State, finite: tf.Tensor, peak: tf.Tensor | None) -> State:
        assert peak is not None
        informative = finite & (peak > 0) & tf.math.is_finite(peak)
        first = tf.equal(state["seen"], 0)
        seen = state["seen"] + tf.cast(informative, tf.int64)
        # A plain average until the window is full. The prior variance counts as the first value's.
        rate = tf.where(informative, tf.maximum(1 / tf.cast(tf.maximum(seen, 1), tf.float32), 1 - self.decay), 0.0)
        error = _compute_log2(tf.where(informative, peak, 1.0)) - state["mean"]
        mean = state["mean"] + rate * error
        variance = tf.where(first, state["variance"], (1 - rate) * (state["variance"] + rate * error**2))
        headroom = tf.maximum(state["headroom"] - _HEADROOM_DECAY, 0.0)
        z = -statistics.NormalDist().inv_cdf(self.overflow_probability)
        predicted = self._clip_scale(
            _compute_power_of_two(_LOG2_FLOAT16_MAX - mean - tf.maximum(z * tf.sqrt(variance), headroom)), state
        )
        statistics_state = {"mean": mean, "variance": variance, "seen": seen}
        finite_state = {
            **statistics_state,
            "scale": tf.where(informative, predicted, state["scale"]),
            "headroom": headroom,
        }
        overflow_state = self.retried_state(state, self._clip_scale(state["scale"] * self.backoff, state))
        return {name: tf.where(finite, finite_state[name], overflow_state[name]) for name in state}

    def retried_state(self, state: State, scale: tf.Tensor) -> State:
        # Half a power of two short of the next one up, so that the scale stays down while headroom fades.
        needed = _LOG2_FLOAT16_MAX - state["mean"] - _compute_log2(scale) - 0.5
        headroom = tf.where(state["seen"] > 0, tf.maximum(state["headroom"], needed), 0.0)
        return {**state, "scale": scale, "headroom": headroom}

    def get_config(self) -> dict[str, Any]:
        return self._select_config("initial_loss_scale overflow_probability decay min_scale max_scale")


def _compute_log2(value: tf.Tensor) -> tf.Tensor:
    return tf.math.log(value) / math.log(2)


def _compute_power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    """Exactly `2 ** floor(exponent)`, from its bits: a device's `pow` may be off in the last digit."""
    biased = tf.cast(tf.clip_by_value(tf.floor(exponent), -126.0, 127.0), tf.int32) + 127
    return tf.bitcast(biased * 2**23, tf.float32)
