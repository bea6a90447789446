"""Arrays whose bytes lie in a file in row-major order: .npy files and memory maps."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.arrays import Array, Shape, blocks_of, has_gaps, significant_bytes
from parallel_device._base.boxes import Box, shape_of, slices_of
from parallel_device._base.disk import TruncatedError
from parallel_device._sharding.files.store import Store, stamp_of
from parallel_device.errors import DataLossError

_COPIED_BYTES = 1024 * 1024  # What has to be cast or put in order on its way stays in the cache.


class FileObjectStore(Store):
    """A file that is already open. Its pieces must come in order, as through the driver."""

    def __init__(self, file: BinaryIO, label: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(label, shape, dtype)
        self._file: Any = file

    def read(self, box: Box, out: Array) -> None:
        rest = _bytes(out)
        while rest:
            if not (count := self._file.readinto(rest)):
                raise TruncatedError(f"{self.label} is truncated: it ends before its array does.")
            rest = rest[count:]

    def write(self, box: Box, values: Array) -> None:
        is_ready = values.flags.c_contiguous and values.dtype == self.dtype
        capacity = values.nbytes if is_ready else max(_COPIED_BYTES, values.itemsize)
        for block in blocks_of(values, capacity):
            ready = np.ascontiguousarray(block, self.dtype)
            # Padding holds whatever was in that memory before, which is not for the file.
            for rest in significant_bytes(ready) if has_gaps(self.dtype) else [_bytes(ready)]:
                while rest:
                    rest = rest[self._file.write(rest) or len(rest) :]


class NamedFile(Store):
    """A file with a path, which is opened anew for each piece."""

    def __init__(self, path: Path, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(path.name, shape, dtype)
        self._path, self._offset, self._stamp = path.absolute(), offset, stamp_of(path)

    def read(self, box: Box, out: Array) -> None:
        with self._open_at(box, "rb") as file:
            if self.is_separate(box):
                FileObjectStore(file, str(self._path), self.shape, self.dtype).read(box, out)
            else:  # Its rows may be too short to be worth a call each.
                mapped = np.memmap(file, self.dtype, "r", self._offset, self.shape)
                out[...] = mapped[slices_of(box)]

    def write(self, box: Box, values: Array) -> None:
        assert self.is_separate(box)
        with self._open_at(box, "r+b") as file:
            FileObjectStore(file, str(self._path), self.shape, self.dtype).write(box, values)

    def is_separate(self, box: Box) -> bool:
        """Whether it is one stretch of the file."""
        shape = shape_of(box)
        first = next((axis for axis, length in enumerate(shape) if length > 1), len(shape))
        return 0 in shape or shape[first + 1 :] == self.shape[first + 1 :]

    def for_threads(self) -> Store:
        return self

    for_processes = for_threads

    def is_reachable(self) -> bool:
        return stamp_of(self._path) == self._stamp and os.access(self._path, os.R_OK)

    def _open_at(self, box: Box, mode: str) -> Any:
        file = self._path.open(mode)
        if stamp_of(file.fileno())[:2] != self._stamp[:2]:
            file.close()
            raise DataLossError(f"{self._path} was replaced or resized while it was in use.")
        before = sum(start * math.prod(self.shape[a + 1 :]) for a, (start, _) in enumerate(box))
        file.seek(self._offset + before * self.dtype.itemsize)
        return file


def file_behind(mapped: np.memmap[Any, Any]) -> NamedFile | None:
    """The file of a memory map, if the map shows one stretch of it and it still has its name.

    Only the system knows that: a map's own attributes outlive its slicing and its file's removal.
    """
    if not mapped.flags.forc or (place := _place_of(mapped.ctypes.data)) is None:
        return None
    mapped.flush()  # For the sake of other nodes.
    is_fortran = mapped.flags.fnc
    file = NamedFile(*place, mapped.shape[::-1] if is_fortran else mapped.shape, mapped.dtype)
    file.is_transposed = is_fortran
    return file


def _place_of(address: int) -> tuple[Path, int] | None:
    maps = Path("/proc/self/maps")
    for line in os.fsdecode(maps.read_bytes()).split("\n")[:-1] if maps.exists() else ():
        span, rights, offset, _, _, *name = line.split(maxsplit=5)
        start, stop = (int(end, 16) for end in span.split("-"))
        # The name of a file that has been removed or replaced ends with " (deleted)".
        if start <= address < stop and rights.endswith("s") and name and os.path.isfile(name[0]):
            return Path(name[0]), int(offset, 16) + address - start
    return None


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1, copy=False).view(np.uint8).data
