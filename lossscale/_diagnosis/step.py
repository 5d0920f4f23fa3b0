"""Runs a model's own `train_step` at a loss scale of 1 and without its updates, and records what it differentiates."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from lossscale import _variables
from lossscale._private.interception import intercept_calls
from lossscale.scales import LossScale
from lossscale.tape import LossScaleGradientTape


@dataclasses.dataclass
class Objective:
    """A loss that a step differentiates with respect to weights.

    Attributes:
        tape: a persistent tape that recorded it.
        scaler: the optimizer that takes its gradients, the `LossScale` of a `LossScaleGradientTape`, or None.
    """

    tape: tf.GradientTape
    loss: tf.Tensor
    weights: list[tf.Variable]
    scaler: Any = None

    @property
    def value(self) -> float:
        return float(tf.reduce_sum(tf.cast(self.loss, tf.float32)))

    def compute_gradients(self, sources: Iterable[Any], exponent: int = 0) -> list[Any]:
        """Returns the gradients of `sources` at the loss scale `2**exponent`."""
        seed = tf.fill(self.loss.shape, tf.cast(2.0**exponent, self.loss.dtype))
        # A `LossScaleGradientTape`'s own method would apply and move its scale.
        return list(tf.GradientTape.gradient(self.tape, self.loss, list(sources), seed))


@dataclasses.dataclass
class Update:
    """A call of an optimizer. `lacks_scaling` means that it unscales gradients whose loss it never scaled."""

    optimizer: Any
    weights: list[tf.Variable]
    lacks_scaling: bool = False


@dataclasses.dataclass
class StepResult:
    objectives: list[Objective] = dataclasses.field(default_factory=list)
    updates: list[Update] = dataclasses.field(default_factory=list)


def has_custom_train_step(model: keras.Layer) -> bool:
    train_step = getattr(model, "train_step", None)
    return train_step is not None and getattr(train_step, "__func__", None) is not keras.Model.train_step


def scales_loss(optimizer: Any) -> bool:
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer | LossScale)
    return is_wrapper or getattr(optimizer, "loss_scale_factor", None) not in (None, 1)


def run_train_step(model: keras.Model, data: Any, is_building: bool = False) -> StepResult:
    """Runs `model.train_step(data)`. With `is_building`, variables may lack values, and all gradients are zero."""
    recorder = _StepRecorder(is_building)
    with contextlib.ExitStack() as stack:
        if getattr(model, "optimizer", None) is None:  # A step can be diagnosed before `compile`.
            stack.enter_context(_use_placeholder_optimizer(model))
        for owner, name, handler in recorder.list_handlers():
            stack.enter_context(intercept_calls(owner, name, handler))
        model.train_step(data)
    return recorder.result


class _PlaceholderOptimizer(keras.optimizers.Optimizer):
    """Has the methods of an optimizer, all of which are intercepted, and no state."""

    iterations = 0
    loss_scale_factor = None

    def __init__(self) -> None:
        pass


@contextlib.contextmanager
def _use_placeholder_optimizer(model: keras.Model) -> Iterator[None]:
    previous = {name: value for name, value in vars(model).items() if name == "optimizer"}
    vars(model)["optimizer"] = _PlaceholderOptimizer()
    try:
        yield
    finally:
        del vars(model)["optimizer"]
        vars(model).update(previous)


def _get_class_hierarchy(base: type) -> set[type]:
    return set(base.__mro__).union(*map(_get_class_hierarchy, base.__subclasses__()))


class _StepRecorder:
    """Intercepts classes rather than instances, since a step may use an optimizer that the model does not hold."""

    def __init__(self, is_building: bool) -> None:
        self.result = StepResult()
        self._is_building = is_building
        self._is_differentiating = False
        self._used_scalers: list[Any] = []

    def list_handlers(self) -> Iterator[tuple[type, str, Callable[..., Any]]]:
        optimizer_handlers: dict[str, Callable[..., Any]] = {
            "scale_loss": self._scale_loss,
            "unscale": lambda _, optimizer, grads: grads,
            "apply": self._apply_list,
            "apply_gradients": self._apply_pairs,
            "apply_unscaled": functools.partial(self._apply_pairs, is_scaled=False),
            "minimize": self._minimize_loss,
            "build": lambda *args, **kwargs: None,
            "protect": lambda *args, **kwargs: None,
        }
        for optimizer_class in _get_class_hierarchy(keras.optimizers.Optimizer):
            for name in optimizer_handlers.keys() & vars(optimizer_class).keys():
                yield optimizer_class, name, optimizer_handlers[name]
        for scale_class in _get_class_hierarchy(LossScale):
            if issubclass(scale_class, LossScale) and "__call__" in vars(scale_class):
                yield scale_class, "__call__", self._read_scale
        yield tf.GradientTape, "__init__", self._create_tape
        yield tf.GradientTape, "gradient", self._compute_gradients
        yield LossScaleGradientTape, "gradient", lambda _, *args, **kwargs: tf.GradientTape.gradient(*args, **kwargs)
        yield LossScaleGradientTape, "finite", lambda *_: tf.constant(True)

    def _create_tape(self, original: Any, tape: Any, persistent: bool = False, *args: Any, **kwargs: Any) -> None:
        original(tape, True, *args, **kwargs)

    def _compute_gradients(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_building:
            return tf.nest.map_structure(lambda source: tf.zeros(source.shape, source.dtype), sources)
        if self._is_differentiating or not tf.executing_eagerly():  # As in a recomputed gradient, or in a Jacobian.
            return original(tape, target, sources, *args, **kwargs)
        variables = map(_variables.get_tf_variable, filter(_variables.is_variable, tf.nest.flatten(sources)))
        if weights := list(variables):
            scale = tape.loss_scale if isinstance(tape, LossScaleGradientTape) else None
            self.result.objectives += [Objective(tape, loss, weights, scale) for loss in tf.nest.flatten(target)]
        self._is_differentiating = True
        try:
            return original(tape, target, sources, *args, **kwargs)
        finally:
            self._is_differentiating = False

    def _scale_loss(self, original: Any, optimizer: Any, loss: Any) -> tf.Tensor:
        self._used_scalers.append(optimizer)
        loss = tf.convert_to_tensor(loss)
        is_widened = isinstance(getattr(optimizer, "loss_scale", None), LossScale) and loss.dtype.size == 2
        return tf.cast(loss, tf.float32) if is_widened else loss

    def _read_scale(self, original: Any, scale: LossScale) -> tf.Tensor:
        self._used_scalers.append(scale)
        return tf.constant(1.0)

    def _apply_list(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if trainable_variables is None:
            trainable_variables = self.result.objectives[-1].weights if self.result.objectives else []
        return self._record_update(optimizer, trainable_variables, is_scaled=True)

    def _apply_pairs(
        self, original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, is_scaled: bool = True, **kwargs: Any
    ) -> Any:
        return self._record_update(optimizer, [variable for _, variable in grads_and_vars], is_scaled)

    def _minimize_loss(self, original: Any, optimizer: Any, loss_fn: Any, var_list: Any, *args: Any, **kw: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(loss_fn())
        variables = list(var_list() if callable(var_list) else var_list)
        tape.gradient(loss, variables)
        return self._record_update(optimizer, variables, is_scaled=True)

    def _record_update(self, optimizer: Any, variables: Iterable[Any], is_scaled: bool) -> Any:
        if self._is_building or isinstance(optimizer, _PlaceholderOptimizer):
            return optimizer.iterations
        weights = list(map(_variables.get_tf_variable, variables))
        weight_ids = set(map(id, weights))
        for objective in self.result.objectives:
            if objective.scaler is None and weight_ids.intersection(map(id, objective.weights)):
                objective.scaler = optimizer
        scale = getattr(optimizer, "loss_scale", optimizer)
        has_scaled = any(scaler is optimizer or scaler is scale for scaler in self._used_scalers)
        self.result.updates.append(Update(optimizer, weights, is_scaled and scales_loss(optimizer) and not has_scaled))
        return optimizer.iterations
