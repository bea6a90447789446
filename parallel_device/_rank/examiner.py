"""A rank's part in a trial: it counts points, strikes faults, and watches the inputs."""

import threading
import time
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, content_hash
from parallel_device._rank.commands import Command
from parallel_device._rank.context import StepContext
from parallel_device._rank.trials import END, CancelIgnored, Fault, Passage, Trial
from parallel_device.errors import FailedPreconditionError

# After so many cancels a rank is suspected of a loop that swallows them, and then it is ended.
_SUSPECT_CANCELS, _MOST_CANCELS = 3, 100


class Examiner:
    def __init__(self, context: StepContext, trial: Trial, command: Command) -> None:
        self._context, self._trial, self._waits = context, trial, context.waits
        self._passage = context.waits.passage = Passage()
        self._hashes: dict[Any, tuple[Array, str]] = {}
        context.on_point = self._enter_collective
        if trial.is_strict:
            context.waits.on_cancelled, self._cancels = self._count_cancel, 0
            if command.runs_users_code:
                self._watch_inputs(command)
        context.waits.sleeper.give_way()

    def finish(self) -> None:
        """Reach the last point, once the rank's function has returned."""
        self._reach(END)

    def stop_watching(self) -> None:
        """Stop, however the rank's function ended, and raise if it wrote to an input."""
        self._context.on_point = self._context.holdings.on_borrow = self._waits.on_cancelled = None
        for array, before in self._hashes.values():
            if content_hash(array) != before:
                raise FailedPreconditionError(
                    f"The step at {self._waits.driver_line} wrote to a read-only input, "
                    f"{array.dtype}{list(array.shape)}, behind NumPy's back, as ctypes and "
                    f"torch.from_numpy can. No failed step undoes such a write. Copy it first."
                )

    def _enter_collective(self, is_collective: bool = False) -> None:
        if is_collective and self._trial.lists_points:
            self._passage.collectives.add(self._passage.points)
        self._passage.points += 1
        self._reach(self._passage.points - 1)
        self._waits.sleeper.give_way()

    def _count_cancel(self) -> None:
        self._cancels += 1
        if self._cancels == _SUSPECT_CANCELS:
            self._passage.ignores_cancel_at = self._waits.line()
            self._waits.report()
        elif self._cancels > _MOST_CANCELS:
            raise CancelIgnored

    def _reach(self, point: int) -> None:
        if self._trial.lists_points:
            self._passage.lines.append(self._waits.line())
        for index, fault in enumerate(self._trial.faults):
            if fault.rank == self._waits.rank and fault.at == point:
                self._passage.struck.append(index)
                self._strike(fault)

    def _strike(self, fault: Fault) -> None:
        context, waits = self._context, self._waits
        if self._trial.arbiter is not None and (fault.kill or fault.cancel):
            self._trial.arbiter.freeze()
        if fault.kill:
            context.killed = True
            context.transport.die(waits)
        waits.report()
        if fault.error is not None:
            raise fault.error
        if fault.cancel:  # The driver does that when it hears, just as for a manager.
            waits.await_cancellation()
        context.abstains, delay = fault.abstain, fault.delay or 0
        end = time.monotonic() + (context.meter.stall(delay) if context.meter else delay)
        while (remaining := end - time.monotonic()) > 0:
            waits.check_cancelled()
            waits.sleeper.dawdle(min(remaining, threading.TIMEOUT_MAX))

    def _watch_inputs(self, command: Command) -> None:
        holdings = self._context.holdings
        holdings.on_borrow = self._watch
        borrowed = [part for parts in holdings.device_memory.values() for part in parts.values()]
        for leaf in *borrowed, *nests.leaves_of((command.args, dict(command.kwargs))):
            self._watch(leaf)

    def _watch(self, part: Any) -> None:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            array = part.view(np.ndarray)
            key = array.ctypes.data, array.shape, array.strides
            if key not in self._hashes:
                self._hashes[key] = array, content_hash(array)
