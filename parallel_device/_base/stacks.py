"""A thread's stack, cut down to what its program's author would recognise."""

import gc
import operator
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

_OURS = "parallel_device"
_PLUMBING = {_OURS, "numpy", "ray", *sys.stdlib_module_names}
_MOST_OF_OURS = 6


class Stack(NamedTuple):
    """A stack that can be pickled. The process that shows it reads the source."""

    lines: tuple[tuple[str, int, str], ...]  # File, line and function, outermost first.
    call: str  # The function of ours that the last line has called, if any.

    def text(self) -> str:
        lines = traceback.format_list([(*line, None) for line in self.lines])
        return "".join(lines + [f"  In {_OURS}'s {self.call}\n"] * bool(self.call))


def current_frames() -> dict[int, FrameType]:
    """The other threads' innermost frames, by their ids.

    The caller's would be in a cycle with the result, which would keep all their locals alive.
    """
    # Python 3.11 deadlocks if it collects a `threading.local` meanwhile. So the collector is
    # paused, within one call of C, which neither a signal nor another thread can divide.
    calls: Any = gc.disable, sys._current_frames, gc.enable if gc.isenabled() else gc.disable
    frames: dict[int, FrameType] = [*map(operator.call, calls)][1]
    del frames[threading.get_ident()]
    return frames


def stack_at(innermost: FrameType) -> Stack:
    """Take a stack, without our own frames unless it has no others, so like ranks look alike."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
    if len(frames) > 1 and _module(frames[1]).startswith(f"{_OURS}._cli"):
        del frames[0]  # It has started our command.
    theirs = [i for i, frame in enumerate(frames) if _package(frame) not in _PLUMBING]
    if not theirs:
        ours = [frame for frame in frames if _package(frame) == _OURS]
        return Stack(_lines(ours[-_MOST_OF_OURS:]), "")
    later = range(theirs[-1], len(frames))
    entry = next((i for i in later if _package(frames[i]) == _OURS), len(frames))
    shown = (frame for frame in frames[theirs[0] : entry] if _package(frame) != _OURS)
    called = [frame.f_code for frame in frames[entry:]]
    public = (c for c in called if "<" not in c.co_qualname and not c.co_name.startswith("_"))
    return Stack(_lines(shown), next(public, called[0]).co_name if called else "")


def _lines(frames: Iterable[FrameType]) -> tuple[tuple[str, int, str], ...]:
    return tuple((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]
