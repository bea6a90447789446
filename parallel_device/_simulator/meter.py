"""One simulated rank's clock, and what moves it."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from parallel_device._base.arrays import Array, check_dtype
from parallel_device._base.running import running
from parallel_device._functions.description import Function
from parallel_device._rank.commands import Settings
from parallel_device._rank.mail import Message
from parallel_device._rank.meter import Meter, Visit
from parallel_device._rank.news import Call, Exchange, Trace
from parallel_device._rank.transport import Seat, Transport
from parallel_device._rank.waits import Waits
from parallel_device._simulator import costs
from parallel_device._simulator.alike import check_collective, crowd_of
from parallel_device._simulator.costs import Work
from parallel_device._simulator.links import Links
from parallel_device._simulator.machine import Machine
from parallel_device._simulator.memory import Allocation, DeviceMemory
from parallel_device._simulator.network import Load, transfer_cost
from parallel_device._simulator.pricing import Price, price
from parallel_device._simulator.tally import FusedTally
from parallel_device.errors import DeadlineExceededError, InvalidArgumentError


class Clock:
    """When the last step ended. The driver waits for every rank, so the next starts then."""

    time = 0.0


class Device(Protocol):
    machine: Machine
    memory: DeviceMemory
    clock: Clock

    def track(self, array: Any, is_abstract: bool, meter: VirtualMeter | None) -> Any: ...


class VirtualMeter(Meter):
    def __init__(self, waits: Waits, name: str, settings: Settings, device: Device) -> None:
        self.clock = start = device.clock.time
        super().__init__(waits, name)
        self.memory = memory = device.memory
        self.line = settings.line  # Of the op under way. Finding it is slow, so that is done once.
        self.machine, self._track = device.machine, device.track
        self._is_recording = settings.is_profiled
        self._timeout = settings.timeout
        self._deadline = start + (math.inf if settings.timeout is None else settings.timeout)
        self._group_free_at: dict[int, float] = {}
        self._links = Links()
        self.tally: FusedTally | None = None  # While a fused function runs.
        memory.peak = memory.used()
        if self.machine.step_seconds and not settings.in_caller:
            self._advance("the step's start", start + self.machine.step_seconds)

    def allocate(self, array: Any) -> Allocation:
        if self.tally is not None:
            return self.tally.scratch
        return self.memory.allocate(array, self._waits.rank, self.line)

    def charge_call(self, function: Function, args: Any, arrays: Any, results: Any) -> None:
        """Charge for a NumPy call that read `arrays` and wrote `results`."""
        work = costs.work_of(self.machine, function, args, arrays, results)
        if self.tally is not None:
            self.tally.add(work, arrays)
        else:
            self.charge_for(function.name, work)

    def charge_copy(self, name: str, array: Any) -> None:
        if self.tally is None:
            self.charge_for(name, Work(0, 2 * array.nbytes, array.dtype))

    def charge(self, name: str, flops: float, nbytes: float, seconds: float, dtype: Any) -> None:
        if self.tally is not None:
            self.tally.declare(flops, nbytes)
            flops = nbytes = 0
        self.charge_for(name, Work(flops, nbytes, dtype), seconds)

    def charge_for(self, name: str, work: Work, seconds: float = 0, is_fused: bool = False) -> None:
        if work.flops or work.nbytes:
            seconds += costs.kernel_seconds(self.machine, work, is_fused)
        self._advance(name, self.clock + seconds)
        if self.clock > self._deadline:
            late = f"waiting for rank {self._waits.rank}"
            message = f"{self._name} passed its timeout of {self._timeout:g} simulated s, {late}."
            self._waits.fail(DeadlineExceededError(message))
            self._waits.check_cancelled()

    def stall(self, seconds: float) -> float:
        self.line = self._waits.line()
        self.charge("injected stall", 0, 0, seconds, None)
        return 0

    def inputs(self, arrays: list[Any]) -> tuple[list[Array], bool]:
        self.line = self._waits.line()
        plain = [
            a.view(np.ndarray) if isinstance(a, np.ndarray) else a._meta_array() for a in arrays
        ]
        return plain, not all(isinstance(array, np.ndarray) for array in arrays)

    def outputs(self, arrays: list[Array], is_abstract: bool) -> list[Any]:
        return [self._track(array, is_abstract, self) for array in arrays]

    def meet(self, transport: Transport, seat: Seat, visit: Visit) -> bool:
        """Agree on a collective's start and cost, and return whether any member's data is abstract.

        A group's collectives follow one another, even those that the rank does not wait for.
        """
        layout, group = self._waits.layout, seat.call.group
        if layout.alike:
            check_collective(layout, seat, visit.is_abstract)
        visit.time = max(visit.time, self._group_free_at.get(group.key, 0))

        def price_it(visits: Sequence[Visit]) -> Price:
            crowd = crowd_of(layout, group, self.machine.devices_per_node)
            return price(self.machine, seat.call, crowd, visits)

        start, visit.seconds, is_abstract, load, loads = transport.conclude(seat, visit, price_it)
        visit.load = start, loads.get(self._waits.rank, load)
        self._group_free_at[group.key] = visit.time = start + visit.seconds
        return bool(is_abstract)

    def depart(self, call: Call, visit: Visit) -> None:
        visit.time += self._links.book(*visit.load)
        super().depart(call, visit)

    def send(self, message: Message) -> None:
        """Set the time at which a message arrives. The sender goes on at once."""
        message.seconds, load, _ = _route(self.machine, *message.channel[:2], message.nbytes)
        message.time = self.clock + self._links.book(self.clock, load) + message.seconds
        super().send(message)

    def receive(self, message: Message) -> None:
        *_, load = _route(self.machine, *message.channel[:2], message.nbytes)
        message.time += self._links.book(message.time - message.seconds, load)
        super().receive(message)

    def finish(self, outputs: list[Any], writes: Iterable[Any]) -> Trace:
        return Trace(self._spans, self.memory.peak, includes_held=True)

    def _now(self) -> float:
        return self.clock

    def _computed(self) -> None:
        """Do nothing, since compute takes only the time that is charged for it."""

    def _communicated(self, name: str, until: float, exchange: Exchange) -> None:
        if self._is_recording:
            self.line = self._waits.line()
        self._advance(name, max(until, self.clock), exchange)

    def _advance(self, name: str, end: float, exchange: Exchange | None = None) -> None:
        if self._is_recording:
            self._spans.append((name, self.line, self.clock, end, exchange))
        self.clock = end


@functools.lru_cache(maxsize=4096)
def _route(machine: Machine, source: int, to: int, nbytes: int) -> tuple[float, Load, Load]:
    """A message's time, and what it asks of the links at each end."""
    seconds, loads = transfer_cost(machine, [([source], {to: nbytes})])
    return seconds, loads.get(source, (0, 0, 0, 0)), loads.get(to, (0, 0, 0, 0))


def virtual_meter() -> VirtualMeter | None:
    """This rank's meter, if it is simulated, for an op that begins now."""
    context = running.context
    if context is None or not isinstance(meter := context.meter, VirtualMeter):
        return None
    meter.line = context.waits.line()
    return meter


def charge(
    *, flops: float = 0, nbytes: float = 0, seconds: float = 0, dtype: Any = np.float32
) -> None:
    """Inside a step: declare work that the simulator cannot see. Elsewhere this does nothing.

    `flops`, at the rate of `dtype`, and `nbytes` of memory traffic cost what one op would, and
    `seconds` are added to that.
    """
    for name, amount in {"flops": flops, "nbytes": nbytes, "seconds": seconds}.items():
        if not isinstance(amount, numbers.Real) or not 0 <= amount < math.inf:
            raise InvalidArgumentError(f"{name} must be zero or more, but got {amount!r}.")
    dtype = check_dtype(np.float32 if dtype is None else dtype)
    if meter := virtual_meter():
        meter.charge("charge", float(flops), float(nbytes), float(seconds), dtype)
