"""Differences between neighbours, made of shifted slices."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, miniature, part, stretched
from parallel_device.errors import InvalidArgumentError


@composite(np.diff)
def _diff(function: Function, a: Any, n: int = 1, axis: int = -1, **ends: Any) -> Any:
    np.diff(np.zeros((1,) * np.ndim(a)), n, axis, **dict.fromkeys(ends, 0))  # Checks the arguments.
    if not n:
        return a
    a = arrayed(a)
    axis = normalize_axis_index(axis, a.ndim)
    if ends:
        parts = [arrayed(x) for x in (ends.get("prepend"), a, ends.get("append")) if x is not None]
        a = np.concatenate([x if x.ndim else stretched(x, a.shape, axis, 1) for x in parts], axis)
    for _ in range(n):
        later, earlier = part(a, axis, 1, None), part(a, axis, 0, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@composite(np.ediff1d)
def _ediff1d(function: Function, ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = np.ravel(arrayed(ary))
    steps = flat[1:] - flat[:-1]
    parts = [arrayed(x) for x in (to_begin, steps, to_end) if x is not None]
    return np.concatenate(parts, None, dtype=flat.dtype) if len(parts) > 1 else steps


@composite(np.gradient)
def _gradient(
    function: Function, f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1
) -> Any:
    f, spacings = arrayed(f), [x if np.isscalar(x) else arrayed(x) for x in varargs]
    axes = axes_of(f.ndim, axis)
    np.gradient(miniature(f, 3), axis=axis, edge_order=edge_order)  # Checks the arguments.
    if len(spacings) <= 1 and not any(map(np.ndim, spacings)):
        spacings = (spacings or [1.0]) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes.")
    if f.dtype.kind in "iu":
        f = np.astype(f, float)
    elif f.dtype.kind == "M":
        f = np.astype(f, f.dtype.name.replace("datetime", "timedelta"))
    gaps = [_gaps(spacing, f, axis) for spacing, axis in zip(spacings, axes, strict=True)]
    slopes = tuple(_slope(f, *each, edge_order) for each in zip(gaps, axes, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _gaps(spacing: Any, f: Any, axis: int) -> Any:
    """The distances between neighbours: an array along `axis`, or one number if all are equal."""
    if not np.ndim(spacing):
        return spacing
    if spacing.shape != (f.shape[axis],):
        raise InvalidArgumentError(f"gradient needs {f.shape[axis]} coordinates for axis {axis}.")
    gaps = np.diff(np.astype(spacing, float) if spacing.dtype.kind in "iu" else spacing)
    if np.all(gaps == gaps[0]):
        return gaps[0]
    return np.reshape(gaps, [-1 if a == axis else 1 for a in range(f.ndim)])


def _slope(f: Any, gaps: Any, axis: int, edge_order: int) -> Any:
    def at(x: Any, start: int, stop: int | None) -> Any:
        return part(x, axis, start, stop) if np.ndim(x) else x

    def parabola(x: Any, h: Any, point: int) -> Any:
        """The slope at the first, second or third of each three neighbours."""
        left, right = at(h, 0, -1), at(h, 1, None)
        both = left + right
        if point == 1:
            a, b, c = -right, right - left, left
        else:
            a, b, c = (right, -both, right + both) if point else (-left - both, both, -left)
        before, middle, after = at(x, 0, -2), at(x, 1, -1), at(x, 2, None)
        return a / (left * both) * before + b / (left * right) * middle + c / (right * both) * after

    inner = (
        parabola(f, gaps, 1) if np.ndim(gaps) else (at(f, 2, None) - at(f, 0, -2)) / (2.0 * gaps)
    )
    if edge_order == 1:
        first = (at(f, 1, 2) - at(f, 0, 1)) / at(gaps, 0, 1)
        last = (at(f, -1, None) - at(f, -2, -1)) / at(gaps, -1, None)
    else:
        first = parabola(at(f, 0, 3), at(gaps, 0, 2), 0)
        last = parabola(at(f, -3, None), at(gaps, -2, None), 2)
    return np.concatenate([first, inner, last], axis, dtype=f.dtype, casting="unsafe")
