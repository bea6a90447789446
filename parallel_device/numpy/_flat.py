"""What `flat` gives for a split array."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device.numpy._calls import apply
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._creation import arange
from parallel_device.numpy._mutators import cycled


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
        if isinstance(index, int | np.integer):
            return self.base[self._place(index)]
        return self.base.ravel()[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, int | np.integer):
            self.base[self._place(index)] = value
        elif (values := asarray(value, self.base.dtype).ravel()).size:
            places = self._places(index)
            self.base[np.unravel_index(places, self.base.shape)] = cycled(values, places.size)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.base.ravel().__array__(dtype, copy)

    def copy(self) -> Any:
        return self.base.flatten()

    def _value(self) -> Any:
        return self.base.flatten()

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return apply(function, args, kwargs)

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
        return places.astype(np.intp, casting="same_kind" if places.size else "unsafe") % len(self)
