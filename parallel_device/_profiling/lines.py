"""The profile of a program with the changed import: each line's time, and the way that it went.

Array ops time themselves. The rest of the time is shared among the lines by sampling, since
tracing would slow the program and hold on to its arrays.
"""

from __future__ import annotations

import collections
import contextlib
import html
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from parallel_device._base.origins import is_installed
from parallel_device._base.stacks import current_frames
from parallel_device._base.text import show_seconds
from parallel_device._base.watch import Outcome, watch
from parallel_device._host.relays import forget_relays
from parallel_device._profiling import tables
from parallel_device._profiling.advice import OUTSIDE, advice_for
from parallel_device.errors import FailedPreconditionError

_SAMPLE_SECONDS = 0.002
_MOST_ADVISED, _LEAST_ADVISED_SHARE = 5, 0.02
_OUTSIDE_ARRAYS = "outside arrays"

_Place = tuple[str, int]


class Line(NamedTuple):
    """One source line's time, in all and by way, with advice on its costliest part not sped up."""

    source: str
    seconds: float
    ways: dict[str, float]
    advice: str


class LineReport:
    """Where a program's time went, line by line. It is filled in when the block ends.

    Attributes:
        seconds: The length of the block.
        outside_seconds: How much of that went into Python, indexing, and other libraries.
        lines: The program's own lines, with the slowest first.
    """

    def __init__(self) -> None:
        self.seconds = self.outside_seconds = 0.0
        self.lines: list[Line] = []

    def __str__(self) -> str:
        parts = [self._headline(), tables.as_text(self._table()), "\n".join(self._advice())]
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        first, *rest = (
            f"<p>{html.escape(text)}</p>" for text in [self._headline(), *self._advice()]
        )
        return "".join([first, tables.as_html(self._table()), *rest])

    def _headline(self) -> str:
        total, outside = show_seconds(self.seconds), show_seconds(self.outside_seconds)
        return f"{total}, of which {outside} outside arrays."

    def _table(self) -> tables.Table:
        table = [["line", "way", "time", "share"]]
        for source, seconds, ways, _ in self.lines[: 2 * tables.MOST_ROWS]:
            shares = {way: own / seconds for way, own in ways.items() if own >= 0.1 * seconds}
            words = (way if len(shares) == 1 else f"{way} {own:.0%}" for way, own in shares.items())
            share = f"{seconds / self.seconds:.0%}"
            table.append([source, ", ".join(words), show_seconds(seconds), share])
        return tables.note_the_rest(table, len(self.lines))

    def _advice(self) -> list[str]:
        costly = (
            line for line in self.lines if line.seconds >= _LEAST_ADVISED_SHARE * self.seconds
        )
        return [f"{line.source}: {line.advice}" for line in costly if line.advice][:_MOST_ADVISED]


class _LineRecorder:
    """Times the array ops of the thread that made it, and samples that thread's other lines."""

    def __init__(self) -> None:
        self._thread, self._has_ended = threading.get_ident(), threading.Event()
        # For each line: the seconds by way and advice.
        self._timed: dict[_Place, collections.Counter[tuple[str, str]]] = collections.defaultdict(
            collections.Counter
        )
        self._sampled = collections.Counter[_Place]()
        self._inner: list[float] = []  # For each op that is under way: the time of those within it.
        self._in_ops, self._began = 0.0, time.perf_counter()
        self.sampler = threading.Thread(
            target=self._sample, name="parallel-device profile", daemon=True
        )

    def time(self, outcome: Outcome, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return fn(*args, **kwargs)
        self._inner.append(0.0)
        began = time.perf_counter()
        try:
            return fn(*args, **kwargs)
        finally:
            place, key = _place_of(sys._getframe()), (outcome.value, advice_for(outcome, args))
            own = time.perf_counter() - began - self._inner[-1]
            self._timed[place][key] += own  # type: ignore[assignment]
            self._in_ops += own
            self._inner.pop()
            if self._inner:
                self._inner[-1] += time.perf_counter() - began

    def finish(self, report: LineReport) -> None:
        report.seconds = time.perf_counter() - self._began
        report.outside_seconds = report.seconds - self._in_ops
        self._has_ended.set()
        self.sampler.join()
        for place, share in self._sampled.items():
            seconds = report.outside_seconds * share / self._sampled.total()
            self._timed[place][_OUTSIDE_ARRAYS, OUTSIDE] += seconds  # type: ignore[assignment]
        lines = (_line(place, parts) for place, parts in self._timed.items() if parts.total())
        report.lines = sorted(lines, key=lambda line: -line.seconds)

    def _sample(self) -> None:
        while not self._has_ended.wait(_SAMPLE_SECONDS):
            now = time.perf_counter() - self._began - self._in_ops
            if not self._inner:
                place = _place_of(current_frames().get(self._thread))
                self._sampled[place] += max(now - self._sampled.total(), 0)  # type: ignore[assignment]


@contextlib.contextmanager
def profile_lines() -> Iterator[LineReport]:
    if watch.timer is not None:
        raise FailedPreconditionError("Only one profile without a device can run at a time.")
    recorder, report = _LineRecorder(), LineReport()
    recorder.sampler.start()
    watch.timer = recorder.time
    try:
        forget_relays()
        yield report
    finally:
        watch.timer = None
        forget_relays()
        recorder.finish(report)


def _line(place: _Place, parts: collections.Counter[tuple[str, str]]) -> Line:
    ways = collections.Counter[str]()
    for (way, _), seconds in parts.items():
        ways[way] += seconds
    slow = [text for (_, text), own in parts.most_common() if text and own >= parts.total() / 3]
    source = f"{os.path.basename(place[0])}:{place[1]}" if place[1] else place[0]
    return Line(source, parts.total(), dict(ways.most_common()), slow[0] if slow else "")


def _place_of(frame: FrameType | None) -> _Place:
    """The innermost line of the program's own."""
    while frame is not None:
        is_ours = str(frame.f_globals.get("__name__")).startswith("parallel_device.")
        if not is_ours and not is_installed(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno or 0
        frame = frame.f_back
    return "installed packages", 0
