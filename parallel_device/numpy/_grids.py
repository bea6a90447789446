"""Coordinates of the points of a grid, or of a part of one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._functions.description import Function
from parallel_device._functions.registry import creator, handler
from parallel_device._sharding.composing import miniature
from parallel_device._sharding.placement import default_placement, using_placement
from parallel_device._sharding.views import is_integer
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._creation import arange, empty, linspace, spread
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import adopt_result, is_large


@creator(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    np.meshgrid(indexing=indexing)  # type: ignore[call-overload]
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        _along(asarray(x).reshape(-1), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)
    ]
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    if copy:
        return tuple(spread(line, line.shape if sparse else shape) for line in lines)
    return tuple(lines if sparse else (np.broadcast_to(line, shape) for line in lines))


@creator(np.indices)
def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    lines = _cross([arange(length, dtype=dtype) for length in dimensions])
    return lines if sparse else _stack(lines, tuple(dimensions), dtype)


@creator(np.fromfunction)
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    shape = tuple(shape)
    return function(*(spread(line, shape) for line in indices(shape, dtype, sparse=True)), **kwargs)


def grid(numpys: Any, key: Any) -> Any:
    """`mgrid[key]` or `ogrid[key]`."""
    if isinstance(key, slice):
        start, step, count = _progression(key)
        if isinstance(key.step, complex | np.complexfloating):
            return arange(count, dtype=np.result_type(start, key.stop, 1.0)) * step + start
        return arange(start, key.stop, step)
    runs = list(map(_progression, key))
    numbers = [number for start, step, _ in runs for number in (start, step)]
    dtype = np.result_type(0, *numbers, *(span.stop for span in key))
    lines = _cross([arange(n, dtype=dtype) * step + start for start, step, n in runs])
    return lines if numpys.sparse else _stack(lines, tuple(n for *_, n in runs), dtype)


def join(items: Sequence[Any], makes_columns: bool) -> Any:
    """`r_[items]` or `c_[items]`."""
    parts = list(map(_part, items))
    dtype = np.result_type(*parts)
    parts = [asarray([x], dtype) if np.isscalar(x) else x for x in parts]
    if makes_columns:
        return np.concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in parts], -1)
    return np.concatenate(list(map(np.atleast_1d, parts)))


def _part(item: Any) -> Any:
    if not isinstance(item, slice):
        return item if np.isscalar(item) else asarray(item)
    start, step = item.start or 0, 1 if item.step is None else item.step
    if isinstance(step, complex | np.complexfloating):
        return linspace(start, item.stop, int(abs(complex(step))))
    return arange(start, item.stop, step)


def _progression(span: slice) -> tuple[Any, Any, int]:
    """The start, step and count of a slice. An imaginary step counts points, up to the stop."""
    start, step = 0 if span.start is None else span.start, 1 if span.step is None else span.step
    if not isinstance(step, complex | np.complexfloating):
        return start, step, max(math.ceil((span.stop - start) / step), 0)
    count = int(abs(complex(step)))
    return start, (span.stop - start) / float(count - 1) if count != 1 else 1.0, count


def _cross(lines: list[Any]) -> tuple[Any, ...]:
    """Give each vector an axis of its own, so that together they broadcast to a grid."""
    return tuple(_along(line, axis, len(lines)) for axis, line in enumerate(lines))


def _along(line: Any, axis: int, ndim: int) -> Any:
    return line[tuple(slice(None) if own == axis else None for own in range(ndim))]


def _stack(lines: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    grid = empty((len(lines), *shape), dtype)
    for place, line in enumerate(lines):
        grid[place] = line
    return grid


def _triangle_indices(numpys: Any, compare: Any) -> Callable[..., Any]:
    def indices(n: int, k: int = 0, m: Any = None) -> Any:
        columns = n if m is None else m
        placement, is_plain = default_placement(), all(map(is_integer, (n, k, columns)))
        if not is_plain or not is_large((max(n, 0), columns), np.dtype(np.intp), placement):
            return tuple(
                adopt_result(line, placement) for line in numpys(*map(gathered, (n, k, m)))
            )
        return np.nonzero(compare(arange(k, k + n)[:, None], arange(columns)))

    return indices


tril_indices = creator(np.tril_indices)(_triangle_indices(np.tril_indices, operator.ge))
triu_indices = creator(np.triu_indices)(_triangle_indices(np.triu_indices, operator.le))


@handler(np.tril_indices_from, np.triu_indices_from)
def _triangle_indices_from(function: Function, arr: Any, k: int = 0) -> Any:
    function.call(miniature(arr), k)
    indices = tril_indices if function.canonical is np.tril_indices_from else triu_indices
    with using_placement(arr._placement):
        return indices(len(arr), k, arr.shape[1])


@handler(np.ix_)
def _ix(function: Function, *args: Any) -> Any:
    lines = [asarray(x, None if np.size(x) or hasattr(x, "dtype") else np.intp) for x in args]
    np.ix_(*map(miniature, lines))
    return _cross([np.flatnonzero(x) if x.dtype == bool else x for x in lines])


@creator(np.fft.fftfreq)
def fftfreq(n: int, d: Any = 1.0) -> Any:
    if not _is_long(n):
        return asarray(np.fft.fftfreq(n, gathered(d)))
    return ((arange(n) + n // 2) % n - n // 2) * (1.0 / (n * d))


@creator(np.fft.rfftfreq)
def rfftfreq(n: int, d: Any = 1.0) -> Any:
    if not _is_long(n):
        return asarray(np.fft.rfftfreq(n, gathered(d)))
    return arange(n // 2 + 1) * (1.0 / (n * d))


def _is_long(n: Any) -> bool:
    return type(n) is int and n > 0 and is_large((n,), np.dtype(float), default_placement())
