"""Calling a function on each rank's blocks of some arrays. The rules are made of these calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType
from parallel_device._driver import eager
from parallel_device._functions.description import Function
from parallel_device._functions.table import describe
from parallel_device._rank.commands import Compute, Run
from parallel_device._sharding.tiled import Tiled, run_or_record, tensor_of
from parallel_device._sharding.tiling import Tiling


def locally(fn: Function | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` on each rank's blocks now, and give the tensors that it makes."""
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
    """The dtype of a call's result, or None unless it is a call on numbers that can be deferred."""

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


def locally_per_rank(
    name: str, fn: Callable[[Array, Any], Any], x: Tiled, arguments: Sequence[Any]
) -> Any:
    """As `locally`, for `fn(block, arguments[rank])`."""
    return x.engine.run(Compute(name, _BlockFirst(fn), (x.tensor,), per_rank=arguments))


def on_ranks(name: str, fn: Callable[..., Any], x: Tiled, *args: Any) -> Any:
    """One step, in which `fn` gets each array's block, and may call collectives."""
    return x.engine.run(Run(name, fn, nests.map_leaves(tensor_of, (x, *args))))


class _BlockFirst:
    def __init__(self, fn: Callable[[Array, Any], Any]) -> None:
        self._fn = fn

    def __call__(self, argument: Any, block: Array) -> Any:
        return self._fn(block, argument)
