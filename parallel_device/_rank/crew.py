"""A rank with several threads, any of which may communicate.

Such a rank is blocked only while each of its threads waits, either for other ranks or for another
of its own. Until then it reports only its collectives, which nothing can call off.
"""

from __future__ import annotations

import copy
import math
import signal
import threading
import time

from parallel_device._base.background import TICK_SECONDS, Bell
from parallel_device._base.parked import is_idle_worker, parked_on
from parallel_device._base.stacks import current_frames
from parallel_device._rank.context import StepContext
from parallel_device._rank.mail import Receive
from parallel_device._rank.news import Call, Progress, Wait
from parallel_device._rank.waits import Sleeper, Waiter, Waits


class Crew(Bell):
    """A rank's threads. It takes the place of the mail's bell, and wakes all who wait."""

    has_the_process = False  # Then a thread that it does not know of may be one of its own.

    def __init__(self, context: StepContext) -> None:
        """Only the rank's own thread may make one."""
        self._context, self._first = context, threading.current_thread()
        self._threads = [self._first]
        self._waiters = {self._first: context.waits}
        self._last_look: list[object] = []
        self._is_dismissed = False
        context.waits.crew = context.waits.mail.bell = self

    def ring(self) -> None:
        for waiter in list(self._waiters.values()):
            waiter.sleeper.ring()

    def add(self, thread: threading.Thread) -> None:
        """Count a thread in, before it starts."""
        with self._context.waits.mail.lock:
            self._threads = [*self._living(), thread]
            self._waiters = {t: own for t, own in self._waiters.items() if t in self._threads}

    def remove(self, thread: threading.Thread) -> None:
        """Count out a thread that could not be started."""
        with self._context.waits.mail.lock:
            self._threads.remove(thread)

    def enlist(self) -> StepContext:
        """Make a context for the calling thread. It shares all but its waiting with the rank's."""
        context, thread = copy.copy(self._context), threading.current_thread()
        with context.waits.mail.lock:
            context.waits, context.recipes = _ThreadWaits(self._context.waits), None
            context.waits.cancelled |= self._is_dismissed
            self._waiters[thread] = context.waits
            if thread not in self._threads:
                self._threads.append(thread)
        return context

    def dismiss(self, sparing: threading.Thread | None = None) -> None:
        """Cancel the waits of the threads that the rank has started, since the step is over."""
        with self._context.waits.mail.lock:
            self._is_dismissed = True
            for thread, waiter in self._waiters.items():
                if thread is not self._first and thread is not sparing:
                    waiter.cancel()

    def is_alone(self) -> bool:
        return len(self._living()) == 1 and not self._has_strangers()

    def members(self) -> dict[int, Waits | None]:
        """Each living thread's waits, by its id. One that has never communicated has none."""
        return {thread.ident or 0: self._waiters.get(thread) for thread in self._living()}

    def await_threads(self) -> None:
        """As Python does at its end, wait for those that are not daemons and have work."""
        while self._holding_up_the_end():
            time.sleep(TICK_SECONDS / 10)

    def waits(self) -> tuple[list[Wait], list[Wait]]:
        """What blocks the whole rank, or else the collectives in which some of its threads wait."""
        own = {thread: waiter.blocked_on() for thread, waiter in self._waiters.items()}
        waits = [wait for each in own.values() for wait in each]
        living = self._living()
        look = [bool(own.get(thread)) or self._parked_on(thread, living) for thread in living]
        # Threads are not seen at one instant, so two looks must find them at the same places.
        is_still, self._last_look = all(look) and look == self._last_look, look
        if (is_still or len(living) == 1) and not self._has_strangers():
            return waits, []
        return [], [wait for wait in waits if isinstance(wait.on, Call)]

    def _living(self) -> list[threading.Thread]:
        """The living threads, even one that is starting, and the main one at Python's end."""
        alive, active = {threading.get_ident(), *current_frames()}, vars(threading)["_active"]
        return [
            thread
            for thread in self._threads
            if thread.ident is None
            or (thread.ident in alive and active.get(thread.ident, thread) is thread)
            or thread is self._first
        ]

    def _has_strangers(self) -> bool:
        """Whether native code has started a thread. One that is ending counts, for a moment."""
        known = {thread.ident for thread in threading.enumerate()}
        return self.has_the_process and not known >= {threading.get_ident(), *current_frames()}

    def _parked_on(self, thread: threading.Thread, living: list[threading.Thread]) -> object:
        if (frame := current_frames().get(thread.ident or 0)) is None:
            return None
        if frame.f_code is Crew.await_threads.__code__:
            return self._holding_up_the_end()
        is_woken_by_signals = thread is threading.main_thread() and _has_signal_handler()
        return None if is_woken_by_signals else parked_on(frame, living)

    def _holding_up_the_end(self) -> list[threading.Thread]:
        frames = current_frames()
        return [
            thread
            for thread in self._living()[1:]
            if not thread.daemon
            # An executor's threads end only with the interpreter, which waits for them itself.
            and type(thread).__module__ != "concurrent.futures.process"
            and not (thread.ident in frames and is_idle_worker(frames[thread.ident]))
        ]


class _ThreadWaits(Waits):
    """The waits of a thread that the rank has started. Counts and reports are the rank's."""

    def __init__(self, first: Waits) -> None:
        vars(self).update(vars(first), _awaited=None, _reported=None, sleeper=Sleeper())
        self._first, self.driver_line = first, f"the start of {threading.current_thread().name}"
        self.wake_at, self.reenters = math.inf, False

    def cancel(self) -> None:
        Waiter.cancel(self)
        for pending in awaited if isinstance(awaited := self._awaited, list) else ():
            if not isinstance(pending, Receive):
                self.untaken.pop(pending, None)
            elif pending not in self.untaken:  # It must not take a message of the next step.
                self.mail.withdraw(pending)

    def leave(self) -> None:
        super().leave()
        self.check_cancelled()  # What it waited for may have been withdrawn.

    def fail(self, error: BaseException) -> None:
        if not self.cancelled:
            self._first.fail(error)

    def check_cancelled(self) -> None:
        if self.cancelled:
            # The rank's own thread has the error, so no hook need hear of this one's end.
            vars(threading.current_thread())["_invoke_excepthook"] = lambda thread: None
            raise SystemExit

    def report(self) -> None:
        self._first.report()

    def progress(self) -> Progress:
        return self._first.progress()


def _has_signal_handler() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(callable(own) and own is not signal.default_int_handler for own in handlers)
