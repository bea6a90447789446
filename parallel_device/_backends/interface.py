"""A backend holds one worker per rank, and delivers the driver's commands to them."""

from __future__ import annotations

import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from parallel_device._base.background import TICK_SECONDS, Bell, Inbox, wall_clock
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import News
from parallel_device._rank.sightings import Sighting, unanswered

Answers = dict[int, Any]  # Of the ranks that were in time.


class BackendOptions(ABC):
    """What a user passes as `backend`, if not a name."""

    @abstractmethod
    def _open(self, layout: Layout, given: Mapping[int, object]) -> Backend:
        """Start the backend. `given` has the components that the user listed, by rank."""


class Handover:
    """Whether a resize has taken effect. It is None for as long as Ctrl-C may still undo that."""

    is_final: bool | None = None


class Look:
    """Collects where each rank is. Any thread may answer, and one waits for the result."""

    def __init__(self, patience: float) -> None:
        self._patience, self._deadline = patience, time.monotonic() + patience
        self._answers: dict[int, Sighting] = {}
        self._bell = Bell()

    def answer(self, rank: int, sighting: Sighting) -> None:
        self._answers[rank] = sighting
        self._bell.ring()

    def result(self, ranks: Collection[int]) -> dict[int, Sighting]:
        """Wait for the answers, until the patience has passed since the ranks were asked."""
        while any(rank not in self._answers for rank in ranks):
            if (remaining := self._deadline - time.monotonic()) <= 0:
                break
            self._bell.sleep(min(remaining, TICK_SECONDS))
        silent = unanswered(self._patience)
        return {rank: self._answers.get(rank, silent) for rank in ranks}


class Backend(ABC):
    """Steps come one at a time: `settle`, `start`, perhaps `abort`, and `commit` or `discard`."""

    # Whether a tensor's parts are the arrays themselves, so that the driver can compute on them.
    is_local: bool
    is_simulated = False
    # The ranks that need `recover`, and what happened to each.
    dead: dict[int, str]
    steps = 0  # How many have been numbered, by any of the devices that it has served.
    heir: Callable[..., Any] = lambda self: None  # The engine that the last resize made, if any.
    holder: Layout | None = None  # That of the device which is to close it, until it has.

    @abstractmethod
    def prepare(self, command: Command, settings: Settings) -> Any:
        """Make `command` ready for `start`, or raise if it cannot be sent. From any thread."""

    @abstractmethod
    def define(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in for `fn`, which commands can use without sending it again."""

    @abstractmethod
    def settle(self, check: Callable[[], None]) -> None:
        """Get ready for another step. While this waits it calls `check`, which may raise."""

    @abstractmethod
    def start(self, number: int, prepared: Any, inbox: Inbox[Any]) -> None:
        """Start step `number` on every rank. What `read` takes goes in `inbox`."""

    @abstractmethod
    def read(self, item: Any) -> News | None:
        """Turn an item from the inbox into news, if it holds any."""

    def check_alive(self) -> None:
        """Raise if news can no longer arrive. The driver calls this each tick of a step."""

    @abstractmethod
    def look(self, patience: float) -> Look:
        """Ask the ranks where they are, without waiting. Any thread may call, at any time.

        A rank answers before it heeds an `abort` that the same thread calls next.
        """

    @abstractmethod
    def abort(self) -> None:
        """Cancel the current step on every rank."""

    @abstractmethod
    def commit(self, number: int) -> None:
        """Keep the writes and outputs of step `number`, on all ranks even if interrupted."""

    @abstractmethod
    def discard(self) -> None:
        """Drop the current step, abandoning the ranks that still run it."""

    @abstractmethod
    def hold(self, number: int, index: int, parts: list[Any]) -> Sequence[Any]:
        """Keep output `index` of a committed step, until the returned object is freed.

        Strings may be longer on one rank than on another, and all are to get the widest dtype.
        """

    @abstractmethod
    def errand(self, parts: Sequence[Any], timeout: float, method: str, *args: Any) -> Answers:
        """Call a method of the value in each rank's resource, beside whatever step is running."""

    def find_dead(self) -> None:
        """Bring `dead` up to date."""

    @abstractmethod
    def replace_dead(self, generation: int) -> None: ...

    @abstractmethod
    def workers(self) -> list[Any]:
        """Return each rank's worker, as an object that only `seat` understands."""

    @abstractmethod
    def seat(
        self, layout: Layout, workers: Sequence[Any], dead: Mapping[int, str], generation: int
    ) -> None:
        """Serve `layout` with these workers, and a new one for each None. The rest stay idle."""

    @abstractmethod
    def dismiss_idle(self) -> None: ...

    def reordered(self, parts: Sequence[Any], picked: list[Any]) -> Sequence[Any]:
        """Return `picked` as an alias of `parts`, for workers that now have other ranks."""
        return picked

    @abstractmethod
    def leave_behind(self, number: int, handover: Handover) -> None:
        """Free the idle workers, and the outputs of the steps before `number`.

        Until the `handover` is final, it must still be possible to seat those workers again.
        """

    @abstractmethod
    def close(self) -> None:
        """End the workers. If this is interrupted, another call does the rest."""

    def now(self) -> float:
        """The time on the clock that the ranks' meters use."""
        return wall_clock()

    @functools.cached_property
    def memory_bytes(self) -> float:
        """The memory of all the ranks. No larger array can fit, however it is split."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def bytes_held(self) -> list[int] | None:
        """Each rank's memory in use, if the backend keeps count."""
        return None


def open_backend(options: BackendOptions, layout: Layout, given: Mapping[int, object]) -> Backend:
    return options._open(layout, given)  # noqa: SLF001
