"""Running totals: each rank scans its block, and takes in the totals of the blocks before it."""

from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, along
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.context import own_position
from parallel_device._sharding.blocks import blockwise, collectively, dtype_from
from parallel_device._sharding.composing import miniature, with_one_axis
from parallel_device._sharding.rules.along_axis import along_axis
from parallel_device._sharding.rules.reductions import ASSOCIATIVE
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_gather

_CARRIED_BY: dict[object, np.ufunc] = {np.cumsum: np.add, np.cumprod: np.multiply}
_CARRIED_BY |= {np.nancumsum: np.add, np.nancumprod: np.multiply}
# Unlike `accumulate`, these stay on a GPU.
_SCAN_OF: dict[np.ufunc, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}


@rule(*_CARRIED_BY)
def _scan(function: Function, a: Any, axis: Any = None, dtype: Any = None) -> Tiled:
    return _scanned(function.via(function.canonical), *with_one_axis(a, axis), dtype)


@rule(np.ufunc.accumulate)
def _accumulate(function: Function, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    if _ufunc_of(function) not in ASSOCIATIVE:
        return along_axis(function, array, axis, dtype)
    function.call(miniature(array), axis, dtype)
    [axis] = axis if isinstance(axis, tuple) else [axis or 0]
    return _scanned(function, *with_one_axis(array, axis), dtype)


@composite(np.cumulative_sum, np.cumulative_prod)
def _cumulative(
    function: Function, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
) -> Any:
    function.canonical(miniature(x), axis=axis, dtype=dtype, include_initial=include_initial)
    ufunc: Any = np.add if function.canonical is np.cumulative_sum else np.multiply
    totals = ufunc.accumulate(np.atleast_1d(x), axis, dtype)
    if not include_initial:
        return totals
    [axis] = axis if isinstance(axis, tuple) else [axis or 0]
    nothing = totals[along(axis % totals.ndim, slice(0))]
    return np.concatenate([ufunc.reduce(nothing, axis, dtype, keepdims=True), totals], axis)


def _ufunc_of(function: Function) -> np.ufunc:
    return _CARRIED_BY.get(function.canonical) or cast(Any, function.call).__self__


def _scanned(function: Function, a: Tiled, axis: int, dtype: Any) -> Tiled:
    kind = dtype_from(function.call, a, axis, dtype)
    scanned = blockwise(function, (a, axis, dtype), a.tiling, kind, is_fresh=True)
    if not a.tiling.axes[axis]:
        return scanned
    args = scanned, _ufunc_of(function), axis, a.tiling
    return collectively(function.name, _carried, args, a.tiling, kind)


def _carried(block: Array, ufunc: np.ufunc, axis: int, tiling: Tiling) -> Any:
    names, lengths = tiling.cuts[axis]
    group = tiling.group(names)
    totals = all_gather(block[along(axis, slice(-1, None))], axis, group=group)
    count = sum(map(bool, lengths[: own_position(group)]))  # An empty block has no total.
    if not count:
        return block
    # A reduction would start from the identity, which changes -0.0 and complex infinities.
    scan = _SCAN_OF.get(ufunc, ufunc.accumulate)
    running = scan(totals[along(axis, slice(count))], axis, block.dtype.type)
    return ufunc(running[along(axis, slice(-1, None))], block)
