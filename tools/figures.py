"""Fills the manual's tables from the runs in results/reference: `tools/bazel run //tools:figures`.

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`. A time is refused unless several processes
measured it, since one process can be a tenth off and cannot tell.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from lossscale_bench.analysis import intervals, summary
from lossscale_bench.cases import BASELINES
from lossscale_bench.report.formats import render
from lossscale_bench.report.page import Table, format_number, is_known
from lossscale_bench.report.pages import settings
from lossscale_bench.report.pages.settings import Setting
from lossscale_bench.store import reader
from lossscale_bench.store.schema import Run

ROOT = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY") or Path(__file__).parents[1])
PAGES = ("README.md", "docs/results.md")
FEWEST_PROCESSES = 3
USUAL = {"mode": "tf_function", "devices": 1, "gradient_type": "optimizer", "loss_scaling": "dynamic"}

# A row's name, its run, and how its case differs from the usual one.
Row = tuple[str, str, dict[str, Any]]
HEADLINE: list[Row] = [
    ("ResNet-50 on small images, `fit`", "models", {"workload": "resnet50", "mode": "fit"}),
    ("a small transformer, `fit`", "models", {"workload": "transformer", "mode": "fit"}),
    ("10 M weights", "weights", {}),
    ("10 M weights, whole step in XLA", "weights_xla", {"mode": "xla"}),
    ("10 M weights, the tape", "weights_tape", {"gradient_type": "gradient_tape"}),
]
MORE: list[Row] = [
    ("10 M weights, 2 replicas", "weights", {"devices": 2}),
    ("`autoencoder`, `fit`", "autoencoder", {"mode": "fit"}),
    ("`autoencoder`", "autoencoder", {}),
    ("200 scalars", "scalars", {}),
    ("200 scalars, eager", "scalars", {"mode": "eager"}),
]
FIT_ON_A_GPU: list[Row] = [
    ("ResNet-50, `fit`", "stand_in_models", {"workload": "resnet50", "mode": "fit"}),
    ("transformer, `fit`", "stand_in_models", {"workload": "transformer", "mode": "fit"}),
    ("18 dense layers, `fit`", "stand_in_dense", {"mode": "fit"}),
]
TAPE = {"gradient_type": "gradient_tape"}
MORE_ON_GPUS: list[Row] = [
    *((f"the same, `{mode}`", "stand_in_dense", {"mode": mode}) for mode in ("xla", "tf_function", "eager")),
    ("the same, `tf_function`, 2 GPUs", "stand_in_dense_gpus", {"devices": 2}),
    ("the same, `xla`, 2 GPUs", "stand_in_dense_gpus", {"devices": 2, "mode": "xla"}),
    *((f"the same, the tape, `{mode}`", "stand_in_dense", TAPE | {"mode": mode}) for mode in ("xla", "tf_function")),
    *(
        (f"{size} scalars, the tape, `{mode}`", "stand_in_tape", TAPE | {"mode": mode, "job": job})
        for size, job in ((5, "scalars-size5"), (200, "scalars"))
        for mode in ("tf_function", "graph", "eager")
    ),
]


@functools.cache
def _run(name: str) -> Run:
    return reader.read_run(ROOT / "results/reference" / name / "run.json")


@functools.cache
def _settings(name: str) -> tuple[list[Setting], list[Setting]]:
    return settings.group_settings(summary.build_summary([_run(name)]))


def _find(name: str, differs: dict[str, Any]) -> Setting:
    wanted = (USUAL | differs).items()
    (found,) = [s for part in _settings(name) for s in part if all(getattr(s.row, k) == v for k, v in wanted)]
    return found if _run(name).settings.counts_only else _repeated(found)


def _repeated(setting: Setting) -> Setting:
    for row in setting.by.values():
        if row.status != "ok" or row.processes < FEWEST_PROCESSES:
            raise ValueError(f"{row.case_id} needs samples from {FEWEST_PROCESSES} processes to be published.")
    return setting


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return render.render_markdown_table(Table(list(headers), [list(row) for row in rows]), escape=False)


def _percent(setting: Setting, implementation: str, column: str = "overhead") -> str:
    value, low, high = (setting.get_value(implementation, column + end) for end in ("", "_low", "_high"))
    if not is_known(value):
        return ""
    return f"{value:+z.0%} [{100 * low:+z.0f}, {100 * high:+z.0f}]".replace("-", "−")


def _seconds(found: Sequence[float], unit: float) -> str:
    estimate = intervals.estimate_mean([math.log(seconds / unit) for seconds in found])
    digits = 0 if estimate.ratio >= 100 else 1
    return f"{estimate.ratio:.{digits}f} [{estimate.interval[0]:.{digits}f}, {estimate.interval[1]:.{digits}f}]"


def _overheads(setting: Setting) -> list[str]:
    return [_percent(setting, "lossscale"), _percent(setting, "lossscale", "over_compiled"), _percent(setting, "stock")]


def headline() -> str:
    rows = ([title, *_overheads(_find(name, differs))] for title, name, differs in HEADLINE)
    return _table(["Work", "lossscale over bare", "over `compiled`", "stock over bare"], rows)


def steps() -> str:
    def row(title: str, name: str, differs: dict[str, Any]) -> list[str]:
        found = _find(name, differs)
        times = (1e3 * found.get_value("bare", "step_seconds" + end) for end in ("", "_low", "_high"))
        bare = [f"{time:.3g}" if time < 100 else f"{time:,.0f}" for time in times]
        return [title, "{} [{}, {}]".format(*bare), *_overheads(found), _percent(found, "lossscale", "over_stock")]

    headers = ["Work", "Bare, ms", "lossscale over bare", "over `compiled`", "Stock over bare", "lossscale over stock"]
    return _table(headers, (row(*each) for each in HEADLINE + MORE))


def first_steps() -> str:
    def row(title: str, name: str, differs: dict[str, Any]) -> list[str]:
        by, results = _find(name, differs).by, {result.case_id: result for result in _run(name).results}
        firsts = (
            [s.first_step_seconds for s in results[by[who].case_id].samples] for who in ("bare", "lossscale", "stock")
        )
        return [title, *(_seconds([seconds for seconds in found if seconds], 1) for found in firsts)]

    return _table(["Work", "Bare, s", "lossscale, s", "Stock, s"], (row(*each) for each in HEADLINE[:3]))


def releases() -> str:
    def row(name: str) -> list[str]:
        software = _run(name).software
        assert software is not None
        return [software.tensorflow, software.keras, *_overheads(_find(name, {}))]

    names = sorted(f"releases/{path.parent.name}" for path in ROOT.glob("results/reference/releases/*/run.json"))
    return _table(["TensorFlow", "Keras", "lossscale over bare", "over `compiled`", "Stock over bare"], map(row, names))


def _launches(rows: list[Row]) -> str:
    def row(title: str, name: str, differs: dict[str, Any]) -> list[str]:
        found = _find(name, differs)
        return [title, *(format_number(found.get_value(who, "launches")) for who in (*BASELINES, "lossscale", "stock"))]

    return _table(["Launches in a step", "bare", "`compiled`", "lossscale", "stock"], (row(*each) for each in rows))


def headline_launches() -> str:
    return _launches(FIT_ON_A_GPU)


def launches() -> str:
    return _launches(FIT_ON_A_GPU + MORE_ON_GPUS)


def traffic() -> str:
    def cells(found: Setting, count: str) -> list[str]:
        bare, *scaled = (found.get_value(who, count) for who in ("bare", "lossscale", "stock"))
        return [
            f"{bare / 2**20:,.0f}",
            *(f"{each / bare - 1:+z.1%}".replace("-", "−") if is_known(each) else "" for each in scaled),
        ]

    tape: Row = ("the same, the tape, `xla`", "stand_in_dense", TAPE | {"mode": "xla"})
    rows = (
        [title, *cells(_find(name, differs), "bytes_moved"), *cells(_find(name, differs), "device_bytes")]
        for title, name, differs in [*FIT_ON_A_GPU, tape]
    )
    return _table(["Work", "Moved by bare, MiB", "lossscale", "stock", "Held by bare, MiB", "lossscale", "stock"], rows)


TABLES: dict[str, Callable[[], str]] = {
    f.__name__: f for f in (headline, steps, first_steps, releases, headline_launches, launches, traffic)
}


def filled(page: str) -> str:
    block = r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(block, lambda found: f"{found[1]}{TABLES[found[2]]()}\n{found[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in (ROOT / page for page in PAGES):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
