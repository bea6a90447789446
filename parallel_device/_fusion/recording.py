"""Turning an op on views, host arrays and scalars into a statement."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._base.text import show_bytes
from parallel_device._driver.engine import Engine
from parallel_device._fusion.layouts import usual_tiling
from parallel_device._fusion.statements import Origin, Reduction, Statement, Storage, View
from parallel_device._fusion.tape import Tape
from parallel_device._fusion.window import undoing
from parallel_device._kernels.code import cast
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Tiling
from parallel_device.errors import ResourceExhaustedError

Order = Sequence[int] | None  # The axes, from the slowest in memory to the fastest.

# A larger host array is split, and not sent whole to every rank, or shared among threads.
_LARGEST_SENT_BYTES, _LARGEST_SHARED_BYTES = 256 * 1024, 4 * 1024 * 1024


def make(
    tape: Tape,
    fn: Callable[..., Any],
    operands: Sequence[Any],
    shape: Shape,
    dtype: np.dtype[Any],
    order: Order = None,
    tiling: Tiling | None = None,
    origin: Origin | None = None,
) -> View:
    """A new array. If the operands have no split to follow, it gets the usual one."""
    if tiling is None and View not in map(type, operands):
        tiling = usual_tiling(tape.mesh, shape)
        tiling = tiling.with_cuts(in_order(tiling.cuts, order))
    storage = Storage(in_order(shape, order), dtype, tiling)
    check_fits_device(tape.engine, shape, dtype)
    operands = fitted(tape, operands, shape, order)
    tape.record(Statement(fn, operands, storage.shape, storage, origin or Origin.here()))
    return _seen_in(storage, order)


def roll(tape: Tape, view: View, shifts: Sequence[int]) -> View:
    """A new array, with each element moved on that far along each axis, and around the end."""
    order = view.window.memory_order()
    window = view.window if order is None else view.window.transposed(order)
    rolled = View(view.storage, window._replace(shifts=in_order(shifts, order)))
    return _seen_in(make(tape, cast, [rolled], window.shape, view.storage.dtype).storage, order)


def reduce(
    tape: Tape,
    fn: Callable[..., Any],
    views: Sequence[Any],
    reduction: Reduction,
    dtype: np.dtype[Any],
) -> View:
    """It goes through the first view in the order in which that lies in memory."""
    ufunc, axes, keepdims = reduction
    shape, order = views[0].window.shape, views[0].window.memory_order()
    old = in_order(range(len(shape)), order)
    kept = [axis for axis in old if keepdims or axis not in axes]
    storage = Storage(tuple(1 if axis in axes else shape[axis] for axis in kept), dtype)
    reduction = Reduction(ufunc, tuple(sorted(map(old.index, axes))), keepdims)
    operands, shape = fitted(tape, views, shape, order), in_order(shape, order)
    tape.record(Statement(fn, operands, shape, storage, Origin.here(), reduction=reduction))
    return _seen_in(storage, order and kept)


def check_fits_device(engine: Engine, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Each rank could reserve its block, and the system would kill it for filling that."""
    if (nbytes := math.prod(shape) * dtype.itemsize) > engine.backend.memory_bytes:
        raise ResourceExhaustedError(
            f"An array of shape {shape} and dtype {dtype} needs {show_bytes(nbytes)}, but the "
            f"device has only {show_bytes(engine.backend.memory_bytes)} of memory."
        )


def place(tape: Tape, array: Array) -> View:
    """A copy on the ranks, whose axes lie in memory in the same order."""
    tape.make_room()
    order = None if array.flags.c_contiguous else order_of(array)
    tiling = usual_tiling(tape.mesh, array.shape)
    tiling = tiling.with_cuts(in_order(tiling.cuts, order))
    placed = conform(tape.engine, array if order is None else array.transpose(order), tiling)
    return _seen_in(storage_of(placed, is_private=True), order)


def storage_of(tiled: Tiled, is_private: bool) -> Storage:
    storage = Storage(tiled.shape, tiled.dtype, tiled.tiling)
    engine = tiled.engine
    storage.tensor = tiled.tensor
    storage.is_private = is_private and not (engine.layout.has_custom or engine.is_async)
    return storage


def fitted(tape: Tape, operands: Sequence[Any], shape: Shape, order: Order) -> tuple[Any, ...]:
    """With the statement's axes. Host arrays are taken as they are now."""
    result = []
    for x in operands:
        if type(x) is np.ndarray:
            x = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
            is_local = tape.engine.backend.is_local
            if x.nbytes > (_LARGEST_SHARED_BYTES if is_local else _LARGEST_SENT_BYTES):
                x = place(tape, x)
                x.storage.abandon()
            elif x.ndim:
                x = (
                    x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
                    .transpose(order or range(len(shape)))
                    .copy()
                )
            else:
                x = x.copy() if x.dtype.kind == "V" else x[()]
        if type(x) is View and (order is not None or x.window.shape != shape):
            window = x.window.broadcast(shape)
            x = View(x.storage, window if order is None else window.transposed(order))
        result.append(x)
    return tuple(result)


def in_order(items: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(items if order is None else (items[axis] for axis in order))


def order_of(array: Array) -> Order:
    moving = [axis for axis in range(array.ndim) if array.strides[axis] and array.shape[axis] > 1]
    by_stride = sorted(moving, key=lambda axis: -abs(array.strides[axis]))
    if by_stride == moving:
        return None
    return tuple(by_stride.pop(0) if axis in moving else axis for axis in range(array.ndim))


def _seen_in(storage: Storage, order: Order) -> View:
    return View(storage, storage.whole.transposed(undoing(order)) if order else storage.whole)
