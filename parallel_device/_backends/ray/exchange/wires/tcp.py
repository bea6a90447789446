"""Wires between nodes: one TCP connection for each pair of workers."""

import contextlib
import socket
import struct
import sys
from collections.abc import Sequence

import numpy as np

from parallel_device._backends.ray.exchange.frames import aligned, fill, frame_bytes
from parallel_device._backends.ray.exchange.wires.wire import (
    HEADER,
    Head,
    Record,
    Wire,
    frame_capacity,
)
from parallel_device._base.arrays import Array

_HEADER_BYTES = aligned(HEADER.size)
_SMALLEST_FRAME, _LARGEST_FRAME = 64 * 1024, 1024 * 1024
_FRAME_BYTES_PER_RANK = 2 * 1024 * 1024
_READ_AHEAD_BYTES = 16 * 1024
# A peer's kernel answers these probes however busy its rank is, so only a lost link fails them.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 10}
# None are sent while data is under way. Then Linux's own counts tell: of retransmissions, of probes
# of a full window, and of milliseconds since the last answer.
_COUNTS, _SILENT_MILLISECONDS = struct.Struct("2x2B52xI"), 25_000


def tcp_capacity(peers: int) -> int:
    return frame_capacity(_FRAME_BYTES_PER_RANK, peers, _SMALLEST_FRAME, _LARGEST_FRAME)


class TcpWire(Wire):
    def __init__(self, connection: socket.socket, peers: int) -> None:
        super().__init__()
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket, self.capacity = connection, tcp_capacity(peers)
        self._unsent: list[memoryview] = []
        self._buffer = np.empty(self.capacity + 2 * _READ_AHEAD_BYTES, np.uint8).data
        self._start = self._end = 0  # What has been received, and not yet pulled.

    def pull(self) -> Record | None:
        if not self._has(_HEADER_BYTES):
            return None
        key, check, length = HEADER.unpack_from(self._buffer, self._start)
        if length > self.capacity:
            self.fault = "what it sent makes no sense"
        if self.fault or not self._has(size := _HEADER_BYTES + aligned(length)):
            return None
        body = self._buffer[self._start + _HEADER_BYTES :][:length]
        self._start += size
        return key, check, body

    def check_for_silence(self) -> None:
        if sys.platform == "linux":
            counts = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
            retransmissions, probes, silence = _COUNTS.unpack(counts)
            if (retransmissions or probes > 1) and silence > _SILENT_MILLISECONDS:
                self.fault = f"it has not answered for {silence // 1000} s"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # A step's child process may have it open too.
        self.socket.close()

    def _has(self, size: int) -> bool:
        """Whether so many bytes are in the buffer, after reading what has come."""
        held = self._end - self._start
        if held >= size:
            return True
        if self._start:
            self._buffer[:held] = self._buffer[self._start : self._end]
            self._start, self._end = 0, held
        try:
            self._receive(self._buffer[held : size + _READ_AHEAD_BYTES], size - held)
        except BlockingIOError:
            return False
        except OSError as error:
            self.fault = str(error)
        return self._end >= size

    def _receive(self, room: memoryview, needed: int) -> None:
        """Add to the buffer. If that is less than `needed`, `poll` must show when more has come."""
        if not (count := self.socket.recv_into(room)):
            self.fault = "the connection was closed"
        self._end += count

    def _write(self, key: int, check: int, head: Head, blocks: Sequence[Array]) -> bool:
        unsent = self._unsent = self._unsent or _pieces(key, check, head, blocks)
        try:
            self._send(unsent)
        except BlockingIOError:
            return False
        except OSError as error:
            self.fault = str(error)
        return not unsent

    def _send(self, unsent: list[memoryview]) -> None:
        """Take from `unsent` what the socket has room for."""
        count = self.socket.sendmsg(unsent)
        while unsent and count >= len(unsent[0]):
            count -= len(unsent.pop(0))
        if unsent:
            unsent[0] = unsent[0][count:]


def _pieces(key: int, check: int, head: Head, blocks: Sequence[Array]) -> list[memoryview]:
    length = len(head) + frame_bytes(blocks)
    header = HEADER.pack(key, check, length).ljust(_HEADER_BYTES, b"\0")
    data: Head = b""
    if len(blocks) == 1:
        data = blocks[0].ravel().view(np.uint8).data
    elif blocks:
        fill(data := np.zeros(length - len(head), np.uint8).data, blocks)
    padding = bytes(aligned(length) - len(head) - len(data))
    return [memoryview(piece) for piece in (header, head, data, padding) if piece]
