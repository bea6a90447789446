"""Closing a device that its user has not: when it is collected, and at exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from parallel_device._base.locks import new_lock


class Closable(Protocol):
    def close(self) -> None: ...


_open: weakref.WeakKeyDictionary[Closable, int] = weakref.WeakKeyDictionary()


# Every op asks for the id, and the system call would be a good part of its cost. Until there has
# been a device, a worker or a trace, NumPy's functions need not look for their arrays.
this_process = types.SimpleNamespace(pid=os.getpid(), may_use_devices=False)
os.register_at_fork(after_in_child=lambda: setattr(this_process, "pid", os.getpid()))


def close_eventually(owner: Closable, free: Callable[[], None]) -> weakref.finalize[Any, Any]:
    """Call `free` once `owner` is collected, or `owner.close` at exit. Never in a forked child."""
    _open[owner], this_process.may_use_devices = os.getpid(), True
    # Exit hooks run last first, and this one must come before Ray's.
    atexit.unregister(_close_all)
    atexit.register(_close_all)
    finalizer = weakref.finalize(owner, _free_collected, free, os.getpid())
    finalizer.atexit = False
    return finalizer


def _free_collected(free: Callable[[], None], pid: int) -> None:
    # The collector may run in any thread, even one that closing would wait for.
    if os.getpid() == pid:
        closer = threading.Thread(target=free, name="parallel-device close", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            closer.start()
            closer.join(timeout=2)


def still_open() -> list[Closable]:
    """The owners that this process has registered. Some may be closed, but not yet collected."""
    owners = [reference() for reference in _open.keyrefs()]
    return [owner for owner in owners if owner is not None and _open[owner] == os.getpid()]


def _close_all() -> None:
    with contextlib.ExitStack() as closing:
        for owner in still_open():
            closing.callback(owner.close)


def lock_across_forks() -> threading.Lock:
    """Make a lock that a fork waits for, so that no child inherits it held."""
    lock = new_lock()
    free = lock.release
    os.register_at_fork(before=lock.acquire, after_in_parent=free, after_in_child=free)
    return lock


class WeakBag:
    """Like a `WeakSet`, but with no callbacks, in which Python would swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}
        self._most = 16

    def add(self, item: object) -> None:
        self._references[id(item)] = weakref.ref(item)
        if len(self._references) > self._most:
            self._most = 16 + 2 * len(list(self))

    def discard(self, item: object) -> None:
        self._references.pop(id(item), None)

    def __iter__(self) -> Iterator[Any]:
        for key, reference in list(self._references.items()):
            if (item := reference()) is not None:
                yield item
            elif self._references.get(key) is reference:
                self._references.pop(key, None)

    def __bool__(self) -> bool:
        return bool(self._references) and any(True for _ in self)
