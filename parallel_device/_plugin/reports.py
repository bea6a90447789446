"""Tracebacks as pytest shows them, less the library's frames."""

import threading
from types import TracebackType
from typing import Any

import pytest

_HIDDEN = "parallel_device", "_pytest", "pluggy", "contextlib"
_parsing = threading.Lock()  # Python 3.11 cannot parse source in two threads at once.


def without_our_frames(caught: pytest.ExceptionInfo[BaseException]) -> Any:
    """Return the traceback less our frames, as a new chain, since pytest walks the links."""
    links, chain = [caught.tb], None
    while links[-1].tb_next is not None:
        links.append(links[-1].tb_next)
    for link in reversed(links):
        if str(link.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _HIDDEN:
            chain = TracebackType(chain, link.tb_frame, link.tb_lasti, link.tb_lineno)
    return caught.traceback if chain is None else type(caught.traceback)(chain).filter(caught)


def describe(error: BaseException, style: Any, showlocals: bool) -> str:
    caught = pytest.ExceptionInfo.from_exception(error)
    with _parsing:
        shown = caught.getrepr(showlocals=showlocals, style=style, tbfilter=without_our_frames)
    return "    " + str(shown) if style == "long" else str(shown)  # `str` strips the first indent.
