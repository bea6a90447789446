"""Medians and quantiles. Of a row that stays split, the driver reads a few sorted elements."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.arguments import as_strong_operand, gather_options, place_beside
from parallel_device._sharding.composing import miniature
from parallel_device._sharding.rules.along_axis import along_axis
from parallel_device._sharding.rules.ordering import has_enough_rows
from parallel_device._sharding.rules.sample_sort import sorted_unevenly
from parallel_device._sharding.tiled import Tiled

_SKIP_NAN = np.nanmedian, np.nanquantile, np.nanpercentile


def _plotting_position(alpha: float, beta: float) -> Callable[[int, Array], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where quantile q lies among n sorted elements, counting from 0 (Hyndman and Fan, 1996).
_ELEMENT: dict[str, Callable[[int, Array], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_BETWEEN: dict[str, Callable[[int, Array], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


@rule(np.median, np.nanmedian)
def _median(
    function: Function, a: Any, axis: Any = None, *, keepdims: Any = False, overwrite_input: Any = 0
) -> Any:
    def middle(row: Any, count: int) -> Any:
        return np.mean(row[(count - 1) // 2 : count // 2 + 1].numpy())

    if has_enough_rows(a, axes_of(a.ndim, axis)):
        return along_axis(function, a, axis, keepdims=keepdims)
    return _of_each_row(function, a, axis, keepdims, function.canonical, middle)


@rule(np.quantile, np.nanquantile, np.percentile, np.nanpercentile)
def _quantile(
    function: Function,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: Any = False,
    weights: Any = None,
    overwrite_input: Any = False,
) -> Any:
    a, q, fn = as_strong_operand(a), gather_options(q), function.canonical
    options = {"method": method, "keepdims": keepdims, "weights": weights}
    if not isinstance(a, Tiled):
        return fn(a, q, axis, **gather_options(options))
    if weights is not None or not a.size or (fn in _SKIP_NAN and np.ndim(q) > 1):
        return along_axis(function, a, q, axis, **options)
    dtype = fn(miniature(a), q, axis, method=method).dtype
    if has_enough_rows(a, axes := axes_of(a.ndim, axis)):
        if fn in _SKIP_NAN and a.dtype.kind == "f" and a.dtype != dtype:
            # NumPy's dtype depends on whether the first row is all NaN, and ranks must agree.
            first = a[tuple(slice(None) if i in axes else 0 for i in range(a.ndim))]
            a, dtype = a.astype(dtype), a.dtype if np.isnan(first).all() else dtype
        found = along_axis(function, a, np.ravel(q) if np.ndim(q) else q, axis, **options)
        found = found.reshape(np.shape(q) + found.shape[1:]) if np.ndim(q) > 1 else found
        return found if found.dtype == dtype else found.astype(dtype)
    fractions = np.asarray(np.divide(q, 100) if fn in (np.percentile, np.nanpercentile) else q)
    if fractions.dtype.kind != "f":  # The two ends, which NumPy takes without arithmetic.
        fractions, method = fractions.astype(float), "lower" if method == "linear" else method

    def interpolated(row: Any, count: int) -> Any:
        places = np.asarray((_ELEMENT | _BETWEEN)[method](count, fractions), float)
        # At a whole place, NumPy's choice of neighbour shows if that one is infinite.
        below = np.ceil(places) - 1 if method == "averaged_inverted_cdf" else np.floor(places)
        lower, upper = row[np.clip([below, below + 1], 0, count - 1).astype(np.intp)].numpy()
        if method in _ELEMENT:
            return lower
        # From the nearer end, so that each end is met exactly.
        part, gap = places - below, upper - lower
        return np.where(part < 0.5, lower + gap * part, upper - gap * (1 - part)).astype(dtype)

    of_nan = functools.partial(fn, q=q, method=method)
    return _of_each_row(function, a, axis, keepdims, of_nan, interpolated)


def _of_each_row(
    function: Function,
    a: Any,
    axis: Any,
    keepdims: Any,
    of_nan: Callable[[Array], Any],
    of_sorted: Callable[[Tiled, int], Any],
) -> Tiled:
    """`of_sorted(row, count of numbers)`, or `of_nan` where NaNs settle the result."""
    axes, results = axes_of(a.ndim, axis), []
    shape = [1 if i in axes else length for i, length in enumerate(a.shape)]
    for index in np.ndindex(*shape):
        row = a[tuple(slice(None) if i in axes else slice(j, j + 1) for i, j in enumerate(index))]
        row, count = sorted_unevenly(row.ravel()), row.size
        if a.dtype.kind in "fcmM" and np.isnan(last := row[-1:].numpy()):
            count = int(np.sum(row == row)) if function.canonical in _SKIP_NAN else 0
        results.append(of_sorted(row, count) if count else of_nan(last))
    kept = [length for i, length in enumerate(shape) if keepdims or i not in axes]
    return place_beside(np.stack(results, -1).reshape((*np.shape(results[0]), *kept)), a)
