"""A program on a custom device, which keeps its own values and sees each instruction as an op."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._base.boxes import shape_of, slices_of
from parallel_device._kernels.code import cast, identity_of, needed_for, where
from parallel_device._rank.component import Stored
from parallel_device._rank.context import StepContext
from parallel_device._sharding.fusion import sweep
from parallel_device._sharding.fusion.nodes import BlockCall, Count, Placeholder
from parallel_device._sharding.fusion.routes import RankWork
from parallel_device._sharding.fusion.tasks import Call, Make, Pass, Reduce, Write
from parallel_device._sharding.views import BlockSlice
from parallel_device.collectives import all_reduce
from parallel_device.collectives._blocks import exchange_pieces


class UnfusedRunner:
    """A custom device never changes a value, so here every op makes a new one."""

    def __init__(self, context: StepContext) -> None:
        self.slots: dict[int, Any] = {}
        self.parameters: Sequence[Any] = ()
        self.spares = collections.deque[Any](maxlen=0)
        self._rank = context.rank
        component: Any = context.component
        self._op: Callable[..., Stored] = functools.partial(component.apply, context.holdings)

    def call(self, task: Call) -> sweep.Errors:
        call: BlockCall = self.parameters[task.parameter]

        def argument(leaf: Any) -> Any:
            return self.slots[task.sources[leaf.number]] if type(leaf) is Placeholder else leaf

        own = () if call.per_rank is None else (call.per_rank[self._rank],)
        args, kwargs = nests.map_leaves(argument, ((*own, *call.args), call.kwargs))
        self.slots[task.slot] = self._op(task.name, call.fn, *args, **kwargs)
        return ()

    def run_pass(self, task: Pass, work: RankWork) -> sweep.Errors:
        pieces, outcome = self._pieces(task, work), task.outcome
        cells = [(cell[1], self._compute(task, pieces, *cell)) for cell in work.cells]
        if isinstance(outcome, Make):
            for number, (slot, dtype, shapes, _) in enumerate(outcome.outputs):
                self.slots[slot] = self._joined(shapes[self._rank], dtype, cells, number)
        elif isinstance(outcome, Write):
            block = self.slots[outcome.old]
            if work.target is not None:
                values = self._joined(work.target.shape, outcome.output.dtype, cells, 0)
                block = self._op("setitem", functools.partial(_written, work.target), block, values)
            self.slots[outcome.output.slot] = block
        else:
            self.slots[outcome.output.slot] = self._reduced(outcome, work, cells, task)
        return ()

    def values_of(self, block: Stored) -> None:
        """The driver asks for them if it needs them."""

    def _pieces(self, task: Pass, work: RankWork) -> list[list[Any]]:
        """For each source: this rank's part of it, and then its halos, which alone are copied."""
        pieces: list[list[Any]] = []
        for read, own, halos in zip(task.reads, work.slices, work.halos, strict=True):
            block = self.slots[read.slot]
            pieces.append(
                [own and self._sliced(block, own), *(np.empty(n, block.dtype) for n in halos)]
            )
        if task.has_halos:
            outgoing = {
                rank: [self._part(pieces[source][0], index).load() for source, _, index in sent]
                for rank, sent in work.sends.items()
            }
            incoming = {
                rank: [pieces[source][piece][index] for source, piece, index in received]
                for rank, received in work.receives.items()
            }
            exchange_pieces(outgoing, incoming, False)
        return pieces

    def _compute(
        self, task: Pass, pieces: list[list[Any]], box: Any, _: Any, indices: Any
    ) -> list[Any]:
        inputs: dict[int, Any] = {}
        for read, (source, piece, index) in zip(task.reads, indices, strict=True):
            inputs[read.position] = self._part(pieces[source][piece], index)
        for position, number in task.constants:
            if type(x := self.parameters[number]) is Count:
                x = np.array(x[slices_of(box)].numbers, x.dtype)
            elif type(x) is np.ndarray:
                x = np.broadcast_to(x, task.shape)[slices_of(box)]
            inputs[position] = x
        leaves = [place for place, instruction in enumerate(task.code) if instruction.fn is None]
        values = {place: inputs[position] for position, place in enumerate(leaves)}
        for place in needed_for(task.code, task.results):
            fn, operands, dtype = task.code[place]
            values[place] = self._apply(fn, [values[own] for own in operands], shape_of(box), dtype)
        return [values[place] for place in task.results]

    def _apply(self, fn: Any, operands: list[Any], shape: Shape, dtype: DType) -> Stored:
        """One instruction, under NumPy's name and with NumPy's arguments where it has such."""
        if fn is cast:
            result = operands[0]
        elif fn is where or isinstance(fn, np.ufunc):
            result = self._op(fn.__name__, np.where if fn is where else fn, *operands)
        else:
            result = self._op(
                fn.__name__, functools.partial(_into_new, fn, shape, dtype), *operands
            )
        if not isinstance(result, Stored):
            return self._op("full", np.full, shape, result, dtype)
        if result.dtype != dtype:
            result = self._op("astype", np.astype, result, dtype)
        return (
            result
            if result.shape == shape
            else self._op("broadcast_to", np.broadcast_to, result, shape)
        )

    def _reduced(self, outcome: Reduce, work: RankWork, cells: Any, task: Pass) -> Stored:
        (_, dtype, shapes, _), (ufunc, axes, _), group = outcome
        name, shape = sweep.ACROSS_RANKS[ufunc], shapes[self._rank]
        if work.box is None:
            total = self._op("full", np.full, shape, identity_of(ufunc, dtype), dtype)
        else:
            values = self._joined(shape_of(work.box), dtype, cells, 0)
            total = self._op(
                name, getattr(np, name), values, axis=axes, keepdims=outcome.reduction.keepdims
            )
            total = self._apply(cast, [total], shape, dtype)
        if group == ():
            return total
        return self._op(
            "all_reduce", lambda x: all_reduce(x, name, group=group).astype(dtype), total
        )

    def _joined(self, shape: Shape, dtype: DType, cells: Any, number: int) -> Stored:
        """The cells' results of that number, as one block."""
        if len(cells) == 1:
            return cells[0][1][number]  # type: ignore[no-any-return]
        block = self._op("zeros", np.zeros, shape, dtype)
        for box, results in cells:
            write = functools.partial(_written, operator.itemgetter(slices_of(box)))
            block = self._op("setitem", write, block, results[number])
        return block

    def _sliced(self, block: Stored, own: BlockSlice) -> Stored:
        block = self._part(block, own.cut)
        if own.order != tuple(range(len(own.order))):
            block = self._op("transpose", np.transpose, block, own.order)
        return (
            block if block.shape == own.shape else self._op("reshape", np.reshape, block, own.shape)
        )

    def _part(self, x: Any, index: Any) -> Any:
        if not isinstance(x, Stored):
            return x[index]
        items = zip(index, x.shape, strict=False)
        is_all = all(type(own) is slice and own.indices(n) == (0, n, 1) for own, n in items)
        return x if is_all else self._op("getitem", operator.getitem, x, index)


def _written(part_of: Any, block: Array, values: Array) -> Array:
    block = block.copy()
    part_of(block)[...] = values
    return block


def _into_new(fn: Any, shape: Shape, dtype: DType, *operands: Any) -> Array:
    whole = (np.broadcast_to(x, shape) if np.ndim(x) else x for x in operands)
    fn(*whole, out=(out := np.empty(shape, dtype)))
    return out
