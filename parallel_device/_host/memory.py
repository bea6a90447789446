"""Memory for large results. It is used again, since page faults can take longer than the work."""

from __future__ import annotations

import collections
import functools
import math
import operator
import resource
import sys
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape

Strides = tuple[int, ...]

# Freed memory is kept up to this many bytes, and this share of the most that the process has had.
_KEPT_BYTES, _KEPT_SHARE = 32 * 1024 * 1024, 0.1
_CACHE_LINE, _HUGE_PAGE = 64, 2 * 1024 * 1024
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024

# For each size, with the latest to be missed last: freed memory, and where it begins to be aligned.
# The `maxlen` of these is what keeps the total within its bound.
_freed: dict[int, collections.deque[tuple[Array, int]]] = {}


class _Allocation(np.ndarray[Any, Any]):
    """With a class of its own, it keeps NumPy from skipping the `Lease` in a chain of bases."""

    __slots__ = ()


class Lease(np.ndarray[Any, Any]):
    """The base of a result and its views, which `base` does not show. It gives the memory back."""

    __slots__ = ("release",)
    # No Python code may run here, where a Ctrl-C would be swallowed.
    __del__ = property(operator.attrgetter("release"))

    def __array_finalize__(self, source: Any, /) -> None:
        self.release: Any = tuple


def allocate(shape: Shape, dtype: DType, steps: Strides) -> Array:
    """A new array with no gaps, whose strides in elements are `steps`."""
    if dtype.hasobject:
        raise TypeError("Old bytes would be taken for references.")
    nbytes = math.prod(shape) * dtype.itemsize
    unit = 1 << max(nbytes.bit_length() - 5, 0)  # Sizes that are close together share memory.
    nbytes += -nbytes % unit
    try:
        memory, offset = entry = (freed := _freed[nbytes]).pop()
    except (KeyError, IndexError):
        freed = _make_room(nbytes)
        alignment = _HUGE_PAGE if nbytes >= 2 * _HUGE_PAGE else _CACHE_LINE
        memory = _Allocation(nbytes + alignment, np.uint8)
        memory, offset = entry = memory, -memory.ctypes.data % alignment
    lease = memory.view(Lease)
    lease.release = functools.partial(freed.append, entry)
    return np.ndarray(shape, dtype, lease, offset, [step * dtype.itemsize for step in steps])


def _make_room(nbytes: int) -> collections.deque[tuple[Array, int]]:
    """Let one more piece of this size be kept, at the cost of those that were missed earliest."""
    own = _freed[nbytes] = _freed.pop(nbytes, collections.deque(maxlen=0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT
    left = int(_KEPT_BYTES + _KEPT_SHARE * peak)
    for size, freed in reversed(list(_freed.items())):
        count = min((freed.maxlen or 0) + (freed is own), left // max(size, 1))
        left -= count * size
        if count != freed.maxlen:
            collections.deque.__init__(freed, (), count)  # The leases hold on to this very one.
        if not count:
            _freed.pop(size, None)
    return own
