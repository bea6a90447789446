"""Devices for tests. Ray's workers take seconds to start, so those pass from test to test."""

import contextlib
from collections.abc import Iterator

from parallel_device._api import ParallelDevice, Ray, Simulator, errors, testing
from parallel_device._driver.device import device_of, take_engine
from parallel_device._driver.engine import Engine
from parallel_device._plugin.choices import BadMarker, Choices, is_ray

_MOST_IDLE_WORKERS = 16


class DevicePool:
    def __init__(self) -> None:
        self._idle: dict[str, Engine] = {}  # The least recently used comes first.

    def lend(self, choices: Choices) -> contextlib.AbstractContextManager[ParallelDevice]:
        if len(choices.counts) > 1:
            raise BadMarker("on a pytest.param, it takes only one count.")
        key = repr((choices.counts[0], choices.mesh, choices.backend))
        return self._lending(self._reuse(key) or _open(choices), key, choices)

    def close(self) -> None:
        self._shrink_to(0)

    def _reuse(self, key: str) -> ParallelDevice | None:
        if engine := self._idle.pop(key, None):
            try:
                engine.recover()
                return device_of(engine)
            except errors.ParallelDeviceError:  # A test may have shut Ray down.
                engine.close()
        return None

    @contextlib.contextmanager
    def _lending(self, dev: ParallelDevice, key: str, choices: Choices) -> Iterator[ParallelDevice]:
        with dev, contextlib.ExitStack() as scheduled:
            if choices.seed is not None:
                scheduled.enter_context(testing.schedule(dev, choices.seed))
            yield dev
            if is_ray(choices.backend) and (engine := take_engine(dev)):
                self._shrink_to(_MOST_IDLE_WORKERS - len(dev))
                self._idle[key] = engine

    def _shrink_to(self, workers: int) -> None:
        while sum(engine.layout.size for engine in self._idle.values()) > max(workers, 0):
            self._idle.pop(next(iter(self._idle))).close()


def _open(choices: Choices) -> ParallelDevice:
    backend = choices.backend
    if backend == "ray":  # An idle device must not keep a small cluster's CPUs from the next.
        backend = Ray(resources={"CPU": 0})
    elif backend == "simulator":
        backend = Simulator("h100")
    try:
        return ParallelDevice(choices.counts[0], backend=backend, mesh=choices.mesh)
    except errors.InvalidArgumentError as error:
        raise BadMarker(error) from None
