"""Reductions, and products with a vector, which end a fused pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import handler
from parallel_device._kernels.code import cast
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._sharding.fusion import access, recording
from parallel_device._sharding.fusion.nodes import Reduction
from parallel_device._sharding.fusion.ops import dot
from parallel_device.numpy._calls import placement_among
from parallel_device.numpy._elementwise import as_input, as_numeric, is_numeric
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import (
    adopt_result,
    is_at_hand,
    is_large,
    is_split,
    new_split,
    stays_split,
    tape_of,
    view_of,
)

# A product of this size takes about 10 ms, so Ctrl-C is still prompt.
_MOST_IN_DRIVER_BYTES = 128 * 1024 * 1024
_UFUNCS: dict[Any, np.ufunc] = {np.sum: np.add, np.prod: np.multiply, np.max: np.maximum}
_UFUNCS |= {np.min: np.minimum, np.any: np.logical_or, np.all: np.logical_and}


@handler(*_UFUNCS)
def _reduction(function: Function, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    ufunc = _UFUNCS[function.canonical]
    takes_dtype = ufunc in (np.add, np.multiply)
    is_plain = len(args) <= takes_dtype and {"dtype", "keepdims"}.issuperset(kwargs)
    if not (is_plain and _is_worth_a_pass(a) and is_numeric(a.dtype) and can_defer_errors()):
        return NotImplemented
    dtype = function.canonical(np.ones((1,) * a.ndim, a.dtype), axis, *args, **kwargs).dtype
    if not is_numeric(dtype) or (dtype.kind == "c" and not takes_dtype):
        return NotImplemented
    reduction = Reduction(ufunc, axes_of(a.ndim, axis), bool(kwargs.get("keepdims")))
    return reduce_on_ranks(cast, [a], reduction, dtype)


@handler(np.matmul, np.dot)
def _product(function: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or (operands := as_numeric(args)) is None:
        return NotImplemented
    a, b = operands
    if (ndims := (getattr(a, "ndim", 0), getattr(b, "ndim", 0))) not in [(1, 1), (2, 1), (1, 2)]:
        return NotImplemented
    dtype = np.result_type(a.dtype, b.dtype)
    x, vector = (b, a) if ndims == (1, 2) or (ndims == (1, 1) and not is_split(a)) else (a, b)
    if a.shape[-1] != b.shape[0] or dtype.char not in "fdFD" or not (is_split(x) and x.size):
        return NotImplemented
    x, vector = (each if each.dtype == dtype else each.astype(dtype) for each in (x, vector))
    if (result := _product_in_driver(x, vector, int(ndims == (2, 1)))) is not None:
        return result
    if not _is_worth_a_pass(x):
        return NotImplemented
    vector = vector[:, None] if ndims == (1, 2) else vector
    return reduce_on_ranks(
        dot, [x, vector], Reduction(np.add, (int(ndims == (2, 1)),), False), dtype
    )


@handler(np.vdot)
def _vdot(function: Function, a: Any, b: Any) -> Any:
    """Multiply and sum in one pass, since flattening the operands would take steps."""
    if not (_is_worth_a_pass(a) and is_split(b) and a.shape == b.shape):
        return NotImplemented
    if not {a.dtype.char, b.dtype.char} <= set("fdFD"):
        return NotImplemented
    with np.errstate(all="ignore"):  # NumPy's never warns.
        return np.sum(a.conj() * b)


def _product_in_driver(x: Any, vector: Any, axis: int) -> Any:
    """Multiply the blocks where they lie, if the driver can reach them, or else give None.

    On threads, BLAS can go through them before the ranks would have begun.
    """
    tape, placement = tape_of(x), placement_among([x, vector])
    if x.nbytes > _MOST_IN_DRIVER_BYTES or x.ndim == 1 or tape.engine.timeout is not None:
        return None
    with tape.lock:
        blocks = access.blocks_in_reach(tape, (view := view_of(x)).buffer)
        is_plain = view.view.compact() is view.view
        if blocks is None or not is_plain or is_large(vector.shape, x.dtype, placement):
            return None
        values, total = gathered(vector), np.zeros(x.shape[1 - axis], x.dtype)
        for box, piece in access.pieces(view, blocks):
            own = values[slice(*box[axis])]
            total[slice(*box[1 - axis])] += piece @ own if axis else own @ piece
    return adopt_result(total, placement)


def _is_worth_a_pass(x: Any) -> bool:
    if not is_split(x) or not x.size or not x.ndim:
        return False
    return stays_split(x.shape, x.dtype, x._placement) or not is_at_hand(x)


def reduce_on_ranks(
    fn: Callable[..., Any], operands: list[Any], reduction: Reduction, dtype: Any
) -> Any:
    """Record a reduction of `fn(*operands)`. An array stays deferred; a scalar is computed now."""
    tape, placement = tape_of(operands[0]), placement_among(operands)
    with tape.lock:
        inputs = list(map(as_input, operands))
        view = recording.record_reduction(tape, fn, inputs, reduction, dtype)
        if view.view.shape:
            return new_split(tape, view, placement)
        tape.finish(view.buffer, spared=inputs[0].buffer)
        return access.read(tape, view)[()]
