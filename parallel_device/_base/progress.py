"""A line that says how far a long transfer has come. Only a terminal gets it."""

import contextlib
import os
import sys
import time
from typing import Self

from parallel_device._base.text import show_bytes

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_CLEAR_LINE = "\r\x1b[K"


class ProgressBar:
    def __init__(self, label: str, total_bytes: int) -> None:
        self._label = "".join(letter if letter.isprintable() else "?" for letter in label)
        self._total, self._done, self._is_drawn = total_bytes, 0, False
        self._began = time.monotonic()
        self._due = self._began + _QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_drawn:
            _draw("")

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if (now := time.monotonic()) >= self._due:
            self._due, self._is_drawn = now + _REDRAW_SECONDS, True
            rate = show_bytes(self._done / max(now - self._began, 1e-6))
            share = f"{self._done / self._total:4.0%} of {show_bytes(self._total)}"
            _draw(f"{share}, {rate}/s: {self._label}")


def _draw(line: str) -> None:
    # There may be no stderr, or a closed one, and that is no reason for a transfer to fail.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            sys.stderr.write(_CLEAR_LINE + line[: columns - 1])
            sys.stderr.flush()
