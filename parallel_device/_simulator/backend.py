"""`Simulator`, and the backend that it opens."""

import importlib
import os
from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np

from parallel_device._backends.interface import Backend, BackendOptions
from parallel_device._backends.threads.arbiter import Arbiter
from parallel_device._backends.threads.backend import ThreadBackend
from parallel_device._backends.threads.transport import ThreadTransport
from parallel_device._rank.commands import Command, CopyOn, Settings
from parallel_device._rank.component import Component
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.layout import Layout
from parallel_device._rank.resource import Resource
from parallel_device._rank.waits import Waits
from parallel_device._simulator.abstract import Abstract, allocate_abstract
from parallel_device._simulator.alike import AlikeTransport, check_placed_alike
from parallel_device._simulator.machine import Machine, load
from parallel_device._simulator.memory import DeviceMemory
from parallel_device._simulator.meter import Clock, VirtualMeter, virtual_meter
from parallel_device._simulator.order import EarliestFirst
from parallel_device._simulator.tracked import Tracked
from parallel_device.errors import InvalidArgumentError, UnimplementedError


class Simulator(BackendOptions):
    """A backend on which values are real, and time is virtual and repeatable.

    Args:
        machine: A preset's name ("a100", "h100" or "h200"), a TOML file, or a `Machine`.
        alike: Mesh axes along which all ranks do the same work on the same shapes. One rank then
            stands for each such set.
    """

    def __init__(
        self, machine: str | os.PathLike[str] | Machine, *, alike: str | Collection[str] = ()
    ) -> None:
        self.alike = (alike,) if isinstance(alike, str) else alike
        if not isinstance(self.alike, Collection) or not {str}.issuperset(map(type, self.alike)):
            raise InvalidArgumentError(f"alike must name mesh axes, but got {alike!r}.")
        if not isinstance(machine, str | os.PathLike | Machine):
            raise InvalidArgumentError(
                f"Expected a preset, a file or a Machine, but got {machine!r}."
            )
        self.machine = machine if isinstance(machine, Machine) else load(machine)

    def __repr__(self) -> str:
        return f"Simulator({self.machine.name!r}{f', alike={self.alike}' * bool(self.alike)})"

    def _open(self, layout: Layout, given: Mapping[int, object]) -> Backend:
        if layout.has_custom:
            raise UnimplementedError("A simulator cannot time custom or nested devices.")
        layout.make_alike(tuple(dict.fromkeys(self.alike)))
        importlib.import_module("parallel_device._simulator.derivatives")
        return _SimulatedBackend(layout, self.machine)


class _SimulatedBackend(ThreadBackend):
    is_simulated = True
    is_local = False  # The driver may not compute for the ranks, or their clocks would miss it.

    def __init__(self, layout: Layout, machine: Machine) -> None:
        self._machine, self._clock = machine, Clock()
        super().__init__(layout, [self._new_component() for _ in layout.running])

    @property
    def memory_bytes(self) -> float:
        return min(super().memory_bytes, self._machine.memory_bytes * self._layout.size)

    @property
    def _layout(self) -> Layout:
        return self._workers[0].layout

    def prepare(self, command: Command, settings: Settings) -> Any:
        if self._layout.alike and isinstance(command, CopyOn) and command.per_rank is not None:
            check_placed_alike(self._layout, command.name, command.per_rank)
        return super().prepare(command, settings)

    def commit(self, number: int) -> None:
        for worker in self._workers:
            context = worker.context
            if context and context.number == number and isinstance(context.meter, VirtualMeter):
                self._clock.time = max(self._clock.time, context.meter.clock)
        super().commit(number)

    def _new_transport(self, layout: Layout, *helpers: Any) -> ThreadTransport:
        if layout.alike:
            return AlikeTransport(layout, *helpers)
        return super()._new_transport(layout, *helpers)

    def _new_component(self) -> Component:
        return _SimulatedDevice(
            self._machine, DeviceMemory(self._machine.memory_bytes), self._clock
        )

    def _own_arbiter(self) -> Arbiter:
        return EarliestFirst()

    def now(self) -> float:
        return self._clock.time

    def bytes_held(self) -> list[int]:
        return [cast(_SimulatedDevice, w.component).memory.used() for w in self._workers]


class _SimulatedDevice(Component):
    def __init__(self, machine: Machine, memory: DeviceMemory, clock: Clock) -> None:
        self.machine, self.memory, self.clock = machine, memory, clock

    def meter(self, waits: Waits, name: str, settings: Settings) -> VirtualMeter:
        return VirtualMeter(waits, name, settings, self)

    def as_input(self, holdings: Holdings, leaf: Any) -> Any:
        leaf = holdings.borrow(leaf)
        if not isinstance(leaf, np.ndarray | Abstract) or leaf.dtype.hasobject:
            return leaf
        tracked = self.store(leaf)._adopted()
        if holdings.on_borrow:
            holdings.on_borrow(tracked)
        return tracked

    def store(self, array: Any) -> Any:
        allocation = getattr(array, "_allocation", None)
        if isinstance(array, Resource) or (allocation and allocation.memory is self.memory):
            return array
        if isinstance(array, Abstract):
            return self.track(array, True, virtual_meter())
        copy = np.array(array, order="K")  # It may be the driver's, which is free to change it.
        copy.setflags(write=False)
        return self.track(copy, False, virtual_meter())

    def track(self, array: Any, is_abstract: bool, meter: VirtualMeter | None) -> Any:
        if is_abstract:
            return allocate_abstract(array.shape, array.dtype, meter)
        return Tracked.of(array, meter.allocate(array) if meter else None)
