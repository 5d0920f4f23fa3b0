"""A common interface to Keras variables and TensorFlow variables."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

Variable = Any  # A keras.Variable or a tf.Variable.
State = dict[str, tf.Tensor]

# TensorFlow initializes a variable that is created while tracing later, and then traces again.
UNINITIALIZED_ERRORS = tf.errors.FailedPreconditionError, tf.errors.NotFoundError
_INTERNAL = "_lossscale_internal"


def is_keras_variable(value: Any) -> bool:
    """In Keras 3.6 a layer's weights are not instances of keras.Variable."""
    return isinstance(getattr(type(value), "value", None), property) and hasattr(value, "path")


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or is_keras_variable(value)


def get_tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if is_keras_variable(variable) else variable


def get_path(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def get_dtype(variable: Variable) -> tf.DType:
    return get_tf_variable(variable).dtype.base_dtype


def follows_scale(variable: Variable) -> bool:
    """Returns False if the "gradient" of `variable` is its next value, as in float8 layers."""
    return not getattr(variable, "overwrite_with_gradient", False)


def get_copies(variable: Variable) -> tuple[tf.Variable, ...]:
    """Returns the component variable on each device that holds `variable`."""
    return tuple(getattr(variable := get_tf_variable(variable), "values", [variable]))


def get_current_copy(variable: tf.Variable) -> tf.Variable:
    """Returns the copy of the current replica or update context, or else the first."""
    copies = get_copies(variable)
    return copies[0] if len(copies) == 1 else next(copy for copy in copies if copy.device == variable.device)


def mark_internal(variable: Variable) -> Variable:
    """Marks `variable` as the state of an optimizer or a scale, which is never forward-pass state. Returns it."""
    vars(get_tf_variable(variable))[_INTERNAL] = True
    return variable


def is_internal(variable: tf.Variable) -> bool:
    return _INTERNAL in vars(variable)


def get_device_type(variables: Iterable[Variable]) -> str:
    """Returns "CPU" or "GPU" for the first replica's copies, or "several" if they are on more than one device."""
    specs = map(tf.DeviceSpec.from_string, {get_copies(variable)[0].device for variable in variables})
    kinds = [kind for kind, _ in {(spec.device_type, spec.device_index) for spec in specs}]
    if len(kinds) > 1:
        return "several"
    if any(kinds):
        return str(kinds[0])
    return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"  # A v1 graph names no device.


class WeakIdentityRef:
    """A weak reference that compares by identity. Unlike an `id`, it never matches a later object."""

    def __init__(self, value: Any) -> None:
        self.get = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakIdentityRef) and self.get() is other.get() is not None


def create_variable(name: str, value: Any, dtype: str) -> keras.Variable:
    """Creates a state variable under the current strategy. Use int64 for counts: int32 has no GPU kernel."""
    with tf.init_scope():
        variable = keras.Variable(
            lambda shape, dtype: tf.constant(value, dtype, shape),
            shape=getattr(value, "shape", ()),
            dtype=dtype,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=name,
        )
    return mark_internal(variable)


def create_per_replica_variable(name: str, value: Any) -> tf.Variable:
    """Creates a variable that each replica writes separately. A cross-replica read returns the sum."""
    sync, aggregation = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
    return mark_internal(tf.Variable(value, trainable=False, name=name, synchronization=sync, aggregation=aggregation))


def read_values(variables: Mapping[str, Variable]) -> State:
    return {name: get_tf_variable(variable).read_value() for name, variable in variables.items()}


def fetch_value(variable: Variable) -> Any:
    """Returns the value on the host. A v1 graph needs a default session."""
    return get_tf_variable(variable).eval() if is_in_v1_graph() else variable.numpy()


def assign_values(variables: Mapping[str, Variable], values: State) -> list[Any]:
    """Assigns by name, and returns the operations that a v1 graph has to run."""
    return [get_tf_variable(variables[name]).assign(value, read_value=False) for name, value in values.items()]


def add_control_dependencies(operations: Any, value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, ordered after `operations` in a v1 graph. Other modes order them automatically."""
    if not is_in_v1_graph():
        return value
    with tf.control_dependencies([op for op in tf.nest.flatten(operations) if op is not None]):
        return tf.identity(value)


def depend_on(operations: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context whose operations run after `operations` in a v1 graph."""
    return tf.control_dependencies(tf.nest.flatten(operations)) if is_in_v1_graph() else contextlib.nullcontext()


def get_current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_in_v1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()
