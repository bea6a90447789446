"""Results that hold many copies of their operand's elements."""

from __future__ import annotations

import math
import operator
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, along
from parallel_device._base.boxes import with_span
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.commands import Compute
from parallel_device._sharding.aligning import align
from parallel_device._sharding.blocks import blockwise, locally, locally_per_rank
from parallel_device._sharding.composing import arrayed, small_argument, with_ndim, with_one_axis
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut
from parallel_device.errors import InvalidArgumentError


@composite(np.tile, size=lambda A, reps: A.ndim and A.size * math.prod(np.asarray(reps).flat))
def _tile(function: Function, a: Any, reps: Any) -> Any:
    a, reps = arrayed(a), np.atleast_1d(small_argument(reps, "tile with counts")).tolist()
    a = with_ndim(a, len(reps))
    if not a.size:  # NumPy lets a negative count pass then.
        return np.reshape(np.copy(a), np.tile(np.empty(a.shape), reps).shape)
    pairs = list(zip([1] * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    copies = np.broadcast_to(a[(None, slice(None)) * a.ndim], sum(pairs, ()))
    return np.reshape(np.copy(copies, "C"), [count * length for count, length in pairs])


@composite(np.kron, size=lambda a, b: a.ndim and a.size * b.size)
def _kron(function: Function, a: Any, b: Any) -> Any:
    a, b = arrayed(a), arrayed(b)
    a, b = with_ndim(a, b.ndim), with_ndim(b, a.ndim)
    products = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return np.reshape(products, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@rule(np.repeat, size=lambda a, repeats, axis=None: a.ndim and a.size * operator.index(repeats))
def _repeat(function: Function, a: Any, repeats: Any, axis: Any = None) -> Any:
    a = arrayed(a)  # To flatten a vector of one element would lose its split.
    a, axis = with_one_axis(a, 0 if axis is None and a.ndim == 1 else axis)
    casting: Any = "safe" if np.ndim(repeats) and hasattr(repeats, "dtype") else "unsafe"
    counts, length = arrayed(repeats).astype(np.intp, casting=casting), a.shape[axis]
    if counts.shape not in [(), (1,), (length,)]:
        raise InvalidArgumentError(f"repeat needs 1 or {length} counts, not shape {counts.shape}.")
    if length and counts.min() < 0:
        raise InvalidArgumentError("repeat needs counts that are not negative.")
    if counts.size == 1 and isinstance(a, Tiled):
        count = counts.item()
        a = a.retiled(a.tiling.evened()) if count > 1 else a
        totals = [count * own for own in a.tiling.cuts[axis].lengths]
        if _is_fair(a, axis, totals):
            return _repeated_in_place(a, count, axis, totals)
    labels = range(a.ndim)
    [a, counts], _ = align([a, np.broadcast_to(counts, length)], [labels, [axis]], labels)
    if not (names := a.tiling.axes[axis]):
        return _repeated_in_place(a, counts, axis, [int(counts.sum())])
    totals = counts.like(locally(np.sum, counts, keepdims=True), [names]).tolist()
    if _is_fair(a, axis, totals):
        return _repeated_in_place(a, counts, axis, totals)
    used = counts > 0
    return _repeated_evenly(a[along(axis, used)], counts[used], axis, sum(totals))


def _is_fair(x: Tiled, axis: int, totals: list[int]) -> bool:
    """Whether blocks of these lengths along `axis` are even enough, or small enough."""
    row = x.tiling.with_cut(axis, Cut.whole(1)).largest
    return max(totals) <= 1.5 * sum(totals) / len(totals) or max(totals) * row < LARGE_ELEMENTS


def _repeated_in_place(x: Tiled, counts: Any, axis: int, totals: list[int]) -> Tiled:
    tiling = x.tiling.with_cut(axis, Cut(x.tiling.axes[axis], tuple(totals)))
    return blockwise(np.repeat, (x, counts, axis), tiling)


def _repeated_evenly(x: Tiled, counts: Any, axis: int, total: int) -> Tiled:
    """No count is 0, so a rank fetches no more elements than it makes."""
    cut = x.tiling.even_cut(total, x.tiling.axes[axis])
    tiling, ends = x.tiling.with_cut(axis, cut), cast(Tiled, np.cumsum(counts))
    edges = [np.cumsum([0, *cut.lengths])] * len(tiling.boxes())
    found = locally_per_rank("repeat", _count_up_to, ends, edges)
    # The element that each block of the result begins with.
    firsts = ends.like(found, [*ends.tiling.axes, ()]).sum(0).tolist()
    places = [tiling.position(rank, cut.axes) for rank in range(len(edges))]
    spans = [(firsts[place], min(firsts[place + 1] + 1, len(ends))) for place in places]
    boxes = tiling.boxes()
    needed = [with_span(box, axis, span) for box, span in zip(boxes, spans, strict=True)]
    args = x.stretches(needed), ends.stretches([(span,) for span in spans]), axis
    command = Compute("repeat", _repeat_within, args, per_rank=[box[axis] for box in boxes])
    return Tiled(x.engine.run(command), tiling)


def _count_up_to(ends: Array, edges: Array) -> Any:
    return np.searchsorted(ends, edges, "right")[None]


def _repeat_within(bounds: tuple[int, int], stretch: Array, ends: Array, axis: int) -> Any:
    return np.repeat(stretch, np.diff(ends.clip(*bounds), prepend=bounds[0]), axis)
