"""Reading a buffer from the driver, and writing a little of it, with no step where possible."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, has_gaps, writable
from parallel_device._base.boxes import Box, slices_of
from parallel_device._base.nests import Sealed
from parallel_device._rank.commands import CopyOff
from parallel_device._rank.context import current
from parallel_device._rank.handles import record_of
from parallel_device._sharding.fusion.buffers import Buffer, BufferView, State
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import NEW, BlockSlice, StridedView, row_major_strides, undoing

# Where reading takes a step, one element brings this many bytes of the rows around it.
_CACHED_BYTES = 256 * 1024


def blocks_in_reach(tape: NodeTape, buffer: Buffer) -> Sequence[Array] | None:
    """The ranks' own arrays, if they are up to date and the driver may use them."""
    if buffer.tensor is None:
        return None
    record = record_of(buffer.tensor)
    is_open = record.generation == tape.engine.stepless_generation
    return record.parts if is_open else None


def is_at_hand(tape: NodeTape, buffer: Buffer) -> bool:
    """Whether reading it takes no step."""
    return blocks_in_reach(tape, buffer) is not None or _cached_whole(buffer) is not None


def pieces(x: BufferView, blocks: Sequence[Array]) -> list[tuple[Box, Array]]:
    """One copy of each part of a compact view, as views of those blocks."""
    buffer, view = x
    return [
        (box, block_slice(blocks[ranks[0]]))
        for box, ranks, block_slice in _find(buffer.kind.tiling, view)
    ]


def peek(tape: NodeTape, x: BufferView) -> Array | None:
    """A copy of the values, if that takes no step."""
    buffer, view = x
    if buffer.state is State.PENDING:
        tape.flush_if_small()
    if (blocks := blocks_in_reach(tape, buffer)) is None:
        return None if _cached_whole(buffer) is None else read(tape, x)
    parts = _find(buffer.kind.tiling, compact := view.compact())
    if len(parts) == 1 and compact is view:
        return cast(Array, parts[0][2](blocks[parts[0][1][0]]).copy("K"))
    return read(tape, x)


def read(tape: NodeTape, x: BufferView) -> Array:
    """A new array, laid out in memory as the view is."""
    buffer, view = x
    tape.finish(buffer)
    compact = view.compact()
    if (blocks := blocks_in_reach(tape, buffer)) is not None:
        found = pieces(BufferView(buffer, compact), blocks)
    elif (cached := read_cached(x)) is not None:
        return cached
    else:
        parts = _find(buffer.kind.tiling, compact)
        slices = Sealed([{ranks[0]: block_slice for _, ranks, block_slice in parts}])
        fetched = tape.engine.run(CopyOff(_slice_own_block, (buffer.tensor, slices)))
        found = [(box, fetched[ranks[0]]) for box, ranks, _ in parts]
    return _assembled(found, view, buffer.kind.dtype)


def read_cached(x: BufferView) -> Array | None:
    """As `read`, if the driver has a copy of the whole buffer. It takes no lock, and no step."""
    buffer, view = x
    if (cached := _cached_whole(buffer)) is None:
        return None
    compact = view.compact()
    block, box = (tuple((0, n) for n in shape) for shape in (buffer.kind.shape, compact.shape))
    found = [] if 0 in view.shape else [(box, compact.block_slice(block, box)(cached))]
    return _assembled(found, view, buffer.kind.dtype)


def strides_of_copy(view: StridedView, itemsize: int) -> tuple[int, ...]:
    """The strides of the array that `read` gives."""
    order = view.memory_order() or range(len(view.shape))
    steps = row_major_strides(tuple(view.shape[axis] for axis in order))
    return tuple(steps[place] * itemsize for place in undoing(order))


def read_element(tape: NodeTape, buffer: Buffer, place: tuple[int, ...]) -> Any:
    if (blocks := blocks_in_reach(tape, buffer)) is not None:
        ranks, block = _finder_for(buffer.kind.tiling).locate(place)
        return blocks[ranks[0]][_within(block, place)]
    tape.finish(buffer)
    rows = _CACHED_BYTES * buffer.kind.shape[0] // max(buffer.kind.nbytes, 1) if place else 0
    if not rows or is_at_hand(tape, buffer):
        return read(tape, BufferView(buffer, StridedView(place, (), (), ())))[()]
    first = place[0] - place[0] % rows
    if buffer.cached is None or buffer.cached[0] != first:
        view: Any = buffer.kind.whole.indexed(slice(first, first + rows))
        buffer.cached = first, read(tape, BufferView(buffer, view))
    return buffer.cached[1][place[0] - first, *place[1:]]


def write_element(tape: NodeTape, buffer: Buffer, place: tuple[int, ...], value: Any) -> bool:
    """Write one element in place, or give False if that takes a node."""
    if (blocks := _blocks_to_write(tape, buffer)) is None:
        return False
    ranks, block = _finder_for(buffer.kind.tiling).locate(place)
    if len(ranks) == 1:
        buffer.cached = None
        writable(blocks[ranks[0]], in_place=True)[_within(block, place)] = value
    return len(ranks) == 1


def write(tape: NodeTape, x: BufferView, values: Array) -> bool:
    """Write in place, or give False if that takes a node. `values` has the view's dtype."""
    buffer, view = x
    if (blocks := _blocks_to_write(tape, buffer)) is None:
        return False
    parts = _find(buffer.kind.tiling, view)
    values = np.broadcast_to(values, view.shape) if len(parts) > 1 else values

    def copy() -> None:
        buffer.cached = None
        for box, ranks, block_slice in parts:
            own = values[slices_of(box)] if len(parts) > 1 else values
            for rank in ranks:
                block_slice(writable(blocks[rank], in_place=True))[...] = own

    try:
        copy()
    except BaseException:  # Such as Ctrl-C, which must not leave it half written.
        copy()
        raise
    return True


def _blocks_to_write(tape: NodeTape, buffer: Buffer) -> Sequence[Array] | None:
    """The ranks' own arrays, if they are in reach and nothing else needs their values."""
    tape.flush_if_small()
    is_free = buffer.is_private and buffer.claims == 1 and buffer.last_reader is not tape.batch
    return blocks_in_reach(tape, buffer) if is_free else None


def _cached_whole(buffer: Buffer) -> Array | None:
    cached = buffer.cached
    return cached[1] if cached is not None and cached[1].shape == buffer.kind.shape else None


def _assembled(found: list[tuple[Box, Array]], view: StridedView, dtype: np.dtype[Any]) -> Array:
    allocate = np.zeros if has_gaps(dtype) else np.empty  # Its bytes may be saved, or hashed.
    if (order := view.memory_order()) is None:
        result = allocate(view.shape, dtype)
    else:
        result = allocate(view.transposed(order).shape, dtype).transpose(undoing(order))
    for box, values in found:
        spans = [slice(None) if view.axes[a] == NEW else slice(*b) for a, b in enumerate(box)]
        result[*spans, ...] = values
    return result


def _within(block: Box, place: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([place[axis] - first for axis, (first, _) in enumerate(block)])


def _slice_own_block(block: Array, slices: Sequence[dict[int, BlockSlice]]) -> Array | None:
    block_slice = slices[0].get(current("numpy").rank)
    return None if block_slice is None else np.asarray(block_slice(block))


class _Finder:
    """Finds the ranks that hold an element, or the parts of a view."""

    def __init__(self, tiling: Tiling) -> None:
        split = [axis for axis, cut in enumerate(tiling.cuts) if cut.axes]
        self._starts = [(axis, [a for a, _ in tiling.cuts[axis].bounds()]) for axis in split]
        self._holders: dict[tuple[int, ...], tuple[list[int], Box]] = {}
        for rank, box in enumerate(tiling.boxes()):
            if all(start < stop for start, stop in box):
                corner = tuple(box[axis][0] for axis in split)
                self._holders.setdefault(corner, ([], box))[0].append(rank)

    def locate(self, place: Sequence[int]) -> tuple[list[int], Box]:
        corner = [starts[bisect.bisect(starts, place[axis]) - 1] for axis, starts in self._starts]
        return self._holders[tuple(corner)]

    def find(self, view: StridedView) -> list[tuple[Box, list[int], BlockSlice]]:
        if 0 in view.shape:
            return []
        ranks, block = self.locate(view.starts)
        for axis, step, length in zip(view.axes, view.steps, view.shape, strict=True):
            last = view.starts[axis] + (length - 1) * step if axis != NEW else None
            if last is not None and not block[axis][0] <= last < block[axis][1]:
                break
        else:
            box = tuple([(0, length) for length in view.shape])
            return [(box, ranks, view.block_slice(block, box))]
        parts = ((view.held(block), ranks, block) for ranks, block in self._holders.values())
        return [(box, ranks, view.block_slice(block, box)) for box, ranks, block in parts if box]


_finder_for = functools.lru_cache(maxsize=256)(_Finder)


@functools.lru_cache(maxsize=512)
def _find(tiling: Tiling, view: StridedView) -> list[tuple[Box, list[int], BlockSlice]]:
    return _finder_for(tiling).find(view)
