"""The tables that tell runtime.ll how to take a kernel through arrays of one shape and layout."""

from __future__ import annotations

import array
import math
from collections.abc import Sequence
from typing import NamedTuple

from parallel_device._base.arrays import Shape
from parallel_device._kernels import llvm
from parallel_device._kernels.code import assign_buffers, cast
from parallel_device._kernels.compiler import compiler
from parallel_device._kernels.llvm import Access
from parallel_device._kernels.stages import SEVERAL, Loop, LoopCall, Stages

MOST_ARGUMENTS = 512
Strides = tuple[int, ...]

# A tile's buffers should fit the first-level cache, and its elements outweigh the calls on it.
_SCRATCH_BYTES, _SHORTEST_TILE, _LONGEST_TILE = 24 * 1024, 512, 4096
# Shorter rows are copied side by side, so that one call of a loop does many of them.
_SHORT_ROW = 48


def merge_axes(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """The fewest axes, but at least two, that go through the last array in the order of memory."""
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    axes.sort(key=lambda axis: abs(strides[-1][axis]))
    lengths: list[int] = []
    steps: list[list[int]] = []
    for axis in axes:
        own = [each[axis] for each in strides]
        if steps and own == [step * lengths[-1] for step in steps[-1]]:
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
            steps.append(own)
    missing = max(2 - len(lengths), 0)
    steps += [[0] * len(strides)] * missing
    return (1,) * missing + tuple(lengths[::-1]), list(zip(*steps[::-1], strict=True))


class _TileStep(NamedTuple):
    """One call on a tile: a stage or, without one, a copy. The value `~n` is array `n` itself."""

    reads: tuple[int, ...]
    makes: tuple[int, ...]
    stage: LoopCall | None


class Plan:
    """The tables for one kernel on arrays of one layout.

    The arrays are the kernel's inputs and then its outputs. With `in_place`, an output may be one
    of the inputs. `address` is 0 while a loop that the plan needs has yet to be compiled, and
    `is_final` says that the fused loops are there too.
    """

    def __init__(
        self,
        stages: Stages,
        shape: Shape,
        strides: Sequence[Strides],
        in_place: bool,
        copy: Loop,
        is_hot: bool,
    ) -> None:
        self._stages, self._in_place, self._copy, self._is_hot = stages, in_place, copy, is_hot
        self._shape, self._strides = merge_axes(shape, strides)
        self._tables: list[array.array[int]] = []
        self._inputs = len(strides) - len(stages.results)
        self._is_narrow = self._shape[-1] < _SHORT_ROW and self._shape[-2] > 1
        lists = [self._steps(stages.fused), self._steps(stages.single)]
        buffers = [self._buffers(steps) for steps in lists]
        fitting = _SCRATCH_BYTES // max(sum(buffers[0][1]), 1) // 64 * 64
        self.tile = min(max(fitting, _SHORTEST_TILE), _LONGEST_TILE)
        fused, single = (self._link(steps, *own) for steps, own in zip(lists, buffers, strict=True))
        self.is_final = bool(fused and single)
        scratch_bytes = self.tile * max(sum(widths) for _, widths in buffers)
        self.address = single and self._header(scratch_bytes, fused or single, single)

    def _steps(self, stages: list[LoopCall]) -> list[_TileStep]:
        """The stages, with the copies that bring values to buffers and take them to the outputs."""
        names = {n: ~n for n in range(self._inputs) if self._is_flat(n)}
        read = {value for stage in stages for value in stage.reads}
        before = [
            _TileStep((~n,), (n,), None) for n in range(self._inputs) if n in read - names.keys()
        ]
        last, after = stages[-1], []
        for number, value in enumerate(self._stages.results, start=self._inputs):
            # The inputs must stay intact for as long as a later step, or a second try, needs them.
            is_safe = not self._in_place or (last.makes == (value,) and last.blame != SEVERAL)
            if is_safe and self._is_flat(number):
                names[value] = ~number
            else:
                after.append(_TileStep((value,), (~number,), None))

        def named(values: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([names.get(value, value) for value in values])

        return before + [_TileStep(named(s.reads), named(s.makes), s) for s in stages] + after

    def _is_flat(self, number: int) -> bool:
        """Whether one stride leads through all of that array's elements in a tile."""
        *_, row, column = self._strides[number]
        return not self._is_narrow or row == column * self._shape[-1]

    def _buffers(self, steps: list[_TileStep]) -> tuple[dict[int, int], list[int]]:
        values = [value for step in steps for value in step.makes if value >= 0]
        sizes = {value: self._stages.code[value].dtype.itemsize for value in values}
        return assign_buffers([step[:2] for step in steps], sizes)

    def _link(self, steps: list[_TileStep], buffers: dict[int, int], widths: list[int]) -> int:
        """Chain the steps' tables, and return the first's address, or 0 if a loop is missing."""
        following, is_whole = 0, True
        for reads, makes, stage in reversed(steps):
            values = reads + makes
            arguments = [~v if v < 0 else ~(self.tile * sum(widths[: buffers[v]])) for v in values]
            strides = [self._strides[~v][-1] if v < 0 else widths[buffers[v]] for v in values]
            if stage is None or self._is_copy(stage):
                copied = max(values) if stage is None else stage.makes[0]
                size = self._stages.code[copied].dtype.itemsize
                strides += [*(self._row_stride(value, size) for value in values), size]
                loop: Loop | None = self._copy
            else:
                loop = stage.loop or self._compiled_loop(stage, strides)
            is_whole &= loop is not None and len(values) <= MOST_ARGUMENTS
            if loop is not None:
                tables = self._table(arguments), self._table(strides)
                blame = stage.blame if stage else 0
                following = self._table([*loop, blame, len(values), *tables, following])
        return following if is_whole else 0

    def _is_copy(self, stage: LoopCall) -> bool:
        is_cast = len(stage.code) == 2 and stage.code[1].fn is cast
        return is_cast and stage.code[0].dtype == stage.code[1].dtype

    def _row_stride(self, value: int, size: int) -> int:
        return self._strides[~value][-2] if value < 0 else size * self._shape[-1]

    def _compiled_loop(self, stage: LoopCall, strides: list[int]) -> Loop | None:
        places = [*range(len(stage.reads)), *stage.results]
        accesses = tuple(
            Access.ADJACENT
            if stride == stage.code[place].dtype.itemsize
            else (Access.STRIDED if stride else Access.REPEATED)
            for place, stride in zip(places, strides, strict=True)
        )
        text = llvm.render(stage.code, stage.results, accesses)
        functions = compiler.functions_of(text, self._is_hot)
        return None if functions is None else Loop(functions["loop"])

    def _header(self, scratch_bytes: int, fused: int, single: int) -> int:
        """Write the `%Plan` of runtime.ll, and return its address."""
        *outer, rows, columns = self._shape
        tile_rows, tile_columns = self.tile // columns if self._is_narrow else 1, self.tile
        # Tiles are numbered along the columns first, then the rows, then the other axes.
        counts = [-(-columns // tile_columns), -(-rows // tile_rows), *outer[::-1]]
        strides = [
            step
            for *others, row, column in self._strides
            for step in (column * tile_columns, row * tile_rows, *others[::-1])
        ]
        self.tiles = math.prod(counts)
        sizes = self.tiles, len(counts), len(self._strides), scratch_bytes
        tables = self._table(counts), self._table(strides), fused, single
        return self._table([*sizes, rows, columns, tile_rows, tile_columns, *tables])

    def _table(self, words: list[int]) -> int:
        self._tables.append(table := array.array("q", words))
        return table.buffer_info()[0]
