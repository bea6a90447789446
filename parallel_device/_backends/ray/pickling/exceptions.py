"""Bringing an exception from a worker to the driver, however badly it pickles.

Its traceback travels as text, in a note, so that always arrives.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from parallel_device._backends.ray.pickling.pickler import Pickled, Pickler, unpickle

_WORKER_MODULES = "parallel_device._rank.", "parallel_device._base.numpy_settings"


class PortableError:
    """An exception, pickled piece by piece, so that one that fails spoils none of the others."""

    def __init__(self, error: BaseException) -> None:
        kind = type(error)
        self.name = kind.__name__
        self.message = _message(error)
        self._whole = _dumps(error)
        self._kinds = [_dumps(base) for base in kind.__mro__ if issubclass(base, BaseException)]
        self._args = _dumps(error.args)
        self._attributes = {name: _dumps(value) for name, value in vars(error).items()}

    def rebuild(self) -> BaseException:
        """Make the most faithful copy that still has the type's name and the message."""
        return next(
            error
            for error in self._candidates()
            if type(error).__name__ == self.name and _message(error) == self.message
        )

    def _candidates(self) -> Iterator[BaseException]:
        if isinstance(whole := _loads(self._whole), BaseException):
            yield whole
        message = self.message
        for kind in filter(None, map(_loads, self._kinds)):
            yield from self._without_constructor(kind)
            with contextlib.suppress(Exception):
                namespace = {"__module__": kind.__module__, "__str__": lambda _: message}
                yield from self._without_constructor(type(self.name, (kind,), namespace))

    def _without_constructor(self, kind: Any) -> Iterator[BaseException]:
        with contextlib.suppress(Exception):
            error = kind.__new__(kind)
            error.args = _loads(self._args) or (self.message,)
            vars(error).update({name: _loads(data) for name, data in self._attributes.items()})
            yield error


def users_traceback(error: BaseException) -> str:
    """Format the traceback, from the first frame that is not the worker's own."""
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(_WORKER_MODULES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def _dumps(value: object) -> Pickled | None:
    try:
        return Pickler().dumps(value)
    except Exception:
        return None


def _loads(pickled: Pickled | None) -> Any:
    try:
        return None if pickled is None else unpickle(pickled)
    except Exception:
        return None
