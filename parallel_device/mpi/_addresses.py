"""Absolute addresses. `Get_address` notes each buffer, so that `BOTTOM` reaches nothing else."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.mpi._constants import ERR_BUFFER
from parallel_device.mpi._errors import failure
from parallel_device.mpi._memory import address_of, bytes_at, bytes_of
from parallel_device.mpi._pieces import Piece


class _Held:
    """Stands in for a weak reference to a `bytes` or a `bytearray`, which can have none."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __call__(self) -> Any:
        return self._owner if sys.getrefcount(self._owner) > 2 else None


class _Owners:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[int, Callable[[], Any]] = {}
        self._sweep_at = 0

    def add(self, owner: Any) -> None:
        try:
            reference: Callable[[], Any] = weakref.ref(owner)
        except TypeError:
            reference = _Held(owner)
        self._known[id(owner)] = reference
        if len(self._known) > self._sweep_at:
            self.alive()

    def alive(self) -> list[Any]:
        with self._lock:
            owners = []
            for key, reference in self._known.copy().items():
                if (owner := reference()) is not None:
                    owners.append(owner)
                elif self._known[key] is reference:
                    del self._known[key]
            self._sweep_at = 2 * len(owners)
            return owners


_owners = _Owners()


def Get_address(location: Any) -> int:
    data = bytes_of(location)
    if data.size:
        _owners.add(_owner_of(location))
    return address_of(data)


def Aint_add(base: int, disp: int) -> int:
    return base + disp


def Aint_diff(addr1: int, addr2: int) -> int:
    return addr1 - addr2


def memory_between(
    low: int, high: int, pieces: Sequence[Piece], origin: int, is_written: bool
) -> Array:
    """The bytes at those addresses, of which the caller touches only the `pieces` from `origin`."""
    buffers = [
        data
        for data in map(bytes_of, _owners.alive())
        if (data.flags.writeable or not is_written) and low - data.size < address_of(data) < high
    ]
    starts, stops = [0], [0]
    for data in sorted(buffers, key=address_of):
        if (start := address_of(data)) > stops[-1]:
            starts.append(start)
            stops.append(start)
        stops[-1] = max(stops[-1], start + data.size)

    def is_covered(first: Any, width: int) -> bool:
        ends = np.array(stops)[np.searchsorted(starts, first, "right") - 1]
        return bool(np.all(first + width <= ends))

    is_inside = low > 0 and (
        is_covered(low, high - low)
        or all(is_covered(origin + piece.run_offsets(), piece.width) for piece in pieces)
    )
    if not is_inside:
        kind = "writable buffer" if is_written else "buffer"
        problem = f"From BOTTOM, the datatype reaches outside every {kind} given to Get_address."
        raise failure(ERR_BUFFER, problem)
    return bytes_at(low, high - low, not is_written, buffers)


def _owner_of(location: Any) -> Any:
    """A view that is made only to ask for its address does not last, but what it shows does."""
    base: Any = location.obj if isinstance(location, memoryview) else None
    if isinstance(location, np.ndarray):
        base = location.base
    try:
        is_within = base is not None and np.shares_memory(bytes_of(base), bytes_of(location))
    except (TypeError, BufferError):
        is_within = False
    return _owner_of(base) if is_within else location
