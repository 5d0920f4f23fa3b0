"""The interface to an inner optimizer, implemented with the public methods that every optimizer has."""

import math
import types
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _gradients, _variables
from lossscale._gradients import Gradient
from lossscale._variables import Variable

Rates = Sequence[tf.Tensor]  # The learning rates that come from the user's own code.

# What the rules do with a gradient. Any other may add up its squares, over steps or elements.
_LINEAR_RULES = ("SGD", "GradientDescent", "Momentum", "Multi")
_AVERAGING_RULES = ("Adamax", "Lion")
_SQUARE_AVERAGING_RULES = ("Adadelta", "Adam", "AdamW", "Lamb", "Nadam", "RMSprop", "RMSProp", "ScheduleFreeAdamW")
_MAX_TERMS = 2**24


def is_framework(value: Any) -> bool:
    owner = value if isinstance(value, types.FunctionType | types.MethodType) else type(value)
    return str(owner.__module__).partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def is_user_learning_rate(rate: Any) -> bool:
    """Returns whether `rate` is a callable other than a built-in Keras schedule, and so may be impure."""
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return rate is not None and not (is_schedule and is_framework(rate))


class Adapter:
    needs_each_replica = True  # Whether `apply_summed` is replica code, or is called once for all replicas.
    needs_function = False  # Whether a v1 graph loses some of its updates outside a tf.function.
    skip_aggregation_option: tuple[str, bool] = (
        "skip_gradients_aggregation",
        True,
    )  # The argument that spares it its all-reduce.

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def parts(self) -> list[Any]:
        """The optimizer, and the optimizers that it delegates to."""
        return [self.optimizer]

    @property
    def own_code(self) -> str:
        """The name of a part that is a subclass or has had a method replaced, if any."""
        for part in self.parts:
            replaced = (callable(v) and callable(getattr(type(part), name, None)) for name, v in vars(part).items())
            if not is_framework(part) or any(replaced):
                return f"the optimizer {type(part).__name__}"
        return ""

    def supports_per_copy(self) -> bool:
        """Returns whether `apply_to_one_copy` can be used."""
        return False

    def prepare(self, variables: Sequence[Variable]) -> None:
        """Validates `variables` and the optimizer's settings before any state changes."""

    def build(self, variables: Sequence[Variable]) -> None:
        self.optimizer.build([_variables.get_tf_variable(v) for v in variables])

    def get_variables(self) -> list[Variable]:
        return list(self.optimizer.variables())

    def get_written_variables(self, variables: Sequence[Variable]) -> list[tf.Variable]:
        """Returns every variable that an update of `variables` may assign."""
        return list(
            {
                (v := _variables.get_tf_variable(variable)).ref(): v for variable in [*variables, *self.get_variables()]
            }.values()
        )

    def scatters_rows(self) -> bool:
        """Returns whether a sparse gradient updates only its own rows."""
        return True

    def compiles_rows(self) -> bool:
        """Returns whether XLA can compile the update with a sparse gradient."""
        return False

    def has_unused_averages(self) -> bool:
        """Returns whether the optimizer has moving averages of the weights that no step has updated."""
        return any(getattr(p, "use_ema", False) and int(_variables.fetch_value(p.iterations)) == 0 for p in self.parts)

    def fill_unused_averages(self) -> None:
        """Copies the weights into moving averages that no step has updated, so that swapping them changes nothing."""

    def get_gradient_limit(self, dtype: tf.DType, variables: Sequence[Variable]) -> Any:
        """Returns the largest gradient that the update accepts without overflow.

        For float16 the results are checked.
        """
        max_value = _gradients.get_max_value(dtype)
        if dtype == tf.float16:
            return max_value
        element_count = max(1, sum(math.prod(v.shape) for v in variables))
        return min(_get_part_limit(part, max_value, element_count) for part in self.parts)

    def compute_learning_rates(self, variables: Sequence[Variable]) -> list[tf.Tensor]:
        return []

    def apply(self, gradients: Sequence[Gradient], variables: Sequence[Variable], **options: bool) -> Any:
        return self.optimizer.apply_gradients(
            list(zip(gradients, map(_variables.get_tf_variable, variables))), **options
        )

    def apply_to_one_copy(self, gradients: Any, variables: Any, rates: Rates, updates: Any) -> None:
        raise NotImplementedError

    def apply_summed(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> Any:
        """Updates every copy of `variables` with `gradients` that are already summed over the replicas."""
        mirrored = tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy
        if isinstance(tf.distribute.get_strategy(), mirrored):
            return self.apply(gradients, variables, **dict([self.skip_aggregation_option]))
        return self.apply([_keep_on_first_replica(gradient) for gradient in gradients], variables)

    def serialize(self) -> dict[str, Any]:
        raise NotImplementedError


def _get_part_limit(part: Any, max_value: float, element_count: int) -> float:
    rule = type(part).__name__.removesuffix("Optimizer") if is_framework(part) else ""
    root = 0.99 * math.sqrt(max_value)
    if rule in _LINEAR_RULES + _AVERAGING_RULES:
        limit = max_value if rule in _LINEAR_RULES else max_value / 2
        if rule in ("SGD", "Momentum") and not isinstance(part, keras.optimizers.SGD):  # Whose adapter knows more.
            limit = max_value / _MAX_TERMS
    else:
        limit = root if rule in _SQUARE_AVERAGING_RULES else root / math.sqrt(_MAX_TERMS)
    if rule and 0 < (getattr(part, "clipvalue", None) or 0) <= limit:
        limit = max_value
    if getattr(part, "clipnorm", None) or getattr(part, "global_clipnorm", None):
        limit = root / math.sqrt(element_count) if rule else min(limit, root / math.sqrt(element_count))
    return min(limit, max_value / (getattr(part, "gradient_accumulation_steps", None) or 1))


def _keep_on_first_replica(gradient: Gradient) -> Gradient:
    """Returns `gradient` on replica 0 and zeros elsewhere, for an optimizer that always all-reduces."""
    if gradient is None:
        return None
    first, values = tf.distribute.get_replica_context().replica_id_in_sync_group, _gradients.get_values(gradient)
    return _gradients.replace_values(gradient, tf.where(tf.equal(first, 0), values, tf.zeros_like(values)))
