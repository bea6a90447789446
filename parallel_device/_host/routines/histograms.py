"""Histograms with bins of one width, counted a slab on each thread."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import routine
from parallel_device._host.routines.copies import are_row_major
from parallel_device._host.routines.slabs import SLAB, for_each_slab

_MOST_PARTS = 32


@routine(np.histogram)
def _histogram(
    function: Function, a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> Any:
    arrays = [x for x in (a, weights) if x is not None]
    is_plain = all(are_row_major(x) and x.flags.c_contiguous and x.shape == a.shape for x in arrays)
    if not is_plain or type(bins) is not int or bins > SLAB // 16 or a.dtype.kind != "f":
        return NotImplemented
    if weights is not None and weights.dtype != float:
        return NotImplemented
    flat, count, parts = a.reshape(-1), min(a.size // SLAB, _MOST_PARTS), {}
    lowest, highest = _extremes(flat, count)
    limits = (lowest, highest) if range is None else range
    edges = np.histogram_bin_edges(flat[:0], bins, limits)
    is_inside = a.dtype == edges.dtype == float and edges[0] <= lowest and highest <= edges[-1]

    def task(span: slice) -> None:
        own = None if weights is None else weights.reshape(-1)[span]
        if is_inside:
            parts[span.start] = _count(flat[span], edges, own)
        else:
            parts[span.start] = np.histogram(flat[span], bins, limits, weights=own)[0]

    for_each_slab(task, flat.size, count)
    return sum(parts[start] for start in sorted(parts)), edges


def _extremes(flat: Array, count: int) -> tuple[Any, Any]:
    found: list[Any] = []
    for_each_slab(lambda span: found.extend([flat[span].min(), flat[span].max()]), flat.size, count)
    return np.min(found), np.max(found)


def _count(values: Array, edges: Array, weights: Array | None) -> Any:
    """Count the values in each bin. All of them lie within the edges."""
    bins = len(edges) - 1
    # The last bin includes its upper edge.
    lower, scale = np.append(edges[:-1], np.inf), bins / (edges[-1] - edges[0])
    floats, numbers = np.empty(SLAB), np.empty(SLAB, np.intp)

    def of_block(start: int) -> Array:
        block = values[start : start + SLAB]
        spare, guess = floats[: len(block)], numbers[: len(block)]
        np.subtract(block, edges[0], out=spare)
        spare *= scale
        guess[:] = spare
        # Rounding may have put a value into the bin beside its own.
        guess[block < lower.take(guess, None, spare, "clip")] -= 1
        guess[block >= lower[1:].take(guess, None, spare, "clip")] += 1
        return np.bincount(guess, None if weights is None else weights[start : start + SLAB], bins)

    return functools.reduce(np.add, map(of_block, range(0, len(values), SLAB)))
