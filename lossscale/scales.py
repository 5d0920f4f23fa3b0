"""The loss scales: rules that say what to multiply the loss by."""

import abc
import math
from typing import Any, Self

import keras
import tensorflow as tf

from lossscale import _checks, _variables
from lossscale._provenance import hooks
from lossscale._variables import State


class LossScale(tf.Module, abc.ABC):
    """What all scales share. A new rule supplies `initial_state`, `next_state` and `get_config`.

    Attributes:
        state: the variables that hold the rule's state, by name. Empty if the scale never moves.
        min_scale: the floor. By default 1, or the first scale if that is lower. Unless it has been set,
            a tape goes below it for gradients that are finite only there.
        backoff: the factor by which a tape lowers the scale for another try.
        skip_nonfinite: whether gradients are checked at all.
        needs_peak: whether `next_state` is given the largest gradient.
    """

    min_scale: float
    backoff: float = 0.5
    skip_nonfinite: bool = True
    needs_peak: bool = False

    def __init__(self) -> None:
        super().__init__(name="loss_scale")
        initial = self.initial_state()
        if "scale" not in initial and (type(self).__call__, type(self)._get_value) == (
            LossScale.__call__,
            LossScale._get_value,
        ):
            raise ValueError(f'{type(self).__name__}.initial_state() must give a "scale", got {initial!r}.')
        self._default_floor = None if hasattr(self, "min_scale") else min(1.0, initial.get("scale", 1.0))
        if self._default_floor is not None:
            self.min_scale = self._default_floor
        self._create_state(initial)

    @abc.abstractmethod
    def initial_state(self) -> dict[str, float | int]:
        """Floats become float32 variables and integers int64 ones. `"scale"` is the scale itself."""

    @abc.abstractmethod
    def next_state(self, state: State, finite: tf.Tensor, peak: tf.Tensor | None) -> State:
        """The state after a step, as a pure function that XLA can compile.

        Args:
            state: the state before it.
            finite: whether the gradients were finite.
            peak: their largest unscaled magnitude if `needs_peak`; meaningless unless `finite`.
        """

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""

    def retried_state(self, state: State, scale: tf.Tensor) -> State:
        """The state after a tape met an overflow and went down to `scale`."""
        return {**state, **self.next_state(state, tf.constant(False), tf.constant(0.0)), "scale": scale}

    @tf.autograph.experimental.do_not_convert
    def __call__(self) -> tf.Tensor:
        """The current scale, a float32 tensor. Does not wait for the device."""
        value = self._get_value()
        return hooks.mark_scale_read(self, value) if type(self).__call__ is LossScale.__call__ else value

    def _get_value(self) -> tf.Tensor:
        return _variables.get_tf_variable(self.state["scale"]).read_value()

    def _read_value(self) -> tf.Tensor:
        """Returns the current scale without marking it as a read by the user."""
        return self._get_value() if type(self).__call__ is LossScale.__call__ else self()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_config, (self.get_config(),), {name: v.numpy() for name, v in self.state.items()}

    def __setstate__(self, values: dict[str, Any]) -> None:
        _variables.assign_values(self.state, values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.get_config().items())})"

    def _create_state(self, values: dict[str, Any]) -> None:
        self._strategy = tf.distribute.get_strategy()
        self.state = {
            name: _variables.create_variable(
                name, values[name], "int64" if isinstance(initial, int) and name != "scale" else "float32"
            )
            for name, initial in self.initial_state().items()
        }

    @property
    def _has_floor(self) -> bool:
        return self.min_scale != self._default_floor

    def _clip_scale(self, scale: tf.Tensor, state: State) -> tf.Tensor:
        """Clips `scale` to the range. If a tape has gone below `min_scale`, the current scale is the lower bound."""
        return tf.clip_by_value(scale, tf.minimum(state["scale"], self.min_scale), self.max_scale)

    def _set_range(self, initial: Any, low: Any, high: Any) -> None:
        default = min(1.0, _checks.validate_scale("initial_loss_scale", initial))
        self.initial_loss_scale, floor, self.max_scale = _checks.validate_scale_range(
            initial, default if low is None else low, high
        )
        if low is not None:
            self.min_scale = floor

    def _select_config(self, names: str) -> dict[str, Any]:
        return {name: getattr(self, name) if name != "min_scale" or self._has_floor else None for name in names.split()}

    def _clip_to_range(self, scale: float) -> float:
        low = self.min_scale if self._has_floor or hasattr(self, "max_scale") else _checks.SMALLEST_SCALE
        return min(max(scale, low), getattr(self, "max_scale", _checks.LARGEST_SCALE))

    def _follow_strategy(self) -> None:
        """Recreates the state under the current strategy, if the scale was created outside it."""
        if self._strategy is not tf.distribute.get_strategy():
            with tf.init_scope():
                eager = tf.executing_eagerly()
                values = {name: v.numpy() for name, v in self.state.items()} if eager else self.initial_state()
            self._create_state(values)


@keras.saving.register_keras_serializable(package="lossscale")
class FixedLossScale(LossScale):
    """A scale that never moves. Any number of wrappers and tapes can share one.

    >>> float(FixedLossScale(128)())
    128.0

    Args:
        loss_scale: the scale. A power of two changes no digit of a gradient.
        skip_nonfinite: `False` leaves out the check, so a non-finite gradient reaches the weights.
    """

    def __init__(self, loss_scale: float, *, skip_nonfinite: bool = True) -> None:
        if not isinstance(skip_nonfinite, bool):
            raise ValueError(f"skip_nonfinite must be True or False, got {skip_nonfinite!r}.")
        self.loss_scale = self.min_scale = _checks.validate_scale("loss_scale", loss_scale)
        self.skip_nonfinite = skip_nonfinite
        super().__init__()

    def initial_state(self) -> dict[str, float | int]:
        return {}

    def next_state(self, state: State, finite: tf.Tensor, peak: tf.Tensor | None) -> State:
        return {}

    def _get_value(self) -> tf.Tensor:
        return tf.constant(self.loss_scale, tf.float32)

    def get_config(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "skip_nonfinite": self.skip_nonfinite}


@keras.saving.register_keras_serializable(package="lossscale")
class DynamicLossScale(LossScale):
    """A scale that grows while gradients stay finite and shrinks when they overflow.

    >>> float(DynamicLossScale(1024, increment_period=500)())
    1024.0

    Args:
        initial_loss_scale: where it starts. Too high costs a few steps; too low costs thousands.
        increment_period: it grows after exactly this many finite steps in a row.
        multiplier: the factor by which it grows.
        backoff: the factor by which it shrinks; by default `1 / multiplier`.
        min_scale: its floor. By default 1 in a wrapper, and in a tape whatever makes the gradients finite.
        max_scale: its cap.
        hysteresis: overflows are counted from the last growth. This one, and each after it, shrinks the scale.
    """

    def __init__(
        self,
        initial_loss_scale: float = 2**15,
        increment_period: int = 2000,
        multiplier: float = 2.0,
        *,
        backoff: float | None = None,
        min_scale: float | None = None,
        max_scale: float = 2**24,
        hysteresis: int = 1,
    ) -> None:
        self._set_range(initial_loss_scale, min_scale, max_scale)
        self.increment_period = _checks.validate_count("increment_period", increment_period)
        self.multiplier = _checks.validate_interval("multiplier", multiplier, 1, math.inf)
        self.backoff = _checks.validate_interval("backoff", 1 / self.multiplier if backoff is None else backoff, 0, 1)
        self.hysteresis = _checks.validate_count("hysteresis", hysteresis)
        super().__init__()

    def initial_state(self) -> dict[str, float | int]:
        return {"scale": self.initial_loss_scale, "good_steps": 0, "overflows": 0}

    def next_state(self, state: State, finite: tf.Tensor, peak: tf.Tensor | None) -> State:
        good_steps = (state["good_steps"] + 1) * tf.cast(finite, tf.int64)
        overflows = state["overflows"] + tf.cast(~finite, tf.int64)
        grow = good_steps >= self.increment_period
        shrink = ~finite & (overflows >= self.hysteresis)
        scale = state["scale"] * tf.where(grow, self.multiplier, tf.where(shrink, self.backoff, 1.0))
        keep = tf.cast(~grow, tf.int64)
        return {
            "scale": self._clip_scale(scale, state),
            "good_steps": good_steps * keep,
            "overflows": overflows * keep,
        }

    def get_config(self) -> dict[str, Any]:
        return self._select_config(
            "initial_loss_scale increment_period multiplier backoff min_scale max_scale hysteresis"
        )


def resolve_loss_scale(loss_scale: Any) -> LossScale:
    """Returns the `LossScale` that the argument `loss_scale` stands for."""
    if isinstance(loss_scale, LossScale):
        return loss_scale
    if isinstance(loss_scale, str) and loss_scale == "dynamic":
        return DynamicLossScale()
    raise ValueError(
        f'loss_scale must be "dynamic" or a LossScale, got {loss_scale!r}. A bare number could mean two things: '
        "write FixedLossScale(number) for a scale that stays, or DynamicLossScale(number) for a starting value."
    )
