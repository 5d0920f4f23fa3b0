"""`tf_keras.optimizers`, and their legacy twins."""

import importlib
from collections.abc import Sequence
from typing import Any

from lossscale import _private, _variables
from lossscale._adapters.base import Adapter
from lossscale._variables import Variable


class TfKeras(Adapter):
    needs_function = True

    def serialize(self) -> dict[str, Any]:
        config = importlib.import_module("tf_keras").optimizers.serialize(self.optimizer)
        return {"tf_keras": config, "legacy": isinstance(self, Legacy)}

    @staticmethod
    def deserialize(config: dict[str, Any], custom_objects: Any) -> Any:
        optimizers = importlib.import_module("tf_keras").optimizers
        return optimizers.deserialize(config["tf_keras"], custom_objects, use_legacy_optimizer=config["legacy"])


class Legacy(TfKeras):
    needs_function = False
    skip_aggregation_option = ("experimental_aggregate_gradients", False)

    def build(self, variables: Sequence[Variable]) -> None:
        _private.keras.create_slots(self.optimizer, [_variables.get_tf_variable(v) for v in variables])
