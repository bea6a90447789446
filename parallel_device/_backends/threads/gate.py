"""Letting only a few of very many ranks run at once.

Each thread that wants the GIL wakes every few milliseconds to ask for it, so a thousand of them
leave little time for work. Ranks may also wait for each other in ways that we cannot see, so the
gate widens whenever those inside seem to be blocked. It decides only the order, never the outcome.
"""

import gc
import queue
import threading
import time

from parallel_device._base.background import TICK_SECONDS
from parallel_device._base.blas import core_count
from parallel_device._rank.waits import Sleeper

# Up to this many ranks need no gate.
FEW_RANKS = 32
_OBJECTS_PER_RANK = 100  # About what a waiting rank keeps alive.
_LEAST_SECONDS = 0.0001  # Or a rank that polls would take its own pass straight back.
_LONG_WAIT = 4  # Times the usual patience. To outlast more would delay the news of a deadlock.
# The collector's threshold before each relaxed one, since the steps of two devices may overlap.
_usual_thresholds: dict[tuple[int, ...], tuple[int, ...]] = {}


class Gate:
    def __init__(self, ranks: int) -> None:
        self._passes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ranks, self._width = ranks, 0
        self._entered = threading.local()
        self._worked = 0.0  # The processor time of those that have left since the last check.
        self._checked: float | None = None
        self._widen(2 * core_count())
        # Or Python would search for garbage many times in each collective, through all the ranks.
        self._usual = _usual_thresholds.get(present := gc.get_threshold(), present)
        self._relaxed = max(self._usual[0], ranks * _OBJECTS_PER_RANK), *self._usual[1:]
        if self._usual[0]:
            _usual_thresholds[self._relaxed] = self._usual
            gc.set_threshold(*self._relaxed)

    def enter(self) -> None:
        self._passes.get()
        self._entered.at = time.thread_time()

    def leave(self) -> None:
        self._worked += time.thread_time() - self._entered.at
        self._passes.put(None)

    def widen_if_stalled(self) -> None:
        """Let more ranks in if those inside do little work. The driver calls this each tick."""
        now = time.monotonic()
        if self._checked is None or now - self._checked >= TICK_SECONDS / 2:
            if self._checked and self._passes.empty() and self._worked < (now - self._checked) / 10:
                self._widen(3 * self._width)
            self._checked, self._worked = now, 0.0

    def open(self) -> None:
        """Let all ranks in, since the step is over and the driver no longer tends the gate."""
        self._widen(self._ranks)
        if gc.get_threshold() == self._relaxed:
            gc.set_threshold(*self._usual)
        _usual_thresholds.pop(self._relaxed, None)

    def _widen(self, passes: int) -> None:
        for _ in range(min(passes, self._ranks - self._width)):
            self._passes.put(None)
            self._width += 1


class GatedSleeper(Sleeper):
    """A rank is outside the gate while it sleeps."""

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self._gate = gate
        self._slept = 0.0  # In the latest wait.

    def patience(self, usual: float) -> float:
        """Outlast a wait like the last one, or else report at once.

        If patience ran out, all the ranks would wake to report, and queue for the GIL to do so.
        """
        slept, self._slept = self._slept, 0.0
        return usual + 2 * slept if slept < _LONG_WAIT * usual else 0

    def sleep(self, timeout: float | None) -> None:
        began = time.monotonic()
        self._gate.leave()
        super().sleep(_LEAST_SECONDS if timeout == 0 else timeout)
        self._gate.enter()
        self._slept += time.monotonic() - began
