"""Elementwise ops, which are recorded and not yet run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device._base import nests
from parallel_device._base.arrays import SCALARS, Shape
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import handler
from parallel_device._kernels.code import (
    WEAK_TYPES,
    as_strong,
    is_compilable,
    loop_dtypes,
    power_shortcut,
    where,
)
from parallel_device._kernels.float_errors import can_defer_errors, mild_modes
from parallel_device._sharding.fusion import recording
from parallel_device._sharding.fusion.buffers import BufferView
from parallel_device._sharding.fusion.nodes import Origin
from parallel_device._sharding.fusion.recording import Order
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.placement import Placement
from parallel_device.numpy._calls import placement_among
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._orders import common_order
from parallel_device.numpy._placing import (
    OURS,
    SplitBase,
    as_host_array,
    is_at_hand,
    is_large,
    is_split,
    new_split,
    open_placement,
    stays_split,
    tape_of,
    view_of,
)


@handler(Family.ELEMENTWISE)
def _ufunc(function: Function, *args: Any, **kwargs: Any) -> Any:
    ufunc = function.canonical
    if not isinstance(ufunc, np.ufunc) or ufunc.nout > 1 or kwargs:
        return NotImplemented
    if (operands := as_numeric(args)) is None:
        return NotImplemented
    dtype = function.call(*map(sample_of, operands)).dtype  # NumPy finds any mistake.
    ufunc, operands = simplify(ufunc, operands, dtype)
    if ufunc is np.power and dtype.kind == "i" and np.any(operands[1] < 0):
        raise ValueError("Integers to negative integer powers are not allowed.")
    return _defer(ufunc, operands, dtype)


def record_plainly(ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """The short way for a ufunc of large split arrays and numbers. None for any other call."""
    inputs, about, first = list[Any](), list[Any](), None
    for x in operands:
        if type(x) is SplitBase.public and x._selection is None:
            if first is None:
                first = x
            elif x._memory.family.tape is not first._memory.family.tape:
                return None
            about.append((x._memory.dtype, x._view))
        elif type(x) in SCALARS:
            about.append(type(x))
        else:
            return None
    if first is None or (result := _result_of(ufunc, *about)) is None:
        return None
    shape, dtype, used, order, nbytes = result
    if nbytes < first._placement.small_bytes or (modes := mild_modes()) is None:
        return None
    with (tape := first._memory.family.tape.for_caller()).lock:
        for x, wanted in zip(operands, used, strict=False):
            if type(x) is SplitBase.public:
                x = BufferView(x._memory.buffer(), x._view)
            elif type(x) in WEAK_TYPES and (x := as_strong(x, wanted)) is None:
                return None
            inputs.append(x)
        made = recording.record_map(
            tape, ufunc, inputs, shape, dtype, order, None, Origin.here(modes)
        )
        return new_split(tape, made, first._placement)


@functools.lru_cache(maxsize=4096)
def _result_of(ufunc: np.ufunc, *about: Any) -> tuple[Any, ...] | None:
    """The shape, dtype, operands' dtypes, order and width in bytes. None if NumPy would refuse."""
    views = [own[1] for own in about if type(own) is tuple]
    given = [
        own[0] if type(own) is tuple else own if own in WEAK_TYPES else np.dtype(own)
        for own in about
    ]
    try:
        *used, dtype = loop_dtypes(ufunc, given)
        shape = np.broadcast_shapes(*(view.shape for view in views))
    except (TypeError, ValueError):
        return None
    if ufunc is np.power or not shape or not all(map(is_compilable, [*used, dtype])):
        return None
    nbytes = math.prod(shape) * max(dtype.itemsize, 8)
    return shape, dtype, used, common_order(views, len(shape)), nbytes


def simplify(ufunc: Any, operands: list[Any], dtype: np.dtype[Any]) -> tuple[Any, list[Any]]:
    """The cheapest ufunc for the op, and its operands with Python's numbers in their dtypes."""
    is_power = ufunc is np.power and getattr(operands[0], "dtype", None) == dtype
    if is_power and (shortcut := power_shortcut(dtype, operands[1])):
        return shortcut, operands[:1]
    if WEAK_TYPES.isdisjoint(map(type, operands)):
        return ufunc, operands
    given = [
        type(x) if type(x) in WEAK_TYPES else getattr(x, "dtype", np.dtype(bool)) for x in operands
    ]
    pairs = zip(operands, loop_dtypes(ufunc, given), strict=False)
    strong = [as_strong(x, used) if type(x) in WEAK_TYPES else x for x, used in pairs]
    return ufunc, operands if any(x is None for x in strong) else strong


@handler(np.where)
def _where(function: Function, *args: Any) -> Any:
    if (operands := as_numeric(args)) is None:
        return NotImplemented
    dtype = np.where(*map(sample_of, operands)).dtype
    return _defer(*simplify(where, operands, dtype), dtype)


@handler(np.clip)
def _clip(function: Function, a: Any, *bounds: Any, **named: Any) -> Any:
    if not {"a_min", "a_max", "min", "max"}.issuperset(named) or len(bounds) > 2:
        return NotImplemented
    given = [named.get(n, named.get(f"a_{n}")) for n in ("min", "max")]
    low, high = list(bounds) + given[len(bounds) :]
    limits = [x for x in (low, high) if x is not None]
    if (
        not isinstance(a, OURS)
        or any(isinstance(x, Sequence) for x in limits)
        or as_numeric([a, *limits]) is None
    ):
        return NotImplemented
    samples = nests.map_leaves(sample_of, (bounds, named))
    if (dtype := function.call(sample_of(a), *samples[0], **samples[1]).dtype).kind == "c":
        return NotImplemented
    a = a.astype(dtype, copy=not limits)
    for ufunc, bound in (np.maximum, low), (np.minimum, high):
        if type(bound) is int and dtype.kind in "iu":
            bound = min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)
        a = a if bound is None else ufunc(a, bound)
    return a


@handler(np.outer, np.ufunc.outer)
def _outer(function: Function, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """Take an outer product by broadcasting, even of small vectors, since it may be large."""
    if args or kwargs or (operands := as_numeric([a, b])) is None:
        return NotImplemented
    a, b = (
        x if isinstance(x, OURS) else as_host_array(np.asarray(x), placement_among([a, b]))
        for x in operands
    )
    if function.canonical is np.outer:
        return a.ravel()[:, None] * b.ravel()
    return function.call.__self__(a[(..., *[None] * b.ndim)], b)  # type: ignore[attr-defined]


@handler(np.roll)
def _roll(function: Function, a: Any, shift: Any, axis: Any = None) -> Any:
    if not is_split(a) or not a.size or not stays_split(a.shape, a.dtype, a._placement):
        return NotImplemented
    if axis is None and a.ndim != 1:
        return NotImplemented
    axes = normalize_axis_tuple(0 if axis is None else axis, a.ndim, allow_duplicate=True)
    if (moves := np.broadcast(gathered(shift), axes)).ndim > 1:
        return NotImplemented
    shifts = [0] * a.ndim
    for steps, one in moves:
        shifts[one] = (shifts[one] + int(steps)) % a.shape[one]
    with (tape := tape_of(a)).lock:
        return new_split(tape, recording.record_roll(tape, view_of(a), shifts), a._placement)


def as_numeric(args: Sequence[Any]) -> list[Any] | None:
    """The arguments as arrays and scalars, if all are made of numbers and the op may be put off."""
    operands = []
    for x in args:
        if type(x) in (list, tuple, range):
            if any(map(is_split, nests.leaves_of(x))):
                return None
            x = np.asarray(x)
        if type(x) not in SCALARS and type(x) is not np.ndarray and not isinstance(x, OURS):
            return None
        if hasattr(x, "dtype") and not is_numeric(x.dtype):
            return None
        operands.append(x)
    return operands if can_defer_errors() else None


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isbuiltin != 2


def sample_of(x: Any) -> Any:
    """What NumPy takes as it takes `x`, but which has no elements to compute."""
    return np.empty(0, x.dtype) if isinstance(x, SplitBase | np.ndarray) else x


def _defer(fn: Callable[..., Any], operands: list[Any], dtype: np.dtype[Any]) -> Any:
    """Record an elementwise op. NotImplemented if it is small, and NumPy can do it sooner."""
    shape, placement = shape_of(operands), placement_among(operands)
    if not is_numeric(dtype):
        return NotImplemented
    ours = [x for x in operands if is_split(x)]
    if not (stays_split if ours else is_large)(shape, dtype, placement):
        is_small = not any(stays_split(x.shape, x.dtype, placement) for x in ours)
        if not shape or (is_small and all(map(is_at_hand, ours))):
            return NotImplemented
    return record_elementwise(fn, operands, shape, dtype, placement, "K")


def record_elementwise(
    fn: Callable[..., Any],
    operands: Sequence[Any],
    shape: Shape,
    dtype: np.dtype[Any],
    placement: Placement,
    order: Order | str = None,
    origin: Origin | None = None,
) -> Any:
    """Record a new split array. With the order "K", it lies in memory as its operands do."""
    if (first := next(filter(is_split, operands), None)) is None:
        placement = open_placement(placement)
    tape = NodeTape.of(placement.engine) if first is None else tape_of(first)
    with tape.lock:
        inputs = list(map(as_input, operands))
        if isinstance(order, str):
            views = [x.view if type(x) is BufferView else x for x in inputs]
            order = common_order(views, len(shape))
        view = recording.record_map(tape, fn, inputs, shape, dtype, order, origin=origin)
        return new_split(tape, view, placement)


def as_input(x: Any) -> Any:
    """An operand as a node takes it."""
    return view_of(x) if is_split(x) else gathered(x)


def shape_of(operands: Sequence[Any]) -> Shape:
    shapes = {x.shape for x in operands if type(x) not in SCALARS}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
