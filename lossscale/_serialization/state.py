"""The wrapper's stored format.

In Keras's files the optimizer's own entry holds exactly what the inner optimizer would store, so
bare and wrapped runs can read each other's. The scale and the counters go beside it, by name.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale import _private, _variables
from lossscale._adapters.base import Adapter
from lossscale._counters import StepCounters
from lossscale._rollback.rollback import Rollback
from lossscale._serialization import foreign, identity
from lossscale._variables import Variable
from lossscale.scales import LossScale

FORMAT = 1
CHECKPOINT_PREFIX = "lossscale_format_"
_PART_PREFIX = "inner_part_"
_BASE_COUNT = 2  # A Keras optimizer starts with at most a step count and a rate, which building does not move.
_SQUARE_SLOT_NAMES = ("velocity", "velocity_hat", "_norm", "accumulator", "accumulated_grad", "accumulated_delta_var")
_RESUME_HINT = "To resume it anyway, call optimizer.build(model.trainable_variables) before loading"


class SavedState:
    """Reads and writes the state of one wrapper."""

    def __init__(self, adapter: Adapter, scale: LossScale, counters: StepCounters, rollback: Rollback) -> None:
        self._adapter, self._scale, self._counters, self._rollback = adapter, scale, counters, rollback
        self._built = False
        self._deferred_values: list[np.ndarray] = []  # Loaded before the optimizer was built.
        self._replaced_values: list[np.ndarray] = []  # The values that its head had until then.
        # A checkpoint's entries for the parts that building makes.
        self._deferred_entries: dict[str, _private.checkpoints.ForeignEntry] = {}
        self._pending_values: tuple[list[np.ndarray], list[str]] | None = (
            None  # From a file, until its named state is read.
        )
        self._identity: identity.Identity | None = None  # As of the first step, or of the run that was loaded.
        self._creation_rate = identity.get_constant_rate(adapter)
        self.named = {**scale.state, **counters.variables}
        self.trackable = tf.Module()
        for name, variable in self.named.items():
            setattr(self.trackable, name, variable)
        self.trackable.protected = rollback.trackable

    def get_parts(self) -> dict[str, Any]:
        """Returns the inner optimizers of a MultiOptimizer, which leaves them out of its own checkpoint."""
        return {f"{_PART_PREFIX}{i}": part for i, part in enumerate(self._adapter.parts) if i}

    def save_named(self, store: Any) -> None:
        store["format"] = np.int64(FORMAT)
        current = self._identity or identity.get_identity(self._adapter)
        identity.write_identity(current._replace(creation_rate=self._creation_rate), store)
        for name, variable in self.named.items():
            store[name] = variable.numpy()

    def set_pending_values(self, values: list[np.ndarray], names: list[str]) -> None:
        """Holds a file's positional `values` and stored optimizer `names` until `load_named` is called."""
        self._pending_values = values, names

    def load_named(self, store: Any) -> None:
        named = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118 (Keras's stores cannot be iterated)
        if "format" in named:
            _check_format(int(named["format"]))
        if self._pending_values is not None:
            (values, optimizer_names), self._pending_values = self._pending_values, None
            if identity.KEY in named:
                saved = identity.read_identity(named)
            else:
                saved = identity.Identity(identity.find_rule(optimizer_names), may_be_lowered="format" in named)
            self._load_positional(values, saved)
        self._assign_named(named)

    def get_inner_values(self) -> list[np.ndarray]:
        current_values, base_count = [v.numpy() for v in self._adapter.get_variables()], len(self._replaced_values)
        return (
            current_values[:base_count] + self._deferred_values[base_count:]
            if self._deferred_values
            else current_values
        )

    def _load_positional(self, values: list[np.ndarray], saved: identity.Identity | None) -> None:
        """Loads the list that a bare optimizer or Keras's wrapper stores: all of it, or none.

        `saved` is what a file says of its optimizer. With None the user gave the values, and a misfit is an error.
        """
        variables, named = self._adapter.get_variables(), dict[str, np.ndarray]()
        built = self._built or getattr(self._adapter.optimizer, "built", False)
        if not (built and _matches_all(variables, values)):
            named, values = foreign.split_stock_values(values, len(self._adapter.parts) > 1)
        if not values:
            warnings.warn("The file holds no optimizer state, so the optimizer keeps its own.", stacklevel=2)
            return
        base_variables, first, is_full_match = variables[:_BASE_COUNT], values[0], _matches_all(variables, values)
        never_stepped = len(values) <= _BASE_COUNT * len(self._adapter.parts) and first.shape == () and first == 0
        is_prefix_match = (
            not is_full_match
            and _matches_all(base_variables, values[: len(base_variables)])
            and (never_stepped or not built)
        )
        if reason := self._get_incompatibility_reason(values, saved, is_prefix_match):
            if saved is None:
                raise ValueError(f"The optimizer state {reason}.")
            _warn_of_skipped_state(reason)
        else:
            self._replaced_values = (
                self._replaced_values if self._deferred_values else [v.numpy() for v in base_variables]
            )
            self._deferred_values = [] if built or never_stepped else values
            _assign_values(base_variables if is_prefix_match else variables, values, warns=saved is not None)
            if saved and saved.rate is not None:  # The run began at that rate, wherever it has been loaded since.
                self._identity = identity.get_identity(self._adapter)._replace(rate=saved.rate)
                self._creation_rate = saved.creation_rate
        self._assign_named(named)

    def _get_incompatibility_reason(
        self, values: list[np.ndarray], saved: identity.Identity | None, is_prefix_match: bool = False
    ) -> str:
        """Returns why `values` cannot be loaded, or "". With `is_prefix_match` the slots do not exist yet."""
        variables = self._adapter.get_variables()
        if (
            saved
            and len(values) > _BASE_COUNT
            and (other := identity.describe_rule_mismatch(saved, identity.get_identity(self._adapter)))
        ):
            return other
        if is_prefix_match:  # A bare optimizer would ignore the file. Only the run that saved it may go on from it.
            return "" if saved is None else self._get_reason_not_to_resume(saved, values)
        if not _matches_all(variables, values):
            return f"does not fit: {_describe_mismatch(variables, values)}"
        for variable, value in zip(variables, values) if not self._adapter.own_code else ():
            holds_squares = variable.name.endswith(_SQUARE_SLOT_NAMES) and not variable.name.endswith(
                "gradient_accumulator"
            )
            if holds_squares and value.dtype.kind == "f" and np.any(value < 0):
                return f"is another kind of optimizer's, since {_variables.get_path(variable)} would be negative"
        return ""

    def _get_reason_not_to_resume(self, saved: identity.Identity, values: Sequence[np.ndarray]) -> str:
        base_variables = self._adapter.get_variables()[:_BASE_COUNT]
        rate_pairs = [(v.numpy(), value) for v, value in zip(base_variables, values) if v.name == "learning_rate"]
        if not identity.is_same_run(saved, identity.get_identity(self._adapter), rate_pairs):
            return f"belongs to a run with another learning rate. {_RESUME_HINT}"
        if identity.is_schedule_finished(self._adapter, int(values[0])):
            return f"is at step {int(values[0])}, where the learning rate schedule has decayed to 0. {_RESUME_HINT}"
        return ""

    def finish_loading(self) -> None:
        """Assigns the slots that were loaded before the optimizer was built."""
        values, variables, base_count = self._deferred_values, self._adapter.get_variables(), len(self._replaced_values)
        self._deferred_values, self._built = [], True
        for name in self._deferred_entries.keys() & self.get_parts().keys():
            self._deferred_entries.pop(name).restore(self.get_parts()[name])
        self._identity = self._identity or identity.get_identity(self._adapter)
        if not values:
            return
        if not (reason := self._get_incompatibility_reason(values, None)):
            _assign_values(variables[base_count:], values[base_count:], warns=True)
            return
        for variable, loaded, own_values in zip(variables, values, self._replaced_values):
            if np.array_equal(variable.numpy(), loaded):  # Unless it has been set since.
                variable.assign(own_values)
        self._identity = identity.get_identity(self._adapter)
        _warn_of_skipped_state(reason)

    def set_weights(self, weights: Sequence[Any]) -> None:
        values, own_values, inner = (
            [np.asarray(w) for w in weights],
            list(self.named.values()),
            self._adapter.get_variables(),
        )
        if not _matches_all(own_values, values[: len(own_values)]) or _matches_all(inner, values):
            self._load_positional(values, None)
            return
        if values[len(own_values) :] or inner:
            self._load_positional(values[len(own_values) :], None)
        self._assign_named(dict(zip(self.named, values)))

    def restore_other(self, entry: _private.checkpoints.ForeignEntry, unused: Sequence[Variable]) -> None:
        """Restores a `tf.train.Checkpoint` entry that this format did not write."""
        if entry.name.startswith(CHECKPOINT_PREFIX):
            _check_format(int(entry.name.removeprefix(CHECKPOINT_PREFIX)))
        elif entry.name.startswith(_PART_PREFIX):
            self._deferred_entries[entry.name] = entry
        elif stock := foreign.restore_checkpoint_entry(entry, self._adapter.optimizer, self.named, unused):
            self._stock = stock
            if "scale" in self.named and tf.executing_eagerly():
                self._assign_named({"scale": self.named["scale"].numpy()})

    def _assign_named(self, values: Mapping[str, np.ndarray]) -> None:
        for name in values.keys() & self.named.keys():
            value: Any = values[name]
            if name == "scale":  # Keras's wrapper can reach 0 and infinity.
                value = self._scale._clip_to_range(float(np.nan_to_num(value)))
            self.named[name].assign(value)
        self._counters.clear_overflows()
        self._rollback.accept_current_values()
        self._adapter.fill_unused_averages()


class NamedEntry(keras.layers.Layer):
    """The entry for the named state in Keras's files. A layer is the public way to get one."""

    def __init__(self, state: SavedState) -> None:
        super().__init__(name="loss_scale_state")
        self._saved_state = state

    def save_own_variables(self, store: Any) -> None:
        self._saved_state.save_named(store)

    def load_own_variables(self, store: Any) -> None:
        self._saved_state.load_named(store)


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"This state has format {version}, and this lossscale reads up to {FORMAT}. Upgrade lossscale."
        )


def _assign_values(variables: Sequence[Variable], values: Sequence[np.ndarray], warns: bool) -> None:
    for variable, value in zip(variables, values):
        if warns and variable.name == "learning_rate" and not np.allclose(variable.numpy(), value, atol=0):
            warnings.warn(
                f"The saved learning rate, {value:g}, replaces this optimizer's {variable.numpy():g}. To use the new "
                "one, set optimizer.learning_rate after loading, or load the weights before compile().",
                stacklevel=2,
            )
        variable.assign(value)


def _matches_variable(variable: Variable, value: np.ndarray) -> bool:
    return tuple(variable.shape) == value.shape and tf.as_dtype(variable.dtype).is_integer == (value.dtype.kind in "iu")


def _matches_all(variables: Sequence[Variable], values: Sequence[np.ndarray]) -> bool:
    return len(variables) == len(values) and all(map(_matches_variable, variables, values))


def _describe_mismatch(variables: Sequence[Variable], values: Sequence[np.ndarray]) -> str:
    if len(variables) != len(values):
        return f"it has {len(values)} values and the optimizer has {len(variables)} variables"
    variable, value = next(pair for pair in zip(variables, values, strict=True) if not _matches_variable(*pair))
    return f"{_variables.get_path(variable)} has shape {variable.shape} but got {value.dtype} with shape {value.shape}"


def _warn_of_skipped_state(reason: str) -> None:
    warnings.warn(
        f"Skipping the saved optimizer state, which {reason}. The optimizer keeps its own slots, step count and "
        "learning rate. That is expected after freezing or replacing layers, and when fine-tuning.",
        stacklevel=2,
    )
