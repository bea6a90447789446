"""Running a kernel over whole arrays: compiled if that is ready, and otherwise block by block."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import math
import operator
import string
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._kernels.borrowing import blas_lender
from parallel_device._kernels.compiler import compiler
from parallel_device._kernels.float_errors import KEYWORDS, Modes, status_flags
from parallel_device._kernels.kernel import FloatErrors, Interpreter, Kernel
from parallel_device._kernels.plans import MOST_ARGUMENTS, Plan, Strides
from parallel_device._kernels.stages import Loop, stages_of
from parallel_device._kernels.threads import Task, in_parallel, pool

# A kernel's loops are compiled once it has taken about as long as that will.
HOT_SECONDS = 0.015
# On fewer elements the time goes into Python, which compiling would not save.
SMALL = 16 * 1024
# The interpreter hands over the GIL at every call, which costs small blocks more than the cache
# gives them.
BLOCK_BYTES = 512 * 1024
# A thread claims about this many elements at once: two threads should not meet in one huge page.
_SHORTEST_CLAIM, _LONGEST_CLAIM = 8 * 1024, 256 * 1024
_MOST_PLANS = 2048
_WARN_OF_ALL = dict.fromkeys(KEYWORDS.values(), "warn")
_is_aligned = operator.attrgetter("flags.aligned")
_layout_of = operator.attrgetter("shape", "strides")


def run_kernel(
    kernel: Kernel,
    inputs: Sequence[Any],
    outs: Sequence[Array],
    *,
    in_place: bool = False,
    threads: int = 0,
    is_visible: bool = False,
    modes: Modes = _WARN_OF_ALL,
) -> FloatErrors:
    """Compute `outs` from `inputs`, which are arrays that broadcast to them, or scalars.

    With `in_place`, an output may be one of the inputs; no other overlap is allowed. With no
    `threads` the caller does the work, and a signal may interrupt it. `is_visible` says that the
    outputs must not be left half written. Errors that the `modes` ignore may go unreported.
    """
    errors: FloatErrors = set()
    if outs[0].size < SMALL:
        Interpreter(kernel, errors).run(inputs, outs)
        return errors
    began = time.perf_counter()
    kernel.ran_compiled = _runtime.run(kernel, inputs, outs, in_place, threads, modes, errors)
    if not kernel.ran_compiled:
        _interpret(kernel, inputs, outs, threads, is_visible, errors)
    kernel.seconds += (seconds := time.perf_counter() - began)
    _runtime.seconds += seconds
    return errors


def blocks_of(shape: Shape, elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that divide an array into blocks of about that many elements, in row-major order."""
    spans = []
    for axis, length in enumerate(shape):
        row = math.prod(shape[axis + 1 :])
        step = max(1, round(elements / max(row, 1)))
        spans.append([slice(at, min(at + step, length)) for at in range(0, length, step)])
        elements = elements if row > 2 * elements else row
    return itertools.product(*spans)


def _interpret(
    kernel: Kernel,
    inputs: Sequence[Any],
    outs: Sequence[Array],
    threads: int,
    is_visible: bool,
    errors: FloatErrors,
) -> None:
    out = outs[0]
    axes = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))

    def line_up(x: Any) -> Any:
        if getattr(x, "shape", None) != out.shape:
            if not getattr(x, "ndim", 0):
                return x
            x = np.broadcast_to(x, out.shape)
        return x.transpose(axes)

    inputs, outs = list(map(line_up, inputs)), list(map(line_up, outs))
    blocks = list(blocks_of(outs[0].shape, max(BLOCK_BYTES // kernel.widest, 1)))

    def make_task() -> Task:
        interpreter = Interpreter(kernel, errors, is_reused=True)

        def task(number: int) -> None:
            index: Any = *blocks[number], ...
            own = [x[index] if getattr(x, "ndim", 0) else x for x in inputs]
            interpreter.run(own, [x[index] for x in outs])

        return task

    if threads:
        in_parallel(make_task, len(blocks), threads, is_visible)
    else:
        list(map(make_task(), range(len(blocks))))


class _Runtime:
    """The Python side of runtime.ll."""

    def __init__(self) -> None:
        self.seconds = 0.0  # What all kernels have taken. A short program compiles nothing.
        self._copy: Loop | None = None
        self._plans: dict[Any, tuple[Plan | None, object]] = {}

    def run(
        self,
        kernel: Kernel,
        inputs: Sequence[Any],
        outs: Sequence[Array],
        in_place: bool,
        threads: int,
        modes: Modes,
        errors: FloatErrors,
    ) -> bool:
        """Run the kernel compiled, and add to `errors`. False if its code is not ready."""
        if (self._copy is None and not self._load()) or not (size := outs[0].size):
            return False
        arrays = [*map(np.asarray, inputs), *outs]
        plan = self._plan(kernel, arrays, in_place)
        if plan is None or not plan.address or not all(map(_is_aligned, arrays)):
            return False
        shares = max(min(threads, pool.cores), 1)
        claim = min(max(size // (8 * shares), _SHORTEST_CLAIM), _LONGEST_CLAIM)
        watched = _watched_flags(modes["divide"], modes["over"], modes["invalid"])
        # This is the `%Job` of runtime.ll, with a counter for each share before it.
        header = plan.address, shares, -(-claim * plan.tiles // size), shares - 1, watched
        job = array.array("q", [*[0] * shares, *header, *map(id, arrays), *[0] * len(kernel.code)])
        address = job.buffer_info()[0] + shares * job.itemsize
        if shares == 1:
            self._work(address, 0)
        elif not blas_lender.run(self._take_share, address, shares):
            pool.send_to_board(self._serve, shares - 1)
            self._launch(pool.board, address)
        if any(raised := job[-len(kernel.code) :]):
            errors.update(_errors_for(kernel, raised))
        return True

    def _load(self) -> bool:
        is_supported = sys.maxsize > 2**32 and sys.byteorder == "little"
        if not is_supported or self.seconds < HOT_SECONDS / 4:
            return False
        if (functions := compiler.functions_of(_runtime_text(), True)) is None:
            return False
        board, word = ctypes.POINTER(type(pool.board)), ctypes.c_int64
        self._launch = ctypes.CFUNCTYPE(None, board, word)(functions["launch"])
        self._serve = ctypes.CFUNCTYPE(None, board, word, word, word)(functions["serve"])
        self._work = ctypes.CFUNCTYPE(None, word, word)(functions["work"])
        self._take_share = functions["take_share"]
        self._copy = Loop(functions["copy"])
        return True

    def _plan(self, kernel: Kernel, arrays: list[Array], in_place: bool) -> Plan | None:
        """Find the plan for these arrays. One that lacks a loop is made anew after a change."""
        key = kernel, in_place, *map(_layout_of, arrays)
        plan, made_when = self._plans.get(key) or (None, None)
        if plan is not None and plan.is_final:
            return plan
        is_hot = kernel.seconds >= HOT_SECONDS
        if (now := (compiler.version, is_hot)) != made_when and (stages := stages_of(kernel)):
            shape = arrays[-1].shape
            strides = [_strides_within(shape, x) for x in arrays]
            plan = Plan(stages, shape, strides, in_place, self._copy, is_hot)  # type: ignore[arg-type]
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan, now
        return plan


_runtime = _Runtime()


def _strides_within(shape: Shape, x: Array) -> Strides:
    """The strides of `x` once it is broadcast to `shape`."""
    own = (0 if length == 1 else stride for length, stride in zip(x.shape, x.strides, strict=True))
    return (0,) * (len(shape) - x.ndim) + tuple(own)


def _errors_for(kernel: Kernel, raised: Sequence[int]) -> FloatErrors:
    """Turn the processor's flags, one word for each instruction, into NumPy's messages."""
    return {
        (place, f"{words} encountered in {fn.__name__}")
        for place, (fn, _, _) in enumerate(kernel.code)
        for words, flag in status_flags().items()
        if fn is not None and raised[place] & flag
    }


@functools.cache
def _watched_flags(*modes: str) -> int:
    return sum(f for f, mode in zip(status_flags().values(), modes, strict=True) if mode == "warn")


@functools.cache
def _runtime_text() -> str:
    text = string.Template(Path(__file__).with_name("runtime.ll").read_text())
    # An array object has the address of its data right after Python's own header.
    return text.substitute(data_offset=object.__basicsize__, most_arguments=MOST_ARGUMENTS)
