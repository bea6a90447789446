"""Calls that return at once, and whose results are taken later."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from parallel_device._base.checks import seconds
from parallel_device._base.text import shorten
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.lanes import LaneJob
from parallel_device._rank.mail import Message, Receive, Unfinished
from parallel_device._rank.waits import Event
from parallel_device.collectives._cancelling import cancel_collective, cancel_send, report_cancelled
from parallel_device.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
)


class Request:
    """A call made with `wait=False`. Take its result, or cancel it, before the step ends."""

    _message: tuple[int, int] | None = None  # A send's receiver and turn.
    _is_too_late = False

    def __init__(
        self, context: StepContext, pending: Unfinished, name: str, finish: Callable[[], Any]
    ) -> None:
        self._context, self._pending, self._name = context, pending, name
        self._finish: Callable[[], Any] | None = finish
        context.waits.untaken[pending] = name
        if isinstance(pending, LaneJob):
            context.jobs.add(pending)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the call to finish, and return what it gives; the same, if asked again.

        After `timeout` seconds it raises `DeadlineExceededError`, and the call goes on. If any
        member has cancelled the call, it raises `CollectiveCancelledError`.
        """
        pending = self._pending
        if self._finish is not None:
            context = self._own_context("Request.result")
            if context.meter is not None:
                context.meter.pause()
            if timeout is None or timeout == math.inf:
                await_one(context, pending)
            else:
                self._await_for(context, seconds(timeout, "timeout"))
            self._forget()
            # Another thread of the rank may have taken the result meanwhile.
            if (finish := self._finish) is not None and not pending.is_cancelled:
                self._value = finish()
            self._finish = None
        if pending.is_cancelled:
            raise report_cancelled(self._context, self._name, pending.line)
        return self._value

    def done(self) -> bool:
        """Whether `result` would return at once."""
        if self._finish is None:
            return True
        pending = self._pending
        pending.is_polled = True
        return bool(poll(self._own_context("Request.done"), lambda: [pending] * pending.is_done))

    def cancel(self) -> bool:
        """Cancel the call, while the step goes on. It does not wait for a member that is late.

        Returns True if a collective will complete on no member, and False if it will on every
        one. A `send` or `recv` can be cancelled until it is matched.
        """
        pending = self._pending
        if self._finish is None or self._is_too_late or pending.is_cancelled:
            return pending.is_cancelled
        context = self._own_context("Request.cancel")
        context.waits.sleeper.give_way()
        context.waits.check_cancelled()
        if isinstance(pending, LaneJob):
            cancel_collective(context, pending)
        elif isinstance(pending, Receive):
            if context.waits.mail.withdraw(pending):
                pending.cancel()
        elif self._message is not None and cancel_send(context, *self._message):
            pending.cancel()
        if pending.is_cancelled:
            self._forget()
            context.waits.mail.bell.ring()  # Another thread may be waiting for it.
            if pending.is_polled:  # The driver may have heard that.
                context.waits.report()
        self._is_too_late = True
        return pending.is_cancelled

    def __repr__(self) -> str:
        state = "taken" if self._finish is None else "not yet taken"
        state = "cancelled" if self._pending.is_cancelled else state
        return f"<Request for {self._name} at {self._pending.line}, {state}>"

    def _await_for(self, context: StepContext, timeout: float) -> None:
        """Wait for at most `timeout`. The rank will go on, so it does not count as blocked."""
        waits, pending, meter = context.waits, self._pending, context.meter
        pending.is_polled, began = False, meter.pause() if meter else 0.0
        waits.wake_at = deadline = time.monotonic() + timeout
        try:
            if timeout:
                context.transport.wait(
                    waits, lambda: pending.is_done or time.monotonic() >= deadline
                )
            elif poll(context, lambda: [pending] * pending.is_done):
                return
        finally:
            waits.wake_at = math.inf
        # On a simulator it may be done, but at a time that this rank has not reached.
        is_ahead = meter is not None and not pending.is_cancelled and pending.time > began + timeout
        if is_ahead or not pending.is_done:
            if meter is not None:
                meter.waited(self._name, began + timeout)
            raise DeadlineExceededError(
                f"{self._name} at {pending.line} did not finish within {timeout:g} s. It goes on: "
                f"ask for its result again, or cancel it."
            )

    def _forget(self) -> None:
        self._context.waits.untaken.pop(self._pending, None)
        self._context.jobs.discard(self._pending)

    def _own_context(self, caller: str) -> StepContext:
        """The calling thread's context, which must be of the request's rank and step."""
        if (context := current(caller)).holdings is not self._context.holdings:
            raise FailedPreconditionError(f"{self!r} belongs to another rank or step.")
        return context


def wait_any(requests: Iterable[Request]) -> int:
    """Wait until one of `requests` has finished, and return its index.

    Those whose results have been taken are passed over, unless all have.
    """
    context = current("wait_any")
    listed = list(requests) if isinstance(requests, Iterable) else []
    if not listed or not all(isinstance(request, Request) for request in listed):
        raise InvalidArgumentError(
            f"wait_any needs one or more requests, from calls with wait=False, "
            f"but got {shorten(repr(requests))}."
        )
    indices = {
        request._pending: index  # noqa: SLF001
        for index, request in enumerate(listed)
        if request._finish and request._own_context("wait_any")  # noqa: SLF001
    }
    if not indices:
        return 0
    first = first_of(context, "wait_any", list(indices), lambda: [p for p in indices if p.is_done])
    return indices[first]


def detach(request: Request, then: Callable[[Message | None], None]) -> None:
    """Have a send or a receive forgotten once it is done. A collective stays as it is.

    The thread that finishes it calls `then`, with the message of a receive.
    """
    untaken, pending = request._context.waits.untaken, request._pending  # noqa: SLF001

    def forget() -> None:
        pending.on_done = None
        if untaken.pop(pending, None):  # Both threads may get here, and only one finds it.
            then(pending.message if isinstance(pending, Receive) else None)

    if not isinstance(pending, LaneJob):
        pending.on_done = forget
        if pending.is_done:
            forget()


def allow_recall(request: Request, to: int, turn: int) -> Request:
    """Let a send's request cancel its message, which is that `turn`-th to rank `to`."""
    request._message = to, turn  # noqa: SLF001
    return request


def finished(context: StepContext, name: str, value: Any, line: str = "") -> Request:
    """Make a request that is done already."""
    pending = Unfinished(None, line=line or context.waits.line())
    pending.finish()
    return Request(context, pending, name, lambda: value)


def await_one(context: StepContext, pending: Unfinished, source: int | None = None) -> None:
    waits = context.waits
    waits.enter([pending])
    if not pending.is_done:
        context.transport.wait(waits, lambda: pending.is_done, source)
    waits.leave()


def first_of(
    context: StepContext, name: str, awaited: list[Unfinished], find: Callable[[], list[Event]]
) -> Event:
    """Wait until `find` gives something, which any one of `awaited` may bring about."""
    waits, meter, first = context.waits, context.meter, None
    if meter is not None:
        meter.pause()
    while first is None:
        waits.enter(awaited)
        context.transport.wait(waits, find)
        waits.leave()
        first = waits.sleeper.choose(find, is_poll=False)
    if meter is not None:
        meter.waited(name, first.time)
    return first


def poll(context: StepContext, find: Callable[[], list[Event]]) -> Event | None:
    waits = context.waits
    waits.check_cancelled()
    context.transport.poll(waits)
    found = waits.sleeper.choose(find, is_poll=True)
    if found is None:
        waits.polled_in_vain()
    elif context.meter is not None and found.time > context.meter.pause():
        context.meter.waited("a poll", found.time)
    return found
