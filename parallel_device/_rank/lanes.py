"""Collectives that go on while their rank computes.

A group keeps a lane to itself while it has work, since ranks may start those of different
groups in any order.
"""

import collections
import contextvars
import threading
from collections.abc import Callable
from typing import Any

from parallel_device._rank.mail import Unfinished
from parallel_device._rank.news import Call
from parallel_device._rank.waits import Sleeper, Waiter, Waits


class LaneJob(Unfinished):
    call: Call  # It outlasts `on`.
    outcome: Any = None


class Lane(Waiter):
    """A thread that performs collectives in order, until the step ends."""

    def __init__(self, waits: Waits, sleeper: Sleeper) -> None:
        super().__init__(waits.rank, sleeper, waits.mail, waits.patience)
        self._waits, self.cancels = waits, waits.cancels
        self._jobs: collections.deque[tuple[LaneJob, Callable[[], Any]]] = collections.deque()
        threading.Thread(target=self._serve, name="parallel-device lane", daemon=True).start()
        waits.lanes.append(self)

    def is_busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: LaneJob, work: Callable[[Waiter], Any]) -> None:
        settings = contextvars.copy_context()  # NumPy's `errstate` is among them.
        self._jobs.append((job, lambda: settings.run(work, self)))
        self._reported = None  # The driver must hear of a request that waits behind another.
        self.sleeper.ring()

    def fail(self, error: BaseException) -> None:
        if not self.cancelled:
            self._waits.fail(error)

    def report_waiting(self) -> None:
        self._reported = self.mail.changes
        self._waits.report()

    def collective(self) -> tuple[Call, int] | None:
        job = self._jobs[0][0]
        return job.call, job.turn

    def _restate(self, call: Call) -> None:
        self._jobs[0][0].on = call

    def _serve(self) -> None:
        try:
            self.sleeper.give_way()
            while not self.cancelled:
                if self._jobs:
                    self._perform_next()
                else:
                    self.sleeper.sleep(None)
        except BaseException as error:
            self.fail(error)
        finally:
            self._jobs.clear()
            self.sleeper.retire()

    def _perform_next(self) -> None:
        self._reported = None
        job = self._jobs[0][0]
        job.outcome = self._jobs[0][1]()
        self._jobs.popleft()
        self._waits.finish(job, job.time)
