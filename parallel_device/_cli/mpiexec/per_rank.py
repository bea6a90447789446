"""What a process has only once, made once for each rank where ranks are threads.

That is the hook and streams of `sys`, its `argv`, the launcher's variables, and ways to exit.
"""

import atexit
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from parallel_device._base.origins import is_programs_own, is_pythons_or_ours
from parallel_device.mpi._threads import rank_of_this_thread

_STREAMS = "stdin", "stdout", "stderr"
_register, _unregister, _exit = atexit.register, atexit.unregister, os._exit


class RankState:
    def __init__(self, variables: dict[str, str]) -> None:
        self.variables = variables
        self.of_sys: dict[str, Any] = {}
        self.exit_handlers: list[functools.partial[Any]] = []


_ranks: dict[int, RankState] = {}
_shared: dict[str, Any] = {}


def begin(rank: int, variables: dict[str, str]) -> RankState:
    _ranks[rank] = own = RankState(variables)
    return own


def install() -> None:
    """Replace those parts of Python. They stay replaced, since the process serves one job."""
    _shared.update({name: getattr(sys, name) for name in (*_STREAMS, "argv", "excepthook")})
    # `print` and `input` look in the module's dictionary, past its properties.
    vars(sys).update({name: _Stream(name) for name in _STREAMS})
    members: dict[str, Any] = {name: _of_sys(name) for name in _shared}
    if sys.version_info >= (3, 14):  # Without this hook, code that has run before skips them too.
        members["__getattribute__"] = lambda *args: types.ModuleType.__getattribute__(*args)
    sys.__class__ = type("module", (types.ModuleType,), members)
    os.environ.__class__ = _Environment
    os._exit = _exit_rank
    atexit.register, atexit.unregister = _register_for_rank, _unregister_for_rank


def _own() -> RankState | None:
    context = rank_of_this_thread()
    return None if context is None else _ranks.get(context.rank)


def _of_sys(name: str) -> property:
    def read(module: object) -> Any:
        return (own.of_sys if (own := _own()) and name in own.of_sys else _shared)[name]

    def write(module: object, value: Any) -> None:
        value = _shared[name] if isinstance(value, _Stream) else value
        (own.of_sys if (own := _own()) else _shared)[name] = value

    return property(read, write)


class _Stream:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(sys, self._name), name)


class _Environment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        own = _own()
        return own.variables[name] if own and name in own.variables else super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        own = _own()
        return iter(dict.fromkeys([*super().__iter__(), *(own.variables if own else ())]))


def _exit_rank(status: int) -> NoReturn:
    """End the calling rank alone, in place of `os._exit`."""
    if (context := rank_of_this_thread()) is None or context.pid != os.getpid():
        _exit(status)
    _ranks[context.rank].exit_handlers.clear()
    raise SystemExit(status)


def _register_for_rank(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (own := _own()) is None or _is_for_the_process(sys._getframe(1)):
        return _register(function, *args, **kwargs)
    own.exit_handlers.append(functools.partial(function, *args, **kwargs))
    return function


def _unregister_for_rank(function: Callable[..., Any], /) -> None:
    _unregister(function)
    if own := _own():
        own.exit_handlers[:] = [each for each in own.exit_handlers if each.func != function]


def _is_for_the_process(caller: types.FrameType) -> bool:
    """Whether its handler serves all ranks: it is Python's, or a shared import's."""
    if is_pythons_or_ours(caller.f_globals):
        return True
    frame: types.FrameType | None = caller
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return False
    return not is_programs_own(frame.f_code.co_filename)
