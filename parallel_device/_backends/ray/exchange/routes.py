"""Moving arrays among a team.

Each member first sends every other an opening frame, with its note. Small arrays travel in that
frame. Of large ones it has the addresses, if they can be read from there in one copy. Any others
follow in frames of their own.
"""

from __future__ import annotations

import errno
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._backends.ray.exchange import frames
from parallel_device._backends.ray.exchange.peer_memory import address_of, can_be_read
from parallel_device._backends.ray.exchange.switchboard import Peer, broken_link
from parallel_device._backends.ray.exchange.teams import Team
from parallel_device._backends.ray.pickling import between_ranks
from parallel_device._base.arrays import Array, blocks_of
from parallel_device._rank.transport import Combine, Plan, Routes, Seat

INLINE, ADDRESSES, FRAMES = range(3)
_PREFIX = struct.Struct("<2I")  # Which of those, and the length of the note.
_INLINE_BYTES = 64 * 1024
_READ_BYTES = 16 * 1024 * 1024  # A cancellation is noticed between reads.

Round = Mapping[int, tuple[Sequence[Array], Sequence[Array]]]  # To each member, and from it.


class Opening(NamedTuple):
    mode: int
    head: bytes  # The frame up to the arrays or their addresses.


class Routed(NamedTuple):
    """All that a route did, from which it can be done again."""

    sent: dict[int, Opening]
    heard: dict[int, Opening]
    outgoing: Routes
    incoming: Routes


def route(
    seat: Seat, team: Team, outgoing: Routes, plan: Plan, note: Any, combine: Combine
) -> Routed:
    pickled = b"" if note is None else between_ranks.dumps(note)
    sent = {m: _opening(peer, pickled, outgoing.get(m, ())) for m, peer in team.peers.items()}
    if not team.has_opened:
        for member, (mode, head) in sent.items():
            arrays = [array for array in outgoing.get(member, ()) if array.nbytes]
            if mode == ADDRESSES:
                head += np.array(list(map(address_of, arrays)), np.uint64).tobytes()
            team.send(seat, member, head, arrays if mode == INLINE else ())
    team.has_opened = False
    bodies = dict(zip(team.peers, team.receive(seat, lambda b: list(map(bytes, b))), strict=True))
    heard = {member: _opening_in(body) for member, body in bodies.items()}
    notes = [_note_in(opening.head) for opening in heard.values()]
    notes.insert(team.me, note)
    incoming = plan(combine(notes))

    for member, (mode, head) in heard.items():
        targets = [target for target in incoming.get(member, ()) if target.nbytes]
        if mode == INLINE:
            frames.empty_into(bodies[member], targets, len(head))
        elif mode == ADDRESSES:
            addresses = np.frombuffer(bodies[member], np.uint64, offset=len(head)).tolist()
            read(seat, team.peers[member], zip(addresses, targets, strict=True))
            team.send(seat, member, b"")
    own = list(zip(outgoing.get(team.me, ()), incoming.get(team.me, ()), strict=True))
    readers = [member for member, opening in sent.items() if opening.mode == ADDRESSES]
    routed = Routed(sent, heard, outgoing, incoming)
    if any(opening.mode == ADDRESSES for opening in (*sent.values(), *heard.values())):
        _copy(own)
        own.clear()
        team.heeding(readers).receive(seat, len)
    _stream(seat, team, later_rounds(team, routed), own)
    return routed


def later_rounds(team: Team, routed: Routed) -> Iterator[Round]:
    """Yield the rounds after the opening. A pair swaps a frame in each, so neither runs ahead."""
    sent, heard, outgoing, incoming = routed
    rounds = {
        m: itertools.zip_longest(
            frames.into_frames(outgoing[m] if sent[m].mode == FRAMES else (), peer.wire.capacity),
            frames.into_frames(incoming[m] if heard[m].mode == FRAMES else (), peer.wire.capacity),
            fillvalue=(),
        )
        for m, peer in team.peers.items()
        if FRAMES in (sent[m].mode, heard[m].mode)
    }
    while due := {member: pair for member, rest in rounds.items() if (pair := next(rest, None))}:
        yield due


def _opening(peer: Peer, note: bytes, arrays: Sequence[Array]) -> Opening:
    length, nbytes = frames.aligned(_PREFIX.size + len(note)), frames.frame_bytes(arrays)
    if not nbytes or (nbytes <= _INLINE_BYTES and length + nbytes <= peer.wire.capacity):
        mode = INLINE
    elif peer.wire.memory and can_be_read(arrays, nbytes):
        mode = ADDRESSES
    else:
        mode = FRAMES
    return Opening(mode, (_PREFIX.pack(mode, len(note)) + note).ljust(length, b"\0"))


def _opening_in(body: bytes) -> Opening:
    mode, length = _PREFIX.unpack_from(body)
    return Opening(mode, body[: frames.aligned(_PREFIX.size + length)])


def _note_in(head: bytes) -> Any:
    return between_ranks.loads(head[_PREFIX.size :]) if _PREFIX.unpack_from(head)[1] else None


def read(seat: Seat, peer: Peer, pairs: Iterable[tuple[int, Array]]) -> None:
    assert peer.wire.memory is not None
    try:
        for address, target in pairs:
            for block in blocks_of(target, _READ_BYTES):
                seat.waits.check_cancelled()
                peer.wire.memory.read(address, block)
                address += block.nbytes
    except OSError as error:
        if error.errno == errno.EFAULT:  # The peer has given up, and the driver will hear why.
            seat.waits.await_cancellation()
        raise broken_link(peer.rank, str(error)) from None


def _copy(pairs: Iterable[tuple[Array, Array]]) -> None:
    for array, target in pairs:
        target[...] = array


def _stream(
    seat: Seat, team: Team, rounds: Iterator[Round], own: list[tuple[Array, Array]]
) -> None:
    """Swap the rounds' frames. In each, copy a frame's worth of `own` while the peers work."""
    copies: Iterator[tuple[Array, Array]] = iter(own)

    def take(bodies: list[Any]) -> None:
        for body, (_, targets) in zip(bodies, due.values(), strict=True):
            frames.empty_into(body, targets)

    for number, due in enumerate(rounds):
        if not number:
            copies = itertools.chain.from_iterable(
                zip(blocks_of(array, team.capacity), blocks_of(target, team.capacity), strict=True)
                for array, target in own
            )
        for member, (blocks, _) in due.items():
            team.send(seat, member, b"", blocks)
        _copy(itertools.islice(copies, 1))
        team.heeding(due).receive(seat, take)
    _copy(copies)
