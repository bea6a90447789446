"""The pytest plugin: the `spmd` marker, the `parallel_device` fixture, and their options.

Every pytest run in the environment loads it, so it imports the library only once a test needs it.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from parallel_device._plugin import choices, reports

if TYPE_CHECKING:
    from parallel_device._driver.device import ParallelDevice

MARKER = "spmd(ranks=2, *, mesh=None, backend=None, schedules=0)"
ABOUT_MARKER = (
    "run the test on every rank of a ParallelDevice, for each count in ranks, and under that many "
    "seeded schedules"
)
_FIXTURE = "parallel_device"
_POOL = pytest.StashKey[Any]()
_REPORT = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("parallel-device", "the spmd marker and parallel_device").addoption
    add("--pdev-backend", choices=choices.BACKENDS, help="the backend, unless a marker names one")
    add("--pdev-ranks", type=_counts, metavar="N[,N...]", help="counts, unless a marker has a mesh")
    add("--pdev-seed", type=int, metavar="SEED", help="run under this one schedule")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: {ABOUT_MARKER}")
    if config.option.pdev_seed is not None and config.option.pdev_backend == "ray":
        raise pytest.UsageError("--pdev-seed needs threads or the simulator, not Ray.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    if test.get_closest_marker("spmd") or _FIXTURE in metafunc.fixturenames:
        try:
            counts = choices.for_test(test).counts
        except choices.BadMarker:
            return  # It is the test's error, not the whole file's.
        if len(counts) > 1:
            metafunc.fixturenames.append(choices.RANKS)
            metafunc.parametrize(choices.RANKS, counts, ids="{}ranks".format)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    _take_unfinished_sweeps()
    is_spmd = isinstance(item, pytest.Function) and item.get_closest_marker("spmd")
    if is_spmd and _FIXTURE not in (names := vars(item)["fixturenames"]):
        vars(item)["fixturenames"] = [*names, _FIXTURE]


@pytest.fixture
def parallel_device(request: pytest.FixtureRequest) -> Iterator[ParallelDevice]:
    """A device, which is closed after the test. The --pdev options choose it."""
    from parallel_device._plugin.devices import DevicePool

    config = request.config
    if _POOL not in config.stash:
        config.stash[_POOL] = DevicePool()
        config.add_cleanup(config.stash[_POOL].close)
    try:
        lending = config.stash[_POOL].lend(choices.for_test(request.node))
    except choices.BadMarker as error:
        problem = f"{request.node.nodeid}: bad spmd marker: {error}"
        raise pytest.fail.Exception(problem, pytrace=False) from None
    with lending as dev:
        yield dev


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not pyfuncitem.get_closest_marker("spmd"):
        return None
    from parallel_device._plugin.spmd import run_on_ranks

    def keep(report: str) -> None:
        pyfuncitem.stash[_REPORT] = report

    dev: Any = pyfuncitem.funcargs[_FIXTURE]
    run_on_ranks(pyfuncitem, dev, choices.for_test(pyfuncitem), keep)
    return True


@pytest.hookimpl(hookwrapper=True)  # The newer form would break every run under an old pluggy.
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    is_brief = not item.config.option.fulltrace
    if call.excinfo is not None and call.when == "call":
        for note in _take_unfinished_sweeps():
            if note not in getattr(call.excinfo.value, "__notes__", ()):
                vars(call.excinfo.value).setdefault("__notes__", []).append(note)
        if is_brief and _FIXTURE in getattr(item, "fixturenames", ()):
            call.excinfo.traceback = reports.without_our_frames(call.excinfo)
    report = (yield).get_result()
    if is_brief and call.excinfo and call.when == "call" and _REPORT in item.stash:
        report.longrepr = item.stash[_REPORT] if report.failed else report.longrepr


def _take_unfinished_sweeps() -> list[str]:
    """Return where each unfinished sweep stood, and forget them."""
    sweeps = getattr(sys.modules.get("parallel_device.testing._sweep"), "unfinished", {})
    return [sweeps.pop(key) for key in list(sweeps)]


def _counts(text: str) -> list[int]:
    try:
        return choices.parse_counts([int(part) for part in text.split(",")])
    except (ValueError, choices.BadMarker):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 4 or 2,5") from None
