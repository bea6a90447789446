"""What checkpoints and single files share: .npy headers, and writes that survive a crash."""

import contextlib
import fcntl
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from parallel_device._base.arrays import Shape
from parallel_device.errors import DataLossError


class _Escaped:
    """A header is a Python literal in Latin-1, so any other letters go in as escapes."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return ascii(self._value)


class TruncatedError(DataLossError, ValueError):
    """NumPy raises a `ValueError` for such a file."""


def npy_header(descr: Any, shape: Shape, is_fortran: bool = False, version: int = 1) -> bytes:
    """In that version of the format, or in version 2 if it is too long for the first."""
    fields = {"descr": _Escaped(descr), "fortran_order": is_fortran, "shape": shape}
    header = io.BytesIO()
    if version == 1:
        with contextlib.suppress(ValueError):
            np.lib.format.write_array_header_1_0(header, fields)
            return header.getvalue()
    np.lib.format.write_array_header_2_0(header, fields)
    return header.getvalue()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, fill: Callable[[Path], None]) -> None:
    """`fill` writes an empty, hidden file, which takes the place of `path` if that succeeds."""
    real = path.resolve()
    try:
        if is_replacing := real.exists():
            real.open("ab").close()  # A rename would not notice that it is read-only.
        with _draft_for(real) as draft:
            if is_replacing:
                shutil.copymode(real, draft)
            fill(draft)
            if is_replacing:  # Only then is there anything that a power cut could destroy.
                sync(draft)
            if is_replacing and real.stat().st_nlink > 1:  # Its other names must see the change.
                shutil.copyfile(draft, real)
            else:
                draft.replace(real)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def _draft_for(path: Path) -> Iterator[Path]:
    """A new, empty file. Its name follows from the path, so that a killed save's can be cleared up.

    A draft's writer holds a lock on it, and only one who holds that lock may remove it.
    """
    usual = f".parallel-device-draft-{xxhash.xxh64_hexdigest(os.fsencode(path.name))}"
    with contextlib.suppress(OSError), path.with_name(usual).open("r+b") as left:
        if _lock(left):
            os.unlink(left.name)
    for name in usual, f"{usual}-{os.urandom(8).hex()}":
        try:
            file = (draft := path.with_name(name)).open("xb")
        except FileExistsError:
            continue
        with file:
            if name != usual or _lock(file):
                try:
                    yield draft
                finally:
                    if _is_at_its_name(file):
                        draft.unlink()
                return


def _lock(file: BinaryIO) -> bool:
    """Whether this process now holds the only lock on a file that still has its name."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Where there are no locks, a draft stays with whoever made it.
        return "x" in file.mode
    return _is_at_its_name(file)


def _is_at_its_name(file: BinaryIO) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(file.name))
    return False
