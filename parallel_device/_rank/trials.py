"""What a test asks of a step, and what each rank then says. Any other step has neither."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

END = -1  # In place of a point's number: the end of the rank's part of the step.


class Fault(NamedTuple):
    """Due when `rank` reaches a point: the entry to its collective or message number `at`."""

    rank: int
    at: int
    error: BaseException | type[BaseException] | None = None
    delay: float | None = None
    kill: bool = False
    cancel: bool = False
    abstain: bool = False  # It cancels that one collective.


class Trial(NamedTuple):
    faults: Sequence[Fault] = ()
    arbiter: Any = None  # On threads: what decides which rank runs when.
    lists_points: bool = False
    # Whether to look for writes to read-only inputs, and for ranks that ignore a cancel.
    is_strict: bool = False
    # Whether a rank's failure leaves the others to go as far as they can.
    hears_all: bool = False


@dataclass
class Passage:
    """One rank's way through a trial, so far."""

    points: int = 0  # Not counting the end.
    lines: list[str] = field(default_factory=list)  # Of each point, if the trial lists them.
    collectives: set[int] = field(default_factory=set)  # Which of those are collectives.
    struck: list[int] = field(default_factory=list)  # Indices among the trial's faults.
    ignores_cancel_at: str = ""  # A line at which it has been cancelled over and over.


class CancelIgnored(BaseException):
    """Ends a rank that goes on catching its `CancelledError`."""
