"""Reductions: each rank reduces its block, and the ranks along the reduced axes combine those."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.context import own_position
from parallel_device._sharding.arguments import as_strong_operand, gather_options
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.composing import as_mask, miniature
from parallel_device._sharding.rules.along_axis import along_axis
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_gather, all_reduce
from parallel_device.collectives._arithmetic import accumulator_for
from parallel_device.errors import InvalidArgumentError

# The order in which these take elements does not matter, so blocks can be reduced apart.
ASSOCIATIVE: set[np.ufunc] = {np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax}
ASSOCIATIVE |= {np.logical_and, np.logical_or, np.logical_xor, np.logaddexp, np.logaddexp2}
ASSOCIATIVE |= {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.hypot, np.gcd}

_UFUNCS: dict[object, np.ufunc] = {np.sum: np.add, np.prod: np.multiply, np.min: np.minimum}
_UFUNCS |= {np.nansum: np.add, np.nanprod: np.multiply, np.nanmin: np.fmin, np.nanmax: np.fmax}
_UFUNCS |= {np.max: np.maximum, np.any: np.logical_or, np.all: np.logical_and}
_ALL_REDUCE_OPS: dict[object, str] = {np.add: "sum", np.multiply: "prod"}
_ALL_REDUCE_OPS |= {np.logical_or: "max", np.logical_and: "min"}


class _Plan:
    """The axes that a call reduces, and the ranks among which they are split."""

    def __init__(self, tiling: Tiling, axis: Any, keepdims: bool) -> None:
        self.tiling = tiling
        self.axes = axes_of(len(tiling.cuts), axis)
        self.dropped = () if keepdims else self.axes
        mesh_axes = tiling.splitting(self.axes)
        self.is_split, self.group = bool(mesh_axes), tiling.group(mesh_axes)

    def run(self, function: Function, fn: Any, x: Tiled, *args: Any) -> Tiled:
        """On the driver: the array whose blocks are `fn(block, plan, *args)`."""
        splits = enumerate(self.tiling.axes)
        kept = [() if a in self.axes else names for a, names in splits if a not in self.dropped]
        return x.like(on_ranks(function.name, fn, x, self, *args), kept)

    def candidates(self, block: Array, reduced: Callable[[Array], list[Any]]) -> Any:
        """Each rank's `reduced(block)` along a new first axis, without ranks that hold nothing."""
        shape = [1 if axis in self.axes else length for axis, length in enumerate(block.shape)]
        is_empty = any(block.shape[axis] == 0 for axis in self.axes)
        own = reduced(np.zeros_like(block, shape=shape) if is_empty else block)
        own = [part[None][: 0 if is_empty else 1] for part in own]
        return all_gather(own, group=self.group) if self.is_split else own


@rule(*_UFUNCS)
def _reduction(function: Function, a: Any, axis: Any = None, dtype: Any = None, **rest: Any) -> Any:
    options = rest if dtype is None else {"dtype": dtype, **rest}
    fn = function.canonical
    return _reduced(function.via(fn), _UFUNCS[fn], a, axis, **options)


@rule(np.ufunc.reduce)
def _ufunc_reduce(
    function: Function, array: Any, axis: Any = 0, dtype: Any = None, **options: Any
) -> Any:
    if (ufunc := cast(Any, function.call).__self__) not in ASSOCIATIVE:
        return along_axis(function, array, axis, dtype, **options)
    return _reduced(function, ufunc, array, axis, dtype=dtype, **options)


def _reduced(
    function: Function,
    ufunc: np.ufunc,
    a: Any,
    axis: Any,
    keepdims: bool = False,
    where: Any = True,
    **options: Any,
) -> Any:
    """Reduce `a`. What `where` leaves out becomes neutral, and `initial` comes in at the end."""
    fn, a, options = function.call, as_strong_operand(a), gather_options(options)
    mask = {} if where is True else {"where": np.ones((), bool)}
    dtype = fn(miniature(a), axis, keepdims=True, **mask, **options).dtype
    nothing, has_initial = np.empty(0, a.dtype), options.get("initial") is not None
    start = _start_of_blocks(ufunc, dtype, options)
    if mask:
        is_idempotent = ufunc.identity is None  # So its initial value may come in many times.
        kept = {k: v for k, v in options.items() if is_idempotent or k == "dtype"}
        neutral = fn(nothing, **kept, **start)
        a = a if fn in (np.nansum, np.nanprod) else a.astype(dtype, copy=False)
        a = np.where(as_mask(where, a), a, neutral)
    if not isinstance(a, Tiled):
        return fn(a, axis, keepdims=keepdims, **options)
    plan = _Plan(a.tiling, axis if a.ndim else None, keepdims)
    if any(a.shape[reduced] == 0 for reduced in plan.axes):
        return plan.run(function, _filled, a, fn(nothing, **options))
    if ufunc in _ALL_REDUCE_OPS:
        result = plan.run(function, _all_reduced, a, fn, ufunc, dtype, start)
    else:
        result = plan.run(function, _gathered, a, fn, ufunc, dtype)
    return ufunc(fn(nothing, **options), result) if has_initial else result


def _start_of_blocks(ufunc: np.ufunc, dtype: DType, options: dict[str, Any]) -> dict[str, Any]:
    """The `initial` that each block needs, if a sum could end as -0.0.

    A sum starts from 0.0, which would lose that sign. Other calls get none, since it would take a
    GPU's block to the host.
    """
    if ufunc is not np.add or dtype.kind not in "fc" or "initial" not in options:
        return {}
    zero = -dtype.type(0)
    start = np.add.reduce(np.full(1, zero), initial=options["initial"])
    has_negative_zero = any(part == 0 and np.signbit(part) for part in (start.real, start.imag))
    return {"initial": zero} if has_negative_zero else {}


def _filled(block: Array, plan: _Plan, value: Any) -> Any:
    shape = [1 if axis in plan.axes else length for axis, length in enumerate(block.shape)]
    return np.full_like(block, value, value.dtype, shape=shape).squeeze(plan.dropped)


def _all_reduced(
    block: Array, plan: _Plan, fn: Any, ufunc: np.ufunc, dtype: DType, start: dict[str, Any]
) -> Any:
    # NumPy refuses a dtype that has a unit of time.
    options = {} if fn in (np.any, np.all) else {"dtype": accumulator_for(dtype).type}
    total = fn(block, plan.axes, keepdims=True, **options, **start)
    if plan.is_split:
        total = all_reduce(total, _ALL_REDUCE_OPS[ufunc], group=plan.group)
    return total.astype(dtype, copy=False).squeeze(plan.dropped)


def _gathered(block: Array, plan: _Plan, fn: Any, ufunc: np.ufunc, dtype: Any) -> Any:
    reduce = functools.partial(ufunc.reduce, dtype=dtype.type)
    [values] = plan.candidates(block, lambda x: [reduce(x, plan.axes, keepdims=True)])
    finish = fn if fn in (np.nanmin, np.nanmax) else reduce  # Those warn if all are NaN.
    return finish(values, 0).squeeze(plan.dropped)


@rule(np.argmin, np.argmax)
def _position(function: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    plan = _Plan(a.tiling, None if axis is None else operator.index(axis), keepdims)
    if any(a.shape[reduced] == 0 for reduced in plan.axes):
        raise InvalidArgumentError(f"Cannot take the {function.name} of an empty sequence.")
    return plan.run(function, _position_of, a, function.canonical, axis)


@composite(np.nanargmin, np.nanargmax)
def _position_without_nan(
    function: Function, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    is_min = function.canonical is np.nanargmin
    if a.dtype.kind in "fc" and a.size:
        if np.isnan(a).all(axis).any():
            raise InvalidArgumentError("All-NaN slice encountered")
        a = np.where(np.isnan(a), np.inf if is_min else -np.inf, a)
    return (np.argmin if is_min else np.argmax)(a, axis, keepdims=keepdims)


def _position_of(block: Array, plan: _Plan, position: Any, axis: int | None) -> Any:
    if not plan.is_split:
        return position(block, axis, keepdims=True).squeeze(plan.dropped)
    starts = [start for start, _ in plan.tiling.box(own_position())]

    def best(x: Array) -> list[Any]:
        index = position(x, axis, keepdims=True)
        if axis is not None:
            return [np.take_along_axis(x, index, axis), index + starts[axis]]
        return [np.take(x, index), _flat_index_in_whole(index, x.shape, starts, plan.tiling.shape)]

    values, indices = plan.candidates(block, best)
    # NaN wins, as in NumPy, and so does the first of equals.
    extreme = np.take_along_axis(values, position(values, 0, keepdims=True), 0)
    wins = (values == extreme) | (values != values)
    return np.where(wins, indices, np.iinfo(np.intp).max).min(0).squeeze(plan.dropped)


def _flat_index_in_whole(index: Any, shape: Shape, starts: list[int], whole: Shape) -> Any:
    """`np.unravel_index` and its inverse would do, but they need values, which may be abstract."""
    return sum(
        (index // math.prod(shape[axis + 1 :]) % shape[axis] + start) * math.prod(whole[axis + 1 :])
        for axis, start in enumerate(starts)
    )
