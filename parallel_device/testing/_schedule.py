"""Running one rank at a time, in an order that a seed decides.

This is PCT (Burckhardt et al., ASPLOS 2010): the thread with the highest random priority runs, and
a few priorities change on the way. PCT must know a run's length, and we draw a rate instead.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

from parallel_device._backends.threads.arbiter import Arbiter, Option, Watched
from parallel_device._backends.threads.backend import ThreadBackend
from parallel_device._base.checks import integer
from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._driver.engine import Engine
from parallel_device._driver.step import Step
from parallel_device._rank.trials import Trial
from parallel_device._rank.waits import Event, Sleeper
from parallel_device.errors import UnimplementedError

T = TypeVar("T")

# The chance of a change at each switch. One of these suits any run of up to a thousand or so.
_RATES = [2.0**-power for power in range(1, 11)]
_LAST = -2.0  # Below any priority that is drawn, though pollers sink further.


def schedule(dev: ParallelDevice, seed: int) -> contextlib.AbstractContextManager[None]:
    """Within the block one rank runs at a time, and they switch at communication calls.

    `seed` alone decides the order, and which message a wildcard takes, so a failure replays.
    """
    engine = usable_engine(dev, "schedule")
    if not isinstance(engine.backend, ThreadBackend):
        raise UnimplementedError("schedule needs a device on threads or on the simulator.")
    return _scheduled(engine, integer(seed, "seed"))


@contextlib.contextmanager
def _scheduled(engine: Engine, seed: int) -> Iterator[None]:
    steps, stalled = itertools.count(), []

    def plan(trial: Trial) -> Trial:
        scheduler = _Scheduler(seed, next(steps))
        return trial._replace(arbiter=scheduler, is_strict=True, hears_all=True)

    def ended(step: Step, error: BaseException | None) -> None:
        if step.settings.trial and step.settings.trial.arbiter.has_stalled:
            stalled.append(step.settings.line)

    try:
        with engine.tested_by(plan, ended):
            yield
    finally:
        if stalled:
            warnings.warn(
                f"In the step at {stalled[0]}, a rank took so long to reach its next call that it "
                f"may have been waiting for another. All then ran at once, so this may not replay.",
                stacklevel=3,
            )


class _Scheduler(Arbiter):
    """Picks the next thread by its seed. Only that thread draws numbers, or rings another."""

    idle_seconds = 3.0

    def __init__(self, seed: int, step: int) -> None:
        super().__init__()
        self._seed = seed
        self.take_for_step(step)

    def take_for_step(self, step: int) -> None:
        # `random` is the one method whose results Python promises not to change.
        self._random = random.Random(f"{self._seed} {step}").random
        self._rate = self._one_of(_RATES)

    def freeze(self) -> None:
        """Give no more turns until the driver has aborted the step."""
        with self.lock:
            self.running += 1

    def watch(self, sleeper: Sleeper, rank: int) -> Sleeper:
        return _Scheduled(self, sleeper, rank, self._random())

    def pick(self, options: Sequence[Option]) -> Option:
        """Pick a thread or a match. Matches mostly come last, when a wildcard has most choice."""
        matches = [option for option in options if option.source >= 0]
        threads = cast(list[_Scheduled], list(self.paused))
        ready = [thread for thread in threads if thread.has_news]
        is_stuck = all(thread.polls_in_vain for thread in ready)
        if is_stuck and not matches and len(ready) < len(threads):
            return next(thread for thread in threads if not thread.has_news).as_option()
        chance = 0.5 if is_stuck else self._rate
        if matches and (not ready or self._random() < chance):
            return self._one_of(matches)
        thread = max(ready, key=lambda thread: thread.priority)
        if thread.polls_in_vain or self._random() < self._rate:
            thread.priority = 2 * self._random() - 1  # Mostly below the rest, but it may be any.
            if thread.polls_in_vain:  # In the end, all who could answer it must get their turn.
                thread.priority += min(0, *(other.priority for other in ready))
        return thread.as_option()

    def choose(
        self, thread: Watched, find: Callable[[], Sequence[Event]], is_poll: bool
    ) -> Event | None:
        assert isinstance(thread, _Scheduled)
        thread.wait_for_turn(has_news=True)
        found = find()
        thread.polls_in_vain = is_poll and not found
        return self._one_of(found) if found else None

    def _one_of(self, items: Sequence[T]) -> T:
        return items[int(self._random() * len(items))]


class _Scheduled(Watched):
    """A sleeper under a schedule. Waking without news, only to report a wait, changes nothing."""

    has_news = polls_in_vain = False

    def __init__(self, arbiter: Arbiter, sleeper: Sleeper, rank: int, priority: float) -> None:
        super().__init__(arbiter, sleeper, rank)
        self.priority = priority

    def ring(self) -> None:
        with self._arbiter.lock:
            self.has_news = True
            super().ring()

    def sleep(self, timeout: float | None) -> None:
        self.polls_in_vain = False
        super().sleep(timeout)
        self.wait_for_turn(has_news=False)

    def give_way(self) -> None:
        self.polls_in_vain = False
        self.wait_for_turn(has_news=True)

    def dawdle(self, timeout: float) -> None:
        """Sleep without giving up the turn, or the clock would decide. Then come last."""
        self.priority = _LAST
        self._sleeper.sleep(timeout)

    def wait_for_turn(self, has_news: bool) -> None:
        if has_news:
            self.has_news = True
        self.pause(lambda: 0)
        self.has_news = False

    def as_option(self) -> Option:
        return Option(0, self.rank, -1, self.resume)
