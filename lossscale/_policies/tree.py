"""Traverses the layers of a model."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from lossscale import _variables

HALF_DTYPES = ("float16", "bfloat16")


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a Keras 3 model or layer, got {type(model).__module__}.{type(model).__name__}.")


def iter_attribute_values(instance: Any) -> Iterator[Any]:
    """Yields the values of the attributes of `instance`, with containers flattened."""
    return iter_leaves(list(vars(instance).values()))


def iter_leaves(structure: Any) -> Iterator[Any]:
    """Yields the leaves of nested mappings, lists, tuples and sets in insertion order. Tolerates cycles."""
    pending = [structure]
    visited_ids = set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Mapping | list | tuple | set):
            yield value
        elif id(value) not in visited_ids:
            visited_ids.add(id(value))
            pending += list(value.values() if isinstance(value, Mapping) else value)[::-1]


def get_children(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the direct sublayers in the order of their assignment, without input layers."""
    # A Sequential also holds a Functional of the same layers, and `layers` leaves that out.
    candidates = layer.layers if isinstance(layer, keras.Sequential) else iter_attribute_values(layer)
    return list(dict.fromkeys(filter(_is_computing_layer, candidates)))


def _is_computing_layer(value: Any) -> bool:
    return isinstance(value, keras.Layer) and not isinstance(value, keras.layers.InputLayer)


def get_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """Maps `model` and each layer in it to its path of names, such as `block/attention/query`. Parents come first."""
    paths = {model: ""}

    def add_children(parent: keras.Layer) -> None:
        children = [child for child in get_children(parent) if child not in paths]
        paths.update({child: join_path(paths[parent], child.name) for child in children})
        for child in children:
            add_children(child)

    add_children(model)
    return paths


def join_path(parent_path: str, component: str) -> str:
    return f"{parent_path}/{component}".removeprefix("/")


def get_descendants(layer: keras.Layer) -> list[keras.Layer]:
    return list(get_paths(layer))[1:]


def get_child_keys(layer: keras.Layer) -> dict[keras.Layer, str]:
    """Maps each child to its class and index, as in `Dense#2`. Unlike an automatic name, that is stable over builds."""
    counters = collections.defaultdict[str, Iterator[int]](itertools.count)
    return {child: f"{type(child).__name__}#{next(counters[type(child).__name__])}" for child in get_children(layer)}


def get_unique_names(model: keras.Layer) -> dict[keras.Layer, str]:
    """Maps each layer to its name, or to its path if another layer has the same name."""
    paths = get_paths(model)
    name_counts = collections.Counter(layer.name for layer in paths)
    return {layer: path if path and name_counts[layer.name] > 1 else layer.name for layer, path in paths.items()}


def find_ancestors(layers: Iterable[keras.Layer], candidates: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Returns the `candidates` that contain one of `layers` at any depth, and are not among `layers` themselves."""
    parents = collections.defaultdict[keras.Layer, list[keras.Layer]](list)
    for candidate in candidates:
        for child in get_children(candidate):
            parents[child].append(candidate)
    pending = list(layers)
    visited = set(pending)
    ancestors = []
    while pending:
        for parent in parents[pending.pop()]:
            if parent not in visited:
                visited.add(parent)
                ancestors.append(parent)
                pending.append(parent)
    return ancestors


def is_graph_model(layer: keras.Layer) -> bool:
    """Returns whether `layer` is a sequential or functional model, which has no code of its own."""
    return isinstance(layer, keras.Sequential | keras.Function)


def get_own_weights(layer: keras.Layer) -> list[Any]:
    """Returns the floating-point variables of `layer`, without those of its sublayers."""
    variables = filter(_variables.is_variable, iter_attribute_values(layer))
    return list({id(v): v for v in variables if _variables.get_dtype(v).is_floating}.values())


def has_adjustable_policy(layer: keras.Layer) -> bool:
    """Returns False for quantized, float64, integer and string layers, whose policy is never changed."""
    return layer.compute_dtype in (*HALF_DTYPES, "float32") and getattr(layer, "quantization_mode", None) is None


def is_half_precision(layer: keras.Layer) -> bool:
    """Returns whether `layer` computes in 16 bits and could compute in float32."""
    return layer.compute_dtype in HALF_DTYPES and has_adjustable_policy(layer)
