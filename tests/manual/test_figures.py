"""The manual's tables are those of the stored runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from lossscale_bench.store import reader
from tools import figures

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def root(monkeypatch):
    monkeypatch.setattr(figures, "ROOT", ROOT)


@pytest.mark.parametrize("page", figures.PAGES)
def test_tables_are_current(page):
    text = (ROOT / page).read_text()
    assert figures.filled(text.replace("<!-- end -->", "stale\n<!-- end -->")) == text, "Run //tools:figures."


def test_a_time_from_one_process_is_not_published(monkeypatch):
    run = reader.read_run(ROOT / "results/reference/weights/run.json")
    for result in run.results:
        del result.samples[1:]
    monkeypatch.setattr(figures, "_run", lambda name: run)
    with pytest.raises(ValueError, match="needs samples from 3 processes"):
        figures._find("one process", {})


def test_links_between_pages_reach_a_heading():
    pages = {path: path.read_text() for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]}
    anchors = {
        f"{path.name}#{re.sub(r'[^a-z0-9_ -]', '', heading.lower()).replace(' ', '-')}"
        for path, text in pages.items()
        for heading in ["", *re.findall(r"^#+ (.*)", text, re.MULTILINE)]
    }
    links = {
        f"{name or path.name}#{anchor}"
        for path, text in pages.items()
        for name, anchor in re.findall(r"\]\((?:docs/|\.\./)?([\w-]+\.md)?(?:#([\w-]+))?\)", text)
    }
    assert len(links) > len(pages)
    assert links - anchors == set()
