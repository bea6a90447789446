"""Reading and writing by index. Every write to a split array ends here."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, is_array_like, read_only
from parallel_device._base.signals import HeldSignals
from parallel_device._functions.table import describe
from parallel_device._kernels.code import cast, where
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._sharding.composing import without_extra_axes
from parallel_device._sharding.fusion import access
from parallel_device._sharding.fusion.buffers import BufferView
from parallel_device._sharding.fusion.ops import WithPart
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.rules.writing import plan_write
from parallel_device._sharding.views import StridedView, is_integer
from parallel_device.numpy._calls import apply, as_ours, placement_among
from parallel_device.numpy._elementwise import as_input, is_numeric, record_elementwise
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._memory import Memory
from parallel_device.numpy._placing import (
    OURS,
    SplitBase,
    is_at_hand,
    is_selection,
    is_split,
    new_view,
    snapshot,
    tape_of,
)
from parallel_device.numpy._selections import as_write, select_lazily
from parallel_device.numpy._views import fields_of

GETITEM = describe(operator.getitem)
# The driver writes this many elements itself sooner than the ranks could be told to.
_FEW_ELEMENTS, _FEW_FROM_HOST = 65_536, 524_288


def get_item(x: SplitBase, index: Any) -> Any:
    if (place := _element_at(x._view, index)) is not None:
        with (tape := tape_of(x)).lock:
            element = _read_element(tape, x._memory, place)
        # NumPy's record is a view. Ours is a copy, so it refuses a write that would be lost.
        return read_only(np.array(element))[()] if type(element) is np.void else element
    if (view := x._view.indexed(index)) is not None:
        return new_view(x, view, x._memory) if x._memory._parent is None else _narrow(x, view)
    if _names_fields(x, index):
        return fields_of(x, index)
    if _is_mask_of(x, index) and (selection := select_lazily(x, index)) is not None:
        return selection
    return apply(GETITEM, (x, index), {})


def set_item(x: SplitBase, index: Any, value: Any) -> None:
    check_writeable(x)
    if type(value) is SplitBase.public and _set_plainly(x, index, value):
        return
    if is_selection(value) and _is_mask_of(x, index) and _set_selection(x, index, value):
        return
    if (place := _element_at(x._view, index)) is not None:
        _set_element(x, place, gathered(value))
    elif (view := x._view.indexed(index)) is not None:
        target = _narrow(x, view)
        _set_view(target, target._view, as_ours(value))
    elif _names_fields(x, index):
        fields_of(x, index)[...] = value
    elif _is_mask_of(x, index) and np.ndim(value) == 0 and is_numeric(x.dtype):
        value = _cast_for_assignment(x.dtype, gathered(value))
        write(x, x._view, where, [as_ours(index), value, x])
    else:
        write_picked(x, index, value)


def _set_plainly(x: SplitBase, index: Any, value: SplitBase) -> bool:
    """Record a write of a pending result to a view of its shape and dtype, if it is just that."""
    if value._selection is not None or (view := x._view.indexed(index)) is None:
        return False
    memory, tape = value._memory, tape_of(x)
    is_alike = view.shape == value._view.shape and memory.dtype == x._memory.dtype
    if not (is_alike and view.shape and memory.family.tape is tape and memory is not x._memory):
        return False
    with tape.lock:
        if (buffer := memory.buffer()).tensor is not None:
            return False
        target, view = x._memory.narrowed(view)
        target.assign(view, cast, [BufferView(buffer, value._view)])
    return True


def check_writeable(x: SplitBase) -> None:
    if not x._is_writeable:
        raise ValueError("assignment destination is read-only")


def write(x: SplitBase, view: StridedView, fn: Callable[..., Any], operands: Sequence[Any]) -> None:
    """Record a write of `fn(*operands)` to that view of the memory of `x`."""
    placement_among([x, *operands])  # It refuses a mixture of devices.
    with tape_of(x).lock:
        x._memory.assign(view, fn, list(map(as_input, operands)))


def write_picked(x: Any, index: Any, value: Any, ufunc: np.ufunc | None = None) -> None:
    """Do `x[index] = value`, or else `ufunc.at`, with any index."""
    index, value = nests.map_leaves(as_ours, (index, value))
    placement_among(nests.leaves_of([x, index, value]))
    with (tape := tape_of(x)).lock:
        buffer = x._memory.buffer()
        if x._view != buffer.kind.whole:
            part = record_elementwise(cast, [x], x.shape, x.dtype, x._placement)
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
        old = x._memory.buffer()
        in_place = old.is_private and old.claims == 1 and can_defer_errors()
        with HeldSignals(lets_repeats_through=True):
            if in_place:
                old.tensor = None  # If this fails, it is lost.
            x._memory.replace(perform(in_place).buffer(is_private=True))


def _set_selection(x: SplitBase, mask: Any, value: SplitBase) -> bool:
    with tape_of(x).lock:
        if (statement := as_write(x, mask, value)) is not None:
            write(x, x._view, *statement)
        return statement is not None


def _narrow(x: SplitBase, view: StridedView) -> Any:
    memory, view = x._memory.narrowed(view)
    return new_view(x, view, memory)


def _read_element(tape: NodeTape, memory: Memory, place: tuple[int, ...]) -> Any:
    memory, place, part = memory.source_of(place)
    element = access.read_element(tape, memory.buffer(), place)
    return part.read(np.array(element, memory.dtype))[()] if part.steps else element


def _set_element(x: SplitBase, place: tuple[int, ...], value: Any) -> None:
    holder = np.empty(1, x.dtype)
    holder[0] = value
    element = holder.reshape(())
    with (tape := tape_of(x)).lock:
        memory, place, part = x._memory.source_of(place)
        view = StridedView(place, (), (), ())
        if part.steps:
            tape.flush_if_small()
            if access.blocks_in_reach(tape, buffer := memory.buffer()) is None:
                return memory.assign(view, WithPart(part), [element, BufferView(buffer, view)])
            element, new = np.array(access.read_element(tape, buffer, place), memory.dtype), element
            part.of(element)[...] = new
        if not access.write_element(tape, memory.buffer_to_write(), place, element[()]):
            memory.assign(view, cast, [element])


def _set_view(x: SplitBase, view: StridedView, value: Any) -> None:
    most = _FEW_ELEMENTS if is_split(value) or np.isscalar(value) else _FEW_FROM_HOST
    is_few = math.prod(view.shape) <= most
    if is_split(value):
        if value._memory is x._memory and value._view == view:  # As `x[i] += y` ends.
            return
        if value.dtype != x.dtype:
            np.empty(0, x.dtype)[...] = np.empty(0, value.dtype)  # It may raise, or warn.
            if not (is_numeric(value.dtype) and is_numeric(x.dtype) and can_defer_errors()):
                value = value.astype(x.dtype)
        if is_few and not x._memory.is_all(view) and is_at_hand(value) and is_at_hand(x):
            value = value.numpy()
    if not is_split(value):
        value = _cast_for_assignment(x.dtype, gathered(value))
    value = without_extra_axes(value, view.shape)
    if is_few and not is_split(value) and not x._memory.is_all(view):
        with (tape := tape_of(x)).lock:
            if access.write(tape, BufferView(x._memory.buffer_to_write(), view), value):
                return
    write(x, view, cast, [value])


def _cast_for_assignment(dtype: np.dtype[Any], value: Any) -> Array:
    if not np.isscalar(value):
        return np.asarray(value, dtype)
    element = np.empty((), dtype)
    element[...] = value
    return element


def _element_at(view: StridedView, index: Any) -> tuple[int, ...] | None:
    """Where in the buffer the one element is that this index names, if it does."""
    items = index if type(index) is tuple else (index,)
    if len(items) != len(view.shape) or slice in map(type, items):
        return None
    place = list(view.starts)
    for item, axis, step, length in zip(items, view.axes, view.steps, view.shape, strict=True):
        if type(item) is not int:
            if not is_integer(item):
                return None
            item = operator.index(item)
        if not -length <= item < length:
            return None
        if axis >= 0:
            place[axis] += item % length * step
    return tuple(place)


def _names_fields(x: SplitBase, index: Any) -> bool:
    names = index if type(index) is list and index else [index]
    return x.dtype.names is not None and all(isinstance(name, str) for name in names)


def _is_mask_of(x: SplitBase, index: Any) -> bool:
    is_array = isinstance(index, OURS) or type(index) is np.ndarray
    return is_array and index.dtype == bool and index.shape == x.shape
