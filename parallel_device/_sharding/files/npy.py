"""The .npy format: a header, which NumPy reads and writes, and then the array's bytes."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.disk import TruncatedError, npy_header, reserve
from parallel_device._base.places import show_place
from parallel_device._sharding.files.flat import FileObjectStore, NamedFile
from parallel_device._sharding.files.store import Store
from parallel_device._sharding.files.writing import write
from parallel_device._sharding.tiled import Tiled


def array_in(file: BinaryIO, path: Path | None, max_header_size: int) -> Store | None:
    """Read the header. None for what only NumPy can load or explain, such as a pickle or damage."""
    try:
        shape, is_fortran, dtype = _read_header(file, max_header_size)
    except Exception:  # A damaged literal fails in many ways.
        return None
    if dtype.hasobject or dtype.shape or not dtype.itemsize or min(shape, default=0) < 0:
        return None
    shape = shape[::-1] if is_fortran else shape
    store: Store
    if path is None:
        store = FileObjectStore(file, _name_of(file), shape, dtype)
    else:
        store = NamedFile(path, file.tell(), shape, dtype)
        if (held := os.fstat(file.fileno()).st_size - file.tell()) < store.nbytes:
            raise TruncatedError(
                f"{path} is truncated: its array needs {store.nbytes} bytes, but it has {held}."
            )
    store.is_transposed = is_fortran
    return store


def write_to_file(x: Tiled, is_transposed: bool, file: BinaryIO) -> None:
    file.write(_header(x, is_transposed))
    write(x, FileObjectStore(file, _name_of(file), x.shape, x.dtype))


def write_to_path(x: Tiled, is_transposed: bool, path: Path, label: str) -> None:
    header = _header(x, is_transposed)
    with path.open("r+b") as file:
        file.write(header)
        file.truncate(nbytes := len(header) + x.size * x.dtype.itemsize)
        reserve(file, nbytes)
    store = NamedFile(path, len(header), x.shape, x.dtype)
    store.label = label
    write(x, store)


def _header(x: Tiled, is_transposed: bool) -> bytes:
    shape = x.shape[::-1] if is_transposed else x.shape
    return npy_header(np.lib.format.dtype_to_descr(x.dtype), shape, is_transposed)


def _read_header(file: BinaryIO, max_size: int) -> Any:
    version = np.lib.format.read_magic(file)
    if version == (3, 0):  # NumPy has no public reader for it. It is version 2, in UTF-8.
        length = int.from_bytes(file.read(4), "little")
        text = file.read(min(length, 4 * max_size)).decode().encode("ascii", "backslashreplace")
        version, file = (2, 0), io.BytesIO(len(text).to_bytes(4, "little") + text)
    readers = {
        (1, 0): np.lib.format.read_array_header_1_0,
        (2, 0): np.lib.format.read_array_header_2_0,
    }
    return readers[version](file, max_size)


def _name_of(file: BinaryIO) -> str:
    return show_place(getattr(file, "name", type(file).__name__))
