"""How one rank of a step waits for the others, and how it is woken, watched and cancelled."""

import collections
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from parallel_device._base.background import TICK_SECONDS, Bell
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.text import user_line
from parallel_device._rank.cancels import Cancels, Voided
from parallel_device._rank.layout import Layout
from parallel_device._rank.mail import Mail, Message, Unfinished
from parallel_device._rank.news import Call, Progress, Sent, Wait, Waiting
from parallel_device._rank.trials import Passage
from parallel_device.errors import CancelledError, FailedPreconditionError

Event = TypeVar("Event", Unfinished, Message)
_Awaited = tuple[Call, int] | list[Unfinished] | None


class Sleeper(Bell):
    """Where one thread of a step sleeps. Backends that decide who runs when have their own."""

    def choose(self, find: Callable[[], Sequence[Event]], is_poll: bool) -> Event | None:
        """Pick one of the things that have happened. Only a poll may find none."""
        if found := find():
            return found[0]
        os.sched_yield()  # Or a loop of polls would keep the GIL from those that it waits for.
        self.sleep(0)
        return None

    def patience(self, usual: float) -> float:
        """How long the wait that begins may last before it is worth a report."""
        return usual

    def give_way(self) -> None:
        """Let another thread run first, if a schedule says so."""

    def dawdle(self, timeout: float) -> None:
        """Sleep, for an injected delay."""
        self.sleep(timeout)

    def retire(self) -> None:
        """Say that the thread has no more to do in this step."""


class Waiter:
    """One thread of a rank: its own, or a lane's. Others may only `cancel` and `fail`."""

    cancels: Cancels
    wake_at = math.inf  # When a wait with a timeout must look at the clock.

    def __init__(self, rank: int, sleeper: Sleeper, mail: Mail, patience: float) -> None:
        self.rank, self.sleeper, self.mail, self.patience = rank, sleeper, mail, patience
        self.cancelled = False
        # The changes to the mail that the driver has heard of.
        self._reported: int | None = None

    def cancel(self) -> None:
        self.cancelled = True
        self.sleeper.ring()

    def fail(self, error: BaseException) -> None:
        """Fail the step with `error`, whatever the user's code catches."""
        raise NotImplementedError

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError(f"The step was cancelled on rank {self.rank}.")

    def check_not_void(self) -> None:
        """Leave the collective that this thread is in, if it has been cancelled."""
        call, turn = self.collective() or (None, 0)
        if call is not None and self.cancels.is_void((call.group.key, turn), self.mail):
            raise Voided(call, turn)

    def until(self, is_over: Callable[[], Any]) -> None:
        """Sleep until `is_over`, and report a long wait. Whoever ends it must ring the sleeper."""
        report_at = None
        while not is_over():
            self.check_cancelled()
            if self.cancels.void:
                self.check_not_void()
            now = time.monotonic()
            if self._reported == self.mail.changes:
                left = min(max(self.wake_at - now, 0), threading.TIMEOUT_MAX)
                self.sleeper.sleep(None if self.wake_at == math.inf else left)
                continue
            report_at = report_at or now + self.sleeper.patience(self.patience)
            if now < report_at:
                self.sleeper.sleep(max(min(report_at, self.wake_at) - now, 0))
            else:
                report_at = None
                self.report_waiting()

    def report_waiting(self) -> None:
        raise NotImplementedError

    def stall(self, call: Call) -> NoReturn:
        """Report a call on which the ranks disagree, and wait for the driver to cancel."""
        self.check_not_void()
        self._restate(call)
        self.report_waiting()
        self.await_cancellation()

    def await_cancellation(self) -> NoReturn:
        while True:
            self.check_cancelled()
            self.check_not_void()
            self.sleeper.sleep(None)

    def collective(self) -> tuple[Call, int] | None:
        """The call that this thread is in, if any, and its turn."""
        raise NotImplementedError

    def _restate(self, call: Call) -> None:
        raise NotImplementedError


class Threads(Protocol):
    """A rank's threads, once it has started any that may communicate."""

    def is_alone(self) -> bool: ...

    def waits(self) -> tuple[list[Wait], list[Wait]]: ...

    def members(self) -> dict[int, "Waits | None"]: ...

    def dismiss(self, sparing: threading.Thread | None = None) -> None: ...


class Waits(Waiter):
    """The rank's own thread, which keeps the counts from which the driver finds deadlocks."""

    passage: Passage | None = None
    on_cancelled: Callable[[], None] | None = None  # Under test: called before each such error.
    on_failure: Callable[[BaseException], None] | None = None
    crew: Threads | None = None
    may_leave_mail = False
    reenters = False  # A shortcut has counted the coming entry already.
    relayed: Progress | None = None  # That of another process, which does this rank's work.

    def __init__(
        self,
        number: int,
        rank: int,
        layout: Layout,
        sleeper: Sleeper,
        mail: Mail,
        patience: float,
        report: Callable[[Waiting], None],
    ) -> None:
        super().__init__(rank, sleeper, mail, patience)
        self.number, self.layout = number, layout
        self._report: Callable[[Waiting], None] | None = report
        self.driver_line = ""
        self.find_line: Callable[[], str] = user_line
        self.lanes: list[Waiter] = []
        self.sending = new_reentrant_lock()  # Messages must be counted in the order they go.
        self._last_report: Progress | None = None

        self._is_disowned = False
        self.fatal_error: BaseException | None = None
        self.progress_when_interrupted: Progress | None = None

        self.entered: dict[int, int] = {}
        self.sent: dict[int, Sent] = collections.defaultdict(Sent)
        self.untaken: dict[Unfinished, str] = {}  # Requests, each with the name of its call.
        # Any one of these ends the wait. A plain tuple is a collective and its turn.
        self._awaited: _Awaited = None
        self._located: tuple[_Awaited, str] = None, ""  # A value of `_awaited`, and its line.
        self._polling_since: float | None = None
        self.cancels = Cancels(number, rank, self.entered, self.untaken, self.lanes)
        mail.begin_step(number, sleeper, self.cancels.hear)

    def cancel(self) -> None:
        super().cancel()
        for lane in self.lanes:
            lane.cancel()
        if self.crew is not None:
            self.crew.dismiss()

    def fail(self, error: BaseException) -> None:
        if not self.cancelled:
            self.fatal_error = error
            if self.on_failure is not None:
                self.on_failure(error)
            self.cancel()

    def disown(self) -> None:
        """Make a forked child refuse to communicate, and leave its parent's links alone."""
        self.cancelled = self._is_disowned = True

    def close(self) -> None:
        """End the rank's lanes and crew, none of which may report once it has finished."""
        if self.lanes or self.crew:
            with self.mail.lock:
                self._report = None
            if self.crew is not None:
                self.crew.dismiss()
            while self.lanes:
                self.lanes.pop().cancel()
        self.sleeper.retire()

    def check_cancelled(self) -> None:
        if self.cancelled:
            if self._is_disowned:
                raise FailedPreconditionError("A process forked by a step cannot act as its rank.")
            if self.progress_when_interrupted is None:
                self._locate()
                self.progress_when_interrupted = self.progress()
            if self.on_cancelled:
                self.on_cancelled()
            super().check_cancelled()

    def count_entry(self, call: Call) -> int:
        """Count an entry to a collective, and return its turn in its group."""
        key = call.group.key
        turn = self.entered.get(key, 0)
        self.entered[key] = turn + 1
        return turn

    def enter(self, awaited: tuple[Call, int] | list[Unfinished]) -> None:
        """Begin to wait for a collective, or for any one of some requests, until `leave`."""
        self._awaited, self._reported = awaited, None
        if self.cancelled:
            self.check_cancelled()

    def leave(self) -> None:
        self._awaited = None

    def finish(self, pending: Unfinished, time: float) -> None:
        """Mark something as done, and wake whoever waits for it. Any thread may call."""
        pending.time = time
        pending.finish()
        self.mail.bell.ring()

    def polled_in_vain(self) -> None:
        """Count a poll, and report now and then, since the request may be past hope."""
        self.mail.vain_polls += 1
        now = time.monotonic()
        if self._polling_since is None:
            self._polling_since = now
        elif now - self._polling_since > 10 * self.patience:
            self._polling_since = self._last_report = None
            self.report()

    def report_waiting(self) -> None:
        self._reported = self.mail.changes
        if self.crew is not None and not self.crew.is_alone():
            # Nothing rings when another thread comes to rest, so this one looks again and again.
            self._reported, self.patience = None, max(self.patience, TICK_SECONDS)
        if self._awaited is not None:
            self._locate()
            self.report()

    def report(self) -> None:
        """Tell the driver the rank's progress. Any thread may call; the lock keeps the order."""
        with self.mail.lock:
            if self._report is not None and (progress := self.progress()) != self._last_report:
                self._last_report = progress if self.crew else None
                self._report(Waiting(self.rank, progress, self.passage))

    def progress(self) -> Progress:
        """How far the rank has come. The counts are read last, so are no older than the waits."""
        if self.relayed is not None:
            return self.relayed
        with self.mail.lock:
            waits, underway = (self.blocked_on(), []) if self.crew is None else self.crew.waits()
            if self.untaken:
                begun = _still_open(list(self.untaken), "")
                is_known = waits or self.crew is None or self.crew.is_alone()
                underway += [wait for wait in begun if is_known or isinstance(wait.on, Call)]
            sent = {to: own.copy() for to, own in self.sent.copy().items()}
            counts = dict(self.entered), sent, dict(self.mail.arrived), self.mail.unmatched()
            notices = self.cancels.notices and self.cancels.notices.copy()
            return Progress(*counts, waits, underway, self.may_leave_mail, notices)

    def blocked_on(self) -> list[Wait]:
        """What this thread waits for, once it has waited long enough to look for its line."""
        awaited, line = self._located
        if awaited is not self._awaited or awaited is None:
            return []
        if isinstance(awaited, tuple):
            (call, turn), cancels = awaited, self.cancels
            key = call.group.key
            is_void = (key, turn) in cancels.void or turn < cancels.passed.get(key, 0)
            return [] if is_void else [Wait(call, turn, line)]
        waits = _still_open(awaited, line)
        return waits if len(waits) == len(awaited) else []

    def collective(self) -> tuple[Call, int] | None:
        return awaited if isinstance(awaited := self._awaited, tuple) else None

    def line(self) -> str:
        return self.find_line() or self.driver_line

    def _locate(self) -> None:
        """Note the line of the present wait, which only the waiting thread can see."""
        self._located = self._awaited, self.line()

    def _restate(self, call: Call) -> None:
        self.enter((call, self.entered[call.group.key] - 1))


def _still_open(pendings: Sequence[Unfinished], line: str) -> list[Wait]:
    open_ones = [(on, p) for p in pendings if (on := p.on) is not None]
    return [Wait(on, p.turn, line or p.line, p.is_polled) for on, p in open_ones]
