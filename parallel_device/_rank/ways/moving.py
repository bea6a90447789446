"""Calls that make views or copies, and compute nothing. Most are the library's own."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import meta_array
from parallel_device._rank.adapter import Adapter, Card, adapted, bare, decline, way
from parallel_device._rank.ways.arithmetic import as_adapter

# The library's functions and methods of these names take their arguments in NumPy's order.
FUNCTIONS = """atleast_1d atleast_2d diagonal expand_dims flip moveaxis ravel repeat reshape
roll squeeze swapaxes tile transpose tril triu""".split()  # noqa: SIM905
METHODS = "copy diagonal flatten ravel repeat reshape squeeze swapaxes".split()  # noqa: SIM905
ATTRIBUTES = "T", "mT", "real", "imag"
_OF_METADATA = np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj


def call_library(on: Card, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the library's, with adapters going in and coming out."""
    args, kwargs = nests.map_leaves(bare, (args, kwargs))
    return nests.map_leaves(functools.partial(adapted, on), function(*args, **kwargs))


def _function(name: str, on: Card, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, args = getattr(on.xp, name), _arrays_as_lists(name, args)
    return call_library(on, function, as_adapter(on, x), *args, **kwargs)


def _method(name: str, on: Card, x: Adapter, /, *args: Any, **kwargs: Any) -> Any:
    return call_library(on, getattr(x.block, name), *_arrays_as_lists(name, args), **kwargs)


def _arrays_as_lists(name: str, args: Any) -> Any:
    """Turn arrays that give a shape or axes into lists, which is all that the library takes."""
    takes_arrays = name in ("repeat", "atleast_1d", "atleast_2d")
    return [x.tolist() if type(x) is Adapter and not takes_arrays else x for x in args]


def _attribute(name: str, on: Card, x: Adapter) -> Any:
    return adapted(on, getattr(x.block, name))


def _of_metadata(function: Any, on: Card, *args: Any, **kwargs: Any) -> Any:
    args = tuple(meta_array(x.shape, x.dtype) if type(x) is Adapter else x for x in args)
    return function(*args, **kwargs)


for _name in FUNCTIONS:
    way(getattr(np, _name))(functools.partial(_function, _name))
for _name in METHODS:
    way(f".{_name}")(functools.partial(_method, _name))
for _name in ATTRIBUTES:
    way(f".{_name}")(functools.partial(_attribute, _name))
for _query in _OF_METADATA:
    way(_query)(functools.partial(_of_metadata, _query))
way(np.real)(lambda on, val: val.real)
way(np.imag)(lambda on, val: val.imag)
way(np.matrix_transpose)(lambda on, x: x.mT)
way(np.copy)(lambda on, a, order="K", subok=False: a.copy(order=order))
way(".item")(lambda on, x: np.asarray(x).item())
way(".tolist")(lambda on, x: np.asarray(x).tolist())


@way(np.broadcast_to)
def _broadcast_to(on: Card, array: Any, shape: Any) -> Any:
    """Check the shape first: CuPy takes a negative length, and the next kernel cannot start."""
    [shape] = _arrays_as_lists("broadcast_to", [shape])
    return call_library(on, on.xp.broadcast_to, as_adapter(on, array), meta_array(shape).shape)


@way(".view")
def _view(on: Card, x: Adapter, dtype: Any = None) -> Any:
    """Decline a wider dtype, which may not be aligned. A GPU does not survive such a read."""
    dtype = x.dtype if dtype is None or dtype is np.ndarray else np.dtype(dtype)
    if not on.supports(dtype) or dtype.itemsize > x.itemsize:
        decline()
    return adapted(on, x.block.view(dtype))


@way(np.concatenate)
def _concatenate(
    on: Card, arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if not all(type(x) is Adapter for x in arrays):
        decline()
    samples = [np.empty(0, x.dtype) for x in arrays]
    dtype = np.concatenate(samples, dtype=dtype, casting=casting).dtype
    return call_library(on, on.xp.concatenate, [as_adapter(on, x, dtype) for x in arrays], axis)


@way(np.stack)
def _stack(on: Card, arrays: Any, axis: int = 0, **options: Any) -> Any:
    layers = [np.expand_dims(as_adapter(on, x), axis) for x in arrays]
    return _concatenate(on, layers, axis, **options)


@way(np.empty_like)
def _empty_like(
    on: Card, a: Adapter, dtype: Any = None, order: Any = "K", subok: Any = True, shape: Any = None
) -> Any:
    if not on.supports(dtype := np.empty_like(np.empty(0, a.dtype), dtype, order, subok).dtype):
        decline()
    return on.empty(a.shape if shape is None else meta_array(shape).shape, dtype)


@way(np.full_like)
def _full_like(on: Card, a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    result = _empty_like(on, a, *args, **kwargs)
    if type(fill_value) is not Adapter:
        fill_value = np.full(np.shape(fill_value), fill_value, result.dtype)[()]
    result[...] = fill_value
    return result


way(np.zeros_like)(lambda on, a, *args, **kwargs: _full_like(on, a, 0, *args, **kwargs))
way(np.ones_like)(lambda on, a, *args, **kwargs: _full_like(on, a, 1, *args, **kwargs))


@way(np.pad)
def _pad(on: Card, array: Adapter, pad_width: Any, mode: str = "constant") -> Any:
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    if mode != "constant" or widths.dtype.kind != "i" or (widths < 0).any():
        decline()
    pairs = list(zip(widths.tolist(), array.shape, strict=True))
    result = _full_like(on, array, 0, shape=[sum(own) + length for own, length in pairs])
    result[tuple(slice(before, before + length) for (before, _), length in pairs)] = array
    return result
