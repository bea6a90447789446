"""One fault, at a point of the user's choosing."""

from __future__ import annotations

import warnings
from typing import Any, Self

from parallel_device._base.checks import integer, seconds
from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._driver.engine import Engine
from parallel_device._driver.step import Step
from parallel_device._rank.trials import Fault, Trial
from parallel_device.errors import InvalidArgumentError


def inject(
    dev: ParallelDevice,
    *,
    rank: int,
    at: int = 0,
    error: BaseException | type[BaseException] | None = None,
    delay: float | None = None,
    kill: bool = False,
    cancel: bool = False,
) -> Injection:
    """Within the block, make `rank` raise `error`, stall for `delay` seconds, die, or be cancelled.

    It happens once, as the rank enters its collective number `at`, counted from 0 over all the
    steps in the block. Sends, receives and barriers count too. The block's value has `fired`; if
    that is still false at the end, there is a warning.
    """
    engine = usable_engine(dev, "inject")
    if integer(rank, "rank", at_least=0) >= len(dev):
        raise InvalidArgumentError(f"There is no rank {rank}: the device has {len(dev)} ranks.")
    if (error is not None) + (delay is not None) + bool(kill) + bool(cancel) != 1:
        raise InvalidArgumentError("inject needs exactly one of error, delay, kill and cancel.")
    kind = error if isinstance(error, type) else type(error)
    if error is not None and not issubclass(kind, BaseException):
        raise InvalidArgumentError(f"error must be an exception or its class, but got {error!r}.")
    delay = None if delay is None else seconds(delay, "delay")
    at = integer(at, "at", at_least=0)
    return Injection(engine, Fault(int(rank), at, error, delay, bool(kill), bool(cancel)))


class Injection:
    """The value of an `inject` block. `fired` says whether its fault has struck."""

    fired = False

    def __init__(self, engine: Engine, fault: Fault) -> None:
        self._fault, self._is_spent, self._passed = fault, False, 0
        self._engine, self._block = engine, engine.tested_by(self._plan, self._ended)

    def __enter__(self) -> Self:
        self._block.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)
        if not (self.fired or exception[0] or self._engine.has_started_steps(self._ended)):
            warnings.warn(
                f"The injected fault never fired: it was due at number {self._fault.at}, from 0, "
                f"and rank {self._fault.rank} entered {self._passed} collectives and messages.",
                stacklevel=2,
            )

    def _plan(self, trial: Trial) -> Trial:
        if self._is_spent:
            return trial
        self._due = self._fault._replace(at=self._fault.at - self._passed)
        return trial._replace(faults=[*trial.faults, self._due])

    def _ended(self, step: Step, error: BaseException | None) -> None:
        if not self._is_spent:
            self.fired = has_fired(self._due, step)
            self._is_spent = self.fired or self._fault.rank in step.died
            if passage := step.passages.get(self._fault.rank):
                self._passed += passage.points


def has_fired(fault: Fault, step: Step) -> bool:
    """Whether the fault struck in that step. A rank that is killed has no time to say so."""
    if fault.kill and fault.rank in step.died:
        return True
    trial, passage = step.settings.trial, step.passages.get(fault.rank)
    return bool(trial and passage and any(trial.faults[i] == fault for i in passage.struck))
