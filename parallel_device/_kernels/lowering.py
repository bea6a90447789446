"""A kernel in the plain form that renderers take: no op has an operand that it must first cast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array, DType
from parallel_device._kernels.code import (
    Instruction,
    cast,
    is_numpys_elementwise,
    loop_dtypes,
    where,
)
from parallel_device._kernels.kernel import Kernel, kernel_for


class WeakInput(NamedTuple):
    """An input that is one of Python's numbers. Each op takes it in a dtype of its own."""

    position: int
    kind: type


Value = int | WeakInput  # The place of an instruction, or else a number that has no dtype yet.


def imaginary_part(x: Any, out: Array) -> None:
    out[...] = x.imag


def from_parts(real: Any, imaginary: Any, out: Array) -> None:
    """Make complex numbers."""
    out.real, out.imag = real.copy(), imaginary.copy()


class Lowering:
    """Spells out a kernel's casts. It raises NotImplementedError for an op that it does not know.

    An op that stands for several may have a method `lower(lowering, operands, dtype)`.

    Attributes:
        origins: For each new instruction, the place of the one that it comes from.
        positions: For each new input, the position of the kernel's input that has its value.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.code: list[Instruction] = []
        self.origins: list[int] = []
        self.positions: list[int] = []
        values: dict[int, Value] = {}
        for position, self._origin in enumerate(kernel.inputs):
            kind = kernel.code[self._origin].dtype
            is_weak = not isinstance(kind, np.dtype)
            values[self._origin] = (WeakInput if is_weak else self._input)(position, kind)
        made: dict[int, int] = {}
        for self._origin in kernel.places:
            fn, operands, dtype = kernel.code[self._origin]
            own = [values[operand] for operand in operands]
            values[self._origin] = made[self._origin] = self.call(fn, own, dtype)
        self.results = [made[place] for place in kernel.results]

    def call(self, fn: Any, operands: Sequence[Value], dtype: DType | None = None) -> int:
        """Add an op. By default its result has the dtype that NumPy would choose."""
        if fn is cast and dtype is not None:
            [x] = operands
            return self.append(cast, [x if isinstance(x, int) else self.cast(x, dtype)], dtype)
        if hasattr(fn, "lower"):
            return int(fn.lower(self, operands, dtype))
        if not (fn is where or is_numpys_elementwise(fn)):
            raise NotImplementedError
        *used, natural = loop_dtypes(fn, list(map(self.dtype_of, operands)))
        result = self.append(fn, list(map(self.cast, operands, used)), natural)
        return result if dtype is None else self.cast(result, dtype)

    def cast(self, value: Value, dtype: DType) -> int:
        """The place of a value in that dtype. An instruction is added only if one is needed."""
        if isinstance(value, WeakInput):
            return self._input(value.position, dtype)
        return value if self.code[value].dtype == dtype else self.append(cast, [value], dtype)

    def dtype_of(self, value: Value) -> Any:
        return value.kind if isinstance(value, WeakInput) else self.code[value].dtype

    def append(self, fn: Callable[..., Any] | None, operands: Sequence[int], dtype: DType) -> int:
        """Add an instruction that is already plain."""
        self.code.append(Instruction(fn, tuple(operands), dtype))
        self.origins.append(self._origin)
        return len(self.code) - 1

    def _input(self, position: int, dtype: DType) -> int:
        self.positions.append(position)
        return self.append(None, (), dtype)


@functools.lru_cache(maxsize=1024)
def lower(kernel: Kernel) -> tuple[Kernel, list[int]] | None:
    """The plain kernel, and the `positions` of its inputs. None if there is no such form."""
    try:
        lowering = Lowering(kernel)
    except NotImplementedError:
        return None
    return kernel_for(tuple(lowering.code), tuple(lowering.results)), lowering.positions
