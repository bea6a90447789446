"""Reading a storage from the driver, and writing a little of it, with no step where possible."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, writable
from parallel_device._base.boxes import Box, slices_of
from parallel_device._base.nests import Sealed
from parallel_device._fusion.statements import Storage, View
from parallel_device._fusion.tape import Tape
from parallel_device._fusion.window import NEW, Lens, Window, row_major_strides, undoing
from parallel_device._rank.commands import CopyOff
from parallel_device._rank.context import current
from parallel_device._rank.handles import record_of
from parallel_device._sharding.tiling import Tiling

# Where reading takes a step, one element brings this many bytes of the rows around it.
_CACHED_BYTES = 256 * 1024


def blocks_in_reach(tape: Tape, storage: Storage) -> Sequence[Array] | None:
    """The ranks' own arrays, if they are up to date and the driver may use them."""
    if storage.written_in or storage.tensor is None:
        return None
    record = record_of(storage.tensor)
    is_open = record.generation == tape.engine.stepless_generation
    return record.parts if is_open else None


def is_at_hand(tape: Tape, storage: Storage) -> bool:
    """Whether reading it takes no step."""
    return blocks_in_reach(tape, storage) is not None or _cached_whole(storage) is not None


def pieces(view: View, blocks: Sequence[Array]) -> list[tuple[Box, Array]]:
    """One copy of each part of a compact view, as views of those blocks."""
    storage, window = view
    return [(box, lens(blocks[ranks[0]])) for box, ranks, lens in _find(storage.tiling, window)]


def peek(tape: Tape, view: View) -> Array | None:
    """The values, if that takes no step. They may change with the next write."""
    storage, window = view
    if storage.written_in:
        tape.give_way()
    if (blocks := blocks_in_reach(tape, storage)) is None:
        return None if _cached_whole(storage) is None else read(tape, view)
    parts = _find(storage.tiling, compact := window.compact())
    if len(parts) == 1 and compact is window:
        return cast(Array, parts[0][2](blocks[parts[0][1][0]]))
    return read(tape, view)


def read(tape: Tape, view: View) -> Array:
    """A new array, laid out in memory as the view is."""
    storage, window = view
    tape.finish(storage)
    compact = window.compact()
    if (blocks := blocks_in_reach(tape, storage)) is not None:
        found = pieces(View(storage, compact), blocks)
    elif (cached := read_cached(view)) is not None:
        return cached
    else:
        parts = _find(storage.tiling, compact)
        lenses = Sealed([{ranks[0]: lens for _, ranks, lens in parts}])
        fetched = tape.engine.run(CopyOff(_through_lens, (storage.tensor, lenses)))
        found = [(box, fetched[ranks[0]]) for box, ranks, _ in parts]
    return _assembled(found, window, storage.dtype)


def read_cached(view: View) -> Array | None:
    """As `read`, if the driver has a copy of the whole storage. It takes no lock, and no step."""
    storage, window = view
    if (cached := _cached_whole(storage)) is None:
        return None
    compact = window.compact()
    block, box = (tuple((0, n) for n in shape) for shape in (storage.shape, compact.shape))
    found = [] if 0 in window.shape else [(box, compact.lens(block, box)(cached))]
    return _assembled(found, window, storage.dtype)


def strides_of_copy(window: Window, itemsize: int) -> tuple[int, ...]:
    """Those of the array that `read` gives."""
    order = window.memory_order() or range(len(window.shape))
    steps = row_major_strides(tuple(window.shape[axis] for axis in order))
    return tuple(steps[place] * itemsize for place in undoing(order))


def read_element(tape: Tape, storage: Storage, place: tuple[int, ...]) -> Any:
    if (blocks := blocks_in_reach(tape, storage)) is not None:
        ranks, block = _finder_for(storage.tiling).locate(place)
        return blocks[ranks[0]][_within(block, place)]
    tape.finish(storage)
    rows = _CACHED_BYTES * storage.shape[0] // max(storage.nbytes, 1) if place else 0
    if not rows or is_at_hand(tape, storage):
        return read(tape, View(storage, Window(place, (), (), ())))[()]
    first = place[0] - place[0] % rows
    if storage.cached is None or storage.cached[0] != first:
        window: Any = storage.whole.indexed(slice(first, first + rows))
        storage.cached = first, read(tape, View(storage, window))
    return storage.cached[1][place[0] - first, *place[1:]]


def write_element(tape: Tape, storage: Storage, place: tuple[int, ...], value: Any) -> bool:
    """False if it takes a statement."""
    if (blocks := _blocks_to_write(tape, storage)) is None:
        return False
    ranks, block = _finder_for(storage.tiling).locate(place)
    if len(ranks) == 1:
        storage.cached = None
        writable(blocks[ranks[0]], in_place=True)[_within(block, place)] = value
    return len(ranks) == 1


def write(tape: Tape, view: View, values: Array) -> bool:
    """Likewise. `values` has the view's dtype, and broadcasts to its shape."""
    storage, window = view
    if (blocks := _blocks_to_write(tape, storage)) is None:
        return False
    parts = _find(storage.tiling, window)
    values = np.broadcast_to(values, window.shape) if len(parts) > 1 else values
    storage.written_in, storage.cached = -1, None  # If Ctrl-C comes now, it is lost.
    for box, ranks, lens in parts:
        own = values[slices_of(box)] if len(parts) > 1 else values
        for rank in ranks:
            lens(writable(blocks[rank], in_place=True))[...] = own
    storage.written_in = 0
    return True


def _blocks_to_write(tape: Tape, storage: Storage) -> Sequence[Array] | None:
    tape.give_way()
    is_free = storage.is_private and storage.read_in != tape.batch
    return blocks_in_reach(tape, storage) if is_free else None


def _cached_whole(storage: Storage) -> Array | None:
    cached = storage.cached
    return cached[1] if cached is not None and cached[1].shape == storage.shape else None


def _assembled(found: list[tuple[Box, Array]], window: Window, dtype: np.dtype[Any]) -> Array:
    if (order := window.memory_order()) is None:
        result = np.empty(window.shape, dtype)
    else:
        result = np.empty(window.transposed(order).shape, dtype).transpose(undoing(order))
    for box, values in found:
        spans = [slice(None) if window.axes[a] == NEW else slice(*b) for a, b in enumerate(box)]
        result[*spans, ...] = values
    return result


def _within(block: Box, place: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([place[axis] - first for axis, (first, _) in enumerate(block)])


def _through_lens(block: Array, lenses: Sequence[dict[int, Lens]]) -> Array | None:
    lens = lenses[0].get(current("numpy").rank)
    return None if lens is None else np.asarray(lens(block))


class _Finder:
    """Finds the ranks that hold an element, or the parts of a window."""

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

    def find(self, window: Window) -> list[tuple[Box, list[int], Lens]]:
        if 0 in window.shape:
            return []
        ranks, block = self.locate(window.starts)
        for axis, step, length in zip(window.axes, window.steps, window.shape, strict=True):
            last = window.starts[axis] + (length - 1) * step if axis != NEW else None
            if last is not None and not block[axis][0] <= last < block[axis][1]:
                break
        else:
            box = tuple([(0, length) for length in window.shape])
            return [(box, ranks, window.lens(block, box))]
        parts = ((window.held(block), ranks, block) for ranks, block in self._holders.values())
        return [(box, ranks, window.lens(block, box)) for box, ranks, block in parts if box]


_finder_for = functools.lru_cache(maxsize=256)(_Finder)


@functools.lru_cache(maxsize=512)
def _find(tiling: Tiling, window: Window) -> list[tuple[Box, list[int], Lens]]:
    return _finder_for(tiling).find(window)
