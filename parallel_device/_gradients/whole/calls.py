"""A call of NumPy's, or of our namespace, with traced arguments: the same call of autograd's."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import autograd.numpy as anp
import numpy as np
from autograd.numpy import numpy_wrapper
from autograd.tracer import getval, isbox, trace_primitives_map
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import parallel_device.numpy as pnp
from parallel_device._base import nests
from parallel_device._base.running import running
from parallel_device._functions.names import own_name
from parallel_device._functions.options import can_take
from parallel_device._gradients.whole.spaces import converted, is_ours
from parallel_device._sharding.array import ShardedArray, shard
from parallel_device.errors import UnimplementedError


def call(fn: Callable[..., Any], args: Any, kwargs: Any, ndarrays: bool = False) -> Any:
    name = getattr(fn, "__name__", repr(fn))
    has_out = kwargs.get("out") is not None or (isinstance(fn, np.ufunc) and len(args) > fn.nin)
    if has_out or name in ("at", "copyto", "put", "putmask", "place"):
        refuse_write()
    kwargs = {key: value for key, value in kwargs.items() if key not in ("out", "device")}
    if fn in _FORMULAS:
        check_arguments(_FORMULAS[fn], fn, args, kwargs)
        result = _FORMULAS[fn](*args, **kwargs)
    elif fn in trace_primitives_map:
        result = _call_primitive(fn, args, kwargs)
    else:
        raise UnimplementedError(f"{name} has no derivative.")
    return nests.map_leaves(_as_ndarray, result) if ndarrays and running.context is None else result


def check_arguments(code: Any, fn: Any, args: Any, kwargs: Any, leading: int = 0) -> None:
    """Refuse a call of NumPy's `fn` for which our `code` was not written."""
    if not can_take(code, fn, len(args), tuple(kwargs), leading):
        given = ", ".join([f"{len(args)} by position", *kwargs])
        raise UnimplementedError(
            f"{own_name(fn)} has no derivative with these arguments ({given})."
        )


def refuse_write(why: str = "") -> NoReturn:
    raise UnimplementedError(
        f"Cannot differentiate a write {why or 'to a traced array, or of a traced value'}. Build a "
        f"new array instead, with x = x + y, np.where, np.concatenate or np.pad."
    )


def _call_primitive(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """autograd only sees a traced value that is itself a positional argument."""
    if _has_boxes(kwargs):
        with contextlib.suppress(ValueError):
            bound = inspect.signature(fn).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
    if _has_boxes(kwargs):
        raise UnimplementedError(f"{fn.__name__} has no derivative by its keyword arguments.")
    args = [_array(x) if isinstance(x, list | tuple) and _has_boxes(x) else x for x in args]
    return trace_primitives_map[fn](*args, called_by_autograd_dispatcher=True, **kwargs)


def _has_boxes(nest: Any) -> bool:
    return any(map(isbox, nests.leaves_of(nest)))


def _as_ndarray(x: Any) -> Any:
    if type(value := getval(x)) is not np.ndarray and type(value) is not ShardedArray:
        return x
    x = converted(x, pnp.asarray)
    return x if value.ndim else x[()]


def _array(a: Any, dtype: Any = None, *args: Any, ndmin: int = 0, **options: Any) -> Any:
    if isinstance(a, list | tuple):
        a = anp.stack(list(map(_array, a))) if a else np.empty(0)
    elif not hasattr(a, "dtype"):
        a = np.asarray(a)
    a = a if dtype is None or a.dtype == dtype else anp.astype(a, dtype)
    return anp.reshape(a, (1,) * (ndmin - a.ndim) + a.shape) if ndmin > a.ndim else a


def _asarray(a: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    return _array(a, dtype, **options)


def _copy(a: Any, *args: Any, **options: Any) -> Any:
    return _array(a, *args, **options) * 1


def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    arrays = [_array(x, dtype) for x in arrays]
    return anp.concatenate(list(map(anp.ravel, arrays)) if axis is None else arrays, axis or 0)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return anp.clip(a, a_min if min is None else min, a_max if max is None else max)


def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if own in axes else 1) for own in range(m.ndim))]


def _transpose(a: Any, axes: Any = None) -> Any:
    return anp.transpose(a, None if axes is None else normalize_axis_tuple(axes, a.ndim))


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    if axis is None:
        return anp.ravel(a)[indices]
    return a[(slice(None),) * normalize_axis_index(axis, a.ndim) + (indices,)]


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return anp.ravel(arr)[indices] if axis is None else arr[along_axis_index(arr, indices, axis)]


def along_axis_index(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    """The index that picks what `np.take_along_axis` does."""
    axis = normalize_axis_index(axis, arr.ndim)
    lengths = [1 if own == axis else length for own, length in enumerate(arr.shape)]
    index = list(np.indices(lengths, sparse=True))
    index[axis] = indices
    return tuple(index)


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return anp.mean(a, axis=axis, keepdims=keepdims)
    if (weights := _array(weights)).shape != (a := _array(a)).shape:
        weights = anp.moveaxis(_array(weights, ndmin=a.ndim), -1, axis)
    total = anp.sum(a * weights, axis=axis, keepdims=keepdims)
    return total / anp.sum(weights, axis=axis, keepdims=keepdims)


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is not None:
        if not isinstance(axis, int) and ord != 2:
            raise UnimplementedError("Over several axes, only the 2-norm has a derivative.")
        return anp.linalg.norm(x, None if ord == 2 else ord, axis, keepdims=keepdims)
    norm = anp.linalg.norm(x) if ord == 2 else anp.linalg.norm(anp.ravel(x), ord)
    return anp.reshape(norm, (1,) * x.ndim) if keepdims else norm


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return pnp.zeros(shape, dtype or fill_value.dtype) + _array(fill_value, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return pnp.zeros_like(getval(a), dtype) + _array(fill_value, dtype or a.dtype)


# What autograd has no rule for, or not with all of NumPy's arguments, in terms of what it has.
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([np.asarray, np.asanyarray, np.ascontiguousarray], _asarray),
    **{getattr(np, name): getattr(anp, name) for name in ("stack", "vstack", "hstack", "append")},
    np.column_stack: anp.column_stack,
    np.array: _copy,
    np.copy: lambda a, order="K": _copy(a),
    np.positive: _copy,
    np.concatenate: _concatenate,
    np.clip: _clip,
    np.flip: _flip,
    np.transpose: _transpose,
    np.matrix_transpose: lambda x: anp.swapaxes(x, -1, -2),
    np.reshape: lambda a, shape, order="C", copy=None: anp.reshape(a, shape, order=order),
    np.pad: lambda array, pad_width, mode="constant", **kw: anp.pad(array, pad_width, mode, **kw),
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.average: _average,
    np.vdot: lambda a, b: anp.dot(anp.conj(anp.ravel(a)), anp.ravel(b)),
    np.vecdot: lambda x1, x2, axis=-1: anp.sum(anp.conj(x1) * x2, axis=axis),
    np.linalg.vector_norm: _vector_norm,
    np.full: _full,
    np.full_like: _full_like,
    np.shape: anp.shape,
    np.ndim: anp.ndim,
    shard: lambda array, dev, spec: converted(array, lambda x: shard(x, dev, spec)),
}


def _for_ours(name: str, ours: Callable[..., Any]) -> None:
    """These helpers of autograd's end in a host array, which no rule or protocol can prevent."""
    autograds = getattr(numpy_wrapper, name)

    def either(*args: Any) -> Any:
        return (ours if any(map(is_ours, args)) else autograds)(*args)

    setattr(numpy_wrapper, name, either)


_for_ours("_array_from_scalar_or_array", lambda args, kwargs, x: _copy(x, *args, **kwargs))
_for_ours("array_from_args", lambda args, kwargs, *items: _array(items, *args, **kwargs))
