"""Functions that are a short formula of other ones."""

from typing import Any

import numpy as np

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, miniature
from parallel_device._sharding.dispatch import unimplemented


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


@composite(np.linalg.matrix_transpose)
def _matrix_transpose(function: Function, x: Any, /) -> Any:
    return np.matrix_transpose(x)


@composite(np.array_equiv)
def _array_equiv(function: Function, a1: Any, a2: Any) -> Any:
    a1, a2 = arrayed(a1), arrayed(a2)
    try:
        np.broadcast_shapes(a1.shape, a2.shape)
    except ValueError:
        return False
    return bool(np.all(a1 == a2))


@composite(np.array_equal)
def _array_equal(function: Function, a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    a1, a2 = arrayed(a1), arrayed(a2)
    if a1.shape != a2.shape:
        return False
    return np.all((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2)


@composite(np.allclose)
def _allclose(function: Function, *args: Any, **kwargs: Any) -> Any:
    return np.all(np.isclose(*args, **kwargs))
