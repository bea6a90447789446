"""From mpi4py's buffer specifications to the user's own bytes.

What is to be read comes as an array of packed bytes, which is a view unless the datatype has gaps.
What is to be written comes as a `Room`.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, even_lengths
from parallel_device._base.text import shorten
from parallel_device.mpi._addresses import memory_between
from parallel_device.mpi._basic_types import BY_CODE, BYTE, TypeHandle, check_committed, of_dtype
from parallel_device.mpi._constants import BOTTOM, ERR_COUNT, ERR_TRUNCATE
from parallel_device.mpi._errors import BadBuffer, failure, located
from parallel_device.mpi._memory import NOTHING, unusual_bytes_of
from parallel_device.mpi._typemaps import Scattered, Typemap

Room = Array | Scattered

_UINT8 = np.dtype(np.uint8)
_SEQUENCES = list, tuple
_TYPES = TypeHandle, str
_ALL_MEMORY = np.empty(0, np.uint8)  # It stands for `BOTTOM`.


def one(spec: Any, is_written: bool, may_overstate: bool = False) -> tuple[Any, Typemap]:
    """The bytes of `buf`, `[buf, count]`, `[buf, type]`, or `[buf, count, displacement, type]`."""
    if type(spec) is np.ndarray:  # Most messages are bare arrays, which need the fewest calls.
        flags, typemap = spec.flags, BY_CODE.get(spec.dtype.char)
        if typemap and flags.c_contiguous and flags.writeable and spec.dtype.isnative:
            return np.frombuffer(spec, _UINT8), typemap
    data, count, start, typemap = _parse(spec, is_written)
    if start is None and typemap.is_dense:  # The usual forms need no more checks.
        if count is None and not data.size % typemap.extent:
            return data, typemap
        if type(count) is int and 0 <= (nbytes := count * typemap.extent) <= data.size:
            return data[:nbytes], typemap
    origin, count = _measure(data, count, start, typemap, 1)
    # Many programs give a receive a count that is only an upper bound.
    if may_overstate and typemap.is_dense and typemap.is_named and data is not _ALL_MEMORY:
        return data[origin : origin + count * typemap.extent], typemap
    return _cut(data, origin, count, typemap, is_written), typemap


def blocks(spec: Any, is_written: bool, number: int) -> tuple[list[Any], Typemap]:
    """The bytes of `number` equal blocks, from the forms that `one` takes. A count is of each."""
    data, count, start, typemap = _parse(spec, is_written)
    if not number:
        return [], typemap
    origin, count = _measure(data, count, start, typemap, number)
    if typemap.is_dense:
        data = _cut(data, origin, count * number, typemap, is_written)
        return list(data.reshape(number, data.size // number)), typemap
    origins = [origin + block * count * typemap.extent for block in range(number)]
    return [_cut(data, origin, count, typemap, is_written) for origin in origins], typemap


def vector(spec: Any, is_written: bool, number: int) -> tuple[list[Any], Typemap]:
    """The blocks of `[buf, counts, displacements, type]`, of which any but `buf` may be missing."""
    data, counts, starts, typemap = _parse(spec, is_written)
    if counts is None:
        counts = even_lengths(_items(data.size, typemap, 1), number) if number else []
    counts = _one_each(counts, "count", number)
    if starts is None:
        starts = list(itertools.accumulate(counts, initial=0))[:-1]
    else:
        starts = _one_each(starts, "displacement", number, is_spacing=True)
    return [
        _cut(data, start * typemap.extent, count, typemap, is_written)
        for count, start in zip(counts, starts, strict=True)
    ], typemap


def mixed(spec: Any, is_written: bool, number: int) -> tuple[list[Any], Typemap]:
    """The blocks of `[buf, counts, displacements, types]`, with displacements in bytes."""
    if not isinstance(spec, _SEQUENCES) or not 2 <= len(spec) <= 4:
        expected = "[buf, counts, displacements, datatypes]"
        raise BadBuffer(located(f"Expected {expected}, but got {shorten(repr(spec))}."))
    buffer, *middle, datatypes = spec
    counts, starts = middle[0] if len(middle) == 1 else middle or (None, None)
    if buffer is BOTTOM and (counts is None or starts is None):
        raise BadBuffer(located("With BOTTOM it needs counts and displacements."))
    if len(datatypes := list(datatypes)) != number:
        problem = f"Expected {number} datatypes, one per rank, but got {len(datatypes)}."
        raise BadBuffer(located(problem))
    data = _parse([buffer, "B"], is_written)[0]
    counts = _one_each(1 if counts is None else counts, "count", number)
    starts = _one_each(0 if starts is None else starts, "displacement", number)
    return [
        _cut(data, start, count, check_committed(t), is_written) if count else NOTHING
        for count, start, t in zip(counts, starts, datatypes, strict=True)
    ], BYTE


def packed(room: Room) -> Array:
    return room.copy() if isinstance(room, Scattered) else room


def landing_in(room: Room) -> Array | None:
    """Where a transport may put the bytes for `room` itself."""
    return None if isinstance(room, Scattered) else room


def write(data: Array, room: Room) -> None:
    if isinstance(room, Scattered):
        room.fill(data)
    else:
        room[: data.size] = data


def land(arrived: Array, room: Any, source: int) -> None:
    """Put a message in its receive buffer, which must be large enough."""
    if arrived.size > room.size:
        raise failure(
            ERR_TRUNCATE,
            f"The message is truncated: rank {source} sent {arrived.size} bytes, "
            f"and the receive buffer has room for {room.size}.",
        )
    if type(room) is Scattered:
        room.fill(arrived)
    else:
        room[: arrived.size] = arrived  # NumPy sees if that is the same memory, and does nothing.


def _parse(spec: Any, is_written: bool) -> tuple[Array, Any, Any, Typemap]:
    count = start = datatype = dtype = None
    if not isinstance(spec, _SEQUENCES):
        buffer = spec
    elif (length := len(spec)) == 3:
        buffer, count, datatype = spec
    elif length == 2 and isinstance(spec[1], _TYPES):
        buffer, datatype = spec
    elif length == 2:
        buffer, count = spec
    elif length == 4:
        buffer, count, start, datatype = spec
    else:
        expected = "a buffer, or a list of 2 to 4 items that starts with one"
        raise BadBuffer(located(f"Expected {expected}, but got {shorten(repr(spec))}."))
    if type(count) is tuple and len(count) == 2 and len(spec) < 4:
        count, start = count
    try:
        data = np.frombuffer(buffer, _UINT8)
    except (TypeError, ValueError, BufferError):
        data, dtype = (_ALL_MEMORY, _UINT8) if buffer is BOTTOM else unusual_bytes_of(buffer)
    if is_written and not data.flags.writeable and data.size:
        raise BadBuffer(located("The receive buffer is read-only."))
    if datatype is None:
        if dtype is None:
            is_array = isinstance(buffer, np.ndarray)
            dtype = (buffer if is_array else np.asarray(memoryview(buffer))).dtype
        return data, count, start, of_dtype(dtype)
    typemap = datatype._target if isinstance(datatype, TypeHandle) else None
    return (
        data,
        count,
        start,
        typemap if typemap and typemap.is_committed else check_committed(datatype),
    )


def _measure(data: Array, count: Any, start: Any, typemap: Typemap, blocks: int) -> tuple[int, int]:
    """The origin in bytes, and the count of each block."""
    origin = 0 if start is None else _index(start, "displacement") * typemap.extent
    if count is not None:
        return origin, _index(count, "count")
    if origin > data.size:
        raise BadBuffer(located(f"The buffer has {data.size} bytes, and none from byte {origin}."))
    return origin, _items(data.size - origin, typemap, blocks)


def _cut(data: Array, origin: int, count: int, typemap: Typemap, is_written: bool) -> Any:
    if not count or not typemap.size:
        return NOTHING
    low, high = (0, count * typemap.extent) if typemap.is_dense else typemap.reach(count)
    low, high = origin + low, origin + high
    if data is _ALL_MEMORY:
        pieces = typemap.pieces_of(count, typemap.extent)
        data = memory_between(low, high, pieces, origin, is_written)
        origin, low, high = origin - low, 0, high - low
    if low < 0 or high > data.size:
        need = f"begin at byte {low}" if low < 0 else f"need {high}"
        problem = f"The buffer has {data.size} bytes, but {count} of {typemap} from byte {origin}"
        raise failure(ERR_COUNT, f"{problem} {need}.")
    if typemap.is_dense or typemap.is_one_run(count):
        return data[low:high]
    room = Scattered(data, origin, count, typemap)
    return room if is_written else room.copy()


def _items(nbytes: int, typemap: Typemap, blocks: int) -> int:
    if not nbytes:
        return 0
    if typemap.extent <= 0 or nbytes % (typemap.extent * blocks):
        each = f", for each of {blocks} ranks" * (blocks > 1)
        problem = f"A buffer of {nbytes} bytes does not hold a whole number of {typemap}{each}."
        advice = f" Its extent is {typemap.extent}. Give a count, as in [buf, 1, datatype]."
        raise BadBuffer(located(problem + advice * (not typemap.is_dense)))
    return nbytes // (typemap.extent * blocks)


def _index(value: Any, name: str) -> int:
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(located(f"A {name} must be an integer, but got {value!r}.")) from None
    if index < 0:
        raise BadBuffer(located(f"A {name} cannot be negative, but got {index}."))
    return index


def _one_each(values: Any, name: str, number: int, is_spacing: bool = False) -> Sequence[int]:
    """An integer for each block. A lone value is repeated, or if it `is_spacing`, multiplied."""
    if type(values) not in _SEQUENCES and not np.ndim(values):
        value = _index(values, name)
        return [value * block if is_spacing else value for block in range(number)]
    if len(values) != number:
        raise BadBuffer(located(f"Expected {number} {name}s, one per rank, but got {len(values)}."))
    # mpi4py takes floats here, and programs that compute counts with np.zeros rely on it.
    integers = list(map(int, values))
    _index(min(integers, default=0), name)
    return integers
