"""Handing a device's living workers, and some of its variables, to a device of another size.

One step moves the data. It runs on a *bridge*: the survivors, followed by any new workers. The new
device is the bridge's first ranks, and nothing is given up until the caller is sure to get it.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from parallel_device._backends.interface import Handover
from parallel_device._base.background import await_all
from parallel_device._base.checks import integer
from parallel_device._base.signals import HeldSignals
from parallel_device._driver.engine import Engine
from parallel_device._driver.step import Step
from parallel_device._rank.handles import Handle, TensorRecord, record_of
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import unavailable
from parallel_device._rank.trials import Trial
from parallel_device.errors import UnavailableError, UnimplementedError

T = TypeVar("T")


class Kept(Protocol):
    """A nest of variables whose ranks are meant to agree."""

    def heal(self) -> None: ...

    def aim_at(self, layout: Layout) -> None:
        """Plan the variables' move to `layout`, or raise if they cannot be laid out there."""

    def cross(self, bridge: BridgeDevice) -> list[Handle]:
        """Move the values in one step, and return the new variables' handles."""

    def nest_on(self, engine: Engine, handles: list[Handle]) -> Any: ...


def kept(engine: Engine, nest: Any, argument: str) -> Kept:
    raise NotImplementedError("`variables/` puts its own class in place of this function.")


def resize(
    old: Engine, count: Any, keep: Any, mesh: Mapping[str, int] | None, wrap: Callable[[Engine], T]
) -> tuple[T, Any]:
    """Return `wrap` of the new engine, and the variables. If this raises, `old` is as it was."""
    if old.layout.has_custom or old.layout.has_accelerator:
        raise UnimplementedError(
            "A device with custom or nested components cannot be resized, nor one on accelerators."
        )
    old.layout.refuse_if_alike("resize")
    count = integer(count, "count", at_least=1)
    if mesh is None and len(old.layout.mesh) == 1:
        mesh = dict.fromkeys(old.layout.mesh, count)
    old.check_sound()
    variables, backend = kept(old, keep, "keep"), old.backend
    variables.aim_at(Layout(count, mesh))

    handover, heir, deferred = Handover(), backend.heir, old.deferred
    bridge: BridgeDevice | None = None
    new: Engine | None = None  # Kept until any undoing, or its collection would close the backend.
    has_closed = False

    def hand_over() -> tuple[T, Any]:
        nonlocal bridge, new, has_closed
        await_all(old.errands)
        bridge = BridgeDevice(old, count)
        layout = Layout(bridge.new_names()[:count], mesh)
        try:
            bridge.erect()
            with bridge.under_the_same_tests():
                handles = variables.cross(bridge)
            backend.seat(layout, backend.workers()[:count], {}, old.generation)
            new = old.sibling(layout)
            for record in map(record_of, handles):
                record.owner = new
                del record.parts[count:]
            resized = wrap(new), variables.nest_on(new, handles)
            backend.leave_behind(backend.steps + (not handles), handover)
            old.deferred, backend.heir = lambda: None, weakref.ref(new)
            new.hold_backend()
            old.check_usable()
        except BaseException as error:
            handover.is_final = False
            undo(error)
            raise
        has_closed = old.closed = True  # So no other thread takes a step once the turn is over.
        return resized

    def undo(error: BaseException) -> None:
        assert bridge is not None
        with HeldSignals():
            old.hold_backend()
            old.deferred, backend.heir = deferred, heir
            bridge.give_back(error)
            if has_closed:
                old.set_closed(False)

    try:
        resized = old.between_steps(hand_over)
    except BaseException as error:
        handover.is_final = False
        if has_closed:
            undo(error)
        raise
    # Python runs a signal's handler only at a call or a loop, and none comes before our caller.
    handover.is_final = True
    return resized


class BridgeDevice:
    """A temporary device of the old one's survivors and any new workers."""

    def __init__(self, old: Engine, count: int) -> None:
        self._old, size = old, old.layout.size
        living = [rank for rank in range(size) if rank not in old.backend.dead]
        # Each of its ranks by the old device's numbers, which go on for new workers.
        self._origins = [*living, *range(size, size + count - len(living))]
        self._workers, self._dead = old.backend.workers(), dict(old.backend.dead)
        layout = Layout(self.new_names(), None)
        self.engine = Engine(layout, old.backend, old.timeout, old.tensor_type, old.generation)

    def pick(self, by_old_rank: Sequence[Any], for_new_worker: Any = None) -> list[Any]:
        """Reorder a value for each old rank into one for each of the bridge's."""
        size = self._old.layout.size
        return [by_old_rank[rank] if rank < size else for_new_worker for rank in self._origins]

    def adopt(self, handle: Handle) -> Handle:
        """Make a variable's handle usable here. On a new worker its value counts as lost."""
        parts = record_of(handle).parts
        parts = self._old.backend.reordered(parts, self.pick(parts, parts[0].emptied()))
        return self.engine.tensor_type(TensorRecord(self.engine, parts, -1, False))

    def new_names(self) -> list[str]:
        """Name the ranks. Names that the user chose stay, and the others are numbered anew."""
        chosen = self.pick([n != f"CPU:{r}" and n for r, n in enumerate(self._old.layout.names)])
        taken = set(chosen)
        free = (name for n in itertools.count() if (name := f"CPU:{n}") not in taken)
        return [name or next(free) for name in chosen]

    def erect(self) -> None:
        workers = self.pick(self._workers)
        self._old.backend.seat(self.engine.layout, workers, {}, self._old.generation)

    def give_back(self, error: BaseException) -> None:
        """Return the workers to the old device, and have `error` speak of its ranks."""
        old, backend, dead = self._old, self._old.backend, self._dead
        if backend.workers() is not self._workers:
            deaths = self._by_old_rank(backend.dead).items()
            dead |= {rank: cause for rank, cause in deaths if rank < len(self._workers)}
        backend.seat(old.layout, self._workers, dead, old.generation)
        backend.dismiss_idle()
        if isinstance(error, UnavailableError):
            self._renumber(error, dead)

    def _renumber(self, error: UnavailableError, dead: Mapping[int, str]) -> None:
        if any(self._origins[rank] in dead for rank in error.ranks):
            error.args = unavailable(dead.items(), self._old.layout).args
        elif error.ranks:
            error.args = (f"The resize failed, and can be tried again. On the way, {error}",)
        error.ranks = sorted(dead)

    def _by_old_rank(self, values: Mapping[int, Any]) -> dict[int, Any]:
        return {self._origins[rank]: value for rank, value in values.items()}

    def under_the_same_tests(self) -> contextlib.AbstractContextManager[None]:
        """Put the bridge under the old device's tests, which go on seeing the old ranks."""
        testers, seats = self._old.testers, {old: new for new, old in enumerate(self._origins)}
        planned: list[Trial] = []

        def plan(trial: Trial) -> Trial:
            for planner, _ in testers:
                trial = planner(trial)
            planned.append(trial)
            faults = [fault._replace(rank=seats.get(fault.rank, -1)) for fault in trial.faults]
            return trial._replace(faults=faults)

        def judge(step: Step, error: BaseException | None) -> None:
            seen = copy.copy(step)
            seen.settings = step.settings._replace(trial=planned[-1])
            seen.died = self._by_old_rank(step.died)
            seen.passages = self._by_old_rank(step.passages)
            for _, hear in testers:
                hear(seen, error)

        return self.engine.tested_by(plan, judge) if testers else contextlib.nullcontext()
