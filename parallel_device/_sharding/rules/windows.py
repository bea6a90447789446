"""Sliding windows and convolutions. Each rank fetches only the stretch that its results need."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parallel_device._base.arrays import Array, Shape, meta_array
from parallel_device._base.boxes import shape_of
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._rank.commands import Compute
from parallel_device._sharding.arguments import place_beside
from parallel_device._sharding.composing import arrayed, conjugated, miniature
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Tiling


@rule(sliding_window_view)
def _sliding_window_view(
    function: Function,
    x: Tiled,
    window_shape: Any,
    axis: Any = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Tiled:
    if writeable:
        unimplemented("sliding_window_view with writeable=True")
    shape = sliding_window_view(meta_array(x.shape), window_shape, axis).shape
    tiling = x.tiling.evenly(shape, x.tiling.axes + [()] * (len(shape) - x.ndim))
    halos = [whole - kept for whole, kept in zip(x.shape, shape, strict=False)]
    needed = [
        tuple(
            (a, max(a, b + halo) if a < b else a) for (a, b), halo in zip(box, halos, strict=False)
        )
        for box in tiling.boxes()
    ]
    axes = axes_of(x.ndim, axis, allow_duplicate=True)
    own = [(shape_of(box), axes) for box in tiling.boxes()]
    command = Compute(function.name, _windows, (x.stretches(needed),), per_rank=own)
    return Tiled(x.engine.run(command), tiling)


def _windows(own: tuple[Shape, tuple[int, ...]], stretch: Array) -> Any:
    shape, axes = own
    if 0 in shape:
        return np.zeros_like(stretch, shape=shape)
    if not isinstance(stretch, np.ndarray):
        return sliding_window_view(stretch, shape[stretch.ndim :], axes)
    # NumPy's own view hides whose memory it shows, so a device would copy every window.
    stretch = np.ascontiguousarray(stretch)
    strides = stretch.strides + tuple(stretch.strides[axis] for axis in axes)
    return np.ndarray(shape, stretch.dtype, stretch, strides=strides)


@rule(np.convolve, np.correlate)
def _convolve(function: Function, a: Any, v: Any, mode: Any = None) -> Any:
    a, v, options = arrayed(a), arrayed(v), {} if mode is None else {"mode": mode}
    function.canonical(miniature(a), miniature(v), **options)  # Checks the arguments.
    overhangs = len(function.canonical(np.ones(2), np.ones(2), **options)) - 1  # 2 if "full".
    a, v = np.ravel(a), np.ravel(v)
    is_correlation, is_swapped = function.canonical is np.correlate, len(v) > len(a)
    if is_correlation:
        v = conjugated(v)[::-1]
    signal, kernel = (v, a) if is_swapped else (a, v)
    halo = len(kernel) - 1
    # How much of the full convolution is left out at its start.
    skipped = [halo, (halo + (is_correlation and is_swapped)) // 2, 0][overhangs]
    like = max((x for x in (a, v) if isinstance(x, Tiled)), key=lambda x: len(x.tiling.used))
    tiling = like.tiling.evenly([len(signal) + (overhangs - 1) * halo], like.tiling.axes)
    if not isinstance(signal, Tiled):
        signal = conform(like.engine, signal, tiling.evenly(signal.shape, tiling.axes))
    # A long kernel comes a share at a time.
    share = max(-(-len(signal) // tiling.block_count), LARGE_ELEMENTS)
    terms = (
        _convolved(signal, kernel[start : start + share], skipped - start, tiling)
        for start in range(0, len(kernel), share)
    )
    return functools.reduce(operator.add, terms)


def _convolved(signal: Tiled, kernel: Any, skipped: int, tiling: Tiling) -> Tiled:
    """A stretch of the full convolution, which is taken to have zeros around it."""
    kernel = place_beside(kernel, signal)
    wanted = np.reshape(tiling.boxes(), (-1, 2)) + skipped
    needed = (wanted - [len(kernel) - 1, 0]).clip(0, len(signal))
    pieces = signal.stretches([((start, stop),) for start, stop in needed.tolist()])
    own = (wanted - needed[:, :1]).tolist()
    command = Compute("convolve", _convolve_piece, (pieces, kernel.tensor), per_rank=own)
    return Tiled(signal.engine.run(command), tiling)


def _convolve_piece(bounds: list[int], piece: Array, kernel: Array) -> Any:
    start, stop = bounds
    if start == stop or not len(piece):
        return np.zeros_like(piece, np.result_type(piece, kernel), shape=stop - start)
    if start == len(kernel) - 1 and stop == len(piece):
        return np.convolve(piece, kernel, "valid")
    full = np.convolve(piece, kernel)
    zeros = max(-start, 0), max(stop - len(full), 0)
    inside = full[max(start, 0) : stop]
    return np.pad(inside, zeros) if any(zeros) else inside
