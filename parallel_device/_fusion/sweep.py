"""One rank's way through one pass: block by block, so that no temporary leaves the cache."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base import masks
from parallel_device._base.arrays import Array, Shape
from parallel_device._base.boxes import Box, shape_of, slices_of
from parallel_device._fusion.statements import Count, Reduction
from parallel_device._kernels.code import Code
from parallel_device._kernels.kernel import FloatErrors, kernel_for
from parallel_device._kernels.running import blocks_of, run_kernel

_ARRAYS = np.ndarray, Count
# `matmul` keeps the GIL unless its result has more elements than this.
_MATMUL_HOLDS_GIL = 500


class Cell(NamedTuple):
    box: Box  # Within the rank's share.
    operands: list[Any]


class Block(NamedTuple):
    box: Box
    operands: list[Any]


class BlockKernel:
    """A pass's code, of which the caller wants the values at the places `results`."""

    def __init__(self, code: Code, results: Sequence[int], in_place: bool) -> None:
        self._code, self._results, self._in_place = code, results, in_place
        self._inputs = [place for place, instruction in enumerate(code) if instruction.fn is None]
        self.computed = tuple(place for place in dict.fromkeys(results) if code[place].fn)
        self._buffers: dict[Shape, list[Array]] = {}
        self.errors: FloatErrors = set()

    def store(self, operands: list[Any], *outs: Array) -> None:
        kernel = kernel_for(self._code, self.computed)
        self.errors |= run_kernel(kernel, operands, outs, in_place=self._in_place)

    def values(self, operands: list[Any], shape: Shape) -> list[Any]:
        """The results, which last until the next call."""
        if (outs := self._buffers.get(shape)) is None:
            outs = [np.empty(shape, self._code[place].dtype) for place in self.computed]
            self._buffers = {shape: outs}
        if outs:
            self.store(operands, *outs)
        values = dict(zip([*self._inputs, *self.computed], [*operands, *outs], strict=True))
        return [values[place] for place in self._results]


def blocks(cells: list[Cell], elements: int, check: Callable[[], None]) -> Iterator[Block]:
    """In the order of their first rows."""
    each = [_blocks_of(cell, elements) for cell in cells]
    for block in each[0] if len(each) == 1 else heapq.merge(*each, key=lambda b: b.box[0][0]):
        check()
        yield block


def store(kernel: BlockKernel, parts: Iterator[Block], target: Array, lag: int | None) -> None:
    """With a `lag`, blocks wait until no operand reaches back to their rows."""
    if lag is None or not target.ndim:
        for box, operands in parts:
            kernel.store(operands, target[slices_of(box)])
        return
    waiting: collections.deque[tuple[Box, Array]] = collections.deque()
    for box, operands in parts:
        while waiting and waiting[0][0][0][1] + lag <= box[0][0]:
            done, values = waiting.popleft()
            target[slices_of(done)] = values
        waiting.append((box, values := np.empty(shape_of(box), target.dtype)))
        kernel.store(operands, values)
    for done, values in waiting:
        target[slices_of(done)] = values


def accumulate(
    kernel: BlockKernel, parts: Iterator[Block], total: Array, reduction: Reduction
) -> None:
    """If the kernel has two results, the second is a vector to multiply by, or a mask."""
    ufunc, axes, keepdims = reduction
    total = total if keepdims else np.expand_dims(total, axes)
    for box, operands in parts:
        x, *second = kernel.values(operands, shape_of(box))
        own = total[tuple(slice(None) if a in axes else slice(*b) for a, b in enumerate(box))]
        if second and second[0].dtype == bool:
            partial = masks.take(x, second[0], masks.index_for(second[0])).sum()
        elif second:
            partial = _product(x, second[0], axes[0]).reshape(own.shape)
        elif ufunc is np.add and x.dtype == bool and total.dtype == np.intp and total.size == 1:
            partial = np.count_nonzero(x)  # Twenty times as fast as a sum.
        else:
            partial = ufunc.reduce(x, axes, total.dtype, keepdims=True)
        ufunc(own, partial, out=own)


def _product(x: Array, vector: Array, axis: int) -> Any:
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


def _blocks_of(cell: Cell, elements: int) -> Iterator[Block]:
    for spans in blocks_of(shape_of(cell.box), elements):
        operands = [_values(x[*spans, ...]) if type(x) in _ARRAYS else x for x in cell.operands]
        shifts = zip(spans, cell.box, strict=True)
        yield Block(tuple((span.start + by, span.stop + by) for span, (by, _) in shifts), operands)


def _values(x: Array | Count) -> Array:
    return np.arange(x.numbers.start, x.numbers.stop) if isinstance(x, Count) else x
