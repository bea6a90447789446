"""What a rank tells the driver about its step. The same on every backend."""

import collections
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_device._base.nests import Structure
from parallel_device._base.text import rank_table
from parallel_device._rank.layout import Group, Layout
from parallel_device._rank.trials import Passage
from parallel_device.errors import UnavailableError

_MOST_CHANNELS = 64


class Call(NamedTuple):
    """A collective as one rank called it. Calls that go together have the same digest."""

    group: Group
    digest: int
    kind: str
    outline: str
    leaves: dict[str, str]  # From each leaf's path to its dtype and shape.
    dtypes: tuple[str, ...]
    options: str
    advice: str
    has_text: bool  # Then the ranks have yet to agree on its length,
    has_opaque_keys: bool  # or on keys whose repr may hide a difference.


class Wildcard(enum.Enum):
    ANY = "ANY"
    __hash__ = object.__hash__  # An enum's is Python code, and a message's way has many lookups.

    def __repr__(self) -> str:
        return self.name


ANY = Wildcard.ANY


class Channel(NamedTuple):
    """A route for messages, which are received in the order sent."""

    source: int
    to: int
    tag: int | str
    space: int  # That of the group in which they were sent.


class Pattern(NamedTuple):
    """The channels from which a receive may take its message."""

    sources: frozenset[int]
    tag: int | str | Wildcard
    space: int
    only: Channel | None  # Set if there are no wildcards.

    def fits(self, channel: Channel) -> bool:
        source, _, tag, space = channel
        sources, wanted, own_space, _ = self
        return (tag == wanted or wanted is ANY) and source in sources and space == own_space


class MpiLine(str):
    """A line that calls MPI, so that a report can use the name that its reader wrote."""

    call: str


class Wait(NamedTuple):
    """What a rank waits for: a group's `turn`-th collective, a message, or its receipt.

    Turns count from 0 in each step. A message's counts all that went to the same rank before it.
    """

    on: Call | Pattern | Channel
    turn: int
    line: str
    is_polled: bool = False


class Notice(NamedTuple):
    """A word from one rank to another about a cancellation or a freed group. See `Kind`."""

    step: int
    source: int
    kind: int
    key: int
    turn: int


class Notices(NamedTuple):
    """How many a rank has exchanged with each other, and how many messages those took back."""

    told: collections.Counter[int]
    heard: collections.Counter[int]
    recalled: collections.Counter[int]  # Of its own messages.
    dropped: collections.Counter[int]  # Of the other's.
    # These are counted apart from the rest. `retiring.py` says why the driver needs them.
    retirements_told: collections.Counter[int]
    retirements_heard: collections.Counter[int]

    def copy(self) -> "Notices":
        return Notices(*(counts.copy() for counts in self))


@dataclass(slots=True)
class Sent:
    """What a rank has sent to one other. A program may use any number of tags, so few are kept."""

    count: int = 0
    # For the wording of errors: each channel's count, and the turn and line of its last.
    latest: dict[Channel, tuple[int, int, str]] = field(default_factory=dict)

    def copy(self) -> "Sent":
        return Sent(self.count, self.latest.copy())

    def add(self, channel: Channel, line: str) -> int:
        """Count a message, and return its turn."""
        turn, latest = self.count, self.latest
        latest[channel] = latest.pop(channel, (0,))[0] + 1, turn, line
        if len(latest) > _MOST_CHANNELS:
            del latest[next(iter(latest))]
        self.count = turn + 1
        return turn


Held = tuple[int, int]  # How many messages of a channel wait for a receive, and the first's turn.


class Progress(NamedTuple):
    """How far one rank has come in a step. Its counts only ever grow."""

    entered: dict[int, int]  # By the group's key.
    sent: dict[int, Sent]  # By the receiver.
    arrived: dict[int, int]  # By the sender.
    held: dict[Channel, Held]
    waits: Sequence[Wait]  # It is blocked until any one of these ends.
    underway: Sequence[Wait]  # Its requests.
    may_leave_mail: bool = False  # Then a message that it never receives does not fail the step.
    notices: Notices | None = None


# A stretch of one rank's time: name, line, start, end and, for a collective, its `Exchange`. There
# may be millions, so they are plain tuples, which the garbage collector learns to ignore.
Span = tuple[str, str, float, float, "Exchange | None"]
# The bytes; the ranks; a key that they all share, or None for a message; a message's travel time.
Exchange = tuple[int, tuple[int, ...], Hashable, float]


class Trace(NamedTuple):
    spans: list[Span]
    peak_bytes: int
    includes_held: bool  # Whether that counts the tensors and variables from earlier steps.


class Outputs(NamedTuple):
    parts: list[Any]
    structure: Structure


class Waiting(NamedTuple):
    """A rank has been blocked for a while. By now it may have moved on."""

    rank: int
    progress: Progress
    passage: Passage | None


@dataclass(slots=True)
class Finished:
    rank: int
    progress: Progress
    passage: Passage | None
    result: Any = None  # `Outputs`, unless the command fetches.
    error: BaseException | None = None
    remote_traceback: str = ""
    # It was stopped by the step's cancellation, so whatever it did next is no root cause.
    interrupted: bool = False
    trace: Trace | None = None
    note: Any = None


class Died(NamedTuple):
    rank: int
    cause: str


News = Waiting | Finished | Died
Tell = Callable[[News], None]  # Gets news to the driver, from any thread.


def unavailable(deaths: Iterable[tuple[int, str]], layout: Layout) -> UnavailableError:
    rows = {rank: f"{layout.names[rank]} is dead: {cause}" for rank, cause in deaths}
    return UnavailableError(
        f"the device has lost a worker.\n{rank_table(rows)}\nCall recover() to replace it.",
        ranks=rows,
    )
