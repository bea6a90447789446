"""Functions that are only formulas of other calls on adapters, in their usual forms."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import along
from parallel_device._rank.adapter import Adapter, Card, decline, way
from parallel_device._rank.ways.arithmetic import as_adapter, as_operand


@way(np.divmod)
def _divmod(on: Card, a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


@way("outer")
def _outer_ufunc(on: Card, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_adapter(on, a), as_adapter(on, b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


@way(np.outer)
def _outer(on: Card, a: Any, b: Any, *, out: Any = None) -> Any:
    return np.multiply(as_adapter(on, a).ravel()[:, None], as_adapter(on, b).ravel(), out=out)


way(".conj", ".conjugate")(lambda on, x: np.conjugate(x) if x.dtype.kind == "c" else x)


@way(np.round, np.around, ".round")
def _round(on: Card, a: Adapter, decimals: int = 0, out: None = None) -> Any:
    if out is not None or a.dtype.kind != "f" or not 0 <= decimals <= 22:
        decline()
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@way(np.diff)
def _diff(on: Card, a: Adapter, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        decline()
    axis = normalize_axis_index(axis, a.ndim)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(a[along(axis, slice(1, None))], a[along(axis, slice(-1))])
    return a


@way(np.isclose)
def _isclose(
    on: Card, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = as_operand(on, a), as_operand(on, b)
    b = b.astype(np.result_type(b, 1.0)) if hasattr(b, "dtype") else b * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@way(np.nan_to_num)
def _nan_to_num(
    on: Card, x: Adapter, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        decline()
    result: Any = x
    largest = np.finfo(x.dtype).max
    fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    for is_chosen, fill in zip((np.isnan(x), x == np.inf, x == -np.inf), fills, strict=True):
        fill = as_adapter(on, fill).astype(x.dtype, casting="same_kind")
        result = np.where(is_chosen, fill, result)
    return result


way(np.angle)(lambda on, z: np.arctan2(z.imag, z.real) if z.dtype.kind in "fc" else decline())


@way(np.median)
def _median(on: Card, a: Adapter, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None or a.dtype.kind == "c":
        decline()
    axis = normalize_axis_index(axis, a.ndim)
    values, length = np.sort(a, axis), a.shape[axis]
    middle = values[along(axis, slice((length - 1) // 2, length // 2 + 1))]
    middle = middle.mean(axis, keepdims=True)
    middle = np.where(np.isnan(values[along(axis, slice(-1, None))]), np.nan, middle)
    return middle if keepdims else middle.squeeze(axis)


@way(np.unique)
def _unique(
    on: Card,
    ar: Adapter,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    if ar.dtype.kind == "c" or not ar.size:
        decline()
    order = np.argsort(flat := ar.ravel())
    values, is_first = flat[order], np.ones_like(flat, bool)
    is_first[1:] = (values[1:] != values[:-1]) & ~(np.isnan(values[:-1]) & bool(equal_nan))
    starts = np.flatnonzero(is_first)
    results = [values[starts], order[starts]] if return_index else [values[starts]]
    if return_inverse:
        results.append((np.cumsum(is_first) - 1)[np.argsort(order)].reshape(ar.shape))
    if return_counts:
        results.append(np.diff(np.concatenate([starts, np.array([ar.size])])))
    return tuple(results) if len(results) > 1 else results[0]


@way(np.isin)
def _isin(on: Card, element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    element, table = as_adapter(on, element), as_adapter(on, test_elements)
    are_mixed = {element.dtype.kind, table.dtype.kind} == {"i", "u"}  # They may meet as floats.
    if are_mixed or not table.size:
        decline()
    table = np.sort(table.ravel())
    found = table[np.minimum(np.searchsorted(table, element), table.size - 1)] == element
    return ~found if invert else found


@way(np.digitize)
def _digitize(on: Card, x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = as_adapter(on, x), as_adapter(on, bins)
    if x.dtype.kind == "c" or bins.ndim != 1 or not np.all(bins[1:] >= bins[:-1]):
        decline()
    return np.searchsorted(bins, x, "left" if right else "right")
