"""What an array and all its views share.

Most views are windows on one storage. The others, such as reshapes and `.real`, get a storage of
their own, derived from their parent's, and whichever was written last is copied to the rest only
when those are used.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._fusion import access, recording
from parallel_device._fusion.statements import Origin, Statement, Storage, View
from parallel_device._fusion.tape import Tape
from parallel_device._fusion.window import Window, row_major_strides
from parallel_device._kernels.code import cast
from parallel_device._rank.handles import record_of
from parallel_device._sharding.homes import NO_DEVICE
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling


class Derivation(NamedTuple):
    window: Window  # On the parent.
    forward: Callable[[Tiled], Tiled]
    # The window's values, from the derived ones and its old ones. None for a reshape.
    backward: Callable[[Tiled, Tiled], Tiled] | None = None


class _Form:
    """The values in one shape and dtype, as they were after some number of writes."""

    __slots__ = ("__weakref__", "derivation", "dtype", "shape", "storage", "writes")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], derivation: Any) -> None:
        self.shape, self.dtype = shape, dtype
        self.derivation: Derivation = derivation
        self.storage: Any = None
        self.writes = -1

    def hold(self, storage: Storage | None) -> None:
        old, self.storage = self.storage, storage
        if storage is not None:
            storage.holder = weakref.ref(self)
        if old is not None:
            old.abandon()

    def assign(
        self, tape: Tape, window: Window, fn: Callable[..., Any], operands: Sequence[Any]
    ) -> None:
        """To write to all of it is to make a new array, which can fuse with what follows."""
        shape, order = window.shape, window.memory_order()
        window = window if order is None else window.transposed(order)
        if window == Window.whole(self.shape):
            tiling = self.storage and self.storage.tiling
            self.hold(recording.make(tape, fn, operands, shape, self.dtype, order, tiling)[0])
        else:
            fitted = recording.fitted(tape, operands, shape, order)
            tape.record(Statement(fn, fitted, window.shape, self.storage, Origin.here(), window))


class _History:
    """How often the values have been written, through which form last, and on which device."""

    __slots__ = ("__weakref__", "last", "tape", "writes")

    def __init__(self, tape: Tape, lineage: tuple[_Form, ...]) -> None:
        self.tape, self.writes, self.last = tape, 0, lineage

    def leave(self, finishes_work: bool) -> None:
        """Move the values to the threads that serve when no device is named."""
        root, tape = Memory(self.last[:1], self), self.tape
        if tape.engine is NO_DEVICE.engine or (
            not finishes_work and self.last[-1].storage.written_in
        ):
            return
        with tape.lock:
            storage = root.storage()
            values = access.read(tape, View(storage, storage.whole))
            self.tape = Tape.of(NO_DEVICE.engine)
            root.replace(recording.place(self.tape, values).storage)


class Memory:
    __slots__ = ("_form", "_history", "_lineage", "dtype", "strides")

    def __init__(self, lineage: tuple[_Form, ...], history: _History, strides: Any = None) -> None:
        self._lineage, self._form, self._history = lineage, lineage[-1], history
        self.dtype = self._form.dtype
        self.strides: tuple[int, ...] | None = strides  # In bytes, unless it is row-major.

    @property
    def tape(self) -> Tape:
        return self._history.tape

    @staticmethod
    def of(tape: Tape, storage: Storage, is_small: bool) -> Memory:
        form = _Form(storage.shape, storage.dtype, None)
        form.hold(storage)
        form.writes = 0
        history = _History(tape, (form,))
        if is_small:
            tape.small.add(history)
        return Memory((form,), history)

    def derived(
        self, derivation: Derivation, shape: Shape, dtype: np.dtype[Any], strides: Any
    ) -> Memory:
        lineage, form = self._lineage, self._form
        is_reshape = form.derivation and _is_reshape(form.derivation)
        if is_reshape and _is_reshape(derivation) and derivation.window == Window.whole(form.shape):
            lineage, derivation = lineage[:-1], derivation._replace(window=form.derivation.window)
        return Memory((*lineage, _Form(shape, dtype, derivation)), self._history, strides)

    def strides_of(self, window: Window) -> tuple[int, ...]:
        elements = row_major_strides(self._form.shape)
        return window.strides(self.strides or [n * self.dtype.itemsize for n in elements])

    def is_shared_with(self, other: Memory) -> bool:
        return self._history is other._history

    def is_all(self, window: Window) -> bool:
        """Whether a write to it leaves none of the old values, in any view."""
        return len(self._lineage) == 1 and window == Window.whole(self._form.shape)

    def tiling_of(self, window: Window) -> Tiling | None:
        """If that is known without a look at the values, which may be lost."""
        return self._form.storage.tiling if self.is_all(window) and self._form.storage else None

    def storage(self) -> Storage:
        if self._form.writes != self._history.writes:
            with self.tape.lock:
                self._catch_up()
        storage: Storage = self._form.storage
        return storage

    def assign(self, window: Window, fn: Callable[..., Any], operands: Sequence[Any]) -> None:
        """The caller holds the tape's lock."""
        if self.is_all(window):
            self._form.assign(self.tape, window, fn, operands)  # The old values may even be lost.
            self.will_change()
        else:
            self.storage()
            self.will_change()
            self._form.assign(self.tape, window, fn, operands)
        self.tape.note_write()

    def replace(self, storage: Storage) -> None:
        self.will_change()
        self._form.hold(storage)

    def will_change(self) -> None:
        """Call it just after `storage`. The other forms are then out of date."""
        history, form = self._history, self._form
        form.writes, history.writes, history.last = *[history.writes + 1] * 2, self._lineage
        if form.derivation and _is_reshape(form.derivation):
            parent = self._lineage[-2]
            if form.derivation.window == Window.whole(parent.shape):
                parent.hold(None)

    def _catch_up(self) -> None:
        tape, history = self.tape, self._history
        for parent, child in reversed(list(itertools.pairwise(history.last))):
            if parent.writes != history.writes:
                window, _, backward = child.derivation
                values = lend(tape, View(child.storage, child.storage.whole))
                if backward is None:
                    values = values.reshape(window.shape)
                else:
                    values = backward(values, lend(tape, View(parent.storage, window)))
                storage = recording.storage_of(values, is_private=False)
                if window == Window.whole(parent.shape):
                    parent.hold(storage)
                else:
                    parent.assign(tape, window, cast, [View(storage, storage.whole)])
                    storage.abandon()
                parent.writes = history.writes
        for parent, child in itertools.pairwise(self._lineage):
            if child.writes != history.writes:
                window, forward, _ = child.derivation
                values = forward(lend(tape, View(parent.storage, window)))
                child.hold(recording.storage_of(values, is_private=False))
                child.writes = history.writes


def lend(tape: Tape, view: View, may_be_kept: bool = True) -> Tiled:
    """The view's present values, for the rules. If they `may_be_kept`, they never change."""
    with tape.lock:
        storage, window = view
        compact = window.compact()
        is_small = 4 * math.prod(compact.shape) <= math.prod(storage.shape)
        # The rules would give every rank all of one row.
        is_row = any(n > 1 and axis not in window.axes for axis, n in enumerate(storage.shape))
        if (is_small or is_row) and window != storage.whole:
            copy = recording.make(tape, cast, [view], window.shape, storage.dtype)
            storage, window, compact = copy.storage, copy.window, copy.window
        tape.finish(storage)
        assert storage.tensor is not None and storage.tiling is not None
        record_of(storage.tensor).wait()
        storage.is_private &= not may_be_kept
    x: Any = Tiled(storage.tensor, storage.tiling)
    if window != storage.whole:
        boxes = (tuple((0, n) for n in shape) for shape in (storage.shape, compact.shape))
        cut, order, shape = compact.lens(*boxes)
        is_all = (
            x.size == math.prod(shape)
            and len(order) == x.ndim
            and min(compact.steps, default=1) > 0
        )
        x = x if is_all else x[cut]
        x = x if order == tuple(range(x.ndim)) else x.transpose(order)
        x = x if x.shape == shape else x.reshape(shape)
        x = x if shape == window.shape else np.broadcast_to(x, window.shape)
    tiled: Tiled = x
    return tiled


def _is_reshape(derivation: Derivation) -> bool:
    return derivation.backward is None
