"""Counting into bins: each rank counts its block, and all get the totals."""

from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.aligning import align
from parallel_device._sharding.arguments import as_strong_operand, gather_options
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device.collectives import all_gather, all_reduce
from parallel_device.errors import InvalidArgumentError


@rule(np.bincount, is_fresh=True)
def _bincount(function: Function, x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    if np.ndim(x) != 1:
        raise InvalidArgumentError(f"bincount needs a 1-D array, but got shape {np.shape(x)}.")
    x, weights = _with_weights(as_strong_operand(x), weights)
    weights = weights if x.size else None
    return x.like(on_ranks("bincount", _counted, x, weights, minlength, x.tiling.holders))


def _counted(block: Array, weights: Array | None, minlength: int, group: GroupSpec) -> Any:
    counts = np.bincount(block, weights, minlength)
    length = int(all_reduce(len(counts), "max", group=group))
    dtype = np.intp if weights is None else np.float64  # An empty block gives integers either way.
    return all_reduce(np.pad(counts.astype(dtype), (0, length - len(counts))), group=group)


@rule(np.histogram)
def _histogram(
    function: Function,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    if isinstance(bins, str):
        unimplemented(f"histogram with bins={bins!r}", "Give a number of bins, or their edges.")
    if not isinstance(a, Tiled) and not isinstance(weights, Tiled):
        return np.histogram(a, gather_options(bins), gather_options(range), density, weights)
    a, weights = _with_weights(a, weights)
    a = a.astype(np.uint8) if a.dtype == bool else a
    results = on_ranks(
        "histogram", _binned, a, weights, *gather_options((bins, range)), a.tiling.holders
    )
    counts, edges = map(a.like, results)
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges


def _binned(block: Array, weights: Array | None, bins: Any, range: Any, group: GroupSpec) -> Any:
    if range is None and not np.ndim(bins):
        range = _extremes(block, group)
    counts, edges = np.histogram(block, bins, range, weights=weights)
    return all_reduce(counts, group=group).astype(counts.dtype), edges


@composite(np.histogram_bin_edges)
def _bin_edges(
    function: Function, a: Any, bins: Any = 10, range: Any = None, weights: Any = None
) -> Any:
    return np.histogram(a, bins, range, weights=weights)[1]


@rule(np.histogram2d)
def _histogram2d(
    function: Function,
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    (x, y), (bins, range) = map(as_strong_operand, (x, y)), gather_options((bins, range))
    if not any(isinstance(each, Tiled) for each in (x, y, weights)):
        return np.histogram2d(x, y, bins, range, density, weights)
    if x.ndim != 1 or x.shape != y.shape:
        raise InvalidArgumentError(f"x and y must be equally long vectors: {x.shape}, {y.shape}.")
    x, y, weights = _with_weights(x, y, weights)
    results = on_ranks("histogram2d", _binned2d, x, y, weights, bins, range, x.tiling.holders)
    counts, rows, columns = map(x.like, results)
    if density:
        counts = counts / np.diff(rows)[:, None] / np.diff(columns) / counts.sum()
    return counts, rows, columns


def _binned2d(x: Array, y: Array, weights: Any, bins: Any, range: Any, group: GroupSpec) -> Any:
    both = (each.astype(np.result_type(x, y), copy=False) for each in (x, y))
    given = zip(both, [None, None] if range is None else range, strict=True)
    range = [_extremes(each, group) if own is None else own for each, own in given]
    counts, *edges = np.histogram2d(x, y, bins, range, weights=weights)
    return all_reduce(counts, group=group), *edges


def _extremes(block: Array, group: GroupSpec) -> Any:
    """The least and the greatest element of the whole array, if it has any."""
    own = np.stack([block.min(), block.max()]) if block.size else block.ravel()
    found = np.asarray(all_gather(own, group=group))
    return (found.min(), found.max()) if found.size else None


def _with_weights(*values: Any) -> list[Any]:
    """Arrays of one shape, in the same blocks. The last is the weights, which may be None."""
    arrays = [as_strong_operand(x) for x in values if x is not None]
    if arrays[0].shape != arrays[-1].shape:
        raise InvalidArgumentError(
            f"The weights have shape {arrays[-1].shape}, not {arrays[0].shape}."
        )
    labels = range(arrays[0].ndim)
    arrays, tiling = align(arrays, [labels] * len(arrays), labels)
    engine = next(x.engine for x in arrays if isinstance(x, Tiled))
    return [conform(engine, x, tiling) for x in arrays] + [None] * (values[-1] is None)
