"""Diagonals and triangles. To each rank they lie at an offset that depends on its block."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device._base.arrays import Array, meta_array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.blocks import blockwise, locally_per_rank
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut
from parallel_device.errors import InvalidArgumentError


def _offsets(x: Tiled, offset: Any, rows: int, columns: int) -> list[Any]:
    return [offset + box[rows][0] - box[columns][0] for box in x.tiling.boxes()]


@rule(np.triu, np.tril)
def _triangle(function: Function, m: Any, k: Any = 0) -> Tiled:
    if m.ndim == 1:
        m = np.broadcast_to(m, m.shape * 2)
    offsets = _offsets(m, operator.index(k), -2, -1)
    return blockwise(function.canonical, (m,), m.tiling, each=offsets)


@rule(np.diagonal)
def _diagonal(
    function: Function, a: Tiled, offset: Any = 0, axis1: Any = 0, axis2: Any = 1
) -> Tiled:
    np.diagonal(meta_array(a.shape), offset, axis1, axis2)  # Checks the arguments.
    rows, columns = normalize_axis_tuple((axis1, axis2), a.ndim)
    splits, names = a.tiling.axes, a.tiling.splitting((rows, columns))
    if splits[rows] and splits[columns]:  # The blocks' stretches must follow in order.
        splits[rows], splits[columns] = names, ()
        a = a.split_as(splits)
    fn = functools.partial(np.diagonal, axis1=rows, axis2=columns)
    blocks = locally_per_rank("diagonal", fn, a, _offsets(a, int(offset), rows, columns))
    return a.like(blocks, [*(s for i, s in enumerate(splits) if i not in (rows, columns)), names])


@composite(np.trace)
def _trace(
    function: Function, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None
) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@composite(np.linalg.diagonal)
def _last_diagonal(function: Function, x: Any, /, *, offset: Any = 0) -> Any:
    return np.diagonal(x, offset, -2, -1)


@composite(np.linalg.trace)
def _last_trace(function: Function, x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return np.trace(x, offset, -2, -1, dtype)


@composite(np.diag, size=lambda v, k=0: v.ndim == 1 and v.size**2)
def _diag(function: Function, v: Any, k: Any = 0) -> Any:
    if v.ndim not in (1, 2):
        raise InvalidArgumentError(f"diag needs a vector or a matrix, but got shape {v.shape}.")
    return np.diagonal(v, k) if v.ndim == 2 else np.diagflat(v, k)


@rule(np.diagflat, size=lambda v, k=0: v.ndim and v.size**2)
def _diagflat(function: Function, v: Any, k: Any = 0) -> Tiled:
    k = operator.index(k)
    by_row: Any = np.pad(np.ravel(v), (max(-k, 0), max(k, 0))) if k else np.ravel(v)
    by_row = by_row.retiled(by_row.tiling.evened())
    own = [(start + k, by_row.size) for [(start, _)] in by_row.tiling.boxes()]
    tiling = by_row.tiling.with_cuts([*by_row.tiling.cuts, Cut.whole(by_row.size)])
    return blockwise(function.via(_on_diagonal), (by_row,), tiling, each=own)


def _on_diagonal(values: Array, offset_and_width: tuple[int, int]) -> Array:
    offset, width = offset_and_width
    rows = np.arange(max(-offset, 0), min(len(values), width - offset))
    block = np.zeros_like(values, shape=(len(values), width))
    block[rows, rows + offset] = values[rows]
    return block
