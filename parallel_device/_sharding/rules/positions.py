"""Positions in an array: of its elements that are not zero, and flat or axis by axis."""

from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.aligning import align, align_broadcast
from parallel_device._sharding.arguments import as_strong_operand
from parallel_device._sharding.blocks import blockwise, locally, locally_per_rank
from parallel_device._sharding.tiled import Tiled


@rule(np.nonzero)
def _nonzero(function: Function, a: Tiled) -> Any:
    names = a.tiling.used
    if a.tiling.axes[0] != names:  # The blocks' elements do not follow each other in order.
        return np.unravel_index(np.flatnonzero(a), a.shape)
    starts = [box[0][0] for box in a.tiling.boxes()]
    found = locally_per_rank("nonzero", _nonzero_from, a, starts)
    return tuple(a.like(tensor, [names]) for tensor in found)


def _nonzero_from(block: Array, start: int) -> tuple[Array, ...]:
    rows, *others = np.nonzero(block)
    rows += start
    return rows, *others


@composite(np.flatnonzero)
def _flatnonzero(function: Function, a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


@composite(np.argwhere)
def _argwhere(function: Function, a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


@rule(np.unravel_index)
def _unravel_index(function: Function, indices: Any, shape: Any, order: Any = "C") -> Any:
    indices = as_strong_operand(indices)
    found = locally(np.unravel_index, indices, np.asarray(shape).tolist(), order)
    return tuple(Tiled(tensor, indices.tiling) for tensor in found)


@rule(np.ravel_multi_index)
def _ravel_multi_index(
    function: Function, multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C"
) -> Tiled:
    if isinstance(multi_index, Tiled):
        output = range(1, multi_index.ndim)
        [indices], tiling = align([multi_index], [[0, *output]], output, unsplit=[0])
    else:
        indices, tiling = align_broadcast(list(map(as_strong_operand, multi_index)))
    dims = np.asarray(dims).tolist()
    return blockwise(np.ravel_multi_index, (indices, dims, mode, order), tiling)
