"""Reports of real results that version 0.2.0 stored, and what every page needs on a narrow screen."""

import errno
import io
import os
import re

import pandas as pd
import pytest
from matplotlib import image

from lossscale_bench.report.formats import render
from lossscale_bench.report.page import Page, Section, Table
from lossscale_bench.report.plots import drawing
from tests.support.run_factory import STORED, run_cli


def draw_report(name, output_directory):
    """Returns the page without its pictures, after checking that each of them is drawn."""
    assert run_cli("report", STORED / name, f"--out={output_directory}") == 0
    html = (output_directory / "report.html").read_text()
    pictures = list(output_directory.glob("*.png"))
    assert len(pictures) == html.count("<img") > 0
    for path in pictures:
        pixels = image.imread(io.BytesIO(path.read_bytes()))
        assert (pixels[..., 0] != pixels[..., 2]).any(), f"{path.name} has no colored mark"
    assert list(output_directory.glob("tensorboard/*/events.*"))
    return re.sub(r"base64,[^\"]*", "", html)


def test_a_run_with_three_policies(tmp_path):
    html = draw_report("three_policies", tmp_path)
    assert "mixed_bfloat16" in html
    bare = pd.read_csv(tmp_path / "summary.csv").query("implementation == 'bare'")
    # The values are those of the summary.csv that version 0.2.0 wrote.
    expected = {"float32": 0.00199584, "mixed_float16": 0.00208604, "mixed_bfloat16": 0.0020895}
    assert dict(zip(bare.policy, bare.step_seconds)) == pytest.approx(expected)


def test_numerics_of_a_saved_model(tmp_path):
    assert "<pre>" in draw_report("numerics", tmp_path)
    rows = pd.read_csv(tmp_path / "numerics.csv").query("seed == 0 and dtype_policy == 'mixed_float16'")
    assert dict(zip(rows.loss_scaling, rows.skipped_steps)) == {"none": 0, "fixed": 20, "dynamic": 2, "logmax": 2}
    assert (tmp_path / "advice.json").exists()


def test_parity(tmp_path):
    assert "mean of means" in draw_report("parity", tmp_path)
    rows = pd.read_csv(tmp_path / "parity.csv").query("devices == 2")
    assert dict(zip(rows.reduction, rows.matches)) == {"lossscale": True, "naive": False}


def test_percent_ticks_are_exact():
    labels = map(drawing.make_percent_formatter(), [0.025, 0.075, 0.1 + 0.2, -1e-17, -0.00125, 12.5])
    assert list(labels) == ["2.5%", "7.5%", "30%", "0%", "\N{MINUS SIGN}0.125%", "1,250%"]


def test_a_row_keeps_the_keys_that_it_repeats(tmp_path):
    """A narrow screen shows each row as a card of its own."""
    table = Table(["devices", "mode"], [["2 CPUs", "eager"], ["2 CPUs", "fit"]], keys=1)
    assert render.write_html(Page("", "", [], [Section("", [table])]), tmp_path).read_text().count("2 CPUs") == 2
    assert render.render_text_table(table).count("2 CPUs") == 1


def test_a_full_disk_leaves_the_earlier_page(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = render.write_html(Page("Earlier", "", [], []), tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        render.write_html(Page("Later", "", [], []), tmp_path)
    assert "<h1>Earlier</h1>" in path.read_text()
