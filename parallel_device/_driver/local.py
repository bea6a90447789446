"""`Local`: any Python object on each rank, whose changes follow the fate of their step.

A step's first `get` marks the rank's slot as touched, and writes a fresh one. Only a commit puts
that in its place, so a slot that is found touched was left by a step that failed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from parallel_device._base.text import shorten
from parallel_device._driver.engine import Engine
from parallel_device._functions.names import own_name
from parallel_device._rank.commands import UsersRun
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.resource import Resource
from parallel_device.errors import DataLossError, InvalidArgumentError

T = TypeVar("T")


class Local(Generic[T]):
    """What `ParallelDevice.local` gives. The objects are freed with it."""

    def __init__(self, engine: Engine, factory: Any, snapshot: Any, restore: Any) -> None:
        engine.refuse_if_nested("local")
        undoing = {} if snapshot is restore is None else {"snapshot": snapshot, "restore": restore}
        for name, fn in {"factory": factory, **undoing}.items():
            if not callable(fn):
                both = " Give both snapshot and restore, or neither." * (name != "factory")
                raise InvalidArgumentError(
                    f"{name} must be a function, but got {shorten(repr(fn))}.{both}"
                )
        self._engine, self._builder = engine, _Builder(factory, snapshot, restore)
        self._handle = engine.run(UsersRun(self._builder.name, self._builder))

    def get(self) -> T:
        """Inside a step: this rank's object."""
        context = current("Local.get")
        resource = context.holdings.borrow(self._handle)
        if resource not in context.holdings.writes:
            context.waits.check_cancelled()
            if context.holdings.is_lost(resource):
                raise _lost(resource, f"was lost when rank {context.rank} died")
            context.holdings.write(resource, resource.value.open(context, resource))
        value: T = context.holdings.read(resource).value
        return value

    def reset(self) -> None:
        """Build every rank's object anew. If that fails on any, all keep the old ones."""
        self._engine.run(UsersRun(self._builder.name, self._builder, (self._handle,)))

    def __getstate__(self) -> dict[str, Any]:
        return {"_engine": self._engine, "_handle": self._handle}  # All that a step needs.


class _Builder:
    def __init__(self, fn: Callable[[], Any], snapshot: Any, restore: Any) -> None:
        self.fn, self._undoing, self.name = fn, (snapshot, restore), own_name(fn)
        self.__module__ = getattr(fn, "__module__", "")  # It decides what travels by value.

    def __call__(self, resource: Resource | None = None) -> Resource | None:
        holdings = current("local").holdings
        label = f"The local object from {self.name}"
        made = resource or Resource(label, None, None, holdings.generation)
        holdings.write(made, _Slot(self.fn(), *self._undoing))
        return None if resource else made


@dataclass(eq=False)
class _Slot:
    value: Any
    snapshot: Callable[[Any], Any] | None
    restore: Callable[[Any, Any], object] | None
    is_touched: bool = False
    saved: Any = None
    user: StepContext | None = None

    def open(self, context: StepContext, resource: Resource) -> _Slot:
        """Undo what a failed step did, and return the slot that this one leaves if it succeeds."""
        if self.user not in (None, context) and not self.user.finished:
            raise _lost(resource, f"is still in use on rank {context.rank}, by an abandoned step")
        self.user = context
        if self.is_touched:
            if self.restore is None:
                raise _lost(resource, "may have been changed by a step that then failed")
            self.restore(self.value, self.saved)
            self.is_touched, self.saved = False, None
        self.saved, self.is_touched = self.snapshot and self.snapshot(self.value), True
        return _Slot(self.value, self.snapshot, self.restore)


def _lost(resource: Resource, why: str) -> DataLossError:
    return DataLossError(f"{resource.label} {why}. Call reset() to build it anew on every rank.")
