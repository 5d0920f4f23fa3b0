"""One adapter for each family of optimizers."""

import sys
from typing import Any

import keras
import tensorflow as tf

from lossscale._adapters.base import Adapter
from lossscale._adapters.keras3 import Keras3
from lossscale._adapters.tf_keras import Legacy, TfKeras
from lossscale._adapters.v1 import V1


def create_adapter(optimizer: Any) -> Adapter:
    if any("LossScaleOptimizer" in cls.__name__ for cls in type(optimizer).__mro__):
        raise ValueError(
            f"inner_optimizer is already a {type(optimizer).__name__}, so the gradients would be unscaled twice. "
            "Wrap the plain optimizer instead, such as its .inner_optimizer."
        )
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return Keras3(optimizer)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return V1(optimizer)
    if tf_keras := sys.modules.get("tf_keras"):
        if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
            return Legacy(optimizer)
        if isinstance(optimizer, tf_keras.optimizers.Optimizer):
            return TfKeras(optimizer)
    raise TypeError(
        "inner_optimizer must be an instance of a Keras, tf_keras or tf.compat.v1 optimizer, such as "
        f"keras.optimizers.Adam(), got {optimizer!r}."
    )


def deserialize(config: dict[str, Any], custom_objects: Any) -> Any:
    if "tf_keras" in config:
        return TfKeras.deserialize(config, custom_objects)
    return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)
