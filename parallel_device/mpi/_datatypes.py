"""The class `Datatype`: its constructors, what it can be asked, and packing."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from parallel_device.mpi import _basic_types, _buffers, _typemaps
from parallel_device.mpi import _constants as c
from parallel_device.mpi._basic_types import BY_NAME, BYTE, TypeHandle, check_committed, typemap_of
from parallel_device.mpi._errors import BadBuffer, failure, lacking, located
from parallel_device.mpi._memory import bytes_of
from parallel_device.mpi._opaque import handle_on, predefine
from parallel_device.mpi._typemaps import Recipe, Typemap, listed, repeated

Integers = Sequence[int]
_FARTHEST = 2**63 - 1
_ABSENT = "DATATYPE_NULL BFLOAT16_T COMPLEX4 COMPLEX32 REAL16 INTEGER16 LOGICAL16"


@lacking(
    "Create_f90_integer Create_f90_real Create_f90_complex Pack_external Unpack_external "
    "Pack_external_size Get_attr Set_attr Delete_attr Create_keyval Free_keyval"
)
class Datatype(TypeHandle):
    def Dup(self) -> Self:
        old = typemap_of(self)
        twin = self._derive(_typemaps.resized(old, old.lb, old.extent), "DUP")
        return twin.Commit() if old.is_committed else twin

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        old, count = typemap_of(self), _count(count)
        return self._derive(repeated(old, count, old.extent), "CONTIGUOUS", count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", count, blocklength, stride, self.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", count, blocklength, stride, 1)

    def Create_indexed(self, blocklengths: Integers, displacements: Integers) -> Self:
        return self._indexed("INDEXED", blocklengths, displacements, self.extent)

    def Create_hindexed(self, blocklengths: Integers, displacements: Integers) -> Self:
        return self._indexed("HINDEXED", blocklengths, displacements, 1)

    def Create_indexed_block(self, blocklength: int, displacements: Integers) -> Self:
        return self._indexed("INDEXED_BLOCK", blocklength, displacements, self.extent)

    def Create_hindexed_block(self, blocklength: int, displacements: Integers) -> Self:
        return self._indexed("HINDEXED_BLOCK", blocklength, displacements, 1)

    @classmethod
    def Create_struct(
        cls, blocklengths: Integers, displacements: Integers, datatypes: Iterable[Datatype]
    ) -> Self:
        lengths, offsets = list(map(_count, blocklengths)), _integers(displacements)
        olds = list(map(typemap_of, datatypes))
        arguments = _equally_long(blocklengths=lengths, displacements=offsets, datatypes=olds)
        return handle_on(cls, None)._derive(
            _typemaps.struct(lengths, offsets, olds), "STRUCT", **arguments
        )

    def Create_subarray(
        self, sizes: Integers, subsizes: Integers, starts: Integers, order: int = c.ORDER_C
    ) -> Self:
        sizes, subsizes, starts = map(_integers, (sizes, subsizes, starts))
        arguments = _equally_long(sizes=sizes, subsizes=subsizes, starts=starts)
        spans = [range(start, start + n) for start, n in zip(starts, subsizes, strict=True)]
        if not all(0 <= s.start <= s.stop <= size for s, size in zip(spans, sizes, strict=True)):
            problem = f"A subarray of {subsizes} from {starts} does not lie in an array of {sizes}."
            raise failure(c.ERR_ARG, problem)
        return self._derive(self._select(sizes, spans, order), "SUBARRAY", **arguments, order=order)

    def Create_darray(
        self, size: int, rank: int, gsizes: Integers, distribs: Integers, dargs: Integers,
        psizes: Integers, order: int = c.ORDER_C,
    ) -> Self:  # fmt: skip
        gsizes, distribs, dargs, psizes = map(_integers, (gsizes, distribs, dargs, psizes))
        arguments = _equally_long(gsizes=gsizes, distribs=distribs, dargs=dargs, psizes=psizes)
        if min(psizes, default=0) < 1 or not 0 <= rank < size == math.prod(psizes):
            raise failure(c.ERR_ARG, f"Rank {rank} of {size} has no place in a grid of {psizes}.")
        coords = map(int, np.unravel_index(rank, psizes))
        typemap = self._select(gsizes, [*map(_deal_indices, *arguments.values(), coords)], order)
        return self._derive(typemap, "DARRAY", size=size, rank=rank, **arguments, order=order)

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = _integers([lb, extent])
        typemap = _typemaps.resized(typemap_of(self), lb, extent)
        return self._derive(typemap, "RESIZED", lb=lb, extent=extent)

    Resized = Create_resized

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        kinds = {getattr(c, f"TYPECLASS_{k}"): k for k in ("LOGICAL", "INTEGER", "REAL", "COMPLEX")}
        if (typemap := BY_NAME.get(f"{kinds.get(typeclass)}{size}")) is None:
            raise failure(c.ERR_ARG, f"No datatype of class {typeclass} has {size} bytes.")
        return handle_on(cls, typemap)

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Self:
        names = [typemap_of(each).name.removeprefix("MPI_") for each in (value, index)]
        pair = BY_NAME.get("_".join(names))
        return handle_on(cls, pair if pair and pair.parts else None)

    @classmethod
    def fromcode(cls, code: str) -> Self:
        return handle_on(cls, _basic_types.of_code(code))

    def Commit(self) -> Self:
        typemap_of(self).commit()
        return self

    def Free(self) -> None:
        """Free the handle. Calls under way, and datatypes made from it, go on working."""
        if self.is_predefined:
            raise failure(c.ERR_TYPE, f"{self} is predefined, and cannot be freed.")
        self._target = None

    def Get_size(self) -> int:
        return typemap_of(self).size

    def Get_extent(self) -> tuple[int, int]:
        return self.lb, self.extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self.true_lb, self.true_extent

    def Get_name(self) -> str:
        return typemap_of(self).name if self else "MPI_DATATYPE_NULL"

    def Set_name(self, name: str) -> None:
        typemap_of(self).name = name

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The datatype that this was made from, the constructor, and its arguments."""
        combiner, old, arguments = typemap_of(self).recipe
        copied = {k: list(v) if isinstance(v, list) else v for k, v in arguments.items()}
        if combiner == "STRUCT":
            copied["datatypes"] = list(map(datatype_of, copied["datatypes"]))
        return self if combiner == "NAMED" else datatype_of(old), combiner, copied

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        """The integers, addresses, large counts and datatypes, in the standard's order."""
        old, combiner, arguments = self.decode()
        if combiner == "NAMED":
            raise failure(c.ERR_TYPE, f"{self} is predefined, and has no contents.")
        olds = arguments.pop("datatypes", [old])
        is_in_bytes = combiner.startswith("H") or combiner in ("STRUCT", "RESIZED")
        integers: list[int] = []
        addresses: list[int] = []
        for name, value in arguments.items():
            is_address = is_in_bytes and name in ("stride", "displacements", "lb", "extent")
            (addresses if is_address else integers).extend(np.atleast_1d(value).tolist())
        if lists := [value for value in arguments.values() if isinstance(value, list)]:
            integers.insert(2 if combiner == "DARRAY" else 0, len(lists[0]))
        return integers, addresses, [], olds

    def Get_envelope(self) -> tuple[int, ...]:
        contents: Any = ([],) * 4 if self.is_named else self.Get_contents()
        return *map(len, contents), self.combiner

    def tocode(self) -> str:
        if self.typechar in ("", "V"):
            raise BadBuffer(located(f"{self} has no code."))
        return self.typechar

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        data = self._items_in(inbuf, False)
        _buffers.one([outbuf, data.size, position, _BYTE], True)[0][...] = data
        return position + int(data.size)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        target = self._items_in(outbuf, True)
        _buffers.write(_buffers.one([inbuf, target.size, position, _BYTE], False)[0], target)
        return position + int(target.size)

    def Pack_size(self, count: int, comm: Any) -> int:
        return _count(count) * check_committed(self).size

    size, name = property(Get_size), property(Get_name, Set_name)
    envelope, contents = property(Get_envelope), property(Get_contents)
    extent = property(lambda self: typemap_of(self).extent)
    lb, ub = property(lambda self: typemap_of(self).lb), property(lambda self: typemap_of(self).ub)
    true_lb = property(lambda self: typemap_of(self).true_lb)
    true_ub = property(lambda self: typemap_of(self).true_ub)
    true_extent = property(lambda self: self.true_ub - self.true_lb)
    combiner = property(lambda self: getattr(c, f"COMBINER_{typemap_of(self).recipe.combiner}"))
    is_named = is_predefined = property(lambda self: typemap_of(self).is_named)

    @property
    def typechar(self) -> str:
        return self._dtype().char if self else ""

    @property
    def typestr(self) -> str:
        return self._dtype().str[1:] if self else ""

    def __repr__(self) -> str:
        return str(self._target or "MPI.DATATYPE_NULL")

    def _reduce_target(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), *self.decode(), self._target.is_committed)

    def _items_in(self, buffer: Any, is_written: bool) -> Any:
        """The bytes of as many items as fit whole. Unlike a message's buffer, it may have more."""
        count = bytes_of(buffer).size // self.extent if self.extent > 0 else None
        return _buffers.one([buffer, count, self], is_written)[0]

    def _dtype(self) -> np.dtype[Any]:
        """The dtype of a basic datatype or a copy of one. Any other is so many bytes."""
        typemap = typemap_of(self)
        while typemap.recipe.combiner == "DUP" and typemap.recipe.old:
            typemap = typemap.recipe.old
        is_basic = typemap.is_named and not typemap.parts
        return np.dtype(typemap.dtype if is_basic else f"V{max(typemap.extent, 0)}")

    def _derive(self, typemap: Typemap, combiner: str, **arguments: Any) -> Self:
        if max(-typemap.true_lb, typemap.true_ub, abs(typemap.extent), typemap.size) > _FARTHEST:
            raise failure(c.ERR_ARG, "The datatype is larger than any memory.")
        typemap.recipe = Recipe(combiner, self._target, arguments)
        return handle_on(type(self), typemap)

    def _vector(self, combiner: str, count: int, length: int, stride: int, unit: int) -> Self:
        old, count, length = typemap_of(self), _count(count), _count(length)
        stride = _integer(stride)
        typemap = repeated(repeated(old, length, old.extent), count if length else 0, stride * unit)
        return self._derive(typemap, combiner, count=count, blocklength=length, stride=stride)

    def _indexed(self, combiner: str, given: Any, displacements: Integers, unit: int) -> Self:
        old, starts = typemap_of(self), _integers(displacements)
        lengths = list(map(_count, given)) if np.ndim(given) else [_count(given)] * len(starts)
        arguments = _equally_long(blocklengths=lengths, displacements=starts)
        if combiner.endswith("BLOCK"):
            arguments = {"blocklength": _count(given), "displacements": starts}
        typemap = listed(lengths, [start * unit for start in starts], [old] * len(starts))
        return self._derive(typemap, combiner, **arguments)

    def _select(self, sizes: Integers, indices: Sequence[Integers], order: int) -> Typemap:
        if order not in (c.ORDER_C, c.ORDER_FORTRAN) or not sizes:
            problem = f"Expected some axes, and ORDER_C or ORDER_F, but got {sizes} and {order!r}."
            raise failure(c.ERR_ARG, problem)
        way = 1 if order == c.ORDER_C else -1
        return _typemaps.selected(typemap_of(self), sizes[::way], indices[::way])


def datatype_of(typemap: Typemap | None) -> Datatype:
    return _HANDLES[typemap] if typemap in _HANDLES else handle_on(Datatype, typemap)


def alignment_of(datatype: Datatype) -> int | None:
    return typemap_of(datatype).alignment if datatype.is_named else None


def _rebuild(
    kind: type[Datatype], old: Datatype, combiner: str, arguments: Any, is_committed: bool
) -> Datatype:
    new: Datatype = getattr(handle_on(kind, old._target), f"Create_{combiner.lower()}")(**arguments)
    return new.Commit() if is_committed else new


def _deal_indices(length: int, distribution: int, block: int, ranks: int, own: int) -> Integers:
    """The indices that one of `ranks` gets along an axis."""
    is_cyclic = distribution == c.DISTRIBUTE_CYCLIC
    if distribution == c.DISTRIBUTE_NONE:
        block = length
    elif block == c.DISTRIBUTE_DFLT_DARG:
        block = 1 if is_cyclic else -(-length // ranks)
    is_known = is_cyclic or distribution in (c.DISTRIBUTE_NONE, c.DISTRIBUTE_BLOCK)
    if not is_known or min(length, block) < 1 or (not is_cyclic and block * ranks < length):
        problem = f"An axis of {length} cannot be dealt so to {ranks} ranks, in blocks of {block}."
        raise failure(c.ERR_ARG, problem)
    if is_cyclic:
        return [index for index in range(length) if index // block % ranks == own]
    return range(length)[own * block : (own + 1) * block]


def _integer(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(located(f"Expected an integer, but got {value!r}.")) from None


def _integers(values: Iterable[Any]) -> list[int]:
    return list(map(_integer, values))


def _count(value: Any) -> int:
    if (count := _integer(value)) < 0:
        raise failure(c.ERR_COUNT, f"A count or a length cannot be negative, but got {count}.")
    return count


def _equally_long(**lists: Any) -> dict[str, Any]:
    if len(set(map(len, lists.values()))) > 1:
        given = ", ".join(f"{len(values)} {name}" for name, values in lists.items())
        raise BadBuffer(located(f"Expected as many of each, but got {given}."))
    return lists


_TARGETS = BY_NAME | dict.fromkeys(_ABSENT.split())
_NAME_OF = {typemap: name for name, typemap in reversed(_TARGETS.items())}
_HANDLES = {typemap: predefine(name, Datatype, typemap) for typemap, name in _NAME_OF.items()}
PREDEFINED = {name: _HANDLES[typemap] for name, typemap in _TARGETS.items()}
_BYTE = _HANDLES[BYTE]
