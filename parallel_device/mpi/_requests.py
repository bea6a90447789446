"""Requests and statuses: the `Wait` and `Test` families."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parallel_device import collectives
from parallel_device._base.arrays import Array
from parallel_device._rank.mail import Message
from parallel_device.collectives._requests import detach, withdraw
from parallel_device.mpi._constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, SUCCESS, UNDEFINED
from parallel_device.mpi._datatypes import BYTE, Datatype
from parallel_device.mpi._errors import failure, lacking, located
from parallel_device.mpi._session import session


class Outcome(NamedTuple):
    value: Any = None
    source: int = ANY_SOURCE
    tag: Any = ANY_TAG
    nbytes: int = 0
    is_cancelled: bool = False

    def into(self, status: Status | None) -> Any:
        """Fill in the status, and return the value."""
        if status is not None:
            if not isinstance(status, Status):
                raise TypeError(located(f"Expected an MPI.Status, but got {status!r}."))
            _, status.source, status.tag, status.count, status.cancelled = self
            status.error = SUCCESS
        return self.value


EMPTY = Outcome()


class Status:
    source, tag, error = ANY_SOURCE, ANY_TAG, SUCCESS
    count = 0  # In bytes.
    cancelled = False

    def __init__(self, status: Status | None = None) -> None:
        vars(self).update(vars(status) if status is not None else {})

    def Get_source(self) -> int:
        return self.source

    def Get_tag(self) -> int:
        return self.tag

    def Get_error(self) -> int:
        return self.error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        return UNDEFINED if self.count % datatype.extent else self.count // datatype.extent

    Get_elements = Get_count

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_source(self, source: int) -> None:
        self.source = source

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Set_error(self, error: int) -> None:
        self.error = error

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * datatype.extent

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def __eq__(self, other: object) -> bool:
        fields = "source", "tag", "error", "count", "cancelled"
        return all(getattr(self, name) == getattr(other, name, None) for name in fields)


class _Operation:
    """It has `ours` until that is settled, and then an outcome."""

    outcome = EMPTY

    def __init__(self, ours: collectives.Request | None, finish: Any, target: Array | None) -> None:
        self.ours, self._finish, self._target = ours, finish, target
        if ours is not None:
            self._unfinished = session().unfinished
            self._unfinished[ours] = finish

    def is_done(self) -> bool:
        return self.ours is None or self.ours.done()

    def settle(self) -> Outcome:
        if self.ours is not None:
            value, finish = self.ours.result(), self._finish
            self._let_go()
            self.outcome = (finish and finish(value)) or EMPTY
        return self.outcome

    def cancel(self) -> None:
        if self.ours is not None and withdraw(self.ours):
            self._let_go()
            self.outcome = Outcome(is_cancelled=True)

    def __del__(self) -> None:
        """Its requests have been freed or dropped. The call goes on, and leaves nothing behind."""
        if (ours := self.ours) is None:
            return
        target, unfinished = self._target, self._unfinished

        def forget(message: Message | None) -> None:
            unfinished.pop(ours, None)
            if message is not None and target is not None:
                target[: message.nbytes] = message.arrays[0][: target.size]

        detach(ours, forget)

    def _let_go(self) -> None:
        """Of the user's buffer too, which cannot be resized while we have a view of it."""
        self._unfinished.pop(self.ours, None)  # type: ignore[arg-type]
        self.ours = self._finish = self._target = None


def underway(
    ours: collectives.Request | None,
    finish: Callable[[Any], Outcome | None] | None = None,
    target: Array | None = None,
) -> Request:
    """A receive fills its `target` even if the request is freed, when `finish` is not called."""
    request = Request()
    request._operation = _Operation(ours, finish, target)
    return request


def completed(outcome: Outcome = EMPTY) -> Request:
    request = underway(None)
    request._operation.outcome = outcome  # type: ignore[union-attr]
    return request


Requests = Sequence["Request"]
Statuses = list[Status] | None


@lacking("Start Startall Get_status_any Get_status_all Get_status_some")
class Request:
    """The upper-case methods give flags and indices, and the lower-case ones also the objects."""

    def __init__(self, request: Request | None = None) -> None:
        self._operation: _Operation | None = None if request is None else request._operation

    def wait(self, status: Status | None = None) -> Any:
        operation, self._operation = self._operation, None
        return (EMPTY if operation is None else operation.settle()).into(status)

    def Wait(self, status: Status | None = None) -> bool:
        self.wait(status)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self._is_done() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return self.test(status)[0]

    def Get_status(self, status: Status | None = None) -> bool:
        if is_done := self._is_done():
            Request(self).wait(status)
        return is_done

    get_status = Get_status

    def Cancel(self) -> None:
        """Only a receive that has not been matched can be."""
        self._active().cancel()

    cancel = Cancel

    def Free(self) -> None:
        self._active()
        self.free()

    def free(self) -> None:
        self._operation = None

    @staticmethod
    def waitall(requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _take(requests, range(len(requests)), statuses)

    @staticmethod
    def Waitall(requests: Requests, statuses: Statuses = None) -> bool:
        Request.waitall(requests, statuses)
        return True

    @staticmethod
    def testall(requests: Requests, statuses: Statuses = None) -> tuple[bool, list[Any] | None]:
        if all(request._is_done() for request in requests):
            return True, Request.waitall(requests, statuses)
        return False, None

    @staticmethod
    def Testall(requests: Requests, statuses: Statuses = None) -> bool:
        return Request.testall(requests, statuses)[0]

    @staticmethod
    def waitany(requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        index = _first_done(requests)
        return (
            (UNDEFINED, EMPTY.into(status))
            if index is None
            else (index, requests[index].wait(status))
        )

    @staticmethod
    def Waitany(requests: Requests, status: Status | None = None) -> int:
        return Request.waitany(requests, status)[0]

    @staticmethod
    def testany(requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        for index, request in enumerate(requests):
            if request and request._is_done():
                return index, True, request.wait(status)
        return (UNDEFINED, False, None) if any(requests) else (UNDEFINED, True, EMPTY.into(status))

    @staticmethod
    def Testany(requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return Request.testany(requests, status)[:2]

    @staticmethod
    def waitsome(requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _take_done(requests, statuses, _first_done(requests))

    @staticmethod
    def Waitsome(requests: Requests, statuses: Statuses = None) -> Any:
        return Request.waitsome(requests, statuses)[0]

    @staticmethod
    def testsome(requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _take_done(requests, statuses, None)

    @staticmethod
    def Testsome(requests: Requests, statuses: Statuses = None) -> Any:
        return Request.testsome(requests, statuses)[0]

    def __bool__(self) -> bool:
        return self._operation is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Request) and self._operation is other._operation

    __hash__ = object.__hash__

    def _is_done(self) -> bool:
        return self._operation is None or self._operation.is_done()

    def _active(self) -> _Operation:
        if self._operation is None:
            raise failure(ERR_REQUEST, "The request is null.")
        return self._operation


def _first_done(requests: Requests) -> int | None:
    """Wait for one, if any is active."""
    active = {i: r._operation.ours for i, r in enumerate(requests) if r._operation is not None}
    for index, ours in active.items():
        if ours is None:
            return index
    return list(active)[collectives.wait_any(active.values())] if active else None  # type: ignore[arg-type]


def _take_done(requests: Requests, statuses: Statuses, known: int | None) -> tuple[Any, Any]:
    if not any(requests):
        return None, None
    indices = [i for i, r in enumerate(requests) if r and (i == known or r._is_done())]
    return indices, _take(requests, indices, statuses)


def _take(requests: Requests, indices: Sequence[int], statuses: Statuses) -> list[Any]:
    if statuses is None:
        return [requests[index].wait() for index in indices]
    if len(statuses) < len(indices):
        statuses += [Status() for _ in range(len(indices) - len(statuses))]
    return [requests[index].wait(status) for index, status in zip(indices, statuses, strict=False)]
