"""Bringing a rule's arguments into the form, and to the place, in which it needs them."""

import collections
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import as_array
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Tiling


def has_sharded(nest: Any) -> bool:
    return any(isinstance(leaf, Tiled) for leaf in nests.leaves_of(nest))


def as_operand(value: Any) -> Any:
    """Make an array of a list. Python's own scalars stay, since NumPy treats them specially."""
    if not isinstance(value, list | tuple | range | collections.deque):
        return value
    return np.stack(list(map(as_operand, value))) if has_sharded(value) else as_array(value)


def as_strong_operand(value: Any) -> Any:
    """As `as_operand`, but make an array even of a Python scalar."""
    value = as_operand(value)
    return value if isinstance(value, Tiled) else as_array(value)


def gather_options(nest: Any) -> Any:
    """Bring the driver the sharded arrays in a nest of small options, such as bins or quantiles."""
    return nests.map_leaves(lambda x: x.numpy()[()] if isinstance(x, Tiled) else x, nest)


def place_beside(value: Any, like: Tiled, axis: int | None = None) -> Tiled:
    """Put `value` on the device of `like`, split along `axis` or whole on every rank."""
    return conform(like.engine, value, Tiling.of(like.engine.layout, np.shape(value), axis))
