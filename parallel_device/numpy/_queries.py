"""Questions about an array that need none of its values, or only those that are printed."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import meta_array
from parallel_device._base.edges import printable
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import handler
from parallel_device.numpy._orders import layout_stand_in
from parallel_device.numpy._placing import is_split


@handler(Family.SHAPE_QUERY, Family.DTYPE_QUERY, np.size, np.min_scalar_type, np.isfortran)
@handler(np.diag_indices_from)
def _about(function: Function, *args: Any, **kwargs: Any) -> Any:
    def stand_in(leaf: Any) -> Any:
        if not is_split(leaf):
            return leaf
        if function.canonical is np.isfortran:
            return layout_stand_in(leaf)
        return meta_array(leaf.shape, leaf.dtype)

    args, kwargs = nests.map_leaves(stand_in, (args, kwargs))
    return function.call(*args, **kwargs)


@handler(np.array2string, np.array_repr, np.array_str)
def _text(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    options = {name: kwargs[name] for name in ("threshold", "edgeitems") if name in kwargs}
    with np.printoptions(**options):
        return function.call(edges_of(x), *args, **kwargs)


@handler(np.shares_memory, np.may_share_memory)
def _share_memory(function: Function, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
    if function.canonical is np.may_share_memory and (_may_show(a, b) or _may_show(b, a)):
        return True
    if not (is_split(a) and is_split(b) and a._memory.is_shared_with(b._memory)):
        return False
    if not (a.size and b.size):
        return False
    return bool(function.call(_at_its_addresses(a), _at_its_addresses(b), *args, **kwargs))


def edges_of(x: Any) -> Any:
    return printable(x.shape, lambda index: x[(*index, ...)].numpy())


def _may_show(copy: Any, x: Any) -> bool:
    """Whether it may be `numpy.asarray(x)`, which its holder must copy before writing."""
    is_read_only = type(copy) is np.ndarray and not copy.flags.writeable
    return is_read_only and is_split(x) and copy.shape == x.shape


def _at_its_addresses(x: Any) -> Any:
    """An array that lies where `x` would within its owner, for NumPy to judge. It is never read."""
    offset, shape, strides = x._memory.addresses.through(x._view)
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{x.itemsize}", "version": 3}
    interface["data"] = 1 + offset, True  # NumPy takes an address of 0 for none.
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
