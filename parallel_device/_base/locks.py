"""Locks that Ctrl-C cannot leave held, for those that the program's own thread takes.

Python 3.14 handles signals between a built-in `__enter__` and the block that it guards, so there an
exception skips `__exit__`. It handles none as a function written in Python returns.
"""

import operator
import sys
import threading
from typing import Any, TypeVar, cast

L = TypeVar("L")


class _Guarded:
    def __init__(self, lock: Any) -> None:
        self._lock, self.acquire, self.release = lock, lock.acquire, lock.release

    def __enter__(self) -> None:
        # Signals are handled after a call, but not after unpacking.
        [_] = map(self.acquire, (True,))

    # It is the lock's own, since signals are also handled as a function begins.
    __exit__ = property(operator.attrgetter("_lock.__exit__"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


def _guard(lock: L) -> L:
    return cast(L, _Guarded(lock)) if sys.version_info[:2] == (3, 14) else lock


def new_lock() -> threading.Lock:
    return _guard(threading.Lock())


def new_reentrant_lock() -> "threading.RLock":
    return _guard(threading.RLock())
