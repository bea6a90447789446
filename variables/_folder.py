"""A checkpoint in a folder. A crash at any point leaves the old one or the new, whole.

A save takes effect by renaming its marker to the manifest. So files are needed for just as long as
their marker or the manifest has their token, which holds even where saves cannot take turns.
"""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from parallel_device._base import drafts
from parallel_device._base.disk import sync, sync_folder
from parallel_device.errors import NotFoundError
from parallel_device.variables import _manifest
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._location import Draft, Fill, Location, is_our_file, tokens_in
from parallel_device.variables._locking import run_locked

T = TypeVar("T")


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
        return run_locked(self.path, read, fcntl.LOCK_SH, allowance)

    def write(self, fill: Fill, allowance: Allowance) -> str:
        folder = self.path
        if not folder.exists() and (fingerprint := self._write_beside(fill)):
            return fingerprint
        self.check_replaceable(set(os.listdir(folder)) if folder.is_dir() else {folder.name + "/"})
        if folder.name:
            drafts.clear_up_beside(folder)
        return run_locked(folder, lambda: self._write_in_place(fill), fcntl.LOCK_EX, allowance)

    def _write_beside(self, fill: Fill) -> str | None:
        """Write in a hidden folder, which then takes this one's name if that is still free."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with drafts.draft_beside(self.path) as staging:
            staging.mkdir()
            fingerprint = Folder(staging)._write_in_place(fill)  # noqa: SLF001
            try:
                staging.rename(self.path)
            except OSError:
                if self.path.exists():
                    return None
                raise
        sync_folder(self.path.parent)
        return fingerprint

    def _write_in_place(self, fill: Fill) -> str:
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
        """Remove what killed saves have left, since this one may need the room."""
        for name in filter(is_our_file, os.listdir(self.path)):
            if name.endswith(".draft"):
                with contextlib.suppress(OSError), (self.path / name).open("r+b") as marker:
                    if drafts.is_abandoned(marker):
                        os.unlink(marker.name)  # From here on, nobody can publish its files.
                        self._remove(name[:16])

    def _remove_unneeded(self) -> None:
        """Remove the files that have neither a marker nor a place in the manifest.

        Markers are looked for before the manifest is read, since one may become it meanwhile.
        """
        tokens = {name[:16] for name in filter(is_our_file, os.listdir(self.path))}
        tokens = {token for token in tokens if not os.path.lexists(self.path / f"{token}.draft")}
        tokens -= tokens_in(self.manifest())
        sync_folder(self.path)
        self._remove(*tokens)

    def _remove(self, *tokens: str) -> None:
        for name in filter(is_our_file, os.listdir(self.path)):
            if name.startswith(tokens):
                (self.path / name).unlink(missing_ok=True)
