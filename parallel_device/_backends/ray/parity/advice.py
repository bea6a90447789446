"""Noticing where a step on Ray does not do what it would on threads."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import NamedTuple

from parallel_device._backends.ray.parity.survey import Survey, Symbol
from parallel_device._base import nests
from parallel_device._rank.commands import Command
from parallel_device._rank.layout import digest

# What the driver sees in modules that the workers import for themselves.
Claims = dict[Symbol, int]

_EFFORT_PER_STEP = 100


class Advice(NamedTuple):
    topic: Hashable  # The driver warns of each only once.
    text: str


class Surveyor:
    """Surveys steps' functions. To keep steps quick, it skips most runs of a costly one."""

    def __init__(self, *, enters_modules: bool) -> None:
        self._enters_modules = enters_modules
        self._debts: dict[str, int] = {}

    def is_due(self, command: Command) -> bool:
        if (debt := self._debts.pop(command.name, 0) - _EFFORT_PER_STEP) > 0:
            self._debts[command.name] = debt
        return debt <= 0

    def survey(self, command: Command) -> dict[Symbol, list[object]]:
        survey = Survey(enters_modules=self._enters_modules)
        try:
            survey.visit_call(command.fn, nests.flatten_arguments(command.args, command.kwargs)[0])
        except Exception:  # Advice is not worth failing for, whatever the user's objects do.
            return {}
        if survey.effort > 3 * _EFFORT_PER_STEP:
            self._debts[command.name] = survey.effort
        return survey.found

    def make_claims(self, command: Command, by_value: str) -> Claims:
        """Digest the globals that a step reaches in modules that do not travel `by_value`."""
        found = self.survey(command) if self.is_due(command) else {}
        travelling = ".", "__main__.", f"{by_value}."
        imported = (symbol for symbol in found if not f"{symbol.module}.".startswith(travelling))
        return {symbol: digest(found[symbol][0]) for symbol in imported}


class Inspector:
    """On a worker, compares the user's state with the driver's, and before a step with after."""

    def __init__(self) -> None:
        self._surveyor = Surveyor(enters_modules=False)
        self._checked: Claims = {}

    def check_claims(self, claims: Claims, line: str) -> list[Advice]:
        """Name the globals that differ here. Steps may change one, so a claim is checked once."""
        advice = []
        for symbol, claim in claims.items() - self._checked.items():
            if (module := sys.modules.get(symbol.module)) is None:
                continue
            self._checked[symbol] = claim
            own = Survey(enters_modules=False).summarize(vars(module).get(symbol.name))
            if digest(own) != claim:
                text = (
                    f"The step at {line} uses {symbol.module}.{symbol.name}, which is not the same "
                    f"on the Ray workers, since they import {symbol.module} for themselves. Pass "
                    f"the value as an argument or, after editing the module, make a new device."
                )
                advice.append(Advice(symbol, text))
        return advice

    def take_snapshot(self, command: Command) -> dict[Symbol, list[object]]:
        return self._surveyor.survey(command) if self._surveyor.is_due(command) else {}

    def find_lost_changes(
        self, command: Command, before: dict[Symbol, list[object]], line: str
    ) -> list[Advice]:
        after = self._surveyor.survey(command) if before else {}
        changed = [symbol.name for symbol, now in after.items() if now != before.get(symbol, now)]
        text = (
            f"The step at {line} changed {', '.join(changed)}, but on Ray that was a copy, so the "
            f"change is lost and the next step starts from the same state. Return the value or "
            f"keep it in a Variable; for random numbers, make a generator in the step, with "
            f"np.random.default_rng([seed, step, pdev.rank()])."
        )
        return [Advice((command.name, line), text)] if changed else []
