"""Copying straight out of a neighbour's memory. Many systems forbid it, so it is only a short cut.

Nothing is ever written there, so a worker that comes late to a failed step can do no harm.
"""

from __future__ import annotations

import ctypes
import os
import secrets
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_device._backends.ray.exchange.frames import empty_into
from parallel_device._base.arrays import Array, blocks_of
from parallel_device._base.flat import CHUNK_BYTES

# The kernel pins each page, so this beats two copies only from the size at which NumPy's are huge.
WORTH_READING_BYTES = 4 * 1024 * 1024

_Vectors = ctypes.c_size_t * 4
_TOKEN = np.frombuffer(secrets.token_bytes(16), np.uint8)

if sys.platform == "linux":
    _readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
    _readv.argtypes = ctypes.c_int, *[ctypes.c_size_t] * 5
    _readv.restype = ctypes.c_ssize_t


class PeerMemory(NamedTuple):
    pid: int
    token_address: int
    token: bytes

    @staticmethod
    def own() -> PeerMemory:
        return PeerMemory(os.getpid(), address_of(_TOKEN), _TOKEN.tobytes())

    def is_readable(self) -> bool:
        """Whether its memory can be read. The token shows that it is the right process."""
        try:
            self.read(self.token_address, seen := np.empty_like(_TOKEN))
        except OSError:
            return False
        return seen.tobytes() == self.token

    def read(self, address: int, target: Array) -> None:
        """Fill `target` from the peer's row-major array of the same shape at `address`."""
        if target.flags.c_contiguous:
            self._copy(address, address_of(target), target.nbytes)
            return
        scratch = np.empty(CHUNK_BYTES, np.uint8)
        for block in blocks_of(target, CHUNK_BYTES):
            self._copy(address, address_of(scratch), block.nbytes)
            empty_into(scratch, [block])
            address += block.nbytes

    def _copy(self, theirs: int, ours: int, nbytes: int) -> None:
        while nbytes:
            at = ctypes.addressof(vectors := _Vectors(ours, nbytes, theirs, nbytes))
            count = _readv(self.pid, at, 1, at + ctypes.sizeof(vectors) // 2, 1, 0)
            if count <= 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            theirs, ours, nbytes = theirs + count, ours + count, nbytes - count


def can_be_read(arrays: Sequence[Array], nbytes: int) -> bool:
    return nbytes >= WORTH_READING_BYTES and all(array.flags.c_contiguous for array in arrays)


def address_of(array: Array) -> int:
    return array.ctypes.data
