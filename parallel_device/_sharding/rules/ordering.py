"""Sorting. Whole rows go to single ranks if there are enough, and else all ranks sort each row."""

import math
from typing import Any

import numpy as np

from parallel_device._base.arrays import along
from parallel_device._functions.descending import sort_descending
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.aligning import make_whole
from parallel_device._sharding.arguments import gather_options, place_beside
from parallel_device._sharding.blocks import blockwise
from parallel_device._sharding.composing import arrayed, miniature, with_one_axis
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import is_lopsided
from parallel_device._sharding.rules.sample_sort import sorted_unevenly
from parallel_device._sharding.tiled import Tiled
from parallel_device.errors import InvalidArgumentError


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
    kth = np.asarray(gather_options(kth))
    function.canonical(miniature(a), np.zeros_like(kth), axis, kind, **options)
    a, axis = with_one_axis(a, axis)
    if a.size and ((kth < -a.shape[axis]) | (kth >= a.shape[axis])).any():
        raise InvalidArgumentError(f"kth={kth} is out of bounds for length {a.shape[axis]}.")
    return _ordered(function, a, axis, kth=kth, **options)


@rule(np.lexsort)
def _lexsort(function: Function, keys: Any, axis: Any = -1) -> Any:
    """A stable sort by each key in turn."""
    keys = list(map(arrayed, keys))
    np.lexsort(tuple(map(miniature, keys)), axis)
    if len({key.shape for key in keys}) > 1:
        raise InvalidArgumentError("lexsort needs keys that all have the same shape.")
    like = next(key for key in keys if isinstance(key, Tiled))
    if not like.ndim:
        return place_beside(np.intp(0), like)

    def picked(x: Any, indices: Any) -> Any:
        return x[indices] if x.ndim == 1 else np.take_along_axis(x, indices, axis)

    first, *others = (key if isinstance(key, Tiled) else place_beside(key, like, 0) for key in keys)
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
    return rows > 1 and not (
        len(names) == len(a.tiling.used) and is_lopsided(a.tiling, rows, names)
    )


def _ordered(function: Function, a: Any, axis: int, **options: Any) -> Any:
    if has_enough_rows(a, (axis,)) and (whole := make_whole(a, (axis,))) is not None:
        return blockwise(
            function.canonical, (whole,), whole.tiling, kwargs={"axis": axis, **options}
        )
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
