"""Functions that NumPy can do on one slab of an array at a time, and so on several at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import fft
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from parallel_device._base.arrays import Array, along
from parallel_device._functions.description import Function
from parallel_device._functions.names import signature_of
from parallel_device._functions.options import unknown_options
from parallel_device._functions.registry import routine
from parallel_device._host.expressions import copy_into, new_array
from parallel_device._host.routines.copies import are_row_major
from parallel_device._kernels.threads import in_parallel, pool

SLAB, _SHORTEST_RUN = 64 * 1024, 128
# For each function of many elements: the argument that has them.
_LOOK_UPS: dict[Any, str] = {np.interp: "x", np.searchsorted: "v", np.take: "indices"}
_ONE_AXIS_AT_A_TIME: dict[Any, Any] = dict.fromkeys([fft.fft2, fft.fftn], (fft.fft, fft.fft))
_ONE_AXIS_AT_A_TIME |= dict.fromkeys([fft.ifft2, fft.ifftn], (fft.ifft, fft.ifft))
_ONE_AXIS_AT_A_TIME |= dict.fromkeys([fft.rfft2, fft.rfftn], (fft.rfft, fft.fft))
_ONE_AXIS_AT_A_TIME |= dict.fromkeys([fft.irfft2, fft.irfftn], (fft.irfft, fft.ifft))


def for_each(task: Callable[[int], object], count: int) -> None:
    """Divide `range(count)` among the threads. A floating-point error raises."""
    strict = np.errstate(all="raise", under="ignore")(task)
    in_parallel(lambda: strict, count, min(pool.size, pool.cores))


def for_each_slab(task: Callable[[slice], object], length: int, count: int) -> None:
    """As `for_each`, with that many even parts of `range(length)`."""
    for_each(lambda n: task(slice(length * n // count, length * (n + 1) // count)), count)


@routine(np.sort, np.argsort, np.cumsum, np.cumprod, np.argmax, np.argmin, np.median)
@routine(fft.fft, fft.ifft, fft.rfft, fft.irfft)
def _along_axis(function: Function, *args: Any, **kwargs: Any) -> Any:
    options = signature_of(function.canonical).bind(*args, **kwargs).arguments
    a, fn = options.pop("a"), function.canonical
    is_plain = options.keys() <= {"axis", "kind", "stable", "descending", "n", "norm"}
    if not (is_plain and are_row_major(a)):
        return NotImplemented
    if fn is np.sort and a.ndim == 1 and not options:
        return _sort_vector(a)
    axis = options.pop("axis", -1 if fn in (np.sort, np.argsort) or "fft" in fn.__name__ else None)
    return NotImplemented if axis is None else _across(functools.partial(fn, **options), a, axis)


def _across(fn: Callable[..., Array], a: Array, axis: int) -> Any:
    """`fn(a, axis=axis)`, in slabs of another axis."""
    axis = normalize_axis_index(axis, a.ndim)
    counts = {
        other: min(n, a.size // SLAB, int(np.prod(a.shape[other:])) // _SHORTEST_RUN)
        for other, n in enumerate(a.shape)
        if other != axis
    }
    cut = max(counts, key=lambda other: min(counts[other], 4 * pool.size), default=None)
    if cut is None or counts[cut] < 2 or a.shape[axis] == 1:
        return NotImplemented
    empty = fn(a[along(cut, slice(0))], axis=axis)
    place = cut - (empty.ndim < a.ndim and axis < cut)
    out = new_array((*empty.shape[:place], a.shape[cut], *empty.shape[place + 1 :]), empty.dtype)

    def task(span: slice) -> None:
        out[along(place, span)] = fn(a[along(cut, span)], axis=axis)

    for_each_slab(task, a.shape[cut], counts[cut])
    return out


def _sort_vector(a: Array) -> Any:
    """Sort on all cores: partitions leave pieces that can be sorted each by itself."""
    if a.dtype.kind not in "iuf" or a.itemsize < 4:
        return NotImplemented
    pieces = [out := copy_into(new_array(a.shape, a.dtype), a)]

    def halve(number: int) -> None:
        pieces[number].partition(len(pieces[number]) // 2)

    while len(pieces) < min(pool.size, pool.cores, len(a) // SLAB):
        for_each(halve, len(pieces))
        pieces = [half for piece in pieces for half in np.split(piece, [len(piece) // 2])]
    for_each(lambda number: pieces[number].sort(), len(pieces))
    return out


@routine(*_ONE_AXIS_AT_A_TIME)
def _transform(function: Function, a: Any, *, axes: Any = ..., norm: Any = None) -> Any:
    if not are_row_major(a) or a.ndim < 2:
        return NotImplemented
    if axes is ...:
        axes = (-2, -1) if function.name.endswith("2") else None
    *others, last = normalize_axis_tuple(tuple(range(a.ndim) if axes is None else axes), a.ndim)
    of_last, of_others = _ONE_AXIS_AT_A_TIME[function.canonical]
    # The order is NumPy's, since it decides the rounding.
    steps = [(of_last, last), *((of_others, axis) for axis in reversed(others))]
    for fn, axis in steps[::-1] if of_last is fft.irfft else steps:
        if (a := _across(functools.partial(fn, norm=norm), a, axis)) is NotImplemented:
            break
    return a


@routine(*_LOOK_UPS)
def _look_up(function: Function, *args: Any, **kwargs: Any) -> Any:
    fn, name = function.canonical, _LOOK_UPS[function.canonical]
    if unknown_options(fn, len(args), kwargs):
        return NotImplemented
    options = signature_of(fn).bind(*args, **kwargs).arguments
    many = options.pop(name)
    tables = [x for x in options.values() if not isinstance(x, int | float | str | None)]
    # Each slab's call must find the tables ready, or it would convert them anew.
    dtype = {np.searchsorted: getattr(many, "dtype", None), np.interp: np.dtype(float)}.get(fn)
    is_ready = all(are_row_major(x) and x.flags.c_contiguous for x in (many, *tables))
    if not is_ready or many.size < 4 * SLAB or {"out", "period", "sorter"} & options.keys():
        return NotImplemented
    if options.get("axis") not in (None, 0) or any(dtype and x.dtype != dtype for x in tables):
        return NotImplemented
    flat, count = many.reshape(-1), many.size // SLAB
    empty = fn(**options, **{name: flat[:0]})
    out = new_array(many.shape + empty.shape[1:], empty.dtype)
    rows = out.reshape(flat.size, *empty.shape[1:])

    def task(span: slice) -> None:
        rows[span] = fn(**options, **{name: flat[span]})

    for_each_slab(task, flat.size, count)
    return out
