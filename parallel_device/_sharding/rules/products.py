"""Products of vectors and chains of matrices, made of `matmul` and elementwise ops."""

import operator
from typing import Any

import numpy as np

from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, conjugated, miniature
from parallel_device.errors import InvalidArgumentError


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


@composite(np.matvec, np.vecmat)
def _matrix_and_vector(function: Function, x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    x1, x2 = arrayed(x1), arrayed(x2)
    function.canonical(miniature(x1), miniature(x2))  # Checks the numbers of axes.
    if function.canonical is np.vecmat:
        return np.matmul(conjugated(x1)[..., None, :], x2, dtype=dtype)[..., 0, :]
    return np.matmul(x1, x2[..., None], dtype=dtype)[..., 0]


@composite(np.linalg.outer)
def _outer_of_vectors(function: Function, x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise InvalidArgumentError("Input arrays must be one-dimensional for linalg.outer.")
    return np.outer(x1, x2)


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
