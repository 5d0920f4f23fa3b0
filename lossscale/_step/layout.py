"""Packs gradients into fewer buffers, so that each pass over them takes few operations."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from lossscale import _gradients
from lossscale._gradients import Gradient
from lossscale._step.plan import Packing

SMALL = 1024  # Up to this many elements, launching an operation on a CPU costs more than copying its input.
_MAX_JOINED_SIZE = 2**28  # Elements in one joined buffer, which bounds the memory that joining takes.


def get_dense_size(gradient: Gradient) -> int | None:
    return None if gradient is None or _gradients.is_sparse(gradient) else gradient.shape.num_elements()


class Group(NamedTuple):
    """The gradients that one buffer holds."""

    positions: tuple[int, ...]
    dtype: tf.DType
    scaled: bool  # False where the "gradient" is really the variable's next value, as in float8 layers.


class Layout:
    """The assignment of gradients to buffers. It holds no tensor, so it fits any gradients of the same shapes."""

    def __init__(self, gradients: Sequence[Gradient], packing: Packing, scaled: Sequence[bool]) -> None:
        self.length, self.packing = len(gradients), packing
        self._shapes = [None if get_dense_size(g) is None else tuple(g.shape) for g in gradients]
        positions_by_key, joined_size = defaultdict(list), 0
        for i, gradient in enumerate(gradients):
            if gradient is None:
                continue
            kind: Any = i
            count = get_dense_size(gradient)
            if packing == "stacked" and count is not None and count <= SMALL:
                kind = self._shapes[i]
            elif packing == "joined" and count:
                kind = ("joined", (joined_size := joined_size + count) // _MAX_JOINED_SIZE)
            positions_by_key[kind, gradient.dtype, scaled[i]].append(i)
        self.groups = [Group(tuple(positions), *key[1:]) for key, positions in positions_by_key.items()]
        self.dtypes = list(dict.fromkeys(group.dtype for group in self.groups))

    def pack(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        return [self._join([gradients[i] for i in group.positions]) for group in self.groups]

    def _find_loss_carrier(self, can_join: bool) -> int | None:
        """Returns the index of a joined float32 buffer, in which the loss needs no all-reduce of its own."""
        if not can_join or self.packing != "joined":
            return None
        return next((i for i, g in enumerate(self.groups) if len(g.positions) > 1 and g.dtype == tf.float32), None)

    def pack_with_loss(self, gradients: Sequence[Gradient], loss: tf.Tensor, can_join: bool) -> list[Gradient]:
        """Packs `gradients`, with the scalar `loss` as the last element of a joined buffer, or as the last buffer."""
        carrier = self._find_loss_carrier(can_join)
        members = [[gradients[i] for i in group.positions] for group in self.groups]
        if carrier is None:
            members.append([loss])
        else:
            members[carrier].append(loss)
        return list(map(self._join, members))

    def split_loss(self, buffers: Sequence[Gradient], can_join: bool) -> tuple[list[Gradient], tf.Tensor]:
        """Inverts `pack_with_loss`, into the buffers of `pack` and the loss."""
        carrier, buffers = self._find_loss_carrier(can_join), list(buffers)
        if carrier is None:
            return buffers[:-1], buffers[-1]
        joined = buffers[carrier]
        buffers[carrier] = joined[:-1]
        return buffers, joined[-1]

    def unpack(self, buffers: Sequence[Gradient]) -> list[Gradient]:
        gradients: list[Gradient] = [None] * self.length
        for group, buffer in zip(self.groups, buffers, strict=True):
            for i, member in zip(group.positions, self.split(group, buffer), strict=True):
                gradients[i] = member
        return gradients

    def _join(self, members: list[Gradient]) -> Gradient:
        if len(members) == 1:
            return members[0]
        if self.packing == "stacked":
            return tf.stack(members)
        return tf.concat([m if m.shape.rank == 1 else tf.reshape(m, [-1]) for m in members], 0)

    def split(self, group: Group, buffer: Gradient) -> list[Gradient]:
        if len(group.positions) == 1:
            return [buffer]
        if self.packing == "stacked":
            return tf.unstack(buffer, len(group.positions))
        shapes: list[Any] = [self._shapes[i] for i in group.positions]
        pieces = tf.split(buffer, list(map(math.prod, shapes)))
        return [piece if len(shape) == 1 else tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes)]

    def set_dense_shapes(self, buffers: Sequence[Gradient], variables: Sequence[Any]) -> list[Gradient]:
        """Restores the constant dense shapes that Keras needs, which an all-reduce or a function call loses."""
        return [
            tf.IndexedSlices(b.values, b.indices, tf.constant(list(variables[g.positions[0]].shape), b.indices.dtype))
            if _gradients.is_sparse(b)
            else b
            for g, b in zip(self.groups, buffers, strict=True)
        ]
