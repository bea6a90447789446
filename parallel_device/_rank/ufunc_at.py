"""Making `ufunc.at` obey the read-only flag, as it does from NumPy 2.5.

That flag is all that keeps a step from changing its inputs. Copying or hashing them would slow
every step, so the method itself is guarded, and only in a process that has ranks.
"""

import functools
import types
from typing import Any

import numpy as np


@functools.cache
def guard_ufunc_at() -> None:
    """Give each of NumPy's ufuncs an `at` that refuses a read-only array, if its own does not."""
    if np.lib.NumpyVersion(np.__version__) < "2.5.0":
        for ufunc in vars(np).values():
            if isinstance(ufunc, np.ufunc):
                vars(ufunc)["at"] = types.MethodType(_guarded_at, ufunc)


@functools.wraps(np.ufunc.at, assigned=("__name__", "__doc__"))
def _guarded_at(ufunc: np.ufunc, a: Any, /, *args: Any) -> Any:
    # `isinstance` would also pass the stand-ins that only claim to be arrays.
    if issubclass(type(a), np.ndarray) and not a.flags.writeable:
        raise ValueError(
            f"{ufunc.__name__}.at cannot write to a read-only array, such as a step's input or a "
            f"variable's value. Copy it first."
        )
    return np.ufunc.at(ufunc, a, *args)
