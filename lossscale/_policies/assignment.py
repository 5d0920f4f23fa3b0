"""Assigns dtype policies to built layers, reversibly."""

import contextlib
from collections.abc import Callable, Mapping

import keras

from lossscale._policies import tree
from lossscale._private import layers as private_layers


class _Float32ComputePolicy(keras.DTypePolicy):
    """Computes in float32, also with variables that are stored in 16 bits."""

    def __init__(self, variable_dtype: str) -> None:
        super().__init__("float32")
        self._stored_dtype = variable_dtype

    @property
    def variable_dtype(self) -> str:
        return self._stored_dtype


def get_policy_name(layer: keras.Layer) -> str:
    """Returns the name of the layer's policy, also if that comes from a `DTypePolicyMap`."""
    return str(layer.compute_dtype if layer.compute_dtype == layer.variable_dtype else f"mixed_{layer.compute_dtype}")


def assign_policies(policies: Mapping[keras.Layer, str]) -> contextlib.ExitStack:
    """Sets each layer's policy, and removes the casts that would narrow its input. Closing the result reverts both."""
    rollback = contextlib.ExitStack()
    for layer, policy in policies.items():
        rollback.callback(private_layers.swap_policy(layer, keras.DTypePolicy(policy)))
        rollback.callback(private_layers.widen_graph_casts(layer))
        rollback.callback(_recast_statistics(layer))
        if isinstance(layer, keras.Sequential):
            rollback.callback(setattr, layer, "autocast", layer.autocast)
            layer.autocast = False  # Otherwise it narrows the input of a float32 first layer.
    return rollback


def widen_layers(model: keras.Layer) -> contextlib.ExitStack:
    """Makes every layer of `model` compute in float32. Closing the result reverts that."""
    rollback = contextlib.ExitStack()
    for layer in tree.get_paths(model):
        if tree.is_half_precision(layer):
            rollback.callback(private_layers.swap_policy(layer, _Float32ComputePolicy(layer.variable_dtype)))
            rollback.callback(_recast_statistics(layer))
        rollback.callback(private_layers.widen_graph_casts(layer))
    return rollback


def use_float32(model: keras.Layer) -> contextlib.ExitStack:
    """Like `widen_layers`, and also sets the global policy, which Keras stores for each thread."""
    rollback = widen_layers(model)
    rollback.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
    keras.config.set_dtype_policy("float32")
    return rollback


def _recast_statistics(layer: keras.Layer) -> Callable[[], None]:
    """Casts the cached statistics of a `Normalization` to its compute dtype. Returns a function that reverts that."""
    if not isinstance(layer, keras.layers.Normalization) or not layer.built:
        return lambda: None
    previous = {"mean": layer.mean, "variance": layer.variance}
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        layer.build_from_config(layer.get_build_config())
    return lambda: vars(layer).update(previous)
