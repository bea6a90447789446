"""Refusing a thread that waits for a device whose running step waits for that thread.

Python does not record who waits for whom, but the threads' stacks show it. They are read only by a
thread that has already waited a while, so no other call pays for this. A wait on an event, a queue
or a lock does not say who is to end it, and so is not followed. Nor is one that may end anyway.
"""

import concurrent.futures.thread
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ALL_COMPLETED, Future
from types import CodeType, FrameType
from typing import Any

from parallel_device._base.background import Background
from parallel_device._base.stacks import current_frames
from parallel_device._driver.step import Step
from parallel_device._rank.context import StepContext, refuse_inside_step
from parallel_device._rank.layout import Layout
from parallel_device._rank.sightings import Frames
from parallel_device._rank.worker import perform

LOOK_SECONDS = 0.25
_WAIT_DEPTH = 8  # A wait is among so many of its thread's innermost frames.

# For a function on a stack: the name of a local variable, and the things that its value stands for.
_Table = Mapping[CodeType, tuple[str, Callable[[Any], Iterable[object]]]]


def wait_on_device(layout: Layout, attempt: Callable[[], bool]) -> None:
    """Repeat `attempt`, which blocks briefly, until it succeeds. Raise if it never can."""
    look_at, was_held_up = time.monotonic() + LOOK_SECONDS, False
    while not attempt():
        if was_held_up or time.monotonic() >= look_at:
            # One look is not enough, since it may see a wait that has just been satisfied.
            if (is_held_up := _is_held_up_by_this_thread(layout)) and was_held_up:
                refuse_inside_step(", nor from a thread that the step waits for")
            look_at, was_held_up = time.monotonic() + LOOK_SECONDS, is_held_up


def _is_held_up_by_this_thread(layout: Layout) -> bool:
    """Whether a chain of waits leads from the device to the calling thread."""
    own = {threading.current_thread(), *_read(_stack(sys._getframe(1)), _HELD_UP)}
    frames = current_frames()
    waits = {
        ident: [frame for frame in itertools.islice(_stack(top), _WAIT_DEPTH) if _is_untimed(frame)]
        for ident, top in frames.items()
    }
    # A wait for the first of several futures may end by one that does not need the device.
    hopeless = _stuck_behind(own | {layout}, waits, frames)
    waits = {ident: at for ident, at in waits.items() if hopeless.issuperset(_ways_out(at))}
    return layout in _stuck_behind(own, waits, frames)


def _stuck_behind(
    causes: set[object], waits: Mapping[int, list[FrameType]], frames: Frames
) -> set[object]:
    """The `causes`, and all that cannot end before one of them has."""
    threads, stuck = {thread.ident: thread for thread in threading.enumerate()}, set(causes)
    awaited = {ident: set(_read(at, _AWAITED)) for ident, at in waits.items()}
    while blocked := [ident for ident, own in awaited.items() if not stuck.isdisjoint(own)]:
        for ident in blocked:
            del awaited[ident]
            stuck.update([threads.get(ident)], _read(_stack(frames[ident]), _HELD_UP))
    return stuck


def _is_untimed(frame: FrameType) -> bool:
    return frame.f_code in _AWAITED and frame.f_locals.get("timeout") is None


def _ways_out(waits: list[FrameType]) -> list[Any]:
    """The running futures of which any one may end the wait. A queued one may never start."""
    for_any = (at for at in waits if at.f_locals.get("return_when") != ALL_COMPLETED)
    return [own for own in _read(for_any, _AWAITED) if isinstance(own, Future) and own.running()]


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _read(frames: Iterable[FrameType], table: _Table) -> Iterator[object]:
    for frame in frames:
        if frame.f_code in table:
            name, things_in = table[frame.f_code]
            if (value := frame.f_locals.get(name)) is not None:
                yield from things_in(value)


def _itself(value: object) -> list[object]:
    return [value]


def _device_of_step(step: Step) -> list[Layout]:
    return [step.layout]


def _device_of_rank(context: StepContext) -> list[Layout]:
    """No step waits for a rank that has been abandoned."""
    return [] if context.is_released else [context.layout]


def _future_of_job(job: Any) -> list[Future[Any]]:
    """Its callbacks run in the same frame, but by then nobody waits for it."""
    return [] if job.future.done() else [job.future]


# What a thread waits for while it is in each of these functions. A layout stands for its device.
_AWAITED: _Table = {
    threading.Thread.join.__code__: ("self", _itself),
    Future.result.__code__: ("self", _itself),
    Future.exception.__code__: ("self", _itself),
    concurrent.futures.wait.__code__: ("not_done", list),
    concurrent.futures.as_completed.__code__: ("pending", list),
    Background.wait.__code__: ("self", _itself),
    Step.run.__code__: ("self", _device_of_step),
    wait_on_device.__code__: ("layout", _itself),
}
# What cannot end until a thread has left each of these.
_HELD_UP: _Table = {
    vars(concurrent.futures.thread)["_WorkItem"].run.__code__: ("self", _future_of_job),
    Background.perform.__code__: ("self", _itself),
    Step.run.__code__: ("self", _device_of_step),
    perform.__code__: ("context", _device_of_rank),
}
