"""Point-to-point calls. Every message is bytes, so a buffer can receive a pickle."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from parallel_device import collectives
from parallel_device._base import nests
from parallel_device._base.arrays import Array
from parallel_device._rank import mail
from parallel_device.collectives._messages import channel_to, post, receive_into
from parallel_device.mpi import _buffers
from parallel_device.mpi._constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, ERR_TAG, PROC_NULL
from parallel_device.mpi._errors import failure
from parallel_device.mpi._handle import Handle, member
from parallel_device.mpi._requests import Outcome, Request, Status, completed, underway
from parallel_device.mpi._session import Place, Session, session

LARGEST_TAG = 2**31 - 1
# MPI programs count on large sends being held up by a slow receiver, and would overfill its mail.
_PACED_FROM_BYTES = 1024 * 1024
_FROM_NOBODY = Outcome(source=PROC_NULL)
_STANDARD, _SYNCHRONOUS, _BUFFERED = range(3)


class PointToPoint(Handle):
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(_bytes, buf, dest, tag, _STANDARD, True)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(_bytes, buf, dest, tag, _SYNCHRONOUS, True)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(_bytes, buf, dest, tag, _BUFFERED, True)

    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(_bytes, buf, dest, tag, _STANDARD, True)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(_bytes, buf, dest, tag, _STANDARD, False))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(_bytes, buf, dest, tag, _SYNCHRONOUS, False))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(_bytes, buf, dest, tag, _BUFFERED, False))

    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(_bytes, buf, dest, tag, _STANDARD, False))

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(Session.dumps, obj, dest, tag, _STANDARD, True)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(Session.dumps, obj, dest, tag, _SYNCHRONOUS, True)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(Session.dumps, obj, dest, tag, _BUFFERED, True)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(Session.dumps, obj, dest, tag, _STANDARD, False))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(Session.dumps, obj, dest, tag, _SYNCHRONOUS, False))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return underway(self._send(Session.dumps, obj, dest, tag, _BUFFERED, False))

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        if source == PROC_NULL:
            _FROM_NOBODY.into(status)
            return
        target = _room_in(buf)
        data, envelope = self._receive(target, source, tag, True)
        _buffers.land(data, target, envelope[0])
        if status is not None:
            Outcome(None, *envelope).into(status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if source == PROC_NULL:
            return completed(_FROM_NOBODY)
        target = _room_in(buf)
        ours = self._receive(target, source, tag, False)
        return underway(ours, functools.partial(_landed, target), target)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """An object of any size can be received, so `buf` is not needed."""
        if source == PROC_NULL:
            return _FROM_NOBODY.into(status)
        return _loaded(self._receive(None, source, tag, True)).into(status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if source == PROC_NULL:
            return completed(_FROM_NOBODY)
        return underway(self._receive(None, source, tag, False), _loaded)

    def Sendrecv(
        self, sendbuf: Any, dest: int, sendtag: int = 0, recvbuf: Any = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        request = self.Irecv(recvbuf, source, recvtag)
        self._send(_bytes, sendbuf, dest, sendtag, _BUFFERED, True)
        request.wait(status)

    def Sendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        self._send(_bytes, buf, dest, sendtag, _BUFFERED, True)
        self.Recv(buf, source, recvtag, status)

    def sendrecv(
        self, sendobj: Any, dest: int, sendtag: int = 0, recvbuf: Any = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> Any:  # fmt: skip
        self._send(Session.dumps, sendobj, dest, sendtag, _BUFFERED, True)
        return self.recv(recvbuf, source, recvtag, status)

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, True) is not None

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, False) is not None

    probe, iprobe = Probe, Iprobe

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return self._claim(self._probe(source, tag, status, True))

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return self._claim(self._probe(source, tag, status, False))

    mprobe, improbe = Mprobe, Improbe

    def _send(
        self,
        encode: Callable[[Session, Any], Array],
        what: Any,
        dest: int,
        tag: int,
        mode: int,
        wait: bool,
    ) -> collectives.Request | None:
        own, place = self._open()
        if dest == PROC_NULL:
            return None
        context, data = own.context, encode(own, what)
        channel = channel_to(context, member(place, dest, "dest"), _tag(tag), place.group)
        message = mail.Message(channel, nests.LEAF, [data], data.size)
        message.is_lent = True
        is_synchronous = mode == _SYNCHRONOUS or (
            mode == _STANDARD and (own.sends_are_synchronous or _is_far_ahead(own, message))
        )
        if context.on_point:
            context.on_point()
        return post(context, message, is_synchronous, wait, is_request_optional=True)

    def _receive(self, target: Array | None, source: int, tag: int, wait: bool) -> Any:
        own, place = self._open()
        sender, wanted = _envelope(place, source, tag)
        return receive_into(own.context, target, sender, wanted, True, place.group, wait)

    def _probe(self, source: int, tag: int, status: Status | None, block: bool) -> Outcome | None:
        place, found = self._place, _FROM_NOBODY
        if source != PROC_NULL:
            sender, wanted = _envelope(place, source, tag)
            if not (seen := collectives.probe(sender, tag=wanted, block=block, group=place.group)):
                return None
            found = Outcome(None, *seen)
        found.into(status)
        return found

    def _claim(self, found: Outcome | None) -> Message | None:
        if found is None:
            return None
        is_real = found.source != PROC_NULL
        return Message(
            self._receive(None, found.source, found.tag, False) if is_real else PROC_NULL
        )


class Message:
    """What a matched probe has taken out of the mail."""

    def __init__(self, ours: Any = None) -> None:
        self._ours = ours

    @staticmethod
    def Probe(comm: PointToPoint, *args: Any, **kwargs: Any) -> Any:
        return comm.Mprobe(*args, **kwargs)

    @staticmethod
    def Iprobe(comm: PointToPoint, *args: Any, **kwargs: Any) -> Any:
        return comm.Improbe(*args, **kwargs)

    probe, iprobe = Probe, Iprobe

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self.Irecv(buf).wait(status)

    def Irecv(self, buf: Any) -> Request:
        target = _room_in(buf)
        return self._take(functools.partial(_landed, target), target)

    def recv(self, status: Status | None = None) -> Any:
        return self.irecv().wait(status)

    def irecv(self) -> Request:
        return self._take(_loaded)

    def __bool__(self) -> bool:
        return self._ours is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and self._ours == other._ours

    def _take(self, finish: Callable[[Any], Outcome], target: Array | None = None) -> Request:
        if (ours := self._ours) is None:
            raise failure(ERR_REQUEST, "The message is null.")
        self._ours = ours if self is MESSAGE_NO_PROC else None
        return completed(_FROM_NOBODY) if ours == PROC_NULL else underway(ours, finish, target)


MESSAGE_NULL, MESSAGE_NO_PROC = Message(), Message(PROC_NULL)


def _bytes(own: Session, spec: Any) -> Array:
    return _buffers.one(spec, False)[0]


def _room_in(spec: Any) -> Array:
    return _buffers.one(spec, True, may_overstate=True)[0]


def _landed(target: Array, received: tuple[Array, collectives.Status]) -> Outcome:
    _buffers.land(received[0], target, received[1].source)
    return Outcome(None, *received[1])


def _loaded(received: tuple[Array, collectives.Status]) -> Outcome:
    data, envelope = received
    return Outcome(session().loads(data) if envelope.nbytes else None, *envelope)


def _envelope(place: Place, source: int, tag: int) -> tuple[Any, Any]:
    sender = collectives.ANY if source == ANY_SOURCE else member(place, source, "source")
    return sender, collectives.ANY if tag == ANY_TAG else _tag(tag)


def _tag(tag: Any) -> int:
    if not 0 <= (index := operator.index(tag)) <= LARGEST_TAG:
        raise failure(ERR_TAG, f"A tag must be from 0 to {LARGEST_TAG}, but got {index}.")
    return index


def _is_far_ahead(own: Session, message: mail.Message) -> bool:
    """Whether this sender may have used up its share of the receiver's mail."""
    if message.nbytes < _PACED_FROM_BYTES:
        return False
    to, share = message.channel.to, mail.MOST_UNRECEIVED_BYTES // (2 * own.context.layout.size)
    is_due = own.unpaced_bytes[to] > share
    own.unpaced_bytes[to] = 0 if is_due else own.unpaced_bytes[to] + message.nbytes
    return is_due
