"""The Python side of runtime.ll: running a kernel's compiled loops, on several threads."""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._kernels.borrowing import blas_lender
from parallel_device._kernels.compiler import compiler
from parallel_device._kernels.float_errors import FloatErrors, Modes, status_flags
from parallel_device._kernels.kernel import Kernel
from parallel_device._kernels.plans import MOST_ARGUMENTS, Plan, Strides
from parallel_device._kernels.stages import Loop, stages_of
from parallel_device._kernels.threads import pool

# A kernel's loops are compiled once it has taken about as long as that will.
HOT_SECONDS = 0.015
# A thread claims about this many elements at once: two threads should not meet in one huge page.
_SHORTEST_CLAIM, _LONGEST_CLAIM = 8 * 1024, 256 * 1024
_MOST_PLANS = 2048
_is_aligned = operator.attrgetter("flags.aligned")
_layout_of = operator.attrgetter("shape", "strides")


class _Runtime:
    """The compiled runtime, once it is ready, and a plan for each kernel and layout."""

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


runtime = _Runtime()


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
