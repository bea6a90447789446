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

_SLAB, _SAMPLES, _SHORT_RUN = 128 * 1024, 256, 16
_LEAST_SMOOTH_BYTES = 24 * 1024 * 1024  # Under a mask of long runs, NumPy is as quick with less.


@routine(np.extract)
def _extract(function: Function, condition: Any, arr: Any) -> Any:
    return select(arr, condition)


def select(x: Any, mask: Any) -> Any:
    """`x[mask]`, or NotImplemented."""
    if not _go_together(x, mask):
        return NotImplemented
    total, for_slabs = _slabs_of(mask)
    if not total:
        return NotImplemented
    flat, out = x.reshape(-1), new_array((total,), x.dtype)
    for_slabs(lambda slab, own, span: flat[slab].take(own.nonzero()[0], None, out[span], "wrap"))
    return out


@routine(np.place)
def _place(function: Function, arr: Any, mask: Any, vals: Any) -> Any:
    return assign(arr, mask, vals, may_be_longer=True)


def assign(x: Any, mask: Any, values: Any, may_be_longer: bool = False) -> Any:
    """`x[mask] = values`, or NotImplemented. It writes only once nothing can go wrong."""
    if not (_go_together(x, mask) and are_row_major(x, values) and values.ndim == 1):
        return NotImplemented
    is_apart = not (np.may_share_memory(x, values) or np.may_share_memory(x, mask))
    total, for_slabs = _slabs_of(mask)
    is_fit = 0 < total <= len(values) and (may_be_longer or total == len(values))
    if not (is_apart and is_fit and x.flags.writeable and owns_memory(x)):
        return NotImplemented
    flat = x.reshape(-1)

    def task(slab: slice, own: Array, span: slice) -> None:
        flat[slab][own.nonzero() if _is_ragged(own) else own] = values[span]

    for_slabs(task)
    return None


def _go_together(x: Any, mask: Any) -> bool:
    """Whether a routine can pick from `x` under that mask, and would beat NumPy."""
    are_plain = all(are_row_major(own) and own.flags.c_contiguous for own in (x, mask))
    if not (are_plain and mask.dtype == bool and mask.shape == x.shape):
        return False
    return x.nbytes >= _LEAST_SMOOTH_BYTES or _is_ragged(mask.reshape(-1))


def _is_ragged(mask: Array) -> bool:
    """Whether a sample of the mask has short runs, which NumPy copies slowly, one at a time."""
    step = len(mask) // _SAMPLES | 1
    return bool(np.count_nonzero(mask[:-1:step] != mask[1::step]) > _SAMPLES // _SHORT_RUN)


def _slabs_of(mask: Array) -> tuple[int, Callable[..., None]]:
    """The count, and a way to call a task with each slab, its mask, and its span in the count."""
    flat = mask.reshape(-1)
    slabs = [slice(start, start + _SLAB) for start in range(0, flat.size, _SLAB)]
    ends = [0, *itertools.accumulate(int(np.count_nonzero(flat[slab])) for slab in slabs)]

    def for_slabs(task: Callable[[slice, Array, slice], object]) -> None:
        for_each(lambda n: task(slabs[n], flat[slabs[n]], slice(ends[n], ends[n + 1])), len(slabs))

    return ends[-1], for_slabs
