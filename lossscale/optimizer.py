"""The optimizer wrapper."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from lossscale import (
    _adapters,
    _checks,
    _gradients,
    _ownership,
    _private,
    _recording,
    _replicas,
    _step,
    _variables,
    scales,
)
from lossscale._provenance import hooks
from lossscale._provenance.tracker import ScaleTracker
from lossscale._serialization import state as serialization
from lossscale._step.plan import Plan
from lossscale._step.prepare import Planner
from lossscale._variables import Variable
from lossscale._wrapper_state import WrapperState

_do_not_convert = tf.autograph.experimental.do_not_convert

# Keras gives every optimizer these, with these defaults. On a wrapper they mean the inner one's.
_INNER_SETTINGS = {
    **dict.fromkeys(("weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "ema_overwrite_frequency")),
    **{"use_ema": False, "ema_momentum": 0.99, "gradient_accumulation_steps": None},
}
_NOT_SAVED = ("inner_optimizer", "skipped_steps", "last_step_skipped", "dynamic_scale")
_KERAS_NAMES = {"initial_scale": "initial_loss_scale", "dynamic_growth_steps": "increment_period"}


@keras.saving.register_keras_serializable(package="lossscale")
class LossScaleOptimizer(_private.checkpoints.CheckpointLayout, keras.optimizers.LossScaleOptimizer):
    """Wraps an optimizer: unscales its gradients, and skips the step where any is not finite.

    With finite gradients and a power-of-two scale, a step on any number of replicas equals the bare
    optimizer's step on one device on the sum of their gradients. A non-finite gradient on any
    replica, or in the sum, changes only the skip counters and, if the loss was finite, the scale.
    What that forward pass wrote, such as normalization statistics, is rolled back. Gradients that
    would make a step wrong by the scale raise `ValueError` before anything changes.

    >>> w = keras.Variable(1.0)
    >>> optimizer = LossScaleOptimizer(keras.optimizers.SGD(0.25))
    >>> with tf.GradientTape() as tape:
    ...     loss = optimizer.scale_loss(w * w)
    >>> _ = optimizer.apply_gradients(zip(tape.gradient(loss, [w]), [w]))
    >>> float(w), bool(optimizer.last_step_skipped)
    (0.5, False)

    Args:
        inner_optimizer: a Keras optimizer, or in custom loops a tf_keras or `tf.compat.v1` one. Its
            settings can be read and set through the wrapper. Its `loss_scale_factor` is cleared.
        loss_scale: `"dynamic"` or a `LossScale`.
        jit_compile: `"auto"` compiles check, unscale and update with XLA unless they hold the user's
            own code, or XLA is known to be slower. `True` compiles those too. `False` takes the plain path,
            operation by operation. The results are the same.
        initial_scale: the start of the dynamic scale, under Keras's name for it.
        dynamic_growth_steps: its `increment_period`, under Keras's name for it.
        name: the optimizer's name.
        **settings: what Keras's wrapper also takes and ignores, such as `dynamic=True`.
    """

    built: bool

    def __init__(
        self,
        inner_optimizer: Any,
        loss_scale: scales.LossScale | str = "dynamic",
        *,
        jit_compile: bool | str = "auto",
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(jit_compile, bool) and jit_compile != "auto":
            raise ValueError(f'jit_compile must be "auto", True or False, got {jit_compile!r}.')
        _validate_settings(settings)
        adapter = _adapters.create_adapter(inner_optimizer)
        scale = _create_loss_scale(loss_scale, initial_scale, dynamic_growth_steps)
        _ownership.claim_scale(scale, "LossScaleOptimizer", is_shared=False)
        scale._follow_strategy()
        # Past Keras's wrapper, whose constructor would set attributes that are properties here.
        keras.optimizers.Optimizer.__init__(self, learning_rate=0.0, name=name)
        for setting in _INNER_SETTINGS:
            self.__dict__.pop(setting, None)
        if getattr(inner_optimizer, "loss_scale_factor", None) is not None:
            inner_optimizer.loss_scale_factor = None
        hooks.install_patches()
        state = WrapperState(adapter, scale)
        self.loss_scale_state = serialization.NamedEntry(state.saved)
        self.__dict__.update(_state=state, _scale_tracker=ScaleTracker(state), _planner=Planner(state, jit_compile))

    # Taking a step.

    @_do_not_convert
    def scale_loss(self, loss: Any) -> tf.Tensor:
        """`loss` times the current scale, in float32 or wider. Call it inside the gradient tape."""
        return self._scale_tracker.scale_loss(tf.convert_to_tensor(loss))

    def minimize(self, loss_fn: Callable[[], Any], var_list: Any, global_step: tf.Variable | None = None) -> Any:
        """Scales `loss_fn()`, differentiates it and takes a step. In a v1 graph, returns what to run.

        `var_list` may be a function that returns the variables. `global_step` grows by 1 unless the
        step is skipped. A v1 graph may give the loss as a tensor.
        """
        if callable(loss_fn):
            with tf.GradientTape() as tape:
                if not callable(var_list):
                    var_list = list(var_list)
                    tape.watch([_variables.get_tf_variable(v) for v in var_list])
                loss = self.scale_loss(loss_fn())
            variables = list(var_list() if callable(var_list) else var_list)
            gradients = tape.gradient(loss, [_variables.get_tf_variable(v) for v in variables])
        elif tf.executing_eagerly():
            raise TypeError("loss_fn must be a function that computes the loss, such as `lambda: loss(model(x), y)`.")
        else:
            variables = list(var_list)
            gradients = tf.gradients(self.scale_loss(loss_fn), [_variables.get_tf_variable(v) for v in variables])
        return self._apply(gradients, variables, True, global_step)

    @_do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: tf.Variable | None = None,
        *,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes a step with SCALED gradients. Returns `iterations`, or in a v1 graph the operation to run.

        Args:
            grads_and_vars: (gradient, variable) pairs.
            global_step: a variable that grows by 1 unless the step is skipped.
            name: a name scope for the step's operations, as in tf_keras.
            skip_gradients_aggregation: True if every replica passes the sum over all replicas, as in tf_keras.
            experimental_aggregate_gradients: False means the same, as in tf_keras's legacy optimizers.
        """
        pairs = list(grads_and_vars)
        is_aggregated = skip_gradients_aggregation or not experimental_aggregate_gradients
        with tf.name_scope(name) if name else contextlib.nullcontext():
            return self._apply([g for g, _ in pairs], [v for _, v in pairs], True, global_step, is_aggregated)

    @_do_not_convert
    def apply(self, grads: Iterable[Any], trainable_variables: Iterable[Variable] | None = None) -> Any:
        """Takes a step with SCALED gradients, for the variables given or else those it was built for."""
        if trainable_variables is None:
            trainable_variables = _private.keras.get_built_variables(self.inner_optimizer)
        return self._apply(list(grads), list(trainable_variables), True, None)

    @_do_not_convert
    def unscale(self, grads: Any) -> Any:
        """The gradients divided by the current scale, in the same structure.

        For clipping or logging by hand; pass the result to `apply_unscaled`, which skips the step if
        these overflowed, whatever clipping has made of them. On several replicas these are one
        replica's gradients, before they are added up.
        """
        flat = [_gradients.convert_gradient(g) for g in tf.nest.flatten(grads)]
        return tf.nest.pack_sequence_as(grads, self._scale_tracker.unscale(flat))

    @_do_not_convert
    def apply_unscaled(
        self, grads_and_vars: Iterable[tuple[Any, Variable]], global_step: tf.Variable | None = None
    ) -> Any:
        """Takes a step with UNSCALED gradients. It still checks them, skips, and moves the scale."""
        pairs = list(grads_and_vars)
        return self._apply([g for g, _ in pairs], [v for _, v in pairs], False, global_step)

    @_do_not_convert
    def _apply(
        self,
        gradients: list[Any],
        variables: list[Variable],
        scaled: bool,
        global_step: tf.Variable | None,
        is_aggregated: bool = False,
    ) -> Any:
        gradients = _gradients.validate_gradients(gradients, variables)
        self._state.validate_step(variables)
        if not gradients:
            return tf.no_op() if _variables.is_in_v1_graph() else self.iterations
        with self._state.get_step_lock():
            gradients, divisor, loss, is_complete = self._scale_tracker.begin_step(gradients, variables, scaled)
            if _replicas.lacks_merge_call():  # XLA cannot gather rows from other devices, whose number may differ.
                gradients = list(map(_gradients.to_dense, gradients, variables))
            if is_aggregated and tf.distribute.has_strategy():
                # The step's all-reduce still runs, so that all replicas agree on whether to skip.
                is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
                gradients = [_gradients.multiply(gradient, tf.cast(is_first, tf.float32)) for gradient in gradients]
            step = self._planner.prepare(gradients, variables, scaled, loss is not None, spans_calls=not is_complete)
            applied = _step.run_step(step, gradients, divisor, loss, global_step)
            self._planner.finish(step)
            self._scale_tracker.finish_step(variables, is_complete)
        if not self.built:
            self.built = True
        return tf.group(applied) if _variables.is_in_v1_graph() else self.iterations

    def build(self, var_list: Iterable[Variable]) -> None:
        """Creates the inner optimizer's slots. The first step does so by itself."""
        self._state.build(list(var_list))
        self.built = True

    def protect(self, variables: keras.Layer | tf.Module | Iterable[Variable]) -> None:
        """Makes a skipped step also restore `variables` to their values after the last applied step.

        Variables that are written inside the gradient tape are rolled back without this. Call it before the step is
        traced. Values that are loaded or assigned between steps are kept.

        Args:
            variables: variables, or a built layer or `tf.Module`. That stands for its non-trainable state, including
                recurrent state and without seeds and metrics.
        """
        self._state.protect(variables)

    def reset_loss_scale(self, value: float | None = None) -> None:
        """Resets the scale's state and the count of stalled steps. Keeps the inner optimizer's state.

        Args:
            value: the new scale, between `min_scale` and `max_scale`. Defaults to the initial scale.
        """
        scale = self.loss_scale
        values = dict(scale.initial_state())
        if value is not None:
            value = _checks.validate_scale("value", value)
            if "scale" not in values and value != self.initial_scale:
                raise ValueError(f"value={value:g} cannot be set, because loss_scale={scale!r} is constant.")
            if scale._clip_to_range(value) != value:
                raise ValueError(f"value={value:g} is outside the range from min_scale to max_scale of {scale!r}.")
            if "scale" in values:
                values["scale"] = value
        if _variables.is_in_v1_graph() or _replicas.is_in_replica():
            raise RuntimeError("reset_loss_scale must be called outside strategy.run, and not in a v1 graph.")
        with self._state.get_step_lock():
            _variables.assign_values(scale.state, values)
            _variables.assign_values(self._state.counters.variables, {"skips_at_floor": 0})

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self._state.counters.warn_if_stalled()
        if tf.executing_eagerly() and self._state.adapter.has_unused_averages():
            return  # They would replace the weights with zeros.
        if hasattr(self.inner_optimizer, "finalize_variable_values"):
            self.inner_optimizer.finalize_variable_values(var_list)

    # Looking at it.

    @property
    def inner_optimizer(self) -> Any:
        return self._state.adapter.optimizer

    @property
    def loss_scale(self) -> scales.LossScale:
        """The scale. Call it for its current value."""
        return self._state.scale

    @property
    def jit_compile(self) -> bool | str:
        return self._planner.jit_compile

    @property
    def plan(self) -> Plan | None:
        """How the latest step runs, and why; print it. None until a step has been taken or traced."""
        return self._planner.latest

    @property
    def iterations(self) -> Any:
        """How many steps were applied. Skipped ones do not count."""
        if hasattr(self.inner_optimizer, "iterations"):
            return self.inner_optimizer.iterations
        counts = _variables.read_values(self._state.counters.variables)
        return counts["steps"] - counts["skipped_steps"]

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many steps were skipped, an int64 tensor. In eager code this waits for the device."""
        return self._read_counter("skipped_steps")

    @property
    def last_step_skipped(self) -> tf.Tensor:
        """Whether the latest step was skipped, a bool tensor. In eager code this waits for the device."""
        return self._read_counter("skips_in_a_row") > 0

    def _read_counter(self, name: str) -> tf.Tensor:
        self._state.counters.warn_if_stalled()
        return _variables.get_tf_variable(self._state.counters.variables[name]).read_value()

    def overflowed_variables(self) -> list[str]:
        """The paths of the variables whose gradients caused the last skipped step. Waits for the device.

        Call it from eager code, or in a v1 graph inside `with session:`.
        """
        if tf.inside_function():
            raise RuntimeError("overflowed_variables() returns Python values. Call it outside the tf.function.")
        return self._state.counters.get_overflowed_paths()

    @property
    def initial_scale(self) -> float:
        return float(self.loss_scale.initial_state().get("scale", self.loss_scale.min_scale))

    @property
    def dynamic_growth_steps(self) -> int | None:
        return getattr(self.loss_scale, "increment_period", None)

    @dynamic_growth_steps.setter
    def dynamic_growth_steps(self, steps: int) -> None:
        if not isinstance(self.loss_scale, scales.DynamicLossScale):
            raise AttributeError(f"A {type(self.loss_scale).__name__} has no dynamic_growth_steps.")
        self.loss_scale.increment_period = _checks.validate_count("dynamic_growth_steps", steps)

    @property
    def dynamic_scale(self) -> Any:
        """The variable that holds the scale, or the value of a fixed one."""
        if not self.loss_scale.state:
            return self.loss_scale()
        if _recording.get_active():  # The variable may be about to multiply the loss.
            self.loss_scale()
        return self.loss_scale.state["scale"]

    @property
    def step_counter(self) -> Any:
        """The variable that counts finite steps since the last growth or overflow, if the scale has one."""
        return self.loss_scale.state.get("good_steps")

    def __getattr__(self, name: str) -> Any:
        if name in ("get_scaled_loss", "get_unscaled_gradients"):
            raise AttributeError(
                f"There is no {name}. Use scale_loss(loss) and give apply_gradients the scaled gradients, which it "
                "unscales. To work on them first, use unscale(grads) and then apply_unscaled."
            )
        if self._is_inner_setting(name):
            return getattr(self.inner_optimizer, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name) and name not in vars(self) and self._is_inner_setting(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _is_inner_setting(self, name: str) -> bool:
        """Methods stay behind: the inner optimizer's would bypass the scale."""
        if name.startswith("_") or "_state" not in vars(self):
            return False
        return hasattr(self.inner_optimizer, name) and not callable(getattr(type(self.inner_optimizer), name, None))

    def __dir__(self) -> list[str]:
        # Keras saves whatever it finds here, and `save_own_variables` has the inner optimizer's state already.
        return [name for name in super().__dir__() if name not in _NOT_SAVED]

    # Saving it.

    @property
    def variables(self) -> list[Variable]:
        return [*self._state.saved.named.values(), *self._state.adapter.get_variables()]

    def get_weights(self) -> list[np.ndarray]:
        """The values of `variables`: the scale's state, the counters, then the inner optimizer's."""
        return [v.numpy() for v in self._state.saved.named.values()] + self._state.saved.get_inner_values()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes what `get_weights` gives, or the values of a bare optimizer or of Keras's wrapper."""
        self._state.saved.set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        self._state.counters.warn_if_stalled()
        for i, value in enumerate(self._state.saved.get_inner_values()):
            store[str(i)] = value
        if isinstance(store, dict):  # Not one of Keras's files, so `loss_scale_state` gets no entry of its own.
            self._state.saved.save_named(store)

    def load_own_variables(self, store: Any) -> None:
        count = sum(key.isdigit() for key in store.keys())  # noqa: SIM118 (Keras's stores cannot be iterated)
        self._state.saved.set_pending_values(
            [np.asarray(store[str(i)]) for i in range(count)], _private.keras.get_stored_names(store)
        )
        if isinstance(store, dict):  # In Keras's files, `loss_scale_state` is loaded next.
            self._state.saved.load_named(store)

    def _get_checkpoint_children(self, for_export: bool) -> dict[str, Any]:
        if "_state" not in vars(self):
            return {}
        children = {
            "inner_optimizer": self.inner_optimizer,
            f"{serialization.CHECKPOINT_PREFIX}{serialization.FORMAT}": self._state.saved.trackable,
            **self._state.saved.get_parts(),
        }
        if for_export:
            counters = self._state.counters
            others = [*counters.last_overflow_skip_counts.values(), *counters.last_steps.values()]
            others += [counters.nonfinite_losses, *self._scale_tracker.variables, *self._state.rollback.get_backups()]
            extras = [_variables.get_tf_variable(v) for v in others if v is not None]
            children.update({f"ledger_{i}": variable for i, variable in enumerate(extras)})
        return children

    def _restore_foreign(self, entry: _private.checkpoints.ForeignEntry) -> None:
        self._state.saved.restore_other(entry, list(self._get_unused_variables()))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": self._state.adapter.serialize(),
            "loss_scale": keras.saving.serialize_keras_object(self.loss_scale),
            "jit_compile": self.jit_compile,
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Takes this class's config, or that of Keras's wrapper."""
        config = dict(config)
        inner = _adapters.deserialize(config.pop("inner_optimizer"), custom_objects)
        if "loss_scale" in config:
            # Keras's two names repeat the scale's settings, and count where they have been edited.
            scale, pairs = copy.deepcopy(config["loss_scale"]), _KERAS_NAMES.items()
            edits = {
                own_name: value for keras_name, own_name in pairs if (value := config.pop(keras_name, None)) is not None
            }
            if scale["class_name"] == scales.DynamicLossScale.__name__:
                scale["config"].update(edits)
            config["loss_scale"] = keras.saving.deserialize_keras_object(scale, custom_objects)
        unset = {*_INNER_SETTINGS, "loss_scale_factor"}  # Older Keras releases list them for the wrapper.
        return cls(inner, **{key: value for key, value in config.items() if key not in unset})


def _validate_settings(settings: dict[str, Any]) -> None:
    if not settings.pop("dynamic", True):
        raise ValueError(
            "For a scale that stays, pass loss_scale=FixedLossScale(number) instead of dynamic=False. To scale with "
            "no check at all, set `loss_scale_factor` on the optimizer and do not wrap it."
        )
    defaults = {**_INNER_SETTINGS, "loss_scale_factor": None}
    if unknown := [f"`{name}`" for name in settings if name not in defaults]:
        raise ValueError(f"LossScaleOptimizer got unknown arguments: {', '.join(unknown)}.")
    if changed := [f"`{name}`" for name, value in settings.items() if value != defaults[name]]:
        raise ValueError(f"LossScaleOptimizer would ignore {', '.join(changed)}. Set that on the `inner_optimizer`.")


def _create_loss_scale(loss_scale: Any, initial_scale: float | None, growth_steps: int | None) -> scales.LossScale:
    if initial_scale is None and growth_steps is None:
        return scales.resolve_loss_scale(loss_scale)
    if not isinstance(loss_scale, str) or loss_scale != "dynamic":
        raise ValueError("Give either loss_scale, or initial_scale and dynamic_growth_steps, not both.")
    initial = _checks.validate_scale("initial_scale", 2**15 if initial_scale is None else initial_scale)
    period = _checks.validate_count("dynamic_growth_steps", 2000 if growth_steps is None else growth_steps)
    # Keras's wrapper has no floor or cap, so ours make room for any start that it takes.
    return scales.DynamicLossScale(initial, period, max_scale=max(initial, 2.0**24))
