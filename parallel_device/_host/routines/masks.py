"""Taking and placing the elements under a mask. Counts say where each slab's belong."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import routine
from parallel_device._host.expressions import new_array, owns_memory
from parallel_device._host.routines.copies import are_row_major
from parallel_device._host.routines.slabs import for_each

_SLAB = 128 * 1024


@routine(np.extract)
def _extract(function: Function, condition: Any, arr: Any) -> Any:
    if not _go_together(arr, condition):
        return NotImplemented
    total, for_slabs = _slabs_of(condition)
    if not total:
        return NotImplemented
    flat, out = arr.reshape(-1), new_array((total,), arr.dtype)
    for_slabs(lambda slab, mask, span: flat[slab].take(mask.nonzero()[0], None, out[span], "wrap"))
    return out


@routine(np.place)
def _place(function: Function, arr: Any, mask: Any, vals: Any) -> Any:
    """It writes only once nothing can go wrong."""
    if not (_go_together(arr, mask) and are_row_major(arr, vals) and vals.ndim == 1):
        return NotImplemented
    is_apart = not (np.may_share_memory(arr, vals) or np.may_share_memory(arr, mask))
    total, for_slabs = _slabs_of(mask)
    if not (is_apart and arr.flags.writeable and owns_memory(arr) and 0 < total <= len(vals)):
        return NotImplemented
    flat = arr.reshape(-1)
    for_slabs(lambda slab, own, span: flat[slab].__setitem__(own, vals[span]))
    return None


def _go_together(x: Any, mask: Any) -> bool:
    are_plain = all(are_row_major(own) and own.flags.c_contiguous for own in (x, mask))
    return are_plain and mask.dtype == bool and mask.shape == x.shape


def _slabs_of(mask: Array) -> tuple[int, Callable[..., None]]:
    """The count, and a way to call a task with each slab, its mask, and its span in the count."""
    flat = mask.reshape(-1)
    slabs = [slice(start, start + _SLAB) for start in range(0, flat.size, _SLAB)]
    ends = [0, *itertools.accumulate(int(np.count_nonzero(flat[slab])) for slab in slabs)]

    def for_slabs(task: Callable[[slice, Array, slice], object]) -> None:
        for_each(lambda n: task(slabs[n], flat[slabs[n]], slice(ends[n], ends[n + 1])), len(slabs))

    return ends[-1], for_slabs
