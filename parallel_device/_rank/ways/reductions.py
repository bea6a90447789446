"""Reductions as kernels of our own, and the functions that are made of those."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from parallel_device._base.arrays import meta_array
from parallel_device._base.checks import axes_of
from parallel_device._kernels.code import cast
from parallel_device._rank.adapter import Adapter, Card, adapted, decline, way
from parallel_device._rank.ways.arithmetic import astype, decline_if_errors_raise, kernel_of

# A GPU folds the elements in no fixed order, which these allow.
_IN_ANY_ORDER: set[np.ufunc] = {np.add, np.multiply, np.logical_or, np.logical_and}
_IN_ANY_ORDER |= {np.maximum, np.minimum, np.fmax, np.fmin}


@way("reduce")
def _reduce(
    on: Card,
    ufunc: np.ufunc,
    x: Adapter,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Any:
    decline_if_errors_raise()
    if ufunc not in _IN_ANY_ORDER or out is not None or not x.size:
        decline()
    dtype = ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axis, dtype).dtype
    if not (axes := _axes_of(x, axis)):
        return astype(on, x, dtype)
    wide = np.dtype(np.float32) if dtype.char == "e" else dtype
    total = on.try_reduction(kernel_of(cast, [x], wide), [x], x.shape, ufunc, axes)
    if total is None:
        decline()
    total = astype(on, total, dtype, copy=False)
    return total if keepdims else total.squeeze(axes)


def _axes_of(x: Adapter, axis: Any) -> tuple[int, ...]:
    return tuple(sorted(axes_of(x.ndim, axis))) if x.ndim else ()


def _with_dtype(ufunc: np.ufunc) -> Any:
    """The way of a function like `np.sum`, whose parameter after `axis` is `dtype`."""
    return lambda on, a, axis=None, *args, **kw: _reduce(on, ufunc, a, axis, *args, **kw)


def _without_dtype(ufunc: np.ufunc) -> Any:
    """The way of a function like `np.max`, which has no `dtype`."""
    return lambda on, a, axis=None, *args, **kw: _reduce(on, ufunc, a, axis, None, *args, **kw)


way(np.sum, ".sum")(_with_dtype(np.add))
way(np.prod, ".prod")(_with_dtype(np.multiply))
way(np.max, np.amax, ".max")(_without_dtype(np.maximum))
way(np.min, np.amin, ".min")(_without_dtype(np.minimum))
way(np.any, ".any")(_without_dtype(np.logical_or))
way(np.all, ".all")(_without_dtype(np.logical_and))


@way(np.nansum)
def _nansum(on: Card, a: Adapter, *args: Any, **kwargs: Any) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a) if a.dtype.kind in "fc" else a, *args, **kwargs)


@way(np.count_nonzero)
def _count_nonzero(on: Card, a: Adapter, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(astype(on, a, bool, copy=False), axis, np.intp, keepdims=keepdims)


@way(np.mean, ".mean")
def _mean(
    on: Card,
    a: Adapter,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
) -> Any:
    dtype = np.mean(np.ones(1, a.dtype), dtype=dtype).dtype
    if dtype.kind not in "fc":
        decline()
    total = _reduce(on, np.add, a, axis, np.promote_types(dtype, np.float32), out, keepdims)
    return astype(on, total / (a.size // total.size), dtype, copy=False)


@way(np.var, ".var")
def _var(on: Card, a: Adapter, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    count = math.prod(a.shape[own] for own in _axes_of(a, axis)) - ddof
    if a.dtype.char == "e" or count <= 0:
        decline()
    deviations = abs(a - _mean(on, a, axis, keepdims=True))
    return np.sum(deviations * deviations, axis, keepdims=keepdims) / float(count)


way(np.std, ".std")(lambda on, *args, **kwargs: np.sqrt(_var(on, *args, **kwargs)))


def _find_extreme(
    ufunc: np.ufunc, on: Card, a: Adapter, axis: Any = None, *, keepdims: bool = False
) -> Any:
    """Find the first extreme, or the first NaN. CuPy's own may name any one of several NaNs."""
    np.argmax(meta_array((1,) * a.ndim), axis)  # NumPy checks the axis.
    axes = _axes_of(a, axis)
    shape = [length if own in axes else 1 for own, length in enumerate(a.shape)]
    wins = (a == _reduce(on, ufunc, a, axes, keepdims=True)) | np.isnan(a)
    numbers = adapted(on, on.xp.arange(math.prod(shape))).reshape(shape)
    return _reduce(on, np.minimum, np.where(wins, numbers, a.size), axes, keepdims=keepdims)


way(np.argmax, ".argmax")(functools.partial(_find_extreme, np.maximum))
way(np.argmin, ".argmin")(functools.partial(_find_extreme, np.minimum))
