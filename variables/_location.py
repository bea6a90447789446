"""Where a checkpoint is. A folder and an object store hold the very same files."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO, TypeVar

from parallel_device.errors import DataLossError, FailedPreconditionError, NotFoundError
from parallel_device.variables import _manifest
from parallel_device.variables._allowance import Allowance

T = TypeVar("T")

_MARKER_NAME = re.compile(r"[0-9a-f]{16}\.(draft|commit)")
_MOST_READS = 20


class Draft:
    """A checkpoint being written. Its files' names start with `token`, so none is overwritten."""

    def __init__(self, location: Location) -> None:
        self.location, self.token = location, os.urandom(8).hex()
        # It exists from the start, so that the workers can tell that they see this same place.
        self.marker = f"{self.token}.draft"


Fill = Callable[[Draft], tuple[bytes, str]]  # Writes the pieces. Gives a manifest and fingerprint.


class Location(ABC):
    """A checkpoint's place. The driver reads and writes the whole, and the workers its files."""

    name: str
    remedy: str  # For a worker that cannot see it.

    def read(self, work: Callable[[bytes], T], allowance: Allowance) -> T:
        """Call `work` with the manifest, and again if a save replaces the files meanwhile."""
        manifest = self.manifest()
        for _ in range(_MOST_READS):
            if manifest is None:
                raise NotFoundError(f"There is no checkpoint at {self.name}.")
            try:
                return work(manifest)
            except (DataLossError, OSError):
                if manifest == (manifest := self.manifest()):
                    raise
        raise FailedPreconditionError(
            f"{self.name} was replaced {_MOST_READS} times while it was being read."
        )

    @abstractmethod
    def write(self, fill: Fill, allowance: Allowance) -> str:
        """If `fill` succeeds, its draft becomes the checkpoint. Returns the fingerprint."""

    @abstractmethod
    def manifest(self) -> bytes | None: ...

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def size(self, file: str) -> int | None:
        """The file's length in bytes, or None unless it is a plain file."""

    @abstractmethod
    def reading(self, file: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def writing(self, file: str, nbytes: int) -> AbstractContextManager[BinaryIO]:
        """Open a new file, which is durable once the block has ended."""

    def name_of(self, file: str) -> str:
        return f"{self.name}/{file}"

    def check_shared(self, file: str) -> None:
        if not self.has(file):
            raise FailedPreconditionError(
                f"This worker cannot see {self.name_of(file)}, so it does not share the driver's "
                f"file system. {self.remedy}"
            )

    def check_replaceable(self, names: set[str]) -> None:
        """Raise unless `names` are a checkpoint, even a damaged or unfinished one, or none."""
        is_damaged = names != {_manifest.NAME} and all(map(is_our_file, names - {_manifest.NAME}))
        if not (is_damaged or _manifest.is_ours(self.manifest())):
            raise FailedPreconditionError(
                f"{self.name} already exists and is not a checkpoint, so save will not replace it."
            )


def tokens_in(manifest: bytes | None) -> set[str]:
    """The tokens of the files that the manifest names, even if it is damaged."""
    return {name[:16] for name in _manifest.PIECE_NAME.findall((manifest or b"").decode("latin-1"))}


def is_our_file(name: str) -> bool:
    return bool(_manifest.PIECE_NAME.fullmatch(name) or _MARKER_NAME.fullmatch(name))
