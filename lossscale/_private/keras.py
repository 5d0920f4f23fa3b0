"""Keras 3's optimizers and masks."""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from lossscale import _variables
from lossscale._private import lookup


def get_keras_mask(tensor: Any) -> Any:
    """The mask that a Keras layer has put on its output. Fallback: none, so it must be given as weights."""
    return getattr(tensor, "_keras_mask", None)


# Keras's TensorFlow backend overrides these to all-reduce or call merge_call. Its neutral base does neither.
_DISTRIBUTED_METHODS = (
    "_apply_weight_decay",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_update_step",
    "_overwrite_model_variables_with_average_value",
)
_DISTRIBUTED_HELPERS = ("_all_reduce_sum_gradients", "_distributed_tf_update_step")
_DISTRIBUTED_CALLS = {"all_reduce", "merge_call", "maybe_merge_call", "batch_reduce_to", "reduce_to", "update"}


def _collect_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_collect_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def get_local_methods() -> dict[str, Any] | None:
    """The methods that make a Keras optimizer work on one copy alone, or None if this Keras differs."""
    base = lookup.find_attribute("keras.src.optimizers.base_optimizer", "BaseOptimizer")
    backend = lookup.find_attribute("keras.src.backend.tensorflow.optimizer", "TFOptimizer")
    if base is None or backend is None:
        return None
    for name, method in vars(backend).items():
        distributes = isinstance(method, types.FunctionType) and _collect_names(method.__code__) & _DISTRIBUTED_CALLS
        if distributes and name not in _DISTRIBUTED_METHODS + _DISTRIBUTED_HELPERS:
            return None
    needed = {"_backend_update_step", *(name for name in _DISTRIBUTED_METHODS if name in vars(backend))}
    if not all(hasattr(base, name) for name in needed):
        return None
    return {name: getattr(base, name) for name in needed}


def create_local_view(optimizer: Any, updates: Any, rates: Sequence[tuple[Any, tf.Tensor]]) -> Any:
    """An object with `optimizer`'s state and class that never talks to another replica. Needs `get_local_methods`.

    Args:
        optimizer: a Keras 3 optimizer.
        updates: its `run` takes the place of the loop over `update_step`, with the view, gradients, variables and rate.
        rates: optimizers, each with the learning rate to use instead of its own.
    """
    view: Any = object.__new__(_create_view_class(optimizer.__class__))
    object.__setattr__(view, "__dict__", optimizer.__dict__)
    object.__setattr__(view, "_view_of", (optimizer, updates, rates))
    return view


@functools.cache
def _create_view_class(cls: type) -> type:
    def get_learning_rate(view: Any) -> Any:
        optimizer, _, rates = view._view_of
        overrides = [learning_rate for owner, learning_rate in rates if owner is optimizer]
        return overrides[0] if overrides else optimizer.learning_rate

    def run_updates(view: Any, *arguments: Any) -> None:
        view._view_of[1].run(view, *arguments)

    def get_inner_views(view: Any) -> list[Any]:  # Of a MultiOptimizer.
        return [create_local_view(part, *view._view_of[1:]) for part in view._view_of[0]._inner_optimizers]

    # After the optimizer's class in the lookup order, since Nadam and Muon extend these methods.
    methods = {**(get_local_methods() or {}), "_backend_update_step": run_updates}
    local = type("Local", (keras.optimizers.Optimizer,), methods)
    attributes = {
        "__slots__": ("_view_of",),
        "learning_rate": property(
            get_learning_rate, lambda view, value: setattr(view._view_of[0], "learning_rate", value)
        ),
        "_inner_optimizers": property(get_inner_views),
    }
    return type(cls.__name__, (cls, local), attributes)


def find_numpy_backend() -> Any:
    """The module whose `divide` the update rules call. Fallback: None, and sparse updates stay out of XLA."""
    modules = ("keras.src.backend.tensorflow.ops.numpy", "keras.src.backend.tensorflow.numpy")
    return next((sys.modules[name] for name in modules if lookup.find_attribute(name, "divide")), None)


def has_slot_lists(optimizer: Any) -> bool:
    """Whether `create_stacked_view` works. Fallback: no, and each variable gets an update of its own."""
    return hasattr(optimizer, "_get_variable_index")


def create_stacked_view(view: Any, variables: Sequence[_variables.Variable], stack: Any) -> tuple[Any, list[Any]]:
    """An optimizer whose slot lists hold one `stack` each, of these variables' slots, and those stacks."""
    indices, count = [view._get_variable_index(v) for v in variables], len(get_built_variables(view))
    lists = {name: value for name, value in vars(view).items() if isinstance(value, list) and len(value) == count}
    slots = {
        name: stack([slot_list[i] for i in indices])
        for name, slot_list in lists.items()
        if slot_list[indices[0]] is not None
    }
    stacked_view: Any = object.__new__(_create_stacked_view_class(view.__class__))
    object.__setattr__(stacked_view, "__dict__", {**vars(view), **{name: [slots.get(name)] for name in lists}})
    object.__setattr__(stacked_view, "_view_of", view._view_of)
    return stacked_view, list(slots.values())


@functools.cache
def _create_stacked_view_class(cls: type) -> type:
    assignments = {
        name: lambda _, stack, value, name=name: getattr(stack, name)(value)
        for name in ("assign", "assign_add", "assign_sub")
    }
    return type(cls.__name__, (cls,), {**assignments, "_get_variable_index": lambda *_: 0})


def get_callable_learning_rate(optimizer: Any) -> Any:
    """The schedule or function behind a Keras 3 learning rate, or None. Fallback: None, and it is a setting."""
    learning_rate = getattr(optimizer, "_learning_rate", None)
    return learning_rate if callable(learning_rate) else None


def get_built_variables(optimizer: Any) -> list[_variables.Variable]:
    """What a Keras optimizer was built for. Fallback: nothing, so callers must name their variables."""
    return list(getattr(optimizer, "_trainable_variables", ()))


def check_variables_are_known(optimizer: Any, variables: Sequence[_variables.Variable]) -> None:
    """Fallback: the optimizer raises by itself, on the first step that is not skipped."""
    getattr(optimizer, "_check_variables_are_known", lambda _: None)(variables)


def get_moving_averages(optimizer: Any) -> list[tuple[_variables.Variable, _variables.Variable]]:
    """Each weight with its moving average. Fallback: none, and the step count alone tells whether they were updated."""
    averages = getattr(optimizer, "_model_variables_moving_average", None) or ()
    return [pair for pair in zip(get_built_variables(optimizer), averages) if pair[1] is not None]


def get_stored_names(store: Any) -> list[str]:
    """Returns the names that Keras stored with an optimizer's HDF5 entry and its inner optimizer's. Fallback: none."""
    attributes = getattr(store, "__dict__", {})
    group: Any = attributes.get("_h5_entry_group", attributes.get("group"))
    if not hasattr(group, "attrs"):
        return []
    paths = [group.name, f"{group.parent.name}/inner_optimizer/vars"]
    names = _read_group_names(group.file, paths)
    weight_map = attributes.get("sharding_config", {}).get("weight_map", {})
    # The inner optimizer's name is in whichever shard was open when its entry began, which the map need not list.
    entries = weight_map.values() if paths[1] in weight_map else ()
    for shard in sorted({shard for entry in entries for shard in ([entry] if isinstance(entry, str) else entry)}):
        with type(group.file)(store.path.with_name(shard), "r") as shard_file:
            names += _read_group_names(shard_file, paths)
    return names


def _read_group_names(h5_file: Any, paths: Sequence[str]) -> list[str]:
    return [str(h5_file[path].attrs["name"]) for path in paths if path in h5_file and "name" in h5_file[path].attrs]


def create_slots(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    """Builds a legacy or v1 optimizer. Fallback: it builds itself in its first update."""
    create = getattr(optimizer, "_create_all_weights", None) or getattr(optimizer, "_create_slots", None)
    if create is not None:
        create(list(variables))


def _get_global_attribute(name: str) -> Any:
    get_attribute = lookup.find_attribute("keras.src.backend.common.global_state", "get_global_attribute")
    return None if get_attribute is None else get_attribute(name)


def is_in_training_call() -> bool:
    """Returns whether a Keras layer is being called with `training=True`. Fallback: False."""
    return getattr(_get_global_attribute("current_call_ctx"), "training", None) is True


def is_tracing_fit() -> bool:
    """Returns whether the function in which `fit` calls `train_step` is being traced. Fallback: False."""
    graph = _variables.get_current_graph()
    while graph is not None and getattr(graph, "name", None) != "one_step_on_data":
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_building_or_optimizing() -> bool:
    """Returns whether the innermost Keras name scope is an optimizer's or an unbuilt layer's. Fallback: False."""
    scopes = _get_global_attribute("name_scope_stack")
    caller = getattr(scopes[-1], "caller", None) if scopes else None
    return isinstance(caller, keras.optimizers.Optimizer) or (isinstance(caller, keras.Layer) and not caller.built)


def list_state_attributes(layer: Any) -> list[Any]:
    """Returns the attributes of a layer or module, without its learned weights. Fallback: frozen ones are included."""
    frozen = {id(weight) for weight in getattr(layer, "_trainable_variables", ())}
    values = [value for name, value in vars(layer).items() if name not in ("_trainable_variables", "optimizer")]
    return [value for value in values if id(value) not in frozen]
