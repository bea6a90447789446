"""Absolute addresses. `Get_address` notes each buffer, so that `BOTTOM` reaches nothing else."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.locks import new_lock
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
        self._lock = new_lock()
        self._known: dict[int, tuple[Callable[[], Any], int, int]] = {}  # With their bounds.
        self._sweep_at = 0

    def add(self, owner: Any) -> None:
        try:
            reference: Callable[[], Any] = weakref.ref(owner)
        except TypeError:
            reference = _Held(owner)
        start = address_of(data := bytes_of(owner))
        self._known[id(owner)] = reference, start, start + data.size
        if len(self._known) > self._sweep_at:
            self.between(0, 0)

    def between(self, low: int, high: int) -> list[Array]:
        """The bytes of the live buffers that overlap those addresses. Dead ones are forgotten."""
        with self._lock:
            owners = []
            for key, entry in self._known.copy().items():
                if (owner := entry[0]()) is None and self._known[key] is entry:
                    del self._known[key]
                elif owner is not None and entry[1] < high and low < entry[2]:
                    owners.append(owner)
            self._sweep_at = 2 * len(self._known)
        return list(map(bytes_of, owners))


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
        data for data in _owners.between(low, high) if data.flags.writeable or not is_written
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
    """The buffer that `location` shows part of, since a view made for its address does not last."""
    base: Any = location.obj if isinstance(location, memoryview) else None
    if isinstance(location, np.ndarray):
        base = location.base
    try:
        is_within = base is not None and np.shares_memory(bytes_of(base), bytes_of(location))
    except (TypeError, BufferError):
        is_within = False
    return _owner_of(base) if is_within else location
