"""The result types of `diagnose`."""

import dataclasses
import textwrap
from typing import Any

import keras


@dataclasses.dataclass(frozen=True)
class LayerRange:
    """One layer's magnitudes in the float32 pass. Fractions are of the nonzero values.

    Attributes:
        name: as `set_policy` takes it.
        dtype: its compute dtype in the model's own policy.
        smallest: its smallest nonzero output, rounded down to a power of two.
        largest: its largest finite output.
        underflowed: the fraction of its outputs that float16 rounds to 0.
        largest_gradient: the largest unscaled gradient of its outputs.
        gradients_underflowed: the fraction of those that float16 rounds to 0 without a loss scale.
        gradients_underflowed_scaled: the same at the highest valid scale, or without a scale if none is valid.
    """

    name: str
    dtype: str
    smallest: float
    largest: float
    underflowed: float
    largest_gradient: float
    gradients_underflowed: float
    gradients_underflowed_scaled: float


@dataclasses.dataclass(frozen=True)
class ScaleRange:
    """The loss scales that work for one loss of the step.

    Attributes:
        optimizer: the optimizer that takes its gradients, the scale of a `LossScaleGradientTape`, or None.
        lowest: the lowest power of two at which underflow costs at most 1% of each layer's gradient.
        highest: the highest power of two at which the gradients are finite.
        current: the scale in use, which is 1 for an optimizer that does not scale, or None without an optimizer.
        underflowing_layer: a layer whose gradients lose more than 1% even at `highest`, or None.
    """

    optimizer: Any
    lowest: float
    highest: float
    current: float | None
    underflowing_layer: keras.Layer | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The first fault in a training step. Its text states the cause and the remedy.

    Attributes:
        cause: "none", "input", "state", "forward", "loss", "backward" or "update".
        layer: the innermost layer at fault, or None.
        answer: the text.
        scales: the lowest and highest power of two that work on this batch for every loss of the step, or None.
        name: `layer`'s name as `set_policy` takes it: its path, if another layer has the same name.
        layers: each layer's range, in the order in which their calls return.
        scale_ranges: a `ScaleRange` for each loss that the step differentiates, if `cause` is "none".
    """

    cause: str
    layer: keras.Layer | None
    answer: str
    scales: tuple[float, float] | None = None
    name: str | None = None
    layers: list[LayerRange] = dataclasses.field(default_factory=list)
    scale_ranges: list[ScaleRange] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return wrap_text(self.answer)

    def table(self) -> str:
        """Returns `layers` as text."""
        rows = [["layer", "dtype", "smallest", "largest", "underflowed", "largest gradient", "underflowed", "scaled"]]
        formats = ("", "", ".2g", ".3g", ".1%", ".3g", ".1%", ".1%")
        rows += [list(map(format, dataclasses.astuple(layer), formats)) for layer in self.layers]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wrap_text(text: str) -> str:
    """Wraps each line at 100 columns, except the indented ones, which are code or list items."""
    return "\n".join(line if line.startswith(" ") else textwrap.fill(line, 100) for line in text.splitlines())
