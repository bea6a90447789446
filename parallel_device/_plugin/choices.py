"""Which devices and schedules a test gets, from its marker and the command line."""

import inspect
import math
import numbers
import unittest
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

BACKENDS = "threads", "ray", "simulator"
RANKS = "spmd_ranks"  # The parameter by which a test becomes one for each count.


class BadMarker(Exception):
    pass


class Choices(NamedTuple):
    counts: list[int]
    mesh: dict[str, int] | None
    backend: Any
    seeds: list[int]  # For the marker.
    seed: int | None  # For a test that only has the fixture.


def for_test(test: Any) -> Choices:
    """Read a test's marker and the options. Once parametrized, it has only its own count."""
    marker, options = test.get_closest_marker("spmd"), test.config.option
    if marker is not None:
        _check_can_run_on_ranks(test)
    try:
        given = _SIGNATURE.bind(*marker.args, **marker.kwargs).arguments if marker else {}
    except TypeError as error:
        raise BadMarker(f"{error}. It takes {_SIGNATURE}.") from None
    mesh, backend = given.get("mesh"), given.get("backend") or options.pdev_backend or "threads"
    if mesh is not None and not (isinstance(mesh, Mapping) and all(map(_is_count, mesh.values()))):
        raise BadMarker(f"mesh must map axis names to sizes, but got {mesh!r}.")
    if isinstance(backend, str) and backend not in BACKENDS:
        raise BadMarker(f"backend must be one of {BACKENDS}, but got {backend!r}.")
    counts = parse_counts(given.get("ranks", math.prod(mesh.values()) if mesh else 2))
    counts = counts if mesh else options.pdev_ranks or counts
    if hasattr(test, "callspec") and RANKS in test.callspec.params:
        counts = [test.callspec.params[RANKS]]
    seeds = _seeds(given, backend, options.pdev_seed)
    mesh = dict(mesh) if mesh else None
    return Choices(counts, mesh, backend, seeds, None if marker else options.pdev_seed)


def parse_counts(ranks: Any) -> list[int]:
    counts = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    if not counts or not all(map(_is_count, counts)):
        raise BadMarker(f"ranks must be a count from 1, or a list of them, but got {ranks!r}.")
    return list(dict.fromkeys(map(int, counts)))


def is_ray(backend: Any) -> bool:
    return backend == "ray" or type(backend).__name__ == "Ray"


def _spmd(ranks: Any = 2, *, mesh: Any = None, backend: Any = None, schedules: int = 0) -> None: ...


_SIGNATURE = inspect.Signature(
    [p.replace(annotation=p.empty) for p in inspect.signature(_spmd).parameters.values()]
)


def _seeds(given: Mapping[str, Any], backend: Any, chosen: int | None) -> list[int]:
    schedules = given.get("schedules", 0)
    if not _is_count(schedules, least=0):
        raise BadMarker(f"schedules must be a count, but got {schedules!r}.")
    if schedules and is_ray(given.get("backend")):
        raise BadMarker("schedules need threads or the simulator, not Ray.")
    return [] if is_ray(backend) else list(range(schedules)) if chosen is None else [chosen]


def _is_count(value: Any, least: int = 1) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and value >= least


def _check_can_run_on_ranks(test: Any) -> None:
    if inspect.iscoroutinefunction(test.function):
        raise BadMarker("it cannot run an async function.")
    if test.cls is not None and issubclass(test.cls, unittest.TestCase):
        raise BadMarker("pytest leaves the methods of a unittest.TestCase to unittest.")
