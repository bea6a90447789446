"""Sorting one split vector: samples of its keys decide which rank gets which of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._rank.context import current, own_position, size
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_to_all
from parallel_device.collectives._entry import share_quietly

_SAMPLES_PER_RANK = 64


def sorted_unevenly(vector: Tiled, as_indices: bool = False) -> Tiled:
    """Sort a vector, into blocks that are only about equally long."""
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
