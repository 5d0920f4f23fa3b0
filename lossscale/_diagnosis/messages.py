"""Builds the `Diagnosis` of each fault. Its text states what is wrong, and then the remedy."""

import math
from typing import Any

import keras
import numpy as np

from lossscale import _variables
from lossscale._diagnosis import step, tensors
from lossscale._diagnosis.faults import Fault, FaultKind
from lossscale._diagnosis.recording import Operation
from lossscale._diagnosis.results import Diagnosis, ScaleRange
from lossscale._diagnosis.scale_limits import get_scale_limits
from lossscale._diagnosis.update import UpdateFault
from lossscale._policies import tree

NO_LOSS = (
    "No fault in the forward pass. The loss and the gradients were not checked, so no range of scales is known.\n"
    "To check them, pass y to a compiled model, or pass loss=."
)
NO_WEIGHTS = "No fault in the forward pass or the loss. The model has no trainable weights, so it needs no scale."
NO_FLOAT16 = (
    "No fault on this batch. No layer computes in float16, so the model needs no scale. To try float16, first call\n"
    '    lossscale.set_policy(model, "mixed_float16")'
)
_CAST_OUTPUTS = "Cast the outputs to float32 before the loss"


def _format_location(model: keras.Layer, layer: keras.Layer | None) -> str:
    return "the loss" if layer is None else repr(tree.get_unique_names(model)[layer])


def _format_remedy(model: keras.Layer, layer: keras.Layer | None, verb: str = "Keep") -> str:
    if layer is None or layer is model:
        return (
            f"{verb} that part in float32: it is in the model's own code, between its layers, so cast its operands, "
            "or call lossscale.cure(model, x, y)."
        )
    policy = "mixed_bfloat16" if layer.compute_dtype == "bfloat16" else "mixed_float16"
    return (
        f"{verb} that layer in float32: lossscale.cure(model, x, y) does so for every such fault. Or call\n"
        f'    lossscale.set_policy(model, "{policy}", keep_float32=[{_format_location(model, layer)}])'
    )


def describe_nonfinite_batch(description: str) -> Diagnosis:
    answer = f"The input is at fault: {description}. No scale can help.\nCorrect or drop those examples."
    return Diagnosis("input", None, answer)


def _describe_batch_range(fault: Fault) -> Diagnosis:
    if fault.kind in (FaultKind.INEXACT, FaultKind.ROUNDED_BATCH_IDS):
        answer = (
            f"The input is at fault: it holds integers up to {fault.magnitude:.0f} as floats, and the policy rounds "
            "them to other integers. No scale can help.\nPass ids with an integer dtype."
        )
    else:
        answer = (
            f"The input is at fault: it reaches {fault.magnitude:.3g}, and float16 ends at 65504. No scale can help.\n"
            'Rescale the data before it reaches the model, or in a first layer with dtype="float32".'
        )
    return Diagnosis("input", None, answer)


def describe_state_fault(model: keras.Layer, layer: keras.Layer, variable: Any) -> Diagnosis:
    if isinstance(layer, keras.layers.Normalization):
        remedy = '`adapt` may have overflowed in float16. Build the layer with dtype="float32", and adapt it again.'
    elif isinstance(layer, keras.layers.RNN):
        remedy = "Call the layer's reset_state()."
    else:
        remedy = "Restore an earlier checkpoint, or assign the variable its initial value and continue training."
    answer = (
        f"The state of {_format_location(model, layer)} ({type(layer).__name__}) is at fault: its {variable.name!r} "
        f"was not finite before this batch, so predictions are wrong and no scale can help.\n{remedy}"
    )
    return Diagnosis("state", layer, answer)


def describe_forward_fault(model: keras.Layer, fault: Fault) -> Diagnosis:
    if fault.is_from_batch:
        return _describe_batch_range(fault)
    layer = fault.layer
    location = f"{_format_location(model, layer)} ({type(layer).__name__})"
    if fault.is_in_step:
        location = f"the train_step of {location}"
    origin = f", first in its {fault.operation.type}" if fault.operation else ""
    if names := [w.name for w in layer.weights if not tensors.is_finite(_variables.get_tf_variable(w))]:
        detail = f"Its weight {names[0]!r} is not finite.\nRestore an earlier checkpoint."
    elif fault.kind is FaultKind.NONFINITE_IN_FLOAT32:
        detail = (
            f"It gives NaN or infinity{origin}, and does so in float32 too.\nThe policy is not the cause: look for a "
            "division by 0, a logarithm or root of a negative value, or a cast to float16 in its code."
        )
    else:
        detail = f"{_format_forward_symptom(fault, origin)}\n{_format_remedy(model, layer)}"
    return Diagnosis("forward", layer, f"The forward pass fails in {location}, so no scale can help. {detail}")


def _format_forward_symptom(fault: Fault, origin: str) -> str:
    dtype = fault.layer.compute_dtype if fault.layer.compute_dtype in tree.HALF_DTYPES else "16 bits"
    magnitude = fault.magnitude
    hint = ""
    if fault.operation and not all(map(tensors.is_finite, tensors.get_float_tensors(fault.operation.inputs))):
        hint = " An operand is already infinite, as a mask's constant of -1e9 is in float16."
    elif magnitude > tensors.FLOAT16_MAX:
        hint = f" In float32 its values reach {magnitude:.3g}, so the layers that take them may need float32 too."
    error = f"{magnitude:.0%} off float32's" if magnitude >= 0.1 else "far from float32's in some elements"
    return {
        FaultKind.MIXED_DTYPES: "Its code mixes float32 and 16-bit tensors, which TensorFlow rejects.",
        FaultKind.UNSUPPORTED_DTYPE: f"It runs in float32, but one of its operations does not support {dtype}.",
        FaultKind.INPUT_OVERFLOW: f"Its input reaches {magnitude:.3g}, which does not fit {dtype}.",
        FaultKind.NONFINITE: f"In {dtype} it gives NaN or infinity{origin}.{hint}",
        FaultKind.HIDDEN_OVERFLOW: f"It overflows{origin}, and its output is finite but {error}.",
        FaultKind.ROUNDED_IDS: f"It rounds integers up to {magnitude:.0f} to others, which are then used as ids.",
        FaultKind.SATURATED: f"In {dtype} it rounds probabilities to 0 or 1, so some examples give no gradient, and "
        f"the loss stays at {magnitude:.3g}.",
        FaultKind.COARSE_OUTPUT: f"The targets reach {magnitude:.3g}, where {dtype} is too coarse to tell them apart.",
        FaultKind.INEXACT: f"In {dtype} its output is {error}, through underflow or rounding.",
    }[fault.kind]


def describe_loss_fault(
    value: float, expected: float | None, layer: keras.Layer | None, operation: Operation | None
) -> Diagnosis:
    answer = f"The loss is at fault: the outputs are correct, and the loss is {value:.4g}"
    if expected is not None and not math.isfinite(expected):
        hint = "for log(0), 0/0 or a wrong label" if layer is None else f"at the penalty that {layer.name!r} adds"
        return Diagnosis("loss", layer, f"{answer}, and not finite in float32 either. No scale can help.\nLook {hint}.")
    if expected is not None:
        answer += f" against {expected:.4g} in float32"
    if operation is not None:
        answer += f". It first overflows in its {operation.type}"
    if layer is None:
        remedy = f"{_CAST_OUTPUTS}, and give it logits rather than probabilities, or call lossscale.cure(model, x, y)."
    else:
        remedy = f"It comes from a penalty that {layer.name!r} adds. Compute that in float32."
    return Diagnosis("loss", layer, f"{answer}. No scale can help.\n{remedy}")


def describe_loss_dtype_fault(model: keras.Layer, layer: keras.Layer | None, kind: FaultKind) -> Diagnosis:
    if kind is FaultKind.MIXED_DTYPES:
        answer = "The loss is at fault: it mixes float32 and 16-bit tensors, which TensorFlow rejects."
    else:
        answer = "The loss is at fault: one of its operations does not support 16 bits."
    if layer is None:
        return Diagnosis("loss", None, f"{answer}\n{_CAST_OUTPUTS}.")
    answer += f" The penalty of {_format_location(model, layer)} has 16 bits.\n{_format_remedy(model, layer)}"
    return Diagnosis("loss", layer, answer)


def _describe_backward_fault(model: keras.Layer, layer: keras.Layer | None, detail: str) -> Diagnosis:
    return Diagnosis("backward", layer, f"The backward pass fails in {_format_location(model, layer)}: {detail}")


def describe_nonfinite_reference_gradients(model: keras.Layer, layer: keras.Layer | None, lowest: int) -> Diagnosis:
    detail = (
        f"the gradients are not finite even at the lowest scale, 2**{lowest}. They are not in float32 either.\nThe "
        "policy is not the cause: look there for a root, norm or logarithm at 0, or a `where` with NaN in a branch."
    )
    return _describe_backward_fault(model, layer, detail)


def describe_gradient_overflow(
    model: keras.Layer, layer: keras.Layer | None, is_at_loss: bool, lowest: int, valid_exponent: int | None
) -> Diagnosis:
    detail = f"the gradients are not finite even at the lowest scale, 2**{lowest}."
    if is_at_loss:
        detail += " The loss's gradient is already too large for that layer's output, so check the targets' magnitude."
    if valid_exponent is None:
        return _describe_backward_fault(model, layer, f"{detail}\n{_format_remedy(model, layer)}")
    detail += (
        f"\nThey are finite at 2**{valid_exponent}, so lower the minimum scale:\n"
        f"    lossscale.DynamicLossScale(2**{valid_exponent}, min_scale=2**{valid_exponent - 4})\n"
    )
    return _describe_backward_fault(model, layer, detail + _format_remedy(model, layer, "Or keep"))


def describe_unsupported_gradient(model: keras.Layer, layer: keras.Layer | None) -> Diagnosis:
    detail = f"its gradient works in float32, but does not support 16 bits.\n{_format_remedy(model, layer)}"
    return _describe_backward_fault(model, layer, detail)


def describe_oversized_mean(model: keras.Layer, operation: Operation) -> Diagnosis:
    count = operation.inputs[0].shape.num_elements() // operation.outputs[0].shape.num_elements()
    detail = (
        f"it takes a mean of {count:,} values in float16, where that count is infinite, so the gradient is 0 at every "
        f"scale.\n{_format_remedy(model, operation.layer)}"
    )
    return _describe_backward_fault(model, operation.layer, detail)


def describe_nonlinear_gradient(model: keras.Layer, layer: keras.Layer | None) -> Diagnosis:
    detail = (
        "its gradient is not proportional to the loss scale, in float32 too, so unscaling gives a wrong step.\nLook "
        "for a tf.custom_gradient that adds to, clips or normalizes the incoming gradient. Express such a term in "
        "the loss, and clip with the optimizer's clipnorm or clipvalue."
    )
    return _describe_backward_fault(model, layer, detail)


def describe_missing_scaling(optimizer: Any) -> Diagnosis:
    answer = (
        f"The update is at fault: train_step passes gradients to a {type(optimizer).__name__}, which divides them by "
        "its loss scale, but it never calls that optimizer's scale_loss.\nInside the tape, differentiate\n"
        "    optimizer.scale_loss(loss)"
    )
    return Diagnosis("update", None, answer)


def format_update_fault(fault: UpdateFault, layer_name: str | None) -> str:
    location = "" if layer_name is None else f", first for {layer_name!r}"
    summary = (
        f"The update is at fault: the gradients are finite, and {type(fault.optimizer).__name__}'s arithmetic on them "
        f"is not{location}. No scale can help."
    )
    use_mixed_policy = 'Build the model with the policy "mixed_float16", which keeps the weights in float32'
    epsilon = getattr(fault.optimizer, "epsilon", None)
    largest = fault.largest_gradient
    if fault.nonfinite_slot is not None:
        detail = (
            f"Its {fault.nonfinite_slot!r} was not finite before this batch.\nUse a new optimizer, or a checkpoint."
        )
    elif epsilon == 0:
        detail = "Its epsilon is 0, so a gradient of 0 gives 0/0.\nGive it a positive epsilon."
    elif fault.dtype != "float16":
        detail = (
            f"The gradients reach {largest:.3g}.\n"
            "Check the learning rate, scale the loss down, or give the optimizer a clipvalue."
        )
    elif isinstance(epsilon, float) and epsilon < np.finfo(np.float16).tiny and largest < 256:
        detail = (
            f"The weights are float16, where its epsilon of {epsilon:g} is lost, so a gradient at or near 0 is divided "
            f"by 0.\n{use_mixed_policy}, or give the optimizer epsilon=1e-4."
        )
    else:
        detail = f"The weights are float16, and gradients of {largest:.3g} overflow there.\n{use_mixed_policy}."
    return f"{summary} {detail}"


def describe_scales(model: keras.Layer, ranges: list[ScaleRange]) -> str:
    """Returns the text for a step without a fault, which judges each current scale."""
    lines = []
    problems = []
    for number, scale_range in enumerate(ranges, 1):
        lowest, highest = (round(math.log2(scale)) for scale in (scale_range.lowest, scale_range.highest))
        suffix = f" for loss {number} of the step" if len(ranges) > 1 else ""
        if scale_range.underflowing_layer is None:
            lines.append(f"Scales from 2**{lowest} to 2**{highest} work{suffix}.")
        else:
            lines.append(
                f"Gradients are finite up to the scale 2**{highest}{suffix}, but even there those of "
                f"{_format_location(model, scale_range.underflowing_layer)} lose over 1% to underflow. If it does not "
                "learn, keep it in float32."
            )
        if problem := _format_scale_problem(scale_range, suffix):
            problems.append(problem)
    if problems:
        return "\n".join([f"No layer is at fault on this batch, but the loss scale is. {' '.join(lines)}", *problems])
    return (
        f"No fault on this batch. {' '.join(lines)}\n"
        "If training still fails, diagnose the batch and the weights of a step that was skipped."
    )


def _format_scale_problem(scale_range: ScaleRange, suffix: str) -> str | None:
    current = scale_range.current
    if current is None or scale_range.lowest <= current <= scale_range.highest:
        return None
    if get_scale_limits(scale_range.optimizer).is_dynamic:
        if current > scale_range.highest:
            return None  # It falls by itself, at the cost of a few steps.
        return (
            f"The current scale{suffix}, {current:g}, is too low, so gradients underflow until it has grown. Call\n"
            f"    optimizer.reset_loss_scale({scale_range.lowest:.0f})"
        )
    if step.scales_loss(scale_range.optimizer):
        return f"The optimizer's fixed scale, {current:g}, is outside the range{suffix}. Use a dynamic one."
    return (
        f"The optimizer{suffix} does not scale the loss, so gradients underflow. Wrap it in "
        "lossscale.LossScaleOptimizer."
    )


def describe_missing_reference(error: Exception) -> str:
    return (
        f"\nThe model does not run in float32 ({type(error).__name__}), so only NaN and infinity were checked. "
        "Use self.compute_dtype in its layers rather than a fixed dtype."
    )


def describe_unchecked_update(error: Exception) -> str:
    return f"\nThe optimizer could not be copied ({type(error).__name__}), so its arithmetic was not checked."
