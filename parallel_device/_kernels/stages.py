"""Dividing a kernel into stages, each of which is one call of a loop on a tile."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import DType
from parallel_device._kernels import llvm
from parallel_device._kernels.code import (
    Code,
    Instruction,
    cast,
    is_compilable,
    is_numpys_elementwise,
    where,
)
from parallel_device._kernels.kernel import Kernel
from parallel_device._kernels.lowering import Lowering

SEVERAL = -1  # In place of the instruction to blame for a floating-point error.


class Loop(NamedTuple):
    """The addresses of a strided loop, and of the two arguments that NumPy's own need."""

    function: int
    context: int = 0
    data: int = 0


class LoopCall(NamedTuple):
    """One call of a loop, which reads some of a kernel's values and makes others."""

    reads: tuple[int, ...]
    makes: tuple[int, ...]
    blame: int  # The place, in the kernel's code, of the instruction that can raise an error.
    loop: Loop | None  # NumPy's own. Otherwise the fields below must be rendered.
    code: Code = ()
    results: tuple[int, ...] = ()


class Stages:
    """A kernel with its casts spelt out, as `single` instructions and as `fused` runs of them."""

    def __init__(self, kernel: Kernel) -> None:
        fns = (kernel.code[place].fn for place in kernel.places)
        if not all(fn in (cast, where) or is_numpys_elementwise(fn) for fn in fns):
            raise NotImplementedError
        if not all(is_compilable(kernel.code[p].dtype) for p in kernel.inputs + kernel.places):
            raise NotImplementedError
        lowering = Lowering(kernel)
        self.code, self.results, self._origins = lowering.code, lowering.results, lowering.origins
        if not all(is_compilable(instruction.dtype) for instruction in self.code):
            raise NotImplementedError
        computed = range(len(kernel.inputs), len(self.code))
        self.single = [self._stage([value]) for value in computed]
        levels = self._levels()
        self.fused: list[LoopCall] = []
        for level in sorted({levels[value] for value in computed}):
            run = [value for value in computed if levels[value] == level]
            self.fused += map(self._stage, [[value] for value in run] if level % 2 else [run])

    def _levels(self) -> list[int]:
        """An order of work, with NumPy's loops on the odd levels and rendered ones between."""
        code, levels = tuple(self.code), [0] * len(self.code)
        for value, (fn, operands, _) in enumerate(code):
            if fn is not None:
                earliest = max(levels[operand] for operand in operands)
                levels[value] = earliest + (earliest % 2 == llvm.can_render(code, value))
        # A cheap value waits for its first use, so that it need not be stored meanwhile.
        for value in reversed(range(len(code))):
            uses = [levels[user] for user, each in enumerate(code) if value in each.operands]
            if levels[value] % 2 == 0 and uses:
                levels[value] = min(uses) - min(uses) % 2
        return levels

    def _stage(self, run: Sequence[int]) -> LoopCall:
        code, (fn, operands, _) = self.code, self.code[run[0]]
        if len(run) == 1 and isinstance(fn, np.ufunc):
            loop = _numpys_loop(fn, tuple(code[operand].dtype for operand in operands))
            return LoopCall(operands, tuple(run), self._origins[run[0]], loop)
        if not all(llvm.can_render(tuple(code), value) for value in run):
            raise NotImplementedError
        reads = [*dict.fromkeys(v for own in run for v in code[own].operands if v not in run)]
        risky = [value for value in run if self._can_raise(value)]
        stored = {v for own, each in enumerate(code) if own not in run for v in each.operands}
        if risky:  # LLVM would skip an operand that is not chosen, and with it its error.
            chosen = (code[value].operands[1:] for value in run if code[value].fn is where)
            stored |= {value for pair in chosen for value in pair if value >= risky[0]}
        makes = tuple(value for value in run if value in stored or value in self.results)
        place_of = {value: place for place, value in enumerate([*reads, *run])}.__getitem__
        own = [Instruction(None, (), code[value].dtype) for value in reads]
        own += [code[v]._replace(operands=tuple(map(place_of, code[v].operands))) for v in run]
        blame = SEVERAL if len(run) > 1 and risky else self._origins[run[0]]
        return LoopCall(tuple(reads), makes, blame, None, tuple(own), tuple(map(place_of, makes)))

    def _can_raise(self, value: int) -> bool:
        """Whether an instruction can set an error flag, as even a comparison of a NaN does."""
        fn, operands, _ = self.code[value]
        return fn is not where and self.code[operands[0]].dtype.kind in "fc"


@functools.lru_cache(maxsize=1024)
def stages_of(kernel: Kernel) -> Stages | None:
    """Divide a kernel into stages. None if only the interpreter can run it."""
    try:
        return Stages(kernel)
    except NotImplementedError:
        return None


class _CallInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in Loop._fields),
        ("needs_python", ctypes.c_bool),
    )


_capsules: list[object] = []  # They own NumPy's loops, and so must never be freed.
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_CallInfo), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _numpys_loop(ufunc: Any, dtypes: tuple[DType, ...]) -> Loop:
    """Fetch NumPy's own loop, by a way that it calls experimental and so may take away."""
    try:
        _, capsule = ufunc._resolve_dtypes_and_context((*dtypes, None))  # noqa: SLF001
        ufunc._get_strided_loop(capsule)  # noqa: SLF001
        info = _open_capsule(capsule, b"numpy_1.24_ufunc_call_info").contents
    except (AttributeError, ValueError) as error:
        raise NotImplementedError from error
    if info.needs_python:
        raise NotImplementedError
    _capsules.append(capsule)
    return Loop(info.function, info.context, info.data)
