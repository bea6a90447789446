"""Calling NumPy as if from the user's line, since a warning names the innermost Python frame."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable
from sys import _getframe
from types import CodeType, FrameType, FunctionType
from typing import Any

from parallel_device._base.watch import Outcome, watch, watched

# `relay(fn, args)` or `relay(fn, args, kwargs)` makes that call.
Relay = Callable[..., Any]

_MOST_RELAYS = 8192
# A code object has its instructions within it, so its id plus an offset names one of them.
_relays: dict[int, Relay] = {}


def callers_relay() -> Relay:
    """A relay at the line that called the calling function."""
    try:
        frame = _getframe(2)
        return _relays[id(frame.f_code) + frame.f_lasti]
    except KeyError:
        pass
    except ValueError:  # C code has called it, as it calls an exit handler.
        frame = _getframe(1)
    return relay_at(frame)


def callers_frame() -> FrameType:
    """The frame that called the calling function, or that function's own if C code did."""
    frame = _getframe(1)
    return frame.f_back or frame


def relay_at(frame: FrameType) -> Relay:
    """A function that seems to be on the line that this frame is running."""
    code = frame.f_code
    if (relay := _relays.get(key := id(code) + frame.f_lasti)) is None:
        if len(_relays) >= _MOST_RELAYS:
            _relays.clear()
        own = _TEMPLATE.replace(co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 0)
        namespace = _namespace(code.co_filename, str(frame.f_globals.get("__name__")))
        relay = FunctionType(own, namespace, argdefs=(None,))
        relay = relay if watch.timer is None else watched(Outcome.NUMPYS)(relay)
        vars(relay)["caller"] = code  # Its id must not be used again.
        _relays[key] = relay
    return relay


def forget_relays() -> None:
    """Drop the relays as a profile begins or ends: only those made during one report to it."""
    _relays.clear()


@functools.lru_cache(maxsize=1024)
def _namespace(filename: str, module: str) -> dict[str, Any]:
    """The globals of a module's relays, where Python notes which warnings it has shown."""
    return {"__name__": module, "__builtins__": builtins, "__tracebackhide__": True}


def _template() -> CodeType:
    """Compile a relay's code, without columns, which a traceback would underline in error."""
    call = "fn(*args, **kwargs) if kwargs else fn(*args)"
    tree = ast.parse(f"def numpy_call(fn, args, kwargs): return {call}")
    for node in ast.walk(tree):
        vars(node).update(col_offset=-1, end_col_offset=-1)
    return next(c for c in compile(tree, "", "exec").co_consts if isinstance(c, CodeType))


_TEMPLATE = _template()
