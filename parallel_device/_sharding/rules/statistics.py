"""Means, spreads and the like: plain NumPy on top of the reductions."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, as_mask, part, squared
from parallel_device._sharding.dispatch import unimplemented
from parallel_device.collectives._arithmetic import accumulator_for
from parallel_device.errors import InvalidArgumentError


@composite(np.mean, np.nanmean)
def _mean(
    function: Function,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    a = arrayed(a)
    dtype = _result_dtype(function.canonical, a, dtype)
    skips_nan = function.canonical is np.nanmean and a.dtype.kind in "fc"
    where = _counted(a, where, skips_nan)
    total = np.sum(a, axis, accumulator_for(dtype).type, keepdims=keepdims, **where)
    return (total / _count(a, axis, keepdims, **where)).astype(dtype)


@composite(np.var, np.nanvar, np.std, np.nanstd)
def _spread(
    function: Function,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a = arrayed(a)
    if correction is not None and ddof != 0:
        raise InvalidArgumentError("ddof and correction cannot both be given.")
    skips_nan = function.canonical in (np.nanvar, np.nanstd) and a.dtype.kind in "fc"
    is_root = function.canonical in (np.std, np.nanstd)
    wants_integers = dtype is not None and np.dtype(dtype).kind in "biu"
    if wants_integers and (is_root or a.dtype.kind not in "iu"):
        unimplemented(f"{function.name} with dtype={np.dtype(dtype)}")
    where = _counted(a, where, skips_nan)
    if mean is None:
        # Two passes: the mean of the squares less the square of the mean can lose every digit.
        wide = accumulator_for(_result_dtype(np.mean, a, dtype))
        deviations = a - np.mean(a, axis, wide, keepdims=True, **where)
        dtype = _result_dtype(function.canonical, a, dtype)
    else:
        mean = mean if np.isscalar(mean) else arrayed(mean)
        if np.broadcast_shapes(a.shape, np.shape(mean)) != a.shape:
            unimplemented(f"{function.name} with a mean that is larger than the array")
        deviations = (a - mean).astype(a.dtype, copy=False) if skips_nan else a - mean
        dtype = _result_dtype(function.canonical, a if a.dtype.kind in "biu" else deviations, dtype)
    freedom = _count(a, axis, keepdims, **where) - (ddof if correction is None else correction)
    divisor: Any
    if skips_nan:
        divisor = np.where(freedom > 0, freedom, np.nan)
    else:
        divisor = max(freedom, 0) if type(freedom) in (int, float) else np.maximum(freedom, 0)
    squares = squared(deviations)
    del deviations  # An array that has a name would be stored.
    variance = np.sum(squares, axis, keepdims=keepdims, **where) / divisor
    return (np.sqrt(variance) if is_root else variance).astype(dtype)


@composite(np.average)
def _average(
    function: Function,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: Any = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = arrayed(a)
    axes = axes_of(a.ndim, axis)
    if weights is None:
        average = np.mean(a, axes, keepdims=keepdims)
        total = average.dtype.type(a.size / average.size)
    else:
        weights = arrayed(weights)
        if weights.shape != a.shape:
            weights = _along_axes(weights, a.shape, None if axis is None else axes)
        dtype = np.result_type(a.dtype, weights.dtype, *[float] * (a.dtype.kind in "biu"))
        total = np.sum(weights, axes, dtype, keepdims=keepdims)
        if np.any(total == 0):
            raise ZeroDivisionError("The weights sum to zero, so they cannot be normalised.")
        average = np.sum(np.multiply(a, weights, dtype=dtype), axes, keepdims=keepdims) / total
    return (average, np.zeros_like(average) + total) if returned else average


def _along_axes(weights: Any, shape: tuple[int, ...], axes: tuple[int, ...] | None) -> Any:
    """Weights for only these axes, so that they broadcast against `shape`."""
    if axes is None:
        raise TypeError("An axis is needed when the array and the weights differ in shape.")
    if weights.shape != tuple(shape[axis] for axis in axes):
        raise InvalidArgumentError(f"Weights of shape {weights.shape} do not fit axes {axes}.")
    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.expand_dims(np.transpose(weights, np.argsort(axes).tolist()), others)


@composite(np.trapezoid)
def _trapezoid(function: Function, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = arrayed(y)
    own = normalize_axis_index(axis, y.ndim)
    if x is None:
        widths = dx if np.isscalar(dx) else arrayed(dx)
    elif (x := arrayed(x)).ndim == 1:
        widths = np.diff(x)[(..., *[None] * (y.ndim - 1 - own))]
    else:
        widths = np.diff(x, axis=axis)
    return np.sum(widths * (part(y, own, 1, None) + part(y, own, 0, -1)) / 2.0, axis)


@composite(np.count_nonzero)
def _count_nonzero(function: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if a.dtype.names:
        unimplemented("count_nonzero of records")
    return np.sum(a.astype(bool, copy=False), axis, keepdims=keepdims)


@composite(np.ptp)
def _ptp(function: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


def _result_dtype(fn: Any, a: Any, dtype: Any) -> Any:
    return fn(np.zeros(1, a.dtype), dtype=dtype).dtype


def _counted(a: Any, where: Any, skips_nan: bool) -> dict[str, Any]:
    """The keyword, if one is needed, that says which elements count."""
    if where is True:
        return {"where": a == a} if skips_nan else {}
    return {"where": as_mask(where, a) & (a == a) if skips_nan else as_mask(where, a)}


def _count(a: Any, axis: Any, keepdims: bool, where: Any = None) -> Any:
    if where is None:
        return math.prod(a.shape[reduced] for reduced in axes_of(a.ndim, axis))
    whole = where if where.shape == a.shape else where | np.zeros_like(a, bool)
    return np.sum(whole, axis, keepdims=keepdims)
