"""Ops that put arrays side by side. Only elements that change rank move."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base import nests
from parallel_device._base.boxes import with_span
from parallel_device._base.checks import can_concatenate
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.arguments import as_operand
from parallel_device._sharding.blocks import blockwise, dtype_from
from parallel_device._sharding.composing import arrayed, with_ndim
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut, Tiling
from parallel_device.errors import InvalidArgumentError

# To copy a block of this size once more costs less than the two steps that would avoid it.
_COPIED_TWICE_ELEMENTS = 2**18


@rule(np.concatenate)
def _concatenate(function: Function, arrays: Any, /, axis: Any = 0, **options: Any) -> Tiled:
    arrays = _flattened(arrays) if axis is None else list(map(as_operand, arrays))
    sharded = [x for x in arrays if isinstance(x, Tiled)]
    like = max(sharded, key=lambda x: (bool(x.tiling.used), x.size))
    axis = normalize_axis_index(0 if axis is None else axis, like.ndim)
    shapes = list(map(np.shape, arrays))
    if not can_concatenate(shapes, axis):
        raise InvalidArgumentError(f"Cannot concatenate shapes {shapes} along axis {axis}.")
    starts = list(itertools.accumulate((shape[axis] for shape in shapes), initial=0))
    cut = like.tiling.even_cut(starts[-1], like.tiling.axes[axis])
    edges = np.cumsum([0, *cut.lengths])
    # Each rank gets the part of each array, perhaps none, that falls in its block of the result.
    parts = []
    for x, (start, stop) in zip(arrays, itertools.pairwise(starts), strict=True):
        own = Cut(cut.axes, tuple(np.diff(edges.clip(start, stop)).tolist()))
        tiling = like.tiling.with_cut(axis, own)
        is_large = isinstance(x, Tiled) and x.tiling.largest > _COPIED_TWICE_ELEMENTS
        if is_large and not x.tape and x.tiling != tiling == x.tiling.with_cut(axis, own):
            parts += _around_own(x, tiling, axis)
        else:
            parts.append(like.beside(x, tiling))
    dtype = dtype_from(np.concatenate, parts, axis, **options)
    tiling = like.tiling.with_cut(axis, cut)
    return blockwise(np.concatenate, (parts, axis), tiling, dtype, kwargs=options, is_fresh=True)


def _flattened(arrays: Any) -> list[Any]:
    """Python's own numbers do not widen the result."""
    arrays = list(map(as_operand, arrays))
    dtypes = [x.dtype for x in arrays if hasattr(x, "dtype")]
    for place, x in enumerate(arrays):
        if type(x) in (int, float, complex) and all(dtype.kind in "biufc" for dtype in dtypes):
            arrays[place] = np.asarray(x).astype(np.result_type(*dtypes, x))
    return list(map(np.ravel, arrays))


def _around_own(x: Tiled, tiling: Tiling, axis: int) -> list[Any]:
    """Each block of `tiling` in three parts. The rank has the middle one, which is not copied."""
    thirds = []
    for have, want in zip(x.tiling.boxes(), tiling.boxes(), strict=True):
        start, stop = want[axis]
        edges = [start, *(min(max(edge, start), stop) for edge in have[axis]), stop]
        thirds.append([with_span(want, axis, span) for span in itertools.pairwise(edges)])
    return [x.stretches(boxes) for boxes in zip(*thirds, strict=True)]


@composite(np.stack)
def _stack(function: Function, arrays: Any, axis: int = 0, **options: Any) -> Any:
    axis = operator.index(axis)
    return np.concatenate([np.expand_dims(arrayed(x), axis) for x in arrays], axis, **options)


@composite(np.vstack, np.dstack)
def _stack_one_way(function: Function, tup: Any, **options: Any) -> Any:
    widen, axis = (np.atleast_2d, 0) if function.canonical is np.vstack else (np.atleast_3d, 2)
    return np.concatenate([widen(arrayed(x)) for x in tup], axis, **options)


@composite(np.hstack)
def _hstack(function: Function, tup: Any, **options: Any) -> Any:
    arrays = [np.atleast_1d(arrayed(x)) for x in tup]
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, **options)


@composite(np.column_stack)
def _column_stack(function: Function, tup: Any) -> Any:
    arrays = map(arrayed, tup)
    return np.concatenate([np.reshape(x, (-1, 1)) if x.ndim < 2 else x for x in arrays], 1)


@composite(np.block)
def _block(function: Function, arrays: Any) -> Any:
    if not (depth := _depth(arrays)):
        return np.copy(arrays)
    return _joined(arrays, depth, max(depth, *map(np.ndim, nests.leaves_of(arrays))))


def _depth(nest: Any) -> int:
    if isinstance(nest, tuple):
        raise TypeError("block arranges arrays by lists, not by tuples.")
    if not isinstance(nest, list):
        return 0
    if len(depths := set(map(_depth, nest))) != 1:
        raise InvalidArgumentError("block needs lists that are equally deep, and not empty.")
    return 1 + depths.pop()


def _joined(nest: Any, depth: int, ndim: int) -> Any:
    if not depth:
        return with_ndim(arrayed(nest), ndim)
    return np.concatenate([_joined(item, depth - 1, ndim) for item in nest], -depth)


@composite(np.append)
def _append(function: Function, arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([arrayed(arr), arrayed(values)], axis)
