"""Reductions among a team, a frame at a time.

A frame is folded while it is in the cache. So an all-reduce of two ranks passes over memory only
three times: it reads each input, and writes the result.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._backends.ray.exchange.peer_memory import WORTH_READING_BYTES, address_of
from parallel_device._backends.ray.exchange.routes import read, route
from parallel_device._backends.ray.exchange.teams import Team, Teams
from parallel_device._backends.ray.exchange.wires.shared_memory import SharedWire
from parallel_device._base.arrays import Array, cut, even_lengths
from parallel_device._base.flat import Flat
from parallel_device._rank.transport import Reducer, Routes, Seat

# If a rank would send no more than this in all, it sends everyone its whole buffer, in one round.
_ONE_ROUND_BYTES = 16 * 1024
_ONE_SHARED_ROUND_BYTES = 1024 * 1024
_ADDRESS = struct.Struct("Q")


def all_reduce(seat: Seat, teams: Teams, flat: Flat, result: Array, reducer: Reducer) -> None:
    whole, local, leaders, _ = teams
    if teams.is_flat:
        _all_reduce(seat, whole, flat, result, reducer)
        return
    subtotal = np.empty(flat.size if leaders else 0, reducer.accumulator)
    fold(seat, local, [flat, *[flat[:0]] * len(local.peers)], subtotal, reducer, partial=True)
    if leaders:
        _all_reduce(seat, leaders, subtotal, result, reducer)
        _move(seat, local, dict.fromkeys(local.peers, (result,)), {})
    else:
        _move(seat, local, {}, {0: [result]})


def takes_one_round(team: Team, flat: Flat) -> bool:
    if team.peers and _is_worth_reading(team, flat.nbytes // (len(team.peers) + 1)):
        return False
    limit = _ONE_SHARED_ROUND_BYTES if _is_shared(team) else _ONE_ROUND_BYTES
    return len(team.peers) <= 1 or flat.nbytes * len(team.peers) <= limit


def fold(
    seat: Seat,
    team: Team,
    pieces: Sequence[Flat],
    out: Array,
    reducer: Reducer,
    partial: bool = False,
) -> None:
    """Send each member its piece, and fold those that arrive into `out`."""
    me, dtype = team.me, pieces[0].dtype
    length, longest = team.capacity // dtype.itemsize, max([piece.size for piece in pieces])
    is_worth_reading = _is_worth_reading(team, longest * dtype.itemsize)
    if is_worth_reading and _fold_by_reading(seat, team, pieces, out, reducer, partial):
        return

    def take(bodies: list[Any]) -> None:
        arrived = [np.ndarray(own.shape, dtype, body) for body in bodies]
        arrived.insert(me, own)
        reducer.fold(arrived, out[chunk], partial=partial)

    # Even empty arrays take one round, in which the members check that they agree.
    for start in range(0, longest or 1, length):
        chunk = slice(start, start + length)
        own = np.asarray(pieces[me][chunk])
        for member in team.peers:
            piece = pieces[member]
            block = own if piece is pieces[me] else np.asarray(piece[chunk])
            team.send(seat, member, b"", (block,))
        team.receive(seat, take)


def _fold_by_reading(
    seat: Seat, team: Team, pieces: Sequence[Flat], out: Array, reducer: Reducer, partial: bool
) -> bool:
    """Copy the peers' pieces straight from their inputs, if all of those are contiguous."""
    arrays = [piece for piece in pieces if isinstance(piece, np.ndarray) and piece.flags.forc]
    for member in team.peers:
        address = address_of(arrays[member]) if len(arrays) == len(pieces) else 0
        team.send(seat, member, _ADDRESS.pack(address))
    addresses = team.receive(seat, lambda bodies: [_ADDRESS.unpack(body)[0] for body in bodies])
    if len(arrays) < len(pieces) or not all(addresses):
        return False
    own, length = arrays[team.me], team.capacity // arrays[0].itemsize
    scratch = np.empty((len(addresses), length), own.dtype)
    for start in range(0, own.size, length):
        chunk = slice(start, start + length)
        arrived = list(scratch[:, : own[chunk].size])
        for peer, address, target in zip(team.peers.values(), addresses, arrived, strict=True):
            read(seat, peer, [(address + start * own.itemsize, target)])
        arrived.insert(team.me, own[chunk])
        reducer.fold(arrived, out[chunk], partial=partial)
    for member in team.peers:
        team.send(seat, member, b"")
    team.receive(seat, len)  # No one may change its input while another still reads it.
    return True


def _is_worth_reading(team: Team, nbytes: int) -> bool:
    return nbytes >= WORTH_READING_BYTES and all(peer.wire.memory for peer in team.peers.values())


def _is_shared(team: Team) -> bool:
    return all(isinstance(peer.wire, SharedWire) for peer in team.peers.values())


def _all_reduce(seat: Seat, team: Team, flat: Flat, result: Array, reducer: Reducer) -> None:
    size = len(team.peers) + 1
    if takes_one_round(team, flat):
        fold(seat, team, [flat] * size, result, reducer)
        return
    # Each member reduces one slice and hands it round, so each sends under twice the buffer.
    lengths = even_lengths(flat.size, size)
    slices = cut(result, lengths)
    fold(seat, team, cut(flat, lengths), slices[team.me], reducer)
    incoming = {member: [slices[member]] for member in team.peers}
    _move(seat, team, dict.fromkeys(team.peers, (slices[team.me],)), incoming)


def _move(seat: Seat, team: Team, outgoing: Routes, incoming: Routes) -> None:
    route(seat, team, outgoing, lambda notes: incoming, None, len)
