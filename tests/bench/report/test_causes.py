"""The cause of a verdict, what scaling adds, and the Python API, on synthetic breakdowns."""

import dataclasses
import json
import shlex
import subprocess
import sys

import pandas as pd
import pytest

import lossscale_bench
from lossscale_bench.analysis import summary
from lossscale_bench.errors import UsageError
from lossscale_bench.report.pages import additions, causes
from lossscale_bench.report.plots import drawing
from lossscale_bench.store.schema import Plan
from tests.support.run_factory import (
    BARE,
    ENVIRONMENT,
    OURS,
    PROCESS_FACTORS,
    ROOT,
    STOCK,
    make_run,
    run_cli,
    save_run_to,
)

pytestmark = pytest.mark.usefixtures("no_pictures")

UPDATE = "keras/src/optimizers/adam.py:update_step"
CHECK = "somewhere/check.py:check_finite"
MODEL = "my_layers/blocks.py:call"
BARE_STEP = {"op": {f"{UPDATE}:10": {"Mul": 8, "Sqrt": 2}, f"{MODEL}:5": {"MatMul": 3}}}
TRACED_STEP = {"op": BARE_STEP["op"] | {f"{CHECK}:7": {"IsFinite": 2}}}
COMPILED_STEP = {
    "op": {f"{MODEL}:5": {"MatMul": 3}, "somewhere/jit.py:launch:1": {"XlaLaunch": 1}},
    "compiled": {f"{UPDATE}:10": {"Mul": 8, "Sqrt": 2}, f"{CHECK}:7": {"IsFinite": 2}},
}


def add_rows(step, level, location, **counts):
    return step | {level: step.get(level, {}) | {location: step.get(level, {}).get(location, {}) | counts}}


def make_breakdown_run(label, bare=BARE_STEP, ours=TRACED_STEP, seconds=1.0, plan="traced", **options):
    run = make_run(
        {BARE: [1.0] * 5, OURS: seconds * PROCESS_FACTORS, STOCK: 2 * PROCESS_FACTORS}, label=label, **options
    )
    for result, step in zip(run.results, (bare, ours, add_rows(bare, "op", "stock.py:unscale:3", RealDiv=4))):
        result.samples[0].breakdown = step
        result.samples[0].costs = {"ops": sum(sum(row.values()) for row in step["op"].values())}
    run.results[1].samples[0].plan = Plan(run=plan, reason=f"{plan} is the fastest here")
    return run


def explain_change(base, new):
    return " ".join(getattr(part, "lines", part) for part in causes.build_cause_parts([(OURS.case_id, base, new)]))


def test_changes_are_split_into_the_bare_step_and_scaling():
    bare = add_rows(BARE_STEP, "op", f"{UPDATE}:11", Cast=2)
    ours = add_rows(add_rows(COMPILED_STEP, "compiled", f"{UPDATE}:11", Cast=2), "compiled", f"{CHECK}:9", All=5)
    base = make_breakdown_run("a", ours=COMPILED_STEP)
    new = make_breakdown_run("b", bare, ours)
    text = explain_change(base, new)
    assert f"In the bare step's part, +2 operations: +2 Cast in {UPDATE} (line 11)." in text
    assert f"In scaling's part, +5 operations: +5 All in {CHECK} (line 9)." in text
    entries = causes.build_case_document(OURS.case_id, base, new)["breakdown_diff"]
    assert [(e["level"], e["name"], e["source"], e["base"], e["new"], e["bare_change"]) for e in entries] == [
        ("op", "All", CHECK, 0, 5, 0),
        ("op", "Cast", UPDATE, 0, 2, 2),
    ]


def test_a_changed_plan_is_given_with_its_reason():
    text = explain_change(make_breakdown_run("a"), make_breakdown_run("b", ours=COMPILED_STEP, plan="compiled"))
    assert 'Operations went from 15 to 4. optimizer.plan went from "traced" to "compiled", because compiled is' in text
    assert "12 operations moved into XLA. In scaling's part, +1 operation: +1 XlaLaunch" in text


def test_a_new_line_is_no_change_and_a_new_function_name_is_a_move():
    base = make_breakdown_run("a")
    shifted = make_breakdown_run("b", ours={"op": BARE_STEP["op"] | {f"{CHECK}:70": {"IsFinite": 2}}})
    assert "The step has the same operations as before." in explain_change(base, shifted)
    renamed = make_breakdown_run("b", ours={"op": BARE_STEP["op"] | {"other.py:check:7": {"IsFinite": 2}}})
    assert explain_change(base, renamed).endswith(": 2 operations only moved to another function.")


def test_a_new_type_leads_among_many_larger_changes():
    ours = add_rows(TRACED_STEP, "op", "mine.py:add_log_gamma:2", Lgamma=1)
    for index in range(6):
        ours = add_rows(ours, "op", f"other.py:function_{index}:1", Mul=50)
    text = explain_change(make_breakdown_run("a"), make_breakdown_run("b", ours=ours))
    assert "+301 operations: +1 Lgamma in mine.py:add_log_gamma (line 2);" in text
    assert "the rest in 4 more functions" in text


def test_what_one_side_did_not_count_is_unknown_and_not_zero():
    with_kernels = make_breakdown_run("b", ours=add_rows(TRACED_STEP, "kernel", f"{CHECK}:7", fusion=4))
    assert causes.build_case_document(OURS.case_id, make_breakdown_run("a"), with_kernels)["breakdown_diff"] == []
    old = make_run({BARE: [1], OURS: [1]}, label="old")
    assert causes.build_case_document(OURS.case_id, old, with_kernels)["breakdown_diff"] == []
    assert "There is no breakdown by operation for old." in explain_change(old, with_kernels)


def test_profiles_name_the_operation_that_became_slower():
    runs = [make_breakdown_run("a"), make_breakdown_run("b")]
    for run, (product, root) in zip(runs, [(1e-3, 1e-6), (3e-3, 5e-6)]):
        run.results[1].samples[0].profile = {"op": {f"{MODEL}:5": {"MatMul": product}, f"{UPDATE}:10": {"Sqrt": root}}}
    assert explain_change(*runs).endswith(f"The profiled time changed by +2.00 ms in MatMul of {MODEL}.")


def test_packages_that_the_step_runs_come_first_and_the_rest_is_folded():
    base = make_breakdown_run("a")
    new = make_breakdown_run("b")
    base.software.packages = {"certifi": "1", "my-layers": "1", "numpy": "1"}
    new.software.packages = dict.fromkeys(base.software.packages, "2")
    text = explain_change(base, new)
    assert "These changed: my-layers from 1 to 2 and numpy from 1 to 2. 1 package that the step does not run" in text
    (section,) = causes.build_folded_sections([(OURS.case_id, base, new)])
    assert (section.folded, section.parts[0].rows[-1][1]) == (True, "certifi")


def test_the_command_that_separates_tensorflow_from_keras_selects_the_case(capsys):
    base = make_breakdown_run("a", tensorflow="2.19.1")
    new = make_breakdown_run("b", tensorflow="2.22.1")
    assert "lossscale releases" not in explain_change(base, new)
    base.software.keras = "3.9.0"
    command = shlex.split(causes.build_cause_parts([(OURS.case_id, base, new)])[-1].lines)
    assert command[:4] == ["lossscale", "releases", "--tensorflow=2.19.1", "--keras=3.9.0,3.16.0"]
    assert run_cli("run", "--list", *command[4:]) == 0
    assert capsys.readouterr().out.split() == [BARE.case_id, BARE.get_unscaled("compiled").case_id, OURS.case_id]


def test_additions_are_the_differences_from_bare(monkeypatch):
    monkeypatch.setattr(drawing, "make_picture", lambda figure, name, caption: figure)
    run = make_breakdown_run("a", ours=COMPILED_STEP)
    _, table, figure = additions.build_sections(run, summary.build_summary([run]))[0].parts
    assert table.headers == ["scaling", "function", "operations", "in XLA", "operations by type"]
    assert table.rows == [
        ["lossscale", CHECK, "", "+2", "+2 IsFinite"],
        ["lossscale", "somewhere/jit.py:launch", "+1", "", "+1 XlaLaunch"],
        ["lossscale", UPDATE, "-10", "+10", ""],
        ["lossscale", "total", "-9", "+12", ""],
        ["stock", "stock.py:unscale", "+4", "", "+4 RealDiv"],
        ["stock", "total", "+4", "", ""],
    ]
    assert [bar.get_width() for bar in figure.axes[0].patches] == [2, 1, 4]


@pytest.fixture
def stored_runs(tmp_path):
    slower = make_breakdown_run("b", ours=add_rows(TRACED_STEP, "op", "mine.py:slow:2", Lgamma=1), seconds=1.5, day=2)
    return save_run_to(make_breakdown_run("a"), tmp_path / "runs/a"), save_run_to(slower, tmp_path / "runs/b")


def test_compare_and_history_name_the_operation(stored_runs, tmp_path, capsys):
    assert run_cli("compare", *stored_runs) == 1
    assert "+1 Lgamma in mine.py:slow (line 2)" in capsys.readouterr().out
    assert run_cli("compare", *stored_runs, "--format=json") == 1
    diffs = {case["case_id"]: case["breakdown_diff"] for case in json.loads(capsys.readouterr().out)["cases"]}
    assert (diffs[BARE.case_id], [entry["name"] for entry in diffs[OURS.case_id]]) == ([], ["Lgamma"])
    assert run_cli("report", *stored_runs, f"--out={tmp_path / 'out'}") == 0
    assert "+1 Lgamma in mine.py:slow (line 2)" in capsys.readouterr().out


def test_a_changed_step_is_named_under_any_verdict_and_folded_tables_are_not_printed(tmp_path, capsys):
    base = make_breakdown_run("a")
    new = make_breakdown_run("b", ours=add_rows(TRACED_STEP, "compiled", "mine.py:fused:2", Lgamma=1))
    new.software.packages = {"certifi": "2"}
    paths = save_run_to(base, tmp_path / "a"), save_run_to(new, tmp_path / "b")
    assert run_cli("compare", *paths, "--metric=counts") == 0
    text = capsys.readouterr().out
    assert ("+1 Lgamma in mine.py:fused" in text, "certifi" in text) == (True, False)
    assert run_cli("compare", *paths, "--metric=counts", "--format=markdown") == 0
    assert "certifi" in capsys.readouterr().out.partition("<details>")[2]


def test_api_returns_the_tables_of_the_csv_files(stored_runs, tmp_path):
    assert run_cli("report", *stored_runs, f"--out={tmp_path / 'out'}") == 0
    for load, name in ((lossscale_bench.load_summary, "summary"), (lossscale_bench.load_breakdown, "breakdown")):
        frame = load(str(tmp_path / "runs"))
        stored = pd.read_csv(tmp_path / f"out/{name}.csv")
        assert (list(frame.columns), list(frame.case_id)) == (list(stored.columns), list(stored.case_id))
    totals = lossscale_bench.load_breakdown(stored_runs[1]).groupby("case_id")["count"].sum()
    assert dict(totals) == {BARE.case_id: 13, OURS.case_id: 16, STOCK.case_id: 17}
    samples = lossscale_bench.load_samples(*stored_runs).query("release == 'b' and implementation == 'lossscale'")
    assert (list(samples.process), list(samples.overhead)) == (
        [0, 1, 2, 3, 4],
        pytest.approx(1.5 * PROCESS_FACTORS - 1),
    )


def test_api_compares_runs(stored_runs):
    verdicts = lossscale_bench.compare_runs(*stored_runs).set_index("case_id").verdict
    assert (verdicts[OURS.case_id], verdicts[STOCK.case_id]) == ("regression", "unchanged")
    assert "regression" not in set(lossscale_bench.compare_runs(*stored_runs, threshold=0.6).verdict)
    with pytest.raises(UsageError, match="speed"):
        lossscale_bench.compare_runs(*stored_runs, metric="speed")
    with pytest.raises(UsageError, match="missing"):
        lossscale_bench.load_summary(stored_runs[0] / "missing")
    with pytest.raises(TypeError, match="one path"):
        lossscale_bench.load_samples()


def test_api_opens_a_run_without_a_breakdown_and_imports_no_tensorflow():
    program = (
        "import sys, lossscale_bench as suite; path = sys.argv[1]; assert 'pandas' not in sys.modules;"
        "print(len(suite.load_breakdown(path)), len(suite.load_samples(path)) > 0,"
        "len(suite.compare_runs(path, path)) > 0,"
        "suite.load_summary(path).launches.count(), 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", program, ROOT / "tests/bench/stored/format_1.json"]
    assert subprocess.check_output(command, env=ENVIRONMENT, text=True).split() == ["0", "True", "True", "0", "False"]


def test_a_case_of_one_run_only_has_no_cause():
    other = dataclasses.replace(OURS, mode="eager").case_id
    document = causes.build_case_document(other, make_breakdown_run("a"), make_breakdown_run("b"))
    assert document == {"breakdown_diff": [], "plan": None}


def test_the_bare_steps_part_is_spelled_out_once():
    bare = add_rows(BARE_STEP, "op", f"{MODEL}:6", Lgamma=1)
    runs = make_breakdown_run("a"), make_breakdown_run("b", bare, add_rows(TRACED_STEP, "op", f"{MODEL}:6", Lgamma=1))
    _, first, second = causes.build_cause_parts([(case.case_id, *runs) for case in (OURS, BARE)])
    assert f"In the bare step's part, +1 operation: +1 Lgamma in {MODEL}" in first
    assert second == f"{BARE.case_id}: Operations went from 13 to 14. The bare step's part is as above."
