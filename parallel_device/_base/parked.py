"""Telling from a thread's stack that only another thread can wake it."""

import functools
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

_WAIT, _JOIN = threading.Condition.wait.__code__, threading.Thread.join.__code__
_SHUTDOWN = vars(threading)["_shutdown"].__code__
_unfinished: weakref.WeakKeyDictionary[Any, set[Future[Any]]] = weakref.WeakKeyDictionary()


def parked_on(frame: FrameType, living: Collection[threading.Thread]) -> object:
    """What the thread with this innermost frame waits for. None if it may go on by itself.

    Events and queues wait on a condition. A bare lock leaves no trace, and so gives None.
    """
    if frame.f_code is _WAIT:
        names = frame.f_locals
        is_unrung = names.get("waiter") in vars(names["self"])["_waiters"]
        return names["waiter"] if is_unrung and names["timeout"] is None else None
    if frame.f_code is _SHUTDOWN:
        others = (thread for thread in living if thread is not threading.main_thread())
        return next((thread for thread in others if not thread.daemon), None)
    if is_idle_worker(frame):
        return frame
    # Before Python 3.13, `join` waits in a method of its own.
    joining = (
        frame if frame.f_code is _JOIN or frame.f_globals is not vars(threading) else frame.f_back
    )
    if joining is not None and joining.f_code is _JOIN:
        names = joining.f_locals
        return names["self"] if names["timeout"] is None and names["self"] in living else None
    return None


def is_idle_worker(frame: FrameType) -> bool:
    """Whether it is the innermost frame of a `ThreadPoolExecutor`'s thread that has no work."""
    if frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return False
    names = frame.f_locals
    if frame.f_code.co_name != "_worker" or "work_item" in names:
        return False
    queue = names["work_queue"]
    return queue.empty() and all(own.running() for own in list(_unfinished.get(queue, ())))


def follow_executors() -> None:
    """Keep track of each executor's unfinished futures, for `is_idle_worker`.

    From Python 3.13 a queue hands work straight to a waiting thread, and so looks empty.
    """
    usual: Any = ThreadPoolExecutor.submit

    @functools.wraps(usual)
    def submit(executor: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = usual(executor, *args, **kwargs)
        (unfinished := _unfinished.setdefault(vars(executor)["_work_queue"], set())).add(future)
        future.add_done_callback(unfinished.discard)
        return future

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
