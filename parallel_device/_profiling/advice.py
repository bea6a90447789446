"""Why an op was not sped up, and what to change."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from parallel_device._base.watch import Outcome
from parallel_device._functions.description import Family
from parallel_device._functions.table import describe
from parallel_device._host.expressions import LARGE
from parallel_device._kernels.code import is_compilable
from parallel_device._kernels.float_errors import can_defer_errors

OUTSIDE = (
    "The time is in Python, in indexing or a method that is NumPy's own, or in another library. "
    "In place of a loop, work on whole arrays."
)
_GATHERED = "A split array is copied to the driver. docs/numpy.md lists what does not gather."
_BLAS = "BLAS does this, and already uses all cores. Only float32 or less work is faster."
_SMALL = f"The arrays have fewer than {LARGE:,} elements. Do many of them in one op."
_STRICT = "np.errstate raises, calls or watches underflow, or warnings are errors. Relax that."
_PRODUCTS = operator.__matmul__, np.ndarray.__rmatmul__, np.ndarray.__imatmul__


def advice_for(outcome: Outcome, args: tuple[Any, ...]) -> str:
    """Say why an op was not sped up. For NumPy's own, `args` are the function and its operands."""
    if outcome is not Outcome.NUMPYS:
        return _GATHERED if outcome is Outcome.GATHERED else ""
    fn, operands, *_ = args
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    if arrays and max(x.size for x in arrays) < LARGE // 16:
        return _SMALL
    is_blas = fn in _PRODUCTS or describe(fn).family in (Family.PRODUCT, Family.LINALG)
    if is_blas and fn is not np.einsum and all(x.dtype.kind in "fc" for x in arrays):
        return _BLAS
    if arrays and max(x.size for x in arrays) < LARGE:
        return _SMALL
    if odd := [x.dtype for x in arrays if not is_compilable(x.dtype)]:
        return f"Arrays of {odd[0]} are left to NumPy. Use a usual type of number."
    name = getattr(fn, "__name__", "This call").strip("_")
    return f"{name} is NumPy's own here, on one core." if can_defer_errors() else _STRICT
