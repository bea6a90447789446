"""NumPy's meaning for another library's arrays, so that our code on blocks is written only once.

Each call is made by that library, on its memory. Host operands are copied there first. A call that
it refuses, for want of the function, a keyword or a dtype, is made by NumPy on host copies, which
also gives NumPy's error for a real mistake. Users' steps get the library's own arrays instead.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from parallel_device._base import nests
from parallel_device._base.arrays import Adapted, Array, Block, Shape, has_data
from parallel_device._rank.component import Component

_REFUSALS = TypeError, ValueError, NotImplementedError, AttributeError
_METADATA = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"}
# CuPy has these reductions only as functions.
_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
# These write to their first argument.
_MUTATORS = {"setitem", "at", "copyto", "put", "putmask", "place", "put_along_axis"}
_MUTATORS |= {"fill_diagonal", ".sort", ".partition", ".fill", ".put"}


class Adapter(Adapted, NDArrayOperatorsMixin):
    """A block that acts as an ndarray. `np.asarray` of it is a copy on the host."""

    __slots__ = ("_component", "_is_shared", "block")

    def __init__(self, component: Component, block: Block, is_shared: bool = False) -> None:
        # A block is shared if the user's code may still write to it.
        self._component, self.block, self._is_shared = component, block, is_shared

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._component.to_host(self.block), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "reduce" and ufunc in _REDUCTIONS:
            dtype = args[0].dtype if ufunc in (np.maximum, np.minimum) else np.dtype(bool)
            if kwargs.get("dtype") is None or kwargs["dtype"] == dtype:
                options = {"axis": 0} | {k: v for k, v in kwargs.items() if k != "dtype"}
                return self._call("reduce", _REDUCTIONS[ufunc], *args, **options)
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._call(fn.__name__, fn, *args, **kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(fn.__name__, fn, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self.block, name)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if callable(getattr(np.ndarray, name)):
            return functools.partial(self._call, f".{name}", functools.partial(_method, name), self)
        return self._call(f".{name}", operator.attrgetter(name), self)

    def __getitem__(self, index: Any) -> Any:
        return self._call("getitem", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call("setitem", operator.setitem, self, index, value)

    # With these operators NumPy does more than call the ufunc.
    def __eq__(self, other: Any) -> Any:
        return self._call("equal", operator.eq, self, other)

    def __ne__(self, other: Any) -> Any:
        return self._call("not_equal", operator.ne, self, other)

    def __pow__(self, other: Any) -> Any:
        return self._call("power", operator.pow, self, other)

    def __len__(self) -> int:
        return len(self.block)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __index__(self) -> int:
        if self.ndim:  # NumPy tries this first on any index, so it must not copy.
            raise TypeError("Only a 0-d array can be an index.")
        return operator.index(np.asarray(self))

    def __repr__(self) -> str:
        return repr(self.block)

    def _adopted(self) -> Adapter:
        block = self.block
        # A small view is copied, so that it does not keep a large block alive.
        is_small_view = block.base is not None and 2 * block.nbytes < block.base.nbytes
        own = block.copy(order="K") if self._is_shared or is_small_view else block
        return Adapter(self._component, own)

    def _writable(self) -> Adapter:
        return Adapter(self._component, self._component.writable(self.block))

    def _call(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        targets = nests.leaves_of((kwargs.get("out"), args[0] if name in _MUTATORS else None))
        leaves, structure = nests.flatten_arguments(args, kwargs)

        def call_with(convert: Callable[[Any], Any]) -> Any:
            own_args, own_kwargs = nests.unflatten_arguments(list(map(convert, leaves)), structure)
            return fn(*own_args, **own_kwargs)

        if not (
            any(isinstance(target, np.ndarray) for target in targets)
            or any(map(self._needs_host, leaves))
            or _indexes_differently(name, args, kwargs)
        ):
            with contextlib.suppress(*_REFUSALS):
                return nests.map_leaves(self._as_result, call_with(self._as_block))
        self._component.note_fallback(name)
        copies = {id(leaf): np.asarray(leaf) for leaf in leaves if isinstance(leaf, Adapter)}
        result, outs = call_with(lambda leaf: copies.get(id(leaf), leaf)), {}
        for target in targets:
            outs[id(copies.get(id(target), target))] = target
            if isinstance(target, Adapter):
                target.block[...] = self._component.from_host(copies[id(target)])
        return nests.map_leaves(
            lambda leaf: outs[id(leaf)] if id(leaf) in outs else self._as_result(leaf), result
        )

    def _needs_host(self, leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return not self._component.supports(leaf.dtype)
        return callable(leaf) and not isinstance(leaf, type)  # A callback expects NumPy's arrays.

    def _as_block(self, leaf: Any) -> Any:
        if isinstance(leaf, Adapter):
            return leaf.block
        return self._component.from_host(leaf) if isinstance(leaf, np.ndarray) else leaf

    def _as_result(self, leaf: Any) -> Any:
        block = self._component.from_host(leaf) if type(leaf) is np.ndarray else leaf
        is_block = isinstance(block, self._component.xp.ndarray)
        return Adapter(self._component, block) if is_block else block


def _method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _indexes_differently(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A GPU wraps an index that is out of range, and keeps any one of two writes to an element."""
    if name in ("getitem", "setitem", "at"):
        pairs = _with_lengths(args[1], args[0].shape)
    elif name in ("take", ".take", "take_along_axis"):
        given = dict(zip(("a", "indices", "axis"), args, strict=False)) | kwargs
        array = given["arr" if "arr" in given else "a"]
        shape, axis = np.shape(array), given.get("axis", -1 if "along" in name else None)
        is_axis = isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)
        indices = given.get("indices")
        indices = indices if isinstance(indices, Adapter) else np.asarray(indices)
        pairs = [(indices, shape[axis] if is_axis else np.size(array))]
    else:
        return False
    pairs = [(x, n) for x, n in pairs if has_data(x) and x.dtype.kind in "iu" and x.size]
    if not all(-length <= int(x.min()) <= int(x.max()) < length for x, length in pairs):
        return True
    return name == "setitem" and bool(pairs) and np.size(args[2]) > 1 and _has_repeats(pairs)


def _with_lengths(index: Any, shape: Shape) -> list[tuple[Any, int]]:
    """Each item of the index that takes one axis, and the length of that."""
    given = index if type(index) is tuple else (index,)
    items = [np.asarray(item) if isinstance(item, list) else item for item in given]
    widths, axis, pairs = list(map(_axes_taken, items)), 0, []
    for item, width in zip(items, widths, strict=True):
        if width == 1 and axis < len(shape):
            pairs.append((item, shape[axis]))
        axis += max(len(shape) - sum(widths), 0) if item is ... else width
    return pairs


def _axes_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return int(item.ndim) if getattr(item, "dtype", None) == np.dtype(bool) else 1


def _has_repeats(pairs: list[tuple[Any, int]]) -> bool:
    flat: Any = 0
    for index, length in pairs:
        flat = flat * length + index.astype(np.intp, copy=False) % length
    return bool(np.unique(flat).size < flat.size)
