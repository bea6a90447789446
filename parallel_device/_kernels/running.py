"""Running a kernel over whole arrays: compiled if that is ready, and otherwise block by block."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._kernels.float_errors import KEYWORDS, FloatErrors, Modes
from parallel_device._kernels.kernel import Interpreter, Kernel
from parallel_device._kernels.runtime import runtime
from parallel_device._kernels.threads import Task, in_parallel

# On fewer elements the time goes into Python, which compiling would not save.
SMALL = 16 * 1024
# The interpreter hands over the GIL at every call, which costs small blocks more than the cache
# gives them.
BLOCK_BYTES = 512 * 1024
_WARN_OF_ALL = dict.fromkeys(KEYWORDS.values(), "warn")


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
    kernel.ran_compiled = runtime.run(kernel, inputs, outs, in_place, threads, modes, errors)
    if not kernel.ran_compiled:
        _interpret(kernel, inputs, outs, threads, is_visible, errors)
    kernel.seconds += (seconds := time.perf_counter() - began)
    runtime.seconds += seconds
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
