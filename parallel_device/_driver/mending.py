"""Handing a device's living workers, and some of its variables, to a device of another size.

One step moves the data. It runs on a *bridge*: the survivors, followed by any new workers. The new
device is the bridge's first ranks, so until that step has succeeded, nothing is given up.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from parallel_device._base.background import await_all
from parallel_device._base.checks import integer
from parallel_device._driver.engine import Engine
from parallel_device._driver.step import Step
from parallel_device._rank.handles import Handle, TensorRecord, record_of
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import unavailable
from parallel_device._rank.trials import Trial
from parallel_device.errors import UnavailableError, UnimplementedError


class Kept(Protocol):
    """A nest of variables whose ranks are meant to agree."""

    def heal(self) -> None: ...

    def aim_at(self, layout: Layout) -> None:
        """Raises if they cannot be laid out there."""

    def cross(self, bridge: Bridge) -> list[Handle]:
        """The handles of their successors, in one step."""

    def nest_on(self, engine: Engine, handles: list[Handle]) -> Any: ...


def kept(engine: Engine, nest: Any, argument: str) -> Kept:
    raise NotImplementedError("`variables/` puts its own class in place of this function.")


def resize(
    old: Engine, count: Any, keep: Any, mesh: Mapping[str, int] | None
) -> tuple[Engine, Any]:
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

    def hand_over() -> tuple[Engine, Any]:
        await_all(old.errands)
        bridge = Bridge(old, count)
        layout = Layout(bridge.new_names()[:count], mesh)
        new = None
        try:
            bridge.erect()
            with bridge.under_the_same_tests():
                handles = variables.cross(bridge)
            backend.seat(layout, backend.workers()[:count], {}, old.generation)
            new = old.sibling(layout)
            for record in map(record_of, handles):
                record.owner = new
                del record.parts[count:]
            nest, first_kept = variables.nest_on(new, handles), backend.steps + (not handles)
            old.check_usable()
            backend.heir = weakref.ref(new)
        except BaseException as error:
            if new is not None:
                new.leave_backend()
            bridge.give_back(error)
            raise
        old.leave_backend()
        backend.forget_before(first_kept)
        backend.dismiss_idle()
        return new, nest

    return old.between_steps(hand_over)


class Bridge:
    def __init__(self, old: Engine, count: int) -> None:
        self._old, size = old, old.layout.size
        living = [rank for rank in range(size) if rank not in old.backend.dead]
        # Each of its ranks by the old device's numbers, which go on for new workers.
        self._origins = [*living, *range(size, size + count - len(living))]
        self._workers, self._dead = old.backend.workers(), dict(old.backend.dead)
        layout = Layout(self.new_names(), None)
        self.engine = Engine(layout, old.backend, old.timeout, old.tensor_type, old.generation)
        self.engine.borrow_backend()

    def pick(self, by_old_rank: Sequence[Any], for_new_worker: Any = None) -> list[Any]:
        size = self._old.layout.size
        return [by_old_rank[rank] if rank < size else for_new_worker for rank in self._origins]

    def adopt(self, handle: Handle) -> Handle:
        """A variable's handle, for the bridge. On a new worker its value counts as lost."""
        parts = record_of(handle).parts
        parts = self._old.backend.reordered(parts, self.pick(parts, parts[0].emptied()))
        return self.engine.tensor_type(TensorRecord(self.engine, parts, -1, False))

    def new_names(self) -> list[str]:
        """Names that the user chose stay. The others are numbered anew."""
        chosen = self.pick([n != f"CPU:{r}" and n for r, n in enumerate(self._old.layout.names)])
        taken = set(chosen)
        free = (name for n in itertools.count() if (name := f"CPU:{n}") not in taken)
        return [name or next(free) for name in chosen]

    def erect(self) -> None:
        workers = self.pick(self._workers)
        self._old.backend.seat(self.engine.layout, workers, {}, self._old.generation)

    def give_back(self, error: BaseException) -> None:
        """The workers return to the old device."""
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
        """They go on seeing the old device's ranks."""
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
