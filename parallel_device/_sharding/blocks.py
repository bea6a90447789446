"""What the rules are made of: calls on each rank's block of an array."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType, as_array
from parallel_device._driver import eager
from parallel_device._functions.description import Function
from parallel_device._functions.table import describe
from parallel_device._rank.commands import Compute, Run
from parallel_device._sharding.layouts import LARGE_ELEMENTS as LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled, run_or_record, tensor_of
from parallel_device._sharding.tiling import Axes, Tiling


def locally(fn: Function | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An eager op on each array's block."""
    function = fn if isinstance(fn, Function) else describe(fn)
    return eager.apply_unchecked(function, *nests.map_leaves(tensor_of, (args, kwargs)))


def blockwise(
    fn: Function | Callable[..., Any],
    args: Sequence[Any],
    tiling: Tiling,
    dtype: DType | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    each: Sequence[Any] | None = None,
    is_fresh: bool = False,
) -> Tiled:
    """The array whose blocks are `fn` of the arguments' blocks, and of each rank's item of `each`.

    It can be deferred if its `dtype` is given. See `run_or_record`.
    """
    name, call = (fn.name, fn.call) if isinstance(fn, Function) else (fn.__name__, fn)
    command = Compute(
        name, call if each is None else _BlockFirst(call), tuple(args), kwargs or {}, each
    )
    return run_or_record(command, tiling, dtype, is_fresh)


def collectively(
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    tiling: Tiling,
    dtype: DType | None = None,
) -> Tiled:
    """As `blockwise`, for an `fn` that calls collectives."""
    return run_or_record(Run(name, fn, tuple(args)), tiling, dtype)


def dtype_from(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> DType | None:
    """That of a call on numbers, found on one element of each array. Otherwise None."""

    def sample(leaf: Any) -> Any:
        is_array = isinstance(leaf, Tiled | np.ndarray)
        return np.ones((1,) * leaf.ndim, leaf.dtype) if is_array else leaf

    arrays = [
        x for x in nests.flatten_arguments(args, kwargs)[0] if isinstance(x, Tiled | np.ndarray)
    ]
    is_deferred = any(getattr(x, "tape", None) for x in arrays)
    if not is_deferred or any(x.dtype.kind not in "biufc" for x in arrays):
        return None
    args, kwargs = nests.map_leaves(sample, (args, kwargs))
    with np.errstate(all="ignore"):
        result = fn(*args, **kwargs)
    return result.dtype if hasattr(result, "dtype") and result.dtype.kind in "biufc" else None


def each_with_its_own(
    name: str, fn: Callable[[Array, Any], Any], x: Tiled, arguments: Sequence[Any]
) -> Any:
    """`fn(block, arguments[rank])` on each rank."""
    return x.engine.run(Compute(name, _BlockFirst(fn), (x.tensor,), per_rank=arguments))


def on_ranks(name: str, fn: Callable[..., Any], x: Tiled, *args: Any) -> Any:
    """One step, in which `fn` gets each array's block, and may call collectives."""
    return x.engine.run(Run(name, fn, nests.map_leaves(tensor_of, (x, *args))))


def as_operand(value: Any) -> Any:
    """A list as an array. Python's own scalars stay, since NumPy treats them specially."""
    if not isinstance(value, list | tuple | range | collections.deque):
        return value
    if any(isinstance(leaf, Tiled) for leaf in nests.leaves_of(value)):
        return np.stack(list(map(as_operand, value)))
    return as_array(value)


def as_strong_operand(value: Any) -> Any:
    """For functions that make an array even of a Python scalar."""
    value = as_operand(value)
    return value if isinstance(value, Tiled) else as_array(value)


def with_one_axis(x: Any, axis: int | None) -> tuple[Any, int]:
    """As many NumPy functions read `axis`: None means the flattened array."""
    return (np.ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, np.ndim(x)))


class _BlockFirst:
    def __init__(self, fn: Callable[[Array, Any], Any]) -> None:
        self._fn = fn

    def __call__(self, argument: Any, block: Array) -> Any:
        return self._fn(block, argument)


def is_lopsided(x: Tiled, length: int, names: Axes) -> bool:
    """Whether splitting an axis of this length would leave `x`, if large, with half the ranks."""
    return x.size >= LARGE_ELEMENTS and 2 * length <= x.tiling.count(names)
