"""A checkpoint in an object store, which has no rename and no lock.

An object is replaced all at once, and a listing shows every finished write. On that, a save builds:

1. It puts an empty `TOKEN.draft`, and the ranks upload their pieces under that new token.
2. It puts an empty `TOKEN.commit`, and lists the folder. If its draft is gone, it was overtaken. It
   then stops, and counts as having come first.
3. It replaces `manifest.json`, which is the commit. If the client repeated that request after
   another save had cleared this one up, it starts again.
4. It removes the drafts that it listed, and then the pieces that no manifest or `.commit` claims.

A save that was killed between steps 2 and 3 looks like a live one, so its files are kept for a day.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from parallel_device._base import nests
from parallel_device._base.drafts import ABANDONED_SECONDS
from parallel_device._base.places import hide_secrets, show_place
from parallel_device.errors import DataLossError, InvalidArgumentError, ParallelDeviceError
from parallel_device.variables import _manifest
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._location import Draft, Fill, Location, is_our_file, tokens_in

_BLOCK_BYTES = 16 * 1024 * 1024
_MOST_PARTS = 9000  # S3 allows an object 10,000.


class ObjectStore(Location):
    remedy = "Use a store that every process can reach."

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self.name = show_place(url).rstrip("/")

    def has(self, file: str) -> bool:
        """Whether it or the manifest exists. A save that removes a marker leaves a manifest."""
        return any(self.size(name) is not None for name in {file: 0, _manifest.NAME: 0})

    def size(self, file: str) -> int | None:
        with self._access(file) as (fs, path), contextlib.suppress(FileNotFoundError):
            info = fs.info(path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def manifest(self) -> bytes | None:
        if self.size(_manifest.NAME) is None:
            return None
        with self._access(_manifest.NAME) as (fs, path):
            return bytes(fs.cat_file(path))

    @contextlib.contextmanager
    def reading(self, file: str) -> Iterator[BinaryIO]:
        from fsspec.spec import AbstractBufferedFile

        with self._access(file) as (fs, path):  # `open` may give all readers one and the same file.
            yield AbstractBufferedFile(fs, path, block_size=_BLOCK_BYTES)

    @contextlib.contextmanager
    def writing(self, file: str, nbytes: int) -> Iterator[BinaryIO]:
        block_size = max(_BLOCK_BYTES, nbytes // _MOST_PARTS)
        with self._access(file) as (fs, path):
            opened = fs.open(path, "wb", block_size=block_size)
            try:
                yield opened
                opened.close()
            except BaseException:
                with contextlib.suppress(Exception):  # Or its parts would stay, unseen.
                    opened.closed = True
                    opened.discard()
                raise

    def write(self, fill: Fill, allowance: Allowance) -> str:
        self.check_replaceable(self._list())
        draft, first = Draft(self), self.manifest()
        claim, is_publishing = f"{draft.token}.commit", False
        try:
            self._put(draft.marker, b"")
            manifest, fingerprint = fill(draft)
            self._put(claim, b"")
            names, replaced = self._list(), self.manifest()
            if draft.marker in names:
                is_publishing = True  # From here on the manifest may land, even after an error.
                self._put(_manifest.NAME, manifest)
                if self.size(claim) is None and self.manifest() == manifest:
                    # The client repeated that request, after another save had cleared this one up.
                    return self.write(fill, allowance)
                finished = {draft.token, *tokens_in(replaced), *self._find_abandoned(names, claim)}
                self._clear_up(names, finished)
            elif replaced in (first, None):
                raise DataLossError(f"The files of this save were removed from {self.name}.")
            return fingerprint
        finally:
            if not is_publishing:
                with contextlib.suppress(OSError):
                    self._remove(name for name in self._list() if name.startswith(draft.token))

    def _find_abandoned(self, names: set[str], own: str) -> set[str]:
        """The tokens of saves that claimed long ago, by the store's clock, and never went on."""
        tokens = set()
        for name in filter(is_our_file, names - {own}):
            if name.endswith(".commit"):
                with contextlib.suppress(OSError):  # It is gone, or the store keeps no times.
                    if self._modified(own) - self._modified(name) > ABANDONED_SECONDS:
                        tokens.add(name[:16])
        return tokens

    def _modified(self, file: str) -> float:
        with self._access(file) as (fs, path), contextlib.suppress(TypeError, ValueError):
            return float(fs.modified(path).timestamp())
        return math.nan

    def _clear_up(self, names: set[str], finished: set[str]) -> None:
        """Remove the files of old checkpoints, and of the unfinished saves that this overrides.

        `names` were there before this save took effect. An unfinished save claims and then looks
        for its marker. This removes markers and then looks for claims, so at least one gives way.
        """
        markers = {name for name in filter(is_our_file, names) if name.endswith(".draft")}
        with contextlib.suppress(OSError):  # The checkpoint stands, and the next save tries again.
            self._remove(markers | (names & {f"{token}.commit" for token in finished}))
            needed = {name[:16] for name in self._list() if name.endswith(".commit")}
            needed |= tokens_in(self.manifest())
            pieces = filter(_manifest.PIECE_NAME.fullmatch, names)
            self._remove(name for name in pieces if name[:16] not in needed)

    def _list(self) -> set[str]:
        with self._access("") as (fs, path), contextlib.suppress(FileNotFoundError):
            # An object at the path itself lists as itself, and a folder's placeholder as "".
            return {name.rpartition("/")[2] for name in fs.ls(path, detail=False)} - {""}
        return set()

    def _put(self, file: str, data: bytes) -> None:
        with self._access(file) as (fs, path):
            fs.pipe_file(path, data)

    def _remove(self, files: Iterable[str]) -> None:
        for file in list(files):  # `rm` would take a bracket in the path for a pattern.
            with self._access(file) as (fs, path), contextlib.suppress(FileNotFoundError):
                fs.rm_file(path)

    @contextlib.contextmanager
    def _access(self, file: str) -> Iterator[tuple[Any, str]]:
        """Yield the client and the file's path. Its errors are reworded, to hide the options."""
        from fsspec.core import url_to_fs

        try:
            fs, root = url_to_fs(self._url, **self._options | {"use_listings_cache": False})
            yield fs, f"{root.rstrip('/')}/{file}".rstrip("/")
        except ParallelDeviceError:
            raise
        except Exception as error:
            reworded = self._reword(error, self.name_of(file))
            try:
                raise reworded from None
            finally:  # `from None` only asks that it not be printed.
                reworded.__context__ = None

    def _reword(self, error: Exception, name: str) -> Exception:
        said = hide_secrets(str(error), self._url, nests.leaves_of(self._options))
        if isinstance(error, ImportError):
            extra = ': pip install "parallel-device[s3]"' * self.name.startswith("s3")
            return ImportError(f"{self.name} needs another package. {said}{extra}")
        cause = f"{type(error).__name__}: {said}"
        if isinstance(error, TypeError | ValueError):
            return InvalidArgumentError(f"{name} or its storage_options cannot be used. {cause}")
        is_builtin = isinstance(error, OSError) and type(error).__module__ == "builtins"
        return (type(error) if is_builtin else OSError)(f"Cannot use {name}. {cause}")
