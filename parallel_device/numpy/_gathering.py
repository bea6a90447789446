"""Bringing a split array to the driver unasked, and saying so."""

import sys
import warnings
from types import FrameType
from typing import Any

from parallel_device._base.arrays import QUIET_BYTES, Split, host_value_of
from parallel_device._base.text import show_bytes
from parallel_device._base.watch import Outcome, watch, watched
from parallel_device.errors import GatherWarning
from parallel_device.numpy._callers import is_library, package_of


def gathered(x: Any, name: str | None = None) -> Any:
    """NumPy's own array for one of ours: a view of a host array, or a copy of a split one.

    A large copy warns. The warning names `name`, or else the library call that wants the copy.
    """
    if not isinstance(x, Split):
        return host_value_of(x)
    split: Any = x
    if split.nbytes >= QUIET_BYTES:
        _warn(split.nbytes, name)
    return watched(Outcome.GATHERED)(split.numpy)() if watch.timer else split.numpy()


def _warn(nbytes: int, name: str | None) -> None:
    frame, level = sys._getframe(), 1
    callers: list[str] = []
    while frame.f_back is not None and (_is_ours(frame) or is_library(frame)):
        if not _is_ours(frame):
            callers.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")
        frame, level = frame.f_back, level + 1
    # A decorator's wrapper says little, so the function that it wraps is named.
    callers = [caller for caller in callers if "<locals>" not in caller] or callers
    outermost = callers[-1] if callers else "numpy.asarray, or another caller of __array__,"
    line = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
    message = (
        f"{name or outermost} at {line} gathered a split array of {show_bytes(nbytes)} on the "
        f"driver. If that is meant, call .numpy() on the array first."
    )
    warnings.warn(message, GatherWarning, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return package_of(frame) == "parallel_device"
