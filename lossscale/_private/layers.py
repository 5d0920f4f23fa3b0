"""The private state of Keras's layers: policies, the casts in a graph, and entries in a weights file."""

from collections.abc import Callable
from typing import Any

from keras.src.backend.common import global_state
from keras.src.saving.keras_saveable import KerasSaveable


def swap_policy(layer: Any, policy: Any) -> Callable[[], None]:
    """Sets the policy and returns a function that reverts it. The public setter would edit a `DTypePolicyMap`."""
    previous = vars(layer)["_dtype_policy"]
    vars(layer)["_dtype_policy"] = policy
    return lambda: vars(layer).update(_dtype_policy=previous)


def widen_graph_casts(model: Any) -> Callable[[], None]:
    """Changes the 16-bit inputs and casts in a model's graph to float32. Returns a function that reverts that."""
    graph = getattr(model, "_functional", None) or model
    operations = [op for op in getattr(graph, "_operations", ()) if type(op).__name__ in ("Cast", "InputLayer")]
    configs = [getattr(getattr(operation, "_auto_config", None), "config", {}) for operation in operations]
    changes: list[tuple[Any, str, str]] = [
        (attributes, key, attributes[key])
        for attributes in (*map(vars, (*getattr(graph, "_inputs", ()), *operations)), *configs)
        for key in ("dtype", "_dtype")
        if attributes.get(key) in ("float16", "bfloat16")
    ]
    for attributes, key, _ in changes:
        attributes[key] = "float32"

    def restore_dtypes() -> None:
        for attributes, key, dtype in changes:
            attributes[key] = dtype

    return restore_dtypes


def get_calling_layers() -> list[Any]:
    """Returns the layers that this thread is building or calling."""
    return [getattr(scope, "caller", None) for scope in global_state.get_global_attribute("name_scope_stack") or ()]


def get_learned_weights(layer: Any) -> list[Any]:
    """Returns the layer's own weights that were created as trainable, also if they are frozen now."""
    return list(layer._trainable_variables)


def is_constructed(layer: Any) -> bool:
    """Returns whether `Layer.__init__` has run, which is not so in another thread's constructor or after an error."""
    return {"_layers", "_dtype_policy"} <= vars(layer).keys()


def get_exact_class_methods(layer: Any) -> dict[str, Callable[..., Any]]:
    """Returns the methods that reject a subclass of a built-in layer, by name."""
    return {name: getattr(layer, name) for name in ("quantize", "_check_quantizable") if hasattr(layer, name)}


def get_delegate_optimizer(multi_optimizer: Any, variable: Any) -> Any:
    """Returns the optimizer that a `MultiOptimizer` uses for `variable`."""
    return multi_optimizer._optimizer_map(variable)


class Saveable(KerasSaveable):
    """An attribute that gets its own entry in its owner's weights file, and is neither a layer nor a variable."""

    def _obj_type(self) -> str:
        return "Loss"  # Keras accepts only its own types here, and expects the fewest attributes of this one.
