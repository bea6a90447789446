"""Wires between the workers of one node, through shared memory and POSIX semaphores.

The segment is an anonymous file that the other workers open through /proc. It has no name to
leak, however a process dies, and does not count against /dev/shm.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from parallel_device._backends.ray.exchange.frames import fill, frame_bytes
from parallel_device._backends.ray.exchange.wires.doorbell import Button
from parallel_device._backends.ray.exchange.wires.wire import (
    HEADER,
    Head,
    Record,
    Wire,
    frame_capacity,
)
from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._base.arrays import Array

_LINE = 64  # Of the cache. Also room enough for a sem_t, or a header.
_PAGES = 4
# Frames are small enough to stay in the cache.
_SMALLEST_FRAME, _LARGEST_FRAME = 4 * 1024, 512 * 1024
_FRAME_BYTES_PER_RANK = 1024 * 1024
_NEXT_PAGE = 2**64 - 1  # In place of a length.
_pack, _unpack = HEADER.pack_into, HEADER.unpack_from

if sys.platform == "linux":
    _libc = ctypes.PyDLL(None, use_errno=True)
    _quick = ctypes.PyDLL(None)  # These keep the GIL, which is cheaper for calls that never block.
    _post, _try_wait = _quick.sem_post, _quick.sem_trywait


class _Ring(NamedTuple):
    """Records go one way through a few pages. The semaphores order memory on any CPU."""

    records: ctypes.c_void_p  # Counts those that have yet to be read.
    room: ctypes.c_void_p  # Counts the pages that are free.
    pages: memoryview
    is_heard: memoryview  # The flag by which the reader asks for its doorbell to be rung.


class Segment:
    """A node's shared memory: a flag for each member, and a ring for each ordered pair."""

    def __init__(self, fd: int, members: int) -> None:
        self._members, self.capacity = members, _capacity(members)
        self._memory = memoryview(mmap.mmap(fd, _segment_bytes(members)))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    @staticmethod
    def create(members: int) -> OpenFile:
        """Make the memory. The caller closes its `fd` once the other members have attached."""
        if sys.platform != "linux":
            raise OSError("Semaphores in shared memory need Linux.")
        fd = _libc.memfd_create(b"parallel-device", 1)  # MFD_CLOEXEC
        if fd < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        try:
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, _segment_bytes(members))
            segment = Segment(fd, members)
            for pair in range(members * members):
                records, room, *_ = segment._ring(*divmod(pair, members))
                if _libc.sem_init(records, 1, 0) or _libc.sem_init(room, 1, _PAGES - 1):
                    raise OSError(ctypes.get_errno(), "sem_init failed")
        except OSError:
            os.close(fd)
            raise
        return OpenFile.of(fd)

    @staticmethod
    def attach(address: OpenFile, members: int) -> Segment:
        with address.open("r+b") as file:
            return Segment(file.fileno(), members)

    def flag(self, member: int) -> memoryview:
        return self._memory[member * _LINE :][:1]

    def wire(self, me: int, peer: int, doorbell: Button) -> SharedWire:
        return SharedWire(self.capacity, self._ring(me, peer), self._ring(peer, me), doorbell)

    def _ring(self, writer: int, reader: int) -> _Ring:
        members, pair = self._members, writer * self._members + reader
        records = self._address + (members + 2 * pair) * _LINE
        size = _PAGES * _page_bytes(self.capacity)
        pages = self._memory[(members + 2 * members**2) * _LINE + pair * size :][:size]
        semaphores = ctypes.c_void_p(records), ctypes.c_void_p(records + _LINE)
        return _Ring(*semaphores, pages, self.flag(reader))


class SharedWire(Wire):
    def __init__(self, capacity: int, outgoing: _Ring, incoming: _Ring, doorbell: Button) -> None:
        super().__init__()
        self.capacity, self._page_bytes = capacity, _page_bytes(capacity)
        self._sent, self._room, self._out, self._is_heard = outgoing
        self._arrived, self._freed, self._in, _ = incoming
        self._doorbell = doorbell
        self._write_at = self._read_at = 0
        self._write_until = self._page_bytes - _LINE

    def _write(self, key: int, check: int, head: Head, blocks: Sequence[Array]) -> bool:
        length = len(head) + frame_bytes(blocks) if blocks else len(head)
        start, out = self._write_at + _LINE, self._out
        if start + length > self._write_until:
            if _try_wait(self._room):
                return False
            _pack(out, self._write_at, 0, 0, _NEXT_PAGE)
            page = self._page_after(self._write_at)
            start, self._write_until = page + _LINE, page + self._page_bytes - _LINE
        _pack(out, start - _LINE, key, check, length)
        out[start : start + len(head)] = head
        if blocks:
            fill(out, blocks, start + len(head))
        self._write_at = (start + length + _LINE - 1) & -_LINE
        _post(self._sent)
        if self._is_heard[0]:
            self._doorbell.ring()
        return True

    def pull(self) -> Record | None:
        if _try_wait(self._arrived):
            return None
        start = self._read_at
        key, check, length = _unpack(self._in, start)
        if length == _NEXT_PAGE:
            start = self._page_after(start)
            key, check, length = _unpack(self._in, start)
            _post(self._freed)
            if self._is_heard[0]:
                self._doorbell.ring()
        start += _LINE
        self._read_at = (start + length + _LINE - 1) & -_LINE
        return key, check, self._in[start : start + length]

    def nudge(self) -> None:
        self._doorbell.ring()

    def close(self) -> None:
        self._doorbell.close()

    def _page_after(self, offset: int) -> int:
        return (offset // self._page_bytes + 1) % _PAGES * self._page_bytes


def _capacity(members: int) -> int:
    return frame_capacity(_FRAME_BYTES_PER_RANK, members - 1, _SMALLEST_FRAME, _LARGEST_FRAME)


def _page_bytes(capacity: int) -> int:
    """The size of a page: a frame, its header, and the one that points to the next page."""
    return capacity + 2 * _LINE


def _segment_bytes(members: int) -> int:
    return members * _LINE + members**2 * (2 * _LINE + _PAGES * _page_bytes(_capacity(members)))
