"""Choosing how a new array is split, so that no rank gets much more than its share."""

import functools
import math
from collections.abc import Sequence

from parallel_device._base.arrays import Shape
from parallel_device._sharding.tiling import Axes, Cut, Tiling
from parallel_device._sharding.views import NEW, StridedView, span_within

Mesh = tuple[tuple[str, int], ...]

# A smaller array may lie anywhere, since more steps would cost more than its memory.
LARGE_ELEMENTS = 2048


@functools.lru_cache(maxsize=1024)
def usual_tiling(mesh: Mesh, shape: Shape) -> Tiling:
    whole = Tiling(mesh, tuple(map(Cut.whole, shape)))
    return _with_split(whole, whole.unused)


def tiling_like(mesh: Mesh, shape: Shape, sources: Sequence[tuple[Tiling, StridedView]]) -> Tiling:
    """The tiling that leaves the largest split operand where it is, as far as that is fair."""

    def weight(source: tuple[Tiling, StridedView]) -> tuple[bool, int, int]:
        tiling, view = source
        splits = [axis != NEW and bool(tiling.cuts[axis].axes) for axis in view.axes]
        return bool(tiling.used), math.prod(view.shape), -[*splits, True].index(True)

    if not sources:
        return usual_tiling(mesh, shape)
    tiling, view = max(sources, key=weight)
    if not tiling.used and view.shape != shape:
        return usual_tiling(mesh, shape)
    cuts = []
    for (axis, step, length), wanted in zip(view.runs, shape, strict=True):
        if axis == NEW or length != wanted:
            cuts.append(Cut.whole(wanted))
        else:
            cuts.append(cut_of_slice(tiling.cuts[axis], view.starts[axis], step, length))
    like = tiling.with_cuts(cuts)
    like = _with_split(like, tuple(name for name in tiling.used if name not in like.used))
    size = math.prod(shape)
    is_unfair = size > LARGE_ELEMENTS and like.largest * like.block_count > 1.5 * size
    return like.evened() if is_unfair and view != StridedView.whole(tiling.shape) else like


def cut_of_slice(cut: Cut, start: int, step: int, length: int) -> Cut:
    """How a slice of an axis is cut, if each element stays in its block."""
    spans = [span_within(start, step, length, bounds) for bounds in cut.bounds()]
    return Cut(cut.axes, tuple(last - first for first, last in spans))


def is_lopsided(tiling: Tiling, length: int, names: Axes) -> bool:
    """Whether splitting an axis of this length would leave a large array on half of the ranks."""
    return math.prod(tiling.shape) >= LARGE_ELEMENTS and 2 * length <= tiling.count(names)


def _with_split(tiling: Tiling, names: Axes) -> Tiling:
    """Split the first whole axis that is long enough for these mesh axes, or else the longest."""
    shape, ranks = tiling.shape, tiling.count(names)
    free = [axis for axis, cut in enumerate(tiling.cuts) if not cut.axes]
    if not names or not free:
        return tiling
    is_small = math.prod(shape) <= LARGE_ELEMENTS
    fair = (a for a in free if is_small or shape[a] >= 4 * ranks)
    axis = next(fair, max(free, key=shape.__getitem__))
    return tiling.with_cut(axis, tiling.even_cut(shape[axis], names))
