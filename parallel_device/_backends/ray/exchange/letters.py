"""Messages between workers.

A small message travels inside its letter. Another follows in fragments, or is read straight from
the sender, which then gets a receipt. The receiving worker takes it without asking its rank.
"""

import collections
import functools
import itertools
import marshal
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parallel_device._backends.ray.exchange import frames
from parallel_device._backends.ray.exchange.peer_memory import address_of, can_be_read
from parallel_device._backends.ray.exchange.switchboard import (
    FRAGMENT,
    LETTER,
    NOTICE,
    RECEIPT,
    REFUSAL,
    Peer,
    Switchboard,
    broken_link,
)
from parallel_device._backends.ray.exchange.wires.shared_memory import SharedWire
from parallel_device._backends.ray.exchange.wires.wire import Wire
from parallel_device._backends.ray.pickling import between_ranks
from parallel_device._base import nests
from parallel_device._base.arrays import Array
from parallel_device._rank.cancels import NoticeKind
from parallel_device._rank.mail import Mail, Message, Unfinished
from parallel_device._rank.news import Channel, Notice
from parallel_device._rank.waits import Waits
from parallel_device.errors import ParallelDeviceError, ResourceExhaustedError, UnavailableError

_INLINE_BYTES = 16 * 1024
# In shared memory, so that the receiver copies one out while the sender copies the next in.
_FRAGMENT_BYTES = 128 * 1024
_LENT_AT_ONCE_BYTES = 2 * 1024 * 1024
_to_bytes = np.ndarray.tobytes
_CODES = {np.dtype(code): code for code in "?bBhHiIlLefdgFDG"}
_channel = functools.lru_cache(maxsize=4096)(Channel)


class Letters:
    def __init__(self, rank: int, board: Switchboard) -> None:
        self.mail = Mail()
        self._rank, self._board = rank, board
        board.on_record = self._on_record
        self._numbers = itertools.count(1)
        # By number: whom to tell of the receipt, and the arrays that must live until then.
        self._unreceipted: dict[int, tuple[Callable[[float], None], list[Array]]] = {}
        self.owed: set[int] = set()  # Those receipts that come whatever the receiving rank does.
        self._filling: dict[Peer, tuple[Message, collections.deque[list[Array]], int]] = {}

    def post(self, waits: Waits, message: Message, is_awaited: bool) -> Unfinished | None:
        board, arrays, nbytes = self._board, message.arrays, message.nbytes
        _, to, tag, space = message.channel
        peer, on_receipt = board.peers[to], message.on_receipt
        wire, loan, number = peer.wire, None, 0
        contents: list[Any] | None = None
        if nbytes <= _INLINE_BYTES:
            contents = list(map(_to_bytes, arrays))
        else:
            may_borrow = is_awaited or message.is_lent
            arrays = arrays if may_borrow else [array.copy() for array in arrays]
            if wire.memory and can_be_read(arrays, nbytes):
                contents = list(map(address_of, arrays))
            # Lent arrays are put in the wire now, as if awaited, unless that might take long.
            is_awaited |= message.is_lent and nbytes <= _LENT_AT_ONCE_BYTES and not on_receipt
            if may_borrow and (contents or not is_awaited):
                on_receipt = on_receipt or functools.partial(waits.finish, loan := Unfinished(None))
            elif contents:
                on_receipt = on_receipt or _ignore
        if on_receipt is not None:
            self._unreceipted[number := next(self._numbers)] = on_receipt, arrays
            if message.on_receipt is None:
                self.owed.add(number)
        about = tag, space, _describe(message), nbytes, message.on_receipt is not None
        with board.baton:
            peer.put(LETTER, number, marshal.dumps((*about, contents)))
            if contents is None:
                for blocks in _fragments(arrays, wire):
                    wire.put(FRAGMENT, 0, b"", blocks)
            if is_urgent := number or (nbytes > _INLINE_BYTES and not is_awaited):
                wire.is_urgent = True
        if is_urgent and not is_awaited:
            board.leave_to_courier()
        elif wire.backlog:
            board.wait(waits, lambda: board.look() is None or not wire.backlog)
        if board.error is not None or wire.fault:
            board.check(waits)
        return loan

    def notify(self, to: int, notice: Notice) -> None:
        if to == self._rank:
            return self.mail.hear(notice, self.notify)
        with self._board.baton:
            (peer := self._board.peers[to]).put(NOTICE, 0, marshal.dumps(tuple(notice)))
            peer.wire.is_urgent = True
        self._board.leave_to_courier()

    def _on_record(self, peer: Peer, key: int, number: int, body: Any) -> None:
        if key == RECEIPT:
            self._unreceipted[number][0](0)
            del self._unreceipted[number]
            self.owed.discard(number)
        elif key == NOTICE:
            if (notice := Notice(*marshal.loads(body))).kind == NoticeKind.PASSED:
                peer.note_end(notice.key)
            self.mail.hear(notice, self.notify)
        elif key == REFUSAL:
            self._board.fail(pickle.loads(body))
        elif self._board.error is None:
            try:
                if key == LETTER:
                    self._open(peer, number, body)
                else:
                    self._fill(peer, body)
            except Exception as error:
                self._refuse(peer, error)
        elif key == LETTER and number:  # Its sender would wait for a receipt.
            self._refuse(peer, self._board.error)

    def _open(self, peer: Peer, number: int, letter: Any) -> None:
        tag, space, about, nbytes, is_synchronous, contents = marshal.loads(letter)
        if type(about) is bytes:
            structure, specs = between_ranks.loads(about)
        else:
            structure, specs = None if about[0] else nests.LEAF, (about[1:],)
        message = Message(_channel(peer.rank, self._rank, tag, space), structure, [], nbytes)
        if is_synchronous:
            message.on_receipt = lambda time: self._acknowledge(peer, number)
        if nbytes <= _INLINE_BYTES:
            for (shape, dtype), data in zip(specs, contents, strict=True):
                message.arrays.append(np.ndarray(shape, dtype, data).copy())
            self.mail.deliver(message)
            return
        message.is_whole = False
        self.mail.deliver(message)
        message.make_room(specs)
        if contents is None:
            targets = _fragments(message.arrays, peer.wire)
            self._filling[peer] = message, collections.deque(targets), number
            return
        assert peer.wire.memory is not None
        for address, array in zip(contents, message.arrays, strict=True):
            peer.wire.memory.read(address, array)
        self._complete(peer, message, number)

    def _fill(self, peer: Peer, fragment: Any) -> None:
        message, targets, number = self._filling[peer]
        frames.empty_into(fragment, targets.popleft())
        if not targets:
            del self._filling[peer]
            self._complete(peer, message, number)

    def _complete(self, peer: Peer, message: Message, number: int) -> None:
        if number and message.on_receipt is None:
            self._acknowledge(peer, number)
        self.mail.complete(message)

    def _acknowledge(self, peer: Peer, number: int) -> None:
        with self._board.baton:
            peer.put(RECEIPT, number, b"")
            if peer.wire.backlog:
                self._board.leave_to_courier()

    def _refuse(self, peer: Peer, error: Exception) -> None:
        """Fail the step on both ends of the wire, since either rank may have finished."""
        if isinstance(error, OSError):
            error = broken_link(peer.rank, str(error))
        elif not isinstance(error, ParallelDeviceError):
            kind = ResourceExhaustedError if isinstance(error, MemoryError) else UnavailableError
            error = kind(
                f"Rank {self._rank} could not take a message of rank {peer.rank}: {error!r}"
            )
        self._board.fail(error)
        peer.put(REFUSAL, 0, pickle.dumps(error))
        peer.wire.is_urgent = True
        self._board.leave_to_courier()


def _ignore(time: float) -> None:
    """Hear a receipt that serves only to free our copy."""


def _fragments(arrays: list[Array], wire: Wire) -> Iterator[list[Array]]:
    most = _FRAGMENT_BYTES if isinstance(wire, SharedWire) else wire.capacity
    return frames.into_frames(arrays, min(most, wire.capacity))


def _describe(message: Message) -> Any:
    """Describe a message's arrays. One numeric array needs no pickle, which is slow."""
    structure, arrays = message.structure, message.arrays
    if (structure is None or structure is nests.LEAF) and (code := _CODES.get(arrays[0].dtype)):
        return structure is None, arrays[0].shape, code
    specs = [(array.shape, array.dtype) for array in arrays]
    return between_ranks.dumps((between_ranks.dumps(structure), specs))
