"""Reductions between ranks that share a process and are all accelerators, from card to card."""

from collections.abc import Sequence
from typing import Any

from parallel_device._backends.threads.transport import ThreadTransport
from parallel_device._base.arrays import Array, cut, even_lengths
from parallel_device._base.flat import CHUNK_BYTES, Flat
from parallel_device._rank.adapter import Adapter, adapted
from parallel_device._rank.transport import Reducer, Seat


class CardTransport(ThreadTransport):
    """Reduces on the cards. All else is inherited, since one adapter can be assigned to another.

    Arrays of a dtype that the cards lack are NumPy's on every rank.
    """

    def all_reduce(self, seat: Seat, flat: Flat, reducer: Reducer) -> Array:
        block: Any = flat
        if type(block) is not Adapter:
            return super().all_reduce(seat, flat, reducer)
        members = len(seat.call.group.ranks)
        if members <= 2 or flat.nbytes <= CHUNK_BYTES:
            return self.reduce_scatter(seat, [flat] * members, reducer)
        lengths = even_lengths(flat.size, members)
        own = self.reduce_scatter(seat, cut(flat, lengths), reducer)
        result: Array = block.card.empty((flat.size,), reducer.dtype)
        incoming = {source: [piece] for source, piece in enumerate(cut(result, lengths))}
        self.route(seat, dict.fromkeys(range(members), (own,)), lambda notes: incoming, None)
        return result

    def reduce_scatter(self, seat: Seat, pieces: Sequence[Flat], reducer: Reducer) -> Array:
        own: Any = pieces[seat.position]
        if type(own) is not Adapter:
            return super().reduce_scatter(seat, pieces, reducer)
        terms = [adapted(own.card, other[seat.position]) for other in self.conclude(seat, pieces)]
        self._finish_reading(seat)
        result: Array = own.card.empty((own.size,), reducer.dtype)
        reducer.fold(terms, result)
        return result
