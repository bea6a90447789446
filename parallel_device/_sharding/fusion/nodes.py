"""Nodes: each makes one buffer, by a map, a write, a reduction, or a call on blocks."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._base.text import user_frame
from parallel_device._kernels.float_errors import Modes, is_reported
from parallel_device._sharding.fusion.buffers import Buffer, BufferType
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import StridedView


class Kind(enum.Enum):
    MAP = "`fn` of the operands, element by element"
    WRITE = "the last operand, but with a map of the others in the view `into`"
    REDUCE = "a reduction of a map"
    CALL = "a `BlockCall` on the buffers that follow it, which may move data between the ranks"


class Count:
    """An operand that stands for `np.arange`, and is made a block at a time."""

    dtype = np.dtype(np.int64)

    def __init__(self, numbers: range) -> None:
        self.numbers = numbers

    def __getitem__(self, index: tuple[Any, ...]) -> Count:
        return Count(self.numbers[index[0]])


class Reduction(NamedTuple):
    ufunc: np.ufunc
    axes: tuple[int, ...]
    keepdims: bool


class Origin(NamedTuple):
    """Where the user issued an op, and what `np.errstate` said there."""

    filename: str
    lineno: int
    namespace: dict[str, Any]
    modes: Any

    @staticmethod
    def here(modes: Modes | None = None) -> Origin:
        frame, modes = user_frame(skip=2)[0], modes or np.geterr()
        if frame is None:
            return Origin("", 0, {}, modes)
        # A named tuple's own constructor is a Python call, which every op would pay for.
        return tuple.__new__(
            Origin, (frame.f_code.co_filename, frame.f_lineno, frame.f_globals, modes)
        )

    def is_like(self, other: Origin) -> bool:
        is_same_line = self.filename == other.filename and self.lineno == other.lineno
        return is_same_line and self.modes == other.modes

    def warn(self, message: str) -> None:
        """As NumPy would have done at that line."""
        if is_reported(message, self.modes):
            registry = self.namespace.setdefault("__warningregistry__", {})
            place = self.filename, self.lineno, self.namespace.get("__name__", "<string>")
            warnings.warn_explicit(message, RuntimeWarning, *place, registry)


@dataclass(frozen=True, eq=False)
class Op:
    """All of a node but its values. Like nodes share one, so programs are cached by their ops."""

    kind: Kind
    fn: Any  # For a call, its name.
    result: BufferType
    # For each operand: a buffer's type and the view that is read, or else a constant's dtype.
    operands: tuple[Any, ...]
    shape: Shape = ()  # Of the map.
    tiling: Tiling | None = None  # How the map is divided, unless it is written into a view.
    into: StridedView | None = None
    reduction: Reduction | None = None
    is_fresh: bool = True  # Whether the result is sure not to show an operand's memory.


class Node(NamedTuple):
    op: Op
    operands: tuple[Any, ...]  # Buffers, host arrays, counts and scalars.
    target: Buffer
    origin: Origin

    @property
    def sources(self) -> list[Buffer]:
        return [operand for operand in self.operands if type(operand) is Buffer]

    def quiet(self) -> Node:
        """For when it has run before, and so has given its warnings."""
        return self._replace(origin=self.origin._replace(modes={}))


class Placeholder:
    """Stands, among a call's arguments, for the block of its operand of that number."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class BlockCall:
    """Each rank calls `fn(*args, **kwargs)`, with its item of `per_rank` first if there is that."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    per_rank: Sequence[Any] | None
