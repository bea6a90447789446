"""A job's standard streams: whole lines out, in the order written, and input for rank 0.

Processes on the driver's node write to pipes of the driver's. Others print as their worker would.
Output that is to be tagged passes through the worker first, so native code's is tagged too.
Its order then holds only within each rank.
"""

import contextlib
import fcntl
import functools
import io
import os
import select
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Self

from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._base.background import TICK_SECONDS, Background
from parallel_device._base.lines import WholeLines
from parallel_device._driver.device import ParallelDevice
from parallel_device.errors import DataLossError
from parallel_device.mpi._threads import rank_of_this_thread

_CHUNK_BYTES = 64 * 1024

_Writers = dict[int, Callable[[bytes], None]]  # By the pipe that is read for each.


class Taps(NamedTuple):
    pipes: tuple[OpenFile, ...]  # For input, output and errors.
    typed: bytes | None = None  # All the input, for a rank 0 that cannot reach its pipe.


@contextlib.contextmanager
def connected(dev: ParallelDevice) -> Iterator[Taps]:
    """Connect the driver's streams to pipes, for the length of a job on Ray."""
    (typed, typing), *outputs = (os.pipe() for _ in range(3))
    pipes = tuple(map(OpenFile.of, [typed, *(written for _, written in outputs)]))
    if dev.unpack(dev.run(_can_open, pipes[0]))[0]:
        threading.Thread(target=_feed, args=(typing,), daemon=True).start()
        taps = Taps(pipes)
    else:
        taps = Taps(pipes, b"" if sys.stdin.isatty() else sys.stdin.buffer.read())
    with _relaying({r: functools.partial(_write_all, fd) for fd, (r, _) in enumerate(outputs, 1)}):
        yield taps


@contextlib.contextmanager
def opened(taps: Taps, rank: int, tags_output: bool) -> Iterator[tuple[IO[Any], ...]]:
    """Open the streams of a rank's process, on its worker, for the life of that process."""
    with contextlib.ExitStack() as files:
        is_near = _can_open(taps.pipes[0])
        if is_near and not rank:
            stdin = files.enter_context(taps.pipes[0].open("rb"))
        else:
            stdin = files.enter_context(tempfile.TemporaryFile())
            os.pwrite(stdin.fileno(), b"" if rank else taps.typed or b"", 0)
        pipes = (files.enter_context(pipe.open("wb")) for pipe in taps.pipes[1:])
        outputs = list(pipes if is_near else (sys.stdout, sys.stderr))
        if tags_output:
            outputs = [files.enter_context(_tagging(output, rank)) for output in outputs]
        yield stdin, *outputs


def wrap_for_process() -> list[WholeLines]:
    """Keep lines whole in a rank's process, but not in a forked child, which may end abruptly."""
    pid = os.getpid()
    for name in "stdout", "stderr":
        usual = getattr(sys, name)
        raw = _Output(usual.fileno(), "wb", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, usual.encoding, usual.errors, write_through=True))
    lines = _keep_lines_whole(lambda: "" if os.getpid() == pid else None)
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
    return lines


def wrap_for_threads(tags_output: bool) -> list[WholeLines]:
    """Keep lines whole in a driver whose ranks are threads."""

    def prefix() -> str | None:
        context = rank_of_this_thread()
        return None if context is None else _tag(context.rank) * tags_output

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return _keep_lines_whole(prefix)


def _tag(rank: int) -> str:
    return f"[{rank}] "


@contextlib.contextmanager
def _tagging(output: IO[Any], rank: int) -> Iterator[IO[Any]]:
    """Give a pipe whose lines go on to `output`, each after the rank's tag."""
    raw = _Output(output.fileno(), "wb", closefd=False)
    text = io.TextIOWrapper(raw, "latin-1", write_through=True)  # That leaves any bytes alone.
    lines, (read, written) = WholeLines(text, lambda: _tag(rank)), os.pipe()

    def write(data: bytes) -> None:
        lines.write(data.decode("latin-1"))
        if not data and not rank:
            lines.show_unfinished()  # It may be a prompt.

    with lines, open(written, "wb") as pipe, _relaying({read: write}):
        yield pipe


def _keep_lines_whole(prefix: Callable[[], str | None]) -> list[WholeLines]:
    lines = [WholeLines(stream, prefix) for stream in (sys.stdout, sys.stderr)]
    vars(sys).update(stdin=_Input(sys.stdin, lines), stdout=lines[0], stderr=lines[1])
    return lines


class _Output(io.FileIO):
    """A file that takes each write whole, though other processes write to it too.

    A pipe keeps only short writes apart, and a signal may cut a long one short. This kind of lock
    ends with its process, so a child that is killed in mid-line frees it.
    """

    def write(self, data: Any) -> int:
        fcntl.lockf(self, fcntl.LOCK_EX)
        try:
            rest = whole = memoryview(data).cast("B")
            while rest:
                rest = rest[super().write(rest) :]
            return len(whole)
        finally:
            fcntl.lockf(self, fcntl.LOCK_UN)


class _Input:
    """Standard input, which is empty for all ranks but 0."""

    def __init__(self, stream: Any, outputs: list[WholeLines]) -> None:
        self._stream, self._outputs = stream, outputs
        self._empty = open(os.open(os.devnull, os.O_RDONLY), closefd=False)  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        if (context := rank_of_this_thread()) is not None and context.rank:
            return getattr(self._empty, name)
        for output in self._outputs:
            output.show_unfinished()  # It may be a prompt.
        return getattr(self._stream, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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


@contextlib.contextmanager
def _relaying(writers: _Writers) -> Iterator[None]:
    """Have a thread pass what comes out of each pipe to its writer, or no bytes if it is quiet."""
    is_over = threading.Event()
    relay = Background("parallel-device output", lambda: _relay(writers, is_over)).start()
    try:
        yield
    finally:
        is_over.set()
        lost = relay.result()
    if lost is not None:
        raise DataLossError(f"the job's output could not be written: {lost}")


def _relay(writers: _Writers, is_over: threading.Event) -> OSError | None:
    # A rank that was abandoned may print for ever, so the last round takes only what is there.
    is_last, lost = False, None
    while not is_last:
        is_last = is_over.is_set()
        ready = select.select(list(writers), [], [], 0 if is_last else TICK_SECONDS)[0]
        for pipe, write in list(writers.items()):
            try:
                write(os.read(pipe, _CHUNK_BYTES) if pipe in ready else b"")
            except OSError as error:  # The ranks should find that out too.
                lost = lost if isinstance(error, BrokenPipeError) else error
                del writers[pipe]
                os.close(pipe)
    return lost


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])  # It may be set not to block.
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]
