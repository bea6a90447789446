"""How the ranks of a step exchange buffers. Collectives are built on this; backends provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.flat import CHUNK_BYTES, Flat, Strided, chunks_of
from parallel_device._rank.commands import identity
from parallel_device._rank.mail import Mail, Message, Unfinished
from parallel_device._rank.news import Call, Notice
from parallel_device._rank.waits import Sleeper, Waiter, Waits

Routes = Mapping[int, Sequence[Array]]  # The arrays for, or from, each member.
Combine = Callable[[Sequence[Any]], Any]
Plan = Callable[[Any], Routes]  # From the combined notes, to arrays of the incoming shapes.


class Reducer(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def accumulator(self) -> np.dtype[Any]: ...

    def fold(self, pieces: Sequence[Array], out: Array, *, partial: bool = False) -> None:
        """Combine `pieces` in order into `out`. A partial result can be folded again."""


# Makes a collective again, for another input of the same shape. It may give NotImplemented.
Repeat = Callable[[Waits, Any], Any]
# Works out the `Repeat`, if there is one, from a call's input and its result.
Recipe = Callable[[Any, Array], Repeat | None]


class Seat(NamedTuple):
    """One rank's place in the collective that it has entered."""

    waits: Waiter
    call: Call
    position: int
    recipes: list[Recipe] | None = None  # If given, each use of the transport may add its own.


class Transport(ABC):
    """One rank's end of the exchange.

    Every member of a group makes the same calls in the same order. None of those that take a seat
    returns before all members have entered it with the same digest; deadlock detection and
    cancelling rely on that. Members are given by position, and all waits end with `CancelledError`
    when the step is cancelled. A rank's threads may use it at once, for different groups.
    """

    # Seconds that a rank stays blocked before it tells the driver. It decides only how soon a
    # deadlock is found, never whether there is one.
    patience: float
    # Whether `conclude` sees the very notes, and not copies.
    shares_objects = False
    # By the call's arguments; None for one that has been seen only once. Not every backend has any.
    repeats: dict[Hashable, Repeat | None] | None = None

    def sleeper(self, rank: int, is_lane: bool) -> Sleeper:
        """Make the place to sleep for a thread that is about to start."""
        return Sleeper()

    @abstractmethod
    def mail(self, rank: int) -> Mail: ...

    def on_this_node(self, ranks: Sequence[int]) -> Sequence[int]:
        return ranks

    @abstractmethod
    def conclude(self, seat: Seat, note: Any, combine: Combine = identity) -> Any:
        """Give `combine` of every member's small `note`. Members in one process call it once."""

    @abstractmethod
    def route(
        self, seat: Seat, outgoing: Routes, plan: Plan, note: Any, combine: Combine = identity
    ) -> None:
        """Conclude, and then copy all members' outgoing arrays into those that `plan` gives."""

    @abstractmethod
    def all_reduce(self, seat: Seat, flat: Flat, reducer: Reducer) -> Array:
        """A new array: the fold of every member's `flat`."""

    @abstractmethod
    def reduce_scatter(self, seat: Seat, pieces: Sequence[Flat], reducer: Reducer) -> Array:
        """A new array: the fold of the flat piece that each member has for this one."""

    def post(self, waits: Waits, message: Message, is_awaited: bool) -> Unfinished | None:
        """Deliver a copy of `message`, whatever the receiving rank is doing.

        If it `is_awaited` or lent, its arrays must stay as they are until what this gives is done.
        """
        mail, arrays = self.mail(message.channel.to), message.arrays
        if message.is_lent and message.nbytes > CHUNK_BYTES:
            message.is_whole = False
            mail.deliver(message)
            message.make_room([(arrays[0].shape, arrays[0].dtype)])
            message.arrays[0][...] = arrays[0]
            mail.complete(message)
        else:
            message.arrays = arrays if message.is_abstract else [array.copy() for array in arrays]
            mail.deliver(message)
        return None

    def notify(self, to: int, notice: Notice) -> None:
        """Have that rank hear of a cancellation, whatever it is doing, after all earlier mail."""
        self.mail(to).hear(notice, self.notify)

    @abstractmethod
    def abandon(self, waits: Waiter, call: Call) -> None:
        """Drop all that belongs to the group's collective under way, which has been cancelled."""

    def wait(self, waits: Waiter, is_over: Callable[[], Any], source: int | None = None) -> None:
        """Take in messages until `is_over`. The rank `source` is the likeliest to end the wait."""
        waits.until(is_over)

    def poll(self, waits: Waits) -> None:
        """Take in the messages that have arrived."""

    def flush(self, waits: Waits) -> None:
        """Wait until all that was posted is safely on its way."""

    @abstractmethod
    def dumps(self, value: Any) -> bytes:
        """Pickle a value so that any rank of this step can load it, whatever its classes."""

    @abstractmethod
    def loads(self, pickled: Array) -> Any: ...

    @abstractmethod
    def die(self, waits: Waits) -> None:
        """Lose this worker as a crash would."""


def fold_whole(flats: Sequence[Flat], reducer: Reducer) -> Array:
    """Fold flat arrays into a new one, a chunk at a time, so that the total stays in the cache."""
    result = np.empty(flats[0].size, reducer.dtype)
    is_one_pass = len(flats) <= 2 and reducer.accumulator == reducer.dtype
    if result.nbytes <= CHUNK_BYTES or (is_one_pass and Strided not in map(type, flats)):
        reducer.fold(list(map(np.asarray, flats)), result)
    else:
        for chunk in chunks_of(result):
            reducer.fold([np.asarray(flat[chunk]) for flat in flats], result[chunk])
    return result
