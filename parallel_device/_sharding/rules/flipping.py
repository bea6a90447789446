"""Flips, rolls and rotations, which put an array's elements in another order."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device._base.arrays import meta_array
from parallel_device._base.boxes import Box
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.blocks import blockwise
from parallel_device._sharding.composing import miniature, part
from parallel_device._sharding.tiled import Tiled
from parallel_device.errors import InvalidArgumentError


@rule(np.flip)
def _flip(function: Function, m: Tiled, axis: Any = None) -> Tiled:
    axes, tiling = axes_of(m.ndim, axis), m.tiling

    def mirrored(box: Box) -> Box:
        return tuple(
            (m.shape[a] - stop, m.shape[a] - start) if a in axes else (start, stop)
            for a, (start, stop) in enumerate(box)
        )

    return blockwise(np.flip, (m, axes), tiling, m.dtype).moved(
        list(map(mirrored, tiling.boxes())), tiling
    )


@composite(np.fliplr, np.flipud)
def _flip_one_way(function: Function, m: Any) -> Any:
    function.canonical(meta_array(m.shape))
    return m[:, ::-1] if function.canonical is np.fliplr else m[::-1]


@composite(np.rot90)
def _rot90(function: Function, m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    np.rot90(meta_array(m.shape), k, axes)
    first, second = axes
    flipped = {0: (), 1: (second,), 2: (first, second), 3: (first,)}[k % 4]
    m = np.flip(m, flipped)
    return np.swapaxes(m, first, second) if k % 2 else m


@rule(np.roll)
def _roll(function: Function, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.roll(a.ravel(), shift, 0).reshape(a.shape)
    moves = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    if moves.ndim > 1:
        raise InvalidArgumentError("roll needs scalars or vectors for shift and axis.")
    for steps, one in moves:
        a = _rolled(a, int(steps), int(one))
    return a


def _rolled(x: Tiled, steps: int, axis: int) -> Any:
    if not x.tiling.axes[axis] or not x.shape[axis]:
        return blockwise(np.roll, (x, steps, axis), x.tiling, x.dtype, is_fresh=True)
    edge = -steps % x.shape[axis]
    return np.concatenate([part(x, axis, edge, None), part(x, axis, 0, edge)], axis)


@composite(np.fft.fftshift, np.fft.ifftshift)
def _fftshift(function: Function, x: Any, axes: Any = None) -> Any:
    function.canonical(miniature(x), axes)
    axes = axes_of(x.ndim, axes, allow_duplicate=True)
    sign = 1 if function.canonical is np.fft.fftshift else -1
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)
