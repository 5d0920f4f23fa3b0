"""`keras.optimizers`. Keras's own classes update one copy at a time; any other goes through its public methods."""

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _gradients, _private, _replicas, _variables
from lossscale._adapters.base import Adapter, Rates, is_framework, is_user_learning_rate
from lossscale._gradients import Gradient
from lossscale._rollback import watch
from lossscale._variables import Variable

_in_our_update = contextvars.ContextVar("in_our_update", default=False)


def _divide_rows(divide: Callable[..., Any], x1: Any, x2: Any) -> Any:
    """Divides a sparse gradient's rows alone, while the wrapper's own update is traced.

    Keras also looks for other rows whose divisor is 0 or NaN, so as to write NaN there. That makes the host wait for
    the device, and XLA, which cannot know their number, takes seconds longer, loops over the rows, or fails.
    """
    if _in_our_update.get() and _gradients.is_sparse(x1) and isinstance(x2, tf.Tensor) and x2.shape.rank:
        return _gradients.replace_values(x1, divide(x1.values, tf.gather(x2, x1.indices)))
    return divide(x1, x2)


_ROW_DIVISION = _private.patches.TemporaryPatches(
    lambda: [(_private.keras.find_numpy_backend(), "divide", _divide_rows)]
)


def _has_no_iterations(optimizer: Any) -> bool:
    return int(_variables.fetch_value(optimizer.iterations)) == 0


def _fill_before_swap(optimizer: Any, weight: tf.Variable, average: tf.Variable) -> None:
    """Copies `weight` into `average` before each eager `weight.assign_add`, while `optimizer.iterations` is 0.

    `SwapEMAWeights` bypasses the wrapper and starts with that call. `weight` may have changed since the build.
    """
    references: list[weakref.ref[Any]] = [weakref.ref(value) for value in (optimizer, weight, average)]

    def fill_average() -> bool:
        if not watch.are_writes_observed():
            return True
        owner, source, destination = (reference() for reference in references)
        if owner is None or source is None or destination is None or not _has_no_iterations(owner):
            return False
        destination.assign(source.read_value())
        return True

    _private.patches.call_before_method(weight, "assign_add", fill_average)


class _OnlyReplica(tf.distribute.ReplicaContext):
    """A replica whose values are sums already. The base class's merge_call waits for no other."""

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value


class Keras3(Adapter):
    needs_each_replica = False
    needs_function = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._has_view = self._has_warned = _private.keras.get_local_methods() is not None
        self._observes_swaps = False

    @property
    def parts(self) -> list[Any]:
        collected = [self.optimizer]
        for part in collected:
            for value in vars(part).values():
                items = value if isinstance(value, list | tuple) else [value]
                if len(items) and isinstance(items[0], keras.optimizers.Optimizer):
                    collected += [item for item in items if item not in collected]
        return collected

    def supports_per_copy(self) -> bool:
        if not self._has_view or not self.own_code:
            return self._has_view
        # In these two places Keras's own `apply` cannot run. A subclass can if it adds no more than an update rule.
        cannot_merge_call = _replicas.lacks_merge_call() or (
            tf.distribute.has_strategy() and _variables.is_in_v1_graph()
        )
        names = ("apply", "apply_gradients")
        return cannot_merge_call and all(is_framework(getattr(part, name)) for part in self.parts for name in names)

    def prepare(self, variables: Sequence[Variable]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Keras {keras.__version__} lacks private methods that lossscale's fast path uses, so steps take a "
                "slower path with the same results. A newer lossscale may restore the speed.",
                stacklevel=2,
            )
        periodic = (p.gradient_accumulation_steps or (p.use_ema and p.ema_overwrite_frequency) for p in self.parts)
        if _variables.is_in_v1_graph() and any(periodic):
            raise ValueError(
                "In a v1 graph Keras 3 never reaches the step that gradient_accumulation_steps or "
                "ema_overwrite_frequency waits for: it compares tensors with ==. Use a tf.function."
            )
        if _replicas.lacks_merge_call() and not self.supports_per_copy():
            raise ValueError(
                f"{type(self.optimizer).__name__}.apply calls merge_call, which XLA on several GPUs forbids. Compile "
                "only the forward and backward pass, and apply the gradients outside that function."
            )
        if self.optimizer.built and _private.keras.get_built_variables(self.optimizer):
            _private.keras.check_variables_are_known(self.optimizer, variables)
        if self.optimizer.loss_scale_factor is not None:
            self.optimizer.loss_scale_factor = None  # The wrapper's scale takes its place.

    def build(self, variables: Sequence[Variable]) -> None:
        if self.optimizer.built:
            return
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations()) if _variables.is_in_v1_graph() else None
        with keras.name_scope(self.optimizer.name):
            self.optimizer.build(list(variables))
        self.optimizer.built = True  # As Keras does for a subclass that forgets.
        if before is not None:
            initializers = {v.initializer for v in tf.compat.v1.global_variables()}
            if any(op.type == "AssignVariableOp" and op not in initializers for op in graph.get_operations()[before:]):
                raise ValueError(
                    f"{type(self.optimizer).__name__} fills its slots while it is built, which a v1 graph never "
                    "runs. Use it eagerly or in a tf.function."
                )

    def get_variables(self) -> list[Variable]:
        return list(self.optimizer.variables)

    def get_written_variables(self, variables: Sequence[Variable]) -> list[tf.Variable]:
        collected = list(variables)
        for part in self.parts:
            collected += [*part.variables, *filter(_variables.is_variable, vars(part).values())]
            collected += (
                _private.keras.get_built_variables(part) if part.use_ema and part.ema_overwrite_frequency else []
            )
        return super().get_written_variables(collected)

    def scatters_rows(self) -> bool:
        rules = keras.optimizers
        return any(isinstance(p, rules.Adagrad) or (isinstance(p, rules.SGD) and not p.momentum) for p in self.parts)

    def compiles_rows(self) -> bool:
        return _private.keras.find_numpy_backend() is not None

    def has_unused_averages(self) -> bool:
        return super().has_unused_averages() or bool(self._list_zero_averages())

    def fill_unused_averages(self) -> None:
        if not tf.executing_eagerly():
            return
        with contextlib.suppress(*_variables.UNINITIALIZED_ERRORS):
            # Keras initializes them to 0, and its first update ignores their values.
            unstepped = [part for part in self.parts if part.use_ema and _has_no_iterations(part)]
            pairs = [pair for part in unstepped for pair in _private.keras.get_moving_averages(part)]
            for weight, average in [*pairs, *self._list_zero_averages()]:
                average.assign(weight)
            if pairs and not self._observes_swaps:
                self._observes_swaps = True
                for part in unstepped:
                    for pair in _private.keras.get_moving_averages(part):
                        for weight, average in zip(*map(_variables.get_copies, pair)):
                            _fill_before_swap(part, weight, average)

    def _list_zero_averages(self) -> list[tuple[Variable, Variable]]:
        collected = map(_private.keras.get_moving_averages, self.parts)
        return [
            pair for pairs in collected if not any(_variables.fetch_value(a).any() for _, a in pairs) for pair in pairs
        ]

    def get_gradient_limit(self, dtype: tf.DType, variables: Sequence[Variable]) -> Any:
        limit, max_value, real_dtype = (
            super().get_gradient_limit(dtype, variables),
            _gradients.get_max_value(dtype),
            _gradients.get_wide_dtype(dtype).real_dtype,
        )
        for part in self.parts:  # SGD's step is the gradient times this, at most.
            if (
                type(part) is keras.optimizers.SGD
                and not part.clipvalue
                and part not in self._get_parts_with_user_rate()
            ):
                gain = tf.cast(part.learning_rate, real_dtype) / max(1 - part.momentum, 1e-3)
                limit = tf.minimum(max_value / tf.maximum(gain, 1.0), limit) if dtype != tf.float16 else limit
        return limit

    def _get_parts_with_user_rate(self) -> list[Any]:
        return [part for part in self.parts if is_user_learning_rate(_private.keras.get_callable_learning_rate(part))]

    def compute_learning_rates(self, variables: Sequence[Variable]) -> list[tf.Tensor]:
        if not (owners := self._get_parts_with_user_rate()):
            return []
        dtype = tf.float64 if all(v.dtype == "float64" for v in variables) else tf.float32
        return [tf.convert_to_tensor(part.learning_rate, dtype_hint=dtype) for part in owners]

    def apply(self, gradients: Sequence[Gradient], variables: Sequence[Variable], **options: bool) -> Any:
        self.optimizer.apply_gradients(list(zip(gradients, variables)))

    def apply_to_one_copy(self, gradients: Any, variables: Any, rates: Rates, updates: Any) -> None:
        view = _private.keras.create_local_view(
            self.optimizer, updates, list(zip(self._get_parts_with_user_rate(), rates, strict=True))
        )
        token = _in_our_update.set(True)
        traces_rows = not tf.executing_eagerly() and any(map(_gradients.is_sparse, gradients))
        try:
            with _ROW_DIVISION if traces_rows else contextlib.nullcontext():
                view.apply(list(gradients), list(variables))
        finally:
            _in_our_update.reset(token)

    def apply_summed(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> Any:
        with _OnlyReplica(tf.distribute.get_strategy(), 0):
            self.apply(gradients, variables)
        for first, *others in map(
            _variables.get_copies, self.get_written_variables(variables)
        ):  # It may have reached only one copy.
            for copy in others:
                copy.assign(first.read_value(), read_value=False)

    def serialize(self) -> dict[str, Any]:
        return dict(keras.saving.serialize_keras_object(self.optimizer))
