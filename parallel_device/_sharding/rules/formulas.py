"""Functions that are a short formula of elementwise ops or products."""

import operator
from typing import Any

import numpy as np

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, conjugated, miniature
from parallel_device._sharding.dispatch import unimplemented
from parallel_device.errors import InvalidArgumentError


@composite(np.polyval)
def _polyval(function: Function, p: Any, x: Any) -> Any:
    p, x = arrayed(p), arrayed(x)
    y = np.zeros_like(x)
    for power in range(len(p)):
        y = y * x + p[power]
    return y


@composite(np.vander, size=lambda x, N=None, increasing=0: x.ndim and x.size * (N or x.size))
def _vander(function: Function, x: Any, N: Any = None, increasing: Any = False) -> Any:
    dtype = np.vander(miniature(x), N).dtype
    if dtype.kind not in "ifc":
        unimplemented(f"vander of {dtype}")
    is_first = np.arange(len(x) if N is None else N) == 0
    powers = np.cumprod(np.where(is_first, 1, x[:, None]), 1, dtype)
    return powers if increasing else np.copy(powers[:, ::-1])


@composite(np.real_if_close)
def _real_if_close(function: Function, a: Any, tol: Any = 100) -> Any:
    if a.dtype.kind != "c":
        return a
    bound = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if np.all(abs(a.imag) < bound) else a


@composite(np.sort_complex)
def _sort_complex(function: Function, a: Any) -> Any:
    return np.sort(a).astype(np.sort_complex(miniature(a)).dtype)


@composite(np.trim_zeros)
def _trim_zeros(function: Function, filt: Any, trim: Any = "fb", axis: Any = None) -> Any:
    np.trim_zeros(miniature(filt), trim, axis)  # Checks the arguments.
    if not filt.size or filt.dtype.kind not in "biufc":
        unimplemented("This form of trim_zeros")
    spans, is_used = [slice(None)] * filt.ndim, filt != 0
    for own in axes_of(filt.ndim, tuple(axis) if isinstance(axis, list) else axis):
        line = np.any(is_used, tuple(set(range(filt.ndim)) - {own}))
        start = int(np.argmax(line)) if "f" in trim.lower() else 0
        stop = len(line) - int(np.argmax(line[::-1])) if "b" in trim.lower() else None
        spans[own] = slice(start, stop if np.any(line) else 0)
    return filt[tuple(spans)]


@composite(np.select)
def _select(function: Function, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions = list(map(arrayed, condlist))
    # Python's own numbers do not widen the result.
    values = [x if type(x) in (int, float, complex) else arrayed(x) for x in (*choicelist, default)]
    *small, last = [miniature(x) if hasattr(x, "shape") else x for x in values]
    dtype = np.select(list(map(miniature, conditions)), small, last).dtype
    *choices, result = (np.astype(arrayed(x), dtype, copy=False) for x in values)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@composite(np.cross)
def _cross(
    function: Function,
    a: Any,
    b: Any,
    axisa: Any = -1,
    axisb: Any = -1,
    axisc: Any = -1,
    axis: Any = None,
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = (np.moveaxis(arrayed(x), operator.index(i), -1) for x, i in ((a, axisa), (b, axisb)))
    samples: list[Any] = [np.ones(min(x.shape[-1], 4), x.dtype) for x in (a, b)]
    dtype = np.cross(*samples).dtype
    u, v = ([x[..., i] for i in range(x.shape[-1])] for x in (a, b))

    def minor(i: int, j: int) -> Any:
        """A vector of two has no third component, not even a 0 that could meet a NaN."""
        if i >= len(u) or j >= len(v):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    if len(u) == len(v) == 2:
        return minor(0, 1)
    return np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc, dtype=dtype)


@composite(np.linalg.cross)
def _cross_in_space(function: Function, x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    if np.shape(x1)[axis] != 3 or np.shape(x2)[axis] != 3:
        raise InvalidArgumentError("linalg.cross needs vectors of 3 components.")
    return np.cross(x1, x2, axis=axis)


@composite(np.vecdot)
def _vecdot(function: Function, x1: Any, x2: Any, /, *, axis: Any = -1, dtype: Any = None) -> Any:
    x1, x2 = arrayed(x1), arrayed(x2)
    function.canonical(miniature(x1, 0), miniature(x2, 0), axis=axis)  # Checks the axis.
    x1, x2 = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    return np.matmul(conjugated(x1)[..., None, :], x2[..., None], dtype=dtype)[..., 0, 0][()]


@composite(np.matvec)
def _matvec(function: Function, x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    x1, x2 = arrayed(x1), arrayed(x2)
    np.matvec(miniature(x1), miniature(x2))  # Checks the numbers of axes.
    return np.matmul(x1, x2[..., None], dtype=dtype)[..., 0]


@composite(np.vecmat)
def _vecmat(function: Function, x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    x1, x2 = arrayed(x1), arrayed(x2)
    np.vecmat(miniature(x1), miniature(x2))  # Checks the numbers of axes.
    return np.matmul(conjugated(x1)[..., None, :], x2, dtype=dtype)[..., 0, :]


@composite(np.linalg.outer)
def _outer_of_vectors(function: Function, x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise InvalidArgumentError("Input arrays must be one-dimensional for linalg.outer.")
    return np.outer(x1, x2)


@composite(np.linalg.matrix_transpose)
def _matrix_transpose(function: Function, x: Any, /) -> Any:
    return np.matrix_transpose(x)


@composite(np.linalg.multi_dot)
def _multi_dot(function: Function, arrays: Any) -> Any:
    arrays = list(map(arrayed, arrays))
    if len(arrays) != 2:
        np.linalg.multi_dot(list(map(miniature, arrays)))  # Checks the numbers of axes.
    while len(arrays) > 2:
        # The longest shared axis goes first, which keeps the partial products small.
        at = max(range(1, len(arrays)), key=lambda i: arrays[i].shape[0])
        arrays[at - 1 : at + 1] = [np.dot(arrays[at - 1], arrays[at])]
    return np.dot(*arrays)


@composite(np.array_equiv)
def _array_equiv(function: Function, a1: Any, a2: Any) -> Any:
    a1, a2 = arrayed(a1), arrayed(a2)
    try:
        np.broadcast_shapes(a1.shape, a2.shape)
    except ValueError:
        return False
    return bool(np.all(a1 == a2))
