"""Changes the policies of a model permanently, and updates everything that depends on them."""

import gc
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from lossscale import _variables
from lossscale._policies import assignment, selectors, serialization, tree
from lossscale._private import functions
from lossscale._private import layers as private_layers

# `diagnose`, `cure` and `set_policy` swap policies of layers that models may share, and restore global random state.
POLICY_LOCK = threading.RLock()

_IS_KEPT_ATTRIBUTE = "_lossscale_is_kept"


def set_policy(model: keras.Layer, policy: str, keep_float32: Iterable[selectors.Selector]) -> None:
    kept = selectors.select_layers(model, keep_float32)
    layers = list(filter(tree.has_adjustable_policy, tree.get_paths(model)))
    if names := [layer.name for layer in layers if layer.variable_dtype != "float32"]:
        raise ValueError(f"{names[0]} stores its variables in 16 bits. Build the model in float32 or a mixed policy.")
    # Models do not count: a loaded one takes the global policy, whatever the policies of its layers.
    if any(layer.compute_dtype in tree.HALF_DTYPES for layer in layers if not isinstance(layer, keras.Model)):
        kept.update(layer for layer in layers if layer.compute_dtype == "float32" and not tree.is_graph_model(layer))
    commit_policies(model, {layer: "float32" if layer in kept else policy for layer in layers}, policy != "float32")


def keep_layers(model: keras.Layer, kept: Iterable[keras.Layer]) -> None:
    """Commits float32 for `kept`, and the current policy for the other layers of `model`."""
    commit_policies(model, get_policies(model, kept), is_mixed=True)


def get_policies(model: keras.Layer, kept: Iterable[keras.Layer]) -> dict[keras.Layer, str]:
    layers = filter(tree.has_adjustable_policy, tree.get_paths(model))
    return {layer: assignment.get_policy_name(layer) for layer in layers} | dict.fromkeys(kept, "float32")


def commit_policies(model: keras.Layer, policies: Mapping[keras.Layer, str], is_mixed: bool) -> None:
    """Assigns `policies`, makes `model` and every layer that contains it store them, and discards stale traces."""
    live_layers, live_functions = _find_live_objects()
    layers = tree.get_paths(model)
    ancestors = tree.find_ancestors(layers, live_layers)
    original_policies = {layer: assignment.get_policy_name(layer) for layer in [*policies, *ancestors]}
    assignment.assign_policies(policies)
    for layer, policy in policies.items():
        mark_kept(layer, is_mixed and policy == "float32")
    mixed_layers = set(filter(_contains_mixed_layer, ancestors))
    if is_mixed:
        mixed_layers.update(policies)
    serialization.enable_policy_serialization(model, original_policies, mixed_layers)
    for layer in [*layers, *ancestors]:
        if isinstance(layer, keras.Model):
            _rebuild_step_functions(layer)
    variables = [copy for variable in model.variables for copy in _variables.get_copies(variable)]
    functions.discard_traces(live_functions, variables)


def _find_live_objects() -> tuple[list[keras.Layer], list[Any]]:
    """Returns all layers and `tf.function`s. Neither Keras nor TensorFlow records what refers to a layer."""
    classes = (keras.Layer, functions.FUNCTION_CLASS)
    instances = [instance for instance in gc.get_objects() if issubclass(type(instance), classes)]
    layers = [layer for layer in instances if isinstance(layer, keras.Layer) and private_layers.is_constructed(layer)]
    return layers, [instance for instance in instances if isinstance(instance, functions.FUNCTION_CLASS)]


def mark_kept(layer: keras.Layer, is_kept: bool = True) -> None:
    vars(layer)[_IS_KEPT_ATTRIBUTE] = is_kept


def is_marked_kept(layer: keras.Layer) -> bool:
    """Returns whether `cure` or `set_policy` left `layer` in float32 within a mixed-precision model."""
    return bool(vars(layer).get(_IS_KEPT_ATTRIBUTE))


def _contains_mixed_layer(model: keras.Layer) -> bool:
    return any(layer.compute_dtype in tree.HALF_DTYPES or is_marked_kept(layer) for layer in tree.get_paths(model))


def _rebuild_step_functions(model: keras.Model) -> None:
    """Replaces the functions of `fit`, `evaluate` and `predict`, also while `fit` runs. They are traced on use."""
    for name in ("train", "test", "predict"):
        if getattr(model, f"{name}_function", None) is not None:
            getattr(model, f"make_{name}_function")(force=True)
