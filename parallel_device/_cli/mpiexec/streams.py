"""A job's standard streams: whole lines out, in the order written, and input for rank 0.

Workers on the driver's node write to pipes of the driver's. Others print as in any step.
"""

import contextlib
import ctypes
import fcntl
import io
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._base.background import TICK_SECONDS
from parallel_device._base.lines import shared_streams, show_unfinished, whole_lines
from parallel_device._base.running import running
from parallel_device._driver.device import ParallelDevice

_CHUNK_BYTES = 64 * 1024


class Taps(NamedTuple):
    pipes: tuple[OpenFile, ...] = ()  # For input, output and errors. Threads need none.
    typed: bytes | None = None  # All the input, for a rank 0 that cannot reach its pipe.


@contextlib.contextmanager
def connected(dev: ParallelDevice, shares_process: bool) -> Iterator[Taps]:
    """On the driver, around the job."""
    if shares_process:
        sys.stdin = _Input(sys.stdin)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        with shared_streams():
            yield Taps()
        return
    (typed, typing), *outputs = (os.pipe() for _ in range(3))
    pipes = tuple(map(OpenFile.of, [typed, *(written for _, written in outputs)]))
    if dev.unpack(dev.run(_can_open, pipes[0]))[0]:
        threading.Thread(target=_feed, args=(typing,), daemon=True).start()
        taps = Taps(pipes)
    else:
        taps = Taps(pipes, b"" if sys.stdin.isatty() else sys.stdin.buffer.read())
    is_over = threading.Event()
    targets = {read: fd for fd, (read, _) in enumerate(outputs, start=1)}
    relay = threading.Thread(target=_relay, args=(targets, is_over), daemon=True)
    relay.start()
    try:
        yield taps
    finally:
        is_over.set()
        relay.join()


@contextlib.contextmanager
def tapped(taps: Taps, rank: int) -> Iterator[None]:
    """On a rank, around the script."""
    if taps.pipes:
        is_near, typed = _can_open(taps.pipes[0]), io.BytesIO(taps.typed or b"")
        source = io.BufferedReader(taps.pipes[0].open("rb")) if is_near and not rank else typed
        sys.stdin = _Input(io.TextIOWrapper(source))
        if is_near:
            sys.stdout, sys.stderr = (_Output.on(pipe) for pipe in taps.pipes[1:])
            os.dup2(sys.stdout.fileno(), 1)
    try:
        with whole_lines():
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # What native code has printed, since no exit follows.


class _Output(io.FileIO):
    """A pipe keeps only short writes apart."""

    @classmethod
    def on(cls, pipe: OpenFile) -> Any:
        with pipe.open("wb") as file:
            raw = cls(os.dup(file.fileno()), "wb")
        return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)

    def write(self, data: Any) -> int:
        fcntl.flock(self, fcntl.LOCK_EX)
        try:
            return super().write(data)
        finally:
            fcntl.flock(self, fcntl.LOCK_UN)


class _Input:
    """Empty for all ranks but 0."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._empty = stream, io.TextIOWrapper(io.BytesIO())

    def __getattr__(self, name: str) -> Any:
        if running.context is not None and running.context.rank:
            return getattr(self._empty, name)
        show_unfinished()  # It may be a prompt.
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def __next__(self) -> str:
        return next(iter(self))


def _can_open(pipe: OpenFile) -> bool:
    with contextlib.suppress(OSError), pipe.open("rb"):
        return True
    return False


def _feed(pipe: int) -> None:
    with contextlib.suppress(OSError), open(pipe, "wb", buffering=0) as rank:
        # To read from a terminal before there is input would stop a job in the background.
        while select.select([0], [], []) and (data := os.read(0, _CHUNK_BYTES)):
            rank.write(data)


def _relay(targets: dict[int, int], is_over: threading.Event) -> None:
    """A rank that was abandoned may print for ever, so the last round takes only what is there."""
    is_last = False
    while not is_last:
        is_last = is_over.is_set()
        for pipe in select.select(list(targets), [], [], 0 if is_last else TICK_SECONDS)[0]:
            data = os.read(pipe, _CHUNK_BYTES)
            try:
                with open(targets[pipe], "wb", closefd=False) as out:
                    out.write(data)
            except BrokenPipeError:  # The ranks should find that out too.
                del targets[pipe]
                os.close(pipe)
