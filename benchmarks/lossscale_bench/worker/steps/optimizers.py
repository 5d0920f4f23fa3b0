"""Each optimizer family's Adam, unscaled and with that family's built-in loss scaling, called as its users call it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale_bench.cases import PERIOD, SCALE
from lossscale_bench.errors import UnsupportedError
from lossscale_bench.worker import model_tree, release
from lossscale_bench.worker.task import get_tf_variable

LEARNING_RATE = 1e-3
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-7

Loss = Callable[[], tf.Tensor]


def compute_gradients(loss: Loss, variables: Sequence[Any], tape: tf.GradientTape | None = None) -> list[Any]:
    with tape or tf.GradientTape() as active_tape:
        value = loss()
    return list(active_tape.gradient(value, variables))


def disable_variable_aggregation() -> contextlib.AbstractContextManager[None]:
    """Lets each replica increment its own copy of `iterations`. By default Keras does that through `merge_call`."""

    def create_variable(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        return next_creator(**{**options, "aggregation": tf.VariableAggregation.NONE})

    scope: contextlib.AbstractContextManager[None] = tf.variable_creator_scope(create_variable)
    return scope


class KerasFamily:
    """A Keras 3 optimizer, by default Adam, and the variables that it updates.

    Attributes:
        inner: the optimizer without loss scaling.
        optimizer: the outermost optimizer, which is `inner` or a wrapper around it.
        needs_function: whether a v1 graph runs the updates only inside a `tf.function`.
        densifies_gradients: set it for XLA on several GPUs, which has no kernel to gather sparse gradients.
    """

    needs_function = True
    densifies_gradients = False

    def __init__(self, variables: Sequence[Any], inner: Any = None) -> None:
        self.variables = list(variables)
        self.inner = self._create_adam() if inner is None else inner
        self.optimizer = self.inner

    def _create_adam(self) -> Any:
        return keras.optimizers.Adam(LEARNING_RATE, BETA_1, BETA_2, EPSILON)

    def enable_stock_scaling(self, dynamic: bool) -> None:
        if dynamic:
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.inner, SCALE, PERIOD)
        else:
            self.inner.loss_scale_factor = SCALE

    def build(self) -> None:
        if not self.optimizer.built:
            self.optimizer.build(self.variables)

    def apply_gradients(self, gradients: Sequence[Any]) -> Any:
        if self.densifies_gradients:
            gradients = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
        return self.optimizer.apply_gradients(list(zip(gradients, self.variables, strict=True)))

    def run_stock_step(self, loss: Loss) -> Any:
        return self.apply_gradients(compute_gradients(lambda: self.optimizer.scale_loss(loss()), self.variables))

    def get_stock_scale(self) -> Any:
        return get_tf_variable(self.optimizer.dynamic_scale)

    def get_first_moments(self) -> list[Any]:
        return [get_tf_variable(variable) for variable in self.inner.variables if variable.name.endswith("momentum")]

    def get_state_variables(self) -> list[Any]:
        """Returns the slots and counters of `inner`. Call it after the first step."""
        variables = self.inner.variables
        return list(variables() if callable(variables) else variables)


class Keras2Family(KerasFamily):
    """`keras.optimizers.Adam` of Keras 2, in TensorFlow 2.15 and earlier."""

    def _import_keras(self) -> Any:
        return keras

    def enable_stock_scaling(self, dynamic: bool) -> None:
        wrapper = self._import_keras().mixed_precision.LossScaleOptimizer
        self.optimizer = wrapper(self.inner, dynamic, SCALE, PERIOD if dynamic else None)

    def build(self) -> None:
        self.inner.build(self.variables)

    def run_stock_step(self, loss: Loss) -> Any:
        scaled = compute_gradients(lambda: self.optimizer.get_scaled_loss(loss()), self.variables)
        return self.apply_gradients(self.optimizer.get_unscaled_gradients(scaled))

    def get_stock_scale(self) -> Any:
        return self.optimizer.loss_scale

    def get_first_moments(self) -> list[Any]:
        return self.get_state_variables()[1::2]  # After `iterations`, the two moments of each variable alternate.


class LegacyFamily(Keras2Family):
    """`tf_keras.optimizers.legacy.Adam`, which has one fused kernel per variable."""

    needs_function = False

    def __init__(self, variables: Sequence[Any]) -> None:
        super().__init__([get_tf_variable(variable) for variable in variables])

    def _import_keras(self) -> Any:
        if release.is_keras_2():
            return keras
        try:
            import tf_keras
        except ImportError as error:
            raise UnsupportedError("tf_keras is not installed: install lossscale's tf-keras extra") from error
        return tf_keras

    def _create_adam(self) -> Any:
        return self._import_keras().optimizers.legacy.Adam(LEARNING_RATE, BETA_1, BETA_2, EPSILON)

    def build(self) -> None:
        """The first step creates the slots, and the first read of `iterations` creates that variable."""
        getattr(self.inner, "iterations", None)

    def get_first_moments(self) -> list[Any]:
        return [self.inner.get_slot(variable, "m") for variable in self.variables]


class V1Family(LegacyFamily):
    """`tf.compat.v1.train.AdamOptimizer`."""

    def _create_adam(self) -> Any:
        return tf.compat.v1.train.AdamOptimizer(LEARNING_RATE, BETA_1, BETA_2, EPSILON)

    def enable_stock_scaling(self, dynamic: bool) -> None:
        stock = tf.compat.v1.mixed_precision
        self._scale = stock.DynamicLossScale(SCALE, PERIOD) if dynamic else stock.FixedLossScale(SCALE)
        self.optimizer = stock.MixedPrecisionLossScaleOptimizer(self.inner, self._scale)

    def run_stock_step(self, loss: Loss) -> Any:
        return self.optimizer.apply_gradients(self.optimizer.compute_gradients(loss, self.variables))

    def get_stock_scale(self) -> Any:
        return self._scale()


def create_family(name: str, variables: Sequence[Any], create_own: Callable[[], Any] | None) -> KerasFamily:
    """`name` is a value of `--optimizer`. `create_own` returns the workload's optimizer, if it has one."""
    keras_family = Keras2Family if release.is_keras_2() else KerasFamily
    if name != "own":
        return {"keras_adam": keras_family, "tf_keras_adam": LegacyFamily, "v1_adam": V1Family}[name](variables)
    if create_own is None:
        raise UnsupportedError("the workload has no optimizer of its own")
    inner = model_tree.unwrap_optimizer(create_own())
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise UnsupportedError("a workload's own optimizer must be a keras.optimizers.Optimizer")
    inner.loss_scale_factor = None
    return keras_family(variables, inner)
