"""Collectives on one array that a rank has made before, with all their planning already done.

They send the same frames as the general path and make the same checks, so a rank that takes a
shortcut works with one that does not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._backends.ray.exchange.folds import fold
from parallel_device._backends.ray.exchange.peer_memory import address_of
from parallel_device._backends.ray.exchange.routes import (
    ADDRESSES,
    INLINE,
    Opening,
    Routed,
    later_rounds,
)
from parallel_device._backends.ray.exchange.teams import Team
from parallel_device._base.arrays import Array
from parallel_device._base.flat import Flat
from parallel_device._rank.cancels import Voided
from parallel_device._rank.transport import Reducer, Repeat, Seat
from parallel_device._rank.waits import Waits

# Past this, planning is a small part of the time.
_MOST_BYTES = 16 * 1024 * 1024
_SMALL_BYTES = 16 * 1024  # Copying this once more takes less time than making views of it.


class _Irregular(Exception):
    """What a collective moved is not a few stretches of its input and its result."""


class _Repeat:
    def __init__(self, seat: Seat, team: Team, result: Array) -> None:
        self._call, self._position, self._team = seat.call, seat.position, team
        self._shape, self._dtype = result.shape, result.dtype

    @classmethod
    def of(cls, *parts: Any) -> Repeat | None:
        """Make the repeat, if possible. The last two `parts` are the call's input and result."""
        nbytes = parts[-1].nbytes or getattr(parts[-2], "nbytes", 0)
        with contextlib.suppress(_Irregular):
            return cls(*parts) if 0 < nbytes <= _MOST_BYTES else None
        return None

    def __call__(self, waits: Waits, x: Any) -> Any:
        call = self._call
        waits.enter((call, waits.count_entry(call)))
        try:
            if waits.cancels.void:
                waits.check_not_void()
            result = self._perform(Seat(waits, call, self._position, None), x)
        except Voided:
            raise
        except BaseException as error:
            waits.fail(error)
            raise
        finally:
            waits.leave()
        if result is None:
            waits.reenters = True  # The general path goes on with this turn.
            return NotImplemented
        return result

    def _perform(self, seat: Seat, x: Any) -> Array | None:
        raise NotImplementedError


class RepeatedFold(_Repeat):
    def __init__(
        self,
        seat: Seat,
        team: Team,
        pieces: Sequence[Flat],
        reducer: Reducer,
        x: Any,
        result: Array,
    ) -> None:
        super().__init__(seat, team, result)
        spans = [_span_within(x, [piece]) for piece in pieces]
        self._spans = [slice(span.start // x.itemsize, span.stop // x.itemsize) for span in spans]
        self._sends = [(peer, spans[member]) for member, peer in team.peers.items()]
        self._is_one_frame = max(piece.nbytes for piece in pieces) <= team.capacity
        self._dtype = reducer.dtype
        self._reducer, self._offset = reducer, spans[team.me].start

    def _perform(self, seat: Seat, x: Any) -> Array:
        team, shape, dtype = self._team, self._shape, x.dtype
        if not self._is_one_frame:
            flat, result = x.ravel(), np.empty(shape, self._dtype)
            fold(seat, team, [flat[span] for span in self._spans], result.ravel(), self._reducer)
            return result
        data, digest = x.tobytes() if x.nbytes <= _SMALL_BYTES else _bytes_of(x), self._call.digest
        with team.board.baton:
            for peer, span in self._sends:
                peer.wire.put(team.key, digest, data[span])
        result, own = np.empty(shape, self._dtype), np.ndarray(shape, dtype, data, self._offset)

        def take(bodies: list[Any]) -> None:
            pieces = [np.ndarray(shape, dtype, body) for body in bodies]
            pieces.insert(team.me, own)
            self._reducer.fold(pieces, result)

        team.receive(seat, take if result.size else len)
        return result


class RepeatedRoute(_Repeat):
    """A route done again. It gives up if a peer's opening frame differs, as with a new length."""

    def __init__(self, seat: Seat, team: Team, routed: Routed, x: Any, result: Array) -> None:
        super().__init__(seat, team, result)
        sent, heard, outgoing, incoming = routed
        modes = {opening.mode for opening in (*sent.values(), *heard.values())}
        filled = sum(array.nbytes for arrays in incoming.values() for array in arrays)
        if ADDRESSES in modes or filled != result.nbytes:
            raise _Irregular

        def inline(opening: Opening, whole: Any, arrays: Sequence[Array]) -> tuple[bytes, slice]:
            return opening.head, _span_within(whole, arrays if opening.mode == INLINE else ())

        self._sends = [(p, *inline(sent[m], x, outgoing.get(m, ()))) for m, p in team.peers.items()]
        self._receives = [inline(heard[m], result, incoming.get(m, ())) for m in team.peers]
        self._own_source = _span_within(x, outgoing.get(team.me, ()))
        self._own_target = _span_within(result, incoming.get(team.me, ()))
        self._later = [
            (
                team.heeding(due),
                [(member, _span_within(x, blocks)) for member, (blocks, _) in due.items()],
                [(b"", _span_within(result, targets)) for _, targets in due.values()],
            )
            for due in later_rounds(team, routed)
        ]

    def _perform(self, seat: Seat, x: Any) -> Array | None:
        team, source, digest = self._team, b"" if x is None else _bytes_of(x), self._call.digest
        with team.board.baton:
            for peer, head, span in self._sends:
                peer.put(team.key, digest, head + source[span])
        target, receives = _bytes_of(result := np.empty(self._shape, self._dtype)), self._receives
        target[self._own_target] = source[self._own_source]

        def take(bodies: list[Any]) -> bool:
            for body, (head, span) in zip(bodies, receives, strict=True):
                if bytes(body[: len(head)]) != head:
                    team.put_back(seat, bodies)
                    return False
                target[span] = body[len(head) : len(head) + span.stop - span.start]
            return True

        if not team.receive(seat, take):
            team.has_opened = True
            return None
        for heeded, sends, receives in self._later:  # noqa: B007
            for member, span in sends:
                team.send(seat, member, source[span])
            heeded.receive(seat, take)
        return result


def _bytes_of(array: Array) -> memoryview:
    return np.ndarray(array.nbytes, np.uint8, array).data


def _span_within(whole: Array | None, parts: Sequence[Any]) -> slice:
    """The bytes of `whole` that `parts` show."""
    parts = [part for part in parts if part.nbytes]
    if not parts:
        return slice(0, 0)
    if whole is None or len(parts) > 1 or type(parts[0]) is not np.ndarray:
        raise _Irregular
    start = address_of(parts[0]) - address_of(whole)
    if not parts[0].flags.c_contiguous or not 0 <= start <= whole.nbytes - parts[0].nbytes:
        raise _Irregular
    return slice(start, start + parts[0].nbytes)
