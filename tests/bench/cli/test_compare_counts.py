"""Counts in the summary, in the report and at the gate."""

import dataclasses
import json

import pandas as pd
import pytest

from tests.support.run_factory import BARE, OURS, STOCK, make_counted_run, read_summary, run_cli, save_run_to

pytestmark = pytest.mark.usefixtures("no_pictures")


def save_gpu_run(path, bare, ours, stock=None):
    cases = [dataclasses.replace(case, device_type="GPU") for case in (BARE, OURS, STOCK)]
    return save_run_to(make_counted_run(dict(zip(cases, (bare, ours, stock or bare)))), path)


OLD = {"ops": 1, "kernels": 9, "device_to_host": 1}
NOW = OLD | {"bytes_moved": 8_000_000_000, "device_bytes": 50_000_000}
UNPROFILED = NOW | {"kernels": 0, "device_to_host": 0}


def test_bytes_are_reported_with_their_fraction_over_bare(tmp_path, capsys):
    run = save_gpu_run(tmp_path, NOW, NOW | {"bytes_moved": 8_400_000_000, "device_bytes": 50_500_000}, UNPROFILED)
    assert run_cli("report", run, f"--out={tmp_path}") == 0
    _, ours, stock = read_summary(tmp_path).itertuples()
    assert (ours.bytes_moved, ours.device_bytes) == (8_400_000_000, 50_500_000)
    assert (ours.bytes_moved_over_bare, ours.device_bytes_over_bare) == pytest.approx((0.05, 0.01))
    assert read_summary(tmp_path).loc[stock.Index, ["kernels", "kernels_added", "device_to_host"]].isna().all()
    assert "8,000 MB +5.0% +0.0% 50 MB +1.0% +0.0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "base, new, verdict",
    [
        (NOW, NOW, "unchanged"),
        (NOW, NOW | {"bytes_moved": 8_000_000_004}, "regression"),
        (NOW, NOW | {"device_bytes": 60_000_000}, "regression"),
        (OLD, NOW, "unchanged"),
        (OLD, NOW | {"kernels": 10}, "regression"),
        (NOW, OLD, "inconclusive"),
        (NOW, NOW | {"bytes_moved": 0}, "inconclusive"),
        (NOW, UNPROFILED, "inconclusive"),
        (UNPROFILED, NOW, "inconclusive"),
        (UNPROFILED, UNPROFILED, "inconclusive"),
        ({"ops": 1}, {"ops": 1}, "inconclusive"),
        (UNPROFILED, UNPROFILED | {"ops": 2}, "regression"),
    ],
)
def test_only_known_counts_pass(tmp_path, capsys, base, new, verdict):
    status = run_cli(
        "compare", save_gpu_run(tmp_path / "a", NOW, base), save_gpu_run(tmp_path / "b", NOW, new), "--format=json"
    )
    by_implementation = {
        case["case_id"].split("/")[2]: case["verdict"] for case in json.loads(capsys.readouterr().out)["cases"]
    }
    assert (by_implementation["lossscale"], status) == (
        verdict,
        {"unchanged": 0, "regression": 1, "inconclusive": 3}[verdict],
    )


def test_both_directions_are_named_and_one_count_can_be_judged(compare, tmp_path):
    base = make_counted_run({OURS: {"ops": 1130, "host_reads": 0}})
    new = make_counted_run({OURS: {"ops": 107, "host_reads": 1}})
    status, _, document = compare(base, new, f"--out={tmp_path / 'out'}")
    assert (status, document["cases"][0]["note"]) == (1, "host_reads rose; ops fell")
    assert "(host_reads rose; ops fell). --metric=NAME judges one count" in document["conclusion"]
    assert "rose: host_reads 0 to 1; fell: ops 1,130 to 107" in (tmp_path / "out/report.html").read_text()
    row = pd.read_csv(tmp_path / "out/comparison.csv").iloc[0]
    assert (row.ops_base, row.ops_new, row.host_reads_new) == (1130, 107, 1)
    assert compare(base, new, "--metric=ops", f"--out={tmp_path / 'out'}")[:2] == (0, {OURS.case_id: "improvement"})
    assert compare(base, new, "--metric=host_reads")[:2] == (1, {OURS.case_id: "regression"})
    assert compare(base, new, "--metric=launches")[0] == 2


def test_launches_are_judged_as_a_sum(compare, tmp_path):
    base = save_gpu_run(tmp_path / "a", NOW | {"device_copies": 5}, NOW | {"device_copies": 5})
    for device_copies, expected in ((4, 0), (5, 1)):
        counts = NOW | {"kernels": 10, "device_copies": device_copies}
        assert compare(base, save_gpu_run(tmp_path / "b", counts, counts), "--metric=launches")[0] == expected
