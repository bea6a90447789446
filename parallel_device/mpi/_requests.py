"""Requests and statuses: the `Wait` and `Test` families."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from parallel_device import collectives
from parallel_device._base.running import running
from parallel_device._rank.mail import Message
from parallel_device.collectives._requests import detach
from parallel_device.errors import CollectiveCancelledError
from parallel_device.mpi._basic_types import typemap_of
from parallel_device.mpi._buffers import Room, write
from parallel_device.mpi._constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, SUCCESS, UNDEFINED
from parallel_device.mpi._datatypes import PREDEFINED, Datatype
from parallel_device.mpi._errors import failure, lacking, located
from parallel_device.mpi._opaque import Opaque, handle_on, predefine
from parallel_device.mpi._session import session


class Completion(NamedTuple):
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


_EMPTY, _CANCELLED = Completion(), Completion(is_cancelled=True)
_FIELDS = "source", "tag", "error", "count", "cancelled"


@lacking("tomemory")
class Status(Opaque, keyword="status"):
    source, tag, error = ANY_SOURCE, ANY_TAG, SUCCESS
    count = 0  # In bytes.
    cancelled = False

    def Get_source(self) -> int:
        return self.source

    def Get_tag(self) -> int:
        return self.tag

    def Get_error(self) -> int:
        return self.error

    def Get_count(self, datatype: Datatype = PREDEFINED["BYTE"]) -> int:
        size = typemap_of(datatype).size
        return 0 if not size else UNDEFINED if self.count % size else self.count // size

    def Get_elements(self, datatype: Datatype) -> int:
        elements = typemap_of(datatype).elements_in(self.count)
        return UNDEFINED if elements is None else elements

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_source(self, source: int) -> None:
        self.source = source

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Set_error(self, error: int) -> None:
        self.error = error

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = typemap_of(datatype).bytes_of(count)

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return all(getattr(self, name) == getattr(other, name, None) for name in _FIELDS)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin._adopt(self)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return handle_on, (type(self), None), vars(self)

    def _adopt(self, other: Status) -> None:
        """Copy the fields, since a status is a value and no handle."""
        vars(self).update({name: getattr(other, name) for name in _FIELDS})


class _Operation:
    """A call behind a request. It has `ours` until that is settled, and then an outcome."""

    outcome = _EMPTY

    def __init__(
        self,
        ours: collectives.Request | None = None,
        finish: Any = None,
        target: Room | None = None,
        is_receive: bool = False,
    ) -> None:
        self.ours, self._finish, self._target, self._is_receive = ours, finish, target, is_receive
        if ours is not None:
            self._unfinished = session().receives if is_receive else session().other_requests
            self._unfinished[ours] = finish

    def is_done(self) -> bool:
        return (ours := self.ours) is None or _for_this_thread(ours).done()

    def settle(self) -> Completion:
        if (ours := self.ours) is not None:
            try:
                value, finish = _for_this_thread(ours).result(), self._finish
            except CollectiveCancelledError:
                if not self._is_receive:
                    raise
                return _CANCELLED  # Another thread has done that.
            self._let_go()
            self.outcome = (finish and finish(value)) or _EMPTY
        return self.outcome

    def cancel(self) -> None:
        if self._is_receive and (ours := self.ours) is not None and _for_this_thread(ours).cancel():
            self.outcome = _CANCELLED
            self._let_go()

    def __del__(self) -> None:
        """Let the call go on without its requests, and leave nothing behind when it ends."""
        if (ours := self.ours) is None:
            return
        target, unfinished = self._target, self._unfinished

        def forget(message: Message | None) -> None:
            unfinished.pop(ours, None)
            if message is not None and target is not None:
                write(message.arrays[0][: target.size], target)

        detach(ours, forget)

    def _let_go(self) -> None:
        """Drop the call and the user's buffer, which cannot be resized while we view it."""
        self._unfinished.pop(self.ours, None)  # type: ignore[arg-type]
        self.ours = self._finish = self._target = None


def _for_this_thread(ours: Any) -> collectives.Request:
    """Give the calling thread a context, in case this is its first call of MPI."""
    if running.context is None:
        session().context.waits.check_cancelled()
    return ours  # type: ignore[no-any-return]


_SENT = _Operation()  # Every send that was over at once shares it, as in MPICH.


class _Persistent:
    """A call that can be started many times. It has an `operation` while it is active."""

    operation: _Operation | None = None

    def __init__(self, start: Callable[[], Request]) -> None:
        self.start = start


def wrap_request(
    ours: collectives.Request | None,
    finish: Callable[[Any], Completion | None] | None = None,
    target: Room | None = None,
    kind: type[Request] | None = None,
    is_receive: bool = False,
) -> Request:
    """Wrap one of our requests as MPI's. Waiting for it calls `finish` with the result.

    If it is freed instead, a receive still fills its `target`.
    """
    request = object.__new__(kind or Request)
    request._target = _SENT if ours is None else _Operation(ours, finish, target, is_receive)
    return request


def completed_request(outcome: Completion = _EMPTY, kind: type[Request] | None = None) -> Request:
    operation = _Operation()
    operation.outcome = outcome
    return handle_on(kind or Request, operation)


def persistent_request(start: Callable[[], Request]) -> Prequest:
    return handle_on(Prequest, _Persistent(start))


Requests = Sequence["Request"]
Statuses = list[Status] | None


@lacking(
    "Get_status_any Get_status_all Get_status_some get_status_any get_status_all get_status_some"
)
class Request(Opaque, keyword="request"):
    """A call under way. Upper-case methods give flags or indices, and lower-case add objects.

    None calls another through `self`, since a subclass may define either by way of the other.
    """

    _target: _Operation | _Persistent | None

    def wait(self, status: Status | None = None) -> Any:
        target: Any = self._target
        operation = target.operation if (is_persistent := type(target) is _Persistent) else target
        try:
            outcome = _EMPTY if operation is None else operation.settle()
        finally:  # It stays active until now, so that another thread can cancel it.
            if is_persistent:
                target.operation = None
            else:
                self._target = None
        return outcome.value if status is None else outcome.into(status)

    def Wait(self, status: Status | None = None) -> bool:
        Request.wait(self, status)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, Request.wait(self, status)) if self._is_done() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return Request.test(self, status)[0]

    def Get_status(self, status: Status | None = None) -> bool:
        if is_done := self._is_done():
            handle_on(Request, self._operation).wait(status)
        return is_done

    get_status = Get_status

    def Cancel(self) -> None:
        """Cancel a receive that has not been matched. Any other call goes on."""
        self._check_not_null()
        if operation := self._operation:
            operation.cancel()

    cancel = Cancel

    def Free(self) -> None:
        self._check_not_null()
        self._target = None

    @staticmethod
    def waitall(requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _take(requests, range(len(requests)), statuses)

    @staticmethod
    def Waitall(requests: Requests, statuses: Statuses = None) -> bool:
        _take(requests, range(len(requests)), statuses)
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
        if (index := _first_done(requests)) is None:
            return UNDEFINED, _EMPTY.into(status)
        return index, Request.wait(requests[index], status)

    @staticmethod
    def Waitany(requests: Requests, status: Status | None = None) -> int:
        return Request.waitany(requests, status)[0]

    @staticmethod
    def testany(requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        for index, request in enumerate(requests):
            if request._operation and request._is_done():
                return index, True, Request.wait(request, status)
        if any(request._operation for request in requests):
            return UNDEFINED, False, None
        return UNDEFINED, True, _EMPTY.into(status)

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

    __hash__ = object.__hash__

    @property
    def _operation(self) -> _Operation | None:
        """The call behind it, or None if it is null or inactive."""
        target = self._target
        return target.operation if isinstance(target, _Persistent) else target

    def _is_done(self) -> bool:
        operation = self._operation
        return operation is None or operation.is_done()

    def _check_not_null(self) -> None:
        if self._target is None:
            raise failure(ERR_REQUEST, "The request is null.")


@lacking("Pready Pready_range Pready_list Parrived")
class Prequest(Request):
    def Start(self) -> None:
        if not isinstance(target := self._target, _Persistent) or target.operation:
            raise failure(ERR_REQUEST, "Only an inactive persistent request can be started.")
        target.operation = target.start()._operation

    @staticmethod
    def Startall(requests: Sequence[Prequest]) -> None:
        for request in requests:
            Prequest.Start(request)


@lacking("Start Complete complete")
class Grequest(Request):
    """No call makes one, but a program can name the class."""


REQUEST_NULL = predefine("REQUEST_NULL", Request)


def _first_done(requests: Requests) -> int | None:
    """Wait until an active request is done, and return its index. None if none is active."""
    active = {i: found.ours for i, r in enumerate(requests) if (found := r._operation)}
    for index, ours in active.items():
        if ours is None:
            return index
    if not active:
        return None
    return list(active)[collectives.wait_any(list(map(_for_this_thread, active.values())))]


def _take_done(requests: Requests, statuses: Statuses, known: int | None) -> tuple[Any, Any]:
    if not any(request._operation for request in requests):
        return None, None
    indices = [i for i, r in enumerate(requests) if r._operation and (i == known or r._is_done())]
    return indices, _take(requests, indices, statuses)


def _take(requests: Requests, indices: Sequence[int], statuses: Statuses) -> list[Any]:
    if statuses is None:
        return [Request.wait(requests[index]) for index in indices]
    if len(statuses) < len(indices):
        more = [Status() for _ in range(len(indices) - len(statuses))]
        statuses += more if isinstance(statuses, list) else tuple(more)
    return [Request.wait(requests[i], status) for i, status in zip(indices, statuses, strict=False)]
