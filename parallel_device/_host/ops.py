"""The way of one elementwise op or reduction on host arrays: pending, computed, or NumPy's own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._base.running import running
from parallel_device._host import reductions
from parallel_device._host.consumers import (
    Permit,
    asks_for_an_array,
    assignment_target,
    masked_assignment,
    may_fuse,
    permit_to_wait,
)
from parallel_device._host.expressions import LARGE, Expression, owns_memory
from parallel_device._host.relays import Relay, callers_frame, relay_at
from parallel_device._host.wrapping import to_hosted, to_plain
from parallel_device._kernels.borrowing import blas_lender
from parallel_device._kernels.code import (
    cast,
    is_numpys_elementwise,
    is_usual,
    power_shortcut,
    where,
)
from parallel_device._kernels.float_errors import mild_modes
from parallel_device._kernels.llvm import CHEAP_OPS
from parallel_device._kernels.threads import is_only_thread

Method = Callable[..., Any]

ARITHMETIC: dict[str, np.ufunc]
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
ARITHMETIC |= {"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power}
ARITHMETIC |= {"lshift": np.left_shift, "rshift": np.right_shift}
ARITHMETIC |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS: dict[str, np.ufunc] = {"eq": np.equal, "ne": np.not_equal, "lt": np.less}
COMPARISONS |= {"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
UNARY: dict[str, np.ufunc] = {"neg": np.negative, "abs": np.absolute, "invert": np.invert}
REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum}
REDUCTIONS |= {"min": np.minimum, "any": np.logical_or, "all": np.logical_and}

_PLAIN = np.ndarray
_ARRAYS = _PLAIN, Expression
_COMMUTATIVE = {np.add, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor}
_IN_TEMPORARIES = {*ARITHMETIC.values()} - {np.power}
# On less, NumPy is done with a cheap op before it has been recorded. One that fuses with nothing
# gains only from threads, and needs three times as much.
CHEAP_FROM_BYTES = 768 * 1024
# A rolled pass takes several calls, for the edges.
_LEAST_ROLLED = 3 * LARGE
_LEAST_REUSED_BYTES = 256 * 1024
_USUAL_OPTIONS = {"out": None, "initial": np._NoValue, "where": True}


def run_elementwise(
    fn: Callable[..., Any],
    operands: Sequence[Any],
    frame: FrameType,
    out: Any = None,
    dtype: DType | None = None,
    like: Pending | None = None,
    shifts: Shape | None = None,
) -> Any:
    """Record or compute an op that `frame` has issued. NotImplemented leaves it to NumPy.

    `dtype` is that of a cast, `like` the operand whose order the result takes, and `shifts` a roll.
    """
    waiting = [x for x in operands if type(x) is Pending and x.value is None]
    if not waiting and shifts is None and fn in CHEAP_OPS:
        least = CHEAP_FROM_BYTES if out is None and may_fuse(frame) else 3 * CHEAP_FROM_BYTES
        width = max([x.dtype.itemsize for x in operands if isinstance(x, _ARRAYS)], default=1)
        if estimate_size(operands) * width < least:
            return NotImplemented
    if (modes := waiting[0].modes if waiting else mild_modes()) is None:
        return NotImplemented
    if (result := Pending.record(fn, operands, relay_at(frame), modes, dtype)) is None:
        return NotImplemented
    if like is not None and like.dtype == result.dtype:
        result.steps = like.steps
    if shifts is not None:
        result.shifts = {0: shifts}
    if out is not None:
        # With the very same object for both, `x += y` needs no search for an overlap.
        target = (
            result.inputs[0] if out is operands[0] and type(out) is not Pending else to_plain(out)
        )
        if not (type(target) is _PLAIN and result.can_receive(target)):
            return NotImplemented
        result.write_to(target, blames_op=True)
        return out
    if running.context is None:
        if permit := permit_to_wait(frame):
            result.permit = permit
            return result
        target = assignment_target(frame)
        if target is not None and result.can_receive(target := to_plain(target)):
            result.write_to(target)
            return target
        if result.dtype == bool and _fills_under_mask(result, frame):
            return False  # As an index, it leaves NumPy's assignment nothing to do.
    return result.array()


def _fills_under_mask(mask: Pending, frame: FrameType) -> bool:
    """Do `x[mask] = number` as one pass, if that is what the mask is for."""
    if (found := masked_assignment(frame)) is None:
        return False
    target, number = to_plain(found[0]), found[1]
    # NumPy would convert any other number with a check or a warning.
    if target.shape != mask.shape or np.result_type(target.dtype, number) != target.dtype:
        return False
    # The pass also stores the other elements again, which nobody else must be writing.
    if not (owns_memory(target) and is_only_thread()):
        return False
    filled = Pending.record(where, [mask, number, target], mask.relays[-1], mask.modes)
    if filled is None or not filled.can_receive(target):
        return False
    filled.write_to(target)
    return True


def run_roll(frame: FrameType, a: Any, shift: Any, axis: Any = None) -> Any:
    """`np.roll`, as an operand that is read from elsewhere. NotImplemented if left to NumPy."""
    a = to_plain(a)
    if type(a) is not _PLAIN or a.size < _LEAST_ROLLED or min(a.strides) <= 0:
        return NotImplemented
    axis = 0 if axis is None and a.ndim == 1 else axis
    steps, axes = (own if type(own) is tuple else (own,) for own in (shift, axis))
    is_plain = all(type(n) is int or isinstance(n, np.signedinteger) for n in (*steps, *axes))
    if not is_plain or len(steps) != len(axes) or not all(-a.ndim <= n < a.ndim for n in axes):
        return NotImplemented
    shifts = [0] * a.ndim
    for step, own in zip(steps, axes, strict=True):
        shifts[own] = (shifts[own] + int(step)) % a.shape[own]
    return run_elementwise(cast, [a], frame, dtype=a.dtype, shifts=tuple(shifts))


def run_operator(
    ufunc: np.ufunc, operands: Sequence[Any], frame: FrameType, out: Any = None
) -> Any:
    """As `run_elementwise`, for the ufunc behind an operator."""
    if ufunc is np.matmul:
        return run_product(operands[0], operands[1], frame) if out is None else NotImplemented
    if ufunc is np.power and type(operands[1]) in (int, float):
        if (dtype := getattr(operands[0], "dtype", None)) is None or dtype.kind == "b":
            return NotImplemented
        if (shortcut := power_shortcut(dtype, operands[1])) is not None:
            ufunc, operands = shortcut, operands[:1]
    if out is None and ufunc in _IN_TEMPORARIES:
        # NumPy computes in a temporary operand. That decides the order, and complex bits.
        for pair in [operands, operands[::-1]][: 1 + (ufunc in _COMMUTATIVE)]:
            if _is_reused(*pair):
                return run_elementwise(ufunc, pair, frame, like=pair[0])
    return run_elementwise(ufunc, operands, frame, out)


def run_product(left: Any, right: Any, frame: FrameType) -> Any:
    """Multiply a pending matrix and a vector, in either order. NotImplemented for any others."""
    for matrix, vector, axis in (left, right, 1), (right, left, 0):
        if type(matrix) is Pending and matrix.value is None and isinstance(vector, _PLAIN):
            return to_hosted(reductions.multiply(matrix, to_plain(vector), axis, relay_at(frame)))
    return NotImplemented


def run_astype(x: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
    """`x.astype(*args, **kwargs)`, or None if NumPy's own call must do it."""
    if len(args) != 1 or kwargs or not isinstance(args[0], (type, str, np.dtype)):
        return None
    try:
        dtype = np.dtype(args[0])
    except TypeError:
        return None
    if not is_usual(dtype):
        return None
    # NumPy warns if it drops an imaginary part, and has its own order for a broadcast array.
    if (x.dtype.kind == "c" != dtype.kind) or (type(x) is not Pending and 0 in x.strides):
        return None
    result = run_elementwise(cast, [x], frame, dtype=dtype)
    return None if result is NotImplemented else result


def _is_reused(x: Any, other: Any) -> bool:
    """Whether NumPy would compute an operator on the two in the memory of `x`, a temporary."""
    if type(x) is not Pending or x.size * x.dtype.itemsize < _LEAST_REUSED_BYTES:
        return False
    if not isinstance(other, _ARRAYS) or other.shape != x.shape:
        return False
    return other.dtype is x.dtype or np.can_cast(other.dtype, x.dtype)


def run_ufunc(ufunc: Any, method: str, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
    """Make any call of a ufunc, given in the form in which `__array_ufunc__` gets it."""
    outs = kwargs.get("out")
    result: Any = NotImplemented
    if method == "__call__":
        if (
            len(kwargs) == bool(outs)
            and estimate_size(args) >= LARGE
            and is_numpys_elementwise(ufunc)
        ):
            result = run_elementwise(ufunc, args, frame, outs and outs[0])
    elif method == "reduce" and getattr(args[0], "size", 0) >= reductions.SMALLEST:
        result = _reduce(ufunc, args[0], kwargs, relay_at(frame))
    if result is not NotImplemented:
        return result
    if outs:
        kwargs["out"] = tuple(map(to_plain, outs))
    if "where" in kwargs:
        kwargs["where"] = to_plain(kwargs["where"])
    result = relay_at(frame)(getattr(ufunc, method), tuple(map(to_plain, args)), kwargs)
    if isinstance(result, np.generic) and asks_for_an_array(frame):
        result = np.asarray(result)
    if outs and (len(outs) == 1 or (type(result) is tuple and len(result) == len(outs))):
        results = result if len(outs) > 1 else (result,)
        results = tuple(
            given if own is made else to_hosted(made)
            for given, own, made in zip(outs, kwargs["out"], results, strict=True)
        )
        return results if len(outs) > 1 else results[0]
    return to_hosted(result) if kwargs.get("subok", True) else result


def estimate_size(operands: Sequence[Any]) -> int:
    """Roughly how many elements an elementwise op on these gives, at less cost than a broadcast."""
    size, shape = 1, None
    for x in operands:
        if isinstance(x, _ARRAYS) and x.shape != shape and size < LARGE:
            size, shape = size * x.size, x.shape
    return size


def _reduce(ufunc: np.ufunc, x: Any, options: dict[str, Any], relay: Relay) -> Any:
    given = {k: v for k, v in options.items() if v is not _USUAL_OPTIONS.get(k, options)}
    if ufunc not in reductions.UFUNCS or not given.keys() <= {"axis", "dtype", "keepdims"}:
        return NotImplemented
    x = x if type(x) is Pending and x.value is None else to_plain(x)
    if type(x) is not _PLAIN and type(x) is not Pending:
        return NotImplemented
    return to_hosted(reductions.reduce(ufunc, x, relay, **given))


def _pending_operator(name: str, ufunc: np.ufunc, is_reflected: bool = False) -> Method:
    numpys = getattr(operator, f"__{name}__")

    def method(*operands: Any) -> Any:
        frame, operands = callers_frame(), operands[::-1] if is_reflected else operands
        if (result := run_operator(ufunc, operands, frame)) is NotImplemented:
            result = to_hosted(relay_at(frame)(numpys, tuple(map(to_plain, operands))))
            if ufunc is np.matmul:
                blas_lender.note_product()
        return result

    return method


def _pending_reduction(name: str, ufunc: np.ufunc) -> Method:
    def method(self: Pending, *args: Any, **kwargs: Any) -> Any:
        relay, result = relay_at(callers_frame()), NotImplemented
        options = {"axis": None} | dict(zip(["axis"], args, strict=False)) | kwargs
        is_plain = name != "mean" or (self.dtype.kind in "fc" and options.get("dtype") is None)
        if is_plain and len(args) <= ("axis" not in kwargs):
            result = _reduce(ufunc, self, options, relay)
        if result is NotImplemented:
            return relay(getattr(self.array(), name), args, kwargs)
        if name != "mean":
            return result
        return (result / np.intp(self.size // math.prod(result.shape))).astype(self.dtype)

    return method


def _of_the_array(name: str) -> property:
    return property(lambda self: getattr(self.array(), name))


class Pending(Expression):
    """The result of an op whose consumer is ours. Should it escape, it acts as an array."""

    __slots__ = ("permit",)
    __hash__ = None  # type: ignore[assignment]

    permit: Permit

    for _name, _ufunc in ARITHMETIC.items() | {("matmul", np.matmul)}:
        locals()[f"__{_name}__"] = _pending_operator(_name, _ufunc)
        locals()[f"__r{_name}__"] = _pending_operator(_name, _ufunc, is_reflected=True)
    for _name, _ufunc in (COMPARISONS | UNARY | {"pos": np.positive}).items():
        locals()[f"__{_name}__"] = _pending_operator(_name, _ufunc)
    for _name, _ufunc in REDUCTIONS.items():
        locals()[_name] = _pending_reduction(_name, _ufunc)

    def compute(self) -> Array:
        if self.value is None and (permit := getattr(self, "permit", None)):
            permit.revoke()
        return super().compute()

    def array(self) -> Any:
        """Its value, as one of our arrays."""
        return to_hosted(self.compute())

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        result = run_astype(self, args, kwargs, frame := callers_frame())
        return relay_at(frame)(self.array().astype, args, kwargs) if result is None else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return run_ufunc(ufunc, method, args, kwargs, callers_frame())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.compute(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array") or name in (*Expression.__slots__, *Pending.__slots__):
            raise AttributeError(name)
        return getattr(self.array(), name)

    for _name in "getitem setitem len iter bool contains repr str format reduce_ex".split():  # noqa: SIM905
        locals()[f"__{_name}__"] = _of_the_array(f"__{_name}__")
