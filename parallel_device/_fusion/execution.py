"""A batch, on one rank: each pass gets its halos and its memory, and is swept."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape, hollow, writable
from parallel_device._base.boxes import shape_of, slices_of
from parallel_device._base.text import add_note
from parallel_device._fusion import sweep
from parallel_device._fusion.passes import Batch, Make, Note, Pass, Read, Reduce, Write
from parallel_device._fusion.shares import Share, Spot
from parallel_device._fusion.statements import Count
from parallel_device._kernels.kernel import words_of
from parallel_device._rank.context import current
from parallel_device.collectives import all_reduce
from parallel_device.collectives._arithmetic import accumulator_for
from parallel_device.collectives._blocks import exchange_pieces

# Threads hand over the GIL at every call, which costs small blocks more than the cache gives them.
BLOCK_BYTES = {"threads": 2 * 1024 * 1024, "processes": 256 * 1024}
# Where no value goes through memory, only cancellation needs blocks.
_LARGE_BLOCK_BYTES = 32 * 1024 * 1024
_ACROSS_RANKS: dict[np.ufunc, str] = {np.add: "sum", np.multiply: "prod"}
_ACROSS_RANKS |= {np.maximum: "max", np.minimum: "min", np.logical_or: "max", np.logical_and: "min"}


def run_batch(shares: Sequence[Share], sealed: Sequence[Batch], *blocks: Any) -> tuple[Any, ...]:
    [batch] = sealed
    rank = _Rank(dict(zip(batch.inputs, blocks, strict=True)), set(batch.private))
    with np.errstate(all="log", under="ignore", call=rank):
        for number, each in enumerate(batch.passes):
            rank.number = number
            try:
                rank.run(each, shares[number])
            except Exception as error:
                add_note(error, f"It comes from the op issued at {', '.join(each.lines)}.")
                raise
    shown = None if batch.shown is None else rank.slots[batch.shown]
    shown = np.array(shown) if isinstance(shown, np.ndarray) else None
    rank.context.note = Note(rank.errors, shown) if rank.errors or shown is not None else None
    return tuple(map(rank.slots.pop, batch.outputs))


class _Rank:
    def __init__(self, slots: dict[int, Any], private: set[int]) -> None:
        self.context = current("A fused pass")
        self.slots = slots
        self.number = 0  # Of the pass under way.
        self.errors: set[tuple[int, int, str]] = set()
        self._private = private
        self._meter = self.context.meter
        self._is_abstract = not all(isinstance(block, np.ndarray) for block in slots.values())

    def write(self, message: str) -> None:
        """NumPy calls this to log a floating-point error outside a kernel: a reduction's."""
        error = words_of(message).partition(" encountered")[0]
        self.errors.add((self.number, sys.maxsize, f"{error} encountered in reduce"))

    def run(self, each: Pass, share: Share) -> None:
        if self._meter is not None:
            self._meter.turn_to(each.name, [*each.lines][-1])
        for slot in each.frees:
            del self.slots[slot]
        cells, me = self._cells(each, share), self.context.rank
        match each.outcome:
            case Make(shapes, reuses):
                block = (
                    self._new(shapes[me], each.dtype) if reuses is None else self.slots.pop(reuses)
                )
                self._sweep(each, cells, sweep.store, self._open(block), None, reuses)
            case Write(lag):
                block = self._own(each.slot)
                if share.target is not None:
                    target = share.target(self._open(block))
                    self._sweep(each, cells, sweep.store, target, lag, each.slot)
            case Reduce(shapes, reduction, group):
                block = self._new(shapes[me], accumulator_for(each.dtype))
                total = self._open(block)
                if not self._is_abstract:
                    total[...] = _identity(reduction.ufunc, total.dtype)
                self._sweep(each, cells, sweep.accumulate, total, reduction, None)
                if group != ():
                    combined = all_reduce(block, _ACROSS_RANKS[reduction.ufunc], group=group)
                    if not self._is_abstract:
                        total[...] = np.asarray(combined)
                block = block if block.dtype == each.dtype else block.astype(each.dtype)
        self.slots[each.slot] = block
        self._private.add(each.slot)

    def _cells(self, each: Pass, share: Share) -> list[sweep.Cell]:
        reads = [operand for operand in each.operands if type(operand) is Read]
        pieces: list[list[Any]] = []
        for read, lens, halos in zip(reads, share.lenses, share.halos, strict=True):
            block = self._plain(self.slots[read.slot])
            own = None if lens is None else lens(block)
            if read.must_copy and own is not None and not self._is_abstract:
                own = own.copy()
            pieces.append([own, *(self._empty(shape, block.dtype) for shape in halos)])

        def found(spots: list[Spot]) -> list[Array]:
            return [pieces[source][piece][index] for source, piece, index in spots]

        if each.has_halos:
            outgoing = {rank: found(spots) for rank, spots in share.sends.items()}
            incoming = {rank: found(spots) for rank, spots in share.receives.items()}
            exchange_pieces(outgoing, incoming, self._is_abstract)
        cells = []
        for box, inner, spots in share.cells:
            arrays, shape, operands = iter(found(spots)), shape_of(box), []
            for x in each.operands:
                if type(x) is Read:
                    x = next(arrays)
                elif type(x) is np.ndarray:
                    x = np.broadcast_to(x, each.shape)[slices_of(box)]
                elif type(x) is Count:
                    x = x[slices_of(box)]
                is_short = type(x) is np.ndarray and x.shape != shape
                operands.append(np.broadcast_to(x, shape) if is_short else x)
            cells.append(sweep.Cell(inner, operands))
        return cells

    def _sweep(
        self,
        each: Pass,
        cells: list[sweep.Cell],
        way: Callable[..., None],
        target: Array,
        option: Any,
        overwritten: int | None,
    ) -> None:
        if not cells:
            return
        if not self._is_abstract:
            code, results = each.code, [len(each.code) - 1]
            if way is sweep.accumulate:
                code, results = code[:-1], list(code[-1].operands)
            in_place = (overwritten, False) in [x for x in each.operands if type(x) is Read]
            kernel = sweep.BlockKernel(code, results, in_place and option is None)
            elements = _block_elements(each, kernel, self.context.transport.shares_objects)
            parts = sweep.blocks(cells, elements, self.context.waits.check_cancelled)
            way(kernel, parts, target, option)
            self.errors.update((self.number, *error) for error in kernel.errors)
        if self._meter is not None:
            _charge(self._meter, each, cells, target.nbytes)

    def _new(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """A block as a device holds it."""
        block = self._empty(shape, dtype)
        block.setflags(write=False)
        return block if self._meter is None else self._meter.outputs([block], self._is_abstract)[0]

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return hollow(shape, dtype) if self._is_abstract else np.empty(shape, dtype)

    def _own(self, slot: int) -> Any:
        """The block in that slot, or a copy of it if others can see it."""
        block = self.slots[slot]
        if slot in self._private:
            return block
        copy = self._new(block.shape, block.dtype)
        if not self._is_abstract:
            self._open(copy)[...] = self._plain(block)
        return copy

    def _open(self, block: Any) -> Array:
        plain = self._plain(block)
        return plain if self._is_abstract else writable(plain, in_place=True)

    def _plain(self, block: Any) -> Array:
        return hollow(block.shape, block.dtype) if self._is_abstract else np.asarray(block)


def _block_elements(each: Pass, kernel: sweep.BlockKernel, shares_gil: bool) -> int:
    is_direct = True
    match each.outcome:
        case Reduce():
            is_direct = not kernel.computed
        case Write(lag):
            is_direct = lag is None
    is_direct &= Count not in map(type, each.operands)
    widest = max(dtype.itemsize for _, _, dtype in each.code if isinstance(dtype, np.dtype))
    nbytes = (
        _LARGE_BLOCK_BYTES if is_direct else BLOCK_BYTES["threads" if shares_gil else "processes"]
    )
    return max(nbytes // max(widest, 1), 1)


def _charge(meter: Any, each: Pass, cells: list[sweep.Cell], written: int) -> None:
    """As one kernel, which reads each array once however many windows it has on it."""
    count = sum(math.prod(shape_of(cell.box)) for cell in cells)
    read = {
        operand.slot: sum(_distinct_bytes(cell.operands[number]) for cell in cells)
        for number, operand in enumerate(each.operands)
        if type(operand) is Read
    }
    flops = count * sum(fn is not None for fn, _, _ in each.code)
    meter.charge(each.name, flops, written + sum(read.values()), 0, each.dtype)
    meter.share_out(each.lines)


def _distinct_bytes(x: Array) -> int:
    is_hollow = not any(x.strides)  # A stand-in for an abstract array.
    lengths = (n for n, stride in zip(x.shape, x.strides, strict=True) if stride or is_hollow)
    return math.prod(lengths) * x.itemsize


def _identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    if ufunc.identity is not None:
        return ufunc.identity
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max
    return ufunc is np.minimum if dtype.kind == "b" else -np.inf if ufunc is np.maximum else np.inf
