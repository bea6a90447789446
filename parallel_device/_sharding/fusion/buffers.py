"""Buffers: the blocks of one array on the ranks, which need not have been computed yet."""

from __future__ import annotations

import enum
import functools
import math
import sys
import types
from typing import NamedTuple

from parallel_device._base.arrays import Array, DType
from parallel_device._driver.engine import engine_of
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._kernels.code import is_usual
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import StridedView


class BufferType:
    """A dtype and a tiling. Equal ones are mostly the same object, which is quick to look up."""

    __slots__ = ("dtype", "nbytes", "shape", "tiling", "whole")

    def __init__(self, dtype: DType, tiling: Tiling) -> None:
        self.dtype, self.tiling, self.shape = dtype, tiling, tiling.shape
        self.whole = StridedView.whole(self.shape)
        self.nbytes = math.prod(self.shape) * dtype.itemsize


_shared_type = functools.lru_cache(maxsize=4096)(BufferType)


def buffer_type(dtype: DType, tiling: Tiling) -> BufferType:
    """Dtypes that compare equal may differ in their metadata, so only numbers share a type."""
    return (_shared_type if is_usual(dtype) else BufferType)(dtype, tiling)


class State(enum.Enum):
    PENDING = "its node is on the tape"
    READY = "its blocks exist"
    LOST = "the step that was to make it has failed"


class Batch:
    """The nodes that run as one step. Once it is closed, its buffers without blocks are lost."""

    def __init__(self) -> None:
        self.is_open, self.failure = True, "an interruption"


class Buffer:
    """The blocks of one array, which may be pending.

    Its values never change: a write makes another buffer, which takes its memory if it is dead.
    It is live while something holds its `claim`. A weak reference would not do, since the collector
    clears those before it runs a finalizer that may still use the array.
    """

    tensor: ParallelTensor | None = None
    batch = Batch()  # The one that makes it.
    batch.is_open = False
    last_reader: Batch | None = None
    is_private = False  # Whether no other tensor shows its memory.
    is_recomputed = False  # Whether a pass has computed it, or its source, and kept nothing.
    depth = 1  # How many pending nodes it takes to make it.
    cached: tuple[int, Array] | None = None  # Some rows, and where they begin.

    def __init__(self, kind: BufferType) -> None:
        self.kind = kind
        self._claim = self._first_claim = object()  # It is live until its first holder comes.

    def claim(self) -> object:
        """An object to hold for as long as the values are needed."""
        self._first_claim = None
        return self._claim

    @property
    def claims(self) -> int:
        return sys.getrefcount(self._claim) - _UNCLAIMED

    @property
    def state(self) -> State:
        if self.tensor is not None:
            return State.READY
        return State.PENDING if self.batch.is_open else State.LOST


def claimed(buffers: list[Buffer]) -> set[Buffer]:
    """The buffers that are live."""
    return {buffer for buffer in buffers if sys.getrefcount(buffer._claim) > _UNCLAIMED}  # noqa: SLF001


class BufferView(NamedTuple):
    """An array, as the engine knows it."""

    buffer: Buffer
    view: StridedView


def ready_buffer(tensor: ParallelTensor, tiling: Tiling, is_private: bool) -> Buffer:
    """A buffer whose blocks exist already."""
    buffer = Buffer(buffer_type(tensor.dtype, tiling))
    engine = engine_of(tensor)
    buffer.tensor = tensor
    buffer.is_private = is_private and not (engine.layout.has_custom or engine.is_async)
    return buffer


_UNCLAIMED = sys.getrefcount(types.SimpleNamespace(claim=object()).claim) + 1
