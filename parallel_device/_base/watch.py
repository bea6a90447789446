"""How array ops report to a profile by line. While there is none, nothing is measured."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Outcome(enum.Enum):
    """The way that an op went, in the words of the report."""

    COMPILED = "compiled"
    FUSED = "fused"
    PARALLEL = "parallel"
    NUMPYS = "NumPy's own"
    ON_RANKS = "on ranks"
    GATHERED = "gathered"


class _Watch:
    # It takes the outcome, then a function and its arguments, and makes that call.
    timer: Callable[..., Any] | None = None


watch = _Watch()


def watched(outcome: Outcome) -> Callable[[F], F]:
    """Have a profile count the function's time under that outcome."""

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            timer = watch.timer
            return fn(*args, **kwargs) if timer is None else timer(outcome, fn, *args, **kwargs)

        return cast(F, call)

    return decorate
