"""Every kind of fault, at every point, on every rank."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

from parallel_device._base.text import add_note, shorten
from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._driver.engine import Engine
from parallel_device._driver.step import Step
from parallel_device._rank.trials import END, CancelIgnored, Fault, Trial
from parallel_device.errors import (
    CancelledError,
    CollectiveCancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from parallel_device.testing._inject import has_fired


class InjectedError(RuntimeError):
    """What a sweep makes a rank raise."""


# What each kind does, and the failure that it causes. A delay outlasts the others' patience.
_KINDS: dict[str, tuple[dict[str, Any], tuple[type[Exception], ...]]] = {
    "error": ({"error": InjectedError}, (InjectedError,)),
    "cancel": ({"cancel": True}, (CancelledError,)),
    "kill": ({"kill": True}, (UnavailableError,)),
    "delay": ({"delay": 0.03}, ()),
    "cancel_one": ({"abstain": True}, (CollectiveCancelledError,)),
}

# The run that each unfinished sweep has come to, for the report of a test that fails.
unfinished: dict[object, str] = {}


class _Point(NamedTuple):
    rank: int
    number: int  # Among the rank's points in the whole block.
    step: int
    at: int
    source: str
    is_collective: bool


def sweep(
    dev: ParallelDevice,
    kinds: Collection[str] = ("error", "cancel", "kill", "delay"),
    *,
    only: str | None = None,
) -> Iterator[SweptFault]:
    """Yield a run with no fault, which finds the points, and one for each kind, rank and point.

    Put the program in a `with` block on each. The points are the entry to each collective, send and
    recv, and the end of each rank's part of each step. The kind "cancel_one" cancels a single
    collective, and has only those points. `only` names the one fault to try.
    """
    engine = usable_engine(dev, "sweep")
    is_listed = isinstance(kinds, Collection) and not isinstance(kinds, str)
    if not (is_listed and kinds and all(isinstance(k, str) and k in _KINDS for k in kinds)):
        raise InvalidArgumentError(
            f"kinds must list some of {', '.join(map(repr, _KINDS))}, "
            f"but got {shorten(repr(kinds))}."
        )
    return _runs(engine, list(dict.fromkeys(kinds)), only)


def _runs(engine: Engine, kinds: list[str], only: str | None) -> Iterator[SweptFault]:
    key, points = object(), list[_Point]()

    def offer(fault: SweptFault) -> Iterator[SweptFault]:
        unfinished[key] = advice = fault._advice()  # noqa: SLF001
        try:
            yield fault
        except GeneratorExit:  # What ended the loop cannot be seen from here.
            if "PYTEST_CURRENT_TEST" not in os.environ:
                unfinished.pop(key, None)
                print(advice, file=sys.stderr)
            raise
        unfinished.pop(key, None)
        if not fault._is_used:  # noqa: SLF001
            raise FailedPreconditionError("Each fault of a sweep needs a `with fault:` block.")

    yield from offer(SweptFault(engine, None, None, points))
    if not points:
        raise FailedPreconditionError("The sweep's block ran no step on this device.")
    points.sort()
    due = [(kind, p) for kind in kinds for p in points if p.is_collective or kind != "cancel_one"]
    names = {f"{kind}-{p.rank}-{p.number}": (kind, p) for kind, p in due}
    if only is not None and only not in names:
        known = shorten(", ".join(names))
        raise InvalidArgumentError(f"This sweep has no fault {only!r}. It has {known}.")
    for kind, point in names.values() if only is None else [names[only]]:
        yield from offer(SweptFault(engine, kind, point, points))


class SweptFault:
    """As a context manager it injects the fault, and absorbs that failure and no other.

    Attributes:
        kind, rank, source: What strikes where. All are None in the run with no fault.
        fired: Whether it has struck.
        error: The failure that was absorbed, if any.
    """

    def __init__(
        self, engine: Engine, kind: str | None, point: _Point | None, found: list[_Point]
    ) -> None:
        self.kind = kind
        self.rank = point.rank if point else None
        self.source = point.source if point else None
        self.fired = False
        self.error: BaseException | None = None
        self._engine: Engine = engine.backend.heir() or engine
        self._point, self._found = point, found
        effect, self._failures = _KINDS[kind] if kind else ({}, ())
        self._fault = point and Fault(point.rank, point.at, **effect)
        self._is_used, self._steps, self._counts = False, 0, collections.Counter[int]()
        self._caused: BaseException | None = None
        self._ignoring = ""

    def __enter__(self) -> Self:
        if self._is_used:
            raise FailedPreconditionError("Each fault of a sweep serves one `with` block.")
        self._is_used, self._block = True, self._injecting()
        self._block.__enter__()
        return self

    def __exit__(self, *exception: Any) -> bool:
        return bool(self._block.__exit__(*exception))

    def __repr__(self) -> str:
        return (
            f"<fault: {self.kind} on rank {self.rank} at {self.source}>"
            if self.kind
            else "<no fault>"
        )

    def _advice(self) -> str:
        if (point := self._point) is None:
            return "The sweep was at its first run, which has no fault."
        where = "the end of the step" if point.at == END else "the call"
        return (
            f"The sweep was at this fault: {self.kind} on rank {self.rank}, at {where} at "
            f'{self.source}. To run it alone: sweep(..., only="{self.kind}-{self.rank}-'
            f'{point.number}").'
        )

    @contextlib.contextmanager
    def _injecting(self) -> Iterator[None]:
        try:
            with self._absorbing(), self._engine.tested_by(self._plan, self._ended):
                yield
                if self._engine.is_async and not self._engine.closed:
                    self._engine.wait()
            self._check()
        except BaseException as error:
            add_note(error, self._advice())
            raise

    @contextlib.contextmanager
    def _absorbing(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            # Every use of a device that has lost a worker raises an error of its own.
            if error is not self._caused and not (
                self.kind == "kill" and self._engine.backend.dead
            ):
                raise
            self.error = error
        finally:
            if self.fired and not self._engine.closed:
                self._engine.clear_error()
                if self.kind == "kill":
                    self._engine.recover()

    def _check(self) -> None:
        if self._ignoring:
            raise FailedPreconditionError(self._ignoring)
        if self.kind and not self.fired:
            raise FailedPreconditionError(
                "The fault did not fire, so the block made other calls than in its first run. "
                "Start each run from the same state, and fix its races with testing.schedule."
            )

    def _plan(self, trial: Trial) -> Trial:
        if trial.arbiter is not None:  # From a schedule around the sweep. Each run starts afresh.
            trial.arbiter.take_for_step(self._steps)
        due = [self._fault] if self._fault and self._is_due() else []
        lists_points = trial.lists_points or self.kind is None
        faults = [*trial.faults, *due]
        return trial._replace(faults=faults, lists_points=lists_points, is_strict=True)

    def _is_due(self) -> bool:
        return self._point is not None and self._point.step == self._steps

    def _ended(self, step: Step, error: BaseException | None) -> None:
        # How far the ranks of a failed step come is a matter of timing.
        if self.kind is None and error is None:
            self._list_points(step)
        elif self._fault and self._is_due() and has_fired(self._fault, step):
            self.fired, self._caused = True, error
        self._steps += 1
        for rank, passage in step.passages.items():
            news = step.finished.get(rank)
            if passage.ignores_cancel_at and (news is None or type(news.error) is CancelIgnored):
                self._ignoring = (
                    f"Rank {rank} went on catching its CancelledError at "
                    f"{passage.ignores_cancel_at}, and did not stop. Let that error through."
                )

    def _list_points(self, step: Step) -> None:
        for rank, passage in step.passages.items():
            for at, line in enumerate(passage.lines):
                at = at if at < passage.points else END
                place = rank, self._counts[rank], self._steps, at
                self._found.append(_Point(*place, line, at in passage.collectives))
                self._counts[rank] += 1
