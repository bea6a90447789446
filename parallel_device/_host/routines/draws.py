"""Uniform draws. Each takes one word of the stream, so a thread can skip to its own part."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from parallel_device._functions.description import Function
from parallel_device._functions.registry import routine
from parallel_device._host.expressions import new_array
from parallel_device._host.routines.slabs import for_each_slab

_RUN = 256 * 1024


@routine(np.random.Generator.random)
def _random(function: Function, generator: Any, size: Any) -> Any:
    return _drawn(generator, size, lambda own, out: own.random(out=out))


@routine(np.random.Generator.uniform)
def _uniform(
    function: Function, generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None
) -> Any:
    if not all(type(bound) in (int, float, np.float64) for bound in (low, high)):
        return NotImplemented
    return _drawn(
        generator, size, lambda own, out: np.copyto(out, own.uniform(low, high, len(out)))
    )


def _drawn(generator: Any, size: Any, fill: Any) -> Any:
    bits, shape = generator.bit_generator, size if type(size) is tuple else (size,)
    if math.prod(shape) < 2 * _RUN or type(bits) not in (np.random.PCG64, np.random.PCG64DXSM):
        return NotImplemented
    flat = (out := new_array(np.empty(shape, "V0").shape, np.dtype(float))).reshape(-1)

    def task(span: slice) -> None:
        fill(np.random.Generator(copy.copy(start).advance(span.start)), flat[span])

    with bits.lock:
        start, state = copy.copy(bits), bits.state
        for_each_slab(task, flat.size, flat.size // _RUN)
        # Advancing would drop the half word that a draw of 32 bits has left over.
        bits.state = state | {"state": start.advance(flat.size).state["state"]}
    return out
