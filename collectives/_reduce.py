"""The collectives that do arithmetic."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape, cut, even_lengths
from parallel_device._base.checks import axis_of, integer
from parallel_device._base.flat import CHUNK_BYTES, Flat, flatten
from parallel_device._base.running import running
from parallel_device._driver.in_caller import parts_in_caller
from parallel_device._rank.context import current
from parallel_device._rank.layout import GroupSpec
from parallel_device._rank.transport import Seat, fold_whole
from parallel_device.collectives._arithmetic import Accumulation, check_op, reduction
from parallel_device.collectives._dispatch import collective
from parallel_device.collectives._entry import Participation, common_axis
from parallel_device.collectives._from_driver import groups_from_driver, run_from_driver
from parallel_device.errors import InvalidArgumentError

# Leaves smaller than this are joined up and reduced together, up to a bucket at a time.
_SMALL_LEAF_BYTES = 128 * 1024
_BUCKET_BYTES = 1024 * 1024
_shape_of = operator.attrgetter("shape")


@collective
def all_reduce(x: Any, op: str = "sum", *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Every rank gets the "sum", "mean", "prod", "min" or "max" of all the ranks' `x`.

    The dtype is that of the NumPy function over the stacked inputs. float16 and bfloat16
    accumulate in float32. All ranks get the same bits.
    """
    check_op(op)
    context = running.context
    if context is None:
        if wait and (total := _all_reduce_without_step(x, op, group)) is not None:
            return total
        return run_from_driver(all_reduce, x, wait, whole=True, op=op, group=group)
    entry = Participation(context, x, group, wait).agree_on("all_reduce", f'op="{op}"')
    arrays = entry.arrays
    if entry.structure is nests.LEAF and not entry.meter:
        reducer, shape = reduction(op, arrays[0].dtype, entry.size), arrays[0].shape

        def exchange(seat: Seat) -> list[Array]:
            total = entry.transport.all_reduce(seat, flatten(arrays[0]), reducer)
            return [total if len(shape) == 1 else total.reshape(shape)]

        return entry.perform(exchange)

    def reduce_bucket(seat: Seat, bucket: list[int], reducer: Accumulation) -> Array:
        return entry.transport.all_reduce(seat, join_bucket(arrays, bucket), reducer)

    return by_bucket(entry, op, entry.size, [array.shape for array in arrays], reduce_bucket)


@collective
def reduce(
    x: Any, op: str = "sum", root: int = 0, *, group: GroupSpec = None, wait: bool = True
) -> Any:
    """Inside a step: the rank at position `root` gets what `all_reduce` gives, the others None."""
    check_op(op)
    entry = Participation(current("reduce"), x, group, wait)
    root = entry.member(root, "root")
    entry.agree_on("reduce", f'op="{op}", root={root}')

    def reduce_bucket(seat: Seat, bucket: list[int], reducer: Accumulation) -> Array:
        flat = join_bucket(entry.arrays, bucket)
        pieces = [flat[:0]] * entry.size
        pieces[root] = flat
        return entry.transport.reduce_scatter(seat, pieces, reducer)

    shapes = [array.shape for array in entry.arrays] if entry.position == root else None
    return by_bucket(entry, op, entry.size, shapes, reduce_bucket)


@collective
def reduce_scatter(
    x: Any, op: str = "sum", axis: int = 0, *, group: GroupSpec = None, wait: bool = True
) -> Any:
    """Each rank gets its `np.array_split` piece, along `axis`, of what `all_reduce` would give."""
    check_op(op)
    axis = integer(axis, "axis")
    context = running.context
    if context is None:
        return run_from_driver(reduce_scatter, x, wait, whole=False, op=op, axis=axis, group=group)
    entry = Participation(context, x, group, wait)
    arrays = entry.arrays
    try:
        axes = [axis_of(array.shape, axis) for array in arrays]
    except InvalidArgumentError as error:
        entry.agree_on("reduce_scatter", f'op="{op}", axis={axis}').refuse(error)
    entry.agree_on("reduce_scatter", f'op="{op}", axis={common_axis(axes, axis)}')
    lengths = [
        even_lengths(a.shape[along], entry.size) for a, along in zip(arrays, axes, strict=True)
    ]
    for own in lengths:
        entry.will_cut(own)
    shapes = [
        (*array.shape[:along], own[entry.position], *array.shape[along + 1 :])
        for array, along, own in zip(arrays, axes, lengths, strict=True)
    ]

    def reduce_bucket(seat: Seat, bucket: list[int], reducer: Accumulation) -> Array:
        shares = zip(*(cut(arrays[i], lengths[i], axes[i]) for i in bucket), strict=True)
        pieces = [join_bucket(share, range(len(share))) for share in shares]
        return entry.transport.reduce_scatter(seat, pieces, reducer)

    return by_bucket(entry, op, entry.size, shapes, reduce_bucket)


def by_bucket(
    entry: Participation,
    op: str,
    terms: int,
    shapes: Sequence[Shape] | None,
    reduce_bucket: Callable[[Seat, list[int], Accumulation], Array],
) -> Any:
    """Reduce a nest a bucket of leaves at a time. A rank without `shapes` gets no result."""
    arrays = entry.arrays
    buckets = [(b, reduction(op, arrays[b[0]].dtype, terms)) for b in _buckets(arrays)]

    def exchange(seat: Seat) -> list[Array] | None:
        results = list(arrays)
        if not buckets:
            entry.only_meet(seat)
        for bucket, reducer in buckets:
            sizes = [math.prod(shapes[index]) for index in bucket] if shapes else []
            total = (
                entry.empty((sum(sizes),), reducer.dtype)
                if entry.is_abstract
                else reduce_bucket(seat, bucket, reducer)
            )
            if shapes:
                for index, flat in zip(bucket, cut(total, sizes), strict=True):
                    results[index] = flat.reshape(shapes[index])
        return None if shapes is None else results

    return entry.perform(exchange)


def join_bucket(arrays: Sequence[Array], bucket: Sequence[int]) -> Flat:
    if len(bucket) == 1:
        return flatten(arrays[bucket[0]])
    return np.concatenate([arrays[index] for index in bucket], axis=None)


def _buckets(arrays: Sequence[Array]) -> list[list[int]]:
    """The indices of the arrays to reduce together."""
    buckets: list[list[int]] = []
    filling: dict[np.dtype[Any], tuple[list[int], int]] = {}
    for index, array in enumerate(arrays):
        if array.nbytes >= _SMALL_LEAF_BYTES:
            buckets.append([index])
            continue
        bucket, nbytes = filling.get(array.dtype) or ([], _BUCKET_BYTES)
        if nbytes >= _BUCKET_BYTES:
            bucket, nbytes = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[array.dtype] = bucket, nbytes + array.nbytes
    return buckets


def _all_reduce_without_step(x: Any, op: str, group: GroupSpec) -> Any:
    """Reduce once, and let the ranks share the result. At any size, that beats a step."""
    if (opened := parts_in_caller((x,), sys.maxsize)) is None:
        return None
    engine, [parts], is_piece = opened
    try:
        if group is None:
            return engine.tensor([_total(parts, op)] * len(parts))
        groups = groups_from_driver(engine.layout, group)
        totals: dict[int, Array] = {}
        for _, ranks, _ in groups:
            totals |= dict.fromkeys(ranks, _total([parts[rank] for rank in ranks], op))
    except Exception:
        return None
    return engine.tensor([totals[r] for r in range(len(parts))], is_piece and len(groups) > 1)


def _total(arrays: Sequence[Array], op: str) -> Array:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if not dtype.isnative or len(set(map(_shape_of, arrays))) > 1:
        raise ValueError("This is for a step to deal with.")
    reducer = reduction(op, dtype, len(arrays))
    if arrays[0].nbytes <= CHUNK_BYTES:
        reducer.fold(arrays, total := np.empty(shape, reducer.dtype))
    else:
        total = fold_whole(list(map(flatten, arrays)), reducer)
    total.setflags(write=False)
    return total if total.shape == shape else total.reshape(shape)
