"""The memory behind an object that has `__dlpack__`, in either version of that protocol.

`np.from_dlpack` would take the first version for read-only, and drops the capsule while it still
uses the tensor, which some exporters keep inside it. Here the capsule is only borrowed: it stays
alive with the array, and its own destructor then releases the tensor.
"""

import ctypes
import math
import operator
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple, NoReturn

import numpy as np

from parallel_device.mpi._errors import BadBuffer, located

_CPU, _WITH_STREAMS = 1, {2, 10}  # CUDA and ROCm.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY = 1

# These are prototypes of our own, since other code sets the types of `pythonapi`'s functions.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_int32), ("minor", c_int32), ("context", c_void_p), ("deleter", c_void_p),
        ("flags", c_uint64), ("tensor", _Tensor),
    )  # fmt: skip


class Export(NamedTuple):
    address: int
    nbytes: int
    is_read_only: bool
    dtype: np.dtype[Any]
    keeper: Any  # The memory is valid while this lives.
    is_on_host: bool  # If not, it may still be pinned or managed, and can be used as it is.


def export(buffer: Any) -> Export:
    device, _ = map(operator.index, buffer.__dlpack_device__())
    options = {"stream": -1} if device in _WITH_STREAMS else {}  # As MPI, it waits for no stream.
    try:
        capsule = buffer.__dlpack__(**options, max_version=(1, 0))
    except TypeError:
        capsule = buffer.__dlpack__(**options)
    if _is_valid(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            _reject(f"has version {managed.major} of DLPack, which is unknown")
        tensor, is_read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    elif _is_valid(capsule, b"dltensor"):
        tensor, is_read_only = _Tensor.from_address(_pointer_in(capsule, b"dltensor")), False
    else:
        _reject("gave no fresh DLPack capsule")
    ndim = tensor.ndim
    if ndim < 0 or (ndim and not tensor.shape) or min(shape := tensor.shape[:ndim] or [1]) < 0:
        _reject("has no valid shape")
    if ndim and tensor.strides and not is_contiguous(shape, tensor.strides[:ndim], 1):
        _reject("is not contiguous. Copy it with np.ascontiguousarray")
    nbytes = (math.prod(shape) * tensor.bits * tensor.lanes + 7) // 8
    address = (tensor.data or 0) + tensor.byte_offset
    return Export(
        address, nbytes, is_read_only, _dtype_of(tensor), (buffer, capsule), device == _CPU
    )


def is_contiguous(shape: Any, strides: Any, itemsize: int) -> bool:
    """Whether those strides leave no gaps, in C's order or in Fortran's."""
    axes = [(n, stride) for n, stride in zip(shape, strides, strict=False) if n != 1]
    return 0 in shape or any(
        all(s == itemsize * math.prod(n for n, _ in way[:i]) for i, (_, s) in enumerate(way))
        for way in (axes, axes[::-1])
    )


def _dtype_of(tensor: _Tensor) -> np.dtype[Any]:
    """The tensor's dtype, or bytes if NumPy has no such dtype."""
    if (tensor.code, tensor.bits, tensor.lanes) == (2, 128, 2):  # `bits` cannot hold 256.
        return np.dtype(np.clongdouble)
    try:
        return np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}" if tensor.lanes == 1 else "u1")
    except (KeyError, TypeError):
        return np.dtype(np.uint8)


def _reject(problem: str) -> NoReturn:
    raise BadBuffer(located(f"The buffer {problem}."))
