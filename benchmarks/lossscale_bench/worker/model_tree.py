"""Finds the layers and optimizers that a Keras model holds, at any depth, and replaces the optimizers."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

# TensorFlow's checkpoint tracking stores a second reference to each attribute under this prefix.
_TRACKING_PREFIX = "_self_"


def _flatten_with_paths(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_with_paths(f"{path}[{key!r}]", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _flatten_with_paths(f"{path}[{index}]", item)
    else:
        yield path, value


def _list_attributes(module: Any) -> list[tuple[str, Any]]:
    """Returns the attributes of `module`, public ones first."""
    attributes = [(name, value) for name, value in vars(module).items() if not name.startswith(_TRACKING_PREFIX)]
    if isinstance(module, keras.Model):
        attributes.append(("layers", module.layers))
    return sorted(attributes, key=lambda attribute: attribute[0].startswith("_"))


def walk_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields `model` and each layer or `tf.Module` in it, breadth first, with an expression such as `model.encoder`."""
    visited = {id(model)}
    queue = collections.deque([("model", model)])
    while queue:
        path, module = queue.popleft()
        yield path, module
        for name, attribute in _list_attributes(module):
            for child_path, child in _flatten_with_paths(f"{path}.{name}", attribute):
                if isinstance(child, keras.layers.Layer | tf.Module) and id(child) not in visited:
                    visited.add(id(child))
                    queue.append((child_path, child))


def find_optimizers(model: Any) -> dict[str, Any]:
    """Returns each Keras optimizer in `model` by expression, such as `model.critic.optimizer`. Some may repeat."""
    return {
        path: value
        for module_path, module in walk_modules(model)
        for name, attribute in _list_attributes(module)
        for path, value in _flatten_with_paths(f"{module_path}.{name}", attribute)
        if isinstance(value, keras.optimizers.Optimizer)
    }


def replace_optimizer(model: Any, old: Any, new: Any) -> None:
    """Replaces every reference to the optimizer `old` in `model`, also inside lists, tuples and dicts."""

    def contains_old(value: Any) -> bool:
        return any(item is old for _, item in _flatten_with_paths("", value))

    def substitute(value: Any) -> Any:
        if value is old:
            return new
        if not contains_old(value):
            return value
        if isinstance(value, Mapping):
            return {key: substitute(item) for key, item in value.items()}
        items = [substitute(item) for item in value]
        if isinstance(value, list):
            return items
        return value._make(items) if hasattr(value, "_make") else tuple(items)

    for _, module in list(walk_modules(model)):
        for name, attribute in _list_attributes(module):
            if contains_old(attribute):
                setattr(module, name, substitute(attribute))


def unwrap_optimizer(optimizer: Any) -> Any:
    """Returns `optimizer` without the loss scaling wrapper that Keras or the user added."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def remove_loss_scaling(model: Any) -> None:
    """Leaves each optimizer of `model` with no wrapper and no `loss_scale_factor`."""
    for optimizer in find_optimizers(model).values():
        inner = unwrap_optimizer(optimizer)
        inner.loss_scale_factor = None
        if inner is not optimizer:
            replace_optimizer(model, optimizer, inner)


def unroll_recurrent_loops(model: Any) -> list[str]:
    """Unrolls each recurrent layer in `model` that would run as a loop, and not in cuDNN. Returns their names."""
    # Keras clears `supports_jit` on the layers that cuDNN can run.
    layers = [
        layer
        for _, layer in walk_modules(model)
        if isinstance(layer, keras.layers.RNN) and not layer.unroll and getattr(layer, "supports_jit", False)
    ]
    for layer in layers:
        layer.unroll = True
    return [layer.name for layer in layers]


def has_custom_train_step(model: Any) -> bool:
    return "train_step" in vars(model) or type(model).train_step is not keras.Model.train_step


def list_leaf_layers(model: Any) -> list[Any]:
    """Returns the innermost layers of a Keras model, in order."""
    leaves = [leaf for layer in getattr(model, "layers", ()) for leaf in list_leaf_layers(layer) or [layer]]
    return [layer for layer in dict.fromkeys(leaves) if not isinstance(layer, keras.layers.InputLayer)]
