"""How a view that is not a strided one gets its values from its parent, and gives them back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._kernels.code import cast
from parallel_device._sharding.blocks import locally
from parallel_device._sharding.fusion import recording
from parallel_device._sharding.fusion.buffers import Buffer, BufferView
from parallel_device._sharding.fusion.ops import Part, WithPart
from parallel_device._sharding.fusion.recording import Order
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut
from parallel_device._sharding.views import StridedView, undoing


@dataclass(frozen=True)
class Derivation:
    """The base of the ways to derive an array from a `view` of its parent's buffer."""

    view: StridedView
    # The derived buffer has its axes in this order, which is theirs in NumPy's memory.
    order: Order = dataclasses.field(default=None, kw_only=True)

    def derive(self, tape: NodeTape, parent: Buffer) -> Buffer:
        """The derived values, given the parent's."""
        values = self._forward(as_tiled(tape, BufferView(parent, self.view)))
        return (values.transpose(self.order) if self.order else values).buffer()

    def write_back(self, tape: NodeTape, own: Buffer, parent: Buffer) -> Buffer:
        """The parent's values, once they have taken in the derived ones."""
        values = Tiled.over(tape, own)
        values = values.transpose(undoing(self.order)) if self.order else values
        new = self._backward(values, lambda: as_tiled(tape, BufferView(parent, self.view))).buffer()
        if self.view == parent.kind.whole:
            return new
        whole = BufferView(new, new.kind.whole)
        return recording.record_write(tape, parent, self.view, cast, [whole])

    def _forward(self, x: Tiled) -> Tiled:
        raise NotImplementedError

    def _backward(self, values: Tiled, old: Callable[[], Tiled]) -> Tiled:
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(Derivation):
    """The view's elements, in row-major order."""

    shape: Shape

    def _forward(self, x: Tiled) -> Any:
        return x.reshape(self.shape)

    def _backward(self, values: Tiled, old: Callable[[], Tiled]) -> Any:
        return values.reshape(self.view.shape)


@dataclass(frozen=True)
class ByRules(Derivation):
    """Any function of the view. `backward` takes the derived values and the view's old ones."""

    forward: Callable[[Tiled], Tiled]
    backward: Callable[[Tiled, Tiled], Tiled]

    def _forward(self, x: Tiled) -> Tiled:
        return self.forward(x)

    def _backward(self, values: Tiled, old: Callable[[], Tiled]) -> Tiled:
        return self.backward(values, old())


@dataclass(frozen=True)
class PartOfEach(Derivation):
    """Part of each element, such as a field. One that is itself an array adds `inner` axes."""

    part: Part
    dtype: DType
    inner: Shape

    def derive(self, tape: NodeTape, parent: Buffer) -> Buffer:
        if self.inner:
            return super().derive(tape, parent)
        whole = BufferView(parent, self.view)
        return recording.record_map(tape, self.part, [whole], self.view.shape, self.dtype).buffer

    def write_back(self, tape: NodeTape, own: Buffer, parent: Buffer) -> Buffer:
        if self.inner:
            return super().write_back(tape, own, parent)
        operands = BufferView(own, own.kind.whole), BufferView(parent, self.view)
        return recording.record_write(tape, parent, self.view, WithPart(self.part), operands)

    def _forward(self, x: Tiled) -> Tiled:
        return Tiled(locally(self.part.read, x), self._tiling_beside(x))

    def _backward(self, values: Tiled, old: Callable[[], Tiled]) -> Tiled:
        values = values.retiled(self._tiling_beside(whole := old()))
        return Tiled(locally(_with_part, whole, self.part, values), whole.tiling)

    def _tiling_beside(self, x: Tiled) -> Any:
        return x.tiling.with_cuts([*x.tiling.cuts, *map(Cut.whole, self.inner)])


def _with_part(block: Array, part: Part, values: Array) -> Array:
    block = block.copy()
    part.of(block)[...] = values
    return block


def as_tiled(tape: NodeTape, x: BufferView, may_be_kept: bool = True) -> Tiled:
    """The present values, for the rules. If its tensor `may_be_kept`, that never changes."""
    with tape.lock:
        buffer, view = x
        tape.check_not_lost(buffer)
        kind, compact = buffer.kind, view.compact()
        is_small = 4 * math.prod(compact.shape) <= math.prod(kind.shape)
        # The rules would give every rank all of one row.
        is_row = any(n > 1 and axis not in view.axes for axis, n in enumerate(kind.shape))
        if (is_small or is_row) and view != kind.whole:
            buffer, view = recording.record_map(tape, cast, [x], view.shape, kind.dtype)
        whole: Any = Tiled.over(tape, buffer, may_be_kept)
    if view == buffer.kind.whole:
        return whole  # type: ignore[no-any-return]
    cut, order, shape = compact.block_slice(
        *(tuple((0, n) for n in own) for own in (kind.shape, compact.shape))
    )
    is_all = whole.size == math.prod(shape) and len(order) == whole.ndim
    part: Any = whole if is_all and min(compact.steps, default=1) > 0 else whole[cut]
    part = part if order == tuple(range(part.ndim)) else part.transpose(order)
    part = part if part.shape == shape else part.reshape(shape)
    return part if shape == view.shape else np.broadcast_to(part, view.shape)  # type: ignore[return-value]
