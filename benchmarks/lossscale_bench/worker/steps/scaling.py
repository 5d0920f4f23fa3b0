"""Adds the loss scaling of a case to one optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lossscale_bench.cases import SCALES, Case
from lossscale_bench.worker import release
from lossscale_bench.worker.steps.optimizers import KerasFamily, Loss, compute_gradients


@dataclasses.dataclass(frozen=True)
class ScaledOptimizer:
    """One built optimizer of a case.

    Attributes:
        minimize: takes one step on a replica. A compiled model's `train_step` calls `family.optimizer` instead.
        get_scale: returns the current loss scale. None if there is no scale to read.
        wrapper: the `lossscale.LossScaleOptimizer`, if the case has one.
    """

    family: KerasFamily
    minimize: Callable[[Loss], Any]
    get_scale: Callable[[], Any] | None = None
    wrapper: Any = None


def add_loss_scaling(case: Case, family: KerasFamily) -> ScaledOptimizer:
    """Wraps and builds the optimizer of `family`. Call it in the strategy's scope."""
    variables = family.variables
    if case.implementation == "bare":
        family.build()
        return ScaledOptimizer(family, lambda loss: family.apply_gradients(compute_gradients(loss, variables)))
    if case.implementation == "stock":
        is_dynamic = case.loss_scaling == "dynamic"
        family.enable_stock_scaling(is_dynamic)
        family.build()
        return ScaledOptimizer(family, family.run_stock_step, family.get_stock_scale if is_dynamic else None)
    lossscale = release.import_lossscale()
    if case.implementation == "compiled":
        control = lossscale.LossScaleOptimizer(family.inner, lossscale.FixedLossScale(1, skip_nonfinite=False))
        control.build(variables)
        family.optimizer = control
        return ScaledOptimizer(
            family,
            lambda loss: control.apply_unscaled(zip(compute_gradients(loss, variables), variables)),
            wrapper=control,
        )
    spec = SCALES[case.loss_scaling]
    scale = getattr(lossscale, spec.kind)(**spec.timed)
    if case.gradient_type == "gradient_tape":

        def minimize_with_tape(loss: Loss) -> Any:
            return family.apply_gradients(compute_gradients(loss, variables, lossscale.LossScaleGradientTape(scale)))

        family.build()
        return ScaledOptimizer(family, minimize_with_tape, scale)
    jit_compile = "auto" if case.implementation == "lossscale" else False
    wrapper = lossscale.LossScaleOptimizer(family.inner, scale, jit_compile=jit_compile)
    wrapper.build(variables)
    family.optimizer = wrapper
    return ScaledOptimizer(family, lambda loss: wrapper.minimize(loss, variables), scale, wrapper)
