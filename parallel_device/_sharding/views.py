"""What a view shows of an array, after any basic indexing, transposing and broadcasting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Shape, meta_array
from parallel_device._base.boxes import Box

NEW = -1  # In place of an axis of the array: one along which the view repeats an element.
_NOT_INTEGERS = bool, np.bool
_NOT_ARRAYS = slice, type(None), type(...)
_PLAIN_ITEMS = {int, type(None), type(...)}
_NOTHING: tuple[int, ...] = ()


class BlockSlice(NamedTuple):
    """Gives the part of a view that one block holds, as a view of that block."""

    cut: tuple[Any, ...]
    order: tuple[int, ...]
    shape: Shape

    def __call__(self, block: Any) -> Any:
        return block[self.cut].transpose(self.order).reshape(self.shape)


class StridedView(NamedTuple):
    starts: tuple[int, ...]  # Where in the array its first element is.
    # For each of its own axes: the array's axis that it runs along, how fast, and how far.
    axes: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape
    shifts: tuple[int, ...] = ()  # Only in an operand: how far it is rolled along each of those.

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(shape: Shape) -> StridedView:
        return StridedView((0,) * len(shape), tuple(range(len(shape))), (1,) * len(shape), shape)

    @staticmethod
    def of(starts: Sequence[int], runs: Sequence[tuple[int, int, int]]) -> StridedView:
        """`runs` has the axis, the step and the length of each of the view's axes."""
        return StridedView(tuple(starts), *(zip(*runs, strict=True) if runs else ((), (), ())))

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        return list(zip(self.axes, self.steps, self.shape, strict=True))

    def indexed(self, index: Any) -> StridedView | None:
        """None if the index is not a basic one."""
        items, key = index if isinstance(index, tuple) else (index,), []
        for item in items:  # Slices cannot be hashed before Python 3.12.
            parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
            key.append(parts if _PLAIN_ITEMS.issuperset(map(type, parts)) else None)
        try:
            return self._indexed(items) if None in key else _indexed_plainly(self, *key)
        except (IndexError, TypeError, ValueError):
            if not all(type(item) in _NOT_ARRAYS or is_integer(item) for item in items):
                return None
            meta_array(self.shape)[index]  # NumPy has the better message.
            raise

    def transposed(self, order: Sequence[int]) -> StridedView:
        runs = self.runs
        return StridedView.of(self.starts, [runs[axis] for axis in order])

    def through(self, other: StridedView) -> StridedView:
        """What `other`, a view of this view, shows of the array."""
        runs = [
            (NEW, 1, n)
            if a == NEW or self.axes[a] == NEW
            else (self.axes[a], self.steps[a] * by, n)
            for a, by, n in other.runs
        ]
        return StridedView.of(self.place_of(other.starts), runs)

    def place_of(self, index: Sequence[int]) -> tuple[int, ...]:
        """Where in the array its element at that index is."""
        place = list(self.starts)
        for item, axis, step in zip(index, self.axes, self.steps, strict=True):
            if axis != NEW:
                place[axis] += item * step
        return tuple(place)

    def broadcast(self, shape: Shape) -> StridedView:
        if shape == self.shape:
            return self
        runs = [(NEW, 1, 1)] * (len(shape) - len(self.shape)) + self.runs
        pairs = zip(runs, shape, strict=True)
        return StridedView.of(
            self.starts, [run if run[2] == n else (NEW, 1, n) for run, n in pairs]
        )

    def with_ones(self, shape: Shape) -> StridedView | None:
        """Reshaped, if that only adds and drops axes of length 1."""
        runs = [run for run in self.runs if run[2] != 1]
        if [run[2] for run in runs] != [length for length in shape if length != 1]:
            return None
        return StridedView.of(self.starts, [(NEW, 1, 1) if n == 1 else runs.pop(0) for n in shape])

    def compact(self) -> StridedView:
        """With each element only once."""
        if NEW not in self.axes:
            return self
        return self._replace(shape=tuple(1 if axis == NEW else n for axis, _, n in self.runs))

    def memory_order(self) -> tuple[int, ...] | None:
        """The transposition that puts its axes in the array's order, if it needs one."""
        return _memory_order(self.axes)

    def strides(self, of_array: Sequence[int]) -> tuple[int, ...]:
        return tuple(0 if axis == NEW else of_array[axis] * step for axis, step, _ in self.runs)

    def held(self, block: Box) -> Box | None:
        """The part of it, in its own coordinates, that lies in this block of the array."""
        starts, axes, steps, shape, _ = self
        for axis, (first, last) in enumerate(block):
            if not first <= starts[axis] < last and axis not in axes:
                return None
        box = []
        for place, axis in enumerate(axes):
            span = 0, shape[place]
            if axis != NEW:
                span = span_within(starts[axis], steps[place], shape[place], block[axis])
            if span[0] == span[1]:
                return None
            box.append(span)
        return tuple(box)

    def block_slice(self, block: Box, held: Box) -> BlockSlice:
        """For a compact view."""
        starts, axes, steps, _, _ = self
        cut: list[Any] = [starts[axis] - first for axis, (first, _) in enumerate(block)]
        shape = []
        for place, (first, last) in enumerate(held):
            shape.append(last - first)
            if (axis := axes[place]) != NEW:
                origin, step = cut[axis], steps[place]
                stop = origin + last * step
                cut[axis] = slice(origin + first * step, stop if stop >= 0 else None, step)
        return BlockSlice((*cut, ...), _ranking(axes), tuple(shape))

    def _indexed(self, items: tuple[Any, ...]) -> StridedView | None:
        old_starts, old_axes, old_steps, old_shape, _ = self
        starts, place = list(old_starts), 0
        axes = steps = shape = _NOTHING
        for item in items:
            if type(item) is slice:
                first, stop, step = item.indices(old_shape[place])
                count = max(-((first - stop) // step), 0)
                axes += (old_axes[place],)
                steps += (old_steps[place] * step if count > 1 else 1,)
                shape += (count,)
            elif type(item) is int or is_integer(item):
                first = range(old_shape[place])[item]
            elif item is None:
                axes, steps, shape = (*axes, NEW), (*steps, 1), (*shape, 1)
                continue
            elif item is ...:
                return self._indexed(_without_dots(items, len(old_shape)))
            else:
                return None
            if (axis := old_axes[place]) != NEW:
                starts[axis] += first * old_steps[place]
            place += 1
        rest = axes + old_axes[place:], steps + old_steps[place:], shape + old_shape[place:]
        return StridedView(tuple(starts), *rest)


@functools.lru_cache(maxsize=4096)
def _indexed_plainly(view: StridedView, *key: tuple[Any, ...]) -> StridedView | None:
    return view._indexed(tuple(slice(*own) if len(own) > 1 else own[0] for own in key))  # noqa: SLF001


def _without_dots(items: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    [dots] = (place for place, item in enumerate(items) if item is ...)
    untouched = ndim - sum(item is not None for item in items) + 1
    return *items[:dots], *[slice(None)] * untouched, *items[dots + 1 :]


def is_integer(item: Any) -> bool:
    """Whether NumPy takes this item of an index for one integer."""
    if type(item) is int or isinstance(item, np.integer):
        return True
    return hasattr(item, "__index__") and not (
        isinstance(item, _NOT_INTEGERS) or hasattr(item, "ndim")
    )


def with_plain_bounds(item: Any) -> Any:
    """Make Python's integers of the bounds of a slice. Other items of an index pass."""
    if not isinstance(item, slice):
        return item
    bounds = item.start, item.stop, item.step
    return slice(*(None if bound is None else operator.index(bound) for bound in bounds))


def span_within(start: int, step: int, length: int, bounds: tuple[int, int]) -> tuple[int, int]:
    """Which of the `length` places from `start` on lie within these bounds."""
    first, last = bounds if step > 0 else (bounds[1] - 1, bounds[0] - 1)
    first, last = -((start - first) // step), -((start - last) // step)
    return min(max(first, 0), length), min(max(last, 0), length)


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def undoing(order: Sequence[int]) -> list[int]:
    """The inverse of a transposition."""
    return sorted(range(len(order)), key=order.__getitem__)


@functools.cache
def _memory_order(axes: tuple[int, ...]) -> tuple[int, ...] | None:
    moving = [(axis, place) for place, axis in enumerate(axes) if axis != NEW]
    if moving == (in_order := sorted(moving)):
        return None
    places = map(operator.itemgetter(1), in_order)
    return tuple(place if axis == NEW else next(places) for place, axis in enumerate(axes))


@functools.cache
def _ranking(axes: tuple[int, ...]) -> tuple[int, ...]:
    """The transposition that brings the axes that are not fixed into this order."""
    moving = [axis for axis in axes if axis != NEW]
    return tuple(map(sorted(moving).index, moving))
