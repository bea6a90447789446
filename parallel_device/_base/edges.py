"""Printing an array as NumPy does, from only the elements that it would show."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape

Fetch = Callable[[tuple[slice, ...]], Array]


def printable(shape: Shape, fetch: Fetch) -> Array:
    """An array whose `repr` and `str` are those of the whole."""
    options = np.get_printoptions()
    if math.prod(shape) <= options["threshold"]:
        return fetch((slice(None),) * len(shape))
    # NumPy names the class, and asks it for the shape and the size.
    whole = {"shape": shape, "size": math.prod(shape)}
    return _edges(shape, options["edgeitems"], fetch, ()).view(type("array", (_Summarised,), whole))


class _Summarised(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        with np.printoptions(threshold=0):
            return np.array_repr(self)

    def __str__(self) -> str:
        with np.printoptions(threshold=0):
            return np.array_str(self)


def _edges(shape: Shape, count: int, fetch: Fetch, index: tuple[slice, ...]) -> Array:
    """Fetch the ends of each axis, with one element more than is shown, so that dots appear."""
    if len(index) == len(shape):
        return fetch(index)
    length = shape[len(index)]
    ends = [slice(count + 1), slice(length - count, None)] if length > 2 * count else [slice(None)]
    return np.concatenate([_edges(shape, count, fetch, (*index, end)) for end in ends], len(index))
