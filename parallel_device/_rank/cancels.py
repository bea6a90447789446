"""How the ranks agree that one collective, or one message, is cancelled.

A collective completes on no member before all have entered it. So it is void exactly if some
member *abstains*, which is a promise never to take part in that turn of its group. A rank that
wants to cancel asks every other member. One that has not entered abstains; one that has says so.

There is no third outcome, because:

- Each member either enters a turn or abstains from it, never both. It counts its entry and then
  looks in `void`. Whoever answers for it writes to `void` and then looks at the count. One of the
  two sees the other's write, and the lock settles a tie. Nobody else pays more than that look.
- If one has abstained, none can complete, and all are told. If all have entered, none can abstain
  any more, so all complete.
- A member forgets a void turn only after it has told all the others that it has passed it. Notices
  between two ranks stay in order, so its later "entered" cannot mislead one who asks.

A message is simpler: its receiver's mail either still holds it or has matched it.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from parallel_device._base.background import Bell
from parallel_device._rank.layout import Group
from parallel_device._rank.mail import Mail, Unfinished
from parallel_device._rank.news import Call, Notice, Notices
from parallel_device._rank.retiring import Retirements

Notify = Callable[[int, Notice], None]  # Gets a notice to a rank, whatever that is doing.
Turn = tuple[int, int]  # A group's key, or a message's receiver; and the turn.


class NoticeKind(enum.IntEnum):
    ASK = enum.auto()
    ENTERED = enum.auto()
    VOID = enum.auto()
    PASSED = enum.auto()  # It is void, and the sender will send no more for it.
    RECALL = enum.auto()
    RECALLED = enum.auto()
    MATCHED = enum.auto()
    RETIRED = enum.auto()  # The sender has freed the group, after that many turns.


class Voided(BaseException):
    """Takes a thread out of a void collective. It never reaches the user."""

    def __init__(self, call: Call, turn: int) -> None:
        self.call, self.turn = call, turn


class _Sleeps(Protocol):
    @property
    def sleeper(self) -> Bell: ...


class Cancels:
    """One rank's side, for one step. It goes on answering after the rank has returned."""

    def __init__(
        self,
        number: int,
        rank: int,
        entered: dict[int, int],
        untaken: dict[Unfinished, str],
        lanes: Sequence[_Sleeps],
    ) -> None:
        self._number, self._rank = number, rank
        self._entered, self._untaken, self._lanes = entered, untaken, lanes
        self.void: set[Turn] = set()  # Those that this rank has yet to pass.
        self.passed: dict[int, int] = {}  # For a group: one more than its last void turn.
        self.answers: dict[Turn, list[int]] = {}  # To the questions that are open.
        self.notices: Notices | None = None

    @functools.cached_property
    def retirements(self) -> Retirements:
        return Retirements(self._entered)

    def is_void(self, turn: Turn, mail: Mail) -> bool:
        with mail.lock:
            return turn in self.void

    def tell(
        self, ranks: Iterable[int], kind: NoticeKind, turn: Turn, mail: Mail, notify: Notify
    ) -> None:
        """Send a notice to each of `ranks`. On threads this takes their locks, so hold none."""
        for rank in ranks:
            with mail.lock:
                self._counts().told[rank] += 1
            notify(rank, Notice(self._number, self._rank, int(kind), *turn))

    def pass_over(self, call: Call, turn: int, mail: Mail, notify: Notify) -> None:
        """Tell the other members that this rank has passed a void turn, and forget it."""
        key, others = call.group.key, (r for r in call.group.ranks if r != self._rank)
        self.tell(others, NoticeKind.PASSED, (key, turn), mail, notify)
        with mail.lock:
            self.passed[key] = turn + 1
            self.void.discard((key, turn))

    def retire(self, group: Group, mail: Mail, notify: Notify) -> None:
        """Tell the other members that this rank has done with a group."""
        others = [rank for rank in group.ranks if rank != self._rank]
        with mail.lock:
            turn = group.key, self._entered.get(group.key, 0)
            self._counts().retirements_told.update(others)
            self.retirements.expect(*turn, len(others))
        for rank in others:
            notify(rank, Notice(self._number, self._rank, int(NoticeKind.RETIRED), *turn))

    def hear(self, notice: Notice, mail: Mail, notify: Notify) -> None:
        """Act on another rank's notice, and answer it if it asks. Any thread may call."""
        source, kind, turn = notice.source, notice.kind, (notice.key, notice.turn)
        answer = dropped = None
        with mail.lock:
            if kind == NoticeKind.RETIRED:
                self._counts().retirements_heard[source] += 1
                self.retirements.expect(*turn, -1)
                return
            if kind == NoticeKind.ASK:
                answer = NoticeKind.VOID if self.abstain(turn) else NoticeKind.ENTERED
            elif kind == NoticeKind.RECALL:
                dropped = mail.recall(source, notice.turn)
                answer = NoticeKind.RECALLED if dropped else NoticeKind.MATCHED
                self._counts().dropped[source] += bool(dropped)
            elif kind in (NoticeKind.VOID, NoticeKind.PASSED):
                self._learn(turn)
            elif turn in self.answers:
                self.answers[turn].append(kind)
                self._counts().recalled[source] += kind == NoticeKind.RECALLED
            self._counts().heard[source] += 1
            mail.changes += 1
        if dropped and dropped.on_receipt:  # Its sender keeps the arrays until then.
            dropped.on_receipt(0)
        if answer is not None:
            self.tell([source], answer, turn, mail, notify)
        mail.bell.ring()
        for lane in list(self._lanes):
            lane.sleeper.ring()

    def abstain(self, turn: Turn) -> bool:
        """Make a turn void, with the lock held. Returns False if this rank has entered it."""
        if turn not in self.void:
            self.void.add(turn)
            if self._entered.get(turn[0], 0) > turn[1]:
                self.void.remove(turn)
        return turn in self.void

    def _learn(self, turn: Turn) -> None:
        if turn[1] < self.passed.get(turn[0], 0):
            return
        self.void.add(turn)
        for pending in list(self._untaken):
            if isinstance(on := pending.on, Call) and (on.group.key, pending.turn) == turn:
                self._untaken.pop(pending, None)
                pending.cancel()

    def _counts(self) -> Notices:
        if self.notices is None:
            self.notices = Notices(*(collections.Counter() for _ in Notices._fields))
        return self.notices
