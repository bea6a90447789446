"""Copying, joining and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import Array, along
from parallel_device._functions.description import Function
from parallel_device._functions.registry import routine
from parallel_device._host.expressions import copy_into, new_array
from parallel_device._kernels.code import is_compilable, is_usual


def are_row_major(*arrays: Any) -> bool:
    """Whether all are arrays of one usual dtype, from which NumPy would make row-major results."""
    if not all(type(x) is np.ndarray and x.dtype == arrays[0].dtype for x in arrays):
        return False
    steps = ([step for step, n in zip(x.strides, x.shape, strict=True) if n > 1] for x in arrays)
    is_ordered = all(a > b > 0 for own in steps for a, b in itertools.pairwise(own))
    return is_ordered and all(is_usual(x.dtype) and is_compilable(x.dtype) for x in arrays)


def _can_join(arrays: Any) -> bool:
    return type(arrays) in (list, tuple) and are_row_major(*arrays)


@routine(np.copy, np.array)
def _copy(function: Function, a: Any) -> Any:
    if type(a) in (list, tuple):
        return _stack(function, a)
    if not are_row_major(a):
        return NotImplemented
    return copy_into(new_array(a.shape, a.dtype), a)


@routine(np.concatenate)
def _concatenate(function: Function, arrays: Sequence[Array], /, axis: Any = 0) -> Any:
    if not _can_join(arrays):
        return NotImplemented
    axis = normalize_axis_index(axis, arrays[0].ndim)
    [(before, after)] = {(x.shape[:axis], x.shape[axis + 1 :]) for x in arrays if x.ndim > axis}
    ends = list(itertools.accumulate(x.shape[axis] for x in arrays))
    if not all(x.flags.c_contiguous and min(x.shape) > 1 for x in arrays):
        # Axes of one element leave NumPy a choice of order, which a miniature shows.
        small = [x[tuple(slice(2) for _ in x.shape)] for x in arrays]
        if not np.concatenate(small, axis).flags.c_contiguous:
            return NotImplemented
    out = new_array((*before, ends[-1], *after), arrays[0].dtype)
    for x, end in zip(arrays, ends, strict=True):
        copy_into(out[along(axis, slice(end - x.shape[axis], end))], x)
    return out


@routine(np.stack)
def _stack(function: Function, arrays: Sequence[Array], axis: Any = 0) -> Any:
    if not _can_join(arrays):
        return NotImplemented
    return _concatenate(function, [np.expand_dims(x, axis) for x in arrays], axis)


@routine(np.vstack, np.hstack)
def _stack_along(function: Function, tup: Sequence[Array]) -> Any:
    if not _can_join(tup):
        return NotImplemented
    if function.canonical is np.vstack:
        return _concatenate(function, list(map(np.atleast_2d, tup)))
    return _concatenate(function, tup, int(tup[0].ndim > 1))


@routine(np.pad)
def _pad(function: Function, array: Any, pad_width: Any, mode: Any = "constant") -> Any:
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if mode != "constant" or not are_row_major(array) or widths.dtype != int or widths.min() < 0:
        return NotImplemented
    out = new_array(tuple((array.shape + widths.sum(1)).tolist()), array.dtype)
    inside = [slice(before, before + n) for (before, _), n in zip(widths, array.shape, strict=True)]
    for axis, span in enumerate(inside):
        out[along(axis, slice(span.start))] = out[along(axis, slice(span.stop, None))] = 0
    copy_into(out[tuple(inside)], array)
    return out
