"""From groups of statements to a batch of passes: their code, their layout and their memory."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._base.boxes import shape_of
from parallel_device._fusion.layouts import Mesh
from parallel_device._fusion.passes import Batch, Make, Pass, Read, Reduce, Write
from parallel_device._fusion.shares import Division, Share, divide
from parallel_device._fusion.statements import Reduction, Statement, Storage, View
from parallel_device._fusion.window import NEW, Window
from parallel_device._kernels.code import WEAK_TYPES, Instruction, cast
from parallel_device._sharding.tiling import Cut, Tiling


class Plan:
    """Making one changes no storage."""

    def __init__(
        self, mesh: Mesh, groups: Sequence[list[Statement]], kept: Collection[Storage]
    ) -> None:
        self._mesh = mesh
        self._slots: dict[Storage, int] = {}
        self._passes: list[Pass] = []
        self._shares: list[list[Share]] = []
        self._idle: list[Storage] = []  # Read for the last time, but not yet freed.
        self.inputs: list[Storage] = []
        self.tilings: dict[Storage, Tiling] = {}  # Of all that it makes or writes to.
        self.statements: list[dict[int, Statement]] = []  # Of each pass, by instruction.
        codes = [_Code(group) for group in groups]
        last_use = {storage: code for code in codes for storage in code.storages}
        for code in codes:
            ending = [s for s in code.storages if last_use[s] is code and s not in kept]
            self._add(code, ending)
        self.outputs = [storage for storage in self.tilings if storage in kept]

    def batch(self, shown: Storage | None) -> Batch:
        inputs, outputs = ([self._slots[s] for s in each] for each in (self.inputs, self.outputs))
        private = {self._slots[storage] for storage in self.inputs if storage.is_private}
        slot = self._slots[shown] if shown in self.outputs and shown else None
        return Batch(self._passes, inputs, private, outputs, slot)

    def shares(self) -> list[tuple[Share, ...]]:
        """For each rank, its share of each pass."""
        return list(zip(*self._shares, strict=True))

    def _add(self, code: _Code, ending: list[Storage]) -> None:
        root = code.root
        target, into = root.target, root.window
        for storage in code.storages:
            if storage not in self._slots:
                self._slots[storage] = len(self._slots)
                if storage is not target or into is not None:
                    self.inputs.append(storage)
        sources = tuple((self._tiling(storage), window) for storage, window in code.views)
        division = divide(self._mesh, root.shape, sources, self._tiling(target), into)
        lags = {w: _lag(w, into) for s, w in code.views if s is target and into and w != into}
        outcome: Make | Write | Reduce
        if into is not None:
            outcome = Write(max((lag for lag in lags.values() if lag is not None), default=None))
            self.tilings[target] = division.tiling
        else:
            outcome = self._making(code, division, ending)
        frees: list[int] = []
        if into is None:
            frees, self._idle = [self._slots[storage] for storage in self._idle], []
        self._idle += ending
        operands = [
            Read(self._slots[x.storage], x.storage is target and lags.get(x.window, 0) is None)
            if type(x) is View
            else x
            for x in code.operands
        ]
        work = root.shape, tuple(code.instructions), operands, division.has_halos, frees
        self._passes.append(
            Pass(code.name, code.lines, *work, self._slots[target], target.dtype, outcome)
        )
        self._shares.append(division.shares)
        self.statements.append(code.statements)

    def _making(self, code: _Code, division: Division, ending: list[Storage]) -> Make | Reduce:
        target, reduction, tiling = code.root.target, code.root.reduction, division.tiling
        if reduction is not None:
            self.tilings[target] = reduced = _reduced(tiling, reduction)
            group = tiling.group(tiling.splitting(reduction.axes))
            return Reduce(_block_shapes(reduced), reduction, group)
        self.tilings[target] = tiling
        shifted = {storage for storage, window in code.views if window != storage.whole}
        for spares in ending, self._idle:
            for spare in spares:
                is_ours = spare is not target and (spare.is_private or spare in self.tilings)
                fits = spare.dtype == target.dtype and self._tiling(spare) == tiling
                if is_ours and fits and spare not in shifted:
                    spares.remove(spare)
                    return Make(_block_shapes(tiling), self._slots[spare])
        return Make(_block_shapes(tiling), None)

    def _tiling(self, storage: Storage) -> Any:
        return self.tilings.get(storage) or storage.tiling


class _Code:
    """One group's instructions, in which each operand is read only once."""

    def __init__(self, group: list[Statement]) -> None:
        self.root = group[-1]
        self.instructions: list[Instruction] = []
        self.operands: list[Any] = []
        self.statements: dict[int, Statement] = {}
        self._places: dict[View, int] = {}
        for statement in group:
            operands = tuple(map(self._place_of, statement.operands))
            target, place = statement.target, len(self.instructions)
            last = self.instructions[-1]
            is_idle = statement.fn is cast and operands == (place - 1,) and last.fn is not None
            if is_idle and last.dtype == target.dtype and statement.reduction is None:
                place -= 1
            else:
                self.instructions.append(Instruction(statement.fn, operands, target.dtype))
                self.statements[place] = statement
            self._places[View(target, target.whole)] = place
        self.views = [operand for operand in self.operands if type(operand) is View]
        self.storages = dict.fromkeys([*(view.storage for view in self.views), self.root.target])
        names = [statement.fn.__name__ for statement in self.statements.values()]
        self.name = names[0] if len(names) == 1 else "fused"
        counts = collections.Counter(statement.origin.line for statement in group)
        counts[self.root.origin.line] = counts.pop(self.root.origin.line)
        self.lines = {line: count / len(group) for line, count in counts.items()}

    def _place_of(self, operand: Any) -> int:
        place = len(self.instructions)
        if type(operand) is View:
            if (known := self._places.setdefault(operand, place)) != place:
                return known
            operand, dtype = View(operand.storage, operand.window.compact()), operand.storage.dtype
        else:
            kind = type(operand)
            dtype = kind if kind in WEAK_TYPES else getattr(operand, "dtype", np.dtype(bool))
        self.operands.append(operand)
        self.instructions.append(Instruction(None, (), dtype))
        return place


def _lag(read: Window, written: Window) -> int | None:
    """How many rows `read` reaches back, if it is `written` shifted."""
    if read[1:] != written[1:]:
        return None
    if not written.axes or (axis := written.axes[0]) == NEW:
        return 0
    return max(0, math.ceil((written.starts[axis] - read.starts[axis]) / written.steps[0]))


def _reduced(tiling: Tiling, reduction: Reduction) -> Tiling:
    _, axes, keepdims = reduction
    cuts = enumerate(tiling.cuts)
    return tiling.with_cuts(
        [Cut.whole(1) if a in axes else cut for a, cut in cuts if keepdims or a not in axes]
    )


@functools.lru_cache(maxsize=256)
def _block_shapes(tiling: Tiling) -> list[Shape]:
    return list(map(shape_of, tiling.boxes()))
