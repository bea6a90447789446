"""Uniform draws. Each takes one word of the stream, so a thread can skip to its own part."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import routine
from parallel_device._host.expressions import new_array
from parallel_device._host.routines.slabs import for_each_slab

_RUN = 256 * 1024


def can_skip(generator: Any) -> bool:
    """Whether `skip_draws` works on it."""
    bits = getattr(generator, "bit_generator", None)
    return type(bits) in (np.random.PCG64, np.random.PCG64DXSM)


def skip_draws(generator: np.random.Generator, count: int, dtype: Any = np.float64) -> None:
    """Move the generator past that many uniform numbers, without drawing them."""
    bits: Any = generator.bit_generator
    state = bits.state
    if dtype == np.float64:
        # `advance` alone would drop the half word that a draw of 32 bits has left over.
        bits.state = state | {"state": bits.advance(count).state["state"]}
    elif count:
        # Each takes half a word. The last word is really drawn, so that its other half is kept.
        words, halves = divmod(count - 1 - state["has_uint32"], 2)
        if words >= 0:
            bits.advance(words)
        generator.random(halves + 1 if words >= 0 else 1, np.float32)


@routine(np.random.Generator.random)
def _random(function: Function, generator: Any, size: Any) -> Any:
    return _draw_in_runs(generator, size, lambda own, out: own.random(out=out))


@routine(np.random.Generator.uniform)
def _uniform(
    function: Function, generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None
) -> Any:
    def fill(own: np.random.Generator, out: Array) -> None:
        out[...] = own.uniform(low, high, len(out))

    are_numbers = all(type(bound) in (int, float, np.float64) for bound in (low, high))
    return _draw_in_runs(generator, size, fill) if are_numbers else NotImplemented


def _draw_in_runs(generator: Any, size: Any, fill: Callable[[Any, Array], object]) -> Any:
    """Have `fill` draw each run of a new array, with a generator that has skipped to it."""
    bits, shape = generator.bit_generator, size if type(size) is tuple else (size,)
    if math.prod(shape) < 2 * _RUN or not can_skip(generator):
        return NotImplemented
    flat = (out := new_array(np.empty(shape, "V0").shape, np.dtype(float))).reshape(-1)

    def task(span: slice) -> None:
        skip_draws(own := np.random.Generator(copy.copy(start)), span.start)
        fill(own, flat[span])

    with bits.lock:
        start = copy.copy(bits)
        for_each_slab(task, flat.size, flat.size // _RUN)
        skip_draws(generator, flat.size)
    return out
