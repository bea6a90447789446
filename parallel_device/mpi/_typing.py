"""`mpi4py.typing`: names for annotations."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

from parallel_device.mpi._constants import _Marker
from parallel_device.mpi._datatypes import Datatype

S, T, U, V = TypeVar("S"), TypeVar("T"), TypeVar("U"), TypeVar("V")


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self, *, stream: Any = None) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsCAI(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCAI
Bottom: TypeAlias = _Marker | None
InPlace: TypeAlias = _Marker | None
Aint = Count = Displ = Offset = SupportsIndex
TypeSpec: TypeAlias = Datatype | str
BufSpec: TypeAlias = Buffer | Sequence[Any]
BufSpecB: TypeAlias = BufSpec
BufSpecV: TypeAlias = BufSpec
BufSpecW: TypeAlias = Sequence[Any]
TargetSpec: TypeAlias = SupportsIndex | Sequence[Any]
