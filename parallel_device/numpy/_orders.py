"""The order of a result's axes and bytes in memory, which decides what a view of it shows."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import is_ufunc_method, signature_of
from parallel_device._sharding.fusion.recording import Order, order_of
from parallel_device._sharding.views import StridedView, row_major_strides, undoing
from parallel_device.numpy._placing import SplitBase, from_tiled, is_split, lazy_snapshot, new_view

# The results of these may follow their operands' order. Those of other functions are row-major.
_FAMILIES = {Family.ELEMENTWISE, Family.REDUCTION, Family.SCAN, Family.SORT, Family.ALONG_AXIS}
_FAMILIES |= {Family.FOURIER, Family.JOIN, Family.PICK}
_FOLLOWING: set[Any] = {np.append, np.block, np.column_stack, np.cross, np.diff, np.dstack, np.i0}
_FOLLOWING |= {np.insert, np.matmul, np.pad, np.roll, np.select, np.setdiff1d, np.sort_complex}
_FOLLOWING |= {np.trace, np.tril, np.triu, np.vecdot}
_FOLLOWING |= {np.unique_all, np.unique_counts, np.unique_inverse, np.unique_values}
# These may give another order even from row-major operands.
_TURNING = {np.apply_along_axis, np.argwhere, np.delete, np.einsum, np.unique}
# Arguments that say nothing of the order, and what takes their place beside a miniature.
_REPLACED: dict[str, Any] = {"kth": 0, "pad_width": 1, "s": None, "edge_order": 1, "count": None}
_REPLACED |= {"ddof": 0, "correction": 0, "offset": 0, "func1d": lambda *_, **__: [0, 0]}
_NOT_ARRAYS = "axis", "axes", "reps", "order", "signature", "dtype", "shift"
# A miniature grows with each axis, so on very many it would cost as much as the call.
_LENGTH, _MOST_ELEMENTS = 3, 2**16


def layout_stand_in(x: SplitBase, is_writeable: bool = False) -> Array:
    """An array laid out as `x` would be in NumPy, for that to judge. It must never be read."""
    if not is_split(x):
        return cast(Array, x)
    strides = x._memory.strides_of(x._view)
    # `as_strided` would rebuild the dtype from its description, and take padding for a field.
    stand_in = as_strided(
        np.empty(1, f"V{x.dtype.itemsize}"), x.shape, strides, writeable=is_writeable
    )
    return stand_in.view(x.dtype)


def order_for(x: Any, order: Any) -> Order:
    """The order of axes in memory that NumPy's `order` asks for, given an array to be like."""
    letter = "K" if order is None else str(order).upper()
    if letter == "K" and is_split(x) and x._view.compact() == x._view:
        return cast(Order, x._view.memory_order())
    stand_in = layout_stand_in(x)
    if letter == "K":  # An axis that repeats its elements comes last.
        return order_of(x.shape, [abs(stride) + 1 for stride in stand_in.strides])
    is_fortran = letter == "F" or (letter == "A" and stand_in.flags.fnc)
    return tuple(reversed(range(x.ndim))) if is_fortran and x.ndim > 1 else None


def common_order(operands: Sequence[Any], ndim: int) -> Order:
    """The order of a ufunc's result. Only strided views and NumPy's arrays count as operands."""
    if ndim < 2:
        return None
    layouts = [
        (x.shape, x.strides if type(x) is np.ndarray else _strides_like(x))
        for x in operands
        if type(x) in (StridedView, np.ndarray) and x.shape
    ]
    return _iteration_order(*layouts)


def in_numpys_order(function: Function, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """What a rule gave for that call, laid out as NumPy's result for miniatures is."""
    results = result if isinstance(result, tuple | list) else [result]
    ndim = max((x.ndim for x in results if _is_array(x)), default=0)
    arrays = [x for x in nests.flatten_arguments(args, kwargs)[0] if _is_array(x)]
    if not ndim or not _may_differ(function, args, kwargs, arrays, ndim):
        return result
    sizes = (math.prod(_small_shape(x)) for x in [*arrays, *results] if _is_array(x))
    if max(sizes) > _MOST_ELEMENTS:
        return result
    models = None
    # The call itself has succeeded, so only the miniatures can be at fault.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        models = _call_on_miniatures(function, args, kwargs)
    if not isinstance(result, tuple | list):
        return _lay_out_as(models, result, arrays)
    pairs = zip(models or [None] * len(result), result, strict=True)
    items = [_lay_out_as(model, x, arrays) for model, x in pairs]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)


def reorder(x: Any, order: Order) -> Any:
    """Lay out a new array that nobody else holds in that order. No blocks are copied."""
    if order == order_of(x.shape, layout_stand_in(x).strides):
        return x
    axes = order or tuple(range(x.ndim))
    if not is_split(x):
        return x.transpose(axes).copy().transpose(undoing(axes))
    turned = from_tiled(lazy_snapshot(x.transpose(axes)), x._placement)
    result = new_view(turned, turned._view.transposed(undoing(axes)))
    result._base = None
    return result


def _strides_like(view: StridedView) -> tuple[int, ...]:
    """Strides that compare as the view's do."""
    count = len(view.starts)
    return tuple(count - axis if axis >= 0 else 0 for axis in view.axes)


@functools.lru_cache(maxsize=1024)
def _iteration_order(*layouts: tuple[Shape, tuple[int, ...]]) -> Order:
    if not any(order_of(*layout) for layout in layouts):
        return None
    stand_ins = [as_strided(np.empty(1, "u1"), np.minimum(n, 2), by) for n, by in layouts]
    result = np.nditer([*stand_ins, None], ["zerosize_ok"]).operands[-1]
    return order_of(result.shape, result.strides)


def _may_differ(function: Function, args: Any, kwargs: Any, arrays: list[Any], ndim: int) -> bool:
    """Whether NumPy's result may be other than row-major and in native byte order."""
    fn = function.canonical
    if fn is np.repeat or not (function.family in _FAMILIES or fn in _FOLLOWING or fn in _TURNING):
        return False
    if not all(x.dtype.isnative for x in arrays):
        return True
    is_turning = fn in _TURNING or (fn is operator.getitem and type(args[1]) is tuple)
    is_turning |= "order" in kwargs
    orders = map(_own_order, arrays)
    return ndim > 1 and (is_turning or any(orders))


def _own_order(x: Any) -> Any:
    return x._view.memory_order() if is_split(x) else order_of(x.shape, x.strides)


def _call_on_miniatures(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    fn = function.canonical
    if fn is operator.getitem:
        items = args[1] if type(args[1]) is tuple else (args[1],)
        return _miniature(args[0])[tuple(map(_small_index, items))]
    if fn is np.einsum:  # Its lists are labels.
        return fn(*[_miniature(x) if _is_array(x) else x for x in args], **kwargs)
    has_names = not isinstance(fn, np.ufunc) and not is_ufunc_method(function.call)
    names = signature_of(fn).parameters if has_names else ()

    def small(name: str, value: Any) -> Any:
        if name in ("obj", "indices"):
            is_one = isinstance(value, slice) or (fn is np.delete and np.size(value) == 1)
            return 0 if is_one else _small_index(value)
        if name == "n":
            return 1 if fn is np.diff else _LENGTH
        if name == "reps":
            return np.minimum(value, 2)
        return _REPLACED.get(name, value if name in _NOT_ARRAYS else _small_operand(value))

    given = [small(*pair) for pair in zip([*names, *[""] * len(args)], args, strict=False)]
    return function.call(*given, **{name: small(name, x) for name, x in kwargs.items()})


def _small_operand(x: Any) -> Any:
    if isinstance(x, list | tuple | range) and not any(map(_is_array, nests.leaves_of(x))):
        return _miniature(np.asarray(x))
    return nests.map_leaves(lambda leaf: _miniature(leaf) if _is_array(leaf) else leaf, x)


def _small_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, bool | np.bool):
        return item
    if isinstance(item, slice):
        return slice(None)
    small = _miniature(item if _is_array(item) else np.asarray(item))
    return small if small.dtype == bool else small * np.int8(0)


def _small_shape(x: Any) -> Shape:
    return tuple(min(length, _LENGTH) for length in x.shape)


def _miniature(x: Any) -> Array:
    """A few ones, with the order of `x`, its repeats, and gaps if it has."""
    stand_in = layout_stand_in(x)
    shape = _small_shape(x)
    order = order_of(x.shape, stand_in.strides) or range(x.ndim)
    width = 1 if stand_in.flags.forc else 2
    steps = row_major_strides(tuple(shape[axis] for axis in order))
    strides = [
        steps[place] * width * x.itemsize if stride else 0
        for place, stride in zip(undoing(order), stand_in.strides, strict=True)
    ]
    return np.ndarray(shape, x.dtype, np.ones(math.prod(shape) * width, x.dtype), 0, strides)


def _lay_out_as(model: Any, x: Any, operands: list[Any]) -> Any:
    if not (_is_array(x) and isinstance(model, np.ndarray) and model.ndim == x.ndim > 0):
        return x
    if any(x is y or _is_view_of(x, y) for y in operands):
        return x
    if not model.dtype.isnative and x.dtype == model.dtype.newbyteorder("="):
        x = x.astype(model.dtype)
    return reorder(x, order_of(x.shape, model.strides))


def _is_view_of(x: Any, other: Any) -> bool:
    return is_split(x) and is_split(other) and x._memory.is_shared_with(other._memory)


def _is_array(x: Any) -> bool:
    return isinstance(x, SplitBase | np.ndarray)
