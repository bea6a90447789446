"""`Store`: an array outside the device, of which any box can be read or written."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from parallel_device._backends.threads.backend import ThreadBackend
from parallel_device._base.arrays import Array, Shape
from parallel_device._base.boxes import Box
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import Stream

Stamp = tuple[int, int, int]


class Store(ABC):
    # If so, this is the transpose of the user's array, which lies in Fortran order.
    is_transposed = False
    # If not, `write_unit` does not keep writers apart, so there must be only one.
    has_even_chunks = True
    # `asarray` takes the values under a source's mask, as NumPy's does. Anything else refuses.
    ignores_masks = False

    def __init__(self, label: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.label, self.shape, self.dtype = label, shape, dtype
        # The cells of a grid: what is best read at once, and what only one rank may write.
        self.read_unit = self.write_unit = (1,) * len(shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> Box:
        return tuple((0, length) for length in self.shape)

    @abstractmethod
    def read(self, box: Box, out: Array) -> None: ...

    @abstractmethod
    def write(self, box: Box, values: Array) -> None: ...

    def is_separate(self, box: Box) -> bool:
        """Whether a rank can write this block by itself, quickly and with no harm to the rest."""
        sides = zip(box, self.write_unit, self.shape, strict=True)
        return all(end % unit == 0 or end == length for ends, unit, length in sides for end in ends)

    def for_threads(self) -> Store | None:
        """The form in which several threads may use it at once, if there is one."""
        return None

    def for_processes(self) -> Store | None:
        """The form in which it can be sent to other processes, if there is one."""
        return None

    def is_reachable(self) -> bool:
        """In such a process: whether this is the very array that the driver sees."""
        return False


def for_ranks(engine: Engine, store: Store) -> Store | None:
    """What the ranks are to use, or None if it has to go through the driver."""
    if isinstance(engine.backend, ThreadBackend):
        return store.for_threads()
    sent = store.for_processes()
    if sent is None or not all(engine.run(Stream("open", _can_reach, (sent,), fetches=True))):
        return None
    return sent


def stamp_of(file: str | os.PathLike[str] | int) -> Stamp:
    """It tells a file from another at the same path, and is the same on every node that has it."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _can_reach(store: Store) -> bool:
    try:
        return store.is_reachable()
    except Exception:  # This node may lack the file, the right to it, or the library.
        return False
