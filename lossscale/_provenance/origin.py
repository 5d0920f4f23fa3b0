"""What is known of a tensor's relation to the loss scale, and how operations propagate it. All are pure functions."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from lossscale._recording import Recording

ADDITIVE_TYPES = frozenset({"Add", "AddV2", "AddN", "Sub", "Pack", "ConcatV2", "AssignAddVariableOp"})
_DIVISION_TYPES = frozenset({"RealDiv", "Div", "DivNoNan"})
_PRODUCT_TYPES = frozenset({"Mul", "MulNoNan"})
_REDUCTION_TYPES = frozenset({"Sum", "Mean", "Max", "Min", "L2Loss", "EuclideanNorm"})
_CONSTANT_TYPES = frozenset({"ZerosLike", "OnesLike", "_EagerConst"})
_CALL_TYPES = ("__inference", "__forward", "PartitionedCall", "StatefulPartitionedCall", "If", "While", "Stateless")


class Scaling(enum.Enum):
    UNKNOWN = enum.auto()
    NOT_SCALED = enum.auto()  # A gradient of a loss that was never scaled.
    SCALED = enum.auto()
    UNSCALED_BY_TAPE = enum.auto()  # A result of `LossScaleGradientTape.gradient`.
    UNSCALED = enum.auto()  # A result of `unscale`, or of a division by the scale.
    MIXED = enum.auto()  # A sum of scaled and unscaled terms, or scaled twice.
    SCALED_LOSS = enum.auto()
    SCALE = enum.auto()  # The scale itself, or its product with an unmarked tensor.
    INVERSE_SCALE = enum.auto()


_FACTORS = (Scaling.SCALE, Scaling.INVERSE_SCALE)
_SCALED_KINDS = {Scaling.SCALED, Scaling.SCALED_LOSS}
_PRECEDENCE = list(Scaling)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The provenance of one tensor.

    Attributes:
        scaling: its relation to the scale.
        scales: for each `LossScale` that it carries, the values that were used, or none if they are unknown.
        losses: the unscaled losses that it derives from.
        overflow_flags: the overflows that `unscale` saw in it, which later edits may hide.
        finite_flags: the `finite` of the scaling tapes that it derives from, which return zeros for an overflow.
        recordings: the forward passes that it derives from.
        is_complete: False if it passed through a variable, a function or NumPy, so that terms may be unknown.
        is_reduction: whether it is a statistic such as a norm, which only serves as a factor of other gradients.
        serial: for an eager backward pass, the serial of its first gradient.
    """

    scaling: Scaling = Scaling.UNKNOWN
    scales: Mapping[Any, tuple[tf.Tensor, ...]] = dataclasses.field(default_factory=dict)
    losses: tuple[tf.Tensor, ...] = ()
    overflow_flags: tuple[tf.Tensor, ...] = ()
    finite_flags: tuple[tf.Tensor, ...] = ()
    recordings: tuple[Recording, ...] = ()
    is_complete: bool = True
    is_reduction: bool = False
    serial: int = 0

    def replace(self, **changes: Any) -> "Origin":
        return dataclasses.replace(self, **changes)

    def drop_tensors(self) -> "Origin":
        """Returns what still holds in another function or call."""
        scales = dict.fromkeys(self.scales, ())
        return Origin(self.scaling, scales, is_complete=False)

    def is_scaled_by(self, loss_scale: Any) -> bool:
        return loss_scale in self.scales and (self.scaling in _SCALED_KINDS or self.scaling is Scaling.SCALE)


UNKNOWN = Origin(is_complete=False)


def carries_origin(tensor: Any) -> bool:
    """Returns False for indices, shapes and predicates, whose values do not follow the scale."""
    return isinstance(tensor, tf.Tensor) and not (tensor.dtype.is_integer or tensor.dtype.is_bool)


def propagate_origin(op_type: str, inputs: Sequence[Origin | None]) -> Origin | None:
    """Returns the origin of the outputs of an operation, given that of each input, or None where there is none."""
    known = join_unique([origin] for origin in inputs if origin is not None)
    if not known or op_type in _CONSTANT_TYPES:
        return None
    origin = _apply_factor(op_type, inputs) or merge_origins(known, op_type in ADDITIVE_TYPES)
    if op_type in _REDUCTION_TYPES and not origin.is_reduction:
        return origin.replace(is_reduction=True)
    if op_type.startswith(_CALL_TYPES):
        return origin.replace(is_complete=False)
    return origin


def merge_origins(origins: Sequence[Origin], is_sum: bool) -> Origin:
    """Returns the origin of a tensor that is computed from tensors with `origins`, by a sum or otherwise."""
    terms = [origin for origin in origins if origin.scaling is not Scaling.UNKNOWN] or list(origins)
    terms = [origin for origin in terms if origin.scaling not in _FACTORS] or terms
    if not is_sum:
        terms = [origin for origin in terms if not origin.is_reduction] or terms
    is_complete = all(origin.is_complete for origin in (origins if is_sum else terms))
    if len(terms) == 1:
        return terms[0] if terms[0].is_complete == is_complete else terms[0].replace(is_complete=is_complete)
    kinds = {origin.scaling for origin in terms}
    scaling = max(kinds, key=_PRECEDENCE.index)
    if Scaling.MIXED in kinds:
        scaling = Scaling.MIXED
    elif kinds & _SCALED_KINDS and kinds - _SCALED_KINDS:
        scaling = Scaling.MIXED if is_sum else Scaling.UNKNOWN
    keys = join_unique(origin.scales for origin in terms)
    return Origin(
        scaling,
        {key: join_unique(origin.scales.get(key, ()) for origin in terms) for key in keys},
        join_unique(origin.losses for origin in terms),
        join_unique(origin.overflow_flags for origin in terms),
        join_unique(origin.finite_flags for origin in terms),
        join_unique(origin.recordings for origin in terms),
        is_complete and scaling is not Scaling.UNKNOWN,
        all(origin.is_reduction for origin in terms),
    )


def _apply_factor(op_type: str, inputs: Sequence[Origin | None]) -> Origin | None:
    """Returns the origin of a product with the scale or of a quotient by it, and None for other operations."""
    if op_type in ("Reciprocal", "Inv"):
        operand, factor = None, inputs[0]
    elif op_type in _DIVISION_TYPES or (op_type in _PRODUCT_TYPES and _is_factor(inputs[1])):
        operand, factor = inputs
    elif op_type in _PRODUCT_TYPES:
        factor, operand = inputs
    else:
        return None
    if factor is None or not _is_factor(factor):
        return None
    multiplies = (factor.scaling is Scaling.SCALE) == (op_type in _PRODUCT_TYPES)
    if operand is None or operand.scaling is Scaling.UNKNOWN:
        scaling = Scaling.SCALE if multiplies else Scaling.INVERSE_SCALE
        return factor.replace(scaling=scaling)
    if operand.scaling is Scaling.MIXED:
        return operand
    if not multiplies or operand.scaling is Scaling.INVERSE_SCALE:
        return operand.replace(scaling=Scaling.UNSCALED, scales={})
    return operand.replace(scaling=Scaling.SCALED, scales=factor.scales)


def _is_factor(origin: Origin | None) -> bool:
    return origin is not None and origin.scaling in _FACTORS and not origin.is_reduction


def join_unique(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    """Concatenates `groups` without repeating an object. Tensors cannot be compared or hashed."""
    return tuple({id(item): item for group in groups for item in group}.values())
