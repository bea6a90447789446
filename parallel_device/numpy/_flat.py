"""What `flat` gives for a split array."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._sharding.views import is_integer
from parallel_device.numpy._calls import apply
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._creation import arange
from parallel_device.numpy._mutators import cycle


class Flat(Operand):
    """The elements in row-major order. As an operand, it is the flattened array."""

    def __init__(self, x: Any) -> None:
        self.base, self.index = x, 0

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, self._place(self.index)))

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __getitem__(self, index: Any) -> Any:
        if _is_position(index):
            return self.base[self._place(index)]
        return self.base.ravel()[self._checked(index)].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_position(index):
            self.base[self._place(index)] = value
        elif (values := asarray(value, self.base.dtype).ravel()).size:
            places = self._places(self._checked(index))
            self.base[np.unravel_index(places, self.base.shape)] = cycle(values, places.size)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.base.ravel().__array__(dtype, copy)

    def copy(self) -> Any:
        return self.base.flatten()

    def _value(self) -> Any:
        return self.base.flatten()

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return apply(function, args, kwargs)

    def _checked(self, index: Any) -> Any:
        """The index as a slice or an array. NumPy takes a lone truth value for 0 or for nothing."""
        if type(index) is tuple and len(index) < 2:
            return self._checked(index[0]) if index else ...
        if index is ... or isinstance(index, slice):
            return index
        if isinstance(index, bool | np.bool):
            return 0 if index else slice(0)
        if type(index) is tuple or index is None:
            raise IndexError("A flat iterator takes one integer, slice or array as its index.")
        places = asarray(index)
        if places.size and places.dtype.kind not in "biu":
            raise IndexError(f"An index must be of an integer or boolean type, not {places.dtype}.")
        if places.dtype == bool and places.shape != (len(self),):
            raise IndexError(f"A mask of shape {places.shape} does not fit {len(self)} elements.")
        return places if places.size or places.dtype == bool else places.astype(np.intp)

    def _place(self, index: Any) -> Any:
        return np.unravel_index(range(len(self))[index], self.base.shape)

    def _places(self, index: Any) -> Any:
        if index is ... or isinstance(index, slice):
            return arange(*(slice(None) if index is ... else index).indices(len(self)))
        places = asarray(index).ravel()
        if places.dtype == bool:
            return np.flatnonzero(places)
        if places.size and not -len(self) <= places.min() <= places.max() < len(self):
            raise IndexError(f"An index is out of bounds for size {len(self)}.")
        return places.astype(np.intp) % len(self)


def _is_position(index: Any) -> bool:
    return is_integer(index) and not isinstance(index, Flat)
