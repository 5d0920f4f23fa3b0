"""What all plots share. Nothing here touches pyplot or its global state."""

import io
import math
import textwrap
import warnings
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from lossscale_bench.report.formats.render import escape_unprintable
from lossscale_bench.report.page import Picture
from lossscale_bench.store.run_directory import make_slug

# Okabe and Ito's colors, which people with color blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444")
INK = PALETTE[6]
# TensorBoard assigns these colors to its runs in order. They cannot be configured, so the pages use the same ones.
TENSORBOARD = {
    "stock": "#ff7043",
    "lossscale": "#0077bb",
    "overview": "#cc3311",
    "lossscale_plain": "#33bbee",
    "time": "#ee3377",
    "compiled": "#009988",
    "bare": "#bbbbbb",
}
COLORS = {name: TENSORBOARD[name] for name in ("bare", "compiled", "lossscale", "lossscale_plain", "stock")}


def format_label(text: object, width: int = 60) -> str:
    """Wraps `text`, and escapes it so that matplotlib does not parse it as mathtext."""
    return textwrap.fill(escape_unprintable(str(text))[:200], width).replace("$", r"\$")


def make_percent_formatter() -> ticker.Formatter:
    """Returns a formatter for fractions that does not round a tick: 0.025 is 2.5%."""
    return ticker.FuncFormatter(lambda value, _: ticker.Formatter.fix_minus(f"{round(100 * value, 9) + 0:,.12g}%"))


def create_panels(
    count: int, columns: int, width: float, height: float, min_width: float = 7, **options: Any
) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(width * columns, min_width), height * rows + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e6e8ec")
        ax.set_axisbelow(True)
        ax.tick_params(labelsize=9)
    return figure, axes[:count]


def make_picture(figure: Figure, name: str, caption: str) -> Picture:
    """Renders `figure` with one legend for all panels."""
    entries = {text: handle for ax in figure.axes for handle, text in zip(*ax.get_legend_handles_labels())}
    if entries.keys() <= COLORS.keys():  # The same order in every plot, whichever panel has which.
        entries = {text: entries[text] for text in COLORS if text in entries}
    if entries:
        figure.legend(
            entries.values(),
            entries,
            loc="outside upper center",
            ncols=min(len(entries), 6 if figure.get_figwidth() > 9 else 4 if len(entries) == 4 else 3),
            frameon=False,
            fontsize=9,
        )
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The tables still show a name that the font lacks.
        figure.savefig(data, format="png", dpi=100)
    return Picture(f"{make_slug(name)}.png", caption, data.getvalue())
