"""A report answers first, in time or in counts, and never presents the mock CUDA driver as a GPU."""

import dataclasses
import html
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lossscale_bench.analysis import parity
from lossscale_bench.analysis import summary as summaries
from lossscale_bench.cli import run as run_command
from lossscale_bench.report.page import Table
from lossscale_bench.report.pages import parity as parity_page
from lossscale_bench.report.pages import sweep
from lossscale_bench.report.plots import drawing, sweep_plots
from lossscale_bench.runner import sweeps
from lossscale_bench.store.schema import Host, Result, Sample, Settings
from tests.support.run_factory import (
    BARE,
    COMPILED,
    OURS,
    PROCESS_FACTORS,
    STOCK,
    make_run,
    make_typical_times,
    run_cli,
    save_run_to,
)

pytestmark = pytest.mark.usefixtures("no_pictures")

LAUNCHES = {BARE: 100, COMPILED: 20, OURS: 23, STOCK: 160}


def make_counted_run(devices=(1, 8), **options):
    results = []
    for count in devices:
        for case, launches in LAUNCHES.items():
            costs = {
                "ops": 7,
                "kernels": (launches - 3) * count,
                "library_calls": count,
                "device_copies": 2 * count,
                "device_to_host": 2 * count * (case == STOCK),
            }
            case = dataclasses.replace(case, device_type="GPU", devices=count)
            results.append(
                Result(case_id=case.case_id, case=case, samples=[Sample(process=0, seconds=[], costs=costs)])
            )
    changes = {
        "results": results,
        "host": Host(gpus=[{"name": "stand-in H100"}] * max(devices)),
        "settings": Settings(counts_only=True, stand_in_gpus=max(devices)),
    }
    return make_typical_times(**options).model_copy(update=changes)


def build_page(run):
    return sweep.build_page(run, summaries.build_summary([run]))[0]


def test_answer_leads_with_the_most_common_setting_and_compares_with_stock():
    times = {}
    for workload, mode, ours in [("scalars", "fit", 0.5), ("mine:task", "eager", 1.5), ("mine:task", "fit", 1.2)]:
        for case, seconds in {
            BARE: np.ones(5),
            COMPILED: np.full(5, 0.8),
            OURS: ours * PROCESS_FACTORS,
            STOCK: 1.5,
        }.items():
            times[dataclasses.replace(case, workload=workload, mode=mode)] = seconds * np.ones(5)
    times[dataclasses.replace(OURS, mode="fit", loss_scaling="fixed")] = PROCESS_FACTORS
    answer, _, others, *_ = build_page(make_run(times)).sections
    first, details, table, _ = answer.parts
    assert re.fullmatch(r"On mine:task in fit on 1 CPU, .* by \+20\.0% .* stock scaling by \+50\.0% .*", first)
    assert re.search(
        r"no scaling, that is \+50\.0% .* Against stock it is -20\.0% ", details
    )  # 1.2 / 0.8 and 1.2 / 1.5.
    assert "lossscale is faster in 2 and does not differ significantly in 1." in details
    assert [row[:2] for row in table.rows] == [["mine:task", "fit"], ["mine:task", "eager"], ["scalars", "fit"]]
    assert table.caption.endswith("keras_adam, 1 CPU, the wrapper, dynamic scale.")
    assert "fixed scale" in others.parts[0].caption


def test_each_column_names_its_baseline():
    *_, table, legend = build_page(make_typical_times()).sections[0].parts
    assert {header: cell.split()[0] for header, cell in zip(table.headers[3:], table.rows[0][3:])} == {
        "lossscale over bare": "-10.0%",
        "stock over bare": "+50.0%",
        "lossscale over stock": "-40.0%",
        "lossscale over compiled": "+12.5%",
    }
    assert "Stock is the optimizer's built-in loss scaling" in legend


@pytest.mark.parametrize(
    "first, step, steps",
    [
        (3.0, 0.01 * PROCESS_FACTORS / np.prod(PROCESS_FACTORS) ** 0.2, 200),  # 2 s more, at 10 ms less a step.
        (0.5, 0.01 * PROCESS_FACTORS, 0),
        (3.0, 0.03 * PROCESS_FACTORS, None),
        (3.0, 0.0191 * PROCESS_FACTORS**9, None),  # 4.5% faster, with a margin of 8%.
        (3.0, [0.01 * PROCESS_FACTORS], None),  # One process.
    ],
)
def test_only_a_significant_gain_breaks_even(first, step, steps):
    run = make_run({BARE: np.full(np.shape(step), 0.015), OURS: step, STOCK: np.full(np.shape(step), 0.02)})
    for result, seconds in zip(run.results, (1.0, first, 1.0)):
        result.samples[0].first_step_seconds = seconds
    actual = summaries.build_summary([run]).set_index("implementation").steps_to_break_even
    assert actual.dropna().get("lossscale") == steps
    assert ("amortize the difference" in build_page(run).sections[0].parts[1]) == bool(steps)


def test_failures_are_reported_first(tmp_path, capsys):
    times = {BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS, STOCK: 2 * PROCESS_FACTORS}
    times |= {dataclasses.replace(case, mode="eager"): "wrong step" if case == OURS else t for case, t in times.items()}
    first, _, outcomes, *_ = build_page(make_run(times)).sections[0].parts
    assert re.search(r"lossscale failed 1 case, of which stock ran 1\. .*_eager_dynamic: wrong step", first)
    assert "Of the 2 settings with stock, lossscale fails in 1 and is faster in 1." in outcomes
    for day, runs, expected in (
        (0, (make_typical_times(), make_run(times)), "In b, lossscale failed"),
        (1, (make_run(times), make_typical_times()), "failed in a"),
    ):
        paths = [
            save_run_to(r.model_copy(update={"label": name}), tmp_path / f"{day}{name}") for r, name in zip(runs, "ab")
        ]
        assert run_cli("report", *paths, f"--out={tmp_path / 'out'}") == 0
        assert expected in capsys.readouterr().out.splitlines()[4 + day]


def test_parity_reports_which_reduction_matches(tmp_path, capsys):
    def make_trace(devices, reduction, weight):
        rows = np.full((2, 1), weight)
        return parity.Trace("t", devices, reduction, rows[:, 0], rows, rows, rows[0], np.zeros(1, int), ["w"], [4, 4])

    traces = [make_trace(1, "lossscale", 1.0), make_trace(2, "naive", 2.0), make_trace(2, "lossscale", 1.0)]
    parity_page.write_report(parity.build_table(traces, 1e-5), traces, tmp_path, 1e-5, "", [])
    assert re.search(r"1 of 1 run on several devices matched .* naive .* in 0 of 1", capsys.readouterr().out)


def test_compiled_is_explained_only_where_a_table_has_it():
    for run in (make_run(dict.fromkeys(LAUNCHES, PROCESS_FACTORS)), make_counted_run()):
        assert "compiled'" in build_page(run).sections[0].parts[-1]
        run.results = [result for result in run.results if result.case.implementation != "compiled"]
        assert "compiled" not in build_page(run).sections[0].parts[-1]


def test_groups_omit_only_keys_that_repeat_from_the_left():
    table = Table(list("abc"), [list("xp1"), list("xp1"), list("xq2"), list("yq3")], keys=2)
    assert table.groups() == [[["x", "p", "1"], ["", "", "1"], ["", "q", "2"]], [["y", "q", "3"]]]


def test_unsupported_cases_are_folded_under_their_reason_and_failures_are_not():
    run = make_run({BARE: [1], OURS: "no memory", COMPILED: "why", STOCK: "why"})
    for result in run.results[2:]:
        result.status = "unsupported"
    sections = {section.title: section for section in build_page(run).sections}
    assert (sections["Failed cases"].folded, sections["Unsupported cases"].folded) == (False, True)
    assert sections["Unsupported cases"].parts[1].groups() == [[["why", COMPILED.case_id], ["", STOCK.case_id]]]
    assert sections["The answer"].parts[1].rows == [["scalars", "tf_function", "1.00 s", "failed"]]


def test_mock_report_has_counts_labels_each_table_and_has_no_time(tmp_path, capsys):
    assert run_cli("report", save_run_to(make_counted_run(), tmp_path / "run"), f"--out={tmp_path / 'out'}") == 0
    page = html.unescape((tmp_path / "out/report.html").read_text())
    sentence = "on 1 mock GPU, a step with lossscale's dynamic scaling takes 23 launches, against 100 with no"
    assert sentence in page[: page.index("<table>")]
    assert re.search(
        r"8 mock GPUs .* 800 +160 \(-640\) +184 \(-616\) +1,280 \(\+480\) +0 +0 +16", capsys.readouterr().out
    )
    captions = re.findall(r'<p class="caption">(.*)</p>|<figcaption>(.*)</figcaption>', page)
    assert len(captions) == page.count("<table>") + page.count("<figure>") > 3
    assert all(re.search("stand-in|mock", "".join(caption)) for caption in captions)
    assert not re.search(r"\d (ns|µs|ms|s)\b|\d%|interval", re.sub(r'src="[^"]*"', "", page[page.index("<body>") :]))
    logs = EventAccumulator(str(tmp_path / "out/tensorboard/stock")).Reload()
    actual = {tag: logs.Scalars(tag)[0].value for tag in logs.Tags()["scalars"] if "_8_" in tag and tag[0] != "~"}
    series = "stand-in/scalars/keras_adam/optimizer_8_GPU_tf_function_dynamic"
    assert actual == {f"launches/{series}": 1280, f"device_to_host/{series}": 16}
    bare = EventAccumulator(str(tmp_path / "out/tensorboard/bare")).Reload()
    assert bare.Scalars(f"launches/{series}")[0].value == 800  # In the same chart.


def test_a_run_without_device_copies_has_no_launches_and_leads_with_kernels():
    run = make_counted_run([1])
    assert list(summaries.build_summary([run]).launches_added) == [0, -80, -77, 60]
    for result in run.results:
        del result.samples[0].costs["device_copies"]
    assert summaries.build_summary([run]).launches.isna().all()
    assert "takes 20 kernels, against 97 with no scaling" in build_page(run).sections[0].parts[0]


def test_bars_are_the_counts(monkeypatch):
    monkeypatch.setattr(drawing, "make_picture", lambda figure, name, caption: figure)
    (figure,) = sweep_plots.plot_counts(summaries.build_summary([make_counted_run()]), "launches")
    assert {ax.get_title(): [bar.get_width() for bar in ax.patches] for ax in figure.axes} == {
        "scalars on 1 mock GPU": [100, 20, 23, 160],
        "scalars on 8 mock GPUs": [800, 160, 184, 1280],
    }


def test_history_gives_the_latest_cost_and_then_what_changed(tmp_path):
    runs = [
        save_run_to(make_typical_times(ours, tensorflow=v), tmp_path / v)
        for ours, v in [(0.9, "2.21.0"), (1.2, "2.22.0")]
    ]
    assert run_cli("report", *runs, f"--out={tmp_path / 'out'}") == 0
    page = (tmp_path / "out/report.html").read_text()
    assert re.search(r"for 2\.22\.0.*by \+20\.0%.*What changed", page[: page.index("<table>")], re.DOTALL)


def test_a_running_sweep_has_a_report_of_what_has_finished(tmp_path, monkeypatch):
    snapshots = []
    page = tmp_path / "report.html"

    def run_task(turn, announce):
        snapshots.append(page.read_text() if page.exists() else "")
        for result in turn.sweep.run.results:
            if result.case.mode == turn.case.mode:
                result.samples.append(Sample(process=0, seconds=[1.25 if result.case.loss_scaling != "none" else 1]))

    monkeypatch.setattr(sweeps, "run_task", run_task)
    monkeypatch.setattr(run_command, "FIRST_REPORT_SECONDS", 0)
    flags = "--mode=eager,graph,tf_function --gradient_type=optimizer --loss_scaling=dynamic --devices=1 --processes=1"
    assert run_cli("run", *flags.split(), "--device_type=CPU", f"--out={tmp_path}") == 0
    assert not snapshots[0]
    assert re.search(r"in eager on 1 CPU.* by \+25\.0%.* 8 cases have no sample", snapshots[1], re.DOTALL)
    assert snapshots[2] == snapshots[1]  # The interval until the next has not elapsed.
    assert "no sample" not in page.read_text()


def test_comparison_and_history_of_mock_runs_are_labelled(tmp_path, capsys):
    runs = [
        save_run_to(make_counted_run([1], tensorflow=version), tmp_path / version) for version in ("2.21.0", "2.22.0")
    ]
    for style in ("markdown", "json"):
        assert run_cli("compare", *runs, f"--format={style}") == 0
        assert "stand-in" in capsys.readouterr().out
    assert run_cli("report", *runs, f"--out={tmp_path / 'out'}") == 0
    page = (tmp_path / "out/report.html").read_text()
    assert len(re.findall(r"(?:stand-in|mock).*</p>\s*<table>", page)) == page.count("<table>") > 3
