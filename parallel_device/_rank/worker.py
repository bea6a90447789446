"""The worker: it runs commands for one rank. Backends differ only in how they reach it."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from parallel_device._base.lifetime import this_process
from parallel_device._base.numpy_settings import call_with
from parallel_device._base.running import running
from parallel_device._base.stacks import stack_at
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.component import Component
from parallel_device._rank.context import StepContext
from parallel_device._rank.examiner import Examiner
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Died, Finished, Outputs, Tell
from parallel_device._rank.sightings import IDLE, Frames, Sighting, sight
from parallel_device._rank.transport import Transport
from parallel_device._rank.ufunc_at import guard_ufunc_at
from parallel_device._rank.waits import Waits
from parallel_device.errors import CollectiveMismatchError

# Gives the command, its settings, and this rank's own leading arguments. On Ray that means
# unpickling, which runs user code and may fail, so it happens inside the step.
Loader = Callable[[Holdings], tuple[Command, Settings, tuple[Any, ...]]]


class Worker:
    """Runs one rank's steps. Each is begun, started, and then either committed or discarded."""

    def __init__(self, rank: int, layout: Layout, generation: int, component: Component) -> None:
        self.rank = rank
        self.layout = layout
        self.generation = generation
        self.component = component
        self.context: StepContext | None = None
        self._runner: _Runner | None = None
        self._abandoned: list[threading.Thread] = []
        this_process.may_use_devices = True
        guard_ufunc_at()

    def begin(self, number: int, transport: Transport, report: Tell) -> StepContext:
        self.discard()
        rank, layout = self.rank, self.layout
        sleeper, mail = transport.sleeper(rank, is_lane=False), transport.mail(rank)
        waits = Waits(number, rank, layout, sleeper, mail, transport.patience, report)
        holdings = Holdings(rank, layout, self.generation)
        self.context = StepContext(waits, holdings, self.component, transport)
        return self.context

    def start(self, context: StepContext, load: Loader, report: Tell, in_caller: bool) -> None:
        """Run the step and `report` its end: in this thread, or else on a daemon."""
        if in_caller:
            report(perform(context, load))
            return
        name = f"parallel-device rank {self.rank}"
        if self._runner is None:
            self._runner = _Runner(name)
        elif self._runner.thread.name != name:  # The device has been resized.
            self._runner.thread.name = name
        self._runner.jobs.put((context, load, report))

    def look(self, frames: Frames, patience: float) -> Sighting:
        """See where the rank is. Any thread may call."""
        context = self.context
        if context is None or context.finished:
            threads = [thread.ident or 0 for thread in self._abandoned if thread.is_alive()]
            stacks = tuple(stack_at(frames[thread]) for thread in threads if thread in frames)
            return (
                Sighting("It is in no step, but one was abandoned at:", stacks) if stacks else IDLE
            )
        if context.look_elsewhere is not None:
            return context.look_elsewhere(patience)
        seen = sight(context.waits, context.thread, frames)
        return seen if seen.stacks else Sighting("It is about to begin a step.")

    def commit(self, number: int) -> None:
        """Make the writes of step `number` permanent. Does nothing the second time."""
        context = self.context
        if context is not None and context.number == number:
            for resource, value in context.holdings.writes.items():
                resource.value, resource.generation = value, self.generation
            context.release()
            self.context = None

    def discard(self) -> None:
        """Forget an uncommitted step. If it is still running, leave it the thread that it is on."""
        context = self.context
        if context is not None:
            if not context.finished:
                context.waits.cancel()
                threads = [*self._abandoned, self._retire_runner()]
                self._abandoned = [thread for thread in threads if thread and thread.is_alive()]
            context.release()
            self.context = None

    def close(self) -> threading.Thread | None:
        """Drop any step, and return the worker's thread, if it has one, which is about to end."""
        self.discard()
        return self._retire_runner()

    def _retire_runner(self) -> threading.Thread | None:
        runner, self._runner = self._runner, None
        if runner is None:
            return None
        runner.jobs.put(None)
        return runner.thread


class _Runner:
    """A daemon thread, unlike an executor's, so that a stuck rank cannot hold up the exit."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.SimpleQueue[tuple[StepContext, Loader, Tell] | None]
        self.jobs = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        try:
            self.thread.start()
        except BaseException:  # After Ctrl-C it may run, though nobody else knows of it.
            self.jobs.put(None)
            raise

    def _serve(self) -> None:
        while job := self.jobs.get():
            context, load, report = job
            outbox = [perform(context, load)]
            # Once the driver hears, its handles must be the only references to their data.
            del job, context, load
            report(outbox.pop())
            del report


def perform(context: StepContext, load: Loader) -> Finished | Died:
    """Run one rank's part of a step in this thread, and return the news of how it ended."""
    outer = running.context
    waits, holdings, context.thread = context.waits, context.holdings, threading.get_ident()
    result = error = trace = None
    try:
        running.context = context  # Inside, so that no Ctrl-C can leave it set.
        result = _call(context, *load(holdings))
        if context.guest is not None:
            context.guest.finish()
        if waits.untaken:
            raise _untaken_requests(waits)
        context.transport.flush(waits)
        if context.meter is not None:
            parts = result.parts if isinstance(result, Outputs) else []
            trace = context.meter.finish(parts, holdings.writes.values())
    except BaseException as raised:
        error = raised
    finally:
        running.context = outer
    holdings.release_inputs()
    waits.close()
    context.finished = True
    if context.killed:
        return Died(context.rank, "it was killed by testing.inject")
    try:
        return Finished(
            context.rank,
            waits.progress_when_interrupted or waits.progress(),
            waits.passage,
            result,
            waits.fatal_error or error,
            interrupted=waits.progress_when_interrupted is not None and not waits.fatal_error,
            trace=trace,
            note=context.note,
        )
    finally:
        del error  # Its traceback holds this frame.


def _untaken_requests(waits: Waits) -> CollectiveMismatchError:
    pending, name = next(iter(waits.untaken.items()))
    others = f", and {len(waits.untaken) - 1} more," if len(waits.untaken) > 1 else ""
    return CollectiveMismatchError(
        f"On rank {waits.rank}, the result of {name} at {pending.line}{others} was never taken. "
        f"Call result() on each request before the step ends."
    )


def _call(context: StepContext, command: Command, settings: Settings, own: tuple[Any, ...]) -> Any:
    context.waits.driver_line = settings.line
    context.meter = context.component.meter(context.waits, command.name, settings)
    call = settings.numpy, context.component.call, context.holdings, command, own
    if settings.trial is None:
        return call_with(*call)
    examiner = Examiner(context, settings.trial, command)
    try:
        result = call_with(*call)
    finally:
        examiner.stop_watching()
    examiner.finish()
    return result
