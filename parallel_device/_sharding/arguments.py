"""Bringing a rule's arguments to where it needs them, and letting NumPy check them."""

from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, meta_array
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Tiling


def any_array(value: Any) -> Any:
    """For composite rules: an array of any kind as it is, and anything else as NumPy reads it."""
    if hasattr(value, "__array_function__"):
        return value
    if any(hasattr(leaf, "__array_function__") for leaf in nests.leaves_of(value)):
        return np.stack(list(map(any_array, value)))
    return np.asarray(value)


def as_mask(where: Any, x: Any) -> Any:
    """The `where=` of a reduction over `x`. NumPy casts a list to bool, but not an array."""
    mask = any_array(where)
    np.broadcast_to(meta_array(mask.shape), x.shape)
    if hasattr(where, "dtype") and mask.ndim and mask.dtype != bool:
        raise TypeError(f"where= needs booleans, but got {mask.dtype}.")
    return mask.astype(bool, copy=False)


def on_host(value: Any) -> Any:
    """For options, such as bins or quantiles, which are small even if they are sharded."""
    return nests.map_leaves(lambda x: x.numpy()[()] if isinstance(x, Tiled) else x, value)


def placed(value: Any, like: Tiled, axis: int | None = None) -> Tiled:
    """`value` on the device of `like`, split along `axis` or whole on every rank."""
    return conform(like.engine, value, Tiling.of(like.engine.layout, np.shape(value), axis))


def stand_in(x: Any) -> Array:
    """At most one element, with the dtype and the number of axes of `x`."""
    return np.ones([min(length, 1) for length in x.shape], x.dtype)
