"""What is recorded: statements that make, write to, or reduce the arrays on the ranks."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._base.text import user_frame
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._fusion.window import Window
from parallel_device._kernels.float_errors import is_reported
from parallel_device._sharding.tiling import Tiling


class Storage:
    """One array on the ranks, which need not exist yet, and which statements may write to."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], tiling: Tiling | None = None) -> None:
        self.shape, self.dtype, self.whole = shape, dtype, Window.whole(shape)
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.tiling = tiling  # If None, the planner will choose.
        self.tensor: ParallelTensor | None = None
        # Gives None once the user cannot reach it. A finalizer would swallow Ctrl-C.
        self.holder: Callable[[], object] = lambda: True
        self.is_private = False  # Whether nothing else shows its memory, so that it may be written.
        self.is_recomputed = (
            False  # Whether a pass has computed it, or its source, and kept nothing.
        )
        self.depth = 1  # How many pending statements it takes to make it.
        # The number of the last batch that reads it, and of the unfinished one that writes to it.
        self.read_in, self.written_in = 0, 0
        self.failure = "an interruption"  # Why that batch never finished, if it is over.
        self.cached: tuple[int, Array] | None = None  # Some rows, and where they begin.

    @property
    def is_live(self) -> bool:
        return self.holder() is not None

    def abandon(self) -> None:
        self.holder = lambda: None


class View(NamedTuple):
    storage: Storage
    window: Window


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
    def here() -> Origin:
        frame, _ = user_frame(skip=2)
        if frame is None:
            return Origin("", 0, {}, np.geterr())
        return Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_globals, np.geterr())

    @property
    def line(self) -> str:
        return f"{self.filename.rpartition(os.sep)[2]}:{self.lineno}"

    def is_like(self, other: Origin) -> bool:
        is_same_line = self.filename == other.filename and self.lineno == other.lineno
        return is_same_line and self.modes == other.modes

    def warn(self, message: str) -> None:
        """As NumPy would have done at that line."""
        if is_reported(message, self.modes):
            registry = self.namespace.setdefault("__warningregistry__", {})
            place = self.filename, self.lineno, self.namespace.get("__name__", "<string>")
            warnings.warn_explicit(message, RuntimeWarning, *place, registry)


class Statement(NamedTuple):
    """`fn(*operands, out=...)` for each element of `shape`.

    An operand is a `View` or a host array of that shape, a `Count` or a scalar. The outcome makes
    `target`, goes into its `window`, or is reduced to make it.
    """

    fn: Callable[..., Any]
    operands: tuple[Any, ...]
    shape: Shape
    target: Storage
    origin: Origin
    window: Window | None = None
    reduction: Reduction | None = None

    @property
    def views(self) -> list[View]:
        return [operand for operand in self.operands if type(operand) is View]

    def quiet(self) -> Statement:
        """For when it has run before, and so has given its warnings."""
        return self._replace(origin=self.origin._replace(modes={}))
