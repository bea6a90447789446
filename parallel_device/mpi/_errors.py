"""Errors, which name the MPI call and the user's line."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, TypeVar

from parallel_device._base.text import user_frame
from parallel_device._rank.news import MpiLine
from parallel_device.errors import InvalidArgumentError, UnimplementedError
from parallel_device.mpi import _constants

C = TypeVar("C", bound=type)

_CLASSES = {n: name for name, n in vars(_constants).items() if name.startswith(("ERR_", "SUCCESS"))}


class Exception(RuntimeError):
    """An error with one of MPI's classes."""

    __module__ = "parallel_device.mpi"

    def __init__(self, ierr: int = _constants.SUCCESS, text: str = "") -> None:
        super().__init__(ierr, text)
        self.error_code = self.error_class = ierr
        self.error_string = text or Get_error_string(ierr)

    def __str__(self) -> str:
        return self.error_string

    def __int__(self) -> int:
        return self.error_code

    def Get_error_code(self) -> int:
        return self.error_code

    Get_error_class = Get_error_code

    def Get_error_string(self) -> str:
        return self.error_string


class BadBuffer(InvalidArgumentError, BufferError):
    """A buffer that cannot be used. mpi4py raises `ValueError` or `BufferError`, so it is both."""


class MissingModule(UnimplementedError, ModuleNotFoundError):
    """A module that is out of scope. A program can catch this as an `ImportError`."""


class Aborted(SystemExit):
    status = 1


def Get_error_class(errorcode: int) -> int:
    return errorcode


def Get_error_string(errorcode: int) -> str:
    return f"MPI_{_CLASSES.get(errorcode, 'ERR_UNKNOWN')}"


def find_line() -> str:
    """The user's line: with the name of its call, if that is one of MPI's."""
    frame: FrameType | None
    frame, level = user_frame(2)  # Its caller is ours too.
    if frame is None:
        return ""
    return _line(frame.f_code.co_filename, frame.f_lineno, sys._getframe(level - 2).f_code)


@functools.lru_cache(maxsize=4096)
def _line(path: str, number: int, callee: Any) -> str:
    line = f"{os.path.basename(path)}:{number}"
    if os.path.dirname(callee.co_filename) != os.path.dirname(__file__):
        return line
    named = MpiLine(line)
    named.call = callee.co_name
    return named


def located(problem: str) -> str:
    """The text of an error, after the MPI call and the user's line."""
    line = find_line()
    return f"{line.call} at {line}: {problem}" if isinstance(line, MpiLine) else problem


def failure(ierr: int, problem: str) -> Exception:
    return Exception(ierr, f"{located(problem)} ({Get_error_string(ierr)})")


def refuse(name: str, kind: type[UnimplementedError] = UnimplementedError) -> NoReturn:
    raise kind(
        f"{name}, at {find_line()}, is not part of parallel_device.mpi, which has no one-sided "
        f"calls, MPI-IO or spawning. docs/mpi.md lists what it has."
    )


def refusal(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(name)


def lacking(names: str) -> Callable[[C], C]:
    """Gives a class those of mpi4py's methods that are out of scope, each of which says so."""

    def decorate(cls: C) -> C:
        for name in names.split():
            setattr(cls, name, staticmethod(refusal(f"MPI.{cls.__name__}.{name}")))
        return cls

    return decorate
