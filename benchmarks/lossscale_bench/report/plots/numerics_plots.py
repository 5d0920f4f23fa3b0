"""The plots of `numerics`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lossscale_bench.analysis import numerics
from lossscale_bench.report.page import Picture
from lossscale_bench.report.plots import drawing

# In the order of the settings: float32, float16 with no scale and with each kind, and the other policies.
_COLORS = ("#444444", "#D55E00", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#8C564B")
_MAXIMUM_LAYER_COUNT = 24


def format_setting(result: Any) -> str:
    policy: str = result["dtype_policy"]
    return f"{policy}, {result['loss_scaling']}" if policy == "mixed_float16" else policy


def _plot_scale(axes: Any, result: dict[str, Any], color: str) -> None:
    exponents = np.log2(result["scales"])
    skipped_steps = np.flatnonzero(result["skipped"])
    line_width = 3.5 if result["loss_scaling"] == "fixed" else 1.3
    axes.plot(exponents, color=color, drawstyle="steps-post", linewidth=line_width)
    label = "skipped step" if len(skipped_steps) else None
    axes.plot(skipped_steps, exponents[skipped_steps], "x", color="#b3261e", markersize=5, label=label)


def plot_curves(task: str, results: Sequence[dict[str, Any]]) -> Picture:
    figure, (loss_axes, scale_axes) = drawing.create_panels(2, 2, 5.5, 3.4)
    colors = dict(zip(dict.fromkeys(map(format_setting, results)), itertools.cycle(_COLORS)))
    for result in (result for result in results if result["losses"]):
        is_first_seed = result["seed"] == 0
        setting = format_setting(result)
        smoothed = pd.Series(result["losses"]).rolling(max(1, len(result["losses"]) // 50), min_periods=1).mean()
        style = {"alpha": 1, "label": setting} if is_first_seed else {"alpha": 0.25}
        loss_axes.plot(smoothed, color=colors[setting], linewidth=1.3, **style)
        if is_first_seed and result["loss_scaling"] != "none":
            _plot_scale(scale_axes, result, colors[setting])
    losses = np.concatenate([result["losses"] for result in results])
    is_positive = np.isfinite(losses).any() and (losses[np.isfinite(losses)] > 0).all()
    loss_axes.set(title=f"{drawing.format_label(task)}: loss", xlabel="step", yscale="log" if is_positive else "linear")
    scale_axes.set(title="loss scale", xlabel="step", ylabel="power of two")
    if not scale_axes.lines:
        scale_axes.set_axis_off()
        scale_axes.text(0.5, 0.5, "No run with a scale was trained.", ha="center")
    caption = "The loss is a running mean, and faint lines are other seeds. The scale is the first seed's."
    return drawing.make_picture(figure, f"curves-{task}", caption)


def plot_histograms(task: str, probes: pd.DataFrame, scale: float) -> Picture:
    layers = list(probes.groupby("layer", sort=False))
    shown = [layers[index] for index in np.unique(np.linspace(0, len(layers) - 1, _MAXIMUM_LAYER_COUNT).astype(int))]
    figure, panels = drawing.create_panels(len(shown), 2, 5.5, 2.3, sharex=True)
    for axes, (layer, rows) in zip(panels, shown):
        axes.axvspan(numerics.UNDERFLOW_EXPONENT, numerics.OVERFLOW_EXPONENT, color="#eef3e4", label="float16's range")
        limit = numerics.UNDERFLOW_EXPONENT - np.log2(scale)
        axes.axvline(limit, color="#444444", linestyle="--", linewidth=1, label=f"its lower end at scale {scale:g}")
        summaries = []
        for kind, color in (("weights", drawing.PALETTE[0]), ("activations", drawing.PALETTE[4])):
            if len(kind_rows := rows[rows.kind == kind]):
                counts = kind_rows.groupby("exponent")["count"].sum()
                label = f"gradients of {kind}"
                axes.bar(counts.index, counts / counts.sum(), 1, align="edge", color=color, alpha=0.7, label=label)
                summaries.append(
                    f"{kind} {numerics.compute_underflow_fraction(kind_rows, 1):.1%} lost, "
                    f"scaled {numerics.compute_underflow_fraction(kind_rows, scale):.1%}"
                )
        axes.set_title(f"{drawing.format_label(layer)}\n{'; '.join(summaries)}", fontsize=9)
        axes.tick_params(labelbottom=True)
        axes.set(xlim=(-50, 20), xlabel="binary exponent", ylabel="fraction")
    caption = (
        f"Unscaled gradients by layer ({len(shown)} of {len(layers)}), sampled throughout the float32 run, with the "
        "fraction that underflows without and with a scale."
    )
    return drawing.make_picture(figure, f"exponents-{task}", caption)
