"""What autograd has no rule for, or not with all of NumPy's arguments, in terms of what it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.numpy import numpy_wrapper
from autograd.tracer import getval
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import parallel_device.numpy as pnp
from parallel_device._base.arrays import along
from parallel_device._base.checks import axes_of
from parallel_device._gradients.whole.spaces import is_ours, relocate
from parallel_device._sharding.array import shard
from parallel_device.errors import UnimplementedError


def assemble(a: Any, dtype: Any = None, *args: Any, ndmin: int = 0, **options: Any) -> Any:
    """Make one array of an array, a number or nested lists, any of which may be traced."""
    if isinstance(a, list | tuple):
        a = anp.stack(list(map(assemble, a))) if a else np.empty(0)
    elif not hasattr(a, "dtype"):
        a = np.asarray(a)
    a = a if dtype is None or a.dtype == dtype else anp.astype(a, dtype)
    return anp.reshape(a, (1,) * (ndmin - a.ndim) + a.shape) if ndmin > a.ndim else a


def _asarray(a: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    return assemble(a, dtype, **options)


def _copy(a: Any, *args: Any, **options: Any) -> Any:
    return assemble(a, *args, **options) * 1


def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    arrays = [assemble(x, dtype) for x in arrays]
    return anp.concatenate(list(map(anp.ravel, arrays)) if axis is None else arrays, axis or 0)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return anp.clip(a, a_min if min is None else min, a_max if max is None else max)


def _flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(m.ndim, axis)
    return m[tuple(slice(None, None, -1 if own in axes else 1) for own in range(m.ndim))]


def _transpose(a: Any, axes: Any = None) -> Any:
    return anp.transpose(a, None if axes is None else normalize_axis_tuple(axes, a.ndim))


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    indices = np.asarray(indices) if isinstance(indices, list | tuple | bool) else indices
    if getattr(indices, "dtype", None) == np.bool_:  # To `take` these are 0 and 1, not a mask.
        indices = indices.astype(np.intp)
    if axis is None:
        return anp.ravel(a)[indices]
    return a[along(normalize_axis_index(axis, a.ndim), indices)]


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
    if (weights := assemble(weights)).shape != (a := assemble(a)).shape:
        if axis is None:
            raise TypeError("average needs an axis when the weights have another shape.")
        axes = axes_of(a.ndim, axis)
        weights = anp.moveaxis(assemble(weights, ndmin=a.ndim), range(-len(axes), 0), axes)
    total = anp.sum(a * weights, axis=axis, keepdims=keepdims)
    return total / anp.sum(weights, axis=axis, keepdims=keepdims)


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is not None:
        if len(axes := axes_of(x.ndim, axis)) > 1 and ord != 2:
            raise UnimplementedError("Over several axes, only the 2-norm has a derivative.")
        axis = axes if len(axes) > 1 else axes[0]
        return anp.linalg.norm(x, None if ord == 2 else ord, axis, keepdims=keepdims)
    norm = anp.linalg.norm(x) if ord == 2 else anp.linalg.norm(anp.ravel(x), ord)
    return anp.reshape(norm, (1,) * x.ndim) if keepdims else norm


def _vecdot(x1: Any, x2: Any, axis: int = -1) -> Any:
    """Move each operand's own `axis` to the end first, since the two may differ in rank."""
    x1, x2 = assemble(x1), assemble(x2)
    if axis != -1:
        x1, x2 = anp.moveaxis(x1, axis, -1), anp.moveaxis(x2, axis, -1)
    return anp.sum(anp.conj(x1) * x2, axis=-1)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return pnp.zeros(shape, dtype or fill_value.dtype) + assemble(fill_value, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return pnp.zeros_like(getval(a), dtype) + assemble(fill_value, dtype or a.dtype)


FORMULAS: dict[Any, Callable[..., Any]] = {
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
    np.vecdot: _vecdot,
    np.linalg.vector_norm: _vector_norm,
    np.full: _full,
    np.full_like: _full_like,
    np.shape: anp.shape,
    np.ndim: anp.ndim,
    shard: lambda array, dev, spec: relocate(array, lambda x: shard(x, dev, spec)),
}


def _replace_helper(name: str, ours: Callable[..., Any]) -> None:
    """Use `ours` for our arrays in place of a helper of autograd's, which would gather them."""
    autograds = getattr(numpy_wrapper, name)

    def either(*args: Any) -> Any:
        return (ours if any(map(is_ours, args)) else autograds)(*args)

    setattr(numpy_wrapper, name, either)


_replace_helper("_array_from_scalar_or_array", lambda args, kwargs, x: _copy(x, *args, **kwargs))
_replace_helper("array_from_args", lambda args, kwargs, *items: assemble(items, *args, **kwargs))
