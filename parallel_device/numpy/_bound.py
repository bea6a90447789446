"""`BoundArray`: a host array that belongs to a named device."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base.arrays import SCALARS, Hosted, host_value_of
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._sharding.placement import NO_DEVICE
from parallel_device.numpy import _indexing
from parallel_device.numpy._calls import apply
from parallel_device.numpy._ndarray import ndarray
from parallel_device.numpy._operators import operators
from parallel_device.numpy._placing import Bound, as_host_array

_BASIC_ITEMS = {*SCALARS, slice, str, type(None), type(...)}


class BoundArray(ndarray, Bound):
    """A host array on a named device, where large results of it are split."""

    __slots__ = ("_placement",)
    __module__ = __package__

    locals().update(operators())
    dot, take, repeat = Operand.dot, Operand.take, Operand.repeat
    __array_ufunc__ = Operand.__array_ufunc__

    def __array_finalize__(self, source: Any, /) -> None:
        self._placement = source._placement if type(source) is BoundArray else NO_DEVICE

    def __getitem__(self, index: Any) -> Any:
        if _BASIC_ITEMS.issuperset(map(type, index if type(index) is tuple else (index,))):
            return np.ndarray.__getitem__(self, index)
        return apply(_indexing.GETITEM, (self, index), {})

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = None, /) -> Any:
        result = super().__array_wrap__(host_value_of(array), context, return_scalar)
        if isinstance(result, Hosted):
            return as_host_array(host_value_of(result), self._placement)
        return result

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return apply(function, args, kwargs)


Bound._own_class = BoundArray
