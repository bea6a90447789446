"""One rank's view of the step that it is running.

Everything that a step changes lives here until the driver commits it. So a failed step needs no
undoing, and an abandoned rank that wakes later writes only to a context that nobody reads.
"""

import os
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from parallel_device._base.arrays import Array
from parallel_device._base.lifetime import this_process
from parallel_device._base.running import running
from parallel_device._rank.component import Component
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.lanes import Lane, LaneJob
from parallel_device._rank.layout import GroupSpec
from parallel_device._rank.meter import Meter
from parallel_device._rank.resource import Resource
from parallel_device._rank.sightings import Sighting
from parallel_device._rank.transport import Recipe, Transport
from parallel_device._rank.waits import Waiter, Waits
from parallel_device.errors import FailedPreconditionError


class Guest(Protocol):
    """What a layer above keeps for the length of a rank's step."""

    def finish(self) -> None:
        """Finish up, once the rank's function has returned."""


class StepContext:
    def __init__(
        self, waits: Waits, holdings: Holdings, component: Component, transport: Transport
    ) -> None:
        self.number, self.rank, self.layout = waits.number, waits.rank, waits.layout
        self.waits, self.holdings, self.pid = waits, holdings, this_process.pid
        self.component, self.transport = component, transport
        self.enclosing: StepContext | None = None  # The step of another device that led here.
        self.meter: Meter | None = None
        # If set, collectives are called through it: it gets the function and its arguments.
        self.interceptor: Callable[[Callable[..., Any], dict[str, Any]], Any] | None = None
        # Under test: called as the user's code enters each collective, send and recv.
        self.on_point: Callable[..., None] | None = None
        self.abstains = False  # Under test: it cancels the collective that it is entering.
        self.jobs: set[LaneJob] = set()  # Collectives whose results are yet to be taken.
        self.recipes: list[Recipe] | None = None  # Set during a collective that may be repeated.
        self.lanes: dict[int, Lane] = {}  # By the group's key.
        self.note: Any = None  # For the driver, if the command is a `RunWithNotes`.
        self.guest: Guest | None = None
        self.thread = 0  # The id of the one that runs it, once that has begun.
        # If another process does this rank's work: asks it where it is, within some seconds.
        self.look_elsewhere: Callable[[float], Sighting] | None = None
        self.killed = self.finished = self.is_released = False

    def as_input(self, leaf: Any) -> Any:
        """A tensor or a part as the read-only array that the step's code gets."""
        return self.component.as_input(self.holdings, leaf)

    def assign(self, resource: Resource, array: Array) -> None:
        self.holdings.write(resource, self.component.store(array))

    def release(self) -> None:
        """Drop what a step that is over has written, and stop metering it."""
        self.holdings.writes, self.meter, self.on_point, self.guest = {}, None, None, None
        self.is_released = True

    def submit(self, key: int, job: LaneJob, work: Callable[[Waiter], Any]) -> None:
        """Queue a collective on its group's lane. A group without one takes over an idle one."""
        lanes = self.lanes
        with self.waits.sending:
            if key not in lanes:
                idle = next((other for other, lane in lanes.items() if not lane.is_busy()), None)
                if idle is None:
                    lanes[key] = Lane(self.waits, self.transport.sleeper(self.rank, is_lane=True))
                else:
                    lanes[key] = lanes.pop(idle)
            lanes[key].submit(job, work)


def current(caller: str) -> StepContext:
    """This thread's context. Outside a step it raises an error that names `caller`."""
    context: StepContext | None = running.context
    if context is None:
        raise FailedPreconditionError(
            f"{caller} works only inside a step, that is, in a function given to run or execute."
        )
    return context


def refuse_inside_step(nor: str = "") -> NoReturn:
    raise FailedPreconditionError(
        f"A device cannot be called from inside its own step{nor}. "
        "There, use NumPy on this rank's arrays, and collectives."
    )


def rank(group: GroupSpec = None) -> int:
    """Inside a step: this rank, or its position within `group`."""
    context = current("rank()")
    if context.layout.alike:
        context.layout.refuse_if_alike(
            "rank()", context.layout.locate(context.rank, group)[0].ranks
        )
    return own_position(group)


def own_position(group: GroupSpec = None) -> int:
    """As `rank`, for our own code, which a simulator may run on ranks that it takes as alike."""
    context = current("rank()")
    return context.rank if group is None else context.layout.locate(context.rank, group)[1]


def size(group: GroupSpec = None) -> int:
    """Inside a step: the number of ranks on the device, or in `group`."""
    context = current("size()")
    return len(context.layout.locate(context.rank, group)[0].ranks)


def check_cancelled() -> None:
    """Inside a step: raise `CancelledError` if the step has failed or been cancelled."""
    current("check_cancelled()").waits.check_cancelled()


def _leave_step_after_fork() -> None:
    """Keep a step's child process from acting as the rank. It may still read what that reads."""
    if running.context is not None:
        running.context.waits.disown()


os.register_at_fork(after_in_child=_leave_step_after_fork)
