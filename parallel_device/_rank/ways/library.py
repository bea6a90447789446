"""Products, transforms, sorts, scans and counts, which the library computes.

Their operands are cast first, by our own kernels. CuPy's kernels take the smallest singles for
zero, so singles go in as doubles where that would change a comparison.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from parallel_device._base.arrays import DType, along
from parallel_device._rank.adapter import Adapter, Card, decline, way
from parallel_device._rank.ways.arithmetic import as_adapter
from parallel_device._rank.ways.moving import call_library

# From here on, adding 1 to a double may not change it, which CuPy's histogram counts on.
_LARGEST_EDGE = 2.0**52


def _in_common_dtype(on: Card, operands: Any, dtypes: str) -> list[Any]:
    """Cast the operands to one dtype. Decline if it is not in `dtypes`, or one is empty."""
    arrays = [as_adapter(on, x) for x in operands]
    dtype = np.result_type(*(x.dtype for x in arrays))
    if dtype.char not in dtypes or not all(x.size for x in arrays):
        decline()
    return [as_adapter(on, x, dtype) for x in arrays]


def _widened(dtype: DType) -> DType:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def _product(name: str, on: Card, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    a, b = _in_common_dtype(on, [a, b], "ilqfdFD")
    if not a.ndim or not b.ndim or (name != "tensordot" and (args or kwargs)):
        decline()
    return call_library(on, getattr(on.xp, name), a, b, *args, **kwargs)


for _name in "matmul", "dot", "tensordot":
    way(getattr(np, _name))(functools.partial(_product, _name))
way(".dot")(functools.partial(_product, "dot"))


@way(np.einsum)
def _einsum(on: Card, subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        decline()
    return call_library(on, on.xp.einsum, subscripts, *_in_common_dtype(on, operands, "fdFD"))


def _transform(
    name: str,
    on: Card,
    a: Adapter,
    n: Any = None,
    axis: int = -1,
    norm: Any = None,
    out: None = None,
) -> Any:
    is_refused = a.dtype.char == "e" or (name == "rfft" and a.dtype.kind == "c")
    if is_refused or out is not None or not a.ndim or not a.size or (n is not None and n < 1):
        decline()
    if name == "irfft":  # NumPy ignores these imaginary parts, and cuFFT may not.
        a, axis = a.astype(np.result_type(a.dtype, 1j)), range(a.ndim)[axis]
        if (n := 2 * (a.shape[axis] - 1) if n is None else n) < 2:
            decline()
        for place in [0] if n % 2 else [0, n // 2]:
            a.imag[along(axis, slice(place, place + 1))] = 0
    return call_library(on, getattr(on.xp.fft, name), a, n, axis, norm)


for _name in "fft", "ifft", "rfft", "irfft":
    way(getattr(np.fft, _name))(functools.partial(_transform, _name))


def _sort(
    name: str,
    on: Card,
    a: Adapter,
    axis: Any = -1,
    kind: Any = None,
    order: None = None,
    *,
    stable: Any = None,
) -> Any:
    # NumPy checks the options, which then do not matter, since CuPy's sort is always stable.
    np.sort(np.empty(0), kind=kind, order=order, stable=stable)
    if not a.ndim or not a.size:
        decline()
    return call_library(on, getattr(on.xp, name), a, axis)


def _partition(name: str, on: Card, a: Adapter, kth: Any, axis: Any = -1) -> Any:
    """Sort, which also partitions. CuPy's own partition does not put NaN last."""
    length, places = a.size if axis is None else a.shape[axis], np.asarray(kth)
    if places.dtype.kind not in "iu" or ((places < -length) | (places >= length)).any():
        decline()
    return _sort(name, on, a, axis)


way(np.sort)(functools.partial(_sort, "sort"))
way(np.argsort, ".argsort")(functools.partial(_sort, "argsort"))
way(np.partition)(functools.partial(_partition, "sort"))
way(np.argpartition, ".argpartition")(functools.partial(_partition, "argsort"))


@way(np.searchsorted, ".searchsorted")
def _searchsorted(on: Card, a: Any, v: Any, side: str = "left", sorter: None = None) -> Any:
    """Guard CuPy's search, which takes any `side`, and is not trusted with a NaN in the table."""
    a, v = _in_common_dtype(on, [a, v], "bhilqBHILQefd")
    if side not in ("left", "right") or sorter is not None or a.ndim != 1 or np.isnan(a[-1]):
        decline()
    a, v = (as_adapter(on, x, _widened(a.dtype)) for x in (a, v))
    return call_library(on, on.xp.searchsorted, a, v, side)


def _scan(
    name: str, on: Card, a: Adapter, axis: Any = None, dtype: Any = None, out: None = None
) -> Any:
    dtype = getattr(np, name)(np.empty(0, a.dtype), dtype=dtype).dtype
    if out is not None or dtype.char not in "ilqILQfdFD" or not a.ndim or not a.size:
        decline()
    if a.ndim == 1 and axis in (0, -1):  # Only with no axis does CuPy scan in one pass, by CUB.
        axis = None
    wide = as_adapter(on, as_adapter(on, a, dtype), _widened(dtype))
    return as_adapter(on, call_library(on, getattr(on.xp, name), wide, axis, wide.dtype), dtype)


for _name in "cumsum", "cumprod":
    way(getattr(np, _name), f".{_name}")(functools.partial(_scan, _name))


@way("accumulate")
def _accumulate(on: Card, ufunc: np.ufunc, array: Adapter, axis: Any = 0, dtype: Any = None) -> Any:
    if ufunc not in (np.add, np.multiply) or axis is None:
        decline()
    return _scan("cumsum" if ufunc is np.add else "cumprod", on, array, axis, dtype)


@way(np.bincount)
def _bincount(on: Card, x: Adapter, /, weights: Any = None, minlength: int = 0) -> Any:
    if not x.size or not np.can_cast(x.dtype, np.intp):
        decline()
    if weights is not None:
        weights = as_adapter(on, weights).astype(np.float64, casting="safe", copy=False)
    return call_library(on, on.xp.bincount, as_adapter(on, x, np.intp), weights, minlength)


@way(np.histogram)
def _histogram(
    on: Card,
    a: Adapter,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    """Count between edges that NumPy makes, since CuPy's differ in the last bit.

    NaNs become infinities first, or CuPy would count them.
    """
    if density or isinstance(bins, str) or a.dtype.kind not in "iuf" or not a.size:
        decline()
    if weights is not None and (weights := as_adapter(on, weights)).dtype.char not in "fd":
        decline()
    bins, range = np.asarray(bins), range and tuple(map(_on_host, range))
    extremes = [_on_host(a.min()), _on_host(a.max())] if range is None and not bins.ndim else []
    edges = np.histogram_bin_edges(np.array(extremes, a.dtype), bins[()], range)
    if len(edges) < 2 or not (abs(edges.astype(float)) < _LARGEST_EDGE).all():
        decline()
    values = as_adapter(on, a, np.float64)
    counts, _ = call_library(
        on,
        on.xp.histogram,
        np.where(np.isnan(values), np.inf, values),
        as_adapter(on, edges.astype(float)),
        weights=None if weights is None else as_adapter(on, weights, np.float64),
    )
    return as_adapter(on, counts, None if weights is None else weights.dtype), as_adapter(on, edges)


def _on_host(number: Any) -> Any:
    return np.asarray(number)[()] if type(number) is Adapter else number
