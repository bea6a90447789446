"""Hearing how a call to an actor ended, without blocking on it."""

from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError, RayTaskError

from parallel_device._base.text import shorten


def when_done(call: Any, callback: Callable[[Any], None]) -> None:
    """Have one of Ray's threads pass `callback` the value or the error. It must not block."""
    # This is what `call.future()` uses; `_base.background` says why a Future will not do.
    # The lambda keeps `call` alive: Ray aborts the process if a large value outlives its reference.
    call._on_completed(lambda outcome, keep=call: callback(outcome))


def is_death(outcome: object) -> bool:
    """Whether the actor is gone or out of reach, as opposed to having raised."""
    return isinstance(outcome, RayError) and not isinstance(outcome, RayTaskError)


def cause_of(error: BaseException) -> str:
    """Shorten one of Ray's long messages to the sentence that gives the cause."""
    lines = str(error).strip().splitlines() or [""]
    telling = lines[0] if "memory" in lines[0] else lines[-1]
    return shorten(f"{type(error).__name__}: {telling.strip().split('. ')[0]}", 300)
