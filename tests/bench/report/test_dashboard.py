"""The TensorBoard logs of a history, as TensorBoard reads them."""

import contextlib
import dataclasses
import json
import math
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorboard
from tensorboard.plugins.custom_scalar import layout_pb2

from lossscale_bench.analysis import history, summary
from lossscale_bench.report.formats import dashboard
from lossscale_bench.report.plots import drawing
from lossscale_bench.store import reader
from lossscale_bench.store.schema import Host
from tests.support.run_factory import (
    BARE,
    OURS,
    make_counted_run,
    make_typical_times,
    run_cli,
    save_run_to,
    write_history,
)

TAG = "overhead/scalars/keras_adam/optimizer_1_CPU_tf_function_dynamic"
# TensorBoard does without TensorFlow, which would take most of this test's time to import.
SERVE = "import sys; sys.modules['tensorflow'] = None; from tensorboard import main; main.run_main()"


def collect_logs(runs):
    """Returns each TensorBoard run's points by tag, and the chart categories."""
    run_history = history.build_history(runs)
    points_by_run = {}
    logs = dashboard.build_logs(summary.build_summary(run_history.runs), run_history)
    for name, points in logs.items():
        for step, value, wall_time in points:
            points_by_run.setdefault(name, {}).setdefault(value.tag, []).append((wall_time, step, value.simple_value))
    (layout,) = (point.value.tensor for point in logs["overview"] if point.value.tag == "custom_scalars__config__")
    return points_by_run, layout_pb2.Layout.FromString(layout.string_val[0]).category


def list_chart_values(points_by_run, chart):
    tags = [tag for series in chart.margin.series for tag in (series.value, series.lower, series.upper)]
    return [value for run in points_by_run.values() for tag in tags for _, _, value in run.get(tag, [])]


@pytest.mark.parametrize(
    "labels, order",
    [
        (["", "", ""], [0, 1, 2]),
        (["2.21.0", "2.9.1", "2.22.0rc1"], [1, 0, 2]),
        (["2.21.0", "2.19.1", "2.19.1"], [1, 2, 0]),
        (["2.19.1", "", "2.23.0"], [0, 1, 2]),  # The unlabeled run has TensorFlow 2.22.0.
        (["2.21.0", "main", "2.19.1"], [0, 1, 2]),
    ],
    ids=str,
)
def test_one_step_axis_follows_the_page_and_names_each_run(labels, order):
    runs = [make_typical_times(1 + day / 10, label=label, day=day) for day, label in enumerate(labels)]
    points_by_run, categories = collect_logs(runs)
    wall_times, steps, overheads = zip(*points_by_run["lossscale"][TAG])
    assert steps == (1000, 2000, 3000)
    assert overheads == pytest.approx([day / 10 for day in order], abs=1e-4)
    assert list(wall_times) == [runs[day].created.timestamp() for day in order]
    for position, day in enumerate(order, 1):
        assert f"{position}k = {labels[day]}" in categories[0].title


def test_only_the_run_of_the_mock_driver_is_labeled_so(tmp_path, no_pictures):
    cases = [dataclasses.replace(case, device_type="GPU") for case in (BARE, OURS)]
    mock, real = (make_counted_run({case: {"kernels": 9, "ops": 5} for case in cases}, label=name) for name in "mr")
    mock.host = Host(gpus=[{"name": "stand-in H100"}])
    real.host = Host(gpus=[{"name": "H100"}])
    runs = [make_typical_times(label="cpu"), real, mock]
    steps_by_label = {True: set(), False: set()}
    for tag, points in collect_logs(runs)[0]["lossscale"].items():
        if not tag.startswith("~"):
            steps_by_label["stand-in" in tag] |= {step for _, step, value in points if not math.isnan(value)}
    assert steps_by_label == {False: {1000, 2000}, True: {3000}}
    assert run_cli("report", *(save_run_to(run, tmp_path / run.label) for run in runs), f"--out={tmp_path}") == 0
    assert "Only m used the mock CUDA driver" in (tmp_path / "report.html").read_text()


def test_a_missing_release_is_a_gap():
    runs = [make_typical_times(label=label) for label in ("2.9.1", "2.10.0", "2.12.0")]
    del runs[1].results[3]
    points = collect_logs(runs)[0]["stock"][TAG]
    assert [(step, math.isnan(value)) for _, step, value in points] == [(1000, False), (2000, True), (3000, False)]


@pytest.mark.parametrize("levels", [[0.9], [0.9] * 40 + [3], [0.9] * 40 + [0.3]], ids=["one", "up", "down"])
def test_tensorboards_clipping_leaves_the_latest_run_and_its_interval_on_the_chart(levels):
    points_by_run, categories = collect_logs([make_typical_times(level, day=day) for day, level in enumerate(levels)])
    chart = next(chart for group in categories for chart in group.chart if chart.margin.series[0].value.endswith(TAG))
    values, ours = list_chart_values(points_by_run, chart), points_by_run["lossscale"]
    low, high = (ours[TAG.replace("/", f"_{end}/", 1)][-1][2] for end in ("low", "high"))
    assert np.quantile(values, 0.05) <= low < levels[-1] - 1 < high <= np.quantile(values, 0.95)
    assert len(ours[chart.margin.series[0].value]) > 1  # A band needs two points.


def test_our_colors_are_those_that_tensorboard_assigns():
    with zipfile.ZipFile(Path(tensorboard.__file__).parent / "webfiles.zip") as files:
        palette = re.search(rb"tensorboardColorBlindAssist:(\[.*?\])", files.read("index.js"))[1]
    assert list(drawing.TENSORBOARD.values()) == json.loads(palette)
    assert drawing.COLORS.items() <= drawing.TENSORBOARD.items()


@contextlib.contextmanager
def serve_logs(logs, loader):
    flags = [f"--logdir={logs}", "--host=127.0.0.1", "--port=0", "--reload_interval=1", f"--load_fast={loader}"]
    with subprocess.Popen([sys.executable, "-c", SERVE, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+/", line)))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            yield lambda path, **query: json.load(direct.open(f"{url}data/{path}?{urllib.parse.urlencode(query)}"))
        finally:
            server.terminate()


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("loader", ["auto", "false"])
def test_a_running_tensorboard_shows_a_rewritten_report(tmp_path, loader):
    def write_report():
        assert run_cli("report", tmp_path / "history", f"--out={tmp_path / 'out'}") == 0
        return np.array(collect_logs(reader.read_runs(tmp_path / "history"))[0]["lossscale"][TAG])

    def wait_until_shown(expected):
        deadline, shown = time.monotonic() + 40, None
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # It has not loaded the run yet.
                shown = np.array(get("plugin/scalars/scalars", run="lossscale", tag=TAG))
                if np.array_equal(shown, expected) and get("runs") == list(drawing.TENSORBOARD):
                    return
            time.sleep(0.1)
        pytest.fail(f"It shows {shown} in {get('runs')}, and not {expected}.")

    write_history(tmp_path / "history", [1, 1, 1])
    first = write_report()
    with serve_logs(tmp_path / "out/tensorboard", loader) as get:
        wait_until_shown(first)
        # One run is removed, one changed and one added.
        shutil.rmtree(write_history(tmp_path / "history", [1, 1.2, 1, 2])[0])
        wait_until_shown(write_report())
