"""Timing one rank's step. A rank has a meter only while it is profiled or simulated."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.background import wall_clock
from parallel_device._rank.lanes import LaneJob
from parallel_device._rank.mail import Message
from parallel_device._rank.news import Call, Exchange, Span, Trace
from parallel_device._rank.resource import Resource
from parallel_device._rank.transport import Seat, Transport
from parallel_device._rank.waits import Waits

# The bytes that a rank sends to each other rank, where a collective's kind does not settle that.
Traffic = Mapping[int, int] | None


class Visit(LaneJob):
    """One rank's part in a collective, with what a meter needs to know of it."""

    nbytes = 0
    is_abstract = False
    traffic: Traffic = None
    pairs: Sequence[tuple[int, int]] | None = None  # All of them, if it is a `permute`.
    load: Any = None  # On a simulator: what it asks of this rank's links.
    seconds = 0.0  # How long the collective itself takes, where that is known.


class Meter:
    """Times a rank on a real clock. Whatever lies between two collectives counts as compute."""

    def __init__(self, waits: Waits, name: str) -> None:
        self._waits = waits
        self._name = name
        self._spans: list[Span] = []
        self._mark = self._now()
        self._nbytes = self._most_bytes = 0

    def inputs(self, arrays: list[Any]) -> tuple[list[Array], bool]:
        """Plain arrays for a collective to work on, and whether they stand for abstract ones."""
        return arrays, False

    def outputs(self, arrays: list[Array], is_abstract: bool) -> list[Any]:
        self._most_bytes = max(self._most_bytes, self._nbytes + sum(a.nbytes for a in arrays))
        return arrays

    def pause(self) -> float:
        """End a stretch of computing, to start something or to wait for it. Returns the time."""
        self._computed()
        return self._now()

    def meet(self, transport: Transport, seat: Seat, visit: Visit) -> bool:
        """Begin a collective, in the thread that performs it. Returns whether it is abstract."""
        return visit.is_abstract

    def depart(self, call: Call, visit: Visit) -> None:
        self._nbytes = visit.nbytes
        exchange = visit.nbytes, call.group.ranks, call.group.key + visit.turn, visit.seconds
        self._communicated(call.kind, visit.time, exchange)

    def send(self, message: Message) -> None:
        self._computed()
        self._communicated("send", 0, (message.nbytes, message.channel[:2], None, message.seconds))

    def receive(self, message: Message) -> None:
        exchange = message.nbytes, message.channel[:2], None, message.seconds
        self._communicated("recv", message.time, exchange)

    def waited(self, name: str, until: float) -> None:
        """Record the end of a wait in which no data came."""
        self._communicated(name, until, (0, (), None, 0))

    def stall(self, seconds: float) -> float:
        """Record an injected delay, and return how much of it must pass in real time."""
        return seconds

    def charge(self, name: str, flops: float, nbytes: float, seconds: float, dtype: Any) -> None:
        """Record what some work costs. Only a simulator needs to be told."""

    def turn_to(self, name: str, line: str) -> None:
        """Begin the next op, in a step that does many of the user's."""
        self._computed()
        self._name, self._waits.driver_line = name, line

    def share_out(self, shares: Mapping[str, float]) -> None:
        """End an op, and divide its time among the lines that were fused into it."""
        self._computed()
        if self._spans:
            name, _, start, end, _ = self._spans.pop()
            whole = end - start
            for line, share in shares.items():
                self._spans.append((name, line, start, start := start + share * whole, None))

    def finish(self, outputs: list[Any], writes: Iterable[Any]) -> Trace:
        self._computed()
        written = sum(map(part_bytes, writes))
        working = written + max(self._most_bytes, sum(map(part_bytes, outputs)))
        return Trace(self._spans, working, includes_held=False)

    def _now(self) -> float:
        return wall_clock()

    def _computed(self) -> None:
        self._record(self._name, self._waits.driver_line)

    def _communicated(self, name: str, until: float, exchange: Exchange) -> None:
        """Record an exchange. `until` is its end, on a simulator's clock."""
        self._record(name, self._waits.line(), exchange)

    def _record(self, name: str, line: str, exchange: Exchange | None = None) -> None:
        start, self._mark = self._mark, self._now()
        self._spans.append((name, line, start, self._mark, exchange))


def part_bytes(part: Any) -> int:
    """The size of an array, of the description of one, or of what a resource holds."""
    if isinstance(part, Resource):
        is_known = part.value_dtype is not None and part.size < sys.maxsize
        return part.size * np.dtype(part.value_dtype).itemsize if is_known else 0
    return int(part.size * part.dtype.itemsize) if hasattr(part, "dtype") else 0
