"""Keeping whole the lines that several threads print."""

import contextlib
import os
import re
import select
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TextIO

from parallel_device._base.locks import new_reentrant_lock

_NAMES = "stdout", "stderr"
_LINE_END = re.compile(r"(?<=\n)|(?<=\r)(?!\n)")  # A progress bar ends its lines with a return.


class _Writer(threading.local):
    prefix: str | None = None


_writer = _Writer()
_lock = new_reentrant_lock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=new_reentrant_lock()))


class WholeLines:
    """A stream that holds each thread's text back until its line is complete.

    `prefix` gives what the calling thread's lines begin with, or None if they are not to be held.
    """

    def __init__(self, stream: TextIO, prefix: Callable[[], str | None]) -> None:
        self._stream, self._prefix = stream, prefix
        self._unfinished: dict[int, str] = {}  # With its prefix, by the system's id of the thread.

    def write(self, text: str) -> int:
        if (prefix := self._prefix()) is None or not isinstance(text, str):
            return self._stream.write(text)
        thread = threading.get_native_id()
        first, *others = _LINE_END.split(text)
        *lines, rest = self._unfinished.pop(thread, prefix) + first, *(prefix + o for o in others)
        if rest != prefix:
            self._unfinished[thread] = rest
        if lines:
            with _lock:
                self._stream.write("".join(lines))
        return len(text)

    def writelines(self, texts: Iterable[str]) -> None:
        self.write("".join(texts))

    def show_unfinished(self, end: str = "") -> None:
        """Let out the line that this thread has begun."""
        if text := self._unfinished.pop(threading.get_native_id(), ""):
            self._stream.write(text + end)
            self._stream.flush()

    def end_lines(self) -> None:
        """Let out every thread's line, and hold no more."""
        self._prefix = lambda: None
        with contextlib.suppress(OSError, ValueError):  # It has been closed, at either end.
            while self._unfinished:
                self._stream.write(self._unfinished.popitem()[1] + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.end_lines()
        self._stream.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def shared_streams() -> Iterator[None]:
    """Put `WholeLines` in place of the standard streams, for the threads that use `whole_lines`."""
    replaced = {n: own for n in _NAMES if type(own := getattr(sys, n)) is not WholeLines}
    shared = {n: WholeLines(stream, lambda: _writer.prefix) for n, stream in replaced.items()}
    vars(sys).update(shared)
    try:
        yield
    finally:
        vars(sys).update({n: replaced[n] for n in replaced if getattr(sys, n) is shared[n]})


@contextlib.contextmanager
def whole_lines(prefix: str) -> Iterator[None]:
    """Within the block, let out what this thread prints a line at a time, after `prefix`."""
    with shared_streams():
        _writer.prefix, streams = prefix, [getattr(sys, name) for name in _NAMES]
        try:
            yield
        finally:
            for stream in streams:
                stream.show_unfinished(end="\n")
            _writer.prefix = None


def is_cut_off(error: BaseException) -> bool:
    """Whether `error` only means that standard output has lost its reader, as under `head`."""
    (poller := select.poll()).register(1, select.POLLERR)
    return isinstance(error, BrokenPipeError) and bool(poller.poll(0))
