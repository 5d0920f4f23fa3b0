"""Which dtype policies and loss scales train as well as float32. Workers import it, so it needs no pandas."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special

from lossscale_bench.cases import DEFAULT_POLICY, POLICIES, REFERENCE_POLICY, SCALES

Run = dict[str, Any]  # The fields of `store.studies.Training`.
FormatCode = Callable[[str, list[str], str | None], list[str]]

STALLED_STEP_COUNT = 20  # A run that ends with this many skipped steps has failed.
DEFAULT_SCALE_EXPONENT = 15


class TrainingVerdict(enum.StrEnum):
    """How a setting trains compared with float32. The values are stored in advice.json."""

    AS_WELL = "as well"
    WORSE = "worse"
    INCONCLUSIVE = "too noisy to tell"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """mixed_float16 with the layers `keep` in float32, and a dynamic scale from `2**start` down to `2**floor`."""

    keep: tuple[str, ...] = ()
    start: int = DEFAULT_SCALE_EXPONENT
    floor: int = 0

    @property
    def scale_code(self) -> str:
        arguments = []
        if self.start != DEFAULT_SCALE_EXPONENT:
            arguments.append(f"2**{self.start}")
        if self.floor:
            arguments.append(f"min_scale=2**{self.floor}")
        return f"lossscale.DynamicLossScale({', '.join(arguments)})"


@dataclasses.dataclass(frozen=True)
class CureResult:
    """What `lossscale.cure` found on one batch.

    Attributes:
        cause: of the diagnosis before the cure, as are `layer` and `answer`.
        keep: the layers that it kept in float32.
        maximum_exponent: of the largest scale that then works, or None if none does.
    """

    cause: str
    layer: str | None
    answer: str
    keep: tuple[str, ...] = ()
    maximum_exponent: int | None = None


@dataclasses.dataclass
class SearchState:
    """What the search for a cure has found so far.

    Attributes:
        layers: the names of all layers that could be kept in float32.
        first_cure: the cure of the model's first batch.
        is_scaled: whether the trials have a scale. They have none if the `train_step` does not call `scale_loss`.
        best: the smallest recipe that trained on every seed.
        lower_floor: a recipe with a lower minimum scale, if that trained with no layer kept.
        runs: each recipe's runs, one for each seed.
        is_exhausted: whether the search has used all its trials.
    """

    layers: list[str]
    first_cure: CureResult
    is_scaled: bool = True
    best: Recipe | None = None
    lower_floor: Recipe | None = None
    runs: dict[Recipe, list[Run]] = dataclasses.field(default_factory=dict)
    is_exhausted: bool = False


def has_failed(run: Run) -> bool:
    return not all(map(math.isfinite, run["late_losses"])) or all(run["skipped"][-STALLED_STEP_COUNT:])


def compute_settled_loss(run: Run) -> float:
    """Returns the median of the late losses. The last one alone may be a spike, in any policy."""
    return float(np.median(run["late_losses"]))


def _compute_median_loss(runs: Sequence[Run]) -> float:
    return float(np.median([compute_settled_loss(run) for run in runs]))


def judge_runs(runs: Sequence[Run], reference: Sequence[Run]) -> TrainingVerdict:
    """Compares each run with the float32 run of the same seed. docs/numerics.md gives the rule."""
    reference = reference[: len(runs)]
    if any(map(has_failed, [*runs, *reference])):
        return TrainingVerdict.WORSE
    losses = np.array([compute_settled_loss(run) for run in runs])
    reference_losses = np.array([compute_settled_loss(run) for run in reference])
    reference_loss = float(np.median(reference_losses))
    excess = losses - reference_losses
    decrease = max(float(np.median([run["start_loss"] for run in reference])) - reference_loss, 0.0)
    margin = max(min(0.15 * abs(reference_loss), 0.25 * decrease), 0.005 * abs(reference_loss), 1e-4 * decrease)
    if len(runs) > 1:
        half_width = scipy.special.stdtrit(len(runs) - 1, 0.95) * excess.std(ddof=1) / math.sqrt(len(runs))
    else:
        differences = np.subtract(runs[0]["late_losses"], reference[0]["late_losses"])
        half_width = 2 * np.ptp(np.percentile(differences, [25, 75]))
    if max(excess.mean() + half_width, np.median(losses) - reference_loss) <= margin:
        return TrainingVerdict.AS_WELL
    is_outlier = len(runs) > 1 and excess.min() > margin + 2 * np.ptp(reference_losses) + abs(reference_loss)
    if is_outlier or excess.mean() - half_width > margin:
        return TrainingVerdict.WORSE
    return TrainingVerdict.INCONCLUSIVE


def select_runs(runs: Sequence[Run], policy: str, scaling: str = "none") -> list[Run]:
    return [run for run in runs if (run["dtype_policy"], run["loss_scaling"]) == (policy, scaling)]


def judge_policies(runs: Sequence[Run]) -> dict[str, dict[str, TrainingVerdict]]:
    """Returns the verdicts by policy and kind of scale, for the settings that were trained."""
    verdicts: dict[str, dict[str, TrainingVerdict]] = {}
    reference = select_runs(runs, REFERENCE_POLICY)
    for policy, scaling in dict.fromkeys((run["dtype_policy"], run["loss_scaling"]) for run in runs):
        if policy != REFERENCE_POLICY:
            verdicts.setdefault(policy, {})[scaling] = judge_runs(select_runs(runs, policy, scaling), reference)
    return verdicts


def _combine_verdicts(verdicts: dict[str, TrainingVerdict]) -> bool | None:
    """Whether a policy trains as well under any scale, or None if that is inconclusive."""
    if TrainingVerdict.AS_WELL in verdicts.values():
        return True
    return False if set(verdicts.values()) == {TrainingVerdict.WORSE} else None


def _select_scales(verdicts: dict[str, TrainingVerdict], expected: TrainingVerdict) -> list[str]:
    """Returns the safest first: a scale that adapts survives a change in the size of the gradients."""
    ranked = [*sorted(SCALES, key=lambda name: (name != "dynamic", name == "fixed")), "none"]
    return [scaling for scaling in ranked if verdicts.get(scaling) == expected]


def _choose_recipes(search: SearchState | None) -> tuple[Recipe | None, Recipe | None]:
    """Returns the recipe to advise, and an alternative with a lower minimum scale."""
    if search is None:
        return None, None
    keeps_every_layer = search.best is None or set(search.best.keep) >= set(search.layers)
    if search.lower_floor and keeps_every_layer:
        return search.lower_floor, None
    return search.best, search.lower_floor


def build_advice(runs: Sequence[Run], search: SearchState | None, format_code: FormatCode) -> dict[str, Any]:
    """Returns one task's entry in advice.json, from what is known so far.

    Args:
        runs: the study's runs, of every policy, scale and seed.
        search: None if the model is not a Keras model.
        format_code: returns the lines to paste for a policy, the layers to keep in float32, and the scale's code.
    """
    reference = select_runs(runs, REFERENCE_POLICY)
    verdicts = judge_policies(runs)
    float16_verdicts = verdicts.get(DEFAULT_POLICY, {})
    trains = {policy: _combine_verdicts(verdicts.get(policy, {})) for policy in POLICIES}
    trains[REFERENCE_POLICY] = not any(map(has_failed, reference))
    cure, alternative = _choose_recipes(search)
    cure_runs = search.runs[cure] if search and cure else []
    cure_verdict = judge_runs(cure_runs, reference) if cure else None
    keep = list(cure.keep) if cure else []
    good_scales = _select_scales(float16_verdicts, TrainingVerdict.AS_WELL)
    if cure and not keep:  # Only the scale's arguments were wrong.
        is_confirmed = cure_verdict == TrainingVerdict.AS_WELL
        trains[DEFAULT_POLICY] = True if is_confirmed else None
        good_scales = ["dynamic"] if is_confirmed else []
    usable_scales = good_scales or _select_scales(float16_verdicts, TrainingVerdict.INCONCLUSIVE)
    can_scale = search is None or search.is_scaled or usable_scales not in ([], ["none"])
    # A step that can take a scale is advised to go without only if that was shown to train as well.
    if "none" in good_scales or not can_scale:
        scaling = "none"
        scale_code = None
    else:
        scaling = "dynamic" if cure or usable_scales in ([], ["none"]) else usable_scales[0]
        scale_code = cure.scale_code if cure else SCALES[scaling].code
    recipes: dict[str, dict[str, Any]] = {
        policy: {
            "verdict": verdicts.get(policy, {}).get("none"),
            "loss_scaling": "none",
            "keep_float32": [],
            "code": "\n".join(format_code(policy, [], None)),
        }
        for policy in POLICIES
    }
    recipes[DEFAULT_POLICY] = {
        "verdict": cure_verdict or float16_verdicts.get(scaling),
        "loss_scaling": scaling,
        "keep_float32": keep,
        "code": "\n".join(format_code(DEFAULT_POLICY, keep, scale_code)),
    }
    fallbacks = (policy for policy in POLICIES if policy not in (DEFAULT_POLICY, REFERENCE_POLICY) and trains[policy])
    advised_policy = DEFAULT_POLICY if cure or usable_scales else next(fallbacks, REFERENCE_POLICY)
    first_cure = search.first_cure if search else None
    return {
        "trains": trains,
        "verdicts": verdicts,
        "scales": good_scales,
        "keep_float32": keep,
        "cure_verdict": cure_verdict,
        "cure_loss": _compute_median_loss(cure_runs) if cure else None,
        "float32_loss": _compute_median_loss(reference) if trains[REFERENCE_POLICY] else None,
        "search_was_cut_short": bool(search and search.is_exhausted),
        "lower_floor": alternative and alternative.scale_code,
        "float32_learns": bool(np.median([run["start_loss"] - compute_settled_loss(run) for run in reference]) > 0),
        "cause": first_cure and first_cure.cause,
        "layer": first_cure and first_cure.layer,
        "diagnosis": first_cure and first_cure.answer,
        "first_batch_keep_float32": list(first_cure.keep) if first_cure else [],
        "code": recipes[advised_policy]["code"] if trains[REFERENCE_POLICY] else None,
        "recipes": recipes,
    }
