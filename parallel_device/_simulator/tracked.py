"""Tracked arrays: real NumPy arrays that tell their rank's meter what is done with them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Simulated
from parallel_device._functions.table import describe
from parallel_device._simulator.memory import Allocation
from parallel_device._simulator.meter import virtual_meter


def _as_method(fn: Any) -> Any:
    return lambda *args, **kwargs: fn(*args, **kwargs)


class Tracked(np.ndarray[Any, Any], Simulated):
    _allocation: Allocation | None = None

    @staticmethod
    def of(array: Array, allocation: Allocation | None) -> Tracked:
        tracked = array.view(Tracked)
        tracked._allocation = allocation
        return tracked

    def __array_finalize__(self, source: Any) -> None:
        """Charge for a method such as `copy`, or an index, whose result shows only here."""
        if isinstance(source, Tracked):
            if _root(self) is _root(source):
                self._allocation = source._allocation
            elif meter := virtual_meter():
                self._allocation = meter.allocate(self)
                meter.charge_copy("copy", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(arg, "__array_ufunc__") and not isinstance(arg, np.ndarray) for arg in args):
            return NotImplemented
        return _call_metered(
            ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs
        )

    def __array_function__(self, fn: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, np.ndarray) for kind in types):
            return NotImplemented
        return _call_metered(fn, args, kwargs)

    # As methods, these would go unseen, or be charged for NumPy's own temporaries.
    dot, mean, var, std = map(_as_method, [np.dot, np.mean, np.var, np.std])
    argmin, argmax = map(_as_method, [np.argmin, np.argmax])

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.view(np.ndarray)
        return (plain if plain.flags.writeable else plain.copy(order="K")).__reduce_ex__(protocol)

    def _adopted(self) -> Tracked:
        if not _root(self).flags.writeable:
            return Tracked.of(self.view(np.ndarray), self._allocation)
        copy = self.view(np.ndarray).copy(order="K")  # The real copy is not the simulated device's.
        copy.setflags(write=False)
        return Tracked.of(copy, self._allocation)


def _call_metered(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = nests.flatten_arguments(args, {k: v for k, v in kwargs.items() if k != "out"})[0]
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    originals: dict[int, Any] = {}

    def untracked(leaf: Any) -> Any:
        if not isinstance(leaf, Tracked):
            return leaf
        plain = leaf.view(np.ndarray)
        originals[id(plain)] = leaf
        return plain

    plain_args, plain_kwargs = nests.map_leaves(untracked, (args, kwargs))
    result, meter = fn(*plain_args, **plain_kwargs), virtual_meter()
    written: list[Any] = []

    def tracked(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            written.append(leaf)
        if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
            return leaf
        if any(leaf is out for out in nests.leaves_of(plain_kwargs.get("out"))):
            written.append(leaf)
            return originals.get(id(leaf), leaf)
        if (source := _source_of_view(leaf, arrays)) is not None or meter is None:
            return Tracked.of(leaf, getattr(source, "_allocation", None))
        written.append(leaf)
        return Tracked.of(leaf, meter.allocate(leaf))

    result = nests.map_leaves(tracked, result)
    if meter and written and arrays:
        meter.charge_call(describe(fn), args, arrays, written)
    return result


def _source_of_view(array: Array, candidates: Collection[Array]) -> Array | None:
    root = _root(array)
    return next((other for other in candidates if _root(other) is root), None)


def _root(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
