"""Norms of vectors and matrices: plain NumPy on top of the reductions."""

from typing import Any

import numpy as np

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import miniature, squared
from parallel_device.collectives._arithmetic import accumulator_for


@composite(np.linalg.norm)
def _norm(
    function: Function, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    x = _inexact(x)
    axes = _axes(x, axis)
    is_matrix = len(axes) == 2
    ord = 2 if ord is None and not is_matrix else ord
    is_euclidean = ord in (None, "fro", "f") if is_matrix else ord == 2
    if is_euclidean and axis is None:  # NumPy's dot product, whose squares do not underflow soon.
        squares = squared(x.astype(accumulator_for(x.dtype), copy=False))
        return np.sqrt(np.sum(squares, keepdims=keepdims).astype(np.finfo(x.dtype).dtype))
    if is_euclidean or not is_matrix:
        return _of_vectors(x, 2 if is_euclidean else ord, axes, keepdims)
    if ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        norms = _of_vectors(values, 1 if ord == "nuc" else ord * np.inf, (-1,), False)
        return np.expand_dims(norms, axes) if keepdims else norms
    sums = np.sum(abs(x), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return _of_vectors(sums, ord * np.inf, axes, keepdims)


@composite(np.linalg.vector_norm)
def _vector_norm(
    function: Function, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    np.linalg.vector_norm(miniature(x), axis=axis, keepdims=keepdims, ord=ord)
    return _of_vectors(_inexact(x), 2 if ord is None else ord, _axes(x, axis), keepdims)


@composite(np.linalg.matrix_norm)
def _matrix_norm(function: Function, x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims)


def _of_vectors(x: Any, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    if ord == 2:
        return np.sqrt(np.sum(squared(x), axes, keepdims=keepdims))
    if ord == -np.inf:
        return np.min(abs(x), axes, keepdims=keepdims)
    if ord == 1 or (ord > 0 and not x.size):
        return np.sum(abs(x), axes, keepdims=keepdims)
    if ord == np.inf:
        return np.max(abs(x), axes, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axes, np.finfo(x.dtype).dtype, keepdims=keepdims)
    return np.sum(abs(x) ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    return axes_of(x.ndim, axis if axis is None or isinstance(axis, tuple) else int(axis))


def _inexact(x: Any) -> Any:
    return x if x.dtype.kind in "fc" else x.astype(float)
