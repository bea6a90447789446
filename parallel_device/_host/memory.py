"""Memory for large results. It is used again, since page faults can take longer than the work."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape

Strides = tuple[int, ...]

_MOST_BYTES, _MOST_BUFFERS = 96 * 1024 * 1024, 32
_ALIGNMENT = 64

# The latest buffers, in use or not, by their ids, with their first aligned offsets.
_recent: collections.OrderedDict[int, tuple[Array, int]] = collections.OrderedDict()


class Buffer(np.ndarray[Any, Any]):
    """The memory behind a result, which the result's `base` does not show."""

    __slots__ = ()


def allocate(shape: Shape, dtype: DType, steps: Strides) -> Array:
    """A new array with no gaps, whose strides in elements are `steps`."""
    nbytes = math.prod(shape) * dtype.itemsize + _ALIGNMENT
    strides = [step * dtype.itemsize for step in steps]
    if (entry := _first_unused(list(_recent.values())[::-1], nbytes, _LONE_REFERENCES)) is None:
        buffer = Buffer(nbytes, np.uint8)
        entry = buffer, -buffer.ctypes.data % _ALIGNMENT
    result: Array = np.ndarray(shape, dtype, entry[0], entry[1], strides)
    if nbytes <= _MOST_BYTES:
        _remember(entry)
    return result


def _first_unused(
    entries: Iterable[tuple[Array, int]], nbytes: int, lone: int
) -> tuple[Array, int] | None:
    """Every view of a buffer, of any kind, holds a reference to it. So does another thread here."""
    for buffer, offset in entries:
        if nbytes <= len(buffer) <= 1.25 * nbytes and sys.getrefcount(buffer) == lone:
            return buffer, offset
    return None


def _remember(entry: tuple[Array, int]) -> None:
    is_new = _recent.pop(id(entry[0]), None) is None
    _recent[id(entry[0])] = entry
    if is_new:
        total = 0
        for count, (key, (buffer, _)) in enumerate(list(_recent.items())[::-1]):
            if (total := total + len(buffer)) > _MOST_BYTES or count >= _MOST_BUFFERS:
                _recent.pop(key, None)


# What the count comes to differs between versions of Python.
_LONE_REFERENCES = next(n for n in range(9) if _first_unused([(np.empty(1), 0)], 1, n))
