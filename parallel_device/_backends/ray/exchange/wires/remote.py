"""The wire of last resort: each record is a Ray call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._backends.ray.exchange.frames import fill, frame_bytes
from parallel_device._backends.ray.exchange.wires.wire import Head, Record, Wire, frame_capacity
from parallel_device._base.arrays import Array

# Ray spends milliseconds on each frame, whatever its size, so they are large.
_SMALLEST_FRAME, _LARGEST_FRAME = 4 * 1024 * 1024, 32 * 1024 * 1024
_FRAME_BYTES_PER_RANK = 96 * 1024 * 1024

# An argument past 100 KiB goes through Ray's object store, which adds 3 to 10 ms. So a body of up
# to about a mebibyte goes inside the call, as many small arguments.
_IN_CALL_BYTES, _ARGUMENT_BYTES = 1088 * 1024, 96 * 1024


def remote_capacity(peers: int) -> int:
    return frame_capacity(_FRAME_BYTES_PER_RANK, peers, _SMALLEST_FRAME, _LARGEST_FRAME)


class RemoteWire(Wire):
    def __init__(self, peers: int, send: Callable[..., None], ring: Callable[[], None]) -> None:
        """`send` leads to the other end's `arrive`, and `ring` wakes this worker's courier."""
        super().__init__()
        self.capacity = remote_capacity(peers)
        self._send, self._ring = send, ring
        self._turns, self._next_turn = itertools.count(), 0
        self._arrived: dict[int, Record] = {}
        self._undelivered: set[int] = set()

    def arrive(self, turn: int, key: int, check: int, *pieces: Any) -> None:
        """Take a record that came through Ray, from any thread and in any order."""
        body = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        self._arrived[turn] = key, check, memoryview(body)
        self._ring()

    def pull(self) -> Record | None:
        record = self._arrived.pop(self._next_turn, None)
        self._next_turn += record is not None
        return record

    def is_flushed(self) -> bool:
        # A message lost after its sender had finished would leave the receiver waiting for ever.
        return not self._undelivered

    def _write(self, key: int, check: int, head: Head, blocks: Sequence[Array]) -> bool:
        body = np.zeros(len(head) + frame_bytes(blocks), np.uint8)
        body.data[: len(head)] = head
        fill(body, blocks, len(head))
        pieces: list[Any] = [body]
        if body.size <= _IN_CALL_BYTES:
            starts = range(0, body.size, _ARGUMENT_BYTES)
            pieces = [body[at : at + _ARGUMENT_BYTES].tobytes() for at in starts]
        self._undelivered.add(turn := next(self._turns))
        self._send((turn, key, check, *pieces), functools.partial(self._delivered, turn))
        return True

    def _delivered(self, turn: int, fault: str | None) -> None:
        if fault is None:
            self._undelivered.discard(turn)
        else:
            self.fault = fault
        self._ring()
