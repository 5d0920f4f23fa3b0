"""Finds a model's wrappers, and tracks the counters of each."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from lossscale import _replicas, _variables
from lossscale._policies import tree
from lossscale.optimizer import LossScaleOptimizer
from lossscale.scales import LossScale

_PERSISTENT_SKIP_RATE = 0.1


def find_wrappers(model: keras.Layer) -> dict[LossScaleOptimizer, str]:
    """Returns the wrappers in the attributes of `model` and of its layers, each with a unique name."""
    names: dict[LossScaleOptimizer, str] = {}
    for layer, path in tree.get_paths(model).items():
        for attribute, value in vars(layer).items():
            if attribute.startswith("_self_"):  # TensorFlow's tracking repeats the other attributes.
                continue
            wrappers = [leaf for leaf in tree.iter_leaves(value) if isinstance(leaf, LossScaleOptimizer)]
            for wrapper in wrappers:
                name = tree.join_path(path, attribute).replace("/", "_").lstrip("_")
                if wrapper is not value:
                    keys = [key for key in value if value[key] is wrapper] if hasattr(value, "keys") else []
                    name += f"_{keys[0] if keys else wrappers.index(wrapper)}"
                names.setdefault(wrapper, name)
    return names


@dataclasses.dataclass(frozen=True)
class Reading:
    scale: float
    steps: int
    skipped_steps: int
    stalled_skips: int
    nonfinite_losses: int


class Series:
    """The readings of one wrapper.

    Attributes:
        name: the name of the attribute that holds the wrapper.
        latest: the last reading.
        window_start: the last reading at which at most a tenth of the steps since the one before had been skipped.
        is_explained: whether the skips since `window_start` have been explained.
        is_diagnosed: whether that explanation included a diagnosis of a batch.
    """

    def __init__(self, optimizer: LossScaleOptimizer, name: str) -> None:
        self.optimizer = optimizer
        self.name = name
        self._counters = optimizer._state.counters
        _replicas.run_in_creation_scope(optimizer._state.strategy, self._counters.enable_loss_counting)
        self.latest = self._read_all_counters()
        self.start_window()

    @property
    def counts_losses(self) -> bool:
        """Whether a step has been traced or run that counts its non-finite losses."""
        return self._counters.losses_are_counted

    @property
    def skip_count(self) -> int:
        return self.latest.skipped_steps - self.window_start.skipped_steps

    @property
    def step_count(self) -> int:
        return self.latest.steps - self.window_start.steps

    def has_frequent_skips(self, min_count: float) -> bool:
        return self.skip_count >= min_count and self.skip_count > _PERSISTENT_SKIP_RATE * self.step_count

    def start_window(self) -> None:
        self.window_start = self.latest
        self.is_explained = False
        self.is_diagnosed = False

    def read_skipped_steps(self) -> int:
        return self._read_counter("skipped_steps")

    def update_reading(self) -> None:
        """Waits for the device. While nothing is skipped, it reads only the three values that a record needs."""
        if self.read_skipped_steps() == self.latest.skipped_steps and not self.latest.stalled_skips:
            self.latest = dataclasses.replace(self.latest, scale=self._read_scale(), steps=self._read_counter("steps"))
            if not self.has_frequent_skips(0):
                self.start_window()
        else:
            self.latest = self._read_all_counters()

    def _read_all_counters(self) -> Reading:
        return Reading(
            scale=self._read_scale(),
            steps=self._read_counter("steps"),
            skipped_steps=self.read_skipped_steps(),
            stalled_skips=self._read_counter("skips_at_floor"),
            nonfinite_losses=int(tf.convert_to_tensor(self._counters.nonfinite_losses)),
        )

    def _read_counter(self, name: str) -> int:
        return int(_read_scalar(self._counters.variables[name]))

    def _read_scale(self) -> float:
        scale = self.optimizer.loss_scale
        is_stored = "scale" in scale.state and type(scale).__call__ is LossScale.__call__
        return float(_read_scalar(scale.state["scale"]) if is_stored else scale._read_value())


def _read_scalar(variable: keras.Variable) -> Any:
    """Runs one operation, and so takes a third of the time of `variable.numpy()`."""
    copy = _variables.get_copies(variable)[0]
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype).numpy()
