"""Profiles: where each rank's time and memory went. Until one begins, nothing is measured."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import overload

from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._profiling.lines import LineReport, profile_lines
from parallel_device._profiling.recorder import Recorder
from parallel_device._profiling.report import Report


@overload
def profile(dev: ParallelDevice) -> AbstractContextManager[Report]: ...
@overload
def profile() -> AbstractContextManager[LineReport]: ...
def profile(dev: ParallelDevice | None = None) -> AbstractContextManager[Report | LineReport]:
    """Record the steps that `dev` completes within the block, and yield the report on them.

    With no device, the report is on this thread's lines, and the ways that their arrays went.
    """
    return profile_lines() if dev is None else _profile_steps(dev)


@contextlib.contextmanager
def _profile_steps(dev: ParallelDevice) -> Iterator[Report]:
    engine = usable_engine(dev, "profile")
    recorder = Recorder(engine)
    with engine.observed_by(recorder):
        recorder.begin()
        try:
            yield recorder.report
        finally:
            engine.finish_queued()
            recorder.end()
