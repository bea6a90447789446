"""Letting a step start processes of its own, which must not pass for the worker."""

import contextlib
import math
import os
import signal
import stat
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from parallel_device._backends.ray.pickling.pickler import Pickler, unpickle
from parallel_device._backends.ray.pickling.users_code import CACHED, travels_by_value


def prepare_for_children() -> None:
    """Keep children off the connections that are open now, and let pools get our functions."""
    connections = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own is gone again.
            status = os.fstat(descriptor)
            if descriptor > 2 and (stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                os.set_inheritable(descriptor, False)
                connections[descriptor] = status.st_ino
    os.register_at_fork(after_in_child=lambda: _let_go(connections))
    ForkingPickler.reducer_override = _send_by_value  # type: ignore[method-assign]


def _let_go(connections: dict[int, int]) -> None:
    """Drop a child's copies of the connections, by whose closing Ray sees a worker's death."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor, inode in connections.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A pool ends its processes with it.


def _send_by_value(pickler: object, value: Any) -> Any:
    """Pickle the user's functions by value for a pool, which could not find them by name."""
    is_definition = isinstance(value, (FunctionType, type, CACHED))
    if is_definition and value.__module__ != "builtins" and travels_by_value(value):
        return unpickle, (Pickler(in_band_bytes=math.inf).dumps(value).data,)
    return NotImplemented
