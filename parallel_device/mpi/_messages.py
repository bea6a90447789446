"""Point-to-point calls. Every message is bytes, so a buffer can receive a pickle."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

from parallel_device import collectives
from parallel_device._base import nests
from parallel_device._base.arrays import Array
from parallel_device._base.running import running
from parallel_device._rank import mail
from parallel_device._rank.news import Channel
from parallel_device.collectives._messages import post, receive_into
from parallel_device.mpi import _buffers
from parallel_device.mpi._constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, ERR_TAG, PROC_NULL
from parallel_device.mpi._errors import failure
from parallel_device.mpi._handle import CommHandle, check_rank
from parallel_device.mpi._opaque import Opaque, handle_on, predefine
from parallel_device.mpi._pickling import Pickle
from parallel_device.mpi._requests import (
    Completion,
    Prequest,
    Request,
    Status,
    completed_request,
    persistent_request,
    wrap_request,
)
from parallel_device.mpi._session import Place, Session, session
from parallel_device.mpi._typemaps import Scattered

LARGEST_TAG = 2**31 - 1
# MPI programs count on large sends being held up by a slow receiver, and would overfill its mail.
_PACED_FROM_BYTES = 1024 * 1024
_FROM_NOBODY = Completion(source=PROC_NULL)
_STANDARD, _SYNCHRONOUS, _BUFFERED = range(3)
_new = tuple.__new__  # A named tuple's own constructor is written in Python.

Received = tuple[Array, collectives.Status]


class _Claimed:
    def __init__(self, received: Received, pickle: Pickle) -> None:
        self.received, self.pickle = received, pickle


class Message(Opaque, keyword="message"):
    """What a matched probe has taken out of the mail."""

    _target: _Claimed | int | None  # The number is `PROC_NULL`.
    _request_kind = Request

    @classmethod
    def Probe(cls, comm: PointToPoint, *args: Any, **kwargs: Any) -> Any:
        return handle_on(cls, comm.Mprobe(*args, **kwargs)._target)

    @classmethod
    def Iprobe(cls, comm: PointToPoint, *args: Any, **kwargs: Any) -> Any:
        found = comm.Improbe(*args, **kwargs)
        return found and handle_on(cls, found._target)

    probe, iprobe = Probe, Iprobe

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        Message.Irecv(self, buf).wait(status)

    def Irecv(self, buf: Any) -> Request:
        target = _buffers.one(None if self._target == PROC_NULL else buf, True, True)[0]
        return completed_request(self._take(lambda claimed: _land_buffer(target, claimed.received)))

    def recv(self, status: Status | None = None) -> Any:
        return Message.irecv(self).wait(status)

    def irecv(self) -> Request:
        outcome = self._take(lambda claimed: _load_object(claimed.pickle, claimed.received))
        return completed_request(outcome, self._request_kind)

    def _take(self, finish: Callable[[_Claimed], Completion]) -> Completion:
        if (target := self._target) is None:
            raise failure(ERR_REQUEST, "The message is null.")
        Message.free(self)
        return finish(target) if isinstance(target, _Claimed) else _FROM_NOBODY


MESSAGE_NULL = predefine("MESSAGE_NULL", Message)
MESSAGE_NO_PROC = predefine("MESSAGE_NO_PROC", Message, PROC_NULL)


class PointToPoint(CommHandle):
    _request_kind = Request  # Of the calls on objects.
    _message_kind = Message

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(None, buf, dest, tag, _STANDARD, True)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(None, buf, dest, tag, _SYNCHRONOUS, True)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(None, buf, dest, tag, _BUFFERED, True)

    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(None, buf, dest, tag, _STANDARD, True)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._send(None, buf, dest, tag, _STANDARD, False))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._send(None, buf, dest, tag, _SYNCHRONOUS, False))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._send(None, buf, dest, tag, _BUFFERED, False))

    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._send(None, buf, dest, tag, _STANDARD, False))

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(self._pickle, obj, dest, tag, _STANDARD, True)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(self._pickle, obj, dest, tag, _SYNCHRONOUS, True)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(self._pickle, obj, dest, tag, _BUFFERED, True)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        ours = self._send(self._pickle, obj, dest, tag, _STANDARD, False)
        return wrap_request(ours, kind=self._request_kind)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        ours = self._send(self._pickle, obj, dest, tag, _SYNCHRONOUS, False)
        return wrap_request(ours, kind=self._request_kind)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        ours = self._send(self._pickle, obj, dest, tag, _BUFFERED, False)
        return wrap_request(ours, kind=self._request_kind)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        if source == PROC_NULL:
            _FROM_NOBODY.into(status)
            return
        target = _buffers.one(buf, True, True)[0]
        if status is None and source != ANY_SOURCE:  # Nothing needs the envelope.
            _buffers.land(self._receive(target, source, tag, True, False), target, source)
            return
        data, envelope = self._receive(target, source, tag, True)
        _buffers.land(data, target, envelope[0])
        if status is not None:
            Completion(None, *envelope).into(status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if source == PROC_NULL:
            return completed_request(_FROM_NOBODY)
        target = _buffers.one(buf, True, True)[0]
        ours = self._receive(target, source, tag, False)
        return wrap_request(ours, functools.partial(_land_buffer, target), target, is_receive=True)

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persist(PointToPoint.Isend, buf, dest, tag)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persist(PointToPoint.Issend, buf, dest, tag)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persist(PointToPoint.Ibsend, buf, dest, tag)

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persist(PointToPoint.Irsend, buf, dest, tag)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._persist(PointToPoint.Irecv, buf, source, tag)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """Receive an object of any size. `buf` is ignored."""
        if source == PROC_NULL:
            return _FROM_NOBODY.into(status)
        if status is None:
            data = self._receive(None, source, tag, True, False)
            return self._pickle._decode(session(), data) if data.size else None
        return _load_object(self._pickle, self._receive(None, source, tag, True)).into(status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if source == PROC_NULL:
            return completed_request(_FROM_NOBODY)
        ours = self._receive(None, source, tag, False)
        return wrap_request(ours, functools.partial(_load_object, self._pickle), is_receive=True)

    def Sendrecv(
        self, sendbuf: Any, dest: int, sendtag: int = 0, recvbuf: Any = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        request = PointToPoint.Irecv(self, recvbuf, source, recvtag)
        try:
            self._send(None, sendbuf, dest, sendtag, _BUFFERED, True)
        except Exception:
            request.Cancel()  # Or it would take a message that is meant for a later call.
            raise
        request.wait(status)

    def Sendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        self._send(None, buf, dest, sendtag, _BUFFERED, True)
        PointToPoint.Recv(self, buf, source, recvtag, status)

    def sendrecv(
        self, sendobj: Any, dest: int, sendtag: int = 0, recvbuf: Any = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> Any:  # fmt: skip
        self._send(self._pickle, sendobj, dest, sendtag, _BUFFERED, True)
        return PointToPoint.recv(self, recvbuf, source, recvtag, status)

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
        return self._claim(source, tag, status, True)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return self._claim(source, tag, status, False)

    mprobe, improbe = Mprobe, Improbe

    def _send(
        self, pickle: Pickle | None, what: Any, dest: int, tag: int, mode: int, wait: bool
    ) -> collectives.Request | None:
        """Send an object if there is a `pickle`, and otherwise a buffer.

        A small message's cost is in its calls, so this and `_receive` make none for usual values.
        """
        own, place = self._open()
        if dest == PROC_NULL:
            return None
        data = _buffers.one(what, False)[0] if pickle is None else pickle._encode(own, what)
        if type(dest) is not int or not 0 <= dest < place.size:
            dest = check_rank(place, dest, "dest")
        if type(tag) is not int or not 0 <= tag <= LARGEST_TAG:
            tag = _tag(tag)
        context, group, nbytes = running.context, place.group, data.size
        channel = _new(Channel, (context.rank, group.ranks[dest], tag, group.space))
        message = mail.Message(channel, nests.LEAF, [data], nbytes)
        message.is_lent = True
        is_synchronous = mode == _SYNCHRONOUS or (
            mode == _STANDARD
            and (
                own.sends_are_synchronous
                or (nbytes >= _PACED_FROM_BYTES and _is_far_ahead(own, message))
            )
        )
        if context.on_point:
            context.on_point()
        return post(context, message, is_synchronous, wait, is_request_optional=True)

    def _receive(
        self, target: Any, source: int, tag: int, wait: bool, with_envelope: bool = True
    ) -> Any:
        place = self._open()[1]
        if type(source) is type(tag) is int and 0 <= source < place.size and tag <= LARGEST_TAG:
            wanted = tag if tag >= 0 else collectives.ANY if tag == ANY_TAG else _tag(tag)
        else:
            source, wanted = _envelope(place, source, tag)
        into = None if type(target) is Scattered else target
        return receive_into(running.context, into, source, wanted, with_envelope, place.group, wait)

    def _probe(
        self, source: int, tag: int, status: Status | None, block: bool
    ) -> Completion | None:
        place, found = self._place, _FROM_NOBODY
        if source != PROC_NULL:
            sender, wanted = _envelope(place, source, tag)
            if not (seen := collectives.probe(sender, tag=wanted, block=block, group=place.group)):
                return None
            found = Completion(None, *seen)
        found.into(status)
        return found

    def _claim(self, source: int, tag: int, status: Status | None, block: bool) -> Message | None:
        """Take a message out of the mail in one move, since another thread may want it too."""
        if source == PROC_NULL:
            _FROM_NOBODY.into(status)
            return handle_on(self._message_kind, PROC_NULL)
        if not block and self._probe(source, tag, None, False) is None:
            return None
        ours = self._receive(None, source, tag, False)
        if not block and ours.cancel():
            return None
        received = ours.result()
        Completion(None, *received[1]).into(status)
        return handle_on(self._message_kind, _Claimed(received, self._pickle))

    def _persist(self, start: Callable[..., Request], buf: Any, peer: int, tag: int) -> Prequest:
        """Check a call and make it persistent, on copies of handles that the user may free."""
        place, is_receive = self._place, start is PointToPoint.Irecv
        if peer != PROC_NULL and is_receive:
            _buffers.one(buf, True, True), _envelope(place, peer, tag)
        elif peer != PROC_NULL:
            _buffers.one(buf, False), check_rank(place, peer, "dest"), _tag(tag)
        if isinstance(buf, list | tuple):
            buf = [copy.copy(item) if isinstance(item, Opaque) else item for item in buf]
        return persistent_request(functools.partial(start, copy.copy(self), buf, peer, tag))


def _land_buffer(target: _buffers.Room, received: Received) -> Completion:
    _buffers.land(received[0], target, received[1].source)
    return _new(Completion, (None, *received[1], False))


def _load_object(pickle: Pickle, received: Received) -> Completion:
    data, envelope = received
    value = pickle._decode(session(), data) if envelope.nbytes else None
    return _new(Completion, (value, *envelope, False))


def _envelope(place: Place, source: int, tag: int) -> tuple[Any, Any]:
    sender = collectives.ANY if source == ANY_SOURCE else check_rank(place, source, "source")
    return sender, collectives.ANY if tag == ANY_TAG else _tag(tag)


def _tag(tag: Any) -> int:
    if not 0 <= (index := operator.index(tag)) <= LARGEST_TAG:
        raise failure(ERR_TAG, f"A tag must be from 0 to {LARGEST_TAG}, but got {index}.")
    return index


def _is_far_ahead(own: Session, message: mail.Message) -> bool:
    """Whether this sender may have used up its share of the receiver's mail."""
    to, share = message.channel.to, mail.MOST_UNRECEIVED_BYTES // (2 * own.context.layout.size)
    is_due = own.unpaced_bytes[to] > share
    own.unpaced_bytes[to] = 0 if is_due else own.unpaced_bytes[to] + message.nbytes
    return is_due
