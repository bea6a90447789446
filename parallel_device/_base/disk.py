"""What checkpoints and single files share: .npy headers, and writes that survive a crash."""

import contextlib
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._base.drafts import draft_beside
from parallel_device._base.signals import HeldSignals
from parallel_device.errors import DataLossError

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_REFUSED = {errno.EACCES, errno.EPERM}


class _Escaped:
    """A header is a Python literal in Latin-1, so any other letters go in as escapes."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return ascii(self._value)


class TruncatedError(DataLossError, ValueError):
    """A file that ends too soon. It is a `ValueError` too, as in NumPy."""


def npy_header(descr: Any, shape: Shape, is_fortran: bool = False, version: int = 1) -> bytes:
    """The header of a .npy file, in that `version` or, if it is too long for that, in version 2."""
    fields = {"descr": _Escaped(descr), "fortran_order": is_fortran, "shape": shape}
    header = io.BytesIO()
    if version == 1:
        with contextlib.suppress(ValueError):
            np.lib.format.write_array_header_1_0(header, fields)
            return header.getvalue()
    np.lib.format.write_array_header_2_0(header, fields)
    return header.getvalue()


def sync(file: BinaryIO) -> None:
    """Put an open file on the disk, if its file system can be asked to."""
    file.flush()
    with _passing_over(_UNSUPPORTED):
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Put a folder's names on the disk. Not every one can be synced, or even opened."""
    with _passing_over(_UNSUPPORTED | _REFUSED | {errno.EBADF, errno.EROFS}):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reserve(file: BinaryIO, nbytes: int) -> None:
    """Make room in a file. A disk that is too full then says so at once, and writes go faster."""
    if hasattr(os, "posix_fallocate"):
        with _passing_over(_UNSUPPORTED | {errno.EBADF}):  # Its emulation has to read as well.
            os.posix_fallocate(file.fileno(), 0, nbytes)


def replace_file(path: Path, fill: Callable[[Path], None]) -> None:
    """Give `path` the contents that `fill` writes to an empty, hidden file, if that succeeds."""
    try:
        if (real := Path(os.path.realpath(path))).exists():
            _replace_existing(real, fill)
        else:
            with contextlib.suppress(FileNotFoundError):
                real.stat()  # A loop of links is an error, and must not be renamed over.
            with draft_beside(real) as draft:
                draft.touch(exist_ok=False)
                fill(draft)
                draft.replace(real)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise


def _replace_existing(path: Path, fill: Callable[[Path], None]) -> None:
    """Replace by a rename, unless that would lose the file's links or owner, or is refused."""
    path.open("ab").close()  # A rename would not notice that it is read-only.
    has_room = os.access(path.parent, os.W_OK)
    with draft_beside(path if has_room else Path(tempfile.gettempdir(), path.name)) as draft:
        draft.touch(0o600, exist_ok=False)
        fill(draft)
        if path.stat().st_nlink == 1:
            with draft.open("r+b") as written:
                sync(written)  # Or a power cut could destroy the old file and the new.
            with _passing_over(_UNSUPPORTED | _REFUSED | {errno.EBUSY, errno.EXDEV}):
                _copy_rights(path, draft)
                draft.replace(path)
                return
        _copy_over(draft, path)


def _copy_rights(path: Path, draft: Path) -> None:
    """Copy the mode, the access lists and the owner, but not the times."""
    old, new = path.stat(), draft.stat()
    shutil.copystat(path, draft)
    os.utime(draft, ns=(new.st_atime_ns, new.st_mtime_ns))
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.chown(draft, old.st_uid, old.st_gid)


def _copy_over(draft: Path, path: Path) -> None:
    """Copy `draft` into `path`, which neither a full disk nor Ctrl-C leaves half written."""
    with draft.open("rb") as source, open(os.open(path, os.O_WRONLY), "wb") as target:
        length = path.stat().st_size
        with HeldSignals():
            try:
                reserve(target, draft.stat().st_size)
            except OSError:
                target.truncate(length)
                raise
            shutil.copyfileobj(source, target)
            target.truncate()
            sync(target)


@contextlib.contextmanager
def _passing_over(numbers: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise
