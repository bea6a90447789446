"""Making the choices that timing would otherwise make, such as which message a wildcard takes.

An arbiter waits until every thread of the step is still. It then knows all that could happen next.
"""

from __future__ import annotations

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from parallel_device._base.locks import new_reentrant_lock
from parallel_device._rank.mail import Mail, Message, Receive, hand_over
from parallel_device._rank.news import Pattern
from parallel_device._rank.waits import Event, Sleeper


class Option(NamedTuple):
    time: float  # On a simulator's clock.
    rank: int
    source: int  # Of the message, if this is a match.
    take: Callable[[], None]


class Arbiter(ABC):
    # A rank may be waiting for the others in a way that we cannot see. So if no thread has come to
    # rest for this long, while the process was idle or busy, choices are left to timing after all.
    idle_seconds, busy_seconds = 1.0, 30.0
    has_stalled = False

    def __init__(self) -> None:
        self.lock = new_reentrant_lock()
        self.running = 0
        self.has_given_up = False
        self.deferring: dict[ArbitratedMail, None] = {}
        self.paused: dict[Watched, Callable[[], float]] = {}
        self._still_at = time.monotonic(), time.process_time()
        self._rests = self._rests_seen = 0

    @abstractmethod
    def pick(self, options: Sequence[Option]) -> Option: ...

    @abstractmethod
    def choose(
        self, thread: Watched, find: Callable[[], Sequence[Event]], is_poll: bool
    ) -> Event | None:
        """Do `Sleeper.choose` for that thread."""

    def mail(self) -> Mail:
        return ArbitratedMail(self)

    def watch(self, sleeper: Sleeper, rank: int) -> Sleeper:
        return Watched(self, sleeper, rank)

    def rest(self) -> None:
        """Count one thread fewer as running. The caller holds the lock."""
        self.running -= 1
        self._rests += 1
        self.decide()

    def decide(self) -> None:
        while (not self.running or self.has_given_up) and (options := self._options()):
            self.pick(options).take()

    def give_up_if_stalled(self) -> None:
        """Leave choices to timing if no thread has rested for long. It is called each tick."""
        now, worked = time.monotonic(), time.process_time()
        if self._rests != self._rests_seen or not (self.deferring or self.paused):
            self._rests_seen, self._still_at = self._rests, (now, worked)
        quiet, worked = now - self._still_at[0], worked - self._still_at[1]
        if quiet > (self.idle_seconds if worked < quiet / 20 else self.busy_seconds):
            self.has_stalled = True
            self.give_up()

    def give_up(self) -> None:
        with self.lock:
            self.has_given_up = True
            self.decide()

    def _options(self) -> list[Option]:
        options = [option for mail in self.deferring for option in mail.options()]
        return options + [
            Option(when(), thread.rank, -1, thread.resume) for thread, when in self.paused.items()
        ]


class Watched(Sleeper):
    """A sleeper under an arbiter. It counts as running once it is rung, even before it wakes."""

    def __init__(self, arbiter: Arbiter, sleeper: Sleeper, rank: int) -> None:
        self.rank = rank
        self._arbiter, self._sleeper = arbiter, sleeper
        self._is_resting = self._is_rung = False
        with arbiter.lock:
            arbiter.running += 1

    def ring(self) -> None:
        with self._arbiter.lock:
            self._is_rung = True
            if self not in self._arbiter.paused:
                self._wake()

    def sleep(self, timeout: float | None) -> None:
        with self._arbiter.lock:
            if self._is_rung:
                self._is_rung = False
                return
            self._rest()
        self._sleeper.sleep(timeout)
        with self._arbiter.lock:
            self._is_rung = False
            self._count_as_running()

    def patience(self, usual: float) -> float:
        return self._sleeper.patience(usual)

    def pause(self, when: Callable[[], float]) -> None:
        """Wait until the arbiter picks this thread."""
        with self._arbiter.lock:
            self._arbiter.paused[self] = when
            self._rest()
        while self in self._arbiter.paused:
            self._sleeper.sleep(None)

    def resume(self) -> None:
        self._count_as_running()
        del self._arbiter.paused[self]
        self._sleeper.ring()

    def choose(self, find: Callable[[], Sequence[Event]], is_poll: bool) -> Event | None:
        if self._arbiter.has_given_up:
            return self._sleeper.choose(find, is_poll)
        return self._arbiter.choose(self, find, is_poll)

    def retire(self) -> None:
        with self._arbiter.lock:
            self._arbiter.rest()

    def _rest(self) -> None:
        self._is_resting = True
        self._arbiter.rest()

    def _wake(self) -> None:
        self._count_as_running()
        self._sleeper.ring()

    def _count_as_running(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self._arbiter.running += 1


class ArbitratedMail(Mail):
    """While a receive from several senders is posted, the arbiter makes every match."""

    def __init__(self, arbiter: Arbiter) -> None:
        super().__init__(arbiter.lock)
        self._arbiter = arbiter

    def post(self, receive: Receive, pattern: Pattern) -> None:
        with self.lock:
            if len(pattern.sources) > 1:
                self._arbiter.deferring[self] = None
            super().post(receive, pattern)
            self._arbiter.decide()

    def deliver(self, message: Message) -> None:
        with self.lock:
            super().deliver(message)
            self._arbiter.decide()

    def on_offer(self, pattern: Pattern) -> list[Message]:
        with self.lock:
            return [m for m in self._oldest_of_each(pattern) if not self._oldest_fitting(m)]

    def options(self) -> Iterator[Option]:
        for receive in self._posted:
            for message in self._oldest_of_each(cast(Pattern, receive.on)):
                if self._oldest_fitting(message) is receive:
                    source, to = message.channel[:2]
                    take = functools.partial(self._take, receive, message)
                    yield Option(max(receive.time, message.time), to, source, take)

    def _receive_for(self, message: Message) -> Receive | None:
        return None if self in self._arbiter.deferring else super()._receive_for(message)

    def _message_for(self, pattern: Pattern) -> Message | None:
        return None if self in self._arbiter.deferring else super()._message_for(pattern)

    def _take(self, receive: Receive, message: Message) -> None:
        self._pair(receive, message)
        if all(len(cast(Pattern, other.on).sources) == 1 for other in self._posted):
            del self._arbiter.deferring[self]
            for other in list(self._posted):
                if following := self._message_for(cast(Pattern, other.on)):
                    self._pair(other, following)
        self.bell.ring()

    def _pair(self, receive: Receive, message: Message) -> None:
        self._unpost(receive)
        self._release(message)
        if self._match(receive, message):
            hand_over(message)
