"""One array as one .npy file, written and read by a worker a block at a time."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

from parallel_device._base.arrays import Array, bytes_of, significant_bytes
from parallel_device._base.boxes import Box, overlap, shape_of, slices_of
from parallel_device._base.disk import npy_header
from parallel_device._base.running import running
from parallel_device._rank.context import check_cancelled
from parallel_device.errors import DataLossError
from parallel_device.variables._dtypes import descr_of
from parallel_device.variables._location import Location
from parallel_device.variables._manifest import Piece

_BAND_BYTES = _LONGEST_HEADER = 8 * 1024 * 1024


def write(location: Location, name: str, array: Array, offsets: tuple[int, ...]) -> Piece:
    header = npy_header(descr_of(array.dtype), array.shape, version=2)
    checksum, nbytes = xxhash.xxh3_128(header), len(header) + array.nbytes
    with location.writing(name, nbytes) as file:
        file.write(header)
        for block in significant_bytes(array):
            if running.context is not None:  # A save in the background is in no step.
                check_cancelled()
            checksum.update(block)
            file.write(block)
    return Piece(name, array.shape, offsets, nbytes, checksum.hexdigest())


def check_sizes(location: Location, pieces: Sequence[Piece]) -> None:
    """Check that the files have the manifest's sizes, before memory is spent on its claims."""
    for piece in pieces:
        path, size = location.name_of(piece.file), location.size(piece.file)
        if size is None:
            raise DataLossError(f"{path} is missing from the checkpoint, or is not a plain file.")
        if size != piece.bytes:
            raise DataLossError(f"{path} is damaged: it has {size} bytes instead of {piece.bytes}.")


def read(location: Location, pieces: Sequence[Piece], box: Box, array: Array) -> None:
    """Fill `array` with the block `box` of what `pieces` tile."""
    for piece in pieces:
        if piece.box == box or overlap(piece.box, box):
            targets = [array] if piece.box == box else _bands(piece.box, array, box)
            with location.reading(piece.file) as file:
                checksum = xxhash.xxh3_128(_header(location, file, piece, array.dtype))
                _read_into(file, targets, checksum.update)
            check_sum(location, piece, checksum)


def read_stripe(location: Location, piece: Piece, dtype: Any, start: int, stripe: Array) -> Any:
    """Read the data's bytes from `start`. For the first stripe, returns the checksum so far."""
    with location.reading(piece.file) as file:
        if start:
            file.seek(_header_bytes(piece, dtype) + start)
            return _read_into(file, [stripe], len)
        checksum = xxhash.xxh3_128(_header(location, file, piece, dtype))
        _read_into(file, [stripe], checksum.update)
    return checksum


def check_sum(location: Location, piece: Piece, checksum: Any) -> None:
    if checksum.hexdigest() != piece.xxh3_128:
        path = location.name_of(piece.file)
        raise DataLossError(f"{path} is damaged: it does not match its checksum.")


def _read_into(file: Any, targets: Iterable[Array], then: Callable[[Any], object]) -> None:
    for block in itertools.chain.from_iterable(map(bytes_of, targets)):
        check_cancelled()
        file.readinto(block)
        then(block)


def _header_bytes(piece: Piece, dtype: np.dtype[Any]) -> int:
    return piece.bytes - math.prod(piece.shape) * dtype.itemsize


def _header(location: Location, file: BinaryIO, piece: Piece, dtype: np.dtype[Any]) -> bytes:
    """Read all that comes before the data, and check that it agrees with the manifest."""
    length, path = _header_bytes(piece, dtype), location.name_of(piece.file)
    header = io.BytesIO(file.read(min(length, _LONGEST_HEADER)))
    try:
        np.lib.format.read_magic(header)
        shape, is_fortran, stored = np.lib.format.read_array_header_2_0(header, _LONGEST_HEADER)
    except Exception as error:  # A damaged literal fails in many ways.
        raise DataLossError(f"{path} is damaged: its header cannot be read.") from error
    found = shape, is_fortran, descr_of(stored), header.tell()
    if found != (piece.shape, False, descr_of(dtype), length):
        raise DataLossError(
            f"{path} is damaged, or its manifest is: it holds {stored}{list(shape)}, "
            f"not {dtype}{list(piece.shape)}."
        )
    return header.getvalue()


def _bands(source: Box, array: Array, box: Box) -> Iterator[Array]:
    """Yield buffers for a piece's rows, and copy what `array` needs from each once it is filled."""
    (first, last), *rest = source
    rows = max(1, _BAND_BYTES // (math.prod(shape_of(tuple(rest))) * array.itemsize))
    for start in range(first, last, rows):
        band = ((start, min(start + rows, last)), *rest)
        yield (buffer := np.empty(shape_of(band), array.dtype))
        if part := overlap(band, box):
            array[slices_of(part, within=box)] = buffer[slices_of(part, within=band)]
