"""Where the derivative of an array lives: where the array does.

autograd's own vector spaces make their zeros on the host, and add to them in place.
"""

from __future__ import annotations

import functools
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import VSpace, defjvp, defvjp, primitive, vspace
from autograd.tracer import getval

import parallel_device.numpy as pnp
from parallel_device._base.arrays import Hosted, host_value_of
from parallel_device._base.boxes import shape_of
from parallel_device._driver.distributed import Distributed, WholeArray
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import Compute
from parallel_device._sharding.array import ShardedArray, tiled_of
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Tiling
from parallel_device.numpy._array import SplitArray
from parallel_device.numpy._calls import as_ours, placement_among
from parallel_device.numpy._placing import (
    OURS,
    as_host_array,
    copied,
    from_tiled,
    is_split,
    snapshot,
)


class HostSpace(VSpace):  # type: ignore[misc]
    """The vector space of a plain array or a scalar. It does not keep the array alive."""

    def __init__(self, value: Any) -> None:
        self.shape, self.dtype = np.shape(value), np.result_type(value)
        self.iscomplex = self.dtype.kind == "c"

    def zeros(self) -> Any:
        return np.zeros(self.shape, self.dtype)

    def ones(self) -> Any:
        return self.zeros() + self.dtype.type(1)

    def holds(self, x: Any) -> bool:
        """Whether `x` is already the kind of array that this space has."""
        return not isinstance(x, WholeArray)

    def take(self, x: Any) -> Any:
        """Convert an array of this shape to the kind that this space has."""
        return on_driver(x)

    def _mut_add(self, x: Any, y: Any) -> Any:
        return x + y


class _OurArraySpace(HostSpace):
    """The space of an array of `parallel_device.numpy`, whether it is split or not."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.placement = placement_among([value])

    def zeros(self) -> Any:
        return pnp.zeros_like(
            as_host_array(np.empty(0, self.dtype), self.placement), shape=self.shape
        )

    def holds(self, x: Any) -> bool:
        return isinstance(x, (*OURS, np.generic))

    def take(self, x: Any) -> Any:
        if isinstance(x, ShardedArray):
            return as_ours(x)
        return x if isinstance(x, OURS) else copied(np.asarray(x), self.placement)


class _ShardedSpace(HostSpace):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.engine, self.tiling = tiled_of(value).engine, tiled_of(value).tiling

    def zeros(self) -> Any:
        make = functools.partial(np.zeros, dtype=self.dtype)
        shapes = list(map(shape_of, self.tiling.boxes()))
        blocks = self.engine.run(Compute("zeros", make, (), per_rank=shapes))
        return ShardedArray(Tiled(blocks, self.tiling))

    def holds(self, x: Any) -> bool:
        return isinstance(x, ShardedArray)

    def take(self, x: Any) -> Any:
        return ShardedArray(tiled_as(x, self.engine, self.tiling))


class _SameBlocksSpace(_OurArraySpace):
    """The space of a split array's very tiling. Asking for that finishes its deferred work."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.tiling = snapshot(value, may_be_kept=False).tiling

    def take(self, x: Any) -> Any:
        return from_tiled(tiled_as(x, self.placement.engine, self.tiling), self.placement)


class _SmallArraySpace(_OurArraySpace):
    def take(self, x: Any) -> Any:
        return as_host_array(np.array(on_driver(x)), self.placement)


def _space_of_array(value: Any, numpys: Any = VSpace.mappings[np.ndarray]) -> Any:
    return _OurArraySpace(value) if isinstance(value, Hosted) else numpys(value)


# As a key, the class of our host arrays is the same as NumPy's.
VSpace.register(np.ndarray, _space_of_array)
_OurArraySpace.register(SplitArray)
_ShardedSpace.register(ShardedArray)


def is_ours(value: Any) -> bool:
    """Whether it is one of our whole arrays, or a trace of one."""
    return isinstance(getval(value), WholeArray)


def space_of(value: Any) -> Any:
    return vspace(value) if is_ours(value) else HostSpace(getval(value))


def on_driver(x: Any) -> Any:
    return x.numpy() if isinstance(x, Distributed) else host_value_of(x)


def tiled_as(x: Any, engine: Engine, tiling: Tiling) -> Tiled:
    x = host_value_of(x)
    return conform(engine, tiled_of(x) if isinstance(x, Distributed) else np.asarray(x), tiling)


@primitive  # type: ignore[untyped-decorator]
def relocate(x: Any, convert: Any) -> Any:
    """Apply `convert`, which changes where the values are and nothing else, within the trace."""
    return convert(x)


def _relocate_vjp(ans: Any, x: Any, convert: Any) -> Any:
    take = space_of(x).take
    return lambda g: relocate(g, take)


defvjp(relocate, _relocate_vjp)
defjvp(relocate, lambda g, ans, x, convert: relocate(g, space_of(ans).take))


def fit_to_space(g: Any, space: HostSpace) -> Any:
    """Make a derivative a member of `space`, to whose shape it broadcasts."""
    if anp.iscomplexobj(g) and not space.iscomplex:
        g = anp.real(g)
    if anp.shape(g) != space.shape:
        g = space.zeros() + g
    return g if space.holds(getval(g)) else relocate(g, space.take)


def lay_out_like(g: Any, like: Any) -> Any:
    """Give a derivative the kind and the blocks of `like`, in memory that no other shares."""
    like = getval(like)
    if isinstance(like, ShardedArray):
        return relocate(g, _ShardedSpace(like).take)
    return relocate(g, (_SameBlocksSpace if is_split(like) else _SmallArraySpace)(like).take)
