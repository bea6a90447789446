"""`x[mask]`, put off in the hope that it never has to be made.

Its length is unknown until the ranks have looked at the mask, so no node can make it. It
waits as a formula instead, and `z[m] = z[m] ** 2 + c[m]` or `x[m].sum()` then becomes one pass.
Any other use settles it. Buffers never change, so it is not affected by later writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import SCALARS
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import handler
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._sharding.fusion.nodes import Origin, Reduction
from parallel_device._sharding.fusion.ops import UnderMask, picked
from parallel_device.errors import DataLossError, FailedPreconditionError
from parallel_device.numpy._calls import ON_SELECTIONS, placement_among
from parallel_device.numpy._elementwise import is_numeric, record_elementwise, simplify
from parallel_device.numpy._placing import (
    SplitBase,
    freeze,
    from_tiled,
    is_selection,
    is_split,
    snapshot,
    stays_split,
    tape_of,
    view_of,
)
from parallel_device.numpy._reductions import reduce_on_ranks

# Each one that waits keeps its sources alive.
_MOST_WAITING, _MOST_LEAVES = 4, 16


class _MaskedOp(NamedTuple):
    """A ufunc whose operands are other such ops, scalars, or arrays from which the mask picks."""

    ufunc: np.ufunc
    operands: tuple[Any, ...]
    dtype: np.dtype[Any]
    origin: Origin


class Selection:
    """An `x[mask]`, or elementwise ops on such, that waits. Once settled, it has no formula."""

    def __init__(self, mask: Any, formula: Any) -> None:
        self.mask, self.formula, self.tape = mask, formula, tape_of(mask)
        self.is_used = False  # A second use settles it, or each would pick the elements anew.
        self.batch = self.tape.batch
        self._array: Any = None
        self._failure: tuple[type[Exception], str] | None = None
        self.tape.selections.add(self)

    def settle(self) -> None:
        """Make the array. If what it reads is lost, or abstract, only those who use it are told."""
        with self.tape.for_caller().lock:
            try:
                if self.formula is not None:
                    self._array = x = _evaluate(self.formula, self.mask)
                    if x.nbytes < x._placement.small_bytes:  # A step may then capture it.
                        x._memory.buffer().cached = 0, x.numpy()
            except (DataLossError, FailedPreconditionError) as error:
                self._failure = type(error), str(error)
            self.formula = self.mask = None  # First, in case Ctrl-C comes between the two.
            self.tape.selections.discard(self)

    def array(self) -> Any:
        if self.formula is not None:
            self.settle()
        if self._failure is not None:
            kind, message = self._failure
            raise kind(message)
        return self._array


def select_lazily(x: SplitBase, mask: Any) -> Any:
    """`x[mask]`, for a mask of its shape. None unless that can wait."""
    if not (is_split(mask) and x.size and is_numeric(x.dtype)):
        return None
    if not stays_split(x.shape, x.dtype, placement := placement_among([x, mask])):
        return None
    with (tape := tape_of(x)).lock:
        tape.engine.check_usable()
        for array in x, mask:
            tape.check_not_lost(array._memory.buffer())
        batches = [each.batch for each in tape.selections]
        if len(batches) >= _MOST_WAITING or set(batches) - {tape.batch}:
            tape.settle_selections()
        return _waiting(Selection(freeze(mask), freeze(x)), placement)


def as_write(x: SplitBase, mask: SplitBase, value: Any) -> tuple[UnderMask, list[Any]] | None:
    """The function and operands of one node for `x[mask] = value`, if there is one."""
    if not (is_split(mask) and _can_use(value, mask) and is_numeric(x.dtype)):
        return None
    selection, here = value._selection, Origin.here()
    formula = selection.formula
    # A node's warnings name one line, and obey one errstate.
    is_from_here = all(op.origin.is_like(here) for op in _ops_in(formula))
    if not (is_from_here and can_defer_errors()):
        return None
    if not np.can_cast(formula.dtype, x.dtype, "same_kind"):
        return None
    selection.is_used = True
    selection.formula = _silence(formula)
    return UnderMask(_calls(formula)), [mask, x, *_leaves_in(formula)]


@handler(ON_SELECTIONS)
def _on_selections(function: Function, *args: Any, **kwargs: Any) -> Any:
    first = next(x for x in args if type(x) not in SCALARS)
    selection = first._selection if isinstance(first, SplitBase) else None
    if selection is None or not can_defer_errors():
        return NotImplemented
    with selection.tape.for_caller().lock:
        if selection.formula is None:
            return NotImplemented
        if not all(type(x) in SCALARS or _can_use(x, selection.mask) for x in args):
            return NotImplemented
        if function.canonical in (np.sum, np.mean) and len(args) == 1 and not kwargs:
            return _total(function, selection)
        out = kwargs.get("out")
        is_in_place = type(out) is tuple and out[0] is first
        if len(kwargs) > is_in_place or (op := _make_op(function, args)) is None:
            return NotImplemented
        if is_in_place and op.dtype != selection.formula.dtype:
            return NotImplemented
        for x in filter(is_selection, args):
            x._selection.is_used = True
        if not is_in_place:
            return _waiting(Selection(selection.mask, op), first._placement)
        selection.formula, selection.is_used = op, False
        return first


def _waiting(selection: Selection, placement: Any) -> Any:
    """A split array without its memory, which settles the selection when that is asked for."""
    x = object.__new__(SplitBase.public)
    x._placement, x._base, x._selection = placement, None, selection
    return x


def _can_use(x: Any, mask: SplitBase) -> bool:
    """Whether `x` is a selection that still waits, unused, under a mask equal to this one."""
    if not is_selection(x) or (selection := x._selection).is_used:
        return False
    tape = selection.tape
    return tape is tape_of(mask) and tape.are_alike(view_of(selection.mask), view_of(mask))


def _make_op(function: Function, args: tuple[Any, ...]) -> _MaskedOp | None:
    ufunc = function.canonical
    is_plain = function.family is Family.ELEMENTWISE and type(ufunc) is np.ufunc
    if not is_plain or ufunc.nout > 1 or len(args) != ufunc.nin:
        return None
    operands = [x if type(x) in SCALARS else x._selection.formula for x in args]
    if not all(is_numeric(x.dtype) for x in operands if hasattr(x, "dtype")):
        return None
    samples = [x if type(x) in SCALARS else np.empty(0, x.dtype) for x in operands]
    with np.errstate(all="ignore"):
        if (dtype := function.call(*samples).dtype) != ufunc(*samples).dtype:
            return None
    ufunc, operands = simplify(ufunc, operands, dtype)
    op = _MaskedOp(ufunc, tuple(operands), dtype, Origin.here())
    may_raise = ufunc is np.power and dtype.kind == "i"
    is_long = len([*_leaves_in(op), *_ops_in(op)]) > _MOST_LEAVES
    return None if may_raise or is_long or not is_numeric(dtype) else op


def _total(function: Function, selection: Selection) -> Any:
    """Sum or average a selection in one pass over its source, or give NotImplemented."""
    x, mask = selection.formula, selection.mask
    if type(x) is _MaskedOp or x.dtype.char not in "fdFD" or not x.dtype.isnative:
        return NotImplemented
    selection.is_used = True
    is_mean = function.canonical is np.mean
    counted: Any = np.sum(mask, keepdims=True) if is_mean else None
    total = reduce_on_ranks(
        picked, [x, mask], Reduction(np.add, tuple(range(x.ndim)), False), x.dtype
    )
    if not is_mean:
        return total
    return total / count if (count := counted.item()) else NotImplemented  # NumPy's will warn.


def _evaluate(formula: Any, mask: SplitBase) -> Any:
    if type(formula) is _MaskedOp:
        ufunc, operands, dtype, origin = formula
        values = [_evaluate(operand, mask) for operand in operands]
        first = next(filter(is_split, values))
        return record_elementwise(
            ufunc, values, first.shape, dtype, first._placement, origin=origin
        )
    if not is_split(formula):
        return formula
    tape_of(formula).make_room()
    source: Any = snapshot(formula, may_be_kept=False)
    return from_tiled(
        source[snapshot(mask, may_be_kept=False)], formula._placement, is_private=True
    )


def _calls(formula: Any) -> Any:
    return (formula.ufunc, *map(_calls, formula.operands)) if type(formula) is _MaskedOp else None


def _silence(formula: Any) -> Any:
    """The same without its warnings, which a node will give."""
    if type(formula) is not _MaskedOp:
        return formula
    operands = tuple(map(_silence, formula.operands))
    return formula._replace(operands=operands, origin=formula.origin._replace(modes={}))


def _ops_in(formula: Any) -> Iterator[_MaskedOp]:
    if type(formula) is _MaskedOp:
        for operand in formula.operands:
            yield from _ops_in(operand)
        yield formula


def _leaves_in(formula: Any) -> Iterator[Any]:
    if type(formula) is not _MaskedOp:
        yield formula
    else:
        for operand in formula.operands:
            yield from _leaves_in(operand)
