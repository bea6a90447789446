"""The last moment of a program: running after its exit handlers, and failing its exit status."""

import atexit
import ctypes
import os
from collections.abc import Callable


class _CalledWhenDropped:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


def after_exit_handlers(callback: Callable[[], None]) -> None:
    """Python lets go of the handlers' arguments once the last handler has run."""
    atexit.register(id, _CalledWhenDropped(callback))


def fail_exit_status() -> None:
    """Have the process end as it would, but with status 1.

    No exit handler can set the status, and `os._exit` would lose what files have buffered. So C
    is asked to call `exit(1)` once Python has finished. That goes on with C's other handlers.
    """
    libc, leave = ctypes.CDLL(None), os._exit
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
    vars(os)["_exit"] = lambda status: leave(status or 1)  # A forked `Process` ends this way.
