"""Explains persistent skips from a wrapper's counters."""

import contextlib

from lossscale._counters import format_paths
from lossscale._diagnosis import messages, update
from lossscale._diagnosis.results import Diagnosis
from lossscale._monitoring.series import Series


def explain_skips(series: Series, diagnosis: Diagnosis | None) -> str:
    nonfinite_loss_count = series.latest.nonfinite_losses - series.window_start.nonfinite_losses
    if not series.counts_losses:
        cause = "Whether the loss was finite is unknown, as the step was traced before the monitor was created."
    elif nonfinite_loss_count * 2 >= series.skip_count:
        cause = (
            "The loss was already non-finite before it was scaled, so no scale can help. Look for NaN or infinity in "
            "the inputs, and for an overflow in the forward pass."
        )
    else:
        cause = f"The loss was finite{_explain_finite_loss(series, diagnosis)}"
    paths = format_paths(series.optimizer.overflowed_variables())
    return (
        f"{series.skip_count} of the last {series.step_count} steps were skipped, and the loss scale went from "
        f"{series.window_start.scale:g} to {series.latest.scale:g}. Gradients or updates are not finite for {paths}. "
        f"{cause}"
    )


def _explain_finite_loss(series: Series, diagnosis: Diagnosis | None) -> str:
    if diagnosis is not None and diagnosis.cause == "update":
        return ", and the optimizer's update is at fault."
    with contextlib.suppress(Exception):  # The optimizer may not be copyable.
        if diagnosis is None and (fault := update.find_zero_gradient_fault(series.optimizer)):
            return f". {messages.format_update_fault(fault, None)}"
    return (
        ", so look at the backward pass, in or just after the last of these variables. Keep that layer in float32, or "
        "lower min_scale if its unscaled gradients exceed 65504. If the gradients are finite, they are too large for "
        "the optimizer's update, as is likely with weights that are stored in float16."
    )
