"""Functions that work along some axes and treat the others alike.

Those axes must be whole, so the split moves to another axis, and each rank calls NumPy.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device import _nest
from parallel_device._arrays import Array
from parallel_device._checks import axes_of
from parallel_device._functions import named_arguments, numpy_function
from parallel_device._sharding.array import ShardedArray
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.rules import is_ufunc_method, rule, unimplemented
from parallel_device._sharding.tiling import Axes

_QUANTILES = ["percentile", "quantile", "nanpercentile", "nanquantile"]
_FOURIER = [f"fft.{name}" for name in np.fft.__all__ if not name.endswith("freq")]


@rule(*_QUANTILES, *_FOURIER, "median", "nanmedian", "average", "trapezoid", "gradient", "unwrap")
@rule("argsort", "partition", "argpartition", "repeat", "delete", "packbits", "unpackbits")
@rule("apply_along_axis", "cumulative_sum", "cumulative_prod", "ufunc.accumulate")
def along_axis(name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    place = 2 if name == "apply_along_axis" else 0
    x = args[place] if len(args) > place else None
    before, after = args[:place], args[place + 1 :]
    if not isinstance(x, ShardedArray) or any(map(_is_large, [*before, *after, *kwargs.values()])):
        unimplemented(f"{name} with more than one large array")
    if is_ufunc_method(fn):
        given = {"axis": kwargs.get("axis", 0)}
    else:
        fn, given = numpy_function(name), named_arguments(name, args, kwargs)
    axis = given.get("axis", given.get("axes"))
    if axis is None and given.get("s") is not None:
        axis = range(-len(given["s"]), 0)
    axes = axes_of(x.ndim, axis)
    whole = made_whole(x, axes)
    if whole is None:
        unimplemented(f"{name} along every axis that could be split")
    call = _Call(fn, before, after, kwargs, axes, np.ndim(given["q"]) if name in _QUANTILES else 0)

    def wrap(tensor: Any) -> ShardedArray:
        splits: list[Axes] = [()] * tensor.ndim
        for old, new in call.kept_axes(whole.ndim, tensor.ndim).items():
            splits[new] = whole._tiling.axes[old]
        return whole._like(tensor, splits)

    return _nest.map_leaves(wrap, on_ranks(name, call, whole))


def made_whole(x: ShardedArray, axes: tuple[int, ...]) -> ShardedArray | None:
    """`x` with the split of `axes` moved to its longest other axis, if it has one."""
    splits, moved = x._tiling.axes, x._tiling.splitting(axes)
    if not moved:
        return x
    hosts = [axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] > 1]
    if not hosts and x._tiling.count(moved) > 1 and x.size > 1:
        return None
    for axis in axes:
        splits[axis] = ()
    if hosts:
        splits[max(hosts, key=lambda axis: x.shape[axis] / x._tiling.count(splits[axis]))] += moved
    return x._split_as(splits)


def _is_large(value: Any) -> bool:
    return isinstance(value, ShardedArray) or getattr(value, "ndim", 0) > 1


@dataclass
class _Call:
    """`fn(*before, block, *after, **kwargs)`, which works along `axes`."""

    fn: Any
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    kwargs: dict[str, Any]
    axes: tuple[int, ...]
    leading: int  # The axes that the result has in front of the input's.

    def kept_axes(self, ndim: int, result_ndim: int) -> dict[int, int]:
        """Where each untouched axis is in the result."""
        change = (result_ndim - self.leading - ndim) // len(self.axes)
        return {
            axis: self.leading + axis + change * sum(own < axis for own in self.axes)
            for axis in range(ndim)
            if axis not in self.axes
        }

    def __call__(self, block: Array) -> Any:
        empty = [a for a, length in enumerate(block.shape) if not length and a not in self.axes]
        if not empty:
            return self.fn(*self.before, block, *self.after, **self.kwargs)

        def emptied(result: Array) -> Array:
            gone = {self.kept_axes(block.ndim, result.ndim)[axis] for axis in empty}
            return result[tuple(slice(0 if a in gone else None) for a in range(result.ndim))]

        # Some functions refuse an empty block, so they get a stand-in.
        shape = [1 if axis in empty else length for axis, length in enumerate(block.shape)]
        return _nest.map_leaves(emptied, self(np.ones_like(block, shape=shape)))
