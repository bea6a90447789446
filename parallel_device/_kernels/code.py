"""What a kernel is made of: a list of instructions, each a ufunc, a cast or a `where`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array, DType

# The types of Python's numbers, which take their precision from the operands beside them.
WEAK_TYPES = frozenset({int, float, complex})
USUAL_TYPES = frozenset(np.dtype(np.dtype(char).name).type for char in "?bhilqBHILQfdFD")
# NumPy's `**` calls these in place of `power`, by the exponent's type and value.
_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_LARGEST_SINGLE = float(np.finfo(np.float32).max)


class Instruction(NamedTuple):
    """`fn(*operands, out=...)`. Without a function, it stands for the kernel's next input."""

    fn: Callable[..., Any] | None
    operands: tuple[int, ...]  # The places of earlier instructions.
    dtype: Any  # For an input that is one of Python's numbers, its type.


Code = tuple[Instruction, ...]


def cast(x: Any, out: Array) -> Array:
    """Copy `x` to `out`, in the dtype of that."""
    drops_imaginary = out.dtype.kind in "iuf" and np.iscomplexobj(x)  # The driver has warned.
    out[...] = x.real if drops_imaginary else x
    return out


def where(condition: Any, x: Any, y: Any, out: Array) -> Array:
    """`np.where`, with an output."""
    is_fill = isinstance(x, np.generic) and type(y) is type(condition) is np.ndarray
    is_fill = is_fill and x.dtype == y.dtype == out.dtype and condition.dtype == bool
    if is_fill and not np.may_share_memory(condition, out):
        out[...] = y  # That costs nothing where they are the same, as in `y[condition] = x`.
        np.copyto(out, x, where=condition)
    else:
        out[...] = np.where(condition, x, y)
    return out


def is_usual(dtype: DType) -> bool:
    """Whether a dtype is safe as a cache's key. An unusual one may compare equal to a usual one."""
    return dtype.type in USUAL_TYPES and dtype.metadata is None


def is_compilable(dtype: Any) -> bool:
    """Whether compiled loops can hold elements of this dtype."""
    return isinstance(dtype, np.dtype) and dtype.isnative and dtype.char in "?bhilqBHILQfdFD"


def is_numpys_elementwise(fn: object) -> bool:
    """Whether it is a ufunc with one output that is known to be safe on several threads."""
    is_plain = type(fn) is np.ufunc and fn.nout == 1 and fn.signature is None
    return is_plain and (getattr(np, fn.__name__, None) is fn or fn is CLIP)  # type: ignore[attr-defined]


def power_shortcut(dtype: DType, exponent: object) -> np.ufunc | None:
    """The ufunc of one operand that `x ** exponent` is in NumPy, for an `x` of that dtype."""
    ufunc = _POWERS.get((type(exponent), exponent)) if type(exponent) in WEAK_TYPES else None  # type: ignore[arg-type]
    return ufunc if dtype.kind in ("biufc" if ufunc is np.square else "fc") else None


def as_strong(number: Any, dtype: DType) -> Any:
    """One of Python's numbers as a scalar of that dtype, or None if NumPy would raise or warn."""
    if dtype.char in "fF" and any(
        _LARGEST_SINGLE < abs(x) != np.inf for x in (number.real, number.imag)
    ):
        return None
    try:
        return dtype.type(number)
    except OverflowError:
        return None


def loop_dtypes(fn: Callable[..., Any], given: Sequence[Any]) -> tuple[DType, ...]:
    """The dtypes to which a ufunc or `where` casts its operands, and last that of its result."""
    if isinstance(fn, np.ufunc):
        return fn.resolve_dtypes((*given, None))
    result = np.result_type(*(kind() if type(kind) is type else kind for kind in given[1:]))
    return np.dtype(bool), result, result, result


def identity_of(ufunc: np.ufunc, dtype: DType) -> Any:
    """The value that the ufunc's reduction can start from."""
    if ufunc.identity is not None:
        return ufunc.identity
    if ufunc in (np.fmax, np.fmin) and dtype.kind == "f":
        return np.nan
    is_upward = ufunc in (np.maximum, np.fmax)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if is_upward else np.iinfo(dtype).max
    return not is_upward if dtype.kind == "b" else -np.inf if is_upward else np.inf


def needed_for(code: Code, results: Iterable[int]) -> list[int]:
    """The places of the instructions that compute those results, in order."""
    needed = set(results)
    for place in reversed(range(len(code))):
        if place in needed:
            needed.update(code[place].operands)
    return [place for place in sorted(needed) if code[place].fn is not None]


def assign_buffers(
    calls: Sequence[tuple[Sequence[int], Sequence[int]]], sizes: dict[int, int]
) -> tuple[dict[int, int], list[int]]:
    """Give each value in `sizes` a buffer, which no other value needs at the time.

    A call is the values that it reads and those that it makes. Returns the number of each value's
    buffer, and the size of each buffer's elements.
    """
    last_use = {value: turn for turn, call in enumerate(calls) for value in (*call[0], *call[1])}
    buffers: dict[int, int] = {}
    widths: list[int] = []
    busy_until: list[int] = []
    for turn, (_, made) in enumerate(calls):
        for value in filter(sizes.__contains__, made):
            free = (
                n for n, end in enumerate(busy_until) if end < turn and widths[n] == sizes[value]
            )
            if (buffer := next(free, len(widths))) == len(widths):
                widths.append(sizes[value])
                busy_until.append(turn)
            buffers[value], busy_until[buffer] = buffer, last_use[value]
    return buffers, widths


class _Spy:
    def __array_ufunc__(self, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> np.ufunc:
        return ufunc


# The ufunc behind `np.clip` has no public name, so an operand catches it.
CLIP: Any = np.empty(0).clip(_Spy(), _Spy())  # type: ignore[call-overload]
