"""Tuning the C allocator of a worker process, which is ours to tune."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES = 32 * 1024 * 1024


def keep_freed_memory() -> None:
    """Have malloc keep freed memory, or each step would fault its temporaries in again.

    These are the values at which glibc arrives by itself, once it has freed an array that large.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BYTES)
