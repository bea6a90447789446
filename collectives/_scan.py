"""The running reduction over a group's members."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.flat import Flat
from parallel_device._base.running import running
from parallel_device._rank.layout import GroupSpec
from parallel_device._rank.transport import Seat
from parallel_device.collectives._arithmetic import Accumulation, check_op, reduction
from parallel_device.collectives._dispatch import collective, followed_by
from parallel_device.collectives._entry import Participation
from parallel_device.collectives._from_driver import run_from_driver
from parallel_device.collectives._reduce import by_bucket, join_bucket

# A rank holds this much of the others' values at a time.
_ROUND_BYTES = 2 * 1024 * 1024


@collective
def scan(x: Any, op: str = "sum", *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Each rank gets what `all_reduce` would give over the positions from 0 to its own."""
    check_op(op)
    context = running.context
    if context is None:
        return run_from_driver(scan, x, wait, whole=False, op=op, group=group)
    entry = Participation(context, x, group, wait).agree_on("scan", f'op="{op}"')

    def scan_bucket(seat: Seat, bucket: list[int], reducer: Accumulation) -> Array:
        flat = join_bucket(entry.arrays, bucket)
        result = np.empty(flat.size, reducer.dtype)
        length = max(_ROUND_BYTES // entry.size // flat.dtype.itemsize, 1)
        for start in range(0, flat.size or 1, length):
            chunk = slice(start, start + length)
            _scan_chunk(entry, seat, op, reducer, flat[chunk], result[chunk])
        return result

    shapes = [array.shape for array in entry.arrays]
    return by_bucket(entry, op, entry.position + 1, shapes, scan_bucket)


def _scan_chunk(
    entry: Participation, seat: Seat, op: str, reducer: Accumulation, chunk: Flat, out: Array
) -> None:
    own, me = np.asarray(chunk), entry.position
    if entry.transport.shares_objects:
        out[...] = entry.transport.conclude(seat, own, functools.partial(_prefixes, op))[me]
        return
    earlier = np.empty((me, own.size), own.dtype)
    outgoing = dict.fromkeys(range(me + 1, entry.size), (own,))
    entry.route(seat, outgoing, lambda notes: {p: [row] for p, row in enumerate(earlier)}, None)
    reducer.fold([*earlier, own], out)
    if seat.recipes:
        route = seat.recipes.pop()
        fold = functools.partial(_fold_onto, reducer)
        seat.recipes.append(lambda x, result: followed_by(route(x, earlier), fold))


def _fold_onto(reducer: Accumulation, earlier: Array, x: Array) -> Array:
    result = np.empty(x.shape, reducer.dtype)
    # Going through an array's rows by a loop would end with an IndexError, which takes a while.
    pieces = [earlier[row] for row in range(len(earlier))]
    reducer.fold([*pieces, x.ravel()], result.ravel())
    return result


def _prefixes(op: str, chunks: Sequence[Array]) -> list[Array]:
    """Work out every member's result, each from the one before."""
    results: list[Array] = []
    so_far: list[Array] = []
    for terms, chunk in enumerate(chunks, start=1):
        reducer = reduction(op, chunk.dtype, terms)
        reducer.fold(
            [*so_far, chunk], total := np.empty(chunk.size, reducer.accumulator), partial=True
        )
        reducer.fold(so_far := [total], result := np.empty(chunk.size, reducer.dtype))
        results.append(result)
    return results
