"""Reading and writing by index. Every write to a split array ends here."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape, is_array_like, read_only
from parallel_device._functions.table import describe
from parallel_device._fusion import access, recording
from parallel_device._fusion.statements import View
from parallel_device._fusion.window import Window, is_integer
from parallel_device._kernels.code import cast, where
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._sharding.rules.writing import plan_write
from parallel_device.numpy._calls import apply, as_ours, home_among
from parallel_device.numpy._elementwise import as_input, is_numeric, made
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placed import (
    OURS,
    Placed,
    is_at_hand,
    is_selection,
    is_split,
    snapshot,
    tape_of,
    viewing,
)
from parallel_device.numpy._selections import as_write, before_writing_to, selected
from parallel_device.numpy._views import fields_of

GETITEM = describe(operator.getitem)
# The driver writes this many elements itself sooner than the ranks could be told to.
_FEW_ELEMENTS, _FEW_FROM_HOST = 65_536, 524_288


def get_item(x: Placed, index: Any) -> Any:
    if (place := _element_at(x._window, index)) is not None:
        with (tape := tape_of(x)).lock:
            element = access.read_element(tape, x._memory.storage(), place)
        # NumPy's record is a view. Ours is a copy, so it refuses a write that would be lost.
        return read_only(np.array(element))[()] if type(element) is np.void else element
    if (window := x._window.indexed(index)) is not None:
        return viewing(x, window)
    if _names_fields(x, index):
        return fields_of(x, index)
    if _is_mask_of(x, index) and (selection := selected(x, index)) is not None:
        return selection
    return apply(GETITEM, (x, index), {})


def set_item(x: Placed, index: Any, value: Any) -> None:
    check_writeable(x)
    if is_selection(value) and _is_mask_of(x, index) and _set_selection(x, index, value):
        return
    before_writing_to(x)
    if (place := _element_at(x._window, index)) is not None:
        _set_element(x, place, gathered(value))
    elif (window := x._window.indexed(index)) is not None:
        _set_window(x, window, as_ours(value))
    elif _names_fields(x, index):
        fields_of(x, index)[...] = value
    elif _is_mask_of(x, index) and np.ndim(value) == 0 and is_numeric(x.dtype):
        value = _on_host_as(x.dtype, gathered(value))
        write(x, x._window, where, [as_ours(index), value, x])
    else:
        write_picked(x, index, value)


def check_writeable(x: Placed) -> None:
    if not x._is_writeable:
        raise ValueError("assignment destination is read-only")


def write(x: Placed, window: Window, fn: Callable[..., Any], operands: Sequence[Any]) -> None:
    home_among([x, *operands])
    with tape_of(x).lock:
        before_writing_to(x)
        x._memory.assign(window, fn, list(map(as_input, operands)))


def write_picked(x: Any, index: Any, value: Any, ufunc: np.ufunc | None = None) -> None:
    """With any index: `x[index] = value`, or else `ufunc.at`."""
    index, value = nests.map_leaves(as_ours, (index, value))
    home_among(nests.leaves_of([x, index, value]))
    with (tape := tape_of(x)).lock:
        before_writing_to(x)
        storage = x._memory.storage()
        if x._window != storage.whole:
            part = made(cast, [x], x.shape, x.dtype, x._home)
            write_picked(part, index, value, ufunc)
            x[...] = part
            return

        def for_rule(leaf: Any) -> Any:
            if is_split(leaf):
                return snapshot(leaf, may_be_kept=leaf._memory.is_shared_with(x._memory))
            return np.asarray(gathered(leaf)) if is_array_like(leaf) else gathered(leaf)

        tape.flush()
        index, value = nests.map_leaves(for_rule, (index, value))
        perform = plan_write(snapshot(x, may_be_kept=False), index, value, ufunc)
        storage = x._memory.storage()
        in_place = storage.is_private and can_defer_errors()
        if in_place:
            storage.written_in = -1  # If this fails, it is lost.
        x._memory.replace(recording.storage_of(perform(in_place), is_private=True))


def _set_selection(x: Placed, mask: Any, value: Placed) -> bool:
    with tape_of(x).lock:
        if (statement := as_write(x, mask, value)) is not None:
            write(x, x._window, *statement)
        return statement is not None


def _set_element(x: Placed, place: tuple[int, ...], value: Any) -> None:
    element = np.empty(1, x.dtype)
    element[0] = value
    with (tape := tape_of(x)).lock:
        storage = x._memory.storage()
        x._memory.will_change()
        if not access.write_element(tape, storage, place, element[0]):
            write(x, Window(place, (), (), ()), cast, [element.reshape(())])


def _set_window(x: Placed, window: Window, value: Any) -> None:
    is_few = math.prod(window.shape) <= (
        _FEW_ELEMENTS if is_split(value) or np.isscalar(value) else _FEW_FROM_HOST
    )
    if is_split(value):
        if value._memory is x._memory and value._window == window:  # As `x[i] += y` ends.
            return
        if value.dtype != x.dtype:
            np.empty(0, x.dtype)[...] = np.empty(0, value.dtype)  # It may raise, or warn.
            if not (is_numeric(value.dtype) and is_numeric(x.dtype) and can_defer_errors()):
                value = value.astype(x.dtype)
        if is_few and not x._memory.is_all(window) and is_at_hand(value) and is_at_hand(x):
            value = value.numpy()
    if not is_split(value):
        value = _on_host_as(x.dtype, gathered(value))
    value = _fitting(value, window.shape)
    if is_few and not is_split(value) and not x._memory.is_all(window):
        with (tape := tape_of(x)).lock:
            view = View(x._memory.storage(), window)
            x._memory.will_change()
            if access.write(tape, view, value):
                return
    write(x, window, cast, [value])


def _on_host_as(dtype: np.dtype[Any], value: Any) -> Array:
    if not np.isscalar(value):
        return np.asarray(value, dtype)
    element = np.empty((), dtype)
    element[...] = value
    return element


def _fitting(value: Any, shape: Shape) -> Any:
    """NumPy lets a value have more axes than its target, if they are of length 1."""
    if value.shape != shape:
        extra = max(value.ndim - len(shape), 0)
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        if set(value.shape[:extra]) - {1} or any(have not in (1, want) for have, want in pairs):
            raise ValueError(
                f"could not broadcast input array from shape {value.shape} into shape {shape}"
            )
        value = value[(0,) * extra + (...,)] if extra else value
    return value


def _element_at(window: Window, index: Any) -> tuple[int, ...] | None:
    """Where in the storage the one element is that this index names, if it does."""
    items = index if type(index) is tuple else (index,)
    if len(items) != len(window.shape) or slice in map(type, items):
        return None
    place = list(window.starts)
    for item, axis, step, length in zip(
        items, window.axes, window.steps, window.shape, strict=True
    ):
        if type(item) is not int:
            if not is_integer(item):
                return None
            item = operator.index(item)
        if not -length <= item < length:
            return None
        if axis >= 0:
            place[axis] += item % length * step
    return tuple(place)


def _names_fields(x: Placed, index: Any) -> bool:
    names = index if type(index) is list and index else [index]
    return x.dtype.names is not None and all(isinstance(name, str) for name in names)


def _is_mask_of(x: Placed, index: Any) -> bool:
    is_array = isinstance(index, OURS) or type(index) is np.ndarray
    return is_array and index.dtype == bool and index.shape == x.shape
