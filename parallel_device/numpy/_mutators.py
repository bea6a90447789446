"""The functions that write to an argument, in terms of item assignment."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._functions.description import Function
from parallel_device._functions.registry import handler
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._elementwise import sample_of
from parallel_device.numpy._indexing import check_writeable, write_picked
from parallel_device.numpy._out import as_where, assign_where
from parallel_device.numpy._placing import is_split


@handler(np.copyto)
def _copyto(
    function: Function, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True
) -> Any:
    src = asarray(src) if isinstance(src, list | tuple | range) else src
    np.copyto(sample_of(dst), sample_of(src), casting)
    assign_where(dst, src, where if where is True else as_where(where), function.name)


@handler(np.ufunc.at)
def _at(function: Function, a: Any, indices: Any, b: Any = None) -> Any:
    if not is_split(a):
        return NotImplemented
    check_writeable(a)
    write_picked(a, indices, b, function.call.__self__)  # type: ignore[attr-defined]


@handler(np.put)
def _put(function: Function, a: Any, ind: Any, v: Any, mode: Any = "raise") -> Any:
    indices, values = asarray(ind).ravel(), asarray(v).ravel()
    if not (is_split(a) and a.size and indices.size and values.size and indices.dtype.kind in "iu"):
        return NotImplemented
    if mode not in ("raise", "wrap", "clip"):
        return NotImplemented
    indices = indices.astype(np.intp, copy=False)  # A narrower dtype may not hold the size.
    if mode != "raise":
        indices = indices % a.size if mode == "wrap" else indices.clip(0, a.size - 1)
    a.flat[indices] = values


@handler(np.putmask, np.place)
def _put_masked(
    function: Function, a: Any, /, mask: Any, values: Any = None, vals: Any = None
) -> Any:
    values, mask = vals if values is None else values, asarray(mask).astype(bool)
    if not is_split(a) or not np.size(values) or mask.size != a.size:
        return NotImplemented
    sample = np.zeros(1, values.dtype) if hasattr(values, "dtype") else values
    function.call(np.empty(0, a.dtype), [], sample)  # It may raise.
    values, mask = asarray(values).ravel(), mask.reshape(a.shape)
    if values.size == 1:
        a[mask] = values[0]
    elif function.canonical is np.place:
        a[mask] = cycle(values, int(mask.sum()))
    else:
        assign_where(a, cycle(values, a.size).reshape(a.shape), mask, function.name)


@handler(np.fill_diagonal)
def _fill_diagonal(function: Function, a: Any, val: Any, wrap: bool = False) -> Any:
    if not is_split(a) or a.ndim != 2 or wrap or not np.size(val):
        return NotImplemented
    places = np.arange(min(a.shape))
    a[places, places] = cycle(asarray(val).ravel(), len(places))


@handler(np.put_along_axis)
def _put_along_axis(function: Function, arr: Any, indices: Any, values: Any, axis: Any) -> Any:
    if axis is None or not is_split(arr):
        return NotImplemented
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        return NotImplemented
    axis = normalize_axis_index(axis, arr.ndim)
    lengths = [1 if own == axis else length for own, length in enumerate(arr.shape)]
    index: list[Any] = list(np.indices(lengths, sparse=True))
    index[axis] = indices
    arr[tuple(index)] = values


@handler(np.nan_to_num)
def _nan_to_num(function: Function, x: Any, copy: Any = True, *args: Any, **kwargs: Any) -> Any:
    if copy or not is_split(x):
        return NotImplemented
    x[...] = np.nan_to_num(x, True, *args, **kwargs)
    return x


def cycle(values: Any, count: int) -> Any:
    """That many of a vector's elements, which start again when they run out."""
    if values.size == 1:
        return np.broadcast_to(values, count)
    if values.size >= count:
        return values[:count]
    return np.tile(values, -(-count // values.size))[:count]
