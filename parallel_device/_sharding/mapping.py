"""`shard_map`: a per-rank function, wrapped to take and return sharded arrays."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Simulated, as_array, host_value_of
from parallel_device._base.traced import tracing
from parallel_device._driver.distributed import Distributed, WholeArray, placement_of
from parallel_device._driver.engine import Engine, engine_of
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._functions.operand import Operand
from parallel_device._rank.commands import UsersRun
from parallel_device._rank.context import current
from parallel_device._sharding.array import ShardedArray, tiled_of
from parallel_device._sharding.tiled import assemble, conform
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives._copies import check_copies
from parallel_device.errors import InvalidArgumentError
from parallel_device.variables import Variable
from parallel_device.variables._variable import variable_record


def shard_map(fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Wrap `fn`, which works on one rank's blocks and may call collectives.

    `in_specs` has a spec for each argument, and `out_specs` says how the results' blocks fit
    together. One spec may stand for a whole nest. An output that its spec declares replicated must
    be the same on those ranks. A keyword argument that has no spec goes to every rank whole.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"shard_map needs a function, but got {fn!r}.")

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
        args, kwargs = _with_specified_by_position(fn, args, kwargs, specs)
        if len(args) == 1 and isinstance(specs, dict):
            specs = (specs,)
        if tracing.under_way and tracing.tracer.sees(args, kwargs):
            tilers = _map_with_specs(_tiler, args, specs, "in_specs")
            return tracing.tracer.shard_map(mapped, fn, args, kwargs, tilers)
        arrays = [x for x in nests.leaves_of(args) if isinstance(x, WholeArray | Variable)]
        if not arrays:
            raise InvalidArgumentError("shard_map needs a ShardedArray among the arguments.")
        first = next((x for x in arrays if host_value_of(x) is x), arrays[0])
        engine = engine_of(first.handle) if isinstance(first, Variable) else placement_of(first)
        blocks = _map_with_specs(functools.partial(_as_block, engine), args, specs, "in_specs")
        kwargs = nests.map_leaves(functools.partial(_as_whole, engine), kwargs)
        command = UsersRun(
            getattr(fn, "__name__", "shard_map"), _Checked(fn, out_specs), blocks, kwargs
        )
        return _map_with_specs(_as_sharded, engine.run(command), out_specs, "out_specs")

    return mapped


class _Checked:
    def __init__(self, fn: Callable[..., Any], out_specs: Any) -> None:
        self._fn = fn
        self._out_specs = out_specs
        self.__module__ = getattr(fn, "__module__", None) or __name__  # It decides how fn travels.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self._fn(*args, **kwargs)
        return _map_with_specs(_check_output, results, self._out_specs, "out_specs")


def _with_specified_by_position(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], specs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, if it gives by keyword an argument for which there is a spec."""
    # One spec stands for all that is given by position, or else for the first argument.
    wanted = len(specs) if isinstance(specs, tuple) else len(args) or 1
    if kwargs and len(args) < wanted:
        with contextlib.suppress(TypeError, ValueError):  # The call itself will say what is wrong.
            bound = inspect.signature(fn).bind(*args, **kwargs)
            names = list(bound.arguments)[len(args) : min(wanted, len(bound.args))]
            return bound.args[:wanted], {k: v for k, v in kwargs.items() if k not in names}
    return args, kwargs


def _as_whole(engine: Engine, value: Any) -> Any:
    return _as_block(engine, value, None) if isinstance(value, Distributed) else value


def _check_output(value: Any, spec: Any) -> Any:
    block = as_array(current("shard_map").component.adapt(value))
    tiling = Tiling.of(current("shard_map").layout, block.shape, spec)
    if tiling.unused:
        check_copies(block, tiling.group(tiling.unused), "An output of shard_map")
    return block


def _tiler(value: Any, spec: Any) -> Callable[..., Tiling]:
    return functools.partial(Tiling.of, spec=spec)


def _as_block(engine: Engine, value: Any, spec: Any) -> Any:
    if isinstance(value, Variable):
        # It goes as itself, so that the function can assign to it.
        shape: Any = value.shape
        template: Any = variable_record(value).template
        own = template.tiling if template else Tiling.of(engine.layout, shape, None)
        if own.axes != Tiling.of(engine.layout, own.shape, spec).axes:
            raise InvalidArgumentError(
                f"A variable sharded as {own.spec} cannot be passed as {spec}. Pass its read()."
            )
        return value
    value = host_value_of(value)
    if isinstance(value, Distributed | np.ndarray | Simulated):
        array = tiled_of(value)
        return conform(engine, array, Tiling.of(engine.layout, array.shape, spec)).tensor
    if isinstance(value, Operand) or (spec is not None and np.ndim(value)):
        raise InvalidArgumentError(f"shard_map cannot shard a {type(value).__name__}.")
    return value


def _as_sharded(tensor: ParallelTensor, spec: Any) -> ShardedArray:
    return ShardedArray(assemble(tensor, spec))


def _map_with_specs(function: Callable[[Any, Any], Any], nest: Any, specs: Any, name: str) -> Any:
    def inside(value: Any, spec: Any) -> Any:
        return _map_with_specs(function, value, spec, name)

    if isinstance(specs, dict) and isinstance(nest, dict) and specs.keys() == nest.keys():
        return {key: inside(value, specs[key]) for key, value in nest.items()}
    is_sequence = isinstance(specs, list | tuple) and isinstance(nest, list | tuple)
    if is_sequence and len(specs) == len(nest):
        items = map(inside, nest, specs)
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(specs, dict | list | tuple):
        raise InvalidArgumentError(
            f"{name} {specs!r} does not match {nests.outline(nests.flatten(nest)[1])}."
        )
    return nests.map_leaves(lambda leaf: function(leaf, specs), nest)
