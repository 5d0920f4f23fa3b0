"""`tf.compat.v1.train` optimizers."""

from collections.abc import Sequence
from typing import Any

from lossscale import _private, _variables
from lossscale._adapters.base import Adapter
from lossscale._variables import Variable


class V1(Adapter):
    def build(self, variables: Sequence[Variable]) -> None:
        _private.keras.create_slots(self.optimizer, [_variables.get_tf_variable(v) for v in variables])

    def serialize(self) -> dict[str, Any]:
        raise ValueError("A tf.compat.v1 optimizer has no config. Save it with tf.train.Checkpoint or get_weights().")
