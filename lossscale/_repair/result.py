"""The result of `cure`, and its text."""

import collections
import dataclasses
import math

import keras

from lossscale._diagnosis.results import Diagnosis, wrap_text
from lossscale._policies import selectors, tree
from lossscale._repair.search import KeptLayers, count_elements


@dataclasses.dataclass(frozen=True, repr=False)
class Cure:
    """What `cure` changed. Its text lists the kept layers with the reasons, and what remains in float16.

    Attributes:
        keep_float32: the kept layers, as `set_policy` takes them. They also fit another build of the model. The list
            is empty for a healthy model, and if no choice of layers helps.
        diagnosis: of the model as it is now. Its cause is "none" if the cure worked.
        before: the diagnosis of the model as it was.
        float16_share: the fraction of the weights whose layers compute in 16 bits.
        error: the norm of the difference between an output and its float32 value, over the norm of the latter, for
            the worst output. It is None if the model fails, or draws random numbers even in inference.
        answer: the text.
        scale_resets: the previous and the new value of each loss scale that was reset.
    """

    keep_float32: list[str]
    diagnosis: Diagnosis
    before: Diagnosis
    float16_share: float
    error: float | None
    answer: str
    scale_resets: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return wrap_text(self.answer)


def build_result(
    model: keras.Layer,
    kept: KeptLayers,
    before: Diagnosis,
    after: Diagnosis,
    error: float | None,
    scale_resets: list[tuple[float, float]],
) -> Cure:
    """`model` already has its new policies."""
    entries = selectors.build_selectors(model, kept)
    layers = tree.get_paths(model)
    weights = {id(weight): (weight, layer) for layer in layers for weight in tree.get_own_weights(layer)}.values()
    narrow_count = count_elements(weight for weight, layer in weights if layer.compute_dtype in tree.HALF_DTYPES)
    fraction = narrow_count / max(count_elements(weight for weight, _ in weights), 1)
    if not entries and after.cause != "none":
        lines = ["Nothing was changed, since keeping layers in float32 does not help."]
    else:
        lines = _format_changes(entries, kept, scale_resets)
        dtype = "bfloat16" if any(layer.compute_dtype == "bfloat16" for layer in layers) else "float16"
        verb = "still compute" if entries else "compute"
        lines.append(f"{fraction:.1%} of the weights {verb} in {dtype}. {_format_error(error)}")
    return Cure(list(entries), after, before, fraction, error, "\n".join([*lines, after.answer]), scale_resets)


def _format_changes(
    entries: dict[str, list[keras.Layer]], kept: KeptLayers, scale_resets: list[tuple[float, float]]
) -> list[str]:
    if not entries and not scale_resets:
        return ["Nothing was changed."]
    lines = ["Kept in float32:"] if entries else []
    for entry, layers in entries.items():
        classes = " or ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
        description = f"{len(layers)} {classes} layers" if len(layers) > 1 else classes
        reason = collections.Counter(kept[layer] for layer in layers).most_common(1)[0][0]
        lines.append(f"  {entry} ({description}): {reason.value}")
    if any(f"/{entry}".endswith(selectors.OWN_CODE_SUFFIX) for entry in entries):
        lines.append('An entry that ends in "." keeps the code of that layer, but not its sublayers.')
    return lines + [f"The loss scale was reset from {previous:g} to {new:g}." for previous, new in scale_resets]


def _format_error(error: float | None) -> str:
    if error is None:
        return "The outputs could be compared with float32's only layer by layer."
    if math.isfinite(error):
        return f"The outputs are {error:.2%} off float32's."
    return "In inference the outputs are not finite, as when a layer's statistics are not yet trained."
