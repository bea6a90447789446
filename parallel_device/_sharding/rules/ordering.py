"""Sorting. Whole rows go to single ranks if there are enough, and else all ranks sort each row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, along
from parallel_device._functions.descending import sort_descending
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._rank.context import current, own_position, size
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.arguments import any_array, on_host, placed, stand_in
from parallel_device._sharding.blocks import is_lopsided, locally, on_ranks, with_one_axis
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.rules.along_axis import made_whole
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_to_all
from parallel_device.collectives._entry import share_quietly
from parallel_device.errors import InvalidArgumentError

_SAMPLES_PER_RANK = 64


@rule(np.sort, np.argsort, is_fresh=True)
def _sort(
    function: Function, a: Any, axis: Any = -1, kind: Any = None, order: Any = None, **options: Any
) -> Any:
    return _ordered(function, *with_one_axis(a, axis), kind=kind, order=order, **options)


@rule(np.partition, np.argpartition)
def _partition(
    function: Function, a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", **options: Any
) -> Any:
    """A row that stays split is sorted, which partitions it at every place."""
    kth = np.asarray(on_host(kth))
    function.canonical(stand_in(a), np.zeros_like(kth), axis, kind, **options)
    a, axis = with_one_axis(a, axis)
    if a.size and ((kth < -a.shape[axis]) | (kth >= a.shape[axis])).any():
        raise InvalidArgumentError(f"kth={kth} is out of bounds for length {a.shape[axis]}.")
    return _ordered(function, a, axis, kth=kth, **options)


@rule(np.lexsort)
def _lexsort(function: Function, keys: Any, axis: Any = -1) -> Any:
    """A stable sort by each key in turn."""
    keys = list(map(any_array, keys))
    np.lexsort(tuple(map(stand_in, keys)), axis)
    if len({key.shape for key in keys}) > 1:
        raise InvalidArgumentError("lexsort needs keys that all have the same shape.")
    like = next(key for key in keys if isinstance(key, Tiled))
    if not like.ndim:
        return placed(np.intp(0), like)

    def picked(x: Any, indices: Any) -> Any:
        return x[indices] if x.ndim == 1 else np.take_along_axis(x, indices, axis)

    first, *others = (key if isinstance(key, Tiled) else placed(key, like, 0) for key in keys)
    order = np.argsort(first, axis, stable=True)
    for key in others:
        order = picked(order, np.argsort(picked(key, order), axis, stable=True))
    return order


def has_enough_rows(a: Tiled, axes: tuple[int, ...]) -> bool:
    """Whether `axes` can be made whole, and a large array not be left with a few ranks."""
    names = a.tiling.splitting(axes)
    if a.size <= 1 or a.tiling.count(names) == 1:
        return True
    rows = math.prod(length for axis, length in enumerate(a.shape) if axis not in axes)
    return rows > 1 and not (len(names) == len(a.tiling.used) and is_lopsided(a, rows, names))


def _ordered(function: Function, a: Any, axis: int, **options: Any) -> Any:
    if has_enough_rows(a, (axis,)) and (whole := made_whole(a, (axis,))) is not None:
        return Tiled(locally(function.canonical, whole, axis=axis, **options), whole.tiling)
    if options.get("order") is not None:
        unimplemented(f"{function.name} with order=")
    if options.pop("descending", None):
        return sort_descending(function.canonical, a, axis, **options)
    if a.size > a.shape[axis]:
        other = next(i for i, length in enumerate(a.shape) if i != axis and length > 1)
        parts = [a[along(other, slice(i, i + 1))] for i in range(a.shape[other])]
        parts = [_ordered(function, part, axis, **options) for part in parts]
        return np.concatenate(parts, other, dtype=parts[0].dtype)
    as_indices = function.canonical in (np.argsort, np.argpartition)
    runs = sorted_unevenly(a.ravel(), as_indices)
    result = runs.retiled(runs.tiling.evened()).reshape(a.shape)
    # Moving the blocks may have changed their byte order.
    return result if as_indices or result.dtype == a.dtype else result.astype(a.dtype)


def sorted_unevenly(vector: Tiled, as_indices: bool = False) -> Tiled:
    """A sample sort, whose blocks are only about equally long."""
    sort = _sample_argsort if as_indices else _sample_sort
    return vector.like(on_ranks("sort", sort, vector, vector.tiling), vector.tiling.axes)


def _sample_sort(block: Array, tiling: Tiling) -> Any:
    keys = np.sort(block)
    keys = all_to_all(keys, counts=_shares(keys, tiling), group=tiling.holders)
    return np.sort(keys, kind="stable")  # That kind merges sorted runs.


def _sample_argsort(block: Array, tiling: Tiling) -> Any:
    [(start, _)] = tiling.box(own_position())
    keys, indices = _stably_sorted(block)
    counts = _shares(keys, tiling)
    keys, indices = all_to_all((keys, indices + start), counts=counts, group=tiling.holders)
    return indices[np.argsort(keys, kind="stable")]


def _stably_sorted(block: Array) -> tuple[Array, Array]:
    """The keys in order, and their places. Two vectorised sorts are quicker than a stable one."""
    is_vectorised = block.dtype.kind in "iuf" and block.itemsize in (4, 8) and len(block) < 2**31
    order = np.argsort(block, stable=not is_vectorised)
    keys = block[order]
    if is_vectorised and not (rises := (keys[1:] != keys[:-1]) & (keys[:-1] == keys[:-1])).all():
        ties = np.cumulative_sum(rises, dtype=np.int64, include_initial=True)
        order = np.sort(ties << 32 | order) & (2**32 - 1)
    return keys, order


def _shares(keys: Array, tiling: Tiling) -> Array:
    """How many keys go to each rank. Equal ones go by rank and place, so they too are shared."""
    me = own_position(tiling.holders)
    bounds, owners, places = splitters(keys, tiling.shape[0], tiling.holders)
    before, after = (np.asarray(np.searchsorted(keys, bounds, side)) for side in ("left", "right"))
    ends = np.where(owners == me, places, np.where(owners < me, before, after))
    return counts_between(ends, len(keys), tiling.holders)


def counts_between(ends: Array, length: int, group: GroupSpec) -> Array:
    """The lengths of the ranks' pieces. Where there was nothing to sample, the last gets all."""
    return np.diff([0, *(ends if len(ends) else [0] * (size(group) - 1)), length])


def splitters(keys: Array, total: int, group: GroupSpec) -> Any:
    """Where each rank's share of all `total` sorted keys begins: the key, its rank and place."""
    stride = max(1, total // (size(group) * _SAMPLES_PER_RANK))
    # Ranks start at different places, or they would all offer much the same keys.
    places = np.arange(stride * own_position(group) // size(group), len(keys), stride)
    note = np.asarray(keys[places]), places
    return share_quietly(current("sort"), note, group, combine=_evenly_spaced)


def _evenly_spaced(notes: Sequence[tuple[Array, Array]]) -> tuple[Array, Array, Array]:
    keys, places = map(np.concatenate, zip(*notes, strict=True))
    owners = np.repeat(np.arange(len(notes)), [len(own) for own, _ in notes])
    order = np.argsort(keys, kind="stable")
    chosen = order[np.arange(1, len(notes)) * len(keys) // len(notes)] if len(keys) else order
    return keys[chosen], owners[chosen], places[chosen]
