"""Sharing a file that has no name with another process of the same user, through /proc."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class OpenFile(NamedTuple):
    pid: int
    fd: int
    inode: int

    @staticmethod
    def of(fd: int) -> OpenFile:
        return OpenFile(os.getpid(), fd, os.fstat(fd).st_ino)

    def open(self, mode: str) -> Any:
        """Open the file. Raises `OSError` in another container, as another user, or off Linux."""
        path = f"/proc/{self.pid}/fd/{self.fd}"
        if os.stat(path).st_ino != self.inode:
            raise OSError("The processes do not share their ids.")
        return open(path, mode, buffering=0)
