"""Reading and writing by index. CuPy wraps one that is out of range, and lets two writes race."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import along
from parallel_device._kernels.code import cast
from parallel_device._rank.adapter import Adapter, Card, adapted, bare, decline, is_basic, way
from parallel_device._rank.ways.arithmetic import apart_from, as_adapter, compute

# The dtypes in which CuPy's atomic ops are NumPy's. Those on singles lose the smallest numbers.
_ATOMIC: dict[np.ufunc, str] = {np.add: "ilqILQd", np.maximum: "ilqILQ", np.minimum: "ilqILQ"}


class _Index:
    """An index that NumPy would accept, with its arrays on the card."""

    def __init__(self, on: Card, x: Adapter, index: Any) -> None:
        items = [_as_item(on, item) for item in (index if type(index) is tuple else (index,))]
        widths, axis = list(map(_axes_taken, items)), 0
        self._arrays: list[
            tuple[Any, int]
        ] = []  # Those of integers, and the lengths of their axes.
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


def _as_values(on: Card, x: Adapter, value: Any) -> Any:
    """What is to be stored in `x`, as an adapter or a scalar. NumPy casts host values."""
    if type(value) is Adapter:
        np.empty(0, x.dtype)[...] = np.empty(0, value.dtype)  # It may warn.
        return value
    host = np.empty(np.shape(value), x.dtype)
    host[...] = value
    return adapted(on, host) if host.ndim else host[()]


@way("getitem")
def _getitem(on: Card, x: Adapter, index: Any) -> Any:
    return adapted(on, x.block[_Index(on, x, index).items])


@way("setitem")
def _setitem(on: Card, x: Adapter, index: Any, value: Any) -> None:
    checked, value = _Index(on, x, index), _as_values(on, x, value)
    if is_basic(checked.items):
        _assign(on, x[checked.items], value)
    elif value.size > 1 and checked.has_repeats():
        decline()
    else:
        value = as_adapter(on, value, x.dtype)
        x.block[checked.items] = apart_from(on, x, value[...]).block


def _assign(on: Card, view: Adapter, value: Any) -> None:
    """CuPy's own copy goes wrong if the two overlap, and its fill stores -0.0 as 0.0."""
    while value.ndim > view.ndim and value.shape[0] == 1:
        value = value[0]
    if type(value) is Adapter and (value.shape, value.dtype) == (view.shape, view.dtype):
        view.block[...] = apart_from(on, view, value).block
    else:
        compute(on, cast, [value], view.dtype, view)


way(".fill")(lambda on, x, value: decline() if np.ndim(value) else _setitem(on, x, ..., value))


@way("at")
def _at(on: Card, ufunc: np.ufunc, x: Adapter, index: Any, value: Any) -> None:
    """CuPy casts the values first, where NumPy casts each result."""
    kind = value.dtype if type(value) is Adapter else np.asarray(value).dtype
    if x.dtype.char not in _ATOMIC.get(ufunc, "") or np.result_type(x.dtype, kind) != x.dtype:
        decline()
    checked, value = _Index(on, x, index), as_adapter(on, value, x.dtype).copy()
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
    index = [
        indices
        if own == axis
        else adapted(on, on.xp.arange(n))[(..., *[None] * (arr.ndim - own - 1))]
        for own, n in enumerate(arr.shape)
    ]
    return _getitem(on, arr, tuple(index))


@way(np.nonzero, ".nonzero")
def _nonzero(on: Card, a: Adapter) -> Any:
    """CuPy's own test would take the smallest singles for zero."""
    return tuple(adapted(on, own) for own in as_adapter(on, a, bool).block.nonzero())


way(np.flatnonzero)(lambda on, a: _nonzero(on, a.ravel())[0])
way(np.argwhere)(lambda on, a: np.stack(_nonzero(on, a), 1))
