"""Cutting an array into parts, and putting parts in or leaving them out."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import along, cut, meta_array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import (
    arrayed,
    part,
    small_argument,
    stretched,
    with_ndim,
    with_one_axis,
)
from parallel_device._sharding.dispatch import unimplemented
from parallel_device.errors import InvalidArgumentError

_MOST_INSERTIONS = 256  # Each takes a few steps.


@composite(np.split, np.array_split)
def _split(function: Function, ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    ary = arrayed(ary)
    where = small_argument(indices_or_sections, f"{function.name} with positions")
    shapes = [x.shape for x in function.canonical(meta_array(ary.shape), where.tolist(), axis)]
    axis = normalize_axis_index(axis, ary.ndim)
    if not where.ndim:
        return cut(ary, [shape[axis] for shape in shapes], axis)
    return [part(ary, axis, *ends) for ends in itertools.pairwise([0, *where.tolist(), None])]


@composite(np.vsplit, np.hsplit, np.dsplit)
def _split_one_way(function: Function, ary: Any, indices_or_sections: Any) -> Any:
    ary = arrayed(ary)
    function.canonical(meta_array(ary.shape), 1)
    axis = {np.vsplit: 0, np.hsplit: min(ary.ndim - 1, 1), np.dsplit: 2}[function.canonical]
    return np.split(ary, indices_or_sections, axis)


@composite(np.unstack)
def _unstack(function: Function, x: Any, /, *, axis: Any = 0) -> Any:
    x = np.moveaxis(x, axis, 0)
    return tuple(x[index] for index in range(x.shape[0]))


@composite(np.delete)
def _delete(function: Function, arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = with_one_axis(arrayed(arr), axis)
    length = arr.shape[axis]
    if isinstance(obj, slice):
        gone: Any = range(length)[obj]
        if gone.step == 1:
            return _without(arr, axis, gone.start, gone.start + len(gone))
    elif (mask := arrayed(obj)).dtype == bool:
        if mask.shape != (length,):
            raise InvalidArgumentError(f"delete needs a mask of shape {(length,)}.")
        return arr[along(axis, ~mask)]
    else:
        obj = small_argument(obj, "delete with positions") if mask.size else []
        if mask.size == 1 and mask.dtype.kind in "iu":
            start = range(length)[obj.item()]
            return _without(arr, axis, start, start + 1)
    kept = np.ones(length, bool)
    kept[obj] = False
    return arr[along(axis, kept)]


def _without(x: Any, axis: int, start: int, stop: int) -> Any:
    return _joined([part(x, axis, 0, start), part(x, axis, stop, None)], axis)


def _joined(parts: list[Any], axis: int) -> Any:
    """In the first part's dtype, which `concatenate` would strip of gaps and byte order."""
    whole, dtype = np.concatenate(parts, axis), parts[0].dtype
    return whole if whole.dtype == dtype and dtype.metadata is None else whole.astype(dtype)


@composite(np.insert)
def _insert(function: Function, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = with_one_axis(arrayed(arr), axis)
    places = _places(obj, arr.shape[axis])
    is_plain = isinstance(given := arrayed(values), np.ndarray)
    values = np.array(values, arr.dtype) if is_plain else np.astype(given, arr.dtype)
    values = with_ndim(values, arr.ndim)
    if not places.ndim:
        values = np.moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    if set(values.shape[: -arr.ndim]) == {1}:  # An assignment ignores those axes.
        values = np.reshape(values, values.shape[-arr.ndim :])
    values = stretched(values, arr.shape, axis, count)
    parts, start = [], 0
    for index, place in sorted(enumerate(places.ravel().tolist()), key=operator.itemgetter(1)):
        new = values if places.size == 1 else part(values, axis, index, index + 1)
        parts += [part(arr, axis, start, place), new]
        start = place
    return _joined([*parts, part(arr, axis, start, None)], axis)


def _places(obj: Any, length: int) -> Any:
    """Where `insert` puts its values, counted from the start."""
    if isinstance(obj, slice):
        obj = range(length)[obj]
    if np.size(obj) > _MOST_INSERTIONS:
        unimplemented(f"insert at more than {_MOST_INSERTIONS} places")
    places = np.asarray(obj)
    if places.ndim > 1 or (places.dtype == bool and not places.ndim):
        raise InvalidArgumentError("insert needs an integer, a slice or a vector of positions.")
    places = np.flatnonzero(places) if places.dtype == bool else places
    places = places.astype(np.intp, casting="same_kind" if places.size else "unsafe")
    if (abs(places) > length).any():
        raise IndexError(f"A position is out of bounds for an axis of length {length}.")
    return np.where(places < 0, places + length, places)
