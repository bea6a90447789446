"""The derivative of a `shard_map` is a step of the same kind, which differentiates on each rank.

Ranks keep nothing but arrays between steps, so that step calls the function again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from autograd.extend import defjvp_argnums, defvjp_argnums, primitive
from autograd.tracer import getval, isbox

from parallel_device import collectives
from parallel_device._base import nests
from parallel_device._driver.distributed import Distributed
from parallel_device._driver.engine import Engine
from parallel_device._gradients.bundles import item, items
from parallel_device._gradients.dtypes import is_inexact
from parallel_device._gradients.whole.spaces import tiled_as
from parallel_device._rank.commands import Run
from parallel_device._sharding.array import ShardedArray, tiled_of
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.errors import InvalidArgumentError


class Differentiators(NamedTuple):
    """The functions of `tracing.py`, which lies above this file."""

    reverse: Callable[..., Any]
    forward: Callable[..., Any]


class _OnBlocks:
    """A function from a rank's blocks to a list of blocks."""

    def __init__(self, fn: Any, modes: Differentiators) -> None:
        self.fn, self.modes = fn, modes
        self.__module__ = getattr(fn, "__module__", None) or __name__  # It decides how fn travels.


class _UsersFunction(_OnBlocks):
    def __init__(self, fn: Any, modes: Differentiators, structure: nests.Structure) -> None:
        super().__init__(fn, modes)
        self._structure = structure

    def __call__(self, *blocks: Any) -> list[Any]:
        args, kwargs = self._structure.unflatten(blocks)
        return nests.flatten(self.fn(*args, **kwargs))[0]


class _Derivative(_OnBlocks):
    """A derivative of `fn`. It takes the inputs of `fn`, then its outputs, then derivatives."""

    def __init__(self, of: _Map, chosen: Sequence[int], outputs: dict[int, Tiling]) -> None:
        super().__init__(of.step, of.step.modes)
        self.inputs, self.chosen, self.outputs = of.tilings, chosen, outputs

    def __call__(self, *blocks: Any) -> list[Any]:
        count, end = len(self.inputs), len(self.inputs) + len(self.outputs)

        def again(chosen: Any) -> list[Any]:
            given = dict(zip(self.chosen, chosen, strict=True))
            results = self.fn(*(given.get(at, x) for at, x in enumerate(blocks[:count])))
            results = [results[at] for at in self.outputs]
            for result, before in zip(results, blocks[count:end], strict=True):
                _check_same(getval(result), getval(before))
            return results

        return self.differentiate(again, [blocks[at] for at in self.chosen], list(blocks[end:]))

    def differentiate(self, fn: Any, primals: list[Any], gs: list[Any]) -> list[Any]:
        raise NotImplementedError


class _Pullback(_Derivative):
    def differentiate(self, fn: Any, primals: list[Any], gs: list[Any]) -> list[Any]:
        def paired(chosen: Any) -> Any:
            """Summed over the ranks, it counts each element of the whole outputs once."""
            terms = zip(fn(chosen), gs, self.outputs.values(), strict=True)
            return sum(anp.real(anp.sum(y * g)) / t.count(t.unused) for y, g, t in terms)

        *_, gradients = self.modes.reverse(paired, primals)
        return list(map(_sum_over_copies, gradients, (self.inputs[at] for at in self.chosen)))


class _Pushforward(_Derivative):
    def differentiate(self, fn: Any, primals: list[Any], gs: list[Any]) -> list[Any]:
        values, changes = self.modes.forward(fn, primals, gs)
        return [anp.astype(g, y.dtype) for g, y in zip(changes, values, strict=True)]


def _sum_over_copies(g: Any, tiling: Any) -> Any:
    return collectives.all_reduce(g, group=tiling.group(tiling.unused)) if tiling.unused else g


def _check_same(result: Any, before: Any) -> None:
    if type(before) is np.ndarray and not np.array_equal(result, before, equal_nan=True):
        tolerance = 1e-3 * np.abs(before).max()
        if not np.allclose(result, before, atol=tolerance, equal_nan=True):
            raise InvalidArgumentError(
                "To differentiate shard_map, its function is called again, but it gave another "
                "result. Pass in its random numbers or their seed, and whatever else changes."
            )


@dataclass
class _Map:
    """A step, and the tiling of each argument that is an array."""

    engine: Engine
    step: Any
    tilings: list[Tiling | None]

    def run(self, leaves: Sequence[Any], results: Sequence[Any]) -> list[ShardedArray]:
        pairs = zip(leaves, self.tilings, strict=True)
        blocks = tuple(x if t is None else tiled_as(x, self.engine, t).tensor for x, t in pairs)
        tensors = self.engine.run(Run("derivative of shard_map", self.step, blocks))
        return [ShardedArray(Tiled(*pair)) for pair in zip(tensors, results, strict=True)]


@primitive  # type: ignore[untyped-decorator]
def _mapped(of: _Map, run: Callable[[Any], Any], *leaves: Any) -> tuple[Any, ...]:
    return tuple(run(leaves))


def _derive(
    of: _Map, step: _Derivative, ans: Any, leaves: Any, gs: Any, given: Any, results: Any
) -> list[Any]:
    """Run a derivative's step, in the trace. `given` tiles `gs`, and `results` the outputs."""
    derived = _Map(of.engine, step, [*of.tilings, *step.outputs.values(), *given])
    before = [getval(ans)[at] for at in step.outputs]
    return items(_mapped(derived, lambda xs: derived.run(xs, results), *leaves, *before, *gs))


def _mapped_vjp(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Any:
    (of, _, *leaves), chosen = args, [number - 2 for number in argnums]

    def backward(g: Any) -> list[Any]:
        outputs = {at: tiled_of(getval(ans)[at]).tiling for at in sorted(g)}
        gs, results = [g[at] for at in outputs], [of.tilings[at] for at in chosen]
        step = _Pullback(of, chosen, outputs)
        return _derive(of, step, ans, leaves, gs, outputs.values(), results)

    return backward


def _mapped_jvp(argnums: Any, gs: Any, ans: Any, args: Any, kwargs: Any) -> Any:
    (of, _, *leaves), chosen = args, [number - 2 for number in argnums]
    outputs = {at: tiled_of(y).tiling for at, y in enumerate(getval(ans)) if is_inexact(y)}
    step, given = _Pushforward(of, chosen, outputs), [of.tilings[at] for at in chosen]
    changes = _derive(of, step, ans, leaves, gs, given, list(outputs.values()))
    return dict(zip(outputs, changes, strict=True))


defvjp_argnums(_mapped, _mapped_vjp)
defjvp_argnums(_mapped, _mapped_jvp)


def shard_map(
    mapped: Any, fn: Any, args: Any, kwargs: Any, tilers: Any, modes: Differentiators
) -> Any:
    """Call `mapped`, the `shard_map` of `fn`, on traced arguments."""
    leaves, structure = nests.flatten((args, kwargs))
    args, kwargs = structure.unflatten(map(getval, leaves))
    outputs, result = nests.flatten(mapped(*args, **kwargs))
    if not outputs:
        return result.unflatten(outputs)
    engine = tiled_of(outputs[0]).engine

    def tiling(leaf: Any, tiler: Any) -> Any:
        """What is given by keyword has no tiler, and goes to every rank."""
        if tiler and isinstance(value := getval(leaf), Distributed | np.ndarray):
            return tiler(engine.layout, np.shape(value))
        is_array = isbox(leaf) or isinstance(leaf, Distributed)
        return Tiling.of(engine.layout, np.shape(getval(leaf)), None) if is_array else None

    tilings = [tiling(*pair) for pair in itertools.zip_longest(leaves, nests.flatten(tilers)[0])]
    of = _Map(engine, _UsersFunction(fn, modes, structure), tilings)
    traced = _mapped(of, lambda _: outputs, *leaves)
    return result.unflatten(
        item(traced, at) if is_inexact(y) else y for at, y in enumerate(outputs)
    )
