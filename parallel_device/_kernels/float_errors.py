"""Floating-point errors: when they can be reported after the work, and how."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

# From the words in which NumPy reports an error to the keyword of `np.errstate`, in NumPy's order.
KEYWORDS = {"divide by zero": "divide", "overflow": "over", "invalid value": "invalid"}
_MILD = frozenset({"warn", "ignore"})
# From Python 3.14 the filters may follow the context, and only this function knows.
_filters: Any = getattr(warnings, "_get_filters", functools.partial(getattr, warnings, "filters"))
_COVERING = RuntimeWarning.__mro__

Modes = Mapping[str, Any]  # As `np.geterr` gives them.
# The place of an instruction, and NumPy's words for what happened there.
FloatErrors = set[tuple[int, str]]


class ErrorLog:
    """Takes the errors that NumPy would warn of, so that they can be reported after the work."""

    op_name = ""  # If set, messages name this op, whichever ufunc did the work.

    def capturing(self) -> np.errstate:
        return np.errstate(all="log", under="ignore", call=self)

    def write(self, logged: str) -> None:
        """NumPy calls this for each error."""
        error, _, op = logged.removeprefix("Warning: ").strip().partition(" encountered in ")
        self.record(f"{error} encountered in {self.op_name or op}")

    def record(self, message: str) -> None:
        raise NotImplementedError


def mild_modes() -> Modes | None:
    """The error modes in force, or None if an error could raise or call the user's code.

    No kernel looks for underflow, so it is also None unless that is ignored.
    """
    modes: Modes = np.geterr()
    if modes["under"] != "ignore" or not _MILD.issuperset(modes.values()):
        return None
    return None if "warn" in modes.values() and _are_warnings_errors() else modes


def can_defer_errors() -> bool:
    """Whether an op's floating-point errors may be reported after later ops have run."""
    return mild_modes() is not None


def is_reported(message: str, modes: Modes) -> bool:
    """Whether NumPy would warn with this message under those modes."""
    return modes.get(KEYWORDS[message.partition(" encountered")[0]]) == "warn"


@functools.cache
def status_flags() -> dict[str, int]:
    """The processor's flag for each error, found by causing it."""
    libc, huge = ctypes.PyDLL(None), sys.float_info.max

    def flags_after(fn: Any, *args: Any) -> int:
        libc.feclearexcept(-1)
        fn(*args)
        return int(libc.fetestexcept(-1))

    inexact = flags_after(math.sqrt, 2.0)
    return {
        "divide by zero": flags_after(libc.log, ctypes.c_double(0)),
        "overflow": flags_after(huge.__mul__, huge) & ~inexact,
        "invalid value": flags_after(math.inf.__sub__, math.inf),
    }


def _are_warnings_errors() -> bool:
    for action, text, category, module, line in _filters():
        if category in _COVERING:
            if action == "error":
                return True
            if text is module is None and not line:
                break
    return False
