"""Elementwise expressions on host arrays: recording them, and computing them in one pass."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parallel_device._base.arrays import Array, DType, Hosted, Shape
from parallel_device._base.running import running
from parallel_device._base.signals import HeldSignals
from parallel_device._base.watch import Outcome, watch, watched
from parallel_device._host.memory import Strides, allocate
from parallel_device._host.relays import Relay
from parallel_device._kernels.code import (
    USUAL_TYPES,
    WEAK_TYPES,
    Code,
    Instruction,
    as_strong,
    cast,
    is_compilable,
    is_usual,
    loop_dtypes,
)
from parallel_device._kernels.float_errors import KEYWORDS, FloatErrors, Modes, is_reported
from parallel_device._kernels.kernel import Kernel, kernel_for
from parallel_device._kernels.llvm import CHEAP_OPS
from parallel_device._kernels.running import run_kernel
from parallel_device._kernels.threads import pool

# On fewer elements, NumPy's own call is over before a pass has paid for its Python.
LARGE = 64 * 1024
# A thread is worth waking for this many cheap instructions on one element each.
_WORK_FOR_A_THREAD, _COSTLY = 150_000, 8
_MOST_INSTRUCTIONS, _MOST_FORMULAS, _MOST_CELLS = 128, 8192, 27
_MOST_OVERLAP_WORK: Any = 1000
_PLAIN, _share_bounds = np.ndarray, np.may_share_memory
_Index = tuple[slice, ...]


class Formula:
    """The structure of an expression. Like expressions share it, so a loop builds its code once."""

    code: Code
    dtype: DType
    used: list[DType]

    def __init__(self, fn: Any, parts: Sequence[Any], dtype: Any) -> None:
        """A part is an operand's formula or dtype, or the type of one of Python's numbers."""
        given = [part.dtype if type(part) is Formula else part for part in parts]
        *self.used, self.dtype = [*given, dtype] if fn is cast else loop_dtypes(fn, given)
        code: list[Instruction] = []
        ends = []
        for part, used in zip(parts, self.used, strict=True):
            if type(part) is Formula:
                by = len(code)
                code += [
                    own._replace(operands=tuple(by + n for n in own.operands)) for own in part.code
                ]
            else:
                code.append(Instruction(None, (), used if type(part) is type else part))
            ends.append(len(code) - 1)
        self.code = (*code, Instruction(fn, tuple(ends), self.dtype))
        if not all(map(is_compilable, [*self.used, *(own.dtype for own in self.code)])):
            raise TypeError
        self.kernel = kernel_for(self.code, (len(code),))
        self.cost = sum(1 if own.fn in CHEAP_OPS or not own.fn else _COSTLY for own in self.code)


@functools.lru_cache(maxsize=_MOST_FORMULAS)
def _formula(fn: Any, dtype: DType | None, *parts: Any) -> Formula | None:
    try:
        return Formula(fn, parts, dtype)
    except (TypeError, ValueError):  # It is for NumPy to do, or to refuse.
        return None


class Expression:
    """Ops that have been checked, but not computed. `relays` has each instruction's line."""

    __slots__ = (
        "dtype",
        "formula",
        "inputs",
        "modes",
        "relays",
        "shape",
        "shifts",
        "size",
        "steps",
        "value",
    )

    formula: Formula
    inputs: list[Array]
    shifts: dict[int, Shape]  # How far each rolled input, by its number, moves on each axis.
    relays: list[Relay]
    modes: Modes
    shape: Shape
    size: int
    steps: Strides  # The result's strides, in elements.
    dtype: DType
    value: Array | None

    @classmethod
    def record(
        cls,
        fn: Callable[..., Any],
        operands: Sequence[Any],
        relay: Relay,
        modes: Modes,
        dtype: DType | None = None,
    ) -> Self | None:
        """`fn` of the operands, or a cast to `dtype`. None if NumPy's own call must do it."""
        parts: list[Any] = []
        layouts = []
        for x in operands:
            if (kind := type(x)) in WEAK_TYPES:
                parts.append(kind)
            elif (kind is _PLAIN or isinstance(x, Hosted)) and is_usual(x.dtype):
                parts.append(x.dtype)
                layouts.append((x.shape, x.strides))
            elif isinstance(x, Expression):
                parts.append(x.formula)
                layouts.append((x.shape, x.steps))
            elif kind is bool or kind in USUAL_TYPES:
                parts.append(np.dtype(bool) if kind is bool else x.dtype)
            else:
                return None
        if not (formula := _formula(fn, dtype, *parts)) or not (layout := _broadcast(*layouts)):
            return None
        self = object.__new__(cls)
        self.shape, self.size, self.steps = layout
        self.formula, self.dtype, self.modes, self.value = formula, formula.dtype, modes, None
        if self.size < LARGE or (fn is np.power and not _is_safe_power(formula, operands[1])):
            return None
        self.inputs, self.relays, self.shifts = [], [], {}
        for x, used in zip(operands, formula.used, strict=True):
            if isinstance(x, Expression):
                # A broadcast operand would be computed many times over.
                is_long = len(formula.code) > _MOST_INSTRUCTIONS
                if x.size < self.size or x.value is not None or is_long:
                    return cls.record(fn, list(map(evaluate, operands)), relay, modes, dtype)
                if x.shifts:
                    if x.shape != self.shape or _cell_count(self.shifts, x.shifts) > _MOST_CELLS:
                        return cls.record(fn, list(map(evaluate, operands)), relay, modes, dtype)
                    self.shifts |= {len(self.inputs) + n: by for n, by in x.shifts.items()}
                self.inputs += x.inputs
                self.relays += x.relays
            else:
                if type(x) in WEAK_TYPES and (x := as_strong(x, used)) is None:
                    return None
                self.inputs.append(np.asarray(x))
                self.relays.append(relay)
        self.relays.append(relay)
        return self

    def compute(self) -> Array:
        """Compute the result into new memory, unless that has been done."""
        if self.value is None:
            out = allocate(self.shape, self.dtype, self.steps)
            self.warn_of(self._run(out))
            self.value = out
        return self.value

    def write_to(self, out: Array, blames_op: bool = False) -> None:
        """Compute it into an array for which `can_receive` holds.

        NumPy `blames_op` for an error in casting to the `out` of a ufunc.
        """
        expression = self if self.dtype == out.dtype else self.cast(out.dtype)
        overlaps = [
            x for x in self.inputs if x is out or (_share_bounds(x, out) and _may_overlap(x, out))
        ]
        is_direct = not (self.shifts and overlaps) and all(_is_same_view(x, out) for x in overlaps)
        if not (is_direct and owns_memory(out)):
            expression, overlaps = self.cast(out.dtype, self.compute()), []
        errors = expression._run(out, in_place=bool(overlaps), is_visible=True)
        if blames_op and expression is not self:
            last, name = len(expression.formula.code) - 1, self.formula.code[-1].fn.__name__  # type: ignore[union-attr]
            errors = {
                (at, text.replace("cast", name) if at == last else text) for at, text in errors
            }
        expression.warn_of(errors)

    def can_receive(self, out: Array) -> bool:
        """Whether `write_to` can fill this array as NumPy would."""
        flags = out.flags
        is_fit = out.shape == self.shape and flags.writeable
        is_castable = out.dtype is self.dtype or (
            is_compilable(out.dtype)
            and is_usual(out.dtype)
            and np.can_cast(self.dtype, out.dtype, "same_kind")
        )
        return is_fit and is_castable and (flags.forc or _has_distinct_elements(out))

    def cast(self, dtype: DType, operand: Any = None) -> Any:
        """The expression that converts this one, or its value, to another dtype."""
        operands = [self if operand is None else operand]
        return self.record(cast, operands, self.relays[-1], self.modes, dtype)

    def warn_of(self, errors: FloatErrors) -> None:
        """Give NumPy's warnings, in NumPy's order, each at the line of its op."""
        if not errors:
            return
        kinds = list(KEYWORDS)
        for place, message in sorted(
            errors, key=lambda e: (e[0], kinds.index(e[1].split(" enc")[0]))
        ):
            if is_reported(message, self.modes):
                self.relays[place](warnings.warn, (message, RuntimeWarning))

    def _run(self, out: Array, in_place: bool = False, is_visible: bool = False) -> FloatErrors:
        kernel, run = self.formula.kernel, self._run_in_cells if self.shifts else run_kernel
        if watch.timer is not None:
            run = watched(Outcome.COMPILED if kernel.ran_compiled else Outcome.FUSED)(run)
        return run(
            kernel,
            self.inputs,
            [out],
            in_place=in_place,
            threads=_threads_for(self.size * self.formula.cost),
            is_visible=is_visible,
            modes=self.modes,
        )

    def _run_in_cells(
        self, kernel: Kernel, inputs: list[Array], outs: list[Array], **options: Any
    ) -> FloatErrors:
        """Run the kernel on each cell: a part within which no rolled input goes around its end."""
        errors: FloatErrors = set()
        inputs = [
            x if x.shape in ((), self.shape) else np.broadcast_to(x, self.shape) for x in inputs
        ]
        with HeldSignals() if options["is_visible"] else contextlib.nullcontext():
            for cell, moved in _cells(self.shape, *self.shifts.items()):
                own = [x[moved.get(n, cell)] if x.ndim else x for n, x in enumerate(inputs)]
                errors |= run_kernel(kernel, own, [outs[0][cell]], **options)
        return errors


def new_array(shape: Shape, dtype: DType) -> Array:
    """Allocate a row-major array, which is not filled."""
    return allocate(shape, dtype, steps_of(shape, range(len(shape))[::-1]))


def copy_into(out: Array, x: Array) -> Array:
    """Copy `x` on all cores. The two have the same usual dtype and shape, and do not overlap."""
    kernel = _formula(cast, x.dtype, x.dtype).kernel  # type: ignore[union-attr]
    run_kernel(kernel, [x], [out], threads=_threads_for(2 * out.size))
    return out


def _threads_for(work: int) -> int:
    """How many threads that much work can keep busy. A rank's share of the cores is one."""
    return 1 if running.context is not None else max(min(work // _WORK_FOR_A_THREAD, pool.size), 1)


def _cell_count(*shifts: dict[int, Shape]) -> int:
    each = [by for own in shifts for by in own.values()]
    return math.prod(len({0, *along}) for along in zip(*each, strict=True))


@functools.lru_cache(maxsize=1024)
def _cells(shape: Shape, *shifts: tuple[int, Shape]) -> list[tuple[_Index, dict[int, _Index]]]:
    """The index of each cell, and where each rolled input has that cell's elements."""

    def moved(cell: Sequence[tuple[int, int]], by: Shape) -> _Index:
        starts = ((start - step) % n for (start, _), step, n in zip(cell, by, shape, strict=True))
        return tuple(
            slice(at, at + stop - start) for at, (start, stop) in zip(starts, cell, strict=True)
        )

    edges = (sorted({0, n, *(by[axis] for _, by in shifts)}) for axis, n in enumerate(shape))
    cells = itertools.product(*map(itertools.pairwise, edges))
    return [
        (moved(cell, (0,) * len(shape)), {n: moved(cell, by) for n, by in shifts}) for cell in cells
    ]


def evaluate(x: Any) -> Any:
    """The value of an expression. Anything else stays as it is."""
    return x.compute() if isinstance(x, Expression) else x


def _is_safe_power(formula: Formula, exponent: Any) -> bool:
    """Whether it cannot be an integer's negative power, at which NumPy raises in mid-pass."""
    is_scalar = isinstance(exponent, int | np.integer)
    return formula.dtype.kind != "i" or (is_scalar and exponent >= 0)


@functools.lru_cache(maxsize=4096)
def _broadcast(*layouts: tuple[Shape, Strides]) -> tuple[Shape, int, Strides] | None:
    """The shape, size and steps of a ufunc's result, given each operand's shape and strides."""
    try:
        shape = np.broadcast_shapes(*(shape for shape, _ in layouts))
    except ValueError:
        return None
    fastest_first = list(reversed(range(len(shape))))
    if len(shape) > 1 and 0 not in shape:
        # NumPy lays out a result for miniatures, whose elements it never reads.
        small = [as_strided(np.empty(1), [min(n, 2) for n in own], by) for own, by in layouts]
        made = np.nditer([*small, None]).operands[-1]
        fastest_first.sort(key=lambda axis: (made.strides[axis], made.shape[axis]))
    return shape, math.prod(shape), steps_of(shape, fastest_first)


def steps_of(shape: Shape, fastest_first: Sequence[int]) -> Strides:
    """The strides, in elements, of an array with no gaps whose axes lie in that order."""
    steps, step = [0] * len(shape), 1
    for axis in fastest_first:
        steps[axis], step = step, step * shape[axis]
    return tuple(steps)


def owns_memory(x: Any) -> bool:
    """Whether NumPy allocated its memory, which then lies at no second address, as a map may."""
    while isinstance(x, np.ndarray):
        if (base := _PLAIN.base.__get__(x)) is None:
            return True
        x = base
    return False


def _may_overlap(x: Array, out: Array) -> bool:
    if x.strides == out.strides and _is_same_view(x, out):
        return True
    try:
        return np.shares_memory(x, out, _MOST_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def _is_same_view(x: Array, out: Array) -> bool:
    if x.shape != out.shape or x.strides != out.strides or x.dtype != out.dtype:
        return False
    return x is out or _share_bounds(x[(corner := (slice(1),) * x.ndim)], out[corner])


def _has_distinct_elements(x: Array) -> bool:
    reach = x.itemsize
    for stride, length in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if length > 1 and stride < reach:
            return False
        reach += stride * (length - 1)
    return True
