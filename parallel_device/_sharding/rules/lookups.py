"""Looking elements up in a table. Whichever of the two is small goes to every rank."""

import functools
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._functions.table import describe
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.arguments import as_strong_operand, gather_options, place_beside
from parallel_device._sharding.blocks import blockwise, on_ranks
from parallel_device._sharding.composing import miniature
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled
from parallel_device.collectives import all_reduce
from parallel_device.errors import InvalidArgumentError


@rule(np.searchsorted)
def _searchsorted(
    function: Function, a: Any, v: Any, side: Any = "left", sorter: Any = None
) -> Any:
    a, v = as_strong_operand(a), as_strong_operand(v)
    np.searchsorted(miniature(a), miniature(v), side)
    if sorter is not None:
        return np.searchsorted(_in_order(a, as_strong_operand(sorter)), v, side)
    search = functools.partial(_places, side=side)
    if _fits_beside(a, v):
        return _with_tables(search, v, a)
    if _fits_beside(v, a):
        return _added_over_table(search, v, a)
    # Sort the two together. Of equal elements, those that are joined first stay first.
    parts, start = ([v.ravel(), a], 0) if side == "left" else ([a, v.ravel()], a.size)
    order: Any = np.argsort(np.concatenate(parts), stable=True) - start
    is_query = (order >= 0) & (order < v.size)
    return np.cumsum(~is_query)[is_query][np.argsort(order[is_query])].reshape(v.shape)


@rule(np.digitize)
def _digitize(function: Function, x: Any, bins: Any, right: Any = False) -> Any:
    x, bins = as_strong_operand(x), as_strong_operand(bins)
    np.digitize(miniature(x), miniature(bins), right)
    if _fits_beside(bins, x):
        return _with_tables(functools.partial(np.digitize, right=right), x, bins)
    side: Any = "left" if right else "right"
    if not np.any(bins[1:] < bins[:-1]):
        return np.searchsorted(bins, x, side)
    if np.any(bins[1:] > bins[:-1]):
        raise InvalidArgumentError("bins must be monotonically increasing or decreasing")
    return bins.size - np.searchsorted(bins[::-1], x, side)


@rule(np.interp)
def _interp(function: Function, x: Any, xp: Any, fp: Any, *args: Any, **options: Any) -> Any:
    x, xp, fp = map(as_strong_operand, (x, xp, fp))
    if any(_is_split(table) and not _fits_beside(table, x) for table in (xp, fp)):
        unimplemented("interp in a large table")
    options |= dict(zip(["left", "right", "period"], args, strict=False))
    return _with_tables(functools.partial(np.interp, **gather_options(options)), x, xp, fp)


@rule(np.isin)
def _isin(
    function: Function,
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Any = None,
) -> Any:
    x, table = as_strong_operand(element), as_strong_operand(test_elements)
    np.isin(miniature(x), miniature(table), kind=kind)
    if not _fits_beside(table, x) and not _fits_beside(x, table):
        table = np.unique(table)
    if _fits_beside(table, x):
        return _with_tables(functools.partial(np.isin, invert=invert), x, table)
    if _fits_beside(x, table):
        found = _added_over_table(np.isin, x, table) > 0
    else:
        found = table[np.minimum(np.searchsorted(table, x), table.size - 1)] == x
    return ~found if invert else found


def _places(v: Array, a: Array, side: Any) -> Any:
    return np.searchsorted(a, v, side)


def _in_order(a: Any, sorter: Any) -> Any:
    if sorter.dtype.kind not in "iu" or sorter.ndim != 1:
        raise TypeError("sorter must be a vector of integers.")
    if sorter.shape != a.shape or (a.size and not 0 <= sorter.min() <= sorter.max() < a.size):
        raise InvalidArgumentError(f"sorter must hold the {a.size} indices of the array.")
    is_on_host = isinstance(sorter, Tiled) and not isinstance(a, Tiled)
    return (place_beside(a, sorter, 0) if is_on_host else a)[sorter]


def _is_split(x: Any) -> bool:
    return isinstance(x, Tiled) and bool(x.tiling.used)


def _fits_beside(table: Any, x: Any) -> bool:
    """Whether every rank has all of `table`, or can take it without much more memory."""
    if not _is_split(table) and (isinstance(table, Tiled) or not _is_split(x)):
        return True
    share = x.size // x.tiling.block_count if isinstance(x, Tiled) else 0
    return bool(table.size <= max(share, LARGE_ELEMENTS))


def _with_tables(fn: Any, x: Any, *tables: Any) -> Any:
    """`fn(block, *tables)`, which has one result for each element."""
    like = next((each for each in (x, *tables) if isinstance(each, Tiled)), None)
    if like is None:
        return fn(x, *tables)
    if not isinstance(x, Tiled):
        x = place_beside(x, like, int(np.argmax(x.shape)) if x.size > LARGE_ELEMENTS else None)
    whole = [place_beside(table, like) if isinstance(table, Tiled) else table for table in tables]
    return blockwise(describe(fn), (x, *whole), x.tiling)


def _added_over_table(fn: Any, x: Any, table: Any) -> Any:
    """The sum of `fn(x, block)` over the blocks of `table`."""
    if not isinstance(table, Tiled):
        table = place_beside(table, x, 0)
    x = place_beside(x, table)
    return Tiled(on_ranks("search", _added, table, x, fn, table.tiling.holders), x.tiling)


def _added(block: Array, x: Array, fn: Any, group: GroupSpec) -> Any:
    return all_reduce(fn(x, block), group=group)
