"""`THREAD_MULTIPLE`: a thread belongs to the rank that started it."""

import functools
import threading
from typing import cast

from parallel_device._base.lifetime import this_process
from parallel_device._base.parked import follow_executors
from parallel_device._base.running import running
from parallel_device._rank.context import StepContext
from parallel_device._rank.crew import Crew

_ORIGIN = "_parallel_device_rank"  # An attribute of a thread.
_sole: list[StepContext] = []


def rank_of_this_thread() -> StepContext | None:
    """A context of the rank that this thread belongs to, though perhaps another thread's."""
    context = running.context or getattr(threading.current_thread(), _ORIGIN, None)
    return context or next(iter(_sole), None)


def join_rank() -> StepContext | None:
    """Give this thread a context of its own, if it belongs to a rank."""
    if (origin := _rank_in_this_process()) is None:
        return None
    running.context = context = crew_of(origin).enlist()
    return context


def crew_of(context: StepContext) -> Crew:
    return cast(Crew, context.waits.crew or Crew(context))


def claim_process(context: StepContext) -> None:
    """Make every thread of the process this rank's, even one that native code has started."""
    crew_of(context).has_the_process = True
    _sole.append(context)


@functools.cache
def follow_threads() -> None:
    """Have `Thread.start` note which rank started the thread, since Python does not."""
    usual = threading.Thread.start
    follow_executors()

    @functools.wraps(usual)
    def start(thread: threading.Thread) -> None:
        context = _rank_in_this_process()
        if context is None or context.guest is None or _never_communicates(thread):
            return usual(thread)
        setattr(thread, _ORIGIN, context)
        (crew := crew_of(context)).add(thread)
        try:
            return usual(thread)
        except RuntimeError:
            crew.remove(thread)
            raise

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _rank_in_this_process() -> StepContext | None:
    """This thread's rank, but None in a forked child, which may have inherited a held lock."""
    context = rank_of_this_thread()
    return context if context is not None and context.pid == this_process.pid else None


def _never_communicates(thread: threading.Thread) -> bool:
    """Whether it is ours or tqdm's. Those wake by the clock, which would hide any deadlock."""
    return thread.name.startswith("parallel-device") or type(thread).__module__ == "tqdm._monitor"
