"""Shuffling and choosing on a named device. NumPy draws indices, and the ranks move the rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base import arrays
from parallel_device._sharding.array import ShardedArray
from parallel_device._sharding.placement import using_placement
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import is_split
from parallel_device.numpy.random._distributions import as_parameter, draw_in_driver


def permutation(parent: Any, x: Any, **axis: Any) -> Any:
    if isinstance(x, ShardedArray) and not x.ndim:  # It stands for one of NumPy's scalars.
        x = x.numpy()[()]
    if not is_split(x := as_parameter(x)) or not x.ndim:
        return draw_in_driver(parent, "permutation", x, **axis)
    along = normalize_axis_index(axis.get("axis", 0), x.ndim)
    with using_placement(x._placement):
        return x[arrays.along(along, draw_in_driver(parent, "permutation", x.shape[along]))]


def shuffle(parent: Any, x: Any, **axis: Any) -> None:
    if not is_split(x):
        parent.shuffle(gathered(x), **axis)
    elif not x.flags.writeable:
        raise ValueError("array is read-only")
    else:
        x[...] = permutation(parent, x, **axis)


def permuted(parent: Any, x: Any, axis: Any = None, out: Any = None) -> Any:
    if not is_split(out):
        result = draw_in_driver(parent, "permuted", as_parameter(x), axis=axis, out=out)
        return result if out is None else out
    target = np.empty_like(out.numpy())
    target.flags.writeable = out.flags.writeable
    out[...] = parent.permuted(gathered(as_parameter(x), "permuted"), axis=axis, out=target)
    return out


def choice(parent: Any, a: Any, size: Any = None, **options: Any) -> Any:
    a = as_parameter(a)
    if not is_split(a) or not a.ndim or (a.ndim > 1 and isinstance(parent, np.random.RandomState)):
        return draw_in_driver(parent, "choice", a, size, **options)
    axis = normalize_axis_index(options.pop("axis", 0), a.ndim)
    with using_placement(a._placement):
        chosen = np.take(a, draw_in_driver(parent, "choice", a.shape[axis], size, **options), axis)
        return chosen if size is None else asarray(chosen)


# These take the plain generator and the arguments by name.
ORDERINGS: dict[str, Any] = {fn.__name__: fn for fn in (choice, permutation, permuted, shuffle)}
