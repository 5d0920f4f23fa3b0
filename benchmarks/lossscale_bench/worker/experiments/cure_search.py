"""Searches for the fewest float32 layers with which a model trains in mixed_float16 as well as in float32."""

import dataclasses
from collections.abc import Callable, Sequence

from lossscale_bench.analysis import advice
from lossscale_bench.analysis.advice import CureResult, Recipe, Run, SearchState, TrainingVerdict
from lossscale_bench.cases import DEFAULT_POLICY, REFERENCE_POLICY

MAXIMUM_TRIAL_COUNT = 24
_LOW_FLOOR_EXPONENT = -14

CureModel = Callable[[], CureResult]


class CureSearch:
    """Trains with the layers that `lossscale.cure` keeps, and cures each batch that still fails.

    If that is not enough, it keeps every layer, and then removes those that the model trains without.

    Args:
        state: updated in place, so that advice can be given at any time.
        train: trains a recipe with one seed. Returns the run, and a function that cures the trained model.
    """

    def __init__(self, state: SearchState, train: Callable[[Recipe, int], tuple[Run, CureModel]]) -> None:
        self.state = state
        self.trial_count = 0
        self._train = train
        self._reference: list[Run] = []

    def run(self, study_runs: Sequence[Run]) -> None:
        """Does nothing unless float32 trains, and float16 is worse under every scale."""
        self._reference = advice.select_runs(study_runs, REFERENCE_POLICY)
        float16_verdicts = set(advice.judge_policies(study_runs)[DEFAULT_POLICY].values())
        if any(map(advice.has_failed, self._reference)) or float16_verdicts != {TrainingVerdict.WORSE}:
            return
        state = self.state
        result = state.first_cure
        keep = result.keep
        start = advice.DEFAULT_SCALE_EXPONENT
        while result.maximum_exponent is not None and not state.is_exhausted:
            # Start below the largest working scale, so that a short run is not judged by its skipped steps.
            start = min(start, max(result.maximum_exponent - 2, 0))
            recipe = Recipe(keep, start)
            cure_model = self._run_trial(recipe, TrainingVerdict.INCONCLUSIVE)
            if cure_model is None:
                state.best = recipe
                break
            result = cure_model()
            if not result.keep:
                break
            keep = tuple(dict.fromkeys(keep + result.keep))
        everything = Recipe(tuple(dict.fromkeys([*keep, *state.layers])), start)
        if state.best is None and self._run_trial(everything, TrainingVerdict.INCONCLUSIVE) is None:
            self._prune_layers(everything)
        if state.first_cure.cause == "backward" and state.is_scaled:
            lower_floor = Recipe((), 0, _LOW_FLOOR_EXPONENT)
            if self._run_trial(lower_floor, TrainingVerdict.INCONCLUSIVE) is None:
                state.lower_floor = lower_floor

    def _judge_recipe(self, recipe: Recipe) -> TrainingVerdict:
        return advice.judge_runs(self.state.runs[recipe], self._reference)

    def _run_trial(self, recipe: Recipe, acceptable: TrainingVerdict) -> CureModel | None:
        """Returns None if `recipe` trains as well or gets the verdict `acceptable`, and else the last run's cure."""
        self.trial_count += 1
        self.state.is_exhausted = self.trial_count >= MAXIMUM_TRIAL_COUNT
        runs: list[Run] = []
        self.state.runs[recipe] = runs
        for seed in range(len(self._reference)):
            run, cure_model = self._train(recipe, seed)
            runs.append(run)
            if advice.has_failed(run):
                return cure_model
        return None if self._judge_recipe(recipe) in (TrainingVerdict.AS_WELL, acceptable) else cure_model

    def _prune_layers(self, everything: Recipe) -> None:
        """Removes halves of the kept layers, then quarters, and finally single layers."""
        state = self.state
        state.best = everything
        size = len(everything.keep)
        while size > 1:
            size = (size + 1) // 2
            candidates = state.best.keep
            for index in range(0, len(candidates), size):
                rest = tuple(name for name in state.best.keep if name not in candidates[index : index + size])
                recipe = dataclasses.replace(state.best, keep=rest)
                if not rest or state.is_exhausted or recipe in state.runs:
                    continue
                if self._run_trial(recipe, self._judge_recipe(state.best)) is None:
                    state.best = recipe
