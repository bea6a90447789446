"""One rank's messages, and the receives that they match. The same on every backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, Shape
from parallel_device._base.background import Bell
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.nests import Structure
from parallel_device._base.text import show_bytes
from parallel_device._rank.matching import ChannelIndex, PatternIndex
from parallel_device._rank.news import Call, Channel, Held, Notice, Pattern
from parallel_device.errors import ResourceExhaustedError

# Once this much waits for a rank to receive it, one more message fails the step.
MOST_UNRECEIVED_BYTES = 2**30
_LEAST_MESSAGE_BYTES = 1024  # About what its record takes.
_MOST_SEARCHED = 16  # Going through so many takes less time than keeping an index.


class Unfinished:
    """Something that a rank has begun, and that another thread may finish."""

    is_done = is_cancelled = is_polled = False
    time = 0.0  # On a simulator: when it began, and then when it ended.
    on_done: Callable[[], None] | None = None  # Called by the thread that finishes it.

    def __init__(self, on: Call | Pattern | Channel | None, turn: int = 0, line: str = "") -> None:
        self.on = on  # What it needs of other ranks' programs; None once it is sure to finish.
        self.turn, self.line = turn, line

    def finish(self) -> None:
        self.on, self.is_done = None, True
        if (on_done := self.on_done) is not None:
            on_done()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.finish()


class Receive(Unfinished):
    message: Message
    into: Array | None = None  # Bytes of the receiver's, where a message of bytes may land.


class Message:
    turn = 0  # Among all that its sender has sent to this rank in the step.
    is_abstract = False
    is_lent = False  # Its one array stays as it is until the send's request is done.
    is_whole = True  # False while its arrays are being filled.
    time = seconds = 0.0  # On a simulator: when it arrives, and how long it travels.
    receive: Receive | None = None
    on_receipt: Callable[[float], None] | None = None  # Told the time, once it has been received.

    def __init__(
        self,
        channel: Channel,
        structure: Structure | bytes | None,
        arrays: list[Array],
        nbytes: int,
    ) -> None:
        """Without a `structure`, the one array holds a pickle.

        The structure may itself be pickled, since only the rank can be sure to know its classes.
        """
        self.channel, self.structure, self.arrays, self.nbytes = channel, structure, arrays, nbytes

    def make_room(self, specs: Sequence[tuple[Shape, Any]]) -> None:
        """Find arrays for a delivered message to fill: its receive's room, or else new ones."""
        into = self.receive.into if self.receive else None
        if into is not None and into.size >= self.nbytes:
            self.arrays = [into[: self.nbytes]]
        else:
            self.arrays = [np.empty(shape, dtype) for shape, dtype in specs]


class Mail:
    """One rank's mail. A message goes to the oldest receive that fits, and the other way round.

    Any thread may deliver. Only the rank's own threads post.
    """

    def __init__(self, lock: AbstractContextManager[Any] | None = None) -> None:
        self.lock = lock or new_reentrant_lock()
        self._posted: dict[Receive, None] = {}
        self._waiting: dict[Message, None] = {}
        # Each is made once its queue is long, and dropped once that is empty.
        self._receives: PatternIndex[Receive] | None = None
        self._messages: ChannelIndex[Message] | None = None
        self._held_bytes = 0
        self.changes = 0  # Arrivals and matches, each of which may alter what the rank waits for.
        self.vain_polls = 0  # By any of the rank's threads.
        self._early: list[tuple[Notice, Any]] = []
        self.begin_step(0, Bell(), None)

    def begin_step(self, number: int, bell: Bell, hear: Any) -> None:
        """Count afresh. A step that succeeds leaves no message, so any that are here came early."""
        with self.lock:
            self._number, self.bell, self._hear = number, bell, hear
            self.arrived: dict[int, int] = {}  # By the sender.
            for message in self._waiting:
                self._count(message)
            early, self._early = self._early, []
        for notice, notify in early:
            self.hear(notice, notify)

    def hear(self, notice: Notice, notify: Any) -> None:
        """Pass a notice on to the `Cancels` of its step, once that has begun."""
        with self.lock:
            if notice.step != self._number:
                self._early.append((notice, notify))
                return
        self._hear(notice, self, notify)

    def recall(self, source: int, turn: int) -> Message | None:
        """Drop a message and return it, unless it has been matched. The caller holds the lock."""
        for message in reversed(self._waiting):
            if message.turn == turn and message.channel.source == source:
                self._release(message)
                return message
        return None

    def deliver(self, message: Message) -> None:
        with self.lock:
            if self._posted and (receive := self._receive_for(message)):
                self._unpost(receive)
                is_whole = self._match(receive, message)
            else:
                is_whole = False
                self._hold(message)
            self._count(message)
        if is_whole:
            hand_over(message)
        self.bell.ring()

    def complete(self, message: Message) -> None:
        """Mark a message as whole, if it was delivered before its arrays had been filled."""
        with self.lock:
            message.is_whole, is_matched = True, message.receive is not None
        if is_matched:
            hand_over(message)
            self.bell.ring()

    def post(self, receive: Receive, pattern: Pattern) -> None:
        with self.lock:
            message = self._message_for(pattern) if self._waiting else None
            if message is None:
                self._posted[receive] = None
                if self._receives is not None:
                    self._receives.add(receive, pattern)
                return
            self._release(message)
            is_whole = self._match(receive, message)
        if is_whole:
            hand_over(message)

    def withdraw(self, receive: Receive) -> bool:
        """Take a receive back. Returns False if it has been matched."""
        with self.lock:
            if is_open := receive in self._posted:
                self._unpost(receive)
        return is_open

    def on_offer(self, pattern: Pattern) -> list[Message]:
        """The messages that a new receive could take."""
        with self.lock:
            return list(itertools.islice(self._oldest_of_each(pattern), 1))

    def unmatched(self) -> dict[Channel, Held]:
        """Count the messages that wait, by channel. The caller holds the lock."""
        found: dict[Channel, Held] = {}
        for message in self._waiting:
            count, first = found.get(message.channel) or (0, message.turn)
            found[message.channel] = count + 1, first
        return found

    def _oldest_fitting(self, message: Message) -> Receive | None:
        if self._receives is None:
            if len(self._posted) <= _MOST_SEARCHED:
                for receive in self._posted:
                    if receive.on.fits(message.channel):  # type: ignore[union-attr]
                        return receive
                return None
            self._receives = PatternIndex()
            for receive in self._posted:
                self._receives.add(receive, cast(Pattern, receive.on))
        return self._receives.oldest_for(message.channel)

    _receive_for = _oldest_fitting

    def _message_for(self, pattern: Pattern) -> Message | None:
        for message in self._candidates_for(pattern):
            if pattern.fits(message.channel):
                return message
        return None

    def _oldest_of_each(self, pattern: Pattern) -> Iterator[Message]:
        """The oldest message that fits, from each sender."""
        seen = set()
        for message in self._candidates_for(pattern):
            if message.channel.source not in seen and pattern.fits(message.channel):
                seen.add(message.channel.source)
                yield message
                if len(seen) == len(pattern.sources):
                    return

    def _candidates_for(self, pattern: Pattern) -> Iterable[Message]:
        if self._messages is None:
            if len(self._waiting) <= _MOST_SEARCHED:
                return self._waiting
            self._messages = ChannelIndex()
            for message in self._waiting:
                self._messages.add(message, message.channel)
        return self._messages.candidates_for(pattern)

    def _unpost(self, receive: Receive) -> None:
        del self._posted[receive]
        if self._receives is not None:
            self._receives.remove(receive)
            if not self._posted:  # A dictionary that has been long is slow to go through.
                self._receives, self._posted = None, {}

    def _count(self, message: Message) -> None:
        message.turn = turn = self.arrived.get(source := message.channel[0], 0)
        self.arrived[source] = turn + 1
        self.changes += 1

    def _hold(self, message: Message) -> None:
        channel = message.channel
        if self._held_bytes >= MOST_UNRECEIVED_BYTES:
            raise ResourceExhaustedError(
                f"Rank {channel.source} cannot send to rank {channel.to}, which has yet to receive "
                f"{len(self._waiting):,} messages. The bound is {show_bytes(MOST_UNRECEIVED_BYTES)}"
                f", and each counts as at least {show_bytes(_LEAST_MESSAGE_BYTES)}. "
                f"Receive them sooner, or send with synchronous=True."
            )
        self._held_bytes += _weight(message)
        self._waiting[message] = None
        if self._messages is not None:
            self._messages.add(message, channel)

    def _release(self, message: Message) -> None:
        self._held_bytes -= _weight(message)
        del self._waiting[message]
        if self._messages is not None:
            self._messages.remove(message)
            if not self._waiting:
                self._messages, self._waiting = None, {}

    def _match(self, receive: Receive, message: Message) -> bool:
        """Pair the two. Returns False if the message is not yet whole, and needs `complete`."""
        receive.on, message.receive = None, receive
        self.changes += 1
        return message.is_whole


def hand_over(message: Message) -> None:
    receive, message.receive = message.receive, None
    assert receive is not None
    receive.message = message
    if message.time > receive.time:
        receive.time = message.time
    if message.on_receipt is not None:
        message.on_receipt(receive.time)
    receive.finish()


def _weight(message: Message) -> int:
    return max(0 if message.is_abstract else message.nbytes, _LEAST_MESSAGE_BYTES)
