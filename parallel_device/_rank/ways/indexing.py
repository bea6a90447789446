"""Reading and writing by index. CuPy wraps one that is out of range, and lets two writes race."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import along
from parallel_device._kernels.code import cast
from parallel_device._rank.adapter import Adapter, Card, adapted, bare, decline, is_basic, way
from parallel_device._rank.ways.arithmetic import as_adapter, compute, copy_if_overlapping

# The dtypes in which CuPy's atomic ops are NumPy's. Those on singles lose the smallest numbers.
_ATOMIC: dict[np.ufunc, str] = {np.add: "ilqILQd", np.maximum: "ilqILQ", np.minimum: "ilqILQ"}


class _CheckedIndex:
    """An index that is known to be in range, with its arrays on the card."""

    def __init__(self, on: Card, x: Adapter, index: Any) -> None:
        items = [_as_item(on, item) for item in (index if type(index) is tuple else (index,))]
        widths, axis = list(map(_axes_taken, items)), 0
        self._arrays: list[tuple[Any, int]] = []  # Each array of integers, and its axis's length.
        for place, (item, width) in enumerate(zip(items, widths, strict=True)):
            if type(item) is Adapter and item.dtype != bool:
                length = x.shape[axis] if axis < x.ndim else 0
                if item.size and np.any((item >= np.intp(length)) | (item < np.intp(-length))):
                    decline()
                self._arrays.append((item, length))
            axis += max(x.ndim - sum(widths), 0) if item is ... else width
            items[place] = bare(item)
        self.items = tuple(items)

    def has_repeats(self) -> bool:
        """Whether its arrays of integers may pick an element twice."""
        flat: Any = 0
        for array, length in self._arrays:
            flat = flat * length + array % length
        if np.size(flat) < 2:
            return False
        flat = np.sort(flat.ravel())
        return bool(np.any(flat[1:] == flat[:-1]))


def _as_item(on: Card, item: Any) -> Any:
    if isinstance(item, np.integer):
        return int(item)
    if type(item) is not tuple and is_basic(item):
        return item
    array = as_adapter(on, item)
    if array.dtype == bool:
        return array if array.ndim else decline()
    if not np.can_cast(array.dtype, np.intp):
        decline()
    return as_adapter(on, array, np.intp)


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if type(item) is Adapter and item.dtype == bool else 1


def _as_stored(on: Card, x: Adapter, value: Any) -> Any:
    """Convert what is assigned to `x` to an adapter or a scalar. NumPy casts host values."""
    if type(value) is Adapter:
        np.empty(0, x.dtype)[...] = np.empty(0, value.dtype)  # It may warn.
        return value
    host = np.empty(np.shape(value), x.dtype)
    host[...] = value
    return adapted(on, host) if host.ndim else host[()]


@way("getitem")
def _getitem(on: Card, x: Adapter, index: Any) -> Any:
    return adapted(on, x.block[_CheckedIndex(on, x, index).items])


@way("setitem")
def _setitem(on: Card, x: Adapter, index: Any, value: Any) -> None:
    checked, value = _CheckedIndex(on, x, index), _as_stored(on, x, value)
    if is_basic(checked.items):
        _assign(on, x[checked.items], value)
    elif value.size > 1 and checked.has_repeats():
        decline()
    else:
        value = as_adapter(on, value, x.dtype)
        x.block[checked.items] = copy_if_overlapping(on, x, value[...]).block


def _assign(on: Card, view: Adapter, value: Any) -> None:
    """Write to a view. CuPy's own copy goes wrong on an overlap, and fills with 0.0 for -0.0."""
    while value.ndim > view.ndim and value.shape[0] == 1:
        value = value[0]
    if type(value) is Adapter and (value.shape, value.dtype) == (view.shape, view.dtype):
        view.block[...] = copy_if_overlapping(on, view, value).block
    else:
        compute(on, cast, [value], view.dtype, view)


way(".fill")(lambda on, x, value: decline() if np.ndim(value) else _setitem(on, x, ..., value))


@way("at")
def _at(on: Card, ufunc: np.ufunc, x: Adapter, index: Any, value: Any) -> None:
    """Run `ufunc.at`, unless it needs a cast: CuPy casts the values, and NumPy each result."""
    kind = value.dtype if type(value) is Adapter else np.asarray(value).dtype
    if x.dtype.char not in _ATOMIC.get(ufunc, "") or np.result_type(x.dtype, kind) != x.dtype:
        decline()
    checked, value = _CheckedIndex(on, x, index), as_adapter(on, value, x.dtype).copy()
    if is_basic(checked.items):
        ufunc(view := x[checked.items], value, out=view)
    else:
        getattr(on.xp, ufunc.__name__).at(x.block, checked.items, value.block)


@way(np.take, ".take")
def _take(on: Card, a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
    a, indices = as_adapter(on, a), as_adapter(on, indices)
    if mode != "raise" or indices.dtype == bool:
        decline()
    if axis is None:
        return _getitem(on, a.ravel(), indices)
    return _getitem(on, a, along(normalize_axis_index(operator.index(axis), a.ndim), indices))


@way(np.take_along_axis)
def _take_along_axis(on: Card, arr: Adapter, indices: Adapter, axis: Any = -1) -> Any:
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    if indices.ndim != arr.ndim or indices.dtype == bool:
        decline()

    def numbers_along(own: int) -> Any:
        return adapted(on, on.xp.arange(arr.shape[own]))[(..., *[None] * (arr.ndim - own - 1))]

    index = (indices if own == axis else numbers_along(own) for own in range(arr.ndim))
    return _getitem(on, arr, tuple(index))


@way(np.nonzero, ".nonzero")
def _nonzero(on: Card, a: Adapter) -> Any:
    """Cast to bool first, since CuPy's own test would take the smallest singles for zero."""
    return tuple(adapted(on, own) for own in as_adapter(on, a, bool).block.nonzero())


way(np.flatnonzero)(lambda on, a: _nonzero(on, a.ravel())[0])
way(np.argwhere)(lambda on, a: np.stack(_nonzero(on, a), 1))
