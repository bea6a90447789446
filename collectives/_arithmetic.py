"""The arithmetic of a reduction: its dtypes, and the one order in which elements accumulate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.errors import InvalidArgumentError

_OPS: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "sum": (np.sum, np.add),
    "mean": (np.mean, np.add),
    "prod": (np.prod, np.multiply),
    "min": (np.min, np.minimum),
    "max": (np.max, np.maximum),
}


def check_op(op: object) -> None:
    if not isinstance(op, str) or op not in _OPS:
        raise InvalidArgumentError(f"Unknown op {op!r}: expected one of {', '.join(_OPS)}.")


def accumulator_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    # bfloat16 and its kin come from other packages, whose dtypes may have the kind "V".
    is_short_float = dtype.kind in "fV" and dtype.itemsize < 4
    return np.dtype(np.float32) if is_short_float else dtype


class Accumulation:
    def __init__(self, op: str, dtype: np.dtype[Any], ranks: int) -> None:
        function, ufunc = _OPS[op]
        try:
            self.dtype: np.dtype[Any] = function(np.zeros((2, 1), dtype), axis=0).dtype
        except TypeError as error:
            raise InvalidArgumentError(f"Cannot take the {op} of {dtype} values.") from error
        self.accumulator = accumulator_for(self.dtype)
        self._divisor = ranks if op == "mean" else None
        self._combine: Callable[..., Any] = ufunc
        if self.accumulator != dtype:
            self._combine = functools.partial(ufunc, dtype=type(self.accumulator))
        elif op == "prod" and dtype.kind == "c":
            self._combine = _multiply_complex

    def fold(self, pieces: Sequence[Array], out: Array, *, partial: bool = False) -> None:
        total = out if out.dtype == self.accumulator else np.empty_like(out, self.accumulator)
        if len(pieces) == 1:
            total[...] = pieces[0]
        else:
            self._combine(pieces[0], pieces[1], out=total)
            for piece in pieces[2:]:
                self._combine(total, piece, out=total)
        if self._divisor and not partial:
            np.divide(total, self._divisor, out=total)
        if total is not out:
            out[...] = total


reduction = functools.lru_cache(maxsize=256)(Accumulation)


def _multiply_complex(a: Array, b: Array, out: Array) -> None:
    # NumPy fuses the multiply and add in some loops only, so its bits depend on an array's length.
    out.real, out.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
