"""The driver's side of one step: start all ranks, hear from all, and report the root cause."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

from parallel_device._backends.interface import Backend
from parallel_device._base.background import TICK_SECONDS, Inbox
from parallel_device._base.cancellation import CancellationManager
from parallel_device._base.text import add_note, name_ranks
from parallel_device._driver.diagnosis import WaitGraph, unreceived_messages
from parallel_device._driver.whereabouts import IMPATIENCE, note_whereabouts
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Died, Finished, Progress, unavailable
from parallel_device._rank.trials import Passage
from parallel_device.errors import CancelledError, DeadlineExceededError, DeadlockError

# How long lagging ranks have to reach a collective that has gone wrong, before they are cancelled.
# Without it, the message would depend on which ranks happened to be ahead.
CATCH_UP_SECONDS = 0.2
# How long the ranks of a failed step have to stop, before the rest are abandoned.
GRACE_SECONDS = 0.5
# Under a trial that `hears_all`: how long the others may go on after a rank has failed.
HEARING_SECONDS = 5.0
# The driver rests this many times as long as a look at the waits took. Looking at a thousand ranks
# after each report would slow them down, and so make them report more.
_REST_PER_LOOK = 20

Judge = Callable[["Step", BaseException | None], None]  # A test, which hears how a step ended.


class Step:
    """One step, which one thread runs. Any thread may `interrupt` it or set its timeout."""

    def __init__(
        self,
        command: Command,
        settings: Settings,
        prepared: Any,
        layout: Layout,
        cancellation: CancellationManager | None,
    ) -> None:
        self.command, self.settings = command, settings
        self.cancellation = cancellation
        self.number = self.generation = 0
        self.finished: dict[int, Finished] = {}
        self.died: dict[int, str] = {}
        self.judges: Sequence[Judge] = ()
        self.passages: dict[int, Passage] = {}
        self._prepared = prepared
        self.layout = layout
        self._inbox: Inbox[Any] = Inbox()  # A None in it only wakes the driver.
        self._reports: dict[int, Progress] = {}
        self._pollers: set[int] = set()
        self._interruption: BaseException | None = None
        self._fault: BaseException | None = None
        self._timeout = self._deadline = self._hearing_until = math.inf
        self.set_timeout(settings.timeout)

    def set_timeout(self, timeout: float | None) -> None:
        if timeout is not None:
            self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def interrupt(self, error: BaseException) -> None:
        if self._interruption is None:
            self._interruption = error
        self._inbox.put(None)

    def check_not_interrupted(self) -> None:
        if self._interruption is not None:
            raise self._interruption

    def check_before_start(self) -> None:
        self.check_not_interrupted()
        if time.monotonic() >= self._deadline:
            raise DeadlineExceededError(
                f"The timeout of {self._timeout:g} s ran out before {self.command.name} could "
                f"start on {name_ranks(range(self.layout.size))}."
            )

    def run(self, backend: Backend, number: int) -> list[Any]:
        """Return each rank's result, or raise the root cause. Nothing is committed yet."""
        self.number = number
        try:
            backend.start(number, self._prepared, self._inbox)
            self._await_success(backend)
        except BaseException as error:
            self.interrupt(error)
        else:
            if self._succeeded():
                results = [self.finished[rank].result for rank in self.layout.running]
                return self.layout.for_every_rank(results)
        self._abort(backend)
        raise self._root_cause()

    def forget(self) -> None:
        """Drop the step's data, which the traceback of its error would otherwise keep alive."""
        self.finished, self._prepared, self._interruption, self._fault = {}, None, None, None

    def pending(self) -> int:
        """How many ranks have neither finished nor died."""
        dead = len(self.died.keys() - self.finished.keys()) if self.died else 0
        return len(self.layout.running) - len(self.finished) - dead

    def _abort(self, backend: Backend) -> None:
        """Cancel the ranks, and give them a moment to stop."""
        # The look goes first, to see the ranks before they are cancelled. The answers come during
        # the grace, so the error is no later for them.
        error_wants_stacks = isinstance(self._interruption, IMPATIENCE)
        look = backend.look(GRACE_SECONDS) if error_wants_stacks else None
        under_way = self._unfinished()
        backend.abort()
        give_up_at = time.monotonic() + GRACE_SECONDS
        while self.pending() and (remaining := give_up_at - time.monotonic()) > 0:
            self._hear(backend, remaining)
        for _ in range(len(self._inbox)):  # The driver itself may have been held up.
            self._hear(backend, 0)
        if look is not None and self._interruption is not None:
            note_whereabouts(self._interruption, look.result(under_way))

    def _await_success(self, backend: Backend) -> None:
        """Return when all ranks have finished, or as soon as the step is sure to fail."""
        unexamined, next_look = False, 0.0
        while self.pending() and self._interruption is None:
            now = time.monotonic()
            if now >= self._hearing_until:
                return
            if now >= self._deadline and not self._inbox:
                self.interrupt(self._lateness())
                return
            wake_at = min(self._deadline, next_look) if unexamined else self._deadline
            news = self._hear(backend, max(wake_at - now, 0))
            if _is_failure(news) and (self.died or not self._hears_the_rest()):
                return
            unexamined = unexamined or news is not None
            unexamined = unexamined and len(self._reports) > len(self.finished)
            if unexamined and not self._inbox and time.monotonic() >= next_look:
                unexamined, began = False, time.thread_time()
                if self._find_fault(backend):
                    return
                next_look = time.monotonic() + _REST_PER_LOOK * (time.thread_time() - began)

    def _find_fault(self, backend: Backend) -> bool:
        """Look for a mismatch or a deadlock, and return whether the step must now end for one."""
        self._fault = (graph := self._wait_graph()).fault()
        if self._fault and not (self._hears_the_rest() and graph.may_yet_move(self._unfinished())):
            self._await_stragglers(backend)
            is_final = self._has_failure() or not isinstance(self._fault, DeadlockError)
            if is_final or self._wait_graph().fault():
                return True
            self._fault = None  # One of them has come with a request that it may cancel.
        if self._fault is None and not self._has_failure():
            self._hearing_until = math.inf
        return False

    def _hears_the_rest(self) -> bool:
        """Whether the other ranks may go on for a while, now that the step is sure to fail."""
        if not (self.settings.trial and self.settings.trial.hears_all):
            return False
        latest = min(time.monotonic() + HEARING_SECONDS, self._deadline - 2 * TICK_SECONDS)
        self._hearing_until = min(self._hearing_until, latest)
        return True

    def _has_failure(self) -> bool:
        return bool(self.died) or any(map(_is_failure, self.finished.values()))

    def _unfinished(self) -> set[int]:
        return set(self.layout.running) - self.finished.keys()

    def _await_stragglers(self, backend: Backend) -> None:
        """Let lagging ranks reach the faulty collective, so that the error names them too."""
        until = time.monotonic() + CATCH_UP_SECONDS
        while self._interruption is None:
            remaining = min(until, self._deadline) - time.monotonic()
            if remaining <= 0 or (not self._inbox and not self._wait_graph().stragglers()):
                return
            if _is_failure(self._hear(backend, remaining)):
                return

    def _hear(self, backend: Backend, timeout: float) -> object:
        try:
            item = self._inbox.get(timeout=min(timeout, TICK_SECONDS))
        except queue.Empty:
            backend.check_alive()
            return None
        news = None if item is None else backend.read(item)
        if isinstance(news, Died):
            self.died[news.rank] = news.cause
        elif news is not None:
            self._reports[news.rank] = news.progress
            if isinstance(news, Finished):
                self.finished[news.rank] = news
                self._forget_polls()
            elif any(wait.is_polled for wait in news.progress.underway):
                self._pollers.add(news.rank)
            if news.passage is not None:
                self._follow_trial(news.rank, news.passage)
        return news

    def _forget_polls(self) -> None:
        """Forget who polls, since requests may have been cancelled. Pollers report again."""
        while self._pollers:
            report = self._reports[rank := self._pollers.pop()]
            underway = [wait._replace(is_polled=False) for wait in report.underway]
            self._reports[rank] = report._replace(underway=underway)

    def _follow_trial(self, rank: int, passage: Passage) -> None:
        self.passages[rank], trial = passage, self.settings.trial
        if trial and any(trial.faults[index].cancel for index in passage.struck):
            reason = f"a cancel was injected on rank {rank}"
            self.interrupt(CancelledError(f"{self.command.name} was cancelled: {reason}."))

    def _succeeded(self) -> bool:
        return (
            len(self.finished) == len(self.layout.running)
            and self._interruption is None
            and not self.died
            and not any(n.error is not None or n.interrupted for n in self.finished.values())
            and unreceived_messages(self._reports) is None
        )

    def _wait_graph(self) -> WaitGraph:
        returned = {rank for rank, news in self.finished.items() if not news.interrupted}
        return WaitGraph(self._reports, returned, self.layout.stand_ins)

    def _lateness(self) -> DeadlineExceededError:
        unfinished = self._unfinished()
        late = unfinished - self._wait_graph().blocked() or unfinished
        return DeadlineExceededError(
            f"{self.command.name} passed its timeout of {self._timeout:g} s, "
            f"waiting for {name_ranks(late)}."
        )

    def _root_cause(self) -> BaseException:
        if self._interruption is not None:
            return self._interruption
        if self.died:
            return unavailable(self.died.items(), self.layout)
        raised = {
            rank: news.error
            for rank, news in self.finished.items()
            if news.error is not None and not news.interrupted
        }
        if raised:
            rank = min(raised, key=lambda rank: (_is_clean_exit(raised[rank]), rank))
            error = raised[rank]
            if _is_clean_exit(error) and len(raised) < len(self.layout.running):
                # With a message in place of its status, the program ends as a failure.
                error = SystemExit(
                    f"{name_ranks(raised)} called sys.exit() in {self.command.name} and the others "
                    f"did not, so the step failed. Return from the step, and exit on the driver."
                ).with_traceback(error.__traceback__)
            note = f"Raised on rank {rank} ({self.layout.names[rank]}) in {self.command.name}."
            if remote := self.finished[rank].remote_traceback:
                note += f" On the worker:\n{remote}"
            add_note(error, note)
            return error
        # Look again, since ranks that arrived during the grace belong in the message too.
        fault = self._wait_graph().fault() or self._fault or unreceived_messages(self._reports)
        assert fault is not None
        return fault


def _is_failure(news: object) -> bool:
    return isinstance(news, Died) or (isinstance(news, Finished) and news.error is not None)


def _is_clean_exit(error: BaseException) -> bool:
    """Whether the shell would take `error` for success. It sees only a status's lowest byte."""
    if not isinstance(error, SystemExit):
        return False
    return error.code is None or (isinstance(error.code, int) and error.code % 256 == 0)
