"""`compare` on two results of `numerics`, made by editing a stored one."""

import math

import pandas as pd
import pytest

from lossscale_bench.store import studies
from tests.support.run_factory import STORED, run_cli

BASE = STORED / "numerics"
DYNAMIC = "model/mixed_float16/dynamic"


def save_edited_study(path, edit_training):
    """Applies `edit_training` to each seed of the dynamic scale."""
    study = studies.read_study(BASE)
    for training in study.trainings:
        if training.loss_scaling == "dynamic":
            edit_training(training)
    studies.save_study(study, path)
    return path


@pytest.mark.parametrize(
    "factors, expected",
    [
        ([1, 1, 1], (0, "unchanged")),
        ([1.01, 1.011, 1.012], (0, "unchanged")),
        ([1.1, 1.101, 1.099], (1, "regression")),
        ([3, 3.6, 3.3], (1, "regression")),
        ([0.5, 0.5, 0.5], (0, "improvement")),
        ([0.8, 1, 1.3], (3, "inconclusive")),
        ([1, math.nan, 1], (1, "failed")),
        ([-1, -1, -1], (0, "improvement")),
    ],
)
def test_the_final_loss_is_judged_across_seeds(compare, tmp_path, factors, expected):
    new = save_edited_study(tmp_path, lambda run: setattr(run, "final_loss", run.final_loss * factors[run.seed]))
    status, by_case, _ = compare(BASE, new)
    assert (status, by_case.pop(DYNAMIC)) == expected
    assert list(by_case.values()) == ["unchanged"] * 5  # The fixed scale stalls on both sides.


@pytest.mark.parametrize("skipped_count, expected", [(3, "unchanged"), (8, "regression"), (20, "failed")])
def test_skipped_steps_are_judged(compare, tmp_path, skipped_count, expected):
    new = save_edited_study(
        tmp_path, lambda run: setattr(run, "skipped", [float(i < skipped_count) for i in range(20)])
    )
    assert compare(BASE, new)[1][DYNAMIC] == expected


def test_the_page_and_the_table_give_both_sides(tmp_path, capsys):
    new = save_edited_study(tmp_path / "new", lambda run: setattr(run, "skipped", [float(i < 8) for i in range(20)]))
    assert run_cli("compare", BASE, new, f"--out={tmp_path / 'out'}") == 1
    assert "Failed: skipped steps rose in 1 case." in capsys.readouterr().err
    assert "2.0 to 8.0" in (tmp_path / "out/report.html").read_text()
    row = pd.read_csv(tmp_path / "out/comparison.csv").iloc[0]
    assert (row.case_id, row.skipped_steps_base, row.skipped_steps_new, row.ratio) == (DYNAMIC, 2, 8, 1)
    assert run_cli("compare", BASE, new, "--metric=final_loss") == 0


@pytest.mark.parametrize("gap", ["one seed", "missing", "unfinished"])
def test_nothing_passes_without_evidence(compare, tmp_path, gap):
    study = studies.read_study(BASE)
    if gap == "one seed":
        study.trainings = [training for training in study.trainings if training.seed == 0]
    elif gap == "missing":
        study.trainings = [training for training in study.trainings if training.loss_scaling != "logmax"]
    else:
        study.stopped = "It was interrupted."
    studies.save_study(study, tmp_path)
    assert (compare(BASE, tmp_path)[0], compare(BASE, tmp_path, "--strict")[0]) == (3, 1)


def test_results_that_cannot_be_compared_are_named(tmp_path, capsys):
    shorter = save_edited_study(tmp_path, lambda run: run.skipped.pop())
    for arguments, cause in [
        ([shorter], "the same --steps"),
        ([STORED / "parity"], "results of parity"),
        ([STORED / "three_policies"], "holds no study.json"),
        ([BASE, "--metric=time"], "have no time"),
    ]:
        assert run_cli("compare", BASE, *arguments) == 2
        assert cause in capsys.readouterr().err
