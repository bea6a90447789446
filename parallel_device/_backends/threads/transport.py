"""Exchange between ranks that share a process: they meet, and read each other's arrays."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._backends.threads import copying
from parallel_device._backends.threads.arbiter import Arbiter
from parallel_device._backends.threads.gate import Gate, GatedSleeper
from parallel_device._base.arrays import Array
from parallel_device._base.flat import Flat, chunks_of
from parallel_device._base.locks import new_lock
from parallel_device._rank.commands import identity
from parallel_device._rank.mail import Mail
from parallel_device._rank.news import Call
from parallel_device._rank.transport import (
    Combine,
    Plan,
    Reducer,
    Routes,
    Seat,
    Transport,
    fold_whole,
)
from parallel_device._rank.waits import Sleeper, Waiter, Waits

# Up to this many bytes, one rank does a whole reduction sooner than all could meet again.
_SMALL_BYTES = 256 * 1024
_WOKEN_TOGETHER = 16


class _Meeting:
    def __init__(self) -> None:
        self.arrived: dict[int, tuple[int, Any]] = {}  # Each member's digest and note.
        self.sleepers: collections.deque[Sleeper] = collections.deque()
        self.outcome: list[Any] = []

    def wake_next(self) -> None:
        """Wake one sleeper. In a large group each wakes the next, or all fight over the GIL."""
        try:
            self.sleepers.popleft().ring()
        except IndexError:
            return


class ThreadTransport(Transport):
    """All ranks of one step share one of these, so nothing is left over for the next step."""

    shares_objects = True

    def __init__(self, ranks: Sequence[int], gate: Gate | None, arbiter: Arbiter | None) -> None:
        # Many ranks take a while just to arrive, and their reports would only add to that.
        self.patience = 0.002 + 0.0005 * len(ranks)
        self._gate, self._arbiter = gate, arbiter
        self._mails = {rank: Mail() if arbiter is None else arbiter.mail() for rank in ranks}
        self._lock = new_lock()
        self._meetings: dict[int, _Meeting] = {}
        self._definitions: dict[int, Any] = {}

    def sleeper(self, rank: int, is_lane: bool) -> Sleeper:
        sleeper = Sleeper() if self._gate is None or is_lane else GatedSleeper(self._gate)
        return sleeper if self._arbiter is None else self._arbiter.watch(sleeper, rank)

    def mail(self, rank: int) -> Mail:
        return self._mails[rank]

    def all_reduce(self, seat: Seat, flat: Flat, reducer: Reducer) -> Array:
        if flat.nbytes <= _SMALL_BYTES:
            total: Array = self.conclude(seat, flat, lambda flats: fold_whole(flats, reducer))
            return total.copy()
        result = np.empty(flat.size, reducer.dtype)
        flats, results = zip(*self.conclude(seat, (flat, result)), strict=True)
        chunks = chunks_of(result)
        first, last = (len(chunks) * p // len(flats) for p in (seat.position, seat.position + 1))
        for chunk in chunks[first:last]:
            seat.waits.check_cancelled()
            reducer.fold([np.asarray(other[chunk]) for other in flats], result[chunk])
            for other in results:
                if other is not result:
                    other[chunk] = result[chunk]
        self._finish_reading(seat)
        return result

    def reduce_scatter(self, seat: Seat, pieces: Sequence[Flat], reducer: Reducer) -> Array:
        offers = self.conclude(seat, pieces)
        result = fold_whole([other[seat.position] for other in offers], reducer)
        self._finish_reading(seat)
        return result

    def route(
        self, seat: Seat, outgoing: Routes, plan: Plan, note: Any, combine: Combine = identity
    ) -> None:
        outcome, offers = self.conclude(
            seat, (note, outgoing), lambda offers: (combine([note for note, _ in offers]), offers)
        )
        for source, targets in plan(outcome).items():
            for target, array in zip(targets, offers[source][1][seat.position], strict=True):
                target[...] = array
        self._finish_reading(seat)

    def conclude(self, seat: Seat, note: Any, combine: Combine = identity) -> Any:
        """The last member to arrive combines all the notes, and everyone gets the outcome."""
        waits, call, position, _ = seat
        key = _key(waits, call) if waits.cancels.passed else call.group.key
        size = len(call.group.ranks)
        with self._lock:
            meeting = self._meetings.get(key) or self._meetings.setdefault(key, _Meeting())
            meeting.arrived[position] = call.digest, note
            if is_last := len(meeting.arrived) == size:
                del self._meetings[key]
            else:
                meeting.sleepers.append(waits.sleeper)
        if not is_last:
            waits.until(meeting.outcome.__len__)
            if meeting.sleepers:
                meeting.wake_next()
            return meeting.outcome[0]
        if any(digest != call.digest for digest, _ in meeting.arrived.values()):
            waits.stall(call)
        meeting.outcome.append(combine([meeting.arrived[member][1] for member in range(size)]))
        meeting.arrived.clear()
        meeting.wake_next()
        while meeting.sleepers and size <= _WOKEN_TOGETHER:
            meeting.wake_next()
        return meeting.outcome[0]

    def abandon(self, waits: Waiter, call: Call) -> None:
        with self._lock:
            self._meetings.pop(_key(waits, call), None)

    def dumps(self, value: Any) -> bytes:
        return copying.dumps(value, self._definitions)

    def loads(self, pickled: Array) -> Any:
        return copying.loads(pickled, self._definitions)

    def die(self, waits: Waits) -> None:
        waits.cancel()
        raise SystemExit

    def _finish_reading(self, seat: Seat) -> None:
        """Wait for all members, so that none changes its input while another still reads it."""
        self.conclude(seat, None)


def _key(waits: Waiter, call: Call) -> int:
    """The key of a group's meeting. It changes after a cancelled turn, where some may wait yet."""
    return call.group.key + waits.cancels.passed.get(call.group.key, 0)
