"""The plot of what loss scaling adds to the bare step, by source function."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from matplotlib import ticker

from lossscale_bench.analysis.breakdown import FunctionTotal, Level
from lossscale_bench.report.page import Picture
from lossscale_bench.report.plots import drawing


class Measure(NamedTuple):
    label: str
    get_value: Callable[[FunctionTotal], float]


_TIME = Measure("microseconds in the profile", lambda total: 1e6 * (total.seconds or 0))
_LAUNCHES = Measure("launches", lambda total: total.changes[Level.KERNEL])
_OPERATIONS = Measure("operations, in or outside XLA,", lambda total: total.operations.total())


def choose_measure(totals: Sequence[FunctionTotal]) -> Measure:
    """Returns the time if there is a profile, or else launches on a GPU, or else operations."""
    return next((each for each in (_TIME, _LAUNCHES) if any(map(each.get_value, totals))), _OPERATIONS)


def _shorten_source(source: str) -> str:
    """Returns "keras: adam.py:update_step" for "keras/src/optimizers/adam.py:update_step"."""
    package, *rest = source.split("/")
    return f"{package}: {rest[-1]}" if rest else package or "unknown"


def plot_additions(
    additions: Mapping[str, Sequence[FunctionTotal]], measure: Measure, title: str, file_suffix: str
) -> Picture:
    """Draws a bar for each function, grouped by implementation, on one axis."""
    bars = {name: list(filter(measure.get_value, totals)) for name, totals in additions.items()}
    figure, (ax,) = drawing.create_panels(1, 1, 11, 0.8 + 0.26 * sum(len(totals) + 1 for totals in bars.values()))
    labels: dict[int, str] = {}
    for name, totals in bars.items():
        start = max(labels, default=-2) + 2
        positions = range(start, start + len(totals))
        values = list(map(measure.get_value, totals))
        if values:
            ax.bar_label(ax.barh(positions, values, color=drawing.COLORS[name], label=name), fmt="{:+,.0f}", padding=3)
        labels |= {y: drawing.format_label(_shorten_source(total.source), 70) for y, total in zip(positions, totals)}
    ax.set_yticks(list(labels), labels.values())
    ax.set(xlabel=f"{measure.label} added to the bare step", ylim=(max(labels, default=0) + 0.7, -0.7))
    ax.use_sticky_edges = False
    ax.margins(x=0.12)
    ax.axvline(0, color=drawing.INK, linewidth=1)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.grid(False, axis="y")
    return drawing.make_picture(figure, f"additions-{file_suffix}", f"What scaling adds on {title}, by function.")
