"""Running a test's body on every rank, and gathering what went wrong on each."""

import contextlib
import unittest
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from parallel_device._base import nests
from parallel_device._base.arrays import Proxy
from parallel_device._base.lines import shared_streams, whole_lines
from parallel_device._base.text import add_note, name_ranks
from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._driver.step import Step
from parallel_device._plugin.choices import Choices, is_ray
from parallel_device._plugin.patches import undone_afterwards
from parallel_device._plugin.reports import describe
from parallel_device._rank.context import current, rank
from parallel_device._rank.trials import Trial
from parallel_device.errors import CancelledError
from parallel_device.testing import schedule

# The weightier come first.
_VERDICTS: dict[str, Any] = {"fail": pytest.fail, "xfail": pytest.xfail, "skip": pytest.skip}


class _Verdict(Exception):
    """Stands for one of pytest's own exceptions, which do not survive pickling."""


class _TestBody:
    def __init__(self, test: pytest.Function, plain: dict[str, Any], is_copied: bool) -> None:
        self._is_copied = is_copied
        # A worker needs none of what the driver's fixture has patched, which may not pickle.
        self._patchers = [
            n for n, v in plain.items() if is_copied and type(v) is pytest.MonkeyPatch
        ]
        plain = {name: value for name, value in plain.items() if name not in self._patchers}
        self.__name__, self.__module__ = test.originalname, test.function.__module__
        self._function, self._plain, options = test.obj, plain, test.config.option
        style = options.tbstyle if options.tbstyle in ("short", "native") else "long"
        self._style = style, options.showlocals
        self._line = f"{test.path.name}:{(test.location[1] or 0) + 1}"

    def __call__(self, arrays: dict[str, Any]) -> None:
        current("spmd").waits.driver_line = self._line
        patches = undone_afterwards() if self._is_copied else contextlib.nullcontext()
        with patches, whole_lines(f"[rank {rank()}] "), pytest.MonkeyPatch.context() as patch:
            try:
                self._function(**self._plain, **arrays, **dict.fromkeys(self._patchers, patch))
            except BaseException as error:
                if isinstance(error, CancelledError) and current("spmd").waits.cancelled:
                    raise
                portable = _make_portable(error)
                vars(portable)["spmd_report"] = describe(error, *self._style)
                if portable is error:
                    raise
                raise portable from error


def run_on_ranks(
    test: pytest.Function, dev: ParallelDevice, choices: Choices, keep: Callable[[str], None]
) -> None:
    """Run the test on every rank, for each seed. On a failure, `keep` is given the report."""
    given = {name: test.funcargs[name] for name in test._fixtureinfo.argnames}  # noqa: SLF001
    arrays = {name: value for name, value in given.items() if _holds_arrays(value)}
    plain = {name: value for name, value in given.items() if name not in arrays}
    body = _TestBody(test, plain, is_copied=is_ray(choices.backend))
    failures: dict[int, BaseException] = {}

    def plan(trial: Trial) -> Trial:
        return trial._replace(is_strict=True, hears_all=True)

    def hear(step: Step, error: BaseException | None) -> None:
        ranks = sorted(step.finished.items())
        failures.update({r: news.error for r, news in ranks if news.error and not news.interrupted})

    for seed in choices.seeds or [None]:  # type: ignore[list-item]
        try:
            with (
                contextlib.nullcontext() if seed is None else schedule(dev, seed),
                usable_engine(dev, "spmd").tested_by(plan, hear),
                undone_afterwards(),
                shared_streams(),
            ):
                dev.run(body, arrays)
        except (Exception, SystemExit) as raised:
            error = raised if raised not in failures.values() else _weightiest(failures)
            replay = "" if seed is None else f"Its seed is {seed}. To replay it: --pdev-seed={seed}"
            keep(f"{_report(error, failures, len(dev))}\n\n{replay}".rstrip())
            if isinstance(error, _Verdict):
                if error.args[0] == "skip":
                    raise pytest.skip.Exception(error.args[1], _use_item_location=True) from None
                _VERDICTS[error.args[0]](error.args[1])
            if replay:
                add_note(error, replay)
            raise error from error.__cause__


def _holds_arrays(value: Any) -> bool:
    """Whether a fixture holds arrays, and so is to be read-only, like a step's arguments."""
    with contextlib.suppress(RecursionError):
        return any(isinstance(leaf, np.ndarray | Proxy) for leaf in nests.leaves_of(value))
    return False


def _make_portable(error: BaseException) -> BaseException:
    for name in "xfail", "skip", "fail":  # The first is a subclass of the last.
        if isinstance(error, _VERDICTS[name].Exception):
            return _Verdict(name, str(error))
    return _Verdict("skip", str(error)) if isinstance(error, unittest.SkipTest) else error


def _weight(error: BaseException) -> int:
    return list(_VERDICTS).index(error.args[0]) if isinstance(error, _Verdict) else 0


def _weightiest(failures: dict[int, BaseException]) -> BaseException:
    return min(failures.values(), key=_weight)


def _report(error: BaseException, failures: dict[int, BaseException], size: int) -> str:
    failed = {rank: own for rank, own in failures.items() if not _weight(own)}
    if error not in failed.values() or "spmd_report" not in vars(error):
        return f"{type(error).__name__}: {error}"
    ranks_by_text: dict[str, list[int]] = {}
    for number, own in failed.items():
        text = vars(own).get("spmd_report") or f"{type(own).__name__}: {own}"
        ranks_by_text.setdefault(text, []).append(number)
    kind, message = (
        ("Failed", error.args[1]) if isinstance(error, _Verdict) else (type(error).__name__, error)
    )
    headline = f"{kind} on {name_ranks(failed)} of {size}: {message}".splitlines()[0]
    parts = [f"On {name_ranks(ranks)}:\n\n{text}" for text, ranks in ranks_by_text.items()]
    return "\n\n".join([headline, *parts])
