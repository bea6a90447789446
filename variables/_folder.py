"""A checkpoint in a folder. A crash at any point leaves the old one or the new, whole.

A save takes effect by renaming its marker to the manifest. So files are needed for just as long as
their marker or the manifest has their token, which holds even where saves cannot take turns.
"""

import contextlib
import fcntl
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from parallel_device._base import drafts
from parallel_device._base.disk import sync, sync_folder
from parallel_device.errors import NotFoundError
from parallel_device.variables import _manifest
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._location import Draft, Fill, Location, is_our_file, tokens_in

T = TypeVar("T")

_QUIET_SECONDS, _POLL_SECONDS = 2.0, 0.005


class Folder(Location):
    remedy = "Use a folder that is mounted at the same path on every node, or a URL."

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def size(self, file: str) -> int | None:
        return path.stat().st_size if (path := self.path / file).is_file() else None

    def manifest(self) -> bytes | None:
        return path.read_bytes() if (path := self.path / _manifest.NAME).is_file() else None

    def reading(self, file: str) -> BinaryIO:
        return (self.path / file).open("rb")

    @contextlib.contextmanager
    def writing(self, file: str, nbytes: int) -> Iterator[BinaryIO]:
        try:
            with (self.path / file).open("xb") as opened:
                yield opened
                sync(opened)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name_of(file)) from None

    def read(self, work: Callable[[bytes], T], allowance: Allowance) -> T:
        if not self.has(_manifest.NAME):
            hint = f": it has no {_manifest.NAME}" if self.path.is_dir() else ""
            hint = ": that is a file, and a checkpoint is a folder" if self.path.is_file() else hint
            raise NotFoundError(f"There is no checkpoint at {self.name}{hint}.")
        read = functools.partial(super().read, work, allowance)
        return _in_turn(self.path, read, fcntl.LOCK_SH, allowance)

    def write(self, fill: Fill, allowance: Allowance) -> str:
        folder = self.path
        if not folder.exists() and (fingerprint := self._beside(fill)):
            return fingerprint
        self.check_replaceable(set(os.listdir(folder)) if folder.is_dir() else {folder.name + "/"})
        if folder.name:
            drafts.clear_up_beside(folder)
        return _in_turn(folder, lambda: self._in_place(fill), fcntl.LOCK_EX, allowance)

    def _beside(self, fill: Fill) -> str | None:
        """Write in a hidden folder, which then takes this one's name if that is still free."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with drafts.draft_beside(self.path) as staging:
            staging.mkdir()
            fingerprint = Folder(staging)._in_place(fill)  # noqa: SLF001
            try:
                staging.rename(self.path)
            except OSError:
                if self.path.exists():
                    return None
                raise
        sync_folder(self.path.parent)
        return fingerprint

    def _in_place(self, fill: Fill) -> str:
        self._remove_abandoned()
        folder, draft = self.path, Draft(self)
        try:
            while (marker := drafts.claim(folder / draft.marker)) is None:
                draft = Draft(self)
            with marker:
                manifest, fingerprint = fill(draft)
                marker.write(manifest)
                sync(marker)
                sync_folder(folder)
                (folder / draft.marker).replace(folder / _manifest.NAME)
            return fingerprint
        finally:
            # The disk, not this function's progress, says which checkpoint stands: Ctrl-C may have
            # come right after the replacement.
            if draft.token in tokens_in(self.manifest()):
                self._remove_unneeded()
            else:
                self._remove(draft.token)

    def _remove_abandoned(self) -> None:
        """What killed saves left goes first, since this one may need the room."""
        for name in filter(is_our_file, os.listdir(self.path)):
            if name.endswith(".draft"):
                with contextlib.suppress(OSError), (self.path / name).open("r+b") as marker:
                    if drafts.is_abandoned(marker):
                        os.unlink(marker.name)  # From here on, nobody can publish its files.
                        self._remove(name[:16])

    def _remove_unneeded(self) -> None:
        """Markers are looked for before the manifest is read, since one may become it meanwhile."""
        tokens = {name[:16] for name in filter(is_our_file, os.listdir(self.path))}
        tokens = {token for token in tokens if not os.path.lexists(self.path / f"{token}.draft")}
        tokens -= tokens_in(self.manifest())
        sync_folder(self.path)
        self._remove(*tokens)

    def _remove(self, *tokens: str) -> None:
        for name in filter(is_our_file, os.listdir(self.path)):
            if name.startswith(tokens):
                (self.path / name).unlink(missing_ok=True)


def _in_turn(folder: Path, work: Callable[[], T], kind: int, allowance: Allowance) -> T:
    """Keeps a save from removing the files that a restore, or a user's backup, is reading.

    It is no context manager, since Ctrl-C can come between one of those and its `with`.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not _try_lock(descriptor, kind) and not _was_handed_down(descriptor):
            _await_lock(folder, descriptor, kind, allowance)
        return work()
    finally:
        try:  # Nothing comes before this call, so that no Ctrl-C can skip it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A process forked meanwhile would keep it.
        except OSError:
            pass
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    """False if another holds it. Some network file systems cannot lock a folder at all."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _was_handed_down(descriptor: int) -> bool:
    """Whether it runs under `flock FOLDER COMMAND`, which holds the lock on its behalf."""
    for other in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(other) and os.path.sameopenfile(other, descriptor):
                return True
    return False


def _await_lock(folder: Path, descriptor: int, kind: int, allowance: Allowance) -> None:
    quiet_until = time.monotonic() + _QUIET_SECONDS
    while not _try_lock(descriptor, kind):
        allowance.check(f"waiting for the lock on {folder}")
        if time.monotonic() >= quiet_until:
            quiet_until = math.inf
            print(
                f"Waiting for the lock on {folder}, which another save or restore holds, or a "
                f"program that has called flock on that folder.",
                file=sys.stderr,
            )
            if not allowance.is_limited:
                fcntl.flock(descriptor, kind)
                return
        time.sleep(_POLL_SECONDS)
