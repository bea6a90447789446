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


class Space(VSpace):  # type: ignore[misc]
    """That of a host array or scalar. It does not keep the array alive."""

    def __init__(self, value: Any) -> None:
        self.shape, self.dtype = np.shape(value), np.result_type(value)
        self.iscomplex = self.dtype.kind == "c"

    def zeros(self) -> Any:
        return np.zeros(self.shape, self.dtype)

    def ones(self) -> Any:
        return self.zeros() + self.dtype.type(1)

    def holds(self, x: Any) -> bool:
        return not isinstance(x, WholeArray)

    def take(self, x: Any) -> Any:
        """An array of this shape, as one of this kind."""
        return on_driver(x)

    def _mut_add(self, x: Any, y: Any) -> Any:
        return x + y


class _OfNdarray(Space):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.home = placement_among([value])

    def zeros(self) -> Any:
        return pnp.zeros_like(as_host_array(np.empty(0, self.dtype), self.home), shape=self.shape)

    def holds(self, x: Any) -> bool:
        return isinstance(x, (*OURS, np.generic))

    def take(self, x: Any) -> Any:
        if isinstance(x, ShardedArray):
            return as_ours(x)
        return x if isinstance(x, OURS) else copied(np.asarray(x), self.home)


class _OfSharded(Space):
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


class _LikeSplit(_OfNdarray):
    """It knows the array's very blocks, and asking for those finishes its deferred work."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.tiling = snapshot(value, may_be_kept=False).tiling

    def take(self, x: Any) -> Any:
        return from_tiled(tiled_as(x, self.home.engine, self.tiling), self.home)


class _LikeSmall(_OfNdarray):
    def take(self, x: Any) -> Any:
        return as_host_array(np.array(on_driver(x)), self.home)


def _space_of_array(value: Any, numpys: Any = VSpace.mappings[np.ndarray]) -> Any:
    return _OfNdarray(value) if isinstance(value, Hosted) else numpys(value)


# As a key, the class of our host arrays is the same as NumPy's.
VSpace.register(np.ndarray, _space_of_array)
_OfNdarray.register(SplitArray)
_OfSharded.register(ShardedArray)


def is_ours(value: Any) -> bool:
    return isinstance(getval(value), WholeArray)


def space_of(value: Any) -> Any:
    return vspace(value) if is_ours(value) else Space(getval(value))


def on_driver(x: Any) -> Any:
    return x.numpy() if isinstance(x, Distributed) else host_value_of(x)


def tiled_as(x: Any, engine: Engine, tiling: Tiling) -> Tiled:
    x = host_value_of(x)
    return conform(engine, tiled_of(x) if isinstance(x, Distributed) else np.asarray(x), tiling)


@primitive  # type: ignore[untyped-decorator]
def converted(x: Any, convert: Any) -> Any:
    """`convert` changes where the values are, and nothing else."""
    return convert(x)


def _converted_vjp(ans: Any, x: Any, convert: Any) -> Any:
    take = space_of(x).take
    return lambda g: converted(g, take)


defvjp(converted, _converted_vjp)
defjvp(converted, lambda g, ans, x, convert: converted(g, space_of(ans).take))


def fitted(g: Any, space: Space) -> Any:
    """A derivative as a member of `space`, to whose shape it broadcasts."""
    if anp.iscomplexobj(g) and not space.iscomplex:
        g = anp.real(g)
    if anp.shape(g) != space.shape:
        g = space.zeros() + g
    return g if space.holds(getval(g)) else converted(g, space.take)


def laid_out_like(g: Any, like: Any) -> Any:
    """As the user gets it: the same kind of array, in the same blocks, and shared with no other."""
    like = getval(like)
    if isinstance(like, ShardedArray):
        return converted(g, _OfSharded(like).take)
    return converted(g, (_LikeSplit if is_split(like) else _LikeSmall)(like).take)
