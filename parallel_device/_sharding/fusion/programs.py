"""From an outline of nodes to their program: each pass's code, its routes and its memory."""

from __future__ import annotations

import collections
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

from parallel_device._base.arrays import Shape
from parallel_device._base.boxes import shape_of
from parallel_device._kernels.code import Code, Instruction, cast
from parallel_device._sharding.fusion.buffers import BufferType
from parallel_device._sharding.fusion.grouping import FusedGroup, Outline, fuse
from parallel_device._sharding.fusion.nodes import Kind
from parallel_device._sharding.fusion.routes import RankWork, divide
from parallel_device._sharding.fusion.tasks import (
    Call,
    Frees,
    Make,
    Output,
    Pass,
    RankProgram,
    Read,
    Reduce,
    Write,
)
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import NEW, StridedView

# For each view of its target that a write reads: how many rows it reaches back, if it is a shift.
_Lags = dict[tuple[int, StridedView], int | None]


class Program:
    """Each rank's tasks for an outline. It has no buffers or values, so like nodes share one.

    Attributes:
        inputs, outputs: The slots of the buffers that it takes and gives.
        computed, stored: The slots of those that it computes, and of those that it ever stores.
        private: The slots whose memory nothing else shows once it has run.
        nodes: For each task, the place of the node behind each instruction.
        peak_bytes, largest: The most new memory that it holds at once, and its largest new buffer.
        held_bytes: How much more memory is held afterwards.
    """

    def __init__(
        self, outline: tuple[tuple[Any, ...], ...], kept: frozenset[int], private: frozenset[int]
    ) -> None:
        self._nodes, self._kept = [Outline(*node) for node in outline], kept
        groups = fuse(self._nodes, kept)
        members = [[self._nodes[place] for place in group.members] for group in groups]
        self.computed = {node.target for own in members for node in own}
        self.stored = {self._nodes[place].target for group in groups for place in group.stored}
        self._kinds = {node.target: node.op.result for node in self._nodes}
        last_use = {}
        for number, own in enumerate(members):
            for slot, kind, _ in (read for node in own for read in node.reads()):
                self._kinds[slot], last_use[slot] = kind, number
        self.inputs = sorted(last_use.keys() - self.computed)
        self.outputs = sorted(self.stored & kept)
        self.private, self.nodes = set(private), list[dict[int, int]]()
        self.held_bytes = self.peak_bytes = 0
        self.largest = max(self.stored, key=lambda slot: self._kinds[slot].nbytes, default=-1)
        dying = collections.defaultdict(list)
        for slot, number in last_use.items():
            if slot not in kept and (slot in self.stored or slot not in self.computed):
                dying[number].append(slot)
        tasks = [self._task(group, dying[number]) for number, group in enumerate(groups)]
        count = math.prod(size for _, size in self._nodes[0].op.result.tiling.mesh)
        own_tasks = (
            [(task, work[rank] if work else None) for task, work in tasks] for rank in range(count)
        )
        self.ranks = [RankProgram(own, self.inputs, self.outputs, kept) for own in own_tasks]

    def _task(
        self, group: FusedGroup, dying: list[int]
    ) -> tuple[Pass | Call, list[RankWork] | None]:
        root = self._nodes[group.members[-1]]
        lines = collections.Counter(_line_of(self._nodes[place]) for place in group.members)
        lines[_line_of(root)] = lines.pop(_line_of(root))
        shares = {line: count / len(group.members) for line, count in lines.items()}
        if root.op.kind is not Kind.CALL:
            return self._pass(group, root, dying, shares)
        parameter, *sources = root.operands
        self._allocate(root.target)
        if not root.op.is_fresh:
            self.private -= {root.target, *sources}
        self.nodes.append({0: group.members[0]})
        return Call(root.op.fn, shares, self._free(dying), ~parameter, sources, root.target), None

    def _pass(
        self, group: FusedGroup, root: Outline, dying: list[int], lines: dict[str, float]
    ) -> tuple[Pass, list[RankWork]]:
        code, op = _Code(self._nodes, group), root.op
        sources = tuple((self._kinds[slot].tiling, view) for _, slot, view in code.reads)
        division = divide(sources, op.tiling or op.result.tiling, op.into)
        outcome: Make | Write | Reduce
        lags: _Lags = {}
        if op.into is not None:
            outcome, lags = self._write(root, op.into, code, dying)
        elif op.reduction is not None:
            ranks = division.tiling.group(division.tiling.splitting(op.reduction.axes))
            outcome = Reduce(self._output(root.target, None), op.reduction, ranks)
        else:
            outcome = self._make(group, code, dying)
        outputs = outcome.outputs if isinstance(outcome, Make) else [outcome.output]
        reads = [Read(at, slot, lags.get((slot, view), 0) is None) for at, slot, view in code.reads]
        reused = {output.reuses for output in outputs}
        in_place = any(read.slot in reused and not read.must_copy for read in reads)
        self.nodes.append(code.nodes)
        work = op.shape, _shared(tuple(code.instructions)), code.results, reads, code.constants
        task = Pass(
            code.name, lines, self._free(dying), *work, division.has_halos, in_place, outcome
        )
        return task, division.work

    def _write(
        self, root: Outline, into: StridedView, code: _Code, dying: list[int]
    ) -> tuple[Write, _Lags]:
        """Plan a write, in place if nothing else needs the old values."""
        old = root.operands[-1]
        if old not in dying or old not in self.private:
            return Write(self._output(root.target, None), old, None), {}
        dying.remove(old)
        shifted = (view for _, slot, view in code.reads if slot == old and view != into)
        lags = {(old, view): _lag(view, into) for view in shifted}
        longest = max((lag for lag in lags.values() if lag is not None), default=None)
        return Write(self._output(root.target, old), old, longest), lags

    def _make(self, group: FusedGroup, code: _Code, dying: list[int]) -> Make:
        """Plan a map, whose results take the memory of dying operands where they can."""
        shifted = {slot for _, slot, view in code.reads if view != self._kinds[slot].whole}
        targets = [self._nodes[place].target for place in group.stored]
        return Make([self._output(slot, self._spare(slot, dying, shifted)) for slot in targets])

    def _spare(self, target: int, dying: list[int], shifted: set[int]) -> int | None:
        """Take an operand that the target can overwrite."""
        wanted = self._kinds[target]
        for spare in dying:
            kind = self._kinds[spare]
            fits = kind.dtype == wanted.dtype and kind.tiling == wanted.tiling
            if fits and spare in self.private and spare not in shifted:
                dying.remove(spare)
                return spare
        return None

    def _output(self, slot: int, reuses: int | None) -> Output:
        kind = self._kinds[slot]
        self._allocate(slot, is_new=reuses is None)
        return Output(slot, kind.dtype, _block_shapes(kind.tiling), reuses)

    def _allocate(self, slot: int, is_new: bool = True) -> None:
        self.private.add(slot)
        self.held_bytes += self._kinds[slot].nbytes * is_new

    def _free(self, dying: list[int]) -> Frees:
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        self.held_bytes -= sum(self._kinds[slot].nbytes for slot in dying)
        return [(slot, slot in self.private) for slot in dying]


program_for = functools.lru_cache(maxsize=512)(Program)


class _Code:
    """One group's instructions, in which each operand is read only once."""

    def __init__(self, nodes: Sequence[Outline], group: FusedGroup) -> None:
        self.instructions: list[Instruction] = []
        self.reads: list[tuple[int, int, StridedView]] = []  # The position, slot and view of each.
        self.constants: list[tuple[int, int]] = []
        self.nodes: dict[int, int] = {}
        self._places: dict[Any, int] = {}
        for member in group.members:
            op, slots, target, _, _ = nodes[member]
            pairs = list(zip(slots, op.operands, strict=True))[: -1 if op.into else None]
            operands = tuple(self._place_of(*pair) for pair in pairs)
            place, last = len(self.instructions), self.instructions[-1]
            is_idle = op.fn is cast and operands == (place - 1,) and last.dtype == op.result.dtype
            if is_idle and last.fn and len(group.stored) == 1 and op.reduction is None:
                place -= 1
            else:
                self.instructions.append(Instruction(op.fn, operands, op.result.dtype))
                self.nodes[place] = member
            self._places[target, op.result.whole] = place
        stored = (nodes[place] for place in group.stored)
        self.results = tuple(self._places[node.target, node.op.result.whole] for node in stored)
        names = [nodes[member].op.fn.__name__ for member in self.nodes.values()]
        self.name = names[0] if len(names) == 1 else "fused"

    def _place_of(self, slot: int, about: Any) -> int:
        place, position = len(self.instructions), len(self.reads) + len(self.constants)
        if slot < 0:
            self.constants.append((position, ~slot))
            dtype = about
        else:
            kind: BufferType = about[0]
            if (known := self._places.setdefault((slot, about[1]), place)) != place:
                return known
            self.reads.append((position, slot, about[1].compact()))
            dtype = kind.dtype
        self.instructions.append(Instruction(None, (), dtype))
        return place


@functools.lru_cache(maxsize=1024)
def _shared(code: Code) -> Code:
    """One object for equal code, so that a program's pickle has it once."""
    return code


def _line_of(node: Outline) -> str:
    return f"{os.path.basename(node.filename)}:{node.lineno}"


def _lag(read: StridedView, written: StridedView) -> int | None:
    """How many rows `read` reaches back, if it is `written` shifted."""
    if read[1:] != written[1:]:
        return None
    if not written.axes or (axis := written.axes[0]) == NEW:
        return 0
    return max(0, math.ceil((written.starts[axis] - read.starts[axis]) / written.steps[0]))


@functools.lru_cache(maxsize=256)
def _block_shapes(tiling: Tiling) -> list[Shape]:
    return list(map(shape_of, tiling.boxes()))
