"""NumPy keeps its settings for each thread, as Python may its warning filters.

These carry the driver's over to the ranks.
"""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

_USUAL_BUFFER = contextvars.Context().run(np.getbufsize)
_USUAL_PRINTING = contextvars.Context().run(np.get_printoptions)
# These flags came with Python 3.14, whose free-threaded build sets both.
_FILTERS_FOLLOW_CONTEXT = getattr(sys.flags, "context_aware_warnings", False)
_THREADS_INHERIT_CONTEXT = getattr(sys.flags, "thread_inherit_context", False)
_UNCHANGED = contextlib.nullcontext()


class Filters:
    """The calling thread's warning filters and record. Python has no public way to share them."""

    def __init__(self) -> None:
        self._context = vars(warnings)["_get_context"]()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        variable = vars(warnings)["_warnings_context"]
        token = variable.set(self._context)
        try:
            yield
        finally:
            variable.reset(token)

    def __reduce__(self) -> Any:
        return type(None), ()  # Another process sends its warnings back, to be filtered here.


class NumpySettings(NamedTuple):
    modes: dict[str, Any]  # The arguments of `np.errstate`.
    buffer_size: int
    printing: dict[str, Any] | None  # If the options are unusual.
    filters: Filters | None = None  # If they follow the context.


def numpy_settings() -> NumpySettings:
    modes = cast(dict[str, Any], np.geterr())
    if "call" in modes.values() or "log" in modes.values():
        modes["call"] = np.geterrcall()
    printing = cast(dict[str, Any], np.get_printoptions())
    return NumpySettings(
        modes,
        np.getbufsize(),
        None if printing == _USUAL_PRINTING else printing,
        Filters() if _FILTERS_FOLLOW_CONTEXT else None,
    )


def call_with(settings: NumpySettings, fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn(*args)` under another thread's settings."""
    modes, buffer_size, printing, filters = settings
    if printing is None and _THREADS_INHERIT_CONTEXT:  # A rank began with those of its maker.
        printing = cast(dict[str, Any], _USUAL_PRINTING)
    with np.errstate(**modes), _UNCHANGED if filters is None else filters.applied():
        if buffer_size != _USUAL_BUFFER or _THREADS_INHERIT_CONTEXT:
            np.setbufsize(buffer_size)
        with _UNCHANGED if printing is None else np.printoptions(**printing):
            return fn(*args)
