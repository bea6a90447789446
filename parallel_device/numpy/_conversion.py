"""`array`, `asarray`, `astype` and `copy`: the same values, in another dtype, order or place."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._functions.description import Function
from parallel_device._functions.registry import creator, handler
from parallel_device._functions.table import describe
from parallel_device._kernels.code import cast
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._sharding.composing import miniature
from parallel_device._sharding.files.sliced import as_source, is_sliceable
from parallel_device._sharding.placement import Placement
from parallel_device.numpy._calls import apply_by_rule, as_ours, placement_among
from parallel_device.numpy._elementwise import is_numeric, record_elementwise
from parallel_device.numpy._files import from_store
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._in_driver import from_numpy, is_fresh
from parallel_device.numpy._orders import layout_stand_in, order_for, reorder
from parallel_device.numpy._placing import (
    OURS,
    SplitBase,
    adopt_result,
    copied,
    is_at_hand,
    is_large,
    is_split,
    placement_of,
    stays_split,
)

_COPY_MODES: dict[Any, bool | None] = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}


@creator(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    **options: Any,
) -> Any:
    x = as_ours(object)
    copy = _COPY_MODES.get(getattr(copy, "name", None), copy)
    is_map = isinstance(x, np.memmap) and (subok or not copy)
    if is_sliceable(x) and copy is not False and not is_map and not (subok and _may_be_masked(x)):
        x, copy = from_store(as_source(x)), None
    if _holds_split(x) and np.dtype(dtype).kind not in "OV" and not options:
        if copy is False:
            raise ValueError("Unable to avoid a copy while making an array of a sequence.")
        x, copy = reorder(np.stack([asarray(item) for item in x]), None), None
    if is_split(x):
        if options:
            np.array(miniature(x), dtype, **options)  # It may raise.
        x = _convert(x, dtype, order, copy)
        return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x
    placement, host = placement_among([x]), gathered(x)
    options |= {"order": order, "subok": subok, "ndmin": ndmin}
    may_copy = type(x) is np.ndarray and copy is not False and is_fresh(x)
    if may_copy and is_large(x.shape, x.dtype, placement):
        # To split NumPy's own array is the way to place it, and makes the only copy.
        return copied(np.array(x, dtype, copy=None, **options), placement)
    return from_numpy(np.array(host, dtype, copy=copy, **options), [x], [host], placement)


@creator(np.asarray)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, like: Any = None
) -> Any:
    if isinstance(a, OURS) and dtype is order is copy is None:
        return a
    return array(a, dtype, copy=copy, order=order)


@creator(np.asanyarray)
def asanyarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, like: Any = None
) -> Any:
    return array(a, dtype, copy=copy, order=order, subok=True)


@creator(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@creator(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@creator(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    x = asarray(a, dtype, order)
    if x.dtype.kind in "fc" and not np.isfinite(x).all():
        raise ValueError("array must not contain infs or NaNs")
    return x


@creator(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    x = asanyarray(a)
    if not is_split(x):
        host = gathered(x)
        return from_numpy(np.require(host, dtype, requirements), [x], [host], placement_among([x]))
    np.require(np.empty(0), None, requirements)  # It may raise.
    letters = {name[0].upper() for name in requirements or ()}
    x = asarray(x, dtype, min(letters & {"C", "F"}, default=None))
    return x if all(x.flags[letter] for letter in letters & {"A", "O", "W"}) else x.copy("A")


@creator(np.from_dlpack)
def from_dlpack(x: Any, /, *, copy: Any = None) -> Any:
    return asarray(x if isinstance(x, OURS) else np.from_dlpack(x, copy=copy), copy=copy)


@handler(np.astype)
def _astype(function: Function, x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    function.call(np.empty(0, x.dtype), dtype, *args, **kwargs)  # It may raise, or warn.
    options = dict(zip(["order", "casting", "subok", "copy"], args, strict=False)) | kwargs
    if options.get("casting") == "same_value":
        return NotImplemented
    return _convert(x, np.dtype(dtype), options.get("order"), options.get("copy", True) or None)


@handler(np.copy)
def _copy(function: Function, a: Any, order: Any = None, subok: bool = False) -> Any:
    return _convert(a, None, order or ("K" if function.call is np.copy else "C"), True)


def move_to(x: Any, placement: Placement) -> Any:
    """`x` on that device: itself, a host array that shows it, or else a copy."""
    if not isinstance(x, OURS) or (own := placement_of(x)) is placement:
        return x
    if placement.is_named and own.is_named and own.device is placement.device:
        return x
    return adopt_result(x.numpy() if isinstance(x, SplitBase) else gathered(x), placement)


def _convert(x: Any, dtype: Any, order: Any, copy: bool | None) -> Any:
    """A split array in that dtype and order. `copy` means what it does to `np.array`."""
    np.empty(0).copy(order)  # It may raise.
    wanted = x.dtype if dtype is None else np.dtype(dtype)
    if not copy and wanted == x.dtype and _has_order(x, order):
        return x if wanted.metadata in (None, x.dtype.metadata) else x.view(wanted)
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    placement = x._placement
    on_ranks = stays_split(x.shape, x.dtype, placement) or is_large(x.shape, wanted, placement)
    if wanted.hasobject or wanted.shape or not x.ndim or (not on_ranks and is_at_hand(x)):
        return adopt_result(gathered(x, "astype").astype(wanted, order or "K"), placement)
    if wanted != x.dtype and not (
        is_numeric(wanted) and is_numeric(x.dtype) and can_defer_errors()
    ):
        result = apply_by_rule(describe(np.astype), (x, wanted), {}, placement)
        return reorder(result, order_for(x, order))
    return record_elementwise(cast, [x], x.shape, wanted, placement, order_for(x, order))


def _has_order(x: Any, order: Any) -> bool:
    letter: Any = str(order).upper()
    return letter not in ("C", "F") or bool(layout_stand_in(x).flags[letter])


def _holds_split(x: Any) -> bool:
    """Whether it is a list or a tuple with a split array somewhere in it."""
    if not isinstance(x, list | tuple):
        return False
    leaves = nests.leaves_of(x)
    return SplitBase.public in set(map(type, leaves)) and any(map(is_split, leaves))


def _may_be_masked(store: Any) -> bool:
    return isinstance(store[(slice(0, 1),) * len(store.shape)], np.ma.MaskedArray)
