"""Where a call of one of our functions arrives if it involves a named device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Hosted
from parallel_device._base.traced import tracing
from parallel_device._driver.device import ParallelDevice
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._functions.registry import entry_for, entry_of
from parallel_device._functions.table import describe
from parallel_device._host.ops import Pending
from parallel_device._rank.handles import records_in
from parallel_device._sharding.array import ShardedArray, ShardedTemplate, shard, tiled_of
from parallel_device._sharding.placement import Placement, default_placement, using_placement
from parallel_device._sharding.tiling import Spec, Tiling
from parallel_device.numpy import _array, _bound, _files  # noqa: F401  They register themselves.
from parallel_device.numpy._calls import apply, as_ours, placement_among
from parallel_device.numpy._calls import call_in_step as call_in_step
from parallel_device.numpy._conversion import move_to
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._grids import grid as grid
from parallel_device.numpy._grids import join as join
from parallel_device.numpy._in_driver import call_in_driver
from parallel_device.numpy._placing import (
    Bound,
    from_tiled,
    is_split,
    open_placement,
    placement_of,
    tape_of,
)
from parallel_device.numpy._scalars import for_caller, placement_for_caller, standard_packages
from parallel_device.numpy.random._distributions import sample as sample
from parallel_device.numpy.random._orderings import ORDERINGS as ORDERINGS

Call = Callable[..., Any]


def involves_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_host = False
    for leaf in nests.flatten_arguments(args, kwargs)[0]:
        if isinstance(leaf, (Operand, Bound, ParallelDevice)):
            return True
        has_host |= isinstance(leaf, (Hosted, Pending))
    if tracing.under_way and tracing.tracer.sees(args, kwargs):
        return True
    return not has_host and (default_placement().is_named or placement_for_caller() is not None)


def call(
    wrapper: Call,
    function: Function,
    own: Call | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Make a call of `wrapper`, which stands for `function`, and may have its `own` code."""
    if tracing.under_way and tracing.tracer.sees(args, kwargs):
        return tracing.tracer.call(function.call, args, kwargs, ndarrays=True)
    if standard_packages and (asked := placement_for_caller()) is not None:
        with using_placement(asked):
            return for_caller(call(wrapper, function, own, args, kwargs), *args, depth=3)
    args = tuple([x.array() if type(x) is Pending else x for x in args])
    if kwargs and "device" in kwargs and not _is_cpu(device := kwargs.pop("device")):
        if (placement := Placement.for_argument(device)).is_named:
            placement.engine  # noqa: B018  It must be a usable device.
        with using_placement(placement):
            result = nests.map_leaves(lambda x: move_to(x, placement), wrapper(*args, **kwargs))
    else:
        try:
            result = _create_or_apply(function, own, args, kwargs)
        except ValueError as error:
            # NumPy refuses a container whose `__array__` gives a split array, before any work.
            if "__array__ method not producing" not in str(error):
                raise
            unpacked = nests.map_leaves(_contents_of, (args, kwargs))
            result = _create_or_apply(function, own, *unpacked)
    return for_caller(result, *args, depth=3) if standard_packages else result


def call_gathering(fn: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call NumPy's code on real arrays. Its results stay in the driver, as they may be views."""
    args, kwargs = nests.map_leaves(as_ours, (args, kwargs))
    function, leaves = describe(fn), nests.flatten_arguments(args, kwargs)[0]
    if entry_of(function).handler and any(map(is_split, leaves)):
        return apply(function, args, kwargs)
    return call_in_driver(function, args, kwargs, leaves, placement_among(leaves), may_split=False)


def with_leaves_gathered(nest: Any) -> Any:
    return nests.map_leaves(gathered, nest)


def finish(nest: Any) -> None:
    """Wait for the work behind the arrays and tensors in `nest`."""
    leaves: list[Any] = nests.leaves_of(nest)
    for x in filter(is_split, leaves):
        with (tape := tape_of(x)).lock:
            tape.finish(x._memory.buffer())
    tensors = [tiled_of(x).tensor if isinstance(x, ShardedArray) else x for x in leaves]
    for record in records_in(tensors):
        record.wait()


def default_device() -> ParallelDevice:
    return default_placement().device


def device_of(x: Hosted) -> ParallelDevice:
    return placement_of(x).device


def open_placement_of(x: Hosted) -> Placement:
    return open_placement(placement_of(x))


def replicate(x: Hosted) -> ShardedArray:
    return shard(x, open_placement_of(x).device, None)


def reshard(x: Hosted, spec: Spec) -> Any:
    placement = open_placement_of(x)
    placement = placement if placement.is_named else Placement.on(placement.device)
    return from_tiled(tiled_of(shard(x, placement.device, spec)), placement)


def to_device(x: Any, device: Any, stream: Any) -> Any:
    if isinstance(device, ParallelDevice):
        return move_to(x, Placement.for_argument(device))
    return np.ndarray.to_device(x, device, stream=stream)


def replicated_template(x: Any, engine: Any) -> ShardedTemplate:
    return ShardedTemplate(Tiling.of(engine.layout, x.shape, None))


def _create_or_apply(function: Function, own: Call | None, args: Any, kwargs: Any) -> Any:
    if (own := own or entry_for(function, args, kwargs).creator) is not None:
        return own(*args, **kwargs)
    is_where = function.call is np.where
    return apply(describe(np.where, len(args)) if is_where else function, args, kwargs)


def _contents_of(leaf: Any) -> Any:
    is_container = hasattr(type(leaf), "__array__") and not isinstance(leaf, Operand)
    return contents if is_container and is_split(contents := leaf.__array__()) else leaf


def _is_cpu(device: Any) -> bool:
    return device is None or (isinstance(device, str) and device == "cpu")
