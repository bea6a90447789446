"""A kernel, and how NumPy's ufuncs interpret it on one block."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._kernels.code import Code, assign_buffers, needed_for

# Floating-point errors: the place of an instruction, and NumPy's words for what happened there.
FloatErrors = set[tuple[int, str]]


class Kernel:
    """Code, and the places of the instructions whose values it stores. See `kernel_for`."""

    def __init__(self, code: Code, results: tuple[int, ...]) -> None:
        self.code, self.results = code, results
        self.inputs = [place for place, instruction in enumerate(code) if instruction.fn is None]
        self.places = needed_for(code, results)
        sizes = {place: code[place].dtype.itemsize for place in self.places}
        self.widest = max(1, *sizes.values())
        calls = [(code[place].operands, (place,)) for place in self.places]
        self.buffers, self.widths = assign_buffers([*calls, (results, ())], sizes)
        self.seconds = 0.0  # What it has taken so far, which decides when it is compiled.


kernel_for = functools.lru_cache(maxsize=1024)(Kernel)


class Interpreter:
    """Runs a kernel on one block after another, in buffers that stay in the cache."""

    def __init__(self, kernel: Kernel, errors: FloatErrors) -> None:
        self._kernel, self._errors, self._place = kernel, errors, 0
        self._memory: dict[int, Array] = {}
        self._buffers: dict[tuple[Shape, int], Array] = {}

    def run(self, inputs: Sequence[Any], outs: Sequence[Array]) -> None:
        """An output may be an input, so only the last instruction writes straight to one."""
        kernel, shape = self._kernel, outs[0].shape
        values = dict(zip(kernel.inputs, inputs, strict=True))
        targets = dict(zip(kernel.results, outs, strict=True))
        with np.errstate(all="log", under="ignore", call=self):
            for place in kernel.places:
                fn, operands, _ = kernel.code[place]
                is_last = place == kernel.places[-1]
                values[place] = targets.pop(place) if is_last else self._buffer(place, shape)
                self._place = place
                fn(*map(values.__getitem__, operands), out=values[place])  # type: ignore[misc]
        for place, out in targets.items():
            out[...] = values[place]

    def write(self, message: str) -> None:
        """NumPy calls this to log a floating-point error."""
        self._errors.add((self._place, words_of(message)))

    def _buffer(self, place: int, shape: Shape) -> Array:
        if (buffer := self._buffers.get((shape, place))) is None:
            number = self._kernel.buffers[place]
            nbytes = math.prod(shape) * self._kernel.widths[number]
            if number not in self._memory or len(self._memory[number]) < nbytes:
                self._memory[number] = np.empty(nbytes, np.uint8)
            buffer = np.ndarray(shape, self._kernel.code[place].dtype, self._memory[number])
            self._buffers[shape, place] = buffer
        return buffer


def words_of(logged: str) -> str:
    """What NumPy's warning would have said, given what it logged."""
    return logged.removeprefix("Warning: ").strip()
