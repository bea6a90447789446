"""The engine behind a device: it runs steps one at a time and turns their results into tensors."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, cast

from parallel_device._backends.interface import Backend
from parallel_device._base.background import TICK_SECONDS, Background, Chore, await_all
from parallel_device._base.cancellation import NO_LIMITS, Limits, cancellation_error, checked_limits
from parallel_device._base.lifetime import close_eventually, this_process
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.numpy_settings import numpy_settings
from parallel_device._base.running import running
from parallel_device._base.text import add_note, name_ranks, user_line
from parallel_device._driver import whereabouts
from parallel_device._driver.arguments import CallerState, check_operands
from parallel_device._driver.in_caller import may_run_in_caller
from parallel_device._driver.reentry import wait_on_device
from parallel_device._driver.results import ANYTHING, Expected, ShapePatterns, check_lined_up
from parallel_device._driver.step import Judge, Step
from parallel_device._rank.commands import Command, CopyOff, Run, RunWithNotes, Settings, Stream
from parallel_device._rank.context import refuse_inside_step
from parallel_device._rank.handles import Handle, Owner, TensorRecord, record_of
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Trace, unavailable
from parallel_device._rank.sightings import Sighting
from parallel_device._rank.trials import Trial
from parallel_device.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)

T = TypeVar("T")


class Observer(Protocol):
    def stepped(self, traces: Sequence[Trace]) -> None:
        """Hear of a step that has succeeded."""

    def made(self, records: Sequence[TensorRecord]) -> None: ...


Planner = Callable[[Trial], Trial]  # A test, which adds to what a step must undergo.


class Deferred(Protocol):
    """Work that a layer above has put off."""

    def settle_selections(self) -> None:
        """Finish the work whose result may be small, and so belong in the driver."""

    def flush(self) -> None: ...

    def before_closing(self, finishes_work: bool) -> None:
        """Bring out the small results, which outlive the device."""


class _Started(NamedTuple):
    step: Step
    expected: Expected
    helper: Background[list[Any]]


class Engine(Owner):
    """Runs a device's steps. It closes once the device and all its tensors have gone."""

    is_async = False

    def __init__(
        self,
        layout: Layout,
        backend: Backend,
        timeout: float | None,
        tensor_type: type[Handle],
        generation: int = 0,
    ) -> None:
        self.layout = layout
        self.backend = backend
        self.tensor_type = tensor_type
        self.timeout = timeout
        self.nested: list[Engine] = []
        # Weak references, since both of these keep the engine open.
        self.device: Callable[[], Any] = lambda: None
        self.deferred: Callable[[], Deferred | None] = lambda: None
        self.errands: set[Chore] = set()  # Work on the ranks that closing must wait for.
        self.generation = generation
        self.closed = self._has_abandoned_ranks = False
        self._turn = new_reentrant_lock()  # Only its owner can release it, which Ctrl-C relies on.
        self._state = new_reentrant_lock()
        self._current: Step | None = None
        self._uncommitted: int | None = None
        self._started: dict[threading.Thread, _Started] = {}
        self.testers: list[tuple[Planner, Judge]] = []
        self._observers: list[Observer] = []
        self._is_plain = backend.is_local and not (layout.has_custom or layout.has_accelerator)
        self._pid = os.getpid()
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._update_stepless()

    def check_usable(self) -> None:
        """Raise unless this thread may begin a step."""
        self.check_in_driver()
        if self.closed:
            _refuse_closed()
        if self._started and threading.current_thread() in self._started:
            raise FailedPreconditionError(
                "This thread has called start_execute, and must join before its next step."
            )
        for inner in self.nested:
            inner.check_usable()

    def has_started_steps(self, judge: Judge) -> bool:
        return any(judge in started.step.judges for started in list(self._started.values()))

    def is_idle(self) -> bool:
        """Whether it is open, and nothing is left of its past but tensors and dead workers."""
        is_watched = self.testers or self._observers
        is_busy = self._current or self._started or self._has_abandoned_ranks or self.errands
        return not (self.closed or is_watched or is_busy)

    def refuse_if_nested(self, name: str) -> None:
        if self.nested:
            raise UnimplementedError(
                f"{name} does not work on a device that has a ParallelDevice as a component: that "
                f"rank holds a tensor, not one array. Such a device packs, unpacks and runs eager "
                f"ops; unpack, and use the inner device for the rest."
            )

    def check_in_driver(self) -> None:
        context = running.context
        while context is not None:
            if context.layout is self.layout:
                refuse_inside_step()
            context = context.enclosing
        if this_process.pid != self._pid:
            raise FailedPreconditionError("A device cannot be used in a forked process.")

    def has_turn(self) -> bool:
        """Whether this thread is running a step, which a signal handler may have interrupted."""
        return self._turn._is_owned()  # type: ignore[attr-defined, no-any-return]

    def check_not_in_turn(self) -> None:
        if self._turn._is_owned():  # type: ignore[attr-defined]
            raise FailedPreconditionError("This thread is already in a step of this device.")

    def run(
        self, command: Command, expected: Expected = ANYTHING, limits: Limits = NO_LIMITS
    ) -> Any:
        """Run one step, and return a nest of tensors or, if it fetches, each rank's result.

        A `RunWithNotes` gives the nest, and each rank's note.
        """
        self._settle_for(command)
        return self._run(self._plan(command, limits), expected)

    def start(self, command: Run, expected: Expected, limits: Limits) -> None:
        """Begin a step that a helper thread looks after until this thread calls `join`."""
        self._settle_for(command)
        step = self._plan(command, limits)
        helper = Background("parallel-device step", lambda: self._in_turn(step, self._perform))
        thread = threading.current_thread()
        try:
            self._started[thread] = _Started(step, expected, helper)
            self._update_stepless()
            helper.start()
        except BaseException as error:  # Such as Ctrl-C. Nobody would ever join the step.
            self._started.pop(thread, None)
            step.interrupt(error)
            self._discard_if_uncommitted(step)
            self._update_stepless()
            raise

    def join(self, shapes: ShapePatterns, timeout: float | None) -> Any:
        self.check_in_driver()
        if threading.current_thread() not in self._started:
            self.check_usable()
            raise FailedPreconditionError("This thread has no start_execute to join.")
        step, expected, helper = self._started[threading.current_thread()]
        step.set_timeout(checked_limits(timeout=timeout).timeout)
        try:
            helper.wait()
        except BaseException as error:
            step.interrupt(error)
            helper.wait()
            self._discard_if_uncommitted(step)
            raise
        finally:
            with self._state:
                del self._started[threading.current_thread()]
                self._update_stepless()
        helper.thread.join()
        results = helper.result()
        if self.closed:
            raise CancelledError("The device was closed before the step was joined.")
        return self._accept(step, results, expected._replace(shapes=shapes))

    def wait(self) -> None:
        self.check_usable()
        self.finish_queued()

    def clear_error(self) -> None:
        """Forget an error that has stuck. Only an asynchronous engine has one."""
        self.check_usable()

    def finish_queued(self) -> None:
        if (deferred := self.deferred()) is not None:
            deferred.settle_selections()
            deferred.flush()

    def settle_if_idle(self) -> None:
        """Finish any small deferred results, which a step may capture, unless one is running."""
        is_idle = self._current is None and not self.closed
        if is_idle and (deferred := self.deferred()) is not None:
            deferred.settle_selections()

    def before_closing(self, finishes_work: bool) -> None:
        is_idle = self._current is None and not self.closed
        if is_idle and (deferred := self.deferred()) is not None:
            deferred.before_closing(finishes_work)

    def step_failed(self, command: Command, error: BaseException) -> None:
        """Hear of a failed step. An asynchronous engine keeps its error."""

    @contextlib.contextmanager
    def tested_by(self, plan: Planner, judge: Judge) -> Iterator[None]:
        tester = plan, judge
        self.finish_queued()
        with self._state:
            self.testers = [*self.testers, tester]
            self._update_stepless()
        try:
            yield
            self.finish_queued()
        finally:
            with self._state:
                self.testers = [other for other in self.testers if other is not tester]
                self._update_stepless()

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self.finish_queued()
        self._observers = [*self._observers, observer]
        self._update_stepless()
        try:
            yield
        finally:
            self._observers = [other for other in self._observers if other is not observer]
            self._update_stepless()

    def recover(self) -> list[int]:
        def replace() -> list[int]:
            if dead := sorted(self.backend.dead):
                # Raised first, so that no tensor can seem newer than a half-replaced worker.
                self.generation += 1
                try:
                    self.backend.replace_dead(self.generation)
                except ResourceExhaustedError as error:
                    error.ranks = dead
                    raise
            return dead

        return self.between_steps(replace)

    def between_steps(self, work: Callable[[], T]) -> T:
        """Call `work` while no step runs, and once the backend knows who is dead."""
        self.check_usable()
        self.check_not_in_turn()
        try:
            self._await_turn(self.check_usable)
            self.check_usable()
            self._commit()
            try:
                self.backend.find_dead()
                return work()
            finally:
                self._update_stepless()
        finally:
            try:  # noqa: SIM105  Ctrl-C could land in a context manager, and skip the release.
                self._turn.release()
            except RuntimeError:
                pass  # The turn never came.

    def sightings(self) -> dict[int, Sighting]:
        """See where each rank is. Any thread may call, even one that has a step to join."""
        self.check_in_driver()
        if self.closed:
            _refuse_closed()
        return whereabouts.sightings(self.backend, self.layout, whereabouts.PATIENCE_SECONDS)

    def note_step_ahead(self, error: BaseException) -> None:
        """Add the ranks' stacks to an error that has ended a wait for another thread's step."""
        if self._current is not None and isinstance(error, whereabouts.IMPATIENCE):
            seen = whereabouts.sightings(self.backend, self.layout, whereabouts.HURRIED_SECONDS)
            whereabouts.note_whereabouts(error, seen)

    def errand(
        self, holder: Handle, method: str, *args: Any, timeout: float | None = None
    ) -> list[Any]:
        """Call a method of each rank's resource. Any thread may, since it needs no turn."""
        ranks, timeout = range(self.layout.size), timeout or self.timeout or math.inf
        answers = self.backend.errand(record_of(holder).parts, timeout, method, *args)
        if late := set(ranks) - answers.keys():
            raise DeadlineExceededError(
                f"Work in the background passed the device's timeout of {timeout:g} s, "
                f"waiting for {name_ranks(late)}."
            )
        return [answers[rank] for rank in ranks]

    def check_sound(self) -> None:
        """Raise if an op has failed unseen, unless that was for want of a worker."""

    def sibling(self, layout: Layout) -> Engine:
        """Make an engine like this one, on the same backend, which it does not yet hold."""
        return Engine(layout, self.backend, self.timeout, self.tensor_type, self.generation)

    def hold_backend(self) -> None:
        """Become the one engine that closes the backend, at the latest when it is collected."""
        if self._finalizer is None or not self._finalizer.alive:
            free = functools.partial(_close_if_held, self.backend, self.layout)
            self._finalizer = close_eventually(self, free)
        self.backend.holder = self.layout

    def set_closed(self, closed: bool) -> None:
        """Refuse steps, or take them again, and leave the backend as it is."""
        self.closed = closed
        self._update_stepless()

    def close(self) -> None:
        self.check_in_driver()
        self.set_closed(True)
        if (step := self._current) is not None:
            step.interrupt(CancelledError("The device was closed during the step."))
            if self.has_turn():
                return  # A signal handler has interrupted our own step, which closes as it ends.
        self._shut_down()
        for started in list(self._started.values()):
            if started.helper.thread.is_alive():
                started.helper.thread.join()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            "Devices, tensors and variables cannot be pickled. Use unpack to get their arrays."
        )

    def _settle_for(self, command: Command) -> None:
        if command.runs_users_code:
            self.check_usable()
            self.settle_if_idle()

    def _plan(self, command: Command, limits: Limits, origin: CallerState | None = None) -> Step:
        """Check and pickle `command` in the caller's thread, so that bad input fails at once."""
        self.check_usable()
        if self.nested and isinstance(command, Run):
            self.refuse_if_nested(command.name)
        operands = check_operands(command, self.layout)
        testers, trial = () if type(command) is CopyOff else self.testers, None
        for plan, _ in testers:
            trial = plan(trial or Trial())
        is_quick = trial is None and not isinstance(command, (Run, Stream))
        in_caller = is_quick and may_run_in_caller(self, operands, limits)
        timeout = self.timeout if limits.timeout is None else limits.timeout
        is_profiled = bool(self._observers)
        needs_line = is_profiled or not (in_caller and self._is_plain)  # Finding it takes a while.
        line, numpy = origin or (user_line(skip=2) if needs_line else "", numpy_settings())
        settings = Settings(in_caller, line, numpy, timeout, trial, is_profiled)
        prepared = self.backend.prepare(command, settings)
        step = Step(command, settings, prepared, self.layout, limits.cancellation)
        if testers:
            step.judges = [judge for _, judge in testers]
        return step

    def _run(self, step: Step, expected: Expected) -> Any:
        return self._in_turn(step, lambda step: self._accept(step, self._perform(step), expected))

    def _in_turn(self, step: Step, work: Callable[[Step], Any]) -> Any:
        """Call `work` on a step while this thread has the device to itself."""
        cancellation = step.cancellation
        self.check_not_in_turn()
        token = cancellation and cancellation.register(
            lambda: step.interrupt(cancellation_error(step.command.name, cancellation))
        )
        try:
            try:
                if not self._turn.acquire(blocking=False):
                    self._await_turn(step.check_before_start)
            except BaseException as error:
                self.note_step_ahead(error)
                raise
            self._current = step
            if self.closed:
                _refuse_closed()
            return work(step)
        finally:
            # The release comes before any other call, so that no Ctrl-C can skip it.
            if self._current is step:
                self._current = None
            try:  # noqa: SIM105
                self._turn.release()
            except RuntimeError:
                pass  # The turn never came.
            if self.closed:
                self._shut_down()
            if cancellation and token:
                cancellation.deregister(token)
            step.forget()

    def _await_turn(self, check: Callable[[], None]) -> None:
        """Take the turn once it is free. While this waits it calls `check`, which may raise."""

        def attempt() -> bool:
            if not (has_turn := self._turn.acquire(timeout=TICK_SECONDS)):
                check()
            return has_turn

        wait_on_device(self.layout, attempt)

    def _perform(self, step: Step) -> list[Any]:
        """Run a step, and leave it uncommitted if it succeeds."""
        self._commit()
        try:
            self.backend.settle(step.check_before_start)
            step.check_before_start()
            if self.backend.dead:
                raise unavailable(self.backend.dead.items(), self.layout)
            self.backend.steps += 1
            step.generation = self.generation
            results = step.run(self.backend, self.backend.steps)
            if not step.command.fetches:
                check_lined_up(results, f"The result of {step.command.name}")
            if step.settings.is_profiled:
                traces = [news.trace for _, news in sorted(step.finished.items()) if news.trace]
                for observer in self._observers:
                    observer.stepped(traces)
            with self._state:
                step.check_not_interrupted()  # Whoever interrupts it later can still discard it.
                self._uncommitted = step.number
            if step.judges:
                self._tell_judges(step, None)
            return results
        except BaseException as error:
            self.backend.discard()
            self._update_stepless()
            self.step_failed(step.command, error)
            self._has_abandoned_ranks |= bool(step.number and step.pending())
            self._tell_judges(step, error)
            raise

    def _accept(self, step: Step, results: list[Any], expected: Expected) -> Any:
        """Commit a step whose results are as expected, and make tensors of them."""
        if step.command.fetches:
            self._commit()
            return results
        columns = [list(parts) for parts in zip(*(r.parts for r in results), strict=True)]
        try:
            expected.check(columns, step.command.name)
        except BaseException as error:
            if not self._discard_if_uncommitted(step):
                add_note(error, "Another step has followed this one, so its writes stand.")
                self._hold(step, columns, expected.is_piece)  # So that they are freed.
            raise
        with self._state:
            if self._uncommitted == step.number:
                self._commit()
        tensors = results[0].structure.unflatten(self._hold(step, columns, expected.is_piece))
        if isinstance(step.command, RunWithNotes):
            return tensors, [step.finished[rank].note for rank in self.layout.stand_ins]
        return tensors

    def _hold(self, step: Step, columns: Sequence[list[Any]], is_piece: bool) -> list[Handle]:
        # The step's generation, since another thread may have recovered the device by now.
        held = (self.backend.hold(step.number, index, parts) for index, parts in enumerate(columns))
        records = [TensorRecord(self, parts, step.generation, is_piece) for parts in held]
        for observer in self._observers:
            observer.made(records)
        return list(map(self.tensor_type, records))

    def _commit(self) -> None:
        """Commit the last step. A started one waits for its `join`, or for the next step."""
        with self._state:
            if self._uncommitted is not None:
                self.backend.commit(self._uncommitted)
                self._uncommitted = None

    def _discard_if_uncommitted(self, step: Step) -> bool:
        with self._state:
            if self._uncommitted != step.number:
                return False
            self._uncommitted = None
            self.backend.discard()
            return True

    def _tell_judges(self, step: Step, error: BaseException | None) -> None:
        with self._state:
            for judge in step.judges:
                judge(step, error)

    def _shut_down(self) -> None:
        await_all(self.errands)
        with self._turn:
            try:
                _close_if_held(self.backend, self.layout)
            except KeyboardInterrupt:  # Little is left to do, and nobody may ask again.
                _close_if_held(self.backend, self.layout)
                raise
            if self._finalizer is not None:
                self._finalizer.detach()

    def _update_stepless(self) -> None:
        """Decide whether small pure ops may skip their step, after any change that bears on it."""
        with self._state:
            needs_step = self.closed or self._started or self.testers or self.backend.dead
            is_open = self._is_plain and not (self.is_async or self._observers or needs_step)
            self.stepless_generation = self.generation if is_open else None


def _refuse_closed() -> NoReturn:
    raise FailedPreconditionError("The device is closed.")


def _close_if_held(backend: Backend, layout: Layout) -> None:
    if backend.holder is layout:
        backend.close()
        backend.holder = None


def engine_of(tensor: Handle) -> Engine:
    return cast(Engine, record_of(tensor).owner)
