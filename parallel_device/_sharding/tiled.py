"""`Tiled`: the record behind a sharded array. Rules take these, and call NumPy on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType, has_gaps, meta_array
from parallel_device._base.boxes import Box, holders_of, shape_of, slices_of
from parallel_device._base.running import running
from parallel_device._base.text import rank_table
from parallel_device._driver import eager
from parallel_device._driver.distributed import refuse_distributed
from parallel_device._driver.engine import Engine, engine_of
from parallel_device._driver.policy import check_placement
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Value
from parallel_device._kernels.code import cast
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._rank.commands import Compute, CopyOff, Execute, Run
from parallel_device._rank.context import current
from parallel_device._rank.handles import record_of
from parallel_device._sharding import moving
from parallel_device._sharding.dispatch import apply_rule
from parallel_device._sharding.fusion import recording
from parallel_device._sharding.fusion.buffers import Buffer, buffer_type, ready_buffer
from parallel_device._sharding.fusion.nodes import BlockCall
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.tiling import Axes, Spec, Tiling
from parallel_device.errors import InvalidArgumentError


class Tiled(Value):
    """Blocks that never change, and the tiling that makes them one array.

    One that belongs to a split array has a `tape`. Rules then record what they can, and its blocks
    are computed only when its `tensor` is asked for. Any other finishes each call at once.
    """

    __slots__ = ("_buffer", "_claim", "_may_be_kept", "_tensor", "tape", "tiling")

    def __init__(
        self, tensor: ParallelTensor, tiling: Tiling, tape: NodeTape | None = None
    ) -> None:
        self._tensor: ParallelTensor | None = tensor
        self._buffer: Buffer | None = None
        self._may_be_kept = True
        self.tiling, self.tape = tiling, tape
        if (layout := record_of(tensor).owner.layout).alike:
            cuts = [cut for cut in tiling.cuts if set(cut.axes) & set(layout.alike)]
            is_real = isinstance(record_of(tensor).parts[0], np.ndarray)
            if cuts and (is_real or any(len(set(cut.lengths)) > 1 for cut in cuts)):
                layout.refuse_if_alike("This split array")

    @staticmethod
    def over(tape: NodeTape, buffer: Buffer, may_be_kept: bool = True) -> Tiled:
        """The buffer's values. Unless its tensor `may_be_kept`, nothing may go on showing that."""
        x = object.__new__(Tiled)
        x._tensor, x._buffer, x._claim, x._may_be_kept = None, buffer, buffer.claim(), may_be_kept
        x.tiling, x.tape = buffer.kind.tiling, tape
        return x

    @property
    def tensor(self) -> ParallelTensor:
        if self._tensor is None:
            assert self.tape is not None and self._buffer is not None
            with self.tape.lock:
                tensor: ParallelTensor = self.tape.finish(self._buffer)
                record_of(tensor).wait()
                self._buffer.is_private &= not self._may_be_kept
                self._tensor = tensor
        return self._tensor

    def buffer(self, is_private: bool = False) -> Buffer:
        """Its blocks, for a node to read. They are private if nothing else shows their memory."""
        if self._buffer is None:
            self._buffer = ready_buffer(self.tensor, self.tiling, is_private)
            self._claim = self._buffer.claim()
        return self._buffer

    @property
    def engine(self) -> Engine:
        return engine_of(self.tensor) if self.tape is None else self.tape.engine

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype if self._buffer is None else self._buffer.kind.dtype

    def numpy(self) -> Array:
        holders = {box: ranks[0] for box, ranks in holders_of(self.tiling.boxes()).items()}
        blocks = self.engine.run(CopyOff(_block_if_among, (self.tensor, set(holders.values()))))
        whole = (np.zeros if has_gaps(self.dtype) else np.empty)(self.shape, self.dtype)
        for box, rank in holders.items():
            whole[slices_of(box)] = blocks[rank]
        return whole

    def like(self, tensor: ParallelTensor, axes: Sequence[Axes] | None = None) -> Tiled:
        """The array on this mesh whose blocks are in `tensor`: split over `axes`, or else whole."""
        axes = [()] * tensor.ndim if axes is None else axes
        return Tiled(tensor, self.tiling.measured(tensor.shapes, axes), self.tape)

    def retiled(self, tiling: Tiling) -> Tiled:
        if tiling == self.tiling:
            return self
        return self.moved(self.tiling.boxes(), tiling)

    def moved(self, sources: Sequence[Box], tiling: Tiling) -> Tiled:
        """In that tiling, given that rank r's block now lies at `sources[r]`."""
        command = moving.move(self, self.tiling, sources, tiling.boxes())
        return run_or_record(command, tiling, self.dtype, is_fresh=isinstance(command, Run))

    def stretches(self, boxes: Sequence[Box]) -> Any:
        """The tensor in which rank r has `boxes[r]`. Unlike blocks, these may overlap."""
        return self.engine.run(moving.move(self.tensor, self.tiling, self.tiling.boxes(), boxes))

    def beside(self, value: Any, tiling: Tiling) -> Tiled:
        """A sharded or host array, on this one's device and in that tiling."""
        tape, is_plain = self.tape, type(value) is np.ndarray and not value.dtype.hasobject
        if tape and is_plain and recording.is_sendable(tape, recording.without_repeats(value)):
            with tape.lock:
                made = recording.record_map(
                    tape, cast, [value], value.shape, value.dtype, None, tiling
                )
                return Tiled.over(tape, made.buffer)
        return conform(self.engine, value, tiling)

    def split_as(self, axes: Sequence[Axes]) -> Tiled:
        """Axes whose split changes are cut evenly; the others stay as they are."""
        cuts = [
            cut if cut.axes == names else self.tiling.even_cut(length, names)
            for cut, length, names in zip(self.tiling.cuts, self.shape, axes, strict=True)
        ]
        return self.retiled(self.tiling.with_cuts(cuts))

    def without_split(self, axes: Collection[int]) -> Tiled:
        splits = enumerate(self.tiling.axes)
        return self.split_as([() if axis in axes else names for axis, names in splits])

    def __repr__(self) -> str:
        return f"ShardedArray(shape={self.shape}, dtype={self.dtype})"

    def __index__(self) -> int:
        if self.ndim:  # NumPy tries this first on any index, so it must not gather.
            raise TypeError("Only a 0-d array can be an index.")
        return super().__index__()

    def _value(self) -> Self:
        if running.context is not None:
            refuse_distributed()
        return self

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._value()
        check_placement(function, args, kwargs)
        if function.canonical is np.size:
            return np.size(meta_array(self.shape), *args[1:], **kwargs)
        leaves = nests.flatten_arguments(args, kwargs)[0]
        if any(isinstance(leaf, Tiled) and leaf.tiling.used for leaf in leaves):
            return apply_rule(function, args, {k: v for k, v in kwargs.items() if k != "out"})
        # Every rank has all of every operand, so any function will do.
        result = eager.apply_unchecked(function, *nests.map_leaves(tensor_of, (args, kwargs)))
        return nests.map_leaves(self.like, result)


def run_or_record(
    command: Execute, tiling: Tiling, dtype: DType | None = None, is_fresh: bool = False
) -> Tiled:
    """The array in that tiling whose blocks the command gives. Its arguments may be `Tiled`.

    To give the result's `dtype` is to promise that no value makes the command fail, so that it can
    wait on a tape. `is_fresh` promises that the result shows no argument's memory.
    """
    if dtype is not None and not dtype.isnative:  # Collectives give native bytes.
        command = dataclasses.replace(command, fn=functools.partial(_in_dtype, dtype, command.fn))
    arrays = [
        x for x in nests.flatten_arguments(command.args, command.kwargs)[0] if type(x) is Tiled
    ]
    tape = next((x.tape for x in arrays if x.tape is not None), None)
    if tape is None or dtype is None or not can_defer_errors():
        args, kwargs = nests.map_leaves(tensor_of, (command.args, command.kwargs))
        if type(command) is Compute and command.per_rank is None:
            function = Function(command.name, command.fn, None, outputs=1)
            tensor = eager.apply_unchecked(function, args, kwargs)
        else:
            tensor = arrays[0].engine.run(dataclasses.replace(command, args=args, kwargs=kwargs))
        return Tiled(tensor, tiling, tape)
    tape.check_caller()
    with tape.lock:
        args, kwargs = nests.map_leaves(_buffer_of, (command.args, dict(command.kwargs)))
        call = BlockCall(command.fn, args, kwargs, command.per_rank)
        return Tiled.over(
            tape,
            recording.record_call(tape, command.name, call, buffer_type(dtype, tiling), is_fresh),
        )


def _in_dtype(dtype: DType, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs).astype(dtype, copy=False)


def _buffer_of(leaf: Any) -> Any:
    return leaf.buffer() if type(leaf) is Tiled else leaf


def conform(engine: Engine, value: Any, tiling: Tiling) -> Tiled:
    """A sharded or host array of the right shape, in exactly this tiling."""
    if isinstance(value, Tiled):
        if value.engine is not engine:
            record_of(value.tensor).check_on(engine.layout)
        return value.retiled(tiling)
    return Tiled(moving.place(engine, value, tiling), tiling)


def assemble(tensor: ParallelTensor, spec: Spec) -> Tiled:
    shapes = tensor.shapes
    even = Tiling.of(engine_of(tensor).layout, shapes[0], spec)
    if len(set(map(len, shapes))) == 1:
        tiling = even.measured(shapes, even.axes)
        if list(map(shape_of, tiling.boxes())) == shapes:
            return Tiled(tensor, tiling)
    raise InvalidArgumentError(
        f"Blocks of these shapes do not fit together as spec={spec} says.\n"
        f"{rank_table(dict(enumerate(map(str, shapes))))}"
    )


def tensor_of(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, Tiled) else leaf


def _block_if_among(block: Array, ranks: set[int]) -> Array | None:
    return block if current("numpy").rank in ranks else None
