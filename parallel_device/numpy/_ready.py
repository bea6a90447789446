"""Waiting for deferred work."""

from typing import Any, TypeVar

from parallel_device._base import nests
from parallel_device._rank.handles import records_in
from parallel_device._sharding.array import ShardedArray, tiled_of
from parallel_device.numpy._placed import is_split, tape_of

T = TypeVar("T")


def block_until_ready(nest: T) -> T:
    """Finish the work behind the arrays and tensors in `nest`, raise its error, and return it."""
    leaves: list[Any] = nests.leaves_of(nest)
    for x in filter(is_split, leaves):
        tape_of(x).finish(x._memory.buffer())
    tensors = [tiled_of(x).tensor if isinstance(x, ShardedArray) else x for x in leaves]
    for record in records_in(tensors):
        record.wait()
    return nest
