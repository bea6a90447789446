"""What a split array and all its views share.

Most views are strided views of one buffer. The others, such as reshapes and `.real`, have a memory
of their own, derived from their parent's. Whichever was written last is copied to the rest only
when those are used.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import DType
from parallel_device._sharding.fusion import access, recording
from parallel_device._sharding.fusion.buffers import Buffer, BufferView, State
from parallel_device._sharding.fusion.ops import Part
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.placement import NO_DEVICE
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import NEW, StridedView, row_major_strides, undoing
from parallel_device.numpy._addresses import Addresses
from parallel_device.numpy._derivations import Derivation, PartOfEach, Reshape

# After this many small parts of a form are read with no write between, all of it is derived.
_MOST_NARROWED = 16
_ALL = Part()


class _Form:
    """The values in one shape and dtype, as they were after some number of writes."""

    parent: _Form | None = None
    derivation: Derivation
    writes = 0
    buffer: Any = None
    narrowed = 0, 0  # After which write small parts of it were derived, and how many.

    def hold(self, buffer: Buffer, writes: int) -> None:
        self.buffer, self.claim, self.writes = buffer, buffer.claim(), writes


class _Family:
    """The forms of one array: on which tape they are, how often written, and through which last."""

    _holders: weakref.WeakSet[_Form] | None = None  # The derived forms that have a buffer.

    def __init__(self, tape: NodeTape, root: _Form) -> None:
        self.tape, self.root, self.latest, self.writes = tape, root, root, 0

    def replace(self, form: _Form, buffer: Buffer) -> None:
        """Give one form new values. The others are then out of date."""
        form.buffer, form.claim, writes = buffer, buffer.claim(), self.writes + 1
        form.writes, self.writes, self.latest = writes, writes, form
        if self._holders:
            needed = [form]  # The write has yet to be merged with the old values of these.
            while (parent := needed[-1].parent) is not None:
                needed.append(parent)
            for stale in set(self._holders).difference(needed):
                stale.buffer = stale.claim = None
                self._holders.discard(stale)

    def catch_up(self, form: _Form) -> None:
        """Copy the latest values up to the root, and from there down to this form."""
        if self.is_current(form):
            return
        while (parent := (latest := self.latest).parent) is not None:
            self.tape.check_not_lost(latest.buffer)
            buffer = latest.derivation.write_back(self.tape, latest.buffer, parent.buffer)
            parent.hold(buffer, self.writes)
            self.latest = parent
        stale = []
        while not self.is_current(form) and form.parent is not None:
            stale.append((form, form.parent))
            form = form.parent
        for child, parent in reversed(stale):
            child.hold(child.derivation.derive(self.tape, parent.buffer), self.writes)
            if self._holders is None:
                self._holders = weakref.WeakSet()
            self._holders.add(child)

    def is_current(self, form: _Form) -> bool:
        """Whether the form has the latest values. A derived one that was lost has not."""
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

    __slots__ = ("_addresses", "_form", "_parent", "dtype", "family", "shape")

    def __init__(self, tape: NodeTape, buffer: Buffer) -> None:
        self._form = form = _Form()
        form.buffer, form.claim = buffer, buffer.claim()
        self.family = _Family(tape, form)
        self.shape, self.dtype = buffer.kind.shape, buffer.kind.dtype
        self._parent: Memory | None = None
        self._addresses: Addresses | None = None  # Only a derived one is not row-major.

    @property
    def addresses(self) -> Addresses:
        """Where NumPy would have its elements."""
        if self._addresses is not None:
            return self._addresses
        strides = tuple([n * self.dtype.itemsize for n in row_major_strides(self.shape)])
        return Addresses(0, self.shape, strides)

    def derived(self, derivation: Derivation, wanted: Addresses, dtype: DType) -> MemoryView:
        """A memory and view for those addresses: an older form's, if it will do, or a new one."""
        if found := self.find(wanted, lambda own: _are_identical(own, dtype)):
            return found
        memory = self
        if type(derivation) is Reshape:
            memory, view = self._source_for_reshape(derivation.view)
            derivation = dataclasses.replace(derivation, view=view)
        order = recording.order_of(wanted.shape, wanted.strides)
        if order is None or type(derivation) is PartOfEach:  # That follows its parent's order.
            return memory._child(derivation, wanted, dtype), StridedView.whole(wanted.shape)
        derivation = dataclasses.replace(derivation, order=order)
        child = memory._child(derivation, wanted.transposed(order), dtype)
        return child, StridedView.whole(child.shape).transposed(undoing(order))

    def find(self, wanted: Addresses, fits: Callable[[DType], bool]) -> MemoryView | None:
        """A view of those addresses, in the oldest form whose dtype `fits` that has one."""
        for memory in self._lineage():
            if fits(memory.dtype) and (view := memory.addresses.view_showing(wanted)):
                return memory, view
        return None

    def narrowed(self, view: StridedView) -> MemoryView:
        """The same elements, in a way that does not need a large form to be derived for a few."""
        if self._parent is None or not 0 < 4 * math.prod(view.shape) <= math.prod(self.shape):
            return self, view
        form, wanted = self._form, self.addresses.through(view)
        if self.family.is_current(form) or view != view.compact():
            return self, view
        if found := self._parent.find(wanted, lambda own: _are_identical(own, self.dtype)):
            return found
        count = form.narrowed[1] if form.narrowed[0] == self.family.writes else 0
        if count >= _MOST_NARROWED:
            return self, view
        form.narrowed = self.family.writes, count + 1
        if type(form.derivation) is PartOfEach:
            return self._narrowed_part(self._parent, form.derivation, view)
        run = wanted.flattened()
        if run and (found := self._parent.find(run, lambda own: _are_identical(own, self.dtype))):
            return found[0].derived(Reshape(found[1], view.shape), wanted, self.dtype)
        return self, view

    def source_of(self, place: tuple[int, ...]) -> tuple[Memory, tuple[int, ...], Part]:
        """Where to find one element without deriving a form: as which part of which element."""
        memory, part = self, _ALL
        while memory._parent is not None and not self.family.is_current(memory._form):
            view = (derivation := memory._form.derivation).view
            if derivation.order:
                break
            if type(derivation) is PartOfEach:
                place, inner = place[: len(view.shape)], place[len(view.shape) :]
                part = derivation.part.then("index", (..., *inner)) + part
            elif type(derivation) is Reshape:
                number = np.ravel_multi_index(place, memory.shape)
                place = tuple(map(int, np.unravel_index(number, view.shape)))
            else:
                break
            memory, place = memory._parent, view.place_of(place)
        return memory, place, part

    def strides_of(self, view: StridedView) -> tuple[int, ...]:
        return view.strides(self.addresses.strides)

    def is_shared_with(self, other: Memory) -> bool:
        return self.family is other.family

    def is_all(self, view: StridedView) -> bool:
        """Whether a write to it leaves none of the old values, in any view."""
        return self._form.parent is None and view == self._form.buffer.kind.whole

    def tiling_of(self, view: StridedView) -> Tiling | None:
        """The view's tiling, if that is known without a look at the values, which may be lost."""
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
        """Record a write of `fn(*operands)` to the view. The caller holds the tape's lock."""
        tape, old = self.family.tape, self._form.buffer if self.is_all(view) else self.buffer()
        self.family.replace(self._form, recording.record_write(tape, old, view, fn, operands))
        tape.ends_in_write = True

    def replace(self, buffer: Buffer) -> None:
        self.family.replace(self._form, buffer)

    def _lineage(self) -> list[Memory]:
        """From the root down to this one."""
        return [self] if self._parent is None else [*self._parent._lineage(), self]

    def _child(self, derivation: Derivation, addresses: Addresses, dtype: DType) -> Memory:
        form, child = _Form(), object.__new__(Memory)
        form.parent, form.derivation, form.writes = self._form, derivation, -1
        child._form, child._parent, child.family = form, self, self.family
        child._addresses, child.shape, child.dtype = addresses, addresses.shape, dtype
        return child

    def _source_for_reshape(self, view: StridedView) -> MemoryView:
        """The view's elements in the same order, as near to the root as they can be found."""
        if self._parent is None:
            return self, view
        own = self._form.derivation
        if type(own) is Reshape and not own.order and view == StridedView.whole(self.shape):
            return self._parent, own.view
        if run := self.addresses.through(view).flattened():
            for memory in self._lineage()[:-2]:
                flat = _are_identical(memory.dtype, self.dtype) and memory.addresses.flattened()
                if flat and (part := flat.view_showing(run)):
                    if len(memory.shape) > 1:
                        whole = Reshape(StridedView.whole(memory.shape), flat.shape)
                        memory = memory._child(whole, flat, self.dtype)
                    return memory, part
        return self, view

    def _narrowed_part(self, parent: Memory, own: PartOfEach, view: StridedView) -> MemoryView:
        """The same part, of only the elements that the view touches."""
        outer, runs = len(own.view.shape), {run[0]: run for run in view.runs}
        starts = view.starts[:outer] + (0,) * len(own.inner)
        touched = [runs.get(axis, (axis, 1, 1)) for axis in range(outer)]
        inner = StridedView.whole(self.shape).runs[outer:]
        addresses = self.addresses.through(StridedView.of(starts, touched + inner))
        parent, source = parent.narrowed(own.view.through(StridedView.of(starts[:outer], touched)))
        child = parent._child(dataclasses.replace(own, view=source), addresses, self.dtype)
        steps = tuple(1 if NEW < axis < outer else step for axis, step, _ in view.runs)
        return child, view._replace(starts=(0,) * outer + view.starts[outer:], steps=steps)


MemoryView = tuple[Memory, StridedView]


def _are_identical(a: DType, b: DType) -> bool:
    """Whether two dtypes are equal even in their metadata, alignment and type of scalar."""
    return a is b or (a == b and a.metadata == b.metadata and repr(a) == repr(b))
