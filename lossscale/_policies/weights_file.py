"""Stores in a weights file which layers are kept in float32, and restores that when the file is loaded.

A new build of a model holds no object of this package, so `load_weights` would run none of its code. But Keras saves
and loads every attribute of a model that is saveable, so `install_entry` adds such an attribute to `keras.Model`.
"""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from lossscale._policies import commit, selectors, tree
from lossscale._private import layers as private_layers

_ATTRIBUTE_NAME = "lossscale_policies"


class _KeptLayersEntry(private_layers.Saveable):
    """The stable paths of a model's kept layers, as UTF-8 JSON in a uint8 array."""

    def __init__(self, model: keras.Model) -> None:
        self._get_model = weakref.ref(model)

    @property
    def save_own_variables(self) -> Callable[[Any], None]:
        """Is absent if no layer is kept, so that Keras writes no entry, not even an empty one."""
        model = self._get_model()
        if not any(map(commit.is_marked_kept, tree.get_paths(model))):
            raise AttributeError("save_own_variables")
        paths = [path for layer, path in selectors.get_stable_paths(model).items() if commit.is_marked_kept(layer)]

        def write_paths(store: Any) -> None:
            store["0"] = np.frombuffer(json.dumps(paths).encode(), np.uint8)

        return write_paths

    def load_own_variables(self, store: Any) -> None:
        """Only widens layers, so a float32 build stays in float32. Ignores the paths that the model lacks."""
        if not len(store.keys()):
            return
        model = self._get_model()
        paths = json.loads(np.asarray(store["0"]).tobytes())
        layers = [layer for path in paths for layer in selectors.resolve_path(model, path)]
        layers = [layer for layer in layers if tree.has_adjustable_policy(layer) and layer.variable_dtype == "float32"]
        with commit.POLICY_LOCK:
            if any(map(tree.is_half_precision, layers)):
                commit.keep_layers(model, layers)
            for layer in layers:
                commit.mark_kept(layer)


def install_entry() -> None:
    # It is cached because Keras identifies the objects that it has visited by their ids.
    entry_property = functools.cached_property(_KeptLayersEntry)
    entry_property.__set_name__(keras.Model, _ATTRIBUTE_NAME)
    setattr(keras.Model, _ATTRIBUTE_NAME, entry_property)
