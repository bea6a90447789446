"""One rank's way through one pass: block by block, so that no temporary leaves the cache."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from parallel_device._base import masks
from parallel_device._base.arrays import Block, DType
from parallel_device._base.boxes import Box, shape_of, slices_of
from parallel_device._kernels.code import Code, Instruction, cast, identity_of, where
from parallel_device._kernels.float_errors import FloatErrors
from parallel_device._kernels.kernel import Kernel, kernel_for
from parallel_device._kernels.running import blocks_of
from parallel_device._rank.context import StepContext
from parallel_device._sharding.fusion.nodes import Count, Reduction
from parallel_device._sharding.fusion.ops import dot, picked

Cell = tuple[Box, list[Any]]  # A part of the rank's box, and the kernel's inputs there.
Errors = Iterable[tuple[int, str]]

ACROSS_RANKS: dict[np.ufunc, str] = {np.add: "sum", np.multiply: "prod", np.maximum: "max"}
ACROSS_RANKS |= {np.minimum: "min", np.logical_or: "max", np.logical_and: "min"}
_METHODS = ACROSS_RANKS | {np.logical_or: "any", np.logical_and: "all"}
_LONGEST_COUNT = 256 * 1024
# `matmul` keeps the GIL unless its result has more elements than this.
_MATMUL_HOLDS_GIL = 500


def store(
    context: StepContext,
    kernel: Kernel,
    cells: list[Cell],
    targets: list[Block],
    in_place: bool,
    lag: int | None,
    elements: int,
) -> Errors:
    """Run a kernel into `targets`. With a `lag`, rows wait until no operand reaches back there."""
    component, errors = context.component, FloatErrors()
    if lag is None or not targets[0].ndim:
        for box, inputs in _blocks(context, cells, elements, targets[0].size):
            index = *itertools.starmap(slice, box), ...
            outs = list(map(operator.itemgetter(index), targets))
            errors |= component.run_kernel(kernel, inputs, outs, in_place)
        return errors
    [target], waiting = targets, collections.deque[tuple[Box, Block]]()
    for box, inputs in _blocks(context, cells, elements, target.size, is_ordered=True):
        while waiting and waiting[0][0][0][1] + lag <= box[0][0]:
            done, values = waiting.popleft()
            target[slices_of(done)] = values
        waiting.append((box, values := component.empty(shape_of(box), target.dtype)))
        errors |= component.run_kernel(kernel, inputs, [values], False)
    for done, values in waiting:
        target[slices_of(done)] = values
    return errors


def accumulate(
    context: StepContext,
    code: Code,
    cells: list[Cell],
    total: Block,
    reduction: Reduction,
    elements: int,
) -> Errors:
    """Reduce into `total`. The last instruction has the values, and perhaps a vector or a mask."""
    component, errors, (ufunc, axes, keepdims) = context.component, FloatErrors(), reduction
    total[...] = identity_of(ufunc, total.dtype)
    total = total if keepdims else np.expand_dims(total, axes)
    leaves = [place for place, instruction in enumerate(code) if instruction.fn is None]
    computed = tuple(place for place in dict.fromkeys(code[-1].operands) if code[place].fn)
    outs: list[Block] = []
    # BLAS is quicker at a product of a matrix that is already in memory.
    may_fuse = not component.is_host and (computed or code[-1].fn is not dot or total.ndim == 1)
    for box, inputs in _blocks(context, cells, elements, math.inf):
        own = total[tuple(slice(None) if a in axes else slice(*b) for a, b in enumerate(box))]
        if may_fuse:
            terms = _terms(code, inputs, total.dtype)
            if (partial := component.try_reduction(*terms, shape_of(box), ufunc, axes)) is not None:
                ufunc(own, partial, out=own)
                continue
        if computed:
            if not outs or outs[0].shape != shape_of(box):
                outs = [component.empty(shape_of(box), code[place].dtype) for place in computed]
            errors |= component.run_kernel(kernel_for(code, computed), inputs, outs, False)
        values = dict(zip([*leaves, *computed], [*inputs, *outs], strict=True))
        x, *second = (values[place] for place in code[-1].operands)
        if second and second[0].dtype == bool:
            partial = masks.take(x, second[0], masks.index_for(second[0])).sum()
        elif second:
            partial = _product(x, second[0], axes[0]).reshape(own.shape)
        elif ufunc is np.add and x.dtype == bool and total.dtype == np.intp and total.size == 1:
            partial = np.count_nonzero(x)  # Twenty times as fast as a sum.
        else:
            partial = _reduce_block(x, ufunc, axes, total.dtype)
        ufunc(own, partial, out=own)
    return errors


def _terms(code: Code, inputs: list[Any], dtype: DType) -> tuple[Kernel, list[Any]]:
    """A kernel that gives the values to reduce, in that dtype, and its inputs."""
    *before, (fn, operands, _) = code
    if fn is picked:
        before.append(Instruction(None, (), dtype))
        last = Instruction(where, (operands[1], operands[0], len(before) - 1), dtype)
        inputs = [*inputs, dtype.type(0)]
    else:
        last = Instruction(np.multiply if fn is dot else cast, operands, dtype)
    return kernel_for((*before, last), (len(before),)), inputs


def _reduce_block(x: Block, ufunc: np.ufunc, axes: tuple[int, ...], dtype: DType) -> Any:
    """Reduce a block and keep its axes, by the methods that every array library has."""
    name = _METHODS[ufunc]
    options = {"dtype": dtype} if name in ("sum", "prod") else {}
    return getattr(x, name)(axis=axes, keepdims=True, **options)


def _product(x: Block, vector: Block, axis: int) -> Any:
    """`vector` is repeated along the axis that is not summed. `dot` would copy a strided `x`."""
    if x.ndim == 1:
        return np.dot(x, vector) if len(x) > 1 else (x * vector)
    multiply: Any = np.dot if x.flags.forc and min(x.shape) > 1 else np.matmul
    if axis == 1:
        return multiply(x, vector[0])
    (rows, columns), vector = x.shape, vector[:, 0]
    bands = _MATMUL_HOLDS_GIL // columns + 1
    if multiply is np.dot or not 1 < bands < rows:
        return multiply(vector, x)
    even = rows - rows % bands
    partial = vector[:even].reshape(bands, 1, -1) @ x[:even].reshape(bands, -1, columns)
    return partial.sum(axis=(0, 1)) + vector[even:] @ x[even:]


def _blocks(
    context: StepContext, cells: list[Cell], elements: int, size: float, is_ordered: bool = False
) -> Iterable[Cell]:
    """The cells, which have `size` elements in all, in blocks of about that many."""
    has_count = bool(cells) and Count in map(type, cells[0][1])
    if not context.component.is_host:  # An accelerator takes a whole cell as one kernel.
        size = elements = sys.maxsize
    elif has_count:
        elements = min(elements, _LONGEST_COUNT)
    if size <= elements and not (has_count or is_ordered):
        return cells
    each = [_blocks_of(context, cell, elements) for cell in cells]
    if len(each) > 1:
        return heapq.merge(*each, key=lambda cell: cell[0][0][0])
    return itertools.chain(*each)


def _blocks_of(context: StepContext, cell: Cell, elements: int) -> Iterator[Cell]:
    box, inputs = cell
    shape = shape_of(box)
    inputs = [
        np.broadcast_to(x, shape) if getattr(x, "ndim", 0) and x.shape != shape else x
        for x in inputs
    ]
    for spans in blocks_of(shape, elements):
        context.waits.check_cancelled()
        own = [x[*spans, ...] if type(x) is Count or np.ndim(x) else x for x in inputs]
        own = [context.component.count(x.numbers) if type(x) is Count else x for x in own]
        shifts = zip(spans, box, strict=True)
        yield tuple((span.start + by, span.stop + by) for span, (by, _) in shifts), own
