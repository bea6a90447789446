"""A large draw on the ranks, with the very numbers that NumPy would give.

Each rank draws one run of the samples. Where the generator can jump ahead they do that at once,
and otherwise in turn, each handing the generator on to the next.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.nests import Sealed
from parallel_device._host.routines.draws import can_skip, skip_draws
from parallel_device._rank.commands import RunWithNotes
from parallel_device._rank.context import current
from parallel_device._sharding.fusion.recording import check_fits_device
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.layouts import usual_tiling
from parallel_device._sharding.placement import Placement
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut, Tiling
from parallel_device.collectives import objects
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import from_tiled, is_split, snapshot, split

_draw_lock = new_reentrant_lock()  # Or two threads with one generator could draw the same numbers.
_CHUNK = 2**16  # How many samples NumPy is asked for at once.


@dataclass(frozen=True)
class Draw:
    """A call of the generator's method `name`. `arrays` broadcast to `shape`; `options` do not."""

    generator: Any
    name: str
    options: dict[str, Any]
    arrays: dict[str, Any]
    shape: Shape
    sample_shape: Shape
    dtype: DType

    @property
    def can_jump(self) -> bool:
        """Whether each sample takes a known number of bits, and the generator can skip them."""
        return self.name in ("random", "uniform") and can_skip(self.generator)


def draw_on_ranks(draw: Draw, placement: Placement) -> Any:
    """Draw a split array. The generator moves past it, unless the draw fails."""
    engine, shape, parent = placement.engine, draw.shape + draw.sample_shape, draw.generator
    check_fits_device(engine, shape, draw.dtype)
    (tape := NodeTape.of(engine)).make_room()
    usual = usual_tiling(tape.mesh, shape)
    runs = _runs_for(usual, draw.shape)
    large = {name: x for name, x in draw.arrays.items() if is_split(x) or x.size > _CHUNK}
    small = {name: gathered(x) for name, x in draw.arrays.items() if name not in large}
    parts = {name: _flatten(x, draw.shape, runs, placement).tensor for name, x in large.items()}
    with _draw_lock:
        args = Sealed([replace(draw, generator=copy.deepcopy(parent), arrays=small)]), runs, parts
        tensor, generators = engine.run(RunWithNotes(draw.name, _draw_run, args))
        _set_state(parent, next(filter(None, generators)))
    flat = Tiled(tensor, runs.with_cuts([*runs.cuts, *map(Cut.whole, draw.sample_shape)]))
    return from_tiled(flat.reshape(shape).retiled(usual), placement, is_private=True)


def _runs_for(usual: Tiling, shape: Shape) -> Tiling:
    """A tiling of the flattened samples, whose blocks are the result's own if those are runs."""
    if not shape or not (cut := usual.cuts[0]).axes:
        return usual_tiling(usual.mesh, (math.prod(shape),))
    return usual.with_cuts([Cut(cut.axes, tuple(n * math.prod(shape[1:]) for n in cut.lengths))])


def _flatten(x: Any, shape: Shape, runs: Tiling, placement: Placement) -> Tiled:
    x = x if is_split(x) else split(gathered(x), placement)
    return snapshot(np.broadcast_to(x, shape).reshape(-1), may_be_kept=False).retiled(runs)  # type: ignore[arg-type]


def _draw_run(sealed: Sealed, runs: Tiling, parts: dict[str, Array]) -> Array:
    """Draw this rank's run. The last rank also tells the driver the generator's new state."""
    [draw], context = sealed, current("A random draw")
    [(start, stop)], rank = runs.box(context.rank), context.rank
    if draw.can_jump or not rank:
        generator = copy.deepcopy(draw.generator)
        if start:
            skip_draws(generator, start, draw.dtype)
    else:
        generator = objects.recv(rank - 1)
    result = np.empty((stop - start, *draw.sample_shape), draw.dtype)
    method = getattr(generator, draw.name)
    for first in range(start, stop, _CHUNK):
        context.waits.check_cancelled()
        last = min(first + _CHUNK, stop)
        own = slice(first - start, last - start)
        given = {
            name: np.broadcast_to(x, draw.shape).flat[first:last] for name, x in draw.arrays.items()
        }
        given |= {name: np.asarray(x[own]) for name, x in parts.items()}
        result[own] = method(**draw.options, **given, size=last - first)
    if rank == context.layout.size - 1:
        context.note = generator
    elif not draw.can_jump:
        objects.send(generator, rank + 1)
    return result


def _set_state(generator: Any, like: Any) -> None:
    if isinstance(like, np.random.RandomState):
        generator.set_state(like.get_state(legacy=False))
    else:
        generator.bit_generator.state = like.bit_generator.state
