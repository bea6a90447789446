"""A worker's `sys.stdout` and `sys.stderr` are real files, so its child processes share them."""

import contextlib
import ctypes
import fcntl
import os
import sys
import tempfile
import threading

_KEPT_BYTES = 1024 * 1024
_PUNCH_HOLE = 3  # With FALLOC_FL_KEEP_SIZE, so that writers go on appending.


class CapturedStream:
    """Sends a standard stream to a file. A full pipe would block native code with the GIL."""

    def __init__(self, name: str) -> None:
        self._name = name
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)
        # Descriptor 2 stays with Ray, whose logs are the only place for the news of a crash.
        written = os.dup2(self._descriptor, 1) if name == "stdout" else os.dup(self._descriptor)
        self._stream = open(  # noqa: SIM115
            written, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False
        )
        setattr(sys, name, self._stream)
        self._lock = threading.Lock()
        self._taken = self._freed = 0

    def take(self, whole_lines: bool) -> str:
        if not whole_lines:
            for stream in {self._stream, getattr(sys, self._name)}:
                with contextlib.suppress(Exception):  # A step may have closed or replaced it.
                    stream.flush()
        with self._lock:
            unread = os.fstat(self._descriptor).st_size - self._taken
            data = os.pread(self._descriptor, unread, self._taken) if unread > 0 else b""
            if whole_lines:
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            self._taken += len(data)
            if self._taken > self._freed + _KEPT_BYTES and sys.platform == "linux":
                self._freed, span = self._taken, map(ctypes.c_int64, (0, self._taken))
                ctypes.CDLL(None).fallocate(self._descriptor, _PUNCH_HOLE, *span)
        return data.decode(errors="replace")
