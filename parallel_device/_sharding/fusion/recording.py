"""Turning an op on buffers, host arrays and scalars into a node on the tape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._base.text import show_bytes
from parallel_device._driver.engine import Engine
from parallel_device._kernels.code import WEAK_TYPES, cast, is_usual
from parallel_device._sharding import moving
from parallel_device._sharding.fusion.buffers import (
    Buffer,
    BufferType,
    BufferView,
    buffer_type,
    ready_buffer,
)
from parallel_device._sharding.fusion.nodes import (
    BlockCall,
    Kind,
    Op,
    Origin,
    Placeholder,
    Reduction,
)
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.layouts import Mesh, tiling_like, usual_tiling
from parallel_device._sharding.tiling import Cut, Tiling
from parallel_device._sharding.views import StridedView, undoing
from parallel_device.errors import ResourceExhaustedError

Order = tuple[int, ...] | None  # The axes, from the slowest in memory to the fastest.

# A larger host array is split, and not sent whole to every rank, or shared among threads.
_LARGEST_SENT_BYTES, _LARGEST_SHARED_BYTES = 256 * 1024, 4 * 1024 * 1024
_BOOL = np.dtype(bool)


def record_map(
    tape: NodeTape,
    fn: Callable[..., Any],
    operands: Sequence[Any],
    shape: Shape,
    dtype: DType,
    order: Order = None,
    tiling: Tiling | None = None,
    origin: Origin | None = None,
) -> BufferView:
    """Record a map. An operand is a `BufferView`, a host array, a `Count` or a scalar."""
    values, about = _prepare(tape, operands, shape, order)
    describe = _map_op if is_usual(dtype) else _map_op.__wrapped__
    op, view = describe(fn, about, shape, dtype, order, tiling, tape.mesh)
    if op.result.nbytes > tape.memory_bytes:
        check_fits_device(tape.engine, shape, dtype)
    return BufferView(tape.record(op, values, origin or Origin.here()), view)


def record_write(
    tape: NodeTape, old: Buffer, into: StridedView, fn: Callable[..., Any], operands: Sequence[Any]
) -> Buffer:
    """The buffer as it is after the write. To write all of it is a map, which can fuse."""
    kind, order = old.kind, into.memory_order()
    turned = into if order is None else into.transposed(order)
    if turned == kind.whole:
        return record_map(tape, fn, operands, into.shape, kind.dtype, order, kind.tiling).buffer
    values, about = _prepare(tape, operands, into.shape, order)
    return tape.record(_write_op(fn, about, into, order, kind), (*values, old), Origin.here())


def record_roll(tape: NodeTape, x: BufferView, shifts: Sequence[int]) -> BufferView:
    """A new array, with each element moved on that far along each axis, and around the end."""
    order = x.view.memory_order()
    view = x.view if order is None else x.view.transposed(order)
    rolled = BufferView(x.buffer, view._replace(shifts=in_order(shifts, order)))
    buffer = record_map(tape, cast, [rolled], view.shape, x.buffer.kind.dtype).buffer
    return BufferView(buffer, _view_in(buffer.kind, order))


def record_reduction(
    tape: NodeTape,
    fn: Callable[..., Any],
    operands: Sequence[Any],
    reduction: Reduction,
    dtype: DType,
) -> BufferView:
    """Record a reduction of a map, which goes through the first operand in its memory order."""
    shape, order = operands[0].view.shape, operands[0].view.memory_order()
    values, about = _prepare(tape, operands, shape, order)
    describe = _reduce_op if is_usual(dtype) else _reduce_op.__wrapped__
    op, view = describe(fn, about, shape, dtype, order, reduction, tape.mesh)
    return BufferView(tape.record(op, values, Origin.here()), view)


def record_call(
    tape: NodeTape, name: str, call: BlockCall, result: BufferType, is_fresh: bool
) -> Buffer:
    """Record a call, which gets blocks in place of the buffers among its arguments."""
    sources: list[Buffer] = []

    def prepare(leaf: Any) -> Any:
        if type(leaf) is Buffer:
            sources.append(leaf)
            return Placeholder(len(sources) - 1)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf  # As it is now.

    args, kwargs = nests.map_leaves(prepare, (call.args, call.kwargs))
    check_fits_device(tape.engine, result.shape, result.dtype if is_fresh else np.dtype("V0"))
    op = _call_op(name, result, is_fresh, *[source.kind for source in sources])
    return tape.record(
        op, (BlockCall(call.fn, args, kwargs, call.per_rank), *sources), Origin.here()
    )


def check_fits_device(engine: Engine, shape: Shape, dtype: DType) -> None:
    """Refuse an array that is too large. A rank could reserve its block, and die of filling it."""
    if (nbytes := math.prod(shape) * dtype.itemsize) > engine.backend.memory_bytes:
        raise ResourceExhaustedError(
            f"An array of shape {shape} and dtype {dtype} needs {show_bytes(nbytes)}, but the "
            f"device has only {show_bytes(engine.backend.memory_bytes)} of memory."
        )


def place(tape: NodeTape, array: Array) -> BufferView:
    """A copy on the ranks, whose axes lie in memory in the same order."""
    tape.make_room()
    order = None if array.flags.c_contiguous else order_of(array.shape, array.strides)
    tiling = usual_tiling(tape.mesh, array.shape)
    tiling = tiling.with_cuts(in_order(tiling.cuts, order))
    tensor = moving.place(tape.engine, array if order is None else array.transpose(order), tiling)
    buffer = ready_buffer(tensor, tiling, is_private=True)
    return BufferView(buffer, _view_in(buffer.kind, order))


def is_sendable(tape: NodeTape, array: Array) -> bool:
    """Whether it is small enough to go to every rank with a program."""
    is_local = tape.engine.backend.is_local
    return array.nbytes <= (_LARGEST_SHARED_BYTES if is_local else _LARGEST_SENT_BYTES)


def without_repeats(array: Array) -> Array:
    """A broadcast array with each element only once."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def in_order(items: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(items if order is None else (items[axis] for axis in order))


def order_of(shape: Shape, strides: Sequence[int]) -> Order:
    """The order in memory of an array's axes, or None if it is row-major."""
    moving = [axis for axis, length in enumerate(shape) if strides[axis] and length > 1]
    by_stride = sorted(moving, key=lambda axis: -abs(strides[axis]))
    if by_stride == moving:
        return None
    return tuple(by_stride.pop(0) if axis in moving else axis for axis in range(len(shape)))


def _prepare(
    tape: NodeTape, operands: Sequence[Any], shape: Shape, order: Order
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The operands' values, and what an op says of each. Host arrays are taken as they are now."""
    values, about = list[Any](), list[Any]()
    for x in operands:
        if type(x) is np.ndarray:
            if not is_sendable(tape, x := without_repeats(x)):
                (x := place(tape, x)).buffer.claim()
            elif x.ndim:
                x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
                x = x.transpose(order or range(len(shape))).copy()
            else:
                x = x.copy() if x.dtype.char in "Vc" else x[()]
        if (kind := type(x)) is BufferView:
            values.append(x.buffer)
            about.append((x.buffer.kind, x.view))
        else:
            values.append(x)
            about.append(kind if kind in WEAK_TYPES else getattr(x, "dtype", _BOOL))
    return tuple(values), tuple(about)


def _lined_up(about: tuple[Any, ...], shape: Shape, order: Order) -> tuple[Any, ...]:
    """With each view broadcast to the map, and turned to its order."""

    def turned(view: StridedView) -> StridedView:
        view = view.broadcast(shape)
        return view if order is None else view.transposed(order)

    return tuple((own[0], turned(own[1])) if type(own) is tuple else own for own in about)


def _tiling_for(mesh: Mesh, shape: Shape, order: Order, operands: tuple[Any, ...]) -> Tiling:
    if sources := [(own[0].tiling, own[1].compact()) for own in operands if type(own) is tuple]:
        return tiling_like(mesh, in_order(shape, order), sources)
    usual = usual_tiling(mesh, shape)
    return usual.with_cuts(in_order(usual.cuts, order))


@functools.lru_cache(maxsize=4096)
def _map_op(
    fn: Any,
    about: tuple[Any, ...],
    shape: Shape,
    dtype: DType,
    order: Order,
    tiling: Tiling | None,
    mesh: Mesh,
) -> tuple[Op, StridedView]:
    operands = _lined_up(about, shape, order)
    result = buffer_type(dtype, tiling or _tiling_for(mesh, shape, order, operands))
    return Op(Kind.MAP, fn, result, operands, result.shape, result.tiling), _view_in(result, order)


@functools.lru_cache(maxsize=4096)
def _write_op(
    fn: Any, about: tuple[Any, ...], into: StridedView, order: Order, old: BufferType
) -> Op:
    operands = *_lined_up(about, into.shape, order), (old, None)
    into = into if order is None else into.transposed(order)
    return Op(Kind.WRITE, fn, old, operands, into.shape, into=into)


@functools.lru_cache(maxsize=1024)
def _reduce_op(
    fn: Any,
    about: tuple[Any, ...],
    shape: Shape,
    dtype: DType,
    order: Order,
    reduction: Reduction,
    mesh: Mesh,
) -> tuple[Op, StridedView]:
    ufunc, axes, keepdims = reduction
    operands, old = _lined_up(about, shape, order), in_order(range(len(shape)), order)
    tiling = _tiling_for(mesh, shape, order, operands)
    cuts = {
        axis: Cut.whole(1) if axis in axes else cut
        for axis, cut in zip(old, tiling.cuts, strict=True)
    }
    kept = tuple(axis for axis in old if keepdims or axis not in axes)
    result = buffer_type(dtype, tiling.with_cuts([cuts[axis] for axis in kept]))
    turned = Reduction(ufunc, tuple(sorted(map(old.index, axes))), keepdims)
    op = Op(Kind.REDUCE, fn, result, operands, tiling.shape, tiling, reduction=turned)
    return op, _view_in(result, order and kept)


@functools.lru_cache(maxsize=1024)
def _call_op(name: str, result: BufferType, is_fresh: bool, *sources: BufferType) -> Op:
    operands = None, *((source, None) for source in sources)
    return Op(Kind.CALL, name, result, operands, is_fresh=is_fresh)


def _view_in(kind: BufferType, order: Order) -> StridedView:
    """The user's view of a buffer whose axes are in that order."""
    return kind.whole.transposed(undoing(order)) if order else kind.whole
