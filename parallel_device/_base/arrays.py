"""Who owns an array. A device's arrays are read-only, and nobody else holds a way to write them."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from parallel_device.errors import InvalidArgumentError

Array = NDArray[Any]
# One rank's part of an array. Its component says what kind of array that is.
Block = Array
DType = np.dtype[Any]
Shape = tuple[int, ...]
SCALARS = frozenset({bool, int, float, complex, *np.sctypeDict.values()})
# An argument of one of these types is sure to hold no array.
SIMPLE_TYPES = SCALARS | {type, str, type(None)}

NO_OBJECTS = "Devices hold no Python objects or object arrays"

# An array below this size comes to the host without a `GatherWarning`.
QUIET_BYTES = 16 * 1024 * 1024
# Small enough to be still in the cache when it is hashed.
_HASH_BYTES = 1024 * 1024

_NOT_ARRAY_LIKE = int, float, str, bytes, range, type, np.generic, np.dtype, np.ndarray, Mapping


class Simulated:
    """The base of a simulator's arrays, which may have no data. They pass for arrays here."""

    __slots__ = ()

    def _adopted(self) -> Any:
        """This array as a device may keep it."""
        raise NotImplementedError


class Adapted:
    """The base of the adapter through which another library's arrays pass for NumPy's here."""

    __slots__ = ()

    def _adopted(self) -> Any:
        """This array as a device may keep it."""
        raise NotImplementedError

    def _writable(self) -> Any:
        """The same memory, to write to."""
        raise NotImplementedError


_STAND_INS = Simulated, Adapted


def has_data(value: Any) -> bool:
    """Whether `np.asarray` can give the value's elements, as it cannot an abstract array's."""
    return isinstance(value, (np.ndarray, Adapted))


class Proxy:
    """The base of tensors, variables and the like, which stand for an array."""

    __slots__ = ()

    def _for_step(self) -> Any:
        """Reduce this as `__reduce__` does, if a function that goes to a worker needs that."""
        return NotImplemented

    def _value(self) -> Any:
        """Inside a step, this rank's array; on the driver, an immutable proxy."""
        raise NotImplementedError


class Split:
    """The base of the split array, by which code that needs no device can know one."""

    __slots__ = ()


class Hosted(np.ndarray[Any, Any]):
    """The base of the changed import's host arrays: NumPy's own, but with a device to go to."""

    __slots__ = ()

    _public: ClassVar[type[Hosted]]  # The class of those that belong to no named device.

    def _placement_engine(self) -> Any:
        raise NotImplementedError

    def _room(self, engine: Any) -> Any:
        raise NotImplementedError

    def _sharded(self) -> Any:
        """A `ShardedArray` on its device, of which every rank has the whole."""
        raise NotImplementedError


def host_value_of(leaf: Any) -> Any:
    """A host array as a plain one, which shows the same memory. Any other leaf stays as it is."""
    return leaf.view(np.ndarray) if isinstance(leaf, Hosted) else leaf


def value_of(leaf: Any) -> Any:
    """What a tensor, a variable or the like stands for. Any other leaf stays as it is."""
    return leaf._value() if isinstance(leaf, Proxy) else leaf  # noqa: SLF001


def as_array(value: Any) -> Array:
    """`value` as a plain array, without a copy where possible."""
    if type(value) is np.ndarray or isinstance(value := value_of(value), _STAND_INS):
        array = cast(Array, value)
    elif isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(
            "A masked array would lose its mask on a device. Pass its .data and .mask separately."
        )
    elif type(value).__module__.startswith("autograd."):
        raise InvalidArgumentError(
            "A traced value cannot be returned from a step, assigned, or sent by autograd's own "
            "grad, jacobian or checkpoint. Differentiate collectives with pdev.grad, "
            "pdev.value_and_grad or pdev.jvp. To keep a value from inside a loss, take "
            "autograd.tracer.getval of it."
        )
    else:
        array = np.asarray(value)
    if array.dtype.hasobject:
        if isinstance(value, int):
            raise InvalidArgumentError(
                f"An integer of {value.bit_length()} bits does not fit NumPy's 64. "
                f"Keep it as text, or in several words."
            )
        raise InvalidArgumentError(
            f"{NO_OBJECTS}, but got a value of type {type(value).__name__} "
            f"with dtype {array.dtype}."
        )
    return array


def meta_array(shape: Any, dtype: Any = np.int8) -> Array:
    """An array that takes no memory, on which NumPy can check arguments and work out shapes."""
    return _cached_meta_array(tuple(shape) if hasattr(shape, "__len__") else (shape,), dtype)


@functools.lru_cache(maxsize=1024)
def _cached_meta_array(shape: tuple[int, ...], dtype: Any) -> Array:
    return np.ndarray(shape, dtype, bytes(np.dtype(dtype).itemsize), strides=(0,) * len(shape))


def read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def reduce_as_writable(value: Any) -> Any:
    """For a pickler's `reducer_override`: otherwise the copy of a read-only array is read-only."""
    is_read_only = type(value) is np.ndarray and not value.flags.writeable
    return value.copy(order="K").__reduce_ex__(5) if is_read_only else NotImplemented


def writable(block: Array, in_place: bool) -> Array:
    """Make a step's input writable: as a copy or, if nobody else shows it, `in_place`."""
    if isinstance(block, Adapted):
        return cast(Block, block._writable()) if in_place else block.copy()  # noqa: SLF001
    root = block
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (in_place and root.flags.owndata):
        return block.copy()
    view = block.view()
    root.setflags(write=True)
    view.setflags(write=True)
    root.setflags(write=False)
    return view


def owner(array: Array) -> object:
    """The object whose memory `array` shows."""
    return array if array.base is None else array.base


def adopt(holder: list[Any], device_memory: Container[int]) -> Array:
    """Pop a value off `holder` and make it the device's own, copying it only if need be.

    The value comes in a list so that the caller keeps no reference to it: an array that nobody
    else refers to needs no copy. Nor does a view of an owner whose id is in `device_memory`.
    """
    array = as_array(holder.pop())
    if isinstance(array, _STAND_INS):
        return cast(Array, array._adopted())  # noqa: SLF001
    base = array.base
    unshared = object()
    alone = sys.getrefcount(unshared)
    if base is None:
        if array.flags.owndata and sys.getrefcount(array) == alone:
            array.setflags(write=False)
            return array
    # A small view is copied, so that it does not keep a large array alive.
    elif type(base) is np.ndarray and base.flags.owndata and 2 * array.nbytes >= base.nbytes:
        if id(base) in device_memory:
            return read_only(array)
        if sys.getrefcount(array) == alone and sys.getrefcount(base) == alone + 1:
            base.setflags(write=False)
            return read_only(array)
    array = array.copy(order="K")
    array.setflags(write=False)
    return array


def even_lengths(total: int, count: int) -> list[int]:
    """The lengths of the pieces that `np.array_split` makes."""
    length, longer = divmod(total, count)
    return [length + 1] * longer + [length] * (count - longer)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The index that applies `item` to one axis."""
    return *(slice(None),) * axis, item


def cut(array: Any, lengths: list[int], axis: int = 0) -> list[Array]:
    """Consecutive views of `array`, with the given lengths along `axis`."""
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [array[along(axis, slice(start, stop))] for start, stop in bounds]


def blocks_of(array: Array, capacity: int) -> Iterator[Array]:
    """Views that cover `array` in row-major order, each of at most `capacity` bytes."""
    if array.nbytes <= capacity:
        if array.nbytes:
            yield array
    elif array.ndim == 0:  # One element, such as a long string, is too large.
        yield from blocks_of(array.reshape(1).view(np.uint8), capacity)
    elif rows := capacity // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for index in range(len(array)):
            yield from blocks_of(array[index, ...], capacity)


def bytes_of(array: Array) -> Iterator[memoryview]:
    """Yield the elements' bytes in row-major order, as views where the array lies that way."""
    for block in blocks_of(array, _HASH_BYTES):
        yield block.ravel().view(np.uint8).data


def content_hash(array: Array) -> str:
    """Hash an array's values, whatever lies in the padding between their bytes."""
    checksum = xxhash.xxh3_128()
    for block in significant_bytes(array):
        checksum.update(block)
    return checksum.hexdigest()


def significant_bytes(array: Array) -> Iterator[memoryview]:
    """Yield the elements' bytes in row-major order, with zeros for any padding."""
    mask = _byte_mask(array.dtype)
    if mask.all():
        yield from bytes_of(array)
        return
    for block in blocks_of(array, max(_HASH_BYTES, array.itemsize)):
        yield (block.ravel().view(np.uint8).reshape(-1, len(mask)) & mask).ravel().data


def has_gaps(dtype: DType) -> bool:
    """Whether some bytes of an element belong to no field."""
    return dtype.names is not None and not _byte_mask(dtype).all()


def with_zeros_in_gaps(array: Array) -> Array:
    """The array with zeros between its fields, where copies leave arbitrary bytes."""
    if not has_gaps(array.dtype):
        return array
    clean = np.zeros(array.shape, array.dtype)
    clean[...] = array
    return clean


@functools.lru_cache(maxsize=64)
def _byte_mask(dtype: np.dtype[Any]) -> Array:
    if dtype.subdtype is not None:
        return np.tile(_byte_mask(dtype.base), math.prod(dtype.shape))
    mask = np.full(dtype.itemsize, 255 if dtype.fields is None else 0, np.uint8)
    for field, offset, *_ in (dtype.fields or {}).values():
        mask[offset : offset + field.itemsize] |= _byte_mask(field)
    if dtype.char in "gG" and dtype.isnative and np.finfo(dtype).nmant == 63:
        mask.reshape(-1, np.dtype("g").itemsize)[:, 10:] = 0  # x86's long double has 80 bits.
    return mask


def check_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        return None if dtype is None else as_array(np.empty(0, dtype)).dtype
    except TypeError as error:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype.") from error


def is_array_like(leaf: Any) -> bool:
    """Whether NumPy converts `leaf` to an array, apart from arrays, lists and the like."""
    kind = type(leaf)
    if issubclass(kind, _NOT_ARRAY_LIKE):
        return False
    is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return is_sequence or hasattr(kind, "__array__") or hasattr(leaf, "__array_interface__")


def widest_text(parts: Sequence[Any]) -> np.dtype[Any] | None:
    """The dtype that holds all of `parts`, if they are strings that differ only in length."""
    if parts[0].dtype.kind not in "SU":
        return None
    dtypes = {part.dtype for part in parts}
    is_uneven = len(dtypes) > 1 and len({dtype.kind for dtype in dtypes}) == 1
    return np.result_type(*dtypes) if is_uneven else None
