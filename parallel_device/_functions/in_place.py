"""`+=` and its kin, for arrays that give NumPy's answer but have no memory to write to."""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np

from parallel_device.errors import InvalidArgumentError

# From Python 3.14, a function's variables are used and passed on without being counted.
_BORROWS = "LOAD_FAST_BORROW" in dis.opmap


def _in_place(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        references = sys.getrefcount(self)
        if _BORROWS and (caller := sys._getframe().f_back):
            references += _count_borrowed(self, other is self, caller)
        # NumPy would have a scalar in place of a 0-d array, and that simply rebinds.
        return self._update(ufunc, other, references) if self.ndim else NotImplemented

    return method


def _count_borrowed(x: object, is_both_operands: bool, frame: FrameType) -> int:
    """The references to `x` that its count leaves out, as `frame` updates it."""
    is_left, is_right = _borrowed_operands(frame.f_code, frame.f_lasti)
    # A parameter may itself be borrowed, from a variable of the caller's.
    caller = frame.f_back
    names = () if caller is None else caller.f_code.co_varnames
    is_lent = caller is not None and any(caller.f_locals.get(name) is x for name in names)
    return is_left + (is_right and is_both_operands) + is_lent


@functools.lru_cache(maxsize=1024)
def _borrowed_operands(code: CodeType, offset: int) -> tuple[bool, bool]:
    """Whether each operand of the operator at that offset is borrowed. None is across a jump."""
    *before, operator = (own for own in dis.get_instructions(code) if own.offset <= offset)
    if operator.opname != "BINARY_OP" or operator.is_jump_target:
        return False, False
    missing, is_right = 2, "BORROW" in before[-1].opname
    for own in reversed(before):
        if (missing := missing - dis.stack_effect(own.opcode, own.arg, jump=False)) <= 0:
            return "BORROW" in own.opname, is_right
        if own.is_jump_target:
            break
    return False, is_right


class InPlace:
    __slots__ = ()

    def _update(self, ufunc: np.ufunc, other: Any, references: int) -> Any:
        """What `ufunc` gives with `out=self`, to which there were that many references."""
        raise NotImplementedError

    __iadd__, __isub__, __imul__ = map(_in_place, [np.add, np.subtract, np.multiply])
    __itruediv__, __ifloordiv__ = map(_in_place, [np.divide, np.floor_divide])
    __imod__, __ipow__, __imatmul__ = map(_in_place, [np.remainder, np.power, np.matmul])
    __ilshift__, __irshift__ = map(_in_place, [np.left_shift, np.right_shift])
    __iand__, __ior__, __ixor__ = map(_in_place, [np.bitwise_and, np.bitwise_or, np.bitwise_xor])


class _Probe(InPlace):
    ndim = 1

    def _update(self, ufunc: np.ufunc, other: Any, references: int) -> Any:
        return references


def _count_lone_references() -> int:
    holder: list[Any] = [_Probe()]
    holder[0] += 1
    return int(holder[0])


LONE_REFERENCES = _count_lone_references()  # For an array that has only the name being updated.


def check_fits(name: str, result: Any, out: Any) -> None:
    """Refuse what NumPy would refuse to write to `out`."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the result of {name} from {result.dtype} to {out.dtype}.")
    if np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise InvalidArgumentError(
            f"The result of {name} has shape {result.shape}, and cannot go into shape {out.shape}."
        )
