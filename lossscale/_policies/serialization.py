"""Stores the policies of a layer's sublayers in its config, so that they survive saving, loading and cloning.

Keras saves a layer's own policy, and its constructor then recreates the sublayers in that policy or in the global one.
The only step of loading that a file controls, whatever the constructor does, is which class's `from_config` is called.
So a layer that would lose a policy gets a subclass of its class with the same name. The subclass adds the policies to
the config and is saved as `lossscale>WithPolicies`, which Keras cannot load without this package.
"""

import contextlib
import dataclasses
import functools
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras

from lossscale._policies import assignment, tree
from lossscale._private import layers as private_layers

_CONFIG_KEY = "lossscale_policies"
_SUBCLASS_MARKER = "_lossscale_stores_policies"
_ORIGINAL_POLICY_ATTRIBUTE = "_lossscale_original_policy"
_register = keras.saving.register_keras_serializable("lossscale", "WithPolicies")
PolicyRecord = dict[str, Any]  # {"policy": its name or None, "parts": {child key: PolicyRecord}}


@_register
class WithPolicies(keras.Layer):
    """The class that a saved file names. It has no instances: `from_config` returns one of the original class."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        class_config = config[_CONFIG_KEY]["class"]
        return _deserialize_layer(
            config, lambda base_config: keras.saving.deserialize_keras_object({**class_config, "config": base_config})
        )


def enable_policy_serialization(
    model: keras.Layer, original_policies: Mapping[keras.Layer, str], mixed_layers: Collection[keras.Layer]
) -> None:
    """Gives the subclass to each layer that needs it, and removes it from the others.

    Args:
        model: the layer whose policies changed.
        original_policies: the previous policy of each layer in `model`, and of each layer that contains one.
        mixed_layers: those that belong to a mixed-precision model. No other layer needs the subclass.
    """
    separately_saved = {model}
    first_layers = set()
    for layer in original_policies:
        if isinstance(layer, keras.Model):
            separately_saved.update(tree.get_children(layer))
        if isinstance(layer, keras.Sequential):
            first_layers.update(layer.layers[:1])
    restores_policy_by_class: dict[type, bool] = {}

    def needs_subclass(layer: keras.Layer) -> bool:
        base = type(layer)
        sublayers = list(filter(tree.has_adjustable_policy, tree.get_descendants(layer)))
        propagates_policy = base.__module__.partition(".")[0] in ("keras", "keras_hub")
        if base.__module__.startswith("keras.") and tree.is_graph_model(layer):
            return False  # Each of its layers is saved with its own config.
        if layer in first_layers and layer.compute_dtype == "float32":
            return True
        if sublayers:
            return not propagates_policy or any(child.compute_dtype != layer.compute_dtype for child in sublayers)
        if layer not in separately_saved or propagates_policy:
            return False
        if base not in restores_policy_by_class:
            restores_policy_by_class[base] = _restores_policy_from_config(layer)
        return not restores_policy_by_class[base]

    for layer, policy in original_policies.items():
        vars(layer).setdefault(_ORIGINAL_POLICY_ATTRIBUTE, policy)
        _set_class(layer, _get_base_class(layer))
        if layer in mixed_layers and needs_subclass(layer):
            _assign_subclass(layer)


def _restores_policy_from_config(layer: keras.Layer) -> bool:
    """Returns False if `get_config` omits the policy, or if the constructor ignores it."""
    policy = "mixed_float16" if keras.config.dtype_policy().name == "float32" else "float32"
    with contextlib.ExitStack() as rollback, warnings.catch_warnings(action="ignore"):
        rollback.callback(random.setstate, random.getstate())  # Initializers draw their seeds from it.
        try:
            config = layer.get_config()
            if "dtype" not in config:
                return False
            return bool(type(layer).from_config({**config, "dtype": policy}).dtype_policy.name == policy)
        except NotImplementedError:  # Keras cannot save the layer at all.
            return True
        except Exception:
            return False


def _get_base_class(layer: keras.Layer) -> type:
    return type(layer).__mro__[1] if _SUBCLASS_MARKER in vars(type(layer)) else type(layer)


def _set_class(layer: keras.Layer, layer_class: type) -> None:
    object.__setattr__(layer, "__class__", layer_class)


def _assign_subclass(layer: keras.Layer) -> None:
    _set_class(layer, _create_subclass(_get_base_class(layer)))
    # The subclass cannot override these, since Keras binds `quantize` to each instance when it is created.
    for name, method in private_layers.get_exact_class_methods(layer).items():
        if not isinstance(layer, keras.Model) and not isinstance(method, _BaseClassMethod):
            vars(layer)[name] = _BaseClassMethod(layer, method)


@dataclasses.dataclass(frozen=True)
class _BaseClassMethod:
    """A bound method during which the layer has its base class."""

    layer: keras.Layer
    method: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _use_base_classes([self.layer]):
            return self.method(*args, **kwargs)


@contextlib.contextmanager
def _use_base_classes(layers: Collection[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as rollback:
        for layer in layers:
            rollback.callback(_set_class, layer, type(layer))
            _set_class(layer, _get_base_class(layer))
        yield


@functools.cache
def _create_subclass(base: Any) -> type:
    is_builtin = getattr(keras.layers, base.__name__, None) is base
    class_config = {
        "module": "keras.layers" if is_builtin else base.__module__,
        "class_name": base.__name__,
        "registered_name": None if is_builtin else keras.saving.get_registered_name(base),
    }

    @functools.wraps(base.get_config)  # Keras generates a config only if the method is marked as its default.
    def get_config(self: keras.Layer) -> dict[str, Any]:
        original_policy = vars(self).get(_ORIGINAL_POLICY_ATTRIBUTE, "float32")
        record = {"class": class_config, "built_in": original_policy, **_record_policies(self, set())}
        return {**base.get_config(self), _CONFIG_KEY: record}

    def from_config(config: dict[str, Any], **kwargs: Any) -> keras.Layer:
        return _deserialize_layer(config, lambda base_config: base.from_config(base_config, **kwargs))

    @functools.wraps(base.compute_output_spec)
    def compute_output_spec(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        for caller in private_layers.get_calling_layers():
            if isinstance(caller, keras.Sequential):
                caller.autocast = False  # A new Sequential takes the global policy, and would narrow the input.
        return base.compute_output_spec(self, *args, **kwargs)

    def reduce_for_pickle(self: keras.Layer) -> tuple[Any, ...]:
        function, *arguments = base.__reduce__(self)
        if getattr(function, "__self__", None) is subclass:  # Pickle cannot look the subclass up by its name.
            function = getattr(base, function.__name__)
        return function, *arguments

    members = {
        "get_config": get_config,
        "from_config": staticmethod(from_config),
        "compute_output_spec": compute_output_spec,
        "__reduce__": reduce_for_pickle,
        "__module__": __name__,  # Otherwise Keras could fall back to the base class, and silently drop the policies.
        "__doc__": base.__doc__,
        _SUBCLASS_MARKER: True,
    }
    if hasattr(base, "save_to_preset"):
        members["save_to_preset"] = _save_to_preset
    subclass: type = _register(type(base)(base.__name__, (base,), members))
    _register(WithPolicies)  # Every subclass is saved under the same name, and that name must load this class.
    return subclass


def _save_to_preset(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Saves with the base classes, since KerasHub cannot load a preset that names `WithPolicies`."""
    warnings.warn(
        "A KerasHub preset cannot store which layers are kept in float32. After from_preset, call lossscale.cure or "
        'lossscale.set_policy again. model.save("model.keras") stores them.',
        stacklevel=2,
    )
    with _use_base_classes(tree.get_paths(model)):
        return model.save_to_preset(*args, **kwargs)


def _record_policies(layer: keras.Layer, ancestors: set[keras.Layer]) -> PolicyRecord:
    ancestors = ancestors | {layer}
    keys = tree.get_child_keys(layer)
    children = {key: _record_policies(child, ancestors) for child, key in keys.items() if child not in ancestors}
    policy = assignment.get_policy_name(layer) if tree.has_adjustable_policy(layer) else None
    return {"policy": policy, "parts": children}


def _deserialize_layer(config: dict[str, Any], create_layer: Callable[[dict[str, Any]], keras.Layer]) -> keras.Layer:
    """Creates the layer in its original policy, so that its constructor behaves as before, then applies the record."""
    base_config = dict(config)
    record = base_config.pop(_CONFIG_KEY, None)
    if record is None:
        return create_layer(base_config)
    dtype = base_config.get("dtype")
    if isinstance(dtype, dict) and dtype.get("class_name") in ("DTypePolicy", "FloatDTypePolicy"):
        base_config["dtype"] = keras.dtype_policies.serialize(keras.DTypePolicy(record["built_in"]))
    with contextlib.ExitStack() as rollback:
        rollback.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy(record["built_in"])
        layer = create_layer(base_config)
    _restore_policies(layer, record)
    _assign_subclass(layer)
    return layer


def _restore_policies(layer: keras.Layer, record: PolicyRecord) -> None:
    if record["policy"] is not None and tree.has_adjustable_policy(layer):
        vars(layer).setdefault(_ORIGINAL_POLICY_ATTRIBUTE, assignment.get_policy_name(layer))
        assignment.assign_policies({layer: record["policy"]})
    pending_records = dict(record["parts"])

    def restore_children() -> None:
        for child, key in tree.get_child_keys(layer).items():
            if key in pending_records:
                _restore_policies(child, pending_records.pop(key))

    restore_children()
    if pending_records:  # A layer may also create sublayers when it is built or first called.
        for method_name in ("build", "call"):
            _run_after_first_call(layer, method_name, restore_children)


def _run_after_first_call(layer: keras.Layer, method_name: str, callback: Callable[[], None]) -> None:
    attributes = vars(layer)
    method = getattr(layer, method_name)
    shadowed = {method_name: attributes[method_name]} if method_name in attributes else {}

    @functools.wraps(method)
    def call_once(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if attributes.get(method_name) is call_once:
            del attributes[method_name]
            attributes.update(shadowed)
        callback()
        return result

    attributes[method_name] = call_once
