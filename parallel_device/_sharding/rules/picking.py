"""Picking elements with arrays: a boolean mask, or integers that name points."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base import masks
from parallel_device._base.arrays import Array, along, has_data
from parallel_device._functions.table import describe
from parallel_device._sharding.aligning import align
from parallel_device._sharding.blocks import blockwise, locally
from parallel_device._sharding.layouts import LARGE_ELEMENTS, is_lopsided
from parallel_device._sharding.rules.index_parsing import Points
from parallel_device._sharding.rules.routing import Route, broadcasting_step
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Axes, Cut, Tiling
from parallel_device.collectives import all_gather, all_to_all


def pick_by_mask(x: Tiled, mask: Any, axis: int) -> Any:
    """Only the first masked axis is split, so that the blocks' elements follow in order."""
    end, splits = axis + mask.ndim, x.tiling.axes
    names = x.tiling.splitting(range(axis, end))
    if mask.ndim > 1 and is_lopsided(x.tiling, x.shape[axis], names):
        return pick_by_mask(
            x.reshape(*x.shape[:axis], mask.size, *x.shape[end:]), mask.ravel(), axis
        )
    if not x.tiling.used and isinstance(mask, Tiled):
        names = mask.tiling.used
    splits[axis:end] = [names, *[()] * (mask.ndim - 1)]
    x = x.split_as(splits)
    mask = conform(x.engine, mask, x.tiling.with_cuts(x.tiling.cuts[axis:end]))
    blocks = locally(describe(operator.getitem).via(_under_mask), x, along(axis, mask))
    return x.like(blocks, splits[: axis + 1] + splits[end:])


def _under_mask(block: Any, index: Any) -> Any:
    """Positions take 8 bytes each, too many beside narrower elements."""
    mask = index[-1]
    if type(block) is type(mask) is np.ndarray and block.ndim == mask.ndim and block.itemsize >= 8:
        return masks.take(block, mask, masks.index_for(mask))
    return block[index]


def pick_points(x: Tiled, points: Points) -> Tiled:
    split = [index for index in points.indices if isinstance(index, Tiled) and index.tiling.used]
    if x.tiling.splitting(points.axes) and not any(_is_small_table(x, index) for index in split):
        return _fetched(x, points, split)
    own = range(x.ndim)
    labels = [range(-index.ndim, 0) for index in points.indices]
    output = points.among(range(-len(points.shape), 0), own)
    operands, tiling = align([x, *points.indices], [own, *labels], output, unsplit=points.axes)
    return blockwise(_pick, (points.axes, points.place, *operands), tiling)


def _is_small_table(x: Tiled, indices: Tiled) -> bool:
    share = indices.size // indices.tiling.block_count
    return bool(x.size <= max(share, min(indices.size, LARGE_ELEMENTS)))


def _fetched(x: Tiled, points: Points, split: list[Tiled]) -> Tiled:
    """Each rank asks the owners for its share of the points. If they are few, all get them all."""
    is_few = not split and math.prod(points.among(points.shape, x.shape)) < LARGE_ELEMENTS
    whole = x.tiling.with_cuts(list(map(Cut.whole, points.shape)))
    shares = whole if is_few else _shares(x.tiling, points, split)
    step = broadcasting_step("take", x, [(index, shares) for index in points.indices])
    how = _unasked if is_few else _by_asking
    blocks = step(functools.partial(_fetch, how, x.tiling, points.axes, points.place))
    return Tiled(blocks, x.tiling.with_cuts(points.among(shares.cuts, x.tiling.cuts)))


def _shares(tiling: Tiling, points: Points, split: list[Tiled]) -> Tiling:
    """As an index lies already, if that is fair and leaves the array's other axes alone."""
    names, size = tiling.splitting(points.axes), math.prod(points.shape)
    for index in split:
        used = index.tiling.used
        is_fair = index.tiling.largest <= 2 * math.ceil(size / tiling.count(used))
        if index.shape == points.shape and is_fair and {*used} - {*tiling.unused} == {*names}:
            return index.tiling
    enough = [min(length, 4 * tiling.count(names)) for length in points.shape]
    splits: list[Axes] = [()] * len(enough)
    splits[enough.index(max(enough))] = names
    return tiling.evenly(points.shape, splits)


def _fetch(
    how: Any, tiling: Tiling, axes: tuple[int, ...], place: int, block: Array, *indices: Array
) -> Any:
    if not has_data(block):
        indices = tuple(map(_with_values, indices, (tiling.shape[axis] for axis in axes)))
    route = Route(tiling, axes, indices)
    result = how(route, np.moveaxis(block, axes, range(len(axes))))
    return _move_points_to(result.reshape(route.shape + result.shape[1:]), len(route.shape), place)


def _with_values(index: Any, length: int) -> Any:
    """A simulator's abstract index, into an abstract array, is taken to be spread evenly."""
    if has_data(index):
        return index
    return np.linspace(0, length, index.size, False, dtype=np.intp).reshape(index.shape)


def _by_asking(route: Route, block: Array) -> Any:
    if (turns := route.turns(route.owners)) is None:
        return _look_up(route, block, route.coordinates)
    result = _room_for(route, block)
    for places, sent, received in turns:
        found = _look_up(route, block, all_to_all(route.at(places), counts=sent, group=route.group))
        result[places] = all_to_all(found, counts=received, group=route.group)
    return result


def _unasked(route: Route, block: Array) -> Any:
    """Every rank has all the points, so their owners know what to send."""
    result = _room_for(route, block)
    found = _look_up(route, block, route.at(route.owned()))
    result[route.order()] = all_gather(found, group=route.group)
    return result


def _look_up(route: Route, block: Array, coordinates: Sequence[Array]) -> Any:
    return _pick(tuple(range(len(coordinates))), 0, block, *route.in_block(coordinates))


def _room_for(route: Route, block: Array) -> Array:
    shape = math.prod(route.shape), *block.shape[len(route.coordinates) :]
    return np.empty_like(block, shape=shape, order="C")


def _pick(axes: tuple[int, ...], place: int, block: Array, *indices: Array) -> Any:
    if axes == (place,) and _suits_take(block):
        return np.take(block, indices[0].astype(np.intp, copy=False), place)
    result = np.moveaxis(block, axes, range(len(axes)))[indices]
    return _move_points_to(result, max(index.ndim for index in indices), place)


def _suits_take(block: Array) -> bool:
    """It is the quicker, but would copy a strided block, and checks nothing in an empty one."""
    return isinstance(block, np.ndarray) and block.flags.c_contiguous and block.size > 0


def _move_points_to(result: Array, count: int, place: int) -> Array:
    return np.moveaxis(result, range(count), range(place, place + count)) if place else result
