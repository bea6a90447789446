"""A kernel, and how NumPy's ufuncs interpret it on one block."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._kernels.code import Code, assign_buffers, needed_for
from parallel_device._kernels.float_errors import ErrorLog, FloatErrors


class Kernel:
    """Code, and the places of the instructions whose values it stores.

    Make one with `kernel_for`, so that equal kernels share their plans and their time.
    """

    def __init__(self, code: Code, results: tuple[int, ...]) -> None:
        self.code, self.results = code, results
        self.inputs = [place for place, instruction in enumerate(code) if instruction.fn is None]
        self.places = needed_for(code, results)
        sizes = {place: code[place].dtype.itemsize for place in self.places}
        self.widest = max(1, *sizes.values())
        calls = [(code[place].operands, (place,)) for place in self.places]
        self.buffers, self.widths = assign_buffers([*calls, (results, ())], sizes)
        self.ran_compiled = False  # The last time, for a profile.
        self.seconds = 0.0  # What it has taken so far, which decides when it is compiled.


kernel_for = functools.lru_cache(maxsize=1024)(Kernel)


class _InstructionLog(ErrorLog, threading.local):
    """Gives each error to the instruction that this thread is running."""

    running: tuple[FloatErrors, int]

    def record(self, message: str) -> None:
        errors, place = self.running
        errors.add((place, message))


_log = _InstructionLog()


class Interpreter:
    """Runs a kernel on one block after another, in buffers that stay in the cache."""

    def __init__(self, kernel: Kernel, errors: FloatErrors, is_reused: bool = False) -> None:
        self._kernel, self._errors, self._is_reused = kernel, errors, is_reused
        self._memory: dict[int, Array] = {}
        self._buffers: dict[tuple[Shape, int], Array] = {}

    @_log.capturing()
    def run(self, inputs: Sequence[Any], outs: Sequence[Array]) -> None:
        """Compute one block. An output may be an input, so only the last op writes to one."""
        kernel, shape = self._kernel, outs[0].shape
        values = dict(zip(kernel.inputs, inputs, strict=True))
        targets = dict(zip(kernel.results, outs, strict=True))
        for place in kernel.places:
            fn, operands, dtype = kernel.code[place]
            if place == kernel.places[-1]:
                out = targets.pop(place)
            elif self._is_reused:
                out = self._buffer(place, shape)
            else:
                out = np.empty(shape, dtype)
            _log.running, values[place] = (self._errors, place), out
            fn(*map(values.__getitem__, operands), out=out)  # type: ignore[misc]
        for place, out in targets.items():
            out[...] = values[place]

    def _buffer(self, place: int, shape: Shape) -> Array:
        if (buffer := self._buffers.get((shape, place))) is None:
            number = self._kernel.buffers[place]
            nbytes = math.prod(shape) * self._kernel.widths[number]
            if number not in self._memory or len(self._memory[number]) < nbytes:
                self._memory[number] = np.empty(nbytes, np.uint8)
            buffer = np.ndarray(shape, self._kernel.code[place].dtype, self._memory[number])
            self._buffers[shape, place] = buffer
        return buffer
