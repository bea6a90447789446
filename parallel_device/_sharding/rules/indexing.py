"""Indexing. The integers, slices and None are applied first, and then the arrays."""

import math
import operator
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import as_array, meta_array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.arguments import place_beside
from parallel_device._sharding.blocks import blockwise
from parallel_device._sharding.layouts import LARGE_ELEMENTS, cut_of_slice
from parallel_device._sharding.rules.index_parsing import (
    Basic,
    Points,
    is_array,
    items_of,
    names_fields,
    parse_index,
    rising,
    within,
)
from parallel_device._sharding.rules.picking import pick_by_mask, pick_points
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut, Tiling


def _size_of_rows(table: Any, index: Any) -> int:
    is_lookup = getattr(index, "ndim", 0) and table.ndim > 1 and index.dtype.kind in "iu"
    return int(is_lookup and index.size * math.prod(table.shape[1:]))


@rule(operator.getitem, size=_size_of_rows)
def _getitem(function: Function, x: Any, index: Any) -> Any:
    return indexed(x, index)


def indexed(x: Any, index: Any) -> Any:
    """`x[index]`, even for a host array, which would itself gather an index that is split."""
    if not isinstance(x, Tiled):
        sharded = [leaf for leaf in nests.leaves_of(index) if isinstance(leaf, Tiled)]
        if not sharded:
            return x[index]
        x, like = as_array(x), sharded[0]
        is_small = x.size <= max(like.tiling.largest, LARGE_ELEMENTS)
        x = place_beside(x, like, None if is_small else int(np.argmax(x.shape)))
    if names_fields(index):
        return blockwise(operator.getitem, (x, index), tiling_of_fields(x, index))
    items = items_of(index, x.shape)
    parsed = parse_index(items, x.tiling, ints_are_points=any(map(is_array, items)))
    x = _basic(x, parsed.basic)
    if not parsed.arrays:
        return x
    if (lone := parsed.lone_mask()) is not None:
        axis, mask = lone
        result = pick_by_mask(x, mask, axis)
        return result if axis == parsed.place else np.moveaxis(result, axis, parsed.place)
    points = parsed.points()
    if _is_one_per_row(x, points):
        columns = points.indices[1].reshape(-1, *[1] * (x.ndim - 1))
        return np.take_along_axis(x, columns, 1)[:, 0]
    return pick_points(x, points)


def tiling_of_fields(x: Tiled, names: Any) -> Tiling:
    """A field may be an array, whose axes come last."""
    shape = meta_array((), x.dtype)[names].shape
    return x.tiling.with_cuts([*x.tiling.cuts, *map(Cut.whole, shape)])


def _is_one_per_row(x: Tiled, points: Points) -> bool:
    """Whether this is `x[np.arange(len(x)), columns]`, which needs no rank to ask another."""
    if points.axes != (0, 1) or x.tiling.axes[1] or not x.size:
        return False
    rows, columns = points.indices
    is_plain = isinstance(rows, np.ndarray) and rows.shape == columns.shape == (len(x),)
    return is_plain and np.array_equal(rows, np.arange(len(x)))


def _basic(x: Tiled, items: list[Basic]) -> Tiled:
    taking = [item for item in items if item is not None]
    wanted = [range(length)[item] for item, length in zip(taking, x.shape, strict=True)]
    x = _sliced(x, [range(one, one + 1) if isinstance(one, int) else one for one in wanted])
    if all(isinstance(item, slice) for item in items):
        return x
    x = x.without_split([axis for axis, item in enumerate(taking) if isinstance(item, int)])
    old_cuts = iter(x.tiling.cuts)
    cuts = [Cut.whole(1) if item is None else next(old_cuts) for item in items]
    kept = [cut for cut, item in zip(cuts, items, strict=True) if not isinstance(item, int)]
    local = [0 if isinstance(item, int) else item and slice(None) for item in items]
    return blockwise(operator.getitem, (x, (*local, ...)), x.tiling.with_cuts(kept), x.dtype)


def _sliced(x: Any, spans: list[range]) -> Tiled:
    """Each element stays on its rank unless its axis is reversed, so blocks may become uneven."""
    backwards = tuple(axis for axis, span in enumerate(spans) if span.step < 0)
    spans = list(map(rising, spans))
    if spans != list(map(range, x.shape)):
        slices = [tuple(map(within, spans, box)) for box in x.tiling.boxes()]
        pairs = zip(x.tiling.cuts, spans, strict=True)
        cuts = [cut_of_slice(cut, span.start, span.step, len(span)) for cut, span in pairs]
        x = blockwise(operator.getitem, (x,), x.tiling.with_cuts(cuts), x.dtype, each=slices)
    sliced: Tiled = np.flip(x, backwards) if backwards else x
    return sliced
