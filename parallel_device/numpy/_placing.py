"""What a split array is made of, and which kind of array a new value becomes."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from parallel_device._base.arrays import Array, Hosted, Shape, Split
from parallel_device._base.running import running
from parallel_device._driver.distributed import Distributed
from parallel_device._sharding.fusion import access, recording
from parallel_device._sharding.fusion.buffers import BufferView
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.placement import NO_DEVICE, Placement, default_placement
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.views import StridedView
from parallel_device.numpy._derivations import as_tiled
from parallel_device.numpy._memory import Memory

_MOST_PEEKED_BYTES = 256 * 1024  # That may take a copy, which a product can do without.
_WIDE = np.dtype(float)
_new = object.__new__


class SplitBase(Distributed, Split):
    """The fields of `SplitArray`. The files here work on these, and that class on those files."""

    __slots__ = (
        "__weakref__",
        "_base",
        "_is_writeable",
        "_memory",
        "_placement",
        "_selection",
        "_view",
    )

    public: ClassVar[type[SplitBase]]
    _placement: Placement
    _base: SplitBase | None
    # If it is `x[mask]` and has yet to be looked at. It then lacks the fields below.
    _selection: Any
    _memory: Memory
    _view: StridedView
    _is_writeable: bool

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._memory.dtype

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return math.prod(self._view.shape)

    def numpy(self) -> Array:
        """A copy of the whole array, on the driver."""
        with tape_of(self).lock:
            return access.read(self._memory.family.tape, view_of(self))


class Bound(Hosted):
    """The base of `BoundArray`, a host array that belongs to a named device."""

    __slots__ = ()

    _own_class: ClassVar[type[Bound]]
    _placement: Placement


OURS = SplitBase, Hosted


def placement_of(x: SplitBase | Hosted) -> Placement:
    return x._placement if isinstance(x, SplitBase | Bound) else NO_DEVICE


def as_host_array(array: Array, placement: Placement) -> Any:
    """A host array that shows the same memory."""
    if not placement.is_named:
        return array.view(Hosted._public)
    x = array.view(Bound._own_class)
    x._placement = placement
    return x


def new_split(tape: NodeTape, values: BufferView, placement: Placement) -> Any:
    """A new split array, which shares no write with any other."""
    x = _new(SplitBase.public)
    x._placement, x._base, x._selection = placement, None, None
    x._memory, x._view, x._is_writeable = Memory(tape, values.buffer), values.view, True
    if values.buffer.kind.nbytes < placement.small_bytes:
        tape.small.add(x._memory.family)
    return x


def new_view(x: SplitBase, view: StridedView, memory: Memory | None = None) -> Any:
    """A split array that shows that view of the memory of `x`, or of one derived from it."""
    other = _new(SplitBase.public)
    other._placement, other._selection = x._placement, None
    other._base = x if x._base is None else x._base
    other._memory, other._view, other._is_writeable = memory or x._memory, view, x._is_writeable
    return other


def freeze(x: SplitBase) -> Any:
    """A split array with the values of `x` as they are now, made without a copy."""
    return new_split(x._memory.family.tape, view_of(x), x._placement)


def adopt_result(array: Any, placement: Placement) -> Any:
    """Make a new result of NumPy's ours, split if it is large. Any other type stays as it is."""
    if type(array) is not np.ndarray:
        return array
    is_worth_splitting = is_large(array.shape, array.dtype, placement)
    return split(array, placement) if is_worth_splitting else as_host_array(array, placement)


def copied(array: Array, placement: Placement) -> Any:
    """A copy of NumPy's array as one of ours, which is split if it is large."""
    if not is_large(array.shape, array.dtype, placement):
        return as_host_array(np.array(array), placement)
    return split(array, placement)


def split(array: Array, placement: Placement) -> Any:
    """Copy NumPy's array to the ranks, however small it is."""
    placement = open_placement(placement)
    placement = placement if placement.is_named else Placement.on(placement.device)
    tape = NodeTape.of(placement.engine)
    return new_split(tape, recording.place(tape, array), placement)


def from_tiled(tiled: Tiled, placement: Placement, is_private: bool = False) -> Any:
    buffer = tiled.buffer(is_private)
    return new_split(NodeTape.of(tiled.engine), BufferView(buffer, buffer.kind.whole), placement)


def is_large(shape: Shape, dtype: np.dtype[Any], placement: Placement) -> bool:
    """Whether a new array belongs on the ranks. None does once its device is closed."""
    is_large = math.prod(shape) * dtype.itemsize >= placement.min_bytes and _can_split(shape, dtype)
    return is_large and not placement.is_closed


def stays_split(shape: Shape, dtype: np.dtype[Any], placement: Placement) -> bool:
    """Whether a result of split arrays stays on the ranks, as the mask of a large array does."""
    return is_large(shape, dtype if dtype.itemsize >= 8 or dtype.hasobject else _WIDE, placement)


def open_placement(placement: Placement) -> Placement:
    """That placement or, if a small array has outlived its device, the default one."""
    return default_placement() if placement.is_closed else placement


def tape_of(x: SplitBase) -> NodeTape:
    return x._memory.family.tape.for_caller()


def view_of(x: SplitBase) -> BufferView:
    return BufferView(x._memory.buffer(), x._view)


def snapshot(x: SplitBase, may_be_kept: bool = True) -> Tiled:
    """The present values, on which each call finishes at once."""
    tiled = lazy_snapshot(x, may_be_kept)
    return Tiled(tiled.tensor, tiled.tiling)


def lazy_snapshot(x: SplitBase, may_be_kept: bool = True) -> Tiled:
    """The present values, on which rules record what they can."""
    with (tape := tape_of(x)).lock:
        return as_tiled(tape, view_of(x), may_be_kept)


def is_split(x: object) -> bool:
    return isinstance(x, SplitBase)


def is_selection(x: object) -> bool:
    """Whether it is still only a formula."""
    selection = x._selection if isinstance(x, SplitBase) else None
    return selection is not None and selection.formula is not None


def is_at_hand(x: SplitBase) -> bool:
    """Whether its values can be had without a step."""
    return access.is_at_hand(tape_of(x), x._memory.buffer())


def small_value(x: SplitBase) -> Any:
    """The values of a split array, to be read at once, if it is small and that takes no step."""
    nbytes = math.prod(x._view.shape) * x._memory.dtype.itemsize
    if nbytes >= x._placement.min_bytes or nbytes > _MOST_PEEKED_BYTES:
        return None
    with (tape := tape_of(x)).lock:
        return access.peek(tape, view_of(x))


def _can_split(shape: Shape, dtype: np.dtype[Any]) -> bool:
    return bool(shape) and not dtype.hasobject and dtype.itemsize > 0 and running.context is None
