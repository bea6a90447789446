"""The engine of an asynchronous device: ops join a queue, which a helper thread runs in batches."""

import collections
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from parallel_device._base import nests
from parallel_device._base.background import TICK_SECONDS, Bell
from parallel_device._base.cancellation import NO_LIMITS, Limits, cancellation_error
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.running import running
from parallel_device._base.text import add_note, name_ranks
from parallel_device._driver.engine import Engine
from parallel_device._driver.queue.batch import combine
from parallel_device._driver.queue.queued import Promise, Queued
from parallel_device._driver.reentry import wait_on_device
from parallel_device._driver.results import ANYTHING, Expected
from parallel_device._rank.commands import Command, Run
from parallel_device._rank.handles import TensorRecord
from parallel_device._rank.layout import Layout
from parallel_device.errors import DeadlineExceededError, FailedPreconditionError, UnavailableError


class AsyncEngine(Engine):
    is_async = True

    def __init__(self, *basics: Any, in_flight_limit: int) -> None:
        super().__init__(*basics)
        self._limit = in_flight_limit
        self._queue_lock = new_reentrant_lock()
        self._queue: collections.deque[Queued] = collections.deque()  # Running ones included.
        self._in_flight = 0  # Their weight.
        self._retired = 0  # How many have left the queue.
        self._pump: threading.Thread | None = None
        self._sleepers: set[Bell] = set()
        self._error: BaseException | None = None
        self._traceback: Any = None

    def run(
        self, command: Command, expected: Expected = ANYTHING, limits: Limits = NO_LIMITS
    ) -> Any:
        self.check_usable()
        if command.structure is not None:
            return self._enqueue(Queued(command, self.layout, expected, limits))
        if (remaining := self._drain(command.name, limits)) is not None:
            limits = limits._replace(timeout=remaining)
        self._raise_stuck_error()
        return super().run(command, expected, limits)

    def start(self, command: Run, expected: Expected, limits: Limits) -> None:
        self.wait()
        super().start(command, expected, limits)

    def wait(self) -> None:
        super().wait()
        self._raise_stuck_error()

    def clear_error(self) -> None:
        self.check_usable()
        self._drain()
        self._error = self._traceback = None

    def recover(self) -> list[int]:
        self.check_usable()
        self._drain()
        replaced = super().recover()
        if isinstance(self._error, UnavailableError):
            self.clear_error()
        return replaced

    def check_sound(self) -> None:
        self._drain()
        if not isinstance(self._error, UnavailableError):
            self._raise_stuck_error()

    def sibling(self, layout: Layout) -> Engine:
        basics = layout, self.backend, self.timeout, self.tensor_type, self.generation
        return AsyncEngine(*basics, in_flight_limit=self._limit)

    def finish_queued(self) -> None:
        super().finish_queued()
        self._drain()

    def close(self) -> None:
        try:
            super().close()
        finally:
            # In a signal handler this thread may have the turn, for which the pump then waits.
            pump, may_wait = self._pump, self.closed and not self.has_turn()
            if may_wait and pump is not None and pump is not threading.current_thread():
                pump.join()

    def step_failed(self, command: Command, error: BaseException) -> None:
        # The pump sorts out its own failures, and a failed read changes nothing.
        is_own = threading.current_thread() is self._pump
        is_read = command.fetches or command.only_reads
        if not (is_own or is_read or isinstance(error, KeyboardInterrupt)):
            self._stick(error)

    # Issuing

    def _enqueue(self, queued: Queued) -> Any:
        """Queue an op, and return the tensors that it will fill. The caller holds its inputs."""
        is_piece, most, _ = queued.expected
        if most is not None:
            queued.expected.check([[]] * queued.structure.num_leaves, queued.name)
        tensors = []
        for _ in range(queued.structure.num_leaves):
            queued.outputs.append(promise := Promise(self))
            promise.record = weakref.ref(record := TensorRecord(self, promise, 0, is_piece))
            tensors.append(self.tensor_type(record))
        while not self._try_to_append(queued):
            self.wait_until(lambda: self._has_room_for(queued))
        return tensors[0] if queued.structure is nests.LEAF else queued.structure.unflatten(tensors)

    def _has_room_for(self, queued: Queued) -> bool:
        return self._in_flight + queued.weight <= self._limit or not self._queue

    def _try_to_append(self, queued: Queued) -> bool:
        with self._queue_lock:
            if self._error is not None:
                for promise in queued.outputs:
                    promise.fail(self._error, self._traceback)
                return True
            if not self._has_room_for(queued):
                return False
            for leaf in queued.leaves:
                if type(leaf) is Promise:
                    leaf.add_reader()
            # The pump cannot look before this block ends.
            if self._pump is None:
                pump = threading.Thread(target=self._run_queue, name="parallel-device", daemon=True)
                pump.start()
                self._pump = pump
            self._in_flight += queued.weight
            self._queue.append(queued)
            return True

    # Waiting

    def _drain(self, name: str = "", limits: Limits = NO_LIMITS) -> float | None:
        """Wait for the ops issued so far, and return what is left of the timeout."""
        cancellation, timeout = limits
        with self._queue_lock:
            issued, start = self._retired + len(self._queue), time.monotonic()

        def is_drained() -> bool:
            if self._retired >= issued:
                return True
            if cancellation is not None and cancellation.is_cancelled:
                raise cancellation_error(name, cancellation)
            if time.monotonic() - start >= (math.inf if timeout is None else timeout):
                raise DeadlineExceededError(
                    f"The timeout of {timeout:g} s ran out while {name} waited for earlier ops on "
                    f"{name_ranks(range(self.layout.size))}."
                )
            return False

        if is_drained():
            return timeout
        self.wait_until(is_drained)
        return None if timeout is None else max(timeout - (time.monotonic() - start), 0)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        if running.context is not None:
            self.check_in_driver()  # The queue may be waiting for this very step.
        bell = Bell()

        def attempt() -> bool:
            if not (is_over := is_ready()):
                bell.sleep(TICK_SECONDS)
            return is_over

        self._sleepers.add(bell)
        try:
            wait_on_device(self.layout, attempt)
        except BaseException as error:
            self.note_step_ahead(error)
            raise
        finally:
            self._sleepers.discard(bell)

    def _raise_stuck_error(self) -> None:
        if (error := self._error) is not None:
            raise error.with_traceback(self._traceback)

    # Running

    def _run_queue(self) -> None:
        while batch := self._next_batch():
            self._run_batch(batch)
            del batch  # Or its inputs would live through the next one.
            self._wake_sleepers()

    def _run_batch(self, batch: list[Queued]) -> None:
        if len(batch) == 1 or not self._run_together(batch):
            for queued in batch:
                self._run_alone(queued)
        with self._queue_lock:
            for _ in batch:
                self._in_flight -= self._queue.popleft().weight
            self._retired += len(batch)

    def _next_batch(self) -> list[Queued]:
        with self._queue_lock:
            if self._pump not in (None, threading.current_thread()):
                return []  # Ctrl-C came before this thread was recorded, and another has begun.
            self._pump = threading.current_thread() if self._queue else None
            # Custom devices and injected faults must see each op once, so those cannot be rerun.
            # A profile, likewise, must see each op's own line.
            most = 1 if self.testers or self.layout.has_custom or self._observers else self._limit
            waiting = list(itertools.islice(self._queue, min(most, len(self._queue))))
        return waiting and [waiting[0], *itertools.takewhile(waiting[0].can_lead, waiting[1:])]

    def _run_together(self, batch: list[Queued]) -> bool:
        if self._error is not None:
            return False
        try:
            command, promises = combine(batch, self.layout.size)
            step = self._plan(command, NO_LIMITS, batch[0].origin())
            [tensors] = batch[0].variables.run(self._run, step, ANYTHING).values()
        except BaseException:
            return False
        for promise, tensor in zip(promises, tensors, strict=True):
            promise.fulfil(tensor)
        return True

    def _run_alone(self, queued: Queued) -> None:
        if self._error is None:
            try:
                step = self._plan(queued.command(), queued.limits, queued.origin())
                # Warnings from other processes are filtered here, perhaps by the context.
                result = queued.variables.run(self._run, step, queued.expected)
                for promise, tensor in zip(queued.outputs, nests.leaves_of(result), strict=True):
                    promise.fulfil(tensor)
                return
            except BaseException as error:
                add_note(error, f"The op, {queued.name}, was issued at {queued.line}.")
                self._stick(error)
        for promise in queued.outputs:
            promise.fail(self._error or FailedPreconditionError("Discarded."), self._traceback)

    def _stick(self, error: BaseException) -> None:
        with self._queue_lock:
            if self._error is None:
                self._traceback, self._error = error.__traceback__, error

    def _wake_sleepers(self) -> None:
        for bell in list(self._sleepers):
            bell.ring()
