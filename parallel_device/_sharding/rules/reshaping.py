"""Ops that change an array's axes, and keep its elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_device._base.arrays import Shape, along, meta_array
from parallel_device._base.boxes import shape_of
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.blocks import blockwise
from parallel_device._sharding.composing import arrayed
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import LARGE_ELEMENTS, is_lopsided
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Axes, Cut, Tiling


class _Run(NamedTuple):
    """Consecutive axes of the old shape, and those of the new one that hold the same elements."""

    old: list[int]
    new: list[int]


@rule(Family.TRANSPOSE)
def _transpose(function: Function, a: Tiled, *args: Any, **kwargs: Any) -> Tiled:
    # Each axis of the stand-in is as long as its number.
    order = function.call(meta_array(range(a.ndim)), *args, **kwargs).shape
    tiling = a.tiling.with_cuts([a.tiling.cuts[axis] for axis in order])
    return blockwise(np.transpose, (a, order), tiling, a.dtype)


@rule(np.ndarray.view)
def _view(function: Function, a: Tiled, dtype: Any = None) -> Tiled:
    if dtype is not None and dtype is not np.ndarray:
        unimplemented("view with another dtype")
    return a


@rule(np.broadcast_to)
def _broadcast_to(function: Function, array: Tiled, shape: Any) -> Tiled:
    shape = np.broadcast_to(meta_array(array.shape), shape).shape
    x = array[(None,) * (len(shape) - array.ndim)]
    grown = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    if math.prod(shape) > max(x.size, LARGE_ELEMENTS):
        tiling = _spread_out(x.tiling, shape)
    else:
        cuts = [Cut.whole(n) if a in grown else x.tiling.cuts[a] for a, n in enumerate(shape)]
        tiling = x.tiling.with_cuts(cuts)
    cuts = [Cut.whole(1) if axis in grown else cut for axis, cut in enumerate(tiling.cuts)]
    return _with_block_shapes(x.retiled(tiling.with_cuts(cuts)), tiling, np.broadcast_to)


def _spread_out(like: Tiling, shape: Shape) -> Tiling:
    """An even tiling of `shape`. A split that would leave ranks idle goes to the longest axis."""
    splits = like.axes
    for axis, names in enumerate(like.axes):
        if shape[axis] < like.count(names):
            splits[axis] = splits[axis][len(names) :]
            splits[shape.index(max(shape))] += names
    return like.evenly(shape, splits)


@composite(np.broadcast_arrays)
def _broadcast_arrays(function: Function, *args: Any, subok: bool = False) -> Any:
    arrays = list(map(arrayed, args))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


@composite(np.atleast_3d)
def _atleast_3d(function: Function, *arys: Any) -> Any:
    arrays = [np.reshape(x, np.atleast_3d(meta_array(x.shape)).shape) for x in map(arrayed, arys)]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@rule(Family.RESHAPE)
def _reshape(function: Function, a: Tiled, *args: Any, **kwargs: Any) -> Any:
    orders = [arg.upper() for arg in (*args, kwargs.get("order")) if isinstance(arg, str)]
    if orders not in ([], ["C"], ["F"]):
        unimplemented(f"{function.name} with order={orders[0]!r}")
    if function.outputs is None and args:
        return tuple(map(function.call, (a, *args)))  # One output for each array.
    is_flat = function.canonical in (np.ravel, np.ndarray.flatten)
    kwargs.pop("copy", None)
    shape = (a.size,) if is_flat else function.call(meta_array(a.shape), *args, **kwargs).shape
    return _reshaped(a.T, shape[::-1]).T if orders == ["F"] else _reshaped(a, shape)


def _reshaped(x: Tiled, shape: Shape) -> Tiled:
    """Each run is split along its first axis, so that a block is a stretch of its elements."""
    cuts = list(map(Cut.whole, shape))
    if x.size <= 1:
        return _with_block_shapes(x.without_split(range(x.ndim)), x.tiling.with_cuts(cuts))
    runs = _runs(x.shape, shape)
    if (by_rows := _reshaped_by_rows(x, shape, runs)) is not None:
        return by_rows
    x = _split_at_starts(x, runs)
    # With each run as one axis: how it is cut now, and how the new shape needs it cut.
    present, needed = [], []
    for old, new in runs:
        flat = _scaled(x.tiling.cuts[old[0]], math.prod(x.shape[axis] for axis in old[1:]))
        row = math.prod(shape[axis] for axis in new[1:])
        if any(length % row for length in flat.lengths):
            cuts[new[0]] = x.tiling.even_cut(shape[new[0]], flat.axes)
        else:
            cuts[new[0]] = Cut(flat.axes, tuple(length // row for length in flat.lengths))
        present.append(flat)
        needed.append(_scaled(cuts[new[0]], row))
    if present != needed:
        x = _with_block_shapes(x, x.tiling.with_cuts(present))
        x = x.retiled(x.tiling.with_cuts(needed))
    return _with_block_shapes(x, x.tiling.with_cuts(cuts))


def _reshaped_by_rows(x: Tiled, shape: Shape, runs: list[_Run]) -> Tiled | None:
    """Where a run begins with too short an axis to split, its rows stay split, one by one."""
    for old, new in runs:
        names = x.tiling.splitting(old)
        if (
            len(old) > 1
            and not x.tiling.axes[old[0]]
            and is_lopsided(x.tiling, x.shape[old[0]], names)
        ):
            rows = [x[along(old[0], index)] for index in range(x.shape[old[0]])]
            return _reshaped(cast(Tiled, np.concatenate(rows, old[1] - 1)), shape)
        if len(new) > 1 and is_lopsided(x.tiling, count := shape[new[0]], names):
            axis, length = new[1] - 1, shape[new[1]]
            joined = [n * count if a == new[1] else n for a, n in enumerate(shape) if a != new[0]]
            x = _reshaped(x, tuple(joined))
            rows = [x[along(axis, slice(i * length, (i + 1) * length))] for i in range(count)]
            rows = [row.retiled(row.tiling.evened()) for row in rows]
            return cast(Tiled, np.stack(rows, new[0]))
    return None


def _runs(old: Sequence[int], new: Sequence[int]) -> list[_Run]:
    """The shortest runs, leaving out axes of length 1."""
    olds, news = ([axis for axis, length in enumerate(s) if length != 1] for s in (old, new))
    runs = []
    while olds:
        run = _Run([olds.pop(0)], [news.pop(0)])
        while gap := math.prod(old[a] for a in run.old) - math.prod(new[a] for a in run.new):
            if gap > 0:
                run.new.append(news.pop(0))
            else:
                run.old.append(olds.pop(0))
        runs.append(run)
    return runs


def _split_at_starts(x: Tiled, runs: list[_Run]) -> Tiled:
    """Move each run's splits to its first axis. Those of axes of length 1 join the first run."""
    splits: list[Axes] = [()] * x.ndim
    splits[runs[0].old[0]] = x.tiling.splitting(a for a in range(x.ndim) if x.shape[a] == 1)
    for run in runs:
        splits[run.old[0]] += x.tiling.splitting(run.old)
    return x.split_as(splits)


def _scaled(cut: Cut, factor: int) -> Cut:
    return Cut(cut.axes, tuple(length * factor for length in cut.lengths))


def _with_block_shapes(x: Tiled, tiling: Tiling, fn: Any = np.reshape) -> Tiled:
    shapes = list(map(shape_of, tiling.boxes()))
    if len(set(shapes)) == 1:
        return blockwise(fn, (x, shapes[0]), tiling, x.dtype)
    return blockwise(fn, (x,), tiling, x.dtype, each=shapes)
