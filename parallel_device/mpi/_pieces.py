"""Where a datatype's bytes lie, as a few strided views, and copying through those.

The number of pieces does not grow with any count, so NumPy does all the looping.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array

_WIDEST_ITEM = 4096  # A longer run is copied as an axis of bytes.


class Axis(NamedTuple):
    length: int
    stride: int  # In memory.
    step: int  # Among the packed bytes.


class Piece(NamedTuple):
    """Runs of `width` bytes, along `axes` from an offset in memory, or from each of an array."""

    width: int
    offset: Any = 0
    position: Any = 0  # Where each offset's bytes go, once they are packed.
    axes: tuple[Axis, ...] = ()

    @property
    def is_one_run(self) -> bool:
        return not self.axes and type(self.offset) is int

    def repeat(self, length: int, stride: int, step: int) -> Piece:
        width, offset, position, axes = self
        if length == 1:
            return self
        if not axes and stride == step == width:
            return Piece(width * length, offset, position)
        if axes and (stride, step) == (axes[0][0] * axes[0].stride, axes[0][0] * axes[0].step):
            length, stride, step, axes = length * axes[0][0], axes[0].stride, axes[0].step, axes[1:]
        return Piece(width, offset, position, (Axis(length, stride, step), *axes))

    def place(self, offsets: Array, positions: Array) -> Piece:
        """A copy at each offset. Those that are evenly spaced become axes."""
        offsets = np.add.outer(offsets, self.offset).ravel()
        positions = np.add.outer(positions, self.position).ravel()
        piece, starts = self, np.stack([offsets, positions])
        while starts.shape[1] > 1:
            gaps = np.diff(starts)
            changes = (gaps != gaps[:, :1]).any(axis=0)
            length = int(changes.argmax()) + 1 if changes.any() else starts.shape[1]
            if starts.shape[1] % length or np.any(
                np.diff(starts.reshape(2, -1, length)) != gaps[:, :1, None]
            ):
                return piece._replace(offset=starts[0].copy(), position=starts[1].copy())
            piece, starts = piece.repeat(length, *gaps[:, 0].tolist()), starts[:, ::length]
        return piece._replace(offset=int(starts[0, 0]), position=int(starts[1, 0]))

    def run_offsets(self) -> Array:
        offsets = np.atleast_1d(self.offset)
        for axis in self.axes:
            offsets = np.add.outer(offsets, np.arange(axis.length) * axis.stride)
        return offsets.ravel()


def join(pieces: list[Piece], size: int) -> list[Piece]:
    """One run, if the pieces lie in memory as they would be packed, like a record with no gaps."""
    shifts = set()
    for piece in pieces:
        if any(axis.stride != axis.step for axis in piece.axes):
            return pieces
        shifts.update(np.unique(piece.offset - piece.position).tolist())
    return [Piece(size, shifts.pop())] if len(shifts) == 1 else pieces


class _Side(NamedTuple):
    """How to view a piece in memory or among the packed bytes, and the index into that view."""

    shape: tuple[int, ...]
    start: int
    strides: tuple[int, ...]
    where: Any


Plan = tuple[np.dtype[Any], _Side, _Side]


def plan(piece: Piece) -> Plan:
    width, axes = piece.width, piece.axes
    if width > _WIDEST_ITEM:
        width, axes = 1, (*axes, Axis(width, 1, 1))
    shape, strides, steps = zip(*axes, strict=True) if axes else ((), (), ())

    def side(start: Any, gaps: tuple[int, ...]) -> _Side:
        if type(start) is int:
            return _Side(shape, start, gaps, ...)
        first, last = int(start.min()), int(start.max())
        return _Side((last - first + 1, *shape), first, (1, *gaps), start - first)

    dtype = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
    return dtype, side(piece.offset, strides), side(piece.position, steps)


def pack(plans: Sequence[Plan], memory: Array, origin: int, packed: Array) -> None:
    """Copy the planned bytes of `memory` into `packed`. NumPy checks each view's bounds."""
    for dtype, loose, tight in plans:
        source = np.ndarray(loose.shape, dtype, memory, origin + loose.start, loose.strides)
        target = np.ndarray(tight.shape, dtype, packed, tight.start, tight.strides)
        target[tight.where] = source[loose.where]


def unpack(plans: Sequence[Plan], memory: Array, origin: int, packed: Array) -> None:
    for dtype, loose, tight in plans:
        source = np.ndarray(tight.shape, dtype, packed, tight.start, tight.strides)
        target = np.ndarray(loose.shape, dtype, memory, origin + loose.start, loose.strides)
        target[loose.where] = source[tight.where]
