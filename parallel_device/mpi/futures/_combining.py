"""Futures that are made from other futures."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any


def collect(fs: Iterable[Future[Any]]) -> Future[list[Any]]:
    """A future of the list of their results. It fails, or is cancelled, as soon as one is."""
    futures, finished = list(fs), itertools.count(1)
    whole: Future[list[Any]] = _new_follower(futures)

    def note(future: Future[Any]) -> None:
        with contextlib.suppress(InvalidStateError):  # Another has failed first.
            if future.cancelled():
                whole.cancel()
            elif (error := future.exception()) is not None:
                whole.set_exception(error)
            elif next(finished) == len(futures):
                whole.set_result([each.result() for each in futures])

    if not futures:
        whole.set_result([])
    for future in futures:
        future.add_done_callback(note)
    return whole


def compose(
    future: Future[Any],
    resulthook: Callable[[Any], Any] | None = None,
    excepthook: Callable[[BaseException], Any] | None = None,
) -> Future[Any]:
    """A future of what a hook makes of the outcome. `excepthook` may return a new exception."""
    composed = _new_follower([future])

    def outcome() -> Any:
        if (error := future.exception()) is None:
            return future.result() if resulthook is None else resulthook(future.result())
        if isinstance(value := error if excepthook is None else excepthook(error), BaseException):
            raise value
        return value

    def note(_: Future[Any]) -> None:
        if future.cancelled():
            composed.cancel()
        with contextlib.suppress(InvalidStateError):  # It has been cancelled.
            try:
                composed.set_result(outcome())
            except BaseException as error:
                composed.set_exception(error)

    future.add_done_callback(note)
    return composed


def _new_follower(futures: list[Future[Any]]) -> Future[Any]:
    """A future whose cancellation cancels theirs."""

    def pass_on(follower: Future[Any]) -> None:
        if follower.cancelled():
            follower.set_running_or_notify_cancel()  # That is what wakes `wait`.
            for future in futures:
                future.cancel()

    follower: Future[Any] = Future()
    follower.add_done_callback(pass_on)
    return follower
