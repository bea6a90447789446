"""Helpers for composite rules. They take any kind of array, and only call NumPy on it."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape, along, meta_array
from parallel_device._functions.operand import Operand
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import LARGE_ELEMENTS


def arrayed(value: Any) -> Any:
    """`np.asarray`, except that what is on a device stays there."""
    if isinstance(value, Operand):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, Operand) for leaf in nests.leaves_of(value)
    ):
        return np.stack(list(map(arrayed, value)))
    return np.asarray(value)


def small_argument(value: Any, what: str) -> Array:
    """A small argument, such as a few positions, on which a result's shape depends."""
    if isinstance(value, Operand) and np.size(value) > LARGE_ELEMENTS:
        unimplemented(f"{what} in a large array")
    return np.asarray(value)


def miniature(x: Any, length: int = 1) -> Array:
    """A tiny array like `x`, on which NumPy can check the other arguments and work out dtypes."""
    return np.ones([min(n, length) for n in x.shape], x.dtype)


def part(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[along(axis, slice(start, stop))]


def stretched(x: Any, shape: tuple[int, ...], axis: int, length: int) -> Any:
    """`x` broadcast to `shape`, but with that length along `axis`."""
    return np.broadcast_to(x, (*shape[:axis], length, *shape[axis + 1 :]))


def with_ndim(x: Any, ndim: int) -> Any:
    return x[(None,) * (ndim - x.ndim)] if ndim > x.ndim else x


def without_extra_axes(value: Any, shape: Shape) -> Any:
    """A value to assign to that shape. NumPy lets it have more axes, if they are of length 1."""
    if value.shape != shape:
        extra = max(value.ndim - len(shape), 0)
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        if set(value.shape[:extra]) - {1} or any(have not in (1, want) for have, want in pairs):
            raise ValueError(
                f"could not broadcast input array from shape {value.shape} into shape {shape}"
            )
        value = value[(0,) * extra + (...,)] if extra else value
    return value


def conjugated(x: Any) -> Any:
    return np.conj(x) if x.dtype.kind == "c" else x


def as_mask(where: Any, x: Any) -> Any:
    """Check the `where=` of a reduction over `x`. NumPy casts a list to bool, but not an array."""
    mask = arrayed(where)
    np.broadcast_to(meta_array(mask.shape), x.shape)
    if hasattr(where, "dtype") and mask.ndim and mask.dtype != bool:
        raise TypeError(f"where= needs booleans, but got {mask.dtype}.")
    return mask.astype(bool, copy=False)


def with_one_axis(x: Any, axis: int | None) -> tuple[Any, int]:
    """The array and the axis to work along. None means the flattened array."""
    return (np.ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, np.ndim(x)))


def squared(x: Any) -> Any:
    """The square of each magnitude."""
    return np.real(x * np.conj(x)) if x.dtype.kind == "c" else x * x
