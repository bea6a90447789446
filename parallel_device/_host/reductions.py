"""Sums, extremes and products with a vector, a slab on each thread, fused with what they reduce.

The slabs depend on the array's shape and order alone, so the result is the same on any threads.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device._base.arrays import Array, Shape, along, even_lengths
from parallel_device._base.running import running
from parallel_device._base.watch import Outcome, watched
from parallel_device._host.expressions import Expression, evaluate
from parallel_device._host.relays import Relay
from parallel_device._kernels.code import is_compilable
from parallel_device._kernels.float_errors import (
    ErrorLog,
    FloatErrors,
    Modes,
    is_reported,
    mild_modes,
)
from parallel_device._kernels.running import run_kernel
from parallel_device._kernels.threads import Task, in_parallel, pool

# A product is missing, since in another order it could overflow before it meets a zero.
UFUNCS = frozenset({np.add, np.maximum, np.minimum, np.logical_or, np.logical_and})
SMALLEST = 512 * 1024  # In elements. Waking a thread takes as long as adding fewer.
_SLAB, _LARGEST_FUSED_SLAB = 128 * 1024, 2 * 1024 * 1024
_LARGEST_PRODUCT = 3 * _SLAB  # For more, BLAS would start threads of its own beside ours.
_ENOUGH_SLABS, _SHORTEST_RUN, _PARTIALS_SHARE, _SHORT_AXIS = 8, 1024, 16, 15


def reduce(
    ufunc: np.ufunc, x: Any, relay: Relay, axis: Any = 0, dtype: Any = None, keepdims: Any = False
) -> Any:
    """`ufunc.reduce` of a plain array or an expression. NotImplemented if NumPy's is as quick."""
    if x.size < SMALLEST or not is_compilable(x.dtype) or (modes := mild_modes()) is None:
        return NotImplemented
    steps = x.steps if isinstance(x, Expression) else x.strides
    order = sorted(range(len(steps)), key=lambda own: -abs(steps[own]))
    if 0 in steps or (dtype is not None and not np.can_cast(x.dtype, dtype)):
        return NotImplemented
    # On a miniature, NumPy finds any mistake, and shows the result's dtype and order.
    small = np.zeros([min(x.shape[own], 2) for own in order], x.dtype).transpose(np.argsort(order))
    relay(ufunc.reduce, (small, axis, dtype, None, keepdims))
    like = ufunc.reduce(small, axis, dtype, keepdims=True)
    axes = normalize_axis_tuple(tuple(order) if axis is None else axis, len(order))
    shape = tuple(1 if own in axes else length for own, length in enumerate(x.shape))
    cut, count = _choose_slabs(x.shape, order, axes, math.prod(shape))
    if count < 2 or not is_compilable(like.dtype):
        return NotImplemented
    if x.size // count > _LARGEST_FUSED_SLAB or getattr(x, "shifts", None):
        x = evaluate(x)
    work = _SlabReduction(ufunc, x, axes, cut, count, np.empty_like(like, shape=shape))
    result = work.run(relay, modes)
    result = result if keepdims else result.squeeze(axes)
    return result if result.ndim else result[()]


def multiply(matrix: Expression, vector: Array, axis: int, relay: Relay) -> Any:
    """Multiply along that axis of the matrix, which is never stored whole. Or NotImplemented."""
    is_plain = type(vector) is np.ndarray and vector.dtype == matrix.dtype and not matrix.shifts
    if not is_plain or matrix.dtype.char not in "fdFD" or matrix.size < SMALLEST:
        return NotImplemented
    shape = tuple(1 if own == axis else length for own, length in enumerate(matrix.shape))
    vectors = (length := matrix.size // math.prod(shape),), ((1, length), (length, 1))[axis]
    if len(shape) != 2 or vector.shape not in vectors:
        return NotImplemented
    order = sorted(range(2), key=lambda own: -matrix.steps[own])
    cut, count = _choose_slabs(matrix.shape, order, (axis,), math.prod(shape))
    if count < 2 or matrix.size // count > _LARGEST_PRODUCT:
        return NotImplemented
    work = _SlabProduct(np.add, matrix, (axis,), cut, count, np.empty(shape, matrix.dtype))
    work.vector = np.ascontiguousarray(vector).reshape(-1)
    result = work.run(relay, matrix.modes)
    return result if vector.ndim == 2 else result.reshape(-1)


def _choose_slabs(shape: Shape, order: list[int], axes: Shape, kept: int) -> tuple[int, int]:
    """The axis to cut, and into how many slabs: the slowest in memory that gives enough."""
    size, counts = math.prod(shape), {}
    for place, axis in enumerate(order):
        run = math.prod(shape[own] for own in order[place:])
        counts[axis] = min(shape[axis], size // _SLAB, run // _SHORTEST_RUN)
        if axis in axes:  # Each slab then has a partial result of its own.
            counts[axis] = min(counts[axis], size // (_PARTIALS_SHARE * kept))
    cut = max(order, key=lambda axis: min(counts[axis], _ENOUGH_SLABS))
    return cut, counts[cut]


class _SlabReduction(ErrorLog):
    """One reduction, with axis `cut` divided into `count` slabs."""

    op_name = "reduce"

    def __init__(
        self, ufunc: np.ufunc, x: Any, axes: Shape, cut: int, count: int, result: Array
    ) -> None:
        self._ufunc, self._x, self._axes, self._cut, self._result = ufunc, x, axes, cut, result
        ends = np.cumsum(even_lengths(x.shape[cut], count)).tolist()
        self._slabs = [along(cut, slice(*span)) for span in zip([0, *ends], ends, strict=False)]
        self._partials = np.empty((count, *result.shape), result.dtype) if cut in axes else None
        steps = x.steps if isinstance(x, Expression) else x.strides
        is_last = len(axes) == 1 and abs(steps[axes[0]]) == min(map(abs, steps)) and cut not in axes
        longest = 3 if x.dtype.kind == "c" else _SHORT_AXIS
        self._is_short = is_last and 1 < x.shape[axes[0]] <= longest and x.dtype == result.dtype
        self._input_errors: FloatErrors = set()
        self._errors: set[str] = set()
        if isinstance(x, Expression):
            self._inputs = [np.broadcast_to(own, x.shape) if own.ndim else own for own in x.inputs]

    @watched(Outcome.PARALLEL)
    def run(self, relay: Relay, modes: Modes) -> Array:
        threads = 1 if running.context is not None else min(pool.size, len(self._slabs) // 2)
        in_parallel(self._make_task, len(self._slabs), threads)
        if self._partials is not None:
            with self.capturing():
                self._ufunc.reduce(self._partials, 0, self._result.dtype, out=self._result)
        if isinstance(self._x, Expression):
            self._x.warn_of(self._input_errors)
        for message in sorted(self._errors, reverse=True):
            if is_reported(message, modes):
                relay(warnings.warn, (message, RuntimeWarning))
        return self._result

    def record(self, message: str) -> None:
        self._errors.add(message)

    def _make_task(self) -> Task:
        x, cut = self._x, self._cut
        if is_fused := isinstance(x, Expression):
            shape = *x.shape[:cut], self._slabs[0][-1].stop, *x.shape[cut + 1 :]
            order = sorted(range(len(shape)), key=lambda own: -x.steps[own])
            scratch = np.empty([shape[own] for own in order], x.dtype).transpose(np.argsort(order))

        def task(number: int) -> None:
            index = self._slabs[number]
            if is_fused:
                slab = scratch[along(cut, slice(index[-1].stop - index[-1].start))]
                inputs = [own[index] if own.ndim else own for own in self._inputs]
                self._input_errors.update(
                    run_kernel(x.formula.kernel, inputs, [slab], modes=x.modes)
                )
            else:
                slab = x[index]
            out = self._result[index] if self._partials is None else self._partials[number]
            with self.capturing():
                self._reduce(slab, index[-1], out)

        return task

    def _reduce(self, slab: Array, span: slice, out: Array) -> None:
        if self._is_short:
            _fold(self._ufunc, slab, self._axes[0], out)
        else:
            self._ufunc.reduce(slab, self._axes, out.dtype, out=out, keepdims=True)


class _SlabProduct(_SlabReduction):
    op_name = "matmul"
    vector: Array

    def _reduce(self, slab: Array, span: slice, out: Array) -> None:
        vector = self.vector[span] if self._cut in self._axes else self.vector
        np.matmul(slab if self._axes[0] else slab.T, vector, out=out.reshape(-1))


def _fold(ufunc: np.ufunc, x: Array, axis: int, out: Array) -> None:
    """Reduce a short axis a slice at a time, where NumPy would spend its time on starting rows."""
    first, *others = (x[along(axis, slice(n, n + 1))] for n in range(x.shape[axis]))
    if ufunc is np.add and x.dtype.kind == "f" and len(others) >= 7:  # NumPy pairs the first eight.
        b, c, d, e, f, g, h, *others = others
        first = ((first + b) + (c + d)) + ((e + f) + (g + h))
    ufunc(first, first if ufunc.identity is None else out.dtype.type(ufunc.identity), out=out)
    for each in others:
        ufunc(out, each, out=out)
