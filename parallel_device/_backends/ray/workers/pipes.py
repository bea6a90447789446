"""A pair of pipes between the driver and a worker on its own node.

A Ray call costs about a millisecond, which is most of a small step. Over the pipes the driver makes
the same calls, `execute` and `resume`, for a fraction of that. All else still goes through Ray,
which also reports a worker's death and carries arrays of many megabytes, other than instalments:
its object store frees those too slowly.
"""

import contextlib
import io
import os
import pickle
import select
import struct
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from parallel_device._backends.ray.open_files import OpenFile

# A call of up to this size is one write, which the pipe takes whole, even under Ctrl-C.
_ONE_WRITE_BYTES = 48 * 1024
_PIPE_BYTES = 256 * 1024
_LENGTH = struct.Struct("Q")


def serve(answer: Callable[[str, Any], Any]) -> tuple[OpenFile, OpenFile]:
    """On the worker: answer calls on a thread. Returns the ends for the driver to open."""
    (calls, drivers_calls), (drivers_replies, replies) = os.pipe(), os.pipe()

    def loop() -> None:
        with open(calls, "rb") as incoming, open(replies, "wb") as outgoing:
            while call := _read(incoming):
                number, method, argument = call
                try:
                    outcome = answer(method, argument)
                except BaseException as error:  # Without a reply, the step would hang.
                    outcome = RuntimeError(f"The worker failed to {method} a step: {error!r}")
                outgoing.write(_frame((number, outcome)))
                outgoing.flush()

    threading.Thread(target=loop, name="pipes", daemon=True).start()
    return OpenFile.of(drivers_calls), OpenFile.of(drivers_replies)


class PipeClient:
    """The driver's end. A thread passes each reply, after its step's number, to `deliver`."""

    def __init__(
        self, ends: tuple[OpenFile, OpenFile], deliver: Callable[[int, Any], None]
    ) -> None:
        import fcntl  # Only Linux gets this far.

        with contextlib.ExitStack() as on_failure:
            self._calls = on_failure.enter_context(ends[0].open("wb"))
            self._replies = on_failure.enter_context(ends[1].open("rb"))
            fcntl.fcntl(self._calls, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            on_failure.pop_all()
        self._writer: threading.Thread | None = None
        self._writing = threading.Lock()
        self._hung_up, self._hang_up = map(io.FileIO, os.pipe(), "rw")
        self._listener = threading.Thread(
            target=self._listen, args=(deliver,), name="parallel-device pipes", daemon=True
        )
        self._listener.start()

    def call(self, number: int, method: str, argument: Any) -> None:
        data, earlier = _frame((number, method, argument)), self._writer
        if len(data) <= _ONE_WRITE_BYTES and not (earlier and earlier.is_alive()):
            self._write(data)
        else:
            writer = threading.Thread(
                target=self._write, args=(data, earlier), name="parallel-device pipes", daemon=True
            )
            writer.start()
            self._writer = writer

    def _write(self, data: bytes, after: threading.Thread | None = None) -> None:
        if after is not None:
            after.join()
        rest = memoryview(data)
        with self._writing, contextlib.suppress(BrokenPipeError, ValueError):  # Dead, or closed.
            while rest:
                rest = rest[self._calls.write(rest) :]

    def close(self) -> None:
        """Close the pipes. If this is interrupted, another call does the rest."""
        if not self._hang_up.closed:
            self._hang_up.write(b"!")
        self._listener.join()
        for file in self._hang_up, self._hung_up, self._calls, self._replies:
            file.close()

    def _listen(self, deliver: Callable[[int, Any], None]) -> None:
        # A process that the worker forked may keep the pipe open, so we cannot wait for its end.
        poller = select.poll()
        for source in (self._replies, self._hung_up):
            poller.register(source, select.POLLIN)
        unread = bytearray()
        hung_up = self._hung_up.fileno()
        while hung_up not in dict(poller.poll()) and (data := self._replies.read(65536)):
            unread += data
            while len(unread) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
                if len(unread) < end:
                    break
                deliver(*pickle.loads(unread[_LENGTH.size : end]))
                del unread[:end]


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def _read(file: BinaryIO) -> Any:
    header = file.read(_LENGTH.size)
    return pickle.loads(file.read(_LENGTH.unpack(header)[0])) if header else None
