"""The advice of `numerics`: its verdicts, its search for a cure, and its advice_page."""

import math

import numpy as np
import pandas as pd
import pytest

from lossscale_bench.analysis import advice, numerics
from lossscale_bench.report.pages import advice as advice_page
from lossscale_bench.report.pages import numerics as numerics_page
from lossscale_bench.worker.experiments import cure_search

AS_WELL = advice.TrainingVerdict.AS_WELL
WORSE = advice.TrainingVerdict.WORSE
INCONCLUSIVE = advice.TrainingVerdict.INCONCLUSIVE


def make_run(loss, start=10.0, skipped=False, late=None):
    late = late or [loss] * 5
    return {"start_loss": start, "final_loss": late[-1], "late_losses": late, "skipped": [skipped]}


def make_runs(*losses):
    return [make_run(loss) for loss in losses]


@pytest.mark.parametrize(
    "runs, reference, expected",
    [
        (make_runs(1.14), make_runs(1), AS_WELL),
        (make_runs(1.16), make_runs(1), WORSE),
        (make_runs(0.5), make_runs(1), AS_WELL),
        (make_runs(10), make_runs(9.5), WORSE),  # Within 15%, but it learned nothing.
        ([make_run(1, 1000)], [make_run(0.01, 1000)], WORSE),  # Nearly the whole fall, and still 100 times worse.
        (make_runs(1e-7), make_runs(1e-12), AS_WELL),
        ([make_run(-8, 0)], [make_run(-9, 0)], AS_WELL),
        ([make_run(1, late=[1, 1, 1, 1, 9])], make_runs(1), AS_WELL),
        (make_runs(1.7), [make_run(1, late=[0.8, 1.2, 1, 0.8, 1.2])], INCONCLUSIVE),
        (make_runs(1.7), [make_run(1, late=[1, 1, 1, 1, 9])], WORSE),
        ([make_run(1, skipped=True)], make_runs(1), WORSE),
        (make_runs(math.nan), make_runs(1), WORSE),
        (make_runs(1), make_runs(math.inf), WORSE),
        (make_runs(1.1, 2.1, 3.1), make_runs(1, 2, 3), AS_WELL),  # Seeds differ, and each is matched.
        (
            make_runs(0.9, 1, 1.1),
            make_runs(1, 1, 1),
            INCONCLUSIVE,
        ),  # 2.92 * 0.1 / sqrt(3) is 0.169, above the margin of 0.15.
        (make_runs(0.92, 1, 1.08), make_runs(1, 1, 1), AS_WELL),
        (make_runs(0.635, 0.894, 0.354), make_runs(0.42, 0.351, 0.269), INCONCLUSIVE),  # The median is 81% higher.
        (make_runs(3, 30, 300), make_runs(1, 1, 1), WORSE),
    ],
)
def test_verdict(runs, reference, expected):
    assert advice.judge_runs(runs, reference) == expected


def run_search(
    needed, cured, layers="abcdefgh", float32=1.0, cause="forward", float16=(math.nan, math.nan), is_scaled=True
):
    """A model that trains once `needed` are kept, and in which each call of cure keeps the next of `cured`."""
    trained = []
    interim_advice = []

    def cure_model(keep):
        return advice.CureResult(cause, None, "", tuple(name for name in cured if name not in keep)[:1], 20)

    def train_recipe(recipe, seed):
        trained.append((recipe.keep, seed))
        interim_advice.append(advice.build_advice(study, search.state, lambda *_: [])["keep_float32"])
        trains = set(needed) <= set(recipe.keep) or recipe.floor < 0
        return make_run(1.0 if trains else math.nan), lambda: cure_model(recipe.keep)

    final_losses = {"float32": [float32] * 2, "mixed_float16": float16, "mixed_bfloat16": [1.0] * 2}
    study = [
        {**make_run(end), "dtype_policy": name, "loss_scaling": "none"}
        for name in final_losses
        for end in final_losses[name]
    ]
    search = cure_search.CureSearch(advice.SearchState(list(layers), cure_model(()), is_scaled), train_recipe)
    search.run(study)
    assert all(
        not keep or set(needed) <= set(keep) for keep in interim_advice
    )  # A stop never leaves advice that failed.
    return {**advice.build_advice(study, search.state, lambda *parts: [repr(parts)]), "finished": True}, trained


def get_text(entry):
    return advice_page.build_section({"m": entry}).parts[0]


@pytest.mark.parametrize("needed, cured, trials", [("c", "c", 1), ("cf", "cf", 2), ("cf", "c", None), ("bg", "", None)])
def test_cure_is_the_fewest_layers_and_was_trained_on_every_seed(needed, cured, trials):
    entry, trained = run_search(needed, cured)
    assert sorted(entry["keep_float32"]) == list(needed)
    assert {(tuple(entry["keep_float32"]), seed) for seed in (0, 1)} <= set(trained)
    assert (entry["trains"]["mixed_float16"], entry["search_was_cut_short"]) == (False, False)
    assert trials in (None, len({keep for keep, _ in trained}))


def test_no_cure_is_offered_unless_it_trained():
    entry, _ = run_search("z", "c")
    assert (entry["keep_float32"], entry["code"]) == ([], "('mixed_bfloat16', [], None)")
    assert "no choice of layers" in get_text(entry)
    entry, trained = run_search("c", "c", float32=math.nan)
    assert (any(entry["trains"].values()), entry["code"], trained) == (False, None, [])


def test_no_scale_is_advised_only_where_none_is_needed():
    def get_code(unscaled):
        final_losses = {
            ("float32", "none"): 1.0,
            ("mixed_float16", "none"): unscaled,
            ("mixed_float16", "dynamic"): 1.0,
        }
        study = [
            {**make_run(end), "dtype_policy": name, "loss_scaling": kind} for (name, kind), end in final_losses.items()
        ]
        return advice.build_advice(study, None, lambda *parts: [str(parts[2])])["code"]

    assert (get_code(1.0), get_code(2.0)) == ("None", "lossscale.DynamicLossScale()")


def test_noise_is_neither_a_pass_nor_a_reason_to_search():
    entry, trained = run_search("", "", float16=(0.9, 2))
    assert (entry["trains"]["mixed_float16"], entry["scales"], trained) == (None, [], [])
    assert "too noisy to tell whether mixed_float16" in get_text(entry)


@pytest.mark.parametrize("needed, keep", [("a", ["a"]), ("ab", [])])
def test_a_lower_floor_is_advised_in_place_of_keeping_every_layer(needed, keep):
    entry, _ = run_search(needed, needed, "ab", cause="backward")
    assert (entry["keep_float32"], entry["trains"]["mixed_float16"]) == (keep, not keep)
    assert "min_scale=2**-14" in entry["lower_floor" if keep else "code"]


def test_search_says_when_it_ran_out_of_trials():
    layers = [str(i) for i in range(99)]
    entry, trained = run_search(layers[::2], [], layers)
    assert set(layers[::2]) <= set(entry["keep_float32"])
    assert len({keep for keep, _ in trained}) == cure_search.MAXIMUM_TRIAL_COUNT
    assert "fewer layers may suffice" in get_text(entry)


def test_a_fixed_scale_that_trains_as_well_is_not_called_unsafe():
    sizes = pd.DataFrame({"layer": "a", "kind": "weights", "exponent": [-45, -2], "count": 1})
    assert "no fixed scale is safe" in numerics_page.describe_safe_scales("m", sizes, WORSE, WORSE)
    assert "safe" not in numerics_page.describe_safe_scales("m", sizes, AS_WELL, WORSE)
    unscaled = numerics_page.describe_safe_scales("m", sizes, WORSE, AS_WELL)
    assert "with no scale" in unscaled
    assert "Use a dynamic scale" not in unscaled


def test_a_step_that_cannot_take_a_scale_is_cured_without_one():
    entry, _ = run_search("c", "c", is_scaled=False)
    assert entry["code"] == "('mixed_float16', ['c'], None)"


def test_underflow_and_safe_range():
    probes = pd.DataFrame(
        {"step": [0, 0, 1], "layer": "a", "kind": "weights", "exponent": [-40, -30, -3], "count": [1, 49, 150]}
    )
    assert [numerics.compute_underflow_fraction(probes, scale) for scale in (1.0, 16.0, 32.0, [2.0**15, 1.0])] == [
        0.25,
        0.25,
        0.005,
        0,
    ]
    assert numerics.find_safe_exponents(probes) == (5, 17)
    assert (np.float16(1.5 * 2.0 ** (-30 + 5)) > 0, np.float16(1.5 * 2.0 ** (-30 + 4)) > 0) == (True, False)
