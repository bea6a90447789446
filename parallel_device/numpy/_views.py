"""The functions that give a view, through which writes are seen both ways."""

from __future__ import annotations

import functools
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parallel_device._base.arrays import (
    Array,
    Hosted,
    Shape,
    has_gaps,
    meta_array,
    with_zeros_in_gaps,
)
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import handler
from parallel_device._sharding.blocks import locally
from parallel_device._sharding.fusion.ops import Part
from parallel_device._sharding.rules.writing import plan_write
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut
from parallel_device._sharding.views import undoing
from parallel_device.numpy._addresses import Addresses
from parallel_device.numpy._calls import apply
from parallel_device.numpy._derivations import ByRules, Derivation, PartOfEach, Reshape
from parallel_device.numpy._orders import layout_stand_in
from parallel_device.numpy._placing import SplitBase, is_split, new_view


@handler(Family.TRANSPOSE)
def _transpose(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    # Each axis of the stand-in is as long as its number.
    order = function.call(meta_array(range(x.ndim)), *args, **kwargs).shape
    return new_view(x, x._view.transposed(order))


@handler(np.flip)
def _flip(function: Function, m: Any, axis: Any = None) -> Any:
    axes = axes_of(m.ndim, axis)
    return m[tuple(slice(None, None, -1 if a in axes else 1) for a in range(m.ndim))]


@handler(np.broadcast_to)
def _broadcast(function: Function, array: Any, shape: Any, subok: bool = False) -> Any:
    shape = np.broadcast_to(meta_array(array.shape), shape).shape
    view = new_view(array, array._view.broadcast(shape))
    view._is_writeable = False
    return view


@handler(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _at_least(function: Function, *arrays: Any) -> Any:
    if len(arrays) > 1:
        return tuple(apply(function, (x,), {}) for x in arrays)
    [x] = arrays
    if not is_split(x):
        return NotImplemented
    shape = function.call(meta_array(x.shape)).shape
    return x if shape == x.shape else x.reshape(shape)


@handler(np.squeeze, np.expand_dims)
def _with_other_ones(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _view_in_shape(x, function.call(meta_array(x.shape), *args, **kwargs).shape, None)


@handler(np.reshape)
def _reshape(function: Function, x: Any, *args: Any, copy: Any = None, **kwargs: Any) -> Any:
    shape = function.call(meta_array(x.shape), *args, **kwargs).shape
    order = next((arg for arg in args if isinstance(arg, str)), kwargs.get("order"))
    if _is_column_major(x, order):
        return _view_in_shape(x.T, shape[::-1], copy).T
    return _view_in_shape(x, shape, copy)


@handler(np.ravel, np.ndarray.flatten)
def _ravel(function: Function, x: Any, order: Any = "C") -> Any:
    np.ravel(0, order)  # It may raise.
    if _is_column_major(x, order):
        x = x.T
    elif order in ("K", "k") and (axes := x._view.memory_order()):
        x = x.transpose(axes)
    is_view = function.canonical is np.ravel and layout_stand_in(x).flags.c_contiguous
    return _view_in_shape(x, (x.size,), not is_view)


@handler(np.real, np.imag)
def _part(function: Function, x: Any) -> Any:
    is_real = function.canonical is np.real
    if x.dtype.kind == "c":
        return _view_of_part(x, Part().then("real" if is_real else "imag"))
    if is_real:
        return x
    zeros = np.zeros_like(x, order="A")
    zeros.flags.writeable = False
    return zeros


@handler(np.ndarray.view)
def _reinterpret(function: Function, x: Any, dtype: Any = None, type: Any = None) -> Any:
    if any(dtype is own for own in (None, Hosted._public, SplitBase.public, np.ndarray)):
        return x[...]
    stand_in = layout_stand_in(x).view(dtype) if type is None else None
    if stand_in.__class__ is not np.ndarray or stand_in.ndim != x.ndim:
        return NotImplemented
    x = _with_gaps_filled(x)
    if stand_in.itemsize == x.itemsize:
        return _view_of_part(x, Part().then("view", stand_in.dtype))
    if stand_in.dtype.names and has_gaps(stand_in.dtype):
        return NotImplemented
    forward = functools.partial(_viewed_as, stand_in.dtype)
    return _view_like(stand_in, x, ByRules(x._view, forward, _viewed_as_before))


@handler(np.diagonal, np.linalg.diagonal, sliding_window_view)
def _read_only(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("writeable") or not is_split(x):
        return NotImplemented

    def forward(whole: Any) -> Any:
        return function.call(whole, *args, **kwargs)

    view = _view_like(forward(layout_stand_in(x)), x, ByRules(x._view, forward, _never))
    view._is_writeable = False
    return view


@handler(np.einsum)
def _einsum(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Give a transposition, or the diagonal of a matrix, as a view."""
    if len(args) != 2 or kwargs or not isinstance(args[0], str) or not is_split(x := args[1]):
        return NotImplemented
    old, _, new = args[0].replace(" ", "").partition("->")
    if not (old.isalpha() and len(old) == x.ndim and sorted(set(old)) == sorted(new)):
        return NotImplemented
    stand_in = np.einsum(args[0], layout_stand_in(x))
    if len(new) == x.ndim:
        return x.transpose(list(map(old.index, new)))
    if x.ndim != 2:
        return NotImplemented
    return _view_like(stand_in, x, ByRules(x._view, cast(Any, np.diagonal), _with_diagonal))


def _with_diagonal(diagonal: Tiled, whole: Tiled) -> Tiled:
    return plan_write(whole, np.diag_indices(len(diagonal)), diagonal, None)(False)


def fields_of(x: SplitBase, names: str | list[str]) -> Any:
    step = ("index", names) if isinstance(names, str) else ("fields", tuple(names))
    return _view_of_part(x, Part().then(*step))


def _with_gaps_filled(x: Any) -> Any:
    """If it shows only some fields of an older form, the same elements with all of theirs."""
    if not has_gaps(x.dtype):
        return x
    found = x._memory.find(
        x._memory.addresses.through(x._view), lambda own: own.itemsize == x.itemsize
    )
    return x if found is None else new_view(x, found[1], found[0])


def _view_of_part(x: Any, part: Part) -> Any:
    """A view of part of each element."""
    stand_in = part.of(layout_stand_in(x))
    if order := x._view.memory_order():
        inner = range(x.ndim, stand_in.ndim)
        return _view_of_part(x.transpose(order), part).transpose([*undoing(order), *inner])
    derivation = PartOfEach(x._view, part, stand_in.dtype, stand_in.shape[x.ndim :])
    return _view_like(stand_in, x, derivation)


def _viewed_as(dtype: np.dtype[Any], x: Tiled) -> Tiled:
    # No new element may lie across two blocks.
    unit = np.lcm(dtype.itemsize, x.dtype.itemsize).item()
    names, units = x.tiling.even_cut(x.shape[-1] * x.itemsize // unit, x.tiling.axes[-1])
    old, new = (
        x.tiling.with_cut(x.ndim - 1, Cut(names, tuple(n * unit // size for n in units)))
        for size in (x.itemsize, dtype.itemsize)
    )
    return Tiled(locally(_block_as, x.retiled(old), dtype), new)


def _viewed_as_before(new: Tiled, old: Tiled) -> Tiled:
    return _viewed_as(old.dtype, new)


def _block_as(block: Array, dtype: np.dtype[Any]) -> Array:
    return np.asarray(with_zeros_in_gaps(block), order="C").view(dtype)


def _never(new: Tiled, old: Tiled) -> Tiled:
    raise AssertionError("A read-only view was written to.")


def _view_in_shape(x: Any, shape: Shape, copy: bool | None) -> Any:
    """Reshape in row-major order. `copy` means what it does to `np.reshape`."""
    if not copy:
        if (window := x._view.with_ones(shape)) is not None:
            return new_view(x, window)
        try:
            stand_in = layout_stand_in(x).reshape(shape, copy=False)
        except ValueError:
            if copy is not None:
                raise
        else:
            if (whole := _with_gaps_filled(x)).dtype != x.dtype:
                return _view_in_shape(whole, shape, copy).view(x.dtype)
            return _view_like(stand_in, x, Reshape(x._view, shape))
    result = x.copy().reshape(shape)
    if is_split(result):
        result._base = None
    return result


def _view_like(stand_in: Array, x: SplitBase, derivation: Derivation) -> Any:
    """The view that NumPy made as `stand_in`, of a `layout_stand_in` of `x`."""
    first: Any = stand_in
    while first.base is not None:
        first = first.base
    offset = x._memory.addresses.through(x._view).offset + _address(stand_in) - _address(first)
    wanted = Addresses(offset, stand_in.shape, stand_in.strides)
    memory, view = x._memory.derived(derivation, wanted, stand_in.dtype)
    return new_view(x, view, memory)


def _address(array: Array) -> int:
    return int(array.ctypes.data)


def _is_column_major(x: SplitBase, order: Any) -> bool:
    return order in ("F", "f") or (order in ("A", "a") and layout_stand_in(x).flags.fnc)
