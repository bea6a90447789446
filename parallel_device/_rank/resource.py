"""The one mutable thing that a rank can hold."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False, repr=False)
class Resource:
    """A mutable slot on one rank. Steps read and write it through their `Holdings`."""

    shape = ()
    dtype = np.dtype(object)

    label: str
    value_shape: tuple[int | None, ...] | None
    value_dtype: np.dtype[Any] | None
    generation: int  # Of the worker that last wrote it.
    value: Any = None
    hashed: Any = None  # A weak reference to a value, and its fingerprint.

    @property
    def size(self) -> int:
        """How many elements the value may have."""
        if self.value_shape is None:
            return sys.maxsize
        return math.prod(sys.maxsize if length is None else length for length in self.value_shape)

    def emptied(self) -> Resource:
        """A copy of the slot without its value, as after its worker's death."""
        return Resource(self.label, self.value_shape, self.value_dtype, generation=-1)

    def __repr__(self) -> str:
        return f"<handle of {self.label}>"
