"""Saves that go on beside the steps. Those to one place take effect in the order of their calls."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from parallel_device._base.background import CHORE_THREAD, Chore, await_all
from parallel_device._base.ending import after_exit_handlers, fail_exit_status
from parallel_device.variables._allowance import Allowance

_unfinished: dict[Chore, str] = {}  # With the name of each one's place.
_unseen: set[_UnseenFailure] = set()
os.register_at_fork(after_in_child=_unfinished.clear)
os.register_at_fork(after_in_child=_unseen.clear)


class _UnseenFailure:
    """A failed save that nobody has asked about."""

    def __init__(self, place: str, error: BaseException) -> None:
        self._unsaid = [f"The save to {place} failed: {type(error).__name__}: {error}"]

    def report(self) -> None:
        if self in _unseen and self._unsaid:
            print(self._unsaid.pop(), file=sys.stderr)


class _SaveFuture(Future[str]):
    """A future whose failure, if nobody asks for it, is printed when it is dropped or at exit."""

    _failure: _UnseenFailure

    def fail(self, place: str, error: BaseException) -> None:
        self._failure = _UnseenFailure(place, error)
        _unseen.add(self._failure)
        weakref.finalize(self, self._failure.report).atexit = False
        traceback.clear_frames(error.__traceback__)  # They hold the values.
        self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None:
            _unseen.discard(self._failure)
        return error

    def result(self, timeout: float | None = None) -> str:
        self.exception(timeout)
        return super().result()


def saves_to(place: str) -> list[Chore]:
    return [chore for chore, name in list(_unfinished.items()) if name == place]


def start(
    errands: set[Chore], place: str, work: Callable[[], str], allowance: Allowance
) -> Future[str]:
    future, chore, earlier, jobs = _SaveFuture(), Chore(), saves_to(place), [work]
    future.set_running_or_notify_cancel()

    def perform() -> None:
        try:
            await_all(earlier, allowance.check_earlier_saves)
            fingerprint = jobs.pop()()  # The ranks may then let go of the values.
        except BaseException as error:
            chore.is_done = True
            future.fail(place, error)
        else:
            chore.is_done = True
            future.set_result(fingerprint)
        finally:
            forget()

    def forget() -> None:
        chore.is_done = chore.has_called_back = True
        errands.discard(chore)
        _unfinished.pop(chore, None)

    thread = threading.Thread(target=perform, name=CHORE_THREAD, daemon=True)
    try:
        _unfinished[chore] = place
        errands.add(chore)
        thread.start()
    except BaseException:
        if thread.ident is None:
            forget()
        raise
    return future


def _conclude() -> None:
    """Wait for the saves at exit, and fail the program if a failure is still unseen."""
    await_all(_unfinished)
    if _unseen:
        fail_exit_status()
    for failure in list(_unseen):
        failure.report()


def _await_at_exit() -> None:
    await_all(_unfinished)
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process():  # Such a child may run no exit handlers.
        _conclude()


after_exit_handlers(_conclude)
# This runs before `concurrent.futures` refuses new work, which asyncio, and so s3fs, may give it.
with contextlib.suppress(RuntimeError):  # The exit has begun. Closing the device waits as well.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_await_at_exit)  # type: ignore[attr-defined]  # noqa: SLF001
