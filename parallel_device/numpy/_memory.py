"""What a split array and all its views share.

Most views are strided views of one buffer. The others, such as reshapes and `.real`, have a memory
of their own, derived from their parent's. Whichever was written last is copied to the rest only
when those are used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import DType, Shape
from parallel_device._kernels.code import cast
from parallel_device._sharding.fusion import access, recording
from parallel_device._sharding.fusion.buffers import Buffer, BufferView, State
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.placement import NO_DEVICE
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import StridedView, row_major_strides


class Derivation(NamedTuple):
    view: StridedView  # Of the parent.
    forward: Callable[[Tiled], Tiled]
    # The view's values, from the derived ones and its old ones. None for a reshape.
    backward: Callable[[Tiled, Tiled], Tiled] | None = None


class _Form:
    """The values in one shape and dtype, as they were after some number of writes."""

    parent: _Form | None = None
    derivation: Derivation
    writes = 0
    buffer: Any = None

    def hold(self, buffer: Buffer, writes: int) -> None:
        self.buffer, self.claim, self.writes = buffer, buffer.claim(), writes


class _Family:
    """The forms of one array: on which tape they are, how often written, and through which last."""

    def __init__(self, tape: NodeTape, root: _Form) -> None:
        self.tape, self.root, self.latest, self.writes = tape, root, root, 0

    def replace(self, form: _Form, buffer: Buffer) -> None:
        """Give one form new values. The others are then out of date."""
        form.buffer, form.claim, writes = buffer, buffer.claim(), self.writes + 1
        form.writes, self.writes, self.latest = writes, writes, form

    def catch_up(self, form: _Form) -> None:
        """Copy the latest values up to the root, and from there down to this form."""
        if self._is_current(form):
            return
        tape = self.tape
        while (parent := self.latest.parent) is not None:
            (view, _, backward), buffer = self.latest.derivation, self.latest.buffer
            values = as_tiled(tape, BufferView(buffer, buffer.kind.whole))
            if backward is None:
                values = values.reshape(view.shape)
            else:
                values = backward(values, as_tiled(tape, BufferView(parent.buffer, view)))
            buffer = values.buffer()
            if view != parent.buffer.kind.whole:
                whole = BufferView(buffer, buffer.kind.whole)
                buffer = recording.record_write(tape, parent.buffer, view, cast, [whole])
            parent.hold(buffer, self.writes)
            self.latest = parent
        stale = []
        while not self._is_current(form) and form.parent is not None:
            stale.append((form, form.parent))
            form = form.parent
        for child, parent in reversed(stale):
            view, forward, _ = child.derivation
            values = forward(as_tiled(tape, BufferView(parent.buffer, view)))
            child.hold(values.buffer(), self.writes)

    def _is_current(self, form: _Form) -> bool:
        """A form that was only derived, and then lost, can be derived again."""
        is_intact = form is self.latest or (form.buffer and form.buffer.state is not State.LOST)
        return form.writes == self.writes and bool(is_intact)

    def leave(self, finishes_work: bool) -> None:
        """Move the values to the threads that serve when no device is named."""
        tape, is_ready = self.tape, self.latest.buffer.state is State.READY
        if tape.engine is not NO_DEVICE.engine and (finishes_work or is_ready):
            with tape.lock:
                self.catch_up(self.root)
                values = access.read(
                    tape, BufferView(self.root.buffer, self.root.buffer.kind.whole)
                )
                self.tape = NodeTape.of(NO_DEVICE.engine)
                self.replace(self.root, recording.place(self.tape, values).buffer)


class Memory:
    """One form of an array, which its strided views share."""

    __slots__ = ("_form", "dtype", "family", "shape", "strides")

    def __init__(self, tape: NodeTape, buffer: Buffer) -> None:
        self._form = form = _Form()
        form.buffer, form.claim = buffer, buffer.claim()
        self.family, self.shape, self.dtype = (
            _Family(tape, form),
            buffer.kind.shape,
            buffer.kind.dtype,
        )
        self.strides: tuple[int, ...] | None = None  # In bytes, unless it is row-major.

    def derived(self, derivation: Derivation, shape: Shape, dtype: DType, strides: Any) -> Memory:
        parent, form = self._form, _Form()
        is_whole = derivation.view == StridedView.whole(self.shape)
        if (
            parent.parent
            and _is_reshape(parent.derivation)
            and _is_reshape(derivation)
            and is_whole
        ):
            parent, derivation = parent.parent, derivation._replace(view=parent.derivation.view)
        form.parent, form.derivation, form.writes = parent, derivation, -1
        child = object.__new__(Memory)
        child._form, child.family = form, self.family
        child.shape, child.dtype, child.strides = shape, dtype, strides
        return child

    def strides_of(self, view: StridedView) -> tuple[int, ...]:
        elements = row_major_strides(self.shape)
        return view.strides(self.strides or [n * self.dtype.itemsize for n in elements])

    def is_shared_with(self, other: Memory) -> bool:
        return self.family is other.family

    def is_all(self, view: StridedView) -> bool:
        """Whether a write to it leaves none of the old values, in any view."""
        return self._form.parent is None and view == self._form.buffer.kind.whole

    def tiling_of(self, view: StridedView) -> Tiling | None:
        """If that is known without a look at the values, which may be lost."""
        return self._form.buffer.kind.tiling if self.is_all(view) else None

    def buffer(self) -> Buffer:
        """The present values."""
        if self._form.parent is not None or self._form.writes != self.family.writes:
            with self.family.tape.lock:
                self.family.catch_up(self._form)
        return self._form.buffer  # type: ignore[no-any-return]

    def buffer_to_write(self) -> Buffer:
        """The present values, which the driver may change. The other forms are then out of date."""
        self.replace(buffer := self.buffer())
        return buffer

    def assign(self, view: StridedView, fn: Callable[..., Any], operands: Sequence[Any]) -> None:
        """The caller holds the tape's lock. A write to all of it needs no old values."""
        tape, old = self.family.tape, self._form.buffer if self.is_all(view) else self.buffer()
        self.family.replace(self._form, recording.record_write(tape, old, view, fn, operands))
        tape.ends_in_write = True

    def replace(self, buffer: Buffer) -> None:
        self.family.replace(self._form, buffer)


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


def _is_reshape(derivation: Derivation) -> bool:
    return derivation.backward is None
