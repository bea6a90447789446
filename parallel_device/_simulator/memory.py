"""What one simulated rank has allocated."""

from __future__ import annotations

import collections
import heapq
from typing import Any

from parallel_device._base.text import show_bytes
from parallel_device.errors import ResourceExhaustedError

_LARGEST_SHOWN = 5


class DeviceMemory:
    """One rank's live allocations and its limit. Any thread may free, so frees wait in a queue."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.peak = 0
        self.freed: collections.deque[int] = collections.deque()
        self._used = self._count = 0
        self._live: dict[int, tuple[int, str, Any, tuple[int, ...]]] = {}

    def used(self) -> int:
        while self.freed:
            self._used -= self._live.pop(self.freed.popleft())[0]
        return self._used

    def allocate(self, array: Any, rank: int, line: str) -> Allocation:
        nbytes, shape, dtype = array.nbytes, array.shape, array.dtype
        if self.used() + nbytes > self.limit:
            largest = heapq.nlargest(_LARGEST_SHOWN, self._live.values(), key=lambda live: live[0])
            rows = "".join(
                f"\n  {show_bytes(n):>10}  {d}{list(s)} from {at}" for n, at, d, s in largest
            )
            raise ResourceExhaustedError(
                f"rank {rank} is out of memory at {line}: {dtype}{list(shape)} needs "
                f"{show_bytes(nbytes)}, and {show_bytes(self._used)} of {show_bytes(self.limit)} "
                f"is in use.{' The largest live arrays:' if rows else ''}{rows}"
            )
        self._count += 1
        self._live[self._count] = nbytes, line, dtype, shape
        self._used += nbytes
        if self._used > self.peak:
            self.peak = self._used
        return Allocation(self, self._count)


class Allocation:
    """An array and all its views hold one of these, and its memory is freed with the last."""

    __slots__ = ("_key", "memory")

    def __init__(self, memory: DeviceMemory, key: int) -> None:
        self.memory, self._key = memory, key

    def __del__(self) -> None:
        self.memory.freed.append(self._key)
