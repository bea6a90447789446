"""The bytes behind any kind of buffer, and the class `MPI.buffer`, which shows them."""

from __future__ import annotations

import math
import operator
import os
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.mpi import _dlpack
from parallel_device.mpi._constants import BOTTOM
from parallel_device.mpi._errors import BadBuffer, located

NOTHING = np.empty(0, np.uint8)
_NOT_CONTIGUOUS = "The buffer is not contiguous. Copy it with np.ascontiguousarray."


def bytes_of(source: Any) -> Array:
    try:
        return np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError):
        return unusual_bytes_of(source)[0]


def unusual_bytes_of(source: Any) -> tuple[Array, np.dtype[Any]]:
    """The bytes and dtype of a buffer that `np.frombuffer` refuses."""
    if source is None or source is BOTTOM:
        return NOTHING, NOTHING.dtype
    if isinstance(source, np.ndarray | memoryview):
        array = np.asarray(source)
        if not array.flags.forc:
            raise BadBuffer(located(_NOT_CONTIGUOUS))
        return array.reshape(-1, order="A").view(np.uint8), array.dtype
    if hasattr(source, "__dlpack__"):
        found = _dlpack.export(source)
    elif hasattr(source, "__cuda_array_interface__"):
        found = _export_cuda_array(source)
    else:
        kind = type(source).__name__
        raise TypeError(located(f"A {kind} is not a buffer. The lower-case calls send any object."))
    if found.nbytes and not found.is_on_host:
        _check_readable(found.address)
    return bytes_at(found.address, found.nbytes, found.is_read_only, found.keeper), found.dtype


def bytes_at(address: int, nbytes: int, is_read_only: bool, keeper: Any = None) -> Array:
    if nbytes < 0 or (nbytes and not address):
        raise BadBuffer(located(f"There cannot be {nbytes} bytes at address {address}."))
    if not address:
        return NOTHING
    interface = {"data": (address, is_read_only), "shape": (nbytes,), "typestr": "u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeper=keeper))


def address_of(data: Array) -> int:
    return 0 if data is NOTHING else int(data.__array_interface__["data"][0])


def _export_cuda_array(source: Any) -> _dlpack.Export:
    interface = source.__cuda_array_interface__
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    dtype, strides = np.dtype(interface["typestr"][:]), interface.get("strides")
    if interface.get("mask") is not None or min(shape, default=0) < 0:
        raise BadBuffer(located("The buffer has a mask, or no valid shape."))
    if strides is not None and not _dlpack.is_contiguous(shape, strides, dtype.itemsize):
        raise BadBuffer(located(_NOT_CONTIGUOUS))
    nbytes = math.prod(shape) * dtype.itemsize
    return _dlpack.Export(address or 0, nbytes, bool(is_read_only), dtype, source, False)


def _check_readable(address: int) -> None:
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            os.pread(memory.fileno(), 1, address)
    except OSError:
        raise BadBuffer(located("The buffer is on a GPU. Copy it to the host.")) from None


class buffer(np.ndarray):
    """Bytes that belong to something else.

    It is an array because, before Python 3.12, no other class in Python can be a buffer.
    """

    obj: Any = None
    format = "B"

    def __new__(cls, buf: Any = NOTHING, /) -> Self:
        if buf is None:
            raise TypeError(located("None is not a buffer."))
        self = bytes_of(buf).view(cls)
        self.obj = None if buf is NOTHING else buf
        return self

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls(np.zeros(operator.index(nbytes), np.uint8))

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        if readonly:
            return cls(obj).toreadonly()
        if (self := cls(obj)).readonly:
            raise BadBuffer(located("The buffer is read-only."))
        return self

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        return bytes_at(operator.index(address), operator.index(nbytes), readonly).view(cls)

    @property
    def address(self) -> int:
        return address_of(self) if self.size or self.obj is not None else 0

    @property
    def readonly(self) -> bool:
        return not self.flags.writeable

    def toreadonly(self) -> Self:
        view = self.view()
        view.flags.writeable, view.obj = False, self.obj
        return view

    def cast(self, format: Any, shape: Any = None) -> memoryview:
        return self.data.cast(format) if shape is None else self.data.cast(format, shape)

    def tobytes(self, order: Any = None) -> bytes:
        return self.data.tobytes()

    def release(self) -> None:
        """Forget the owner. The memory itself goes with the last reference to this."""
        self.obj = None

    def __bool__(self) -> bool:
        return bool(self.size)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, slice) else self.data[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        """A slice takes the bytes of any buffer, or one value for all."""
        if isinstance(index, slice) and isinstance(value, int):
            value = bytes([value]) * len(self.data[index])
        self.data[index] = bytes_of(value).data if isinstance(index, slice) else value

    def __repr__(self) -> str:
        return f"<MPI.buffer of {self.size} bytes>"

    __str__ = __repr__
