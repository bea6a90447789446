"""The lock that keeps a save from removing files that a restore, or a user's backup, is reading."""

import contextlib
import fcntl
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from parallel_device.variables._allowance import Allowance

T = TypeVar("T")

_QUIET_SECONDS, _POLL_SECONDS = 2.0, 0.005


def run_locked(folder: Path, work: Callable[[], T], kind: int, allowance: Allowance) -> T:
    """Call `work` while holding that `kind` of `flock` on the folder.

    It is no context manager, since Ctrl-C can come between one of those and its `with`.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not _try_lock(descriptor, kind) and not _was_handed_down(descriptor):
            _await_lock(folder, descriptor, kind, allowance)
        return work()
    finally:
        try:  # Nothing comes before this call, so that no Ctrl-C can skip it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A process forked meanwhile would keep it.
        except OSError:
            pass
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    """Lock the folder, or return False if another has. Some file systems have no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _was_handed_down(descriptor: int) -> bool:
    """Whether it runs under `flock FOLDER COMMAND`, which holds the lock on its behalf."""
    for other in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(other) and os.path.sameopenfile(other, descriptor):
                return True
    return False


def _await_lock(folder: Path, descriptor: int, kind: int, allowance: Allowance) -> None:
    quiet_until = time.monotonic() + _QUIET_SECONDS
    while not _try_lock(descriptor, kind):
        allowance.check(f"waiting for the lock on {folder}")
        if time.monotonic() >= quiet_until:
            quiet_until = math.inf
            print(
                f"Waiting for the lock on {folder}, which another save or restore holds, or a "
                f"program that has called flock on that folder.",
                file=sys.stderr,
            )
            if not allowance.is_limited:
                fcntl.flock(descriptor, kind)
                return
        time.sleep(_POLL_SECONDS)
