"""A program, on one rank: each pass gets its halos and its memory, and is swept."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Block, Simulated, meta_array
from parallel_device._base.boxes import shape_of, slices_of
from parallel_device._base.text import add_note
from parallel_device._kernels.code import Code
from parallel_device._kernels.float_errors import ErrorLog
from parallel_device._kernels.kernel import kernel_for
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.custom_component import CustomComponent
from parallel_device._sharding.fusion import sweep
from parallel_device._sharding.fusion.nodes import BlockCall, Count, Placeholder, Reduction
from parallel_device._sharding.fusion.routes import PieceIndex, RankWork
from parallel_device._sharding.fusion.sweep import Cell, Errors
from parallel_device._sharding.fusion.tasks import (
    Binding,
    Call,
    Make,
    Note,
    Output,
    Pass,
    RankProgram,
    Reduce,
    Write,
)
from parallel_device._sharding.fusion.unfused import UnfusedRunner
from parallel_device.collectives import all_reduce
from parallel_device.collectives._arithmetic import accumulator_for
from parallel_device.collectives._blocks import exchange_pieces

# Threads hand over the GIL at every call, which costs small blocks more than the cache gives them.
BLOCK_BYTES = {"threads": 2 * 1024 * 1024, "processes": 256 * 1024}
# Where no value goes through memory, only cancellation needs blocks.
_LARGE_BLOCK = 4 * 1024 * 1024
_MOST_SPARES = 4


def run_programs(
    programs: Sequence[RankProgram], bindings: Sequence[Binding], shown: int | None, *blocks: Any
) -> tuple[Any, ...]:
    """Run a step's programs, and give its outputs, of which `shown` also goes to the driver.

    The first binding is the whole step's, and the others are the programs'.
    """
    context, errors, (whole, *bindings) = current("A fused pass"), _TaskLog(), bindings[:]
    runner, held = _runner_for(context, blocks), dict(zip(whole.inputs, blocks, strict=True))
    with errors.capturing():
        for errors.program, program in enumerate(programs[:]):
            inputs, outputs, runner.parameters = bindings[errors.program]
            for slot, number in zip(program.inputs, inputs, strict=True):
                runner.slots[slot] = held[number] if slot in program.kept else held.pop(number)
            for errors.task, (task, work) in enumerate(program.tasks):
                _run_task(context, runner, task, work, errors)
            held.update(zip(outputs, map(runner.slots.pop, program.outputs), strict=True))
            runner.slots.clear()
    values = None if shown is None else runner.values_of(held[shown])
    context.note = Note(errors.found, values) if errors.found or values is not None else None
    return tuple(map(held.pop, whole.outputs))


def _runner_for(context: StepContext, blocks: Sequence[Any]) -> _Runner | UnfusedRunner:
    if isinstance(context.component, CustomComponent):
        return UnfusedRunner(context)
    if context.meter is None:
        return _Runner(context)
    is_abstract = any(isinstance(x, Simulated) and not isinstance(x, np.ndarray) for x in blocks)
    return _AbstractRunner(context) if is_abstract else _MeteredRunner(context)


def _run_task(
    context: StepContext,
    runner: _Runner | UnfusedRunner,
    task: Pass | Call,
    work: RankWork | None,
    errors: _TaskLog,
) -> None:
    if context.meter is not None:
        context.meter.turn_to(task.name, [*task.lines][-1])
    errors.op_name = "reduce" if type(task) is Pass and type(task.outcome) is Reduce else ""
    try:
        found = runner.call(task) if type(task) is Call else runner.run_pass(task, work)  # type: ignore[arg-type]
    except Exception as error:
        add_note(error, f"It comes from the op issued at {', '.join(task.lines)}.")
        raise
    for place, message in found:
        errors.found.add((errors.program, errors.task, place, message))
    for slot, is_reusable in task.frees:
        if is_reusable:
            runner.spares.append(runner.slots[slot])
        del runner.slots[slot]


def reserve(nbytes: int) -> None:
    """Raise unless this rank could have that much memory."""
    current("reserve").component.empty((nbytes,), np.dtype(np.uint8))


class _TaskLog(ErrorLog):
    """Takes the floating-point errors that come outside a kernel."""

    def __init__(self) -> None:
        self.found: set[tuple[int, int, int, str]] = set()
        self.program, self.task = 0, 0

    def record(self, message: str) -> None:
        self.found.add((self.program, self.task, sys.maxsize, message))


class _Runner:
    """Runs tasks on the blocks of the rank's component."""

    _is_abstract = False

    def __init__(self, context: StepContext) -> None:
        self.slots: dict[int, Any] = {}
        self.parameters: Sequence[Any] = ()
        # Blocks of no further use. Filling one again is cheaper than new pages.
        self.spares = collections.deque[Any](maxlen=_MOST_SPARES)
        self._context, self._component, self._rank = context, context.component, context.rank
        self._empty = context.component.empty

    def call(self, task: Call) -> Errors:
        call: BlockCall = self.parameters[task.parameter]

        def argument(leaf: Any) -> Any:
            return self.slots[task.sources[leaf.number]] if type(leaf) is Placeholder else leaf

        own = () if call.per_rank is None else (call.per_rank[self._rank],)
        args, kwargs = nests.map_leaves(argument, ((*own, *call.args), call.kwargs))
        self.spares.clear()
        result = call.fn(*args, **kwargs)
        self.slots[task.slot] = np.asarray(result) if isinstance(result, np.generic) else result
        return ()

    def run_pass(self, task: Pass, work: RankWork) -> Errors:
        cells, outcome = self._cells(task, work), task.outcome
        if type(outcome) is Reduce:
            return self._reduce(task, outcome, cells)
        lag, targets = None, []
        for output in outcome.outputs if type(outcome) is Make else [outcome.output]:  # type: ignore[union-attr]
            reuses = output.reuses
            block = self._spare_or_new(output) if reuses is None else self.slots.pop(reuses)
            self.slots[output.slot] = block
            targets.append(self._writable(block))
        if type(outcome) is Write:
            if outcome.output.reuses is None:
                self._copy(self.slots[outcome.old], targets[0])
            if work.target is None:
                return ()
            lag, targets = outcome.lag, [work.target(targets[0])]
        return self._store(task, cells, targets, lag)

    def values_of(self, block: Any) -> Array | None:
        return np.array(block)

    def _cells(self, task: Pass, work: RankWork) -> list[Cell]:
        """The kernel's inputs, in parts of this rank's box within which each is one array."""
        pieces: list[list[Any]] = []
        for read, block_slice, halos in zip(task.reads, work.slices, work.halos, strict=True):
            block, own = self.slots[read.slot], None
            block = block if self._context.meter is None else self._readable(block)
            if block_slice is not None:
                cut, order, shape = block_slice
                own = block[cut].transpose(order).reshape(shape)
            pieces.append(row := [self._copied(own) if read.must_copy and own is not None else own])
            for shape in halos:
                row.append(self._empty(shape, block.dtype))
        if task.has_halos:
            outgoing, incoming = _pieces_at(work.sends, pieces), _pieces_at(work.receives, pieces)
            exchange_pieces(outgoing, incoming, self._is_abstract)
        cells = []
        for box, inner, indices in work.cells:
            inputs: list[Any] = [None] * (len(task.reads) + len(task.constants))
            for read, (source, piece, index) in zip(task.reads, indices, strict=True):
                inputs[read.position] = pieces[source][piece][index]
            for position, number in task.constants:
                if type(x := self.parameters[number]) is np.ndarray:
                    spans = (
                        slice(*span) if n > 1 else slice(None)
                        for span, n in zip(box, x.shape, strict=False)
                    )
                    x = x[*spans, ...]
                inputs[position] = x[slices_of(box)] if type(x) is Count else x
            cells.append((inner, inputs))
        return cells

    def _store(
        self, task: Pass, cells: list[Cell], targets: list[Block], lag: int | None
    ) -> Errors:
        kernel = kernel_for(task.code, task.results)
        elements = _LARGE_BLOCK if lag is None else self._cached_elements(task.code)
        return sweep.store(self._context, kernel, cells, targets, task.in_place, lag, elements)

    def _reduce(self, task: Pass, outcome: Reduce, cells: list[Cell]) -> Errors:
        output, reduction, group = outcome
        block = self._new(output._replace(dtype=accumulator_for(output.dtype)))
        errors = self._accumulate(task, reduction, cells, self._writable(block))
        if group != ():
            total = all_reduce(block, sweep.ACROSS_RANKS[reduction.ufunc], group=group)
            self._copy(total, self._writable(block))
        self.slots[output.slot] = (
            block if block.dtype == output.dtype else block.astype(output.dtype)
        )
        return errors

    def _accumulate(
        self, task: Pass, reduction: Reduction, cells: list[Cell], total: Block
    ) -> Errors:
        is_direct = not any(task.code[place].fn for place in task.code[-1].operands)
        elements = _LARGE_BLOCK if is_direct else self._cached_elements(task.code)
        return sweep.accumulate(self._context, task.code, cells, total, reduction, elements)

    def _cached_elements(self, code: Code) -> int:
        """How many fit the cache, for work whose values go through memory."""
        widest = max(own.dtype.itemsize for own in code if isinstance(own.dtype, np.dtype))
        sharers = "threads" if self._context.transport.shares_objects else "processes"
        return max(BLOCK_BYTES[sharers] // max(widest, 1), 1)

    def _spare_or_new(self, output: Output) -> Any:
        wanted = output.shapes[self._rank], output.dtype
        for place in range(len(self.spares)):
            if (self.spares[place].shape, self.spares[place].dtype) == wanted:
                self.spares.rotate(-place)
                return self.spares.popleft()
        self.spares.clear()
        return self._new(output)

    def _new(self, output: Output) -> Any:
        return self._component.protect(self._empty(output.shapes[self._rank], output.dtype))

    def _readable(self, block: Any) -> Block:
        return block  # type: ignore[no-any-return]

    def _writable(self, block: Any) -> Block:
        return self._component.writable(block)

    def _copied(self, piece: Block) -> Block:
        return piece.copy()

    def _copy(self, source: Any, target: Block) -> None:
        target[...] = self._readable(source)


class _MeteredRunner(_Runner):
    """Also tells a profile or a simulator what each pass costs: as one kernel."""

    def _store(
        self, task: Pass, cells: list[Cell], targets: list[Block], lag: int | None
    ) -> Errors:
        errors = () if self._is_abstract else super()._store(task, cells, targets, lag)
        self._charge(task, cells, sum(target.nbytes for target in targets))
        return errors

    def _accumulate(
        self, task: Pass, reduction: Reduction, cells: list[Cell], total: Block
    ) -> Errors:
        errors = () if self._is_abstract else super()._accumulate(task, reduction, cells, total)
        self._charge(task, cells, total.nbytes)
        return errors

    def _charge(self, task: Pass, cells: list[Cell], written: int) -> None:
        """It reads each array once, however many views it has of it."""
        if cells and (meter := self._context.meter) is not None:
            count = sum(math.prod(shape_of(box)) for box, _ in cells)
            read = {
                slot: sum(_distinct_bytes(inputs[position]) for _, inputs in cells)
                for position, slot, _ in task.reads
            }
            flops = count * sum(fn is not None for fn, _, _ in task.code)
            meter.charge(task.name, flops, written + sum(read.values()), 0, task.code[-1].dtype)
            meter.share_out(task.lines)

    def _new(self, output: Output) -> Any:
        return self._context.meter.outputs([super()._new(output)], self._is_abstract)[0]  # type: ignore[union-attr]

    def _readable(self, block: Any) -> Block:
        return np.asarray(block) if isinstance(block, Simulated) else block

    def _writable(self, block: Any) -> Block:
        return super()._writable(self._readable(block))


class _AbstractRunner(_MeteredRunner):
    """For a simulator's arrays that have no values."""

    _is_abstract = True

    def __init__(self, context: StepContext) -> None:
        super().__init__(context)
        self._empty = meta_array

    def values_of(self, block: Any) -> None:
        return None

    def _readable(self, block: Any) -> Block:
        return meta_array(block.shape, block.dtype)

    def _writable(self, block: Any) -> Block:
        return self._readable(block)

    def _copied(self, piece: Block) -> Block:
        return piece

    def _copy(self, source: Any, target: Block) -> None:
        pass


def _pieces_at(
    routes: dict[int, list[PieceIndex]], pieces: list[list[Any]]
) -> dict[int, list[Block]]:
    found: dict[int, list[Block]] = {}
    for rank, indices in routes.items():
        found[rank] = own = []
        for source, piece, index in indices:
            own.append(pieces[source][piece][index])
    return found


def _distinct_bytes(x: Array) -> int:
    is_meta = not any(x.strides)  # A stand-in for an abstract array.
    lengths = (n for n, stride in zip(x.shape, x.strides, strict=True) if stride or is_meta)
    return math.prod(lengths) * x.itemsize
