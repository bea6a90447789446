"""Moving bare bytes, of lengths that only their senders know. Objects and MPI are built on this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._rank.transport import Routes, Seat
from parallel_device.collectives._entry import Participation


def deal(
    entry: Participation,
    parcels: Mapping[int, Array],
    landings: Mapping[int, Array | None],
    finish: Callable[[list[Array]], Any],
) -> Any:
    """Send each member its parcel, and give `finish` of those from the members in `landings`.

    Each arrives at the start of its landing if that is long enough, and otherwise in a new array.
    """
    arrived: list[Array] = []
    lengths = {to: parcel.size for to, parcel in parcels.items()}
    distinct = set(lengths.values())

    def plan(notes: Sequence[int | dict[int, int]]) -> Routes:
        for source, landing in landings.items():
            note = notes[source]
            length = note if isinstance(note, int) else note[entry.position]
            fits = landing is not None and landing.size >= length
            arrived.append(landing[:length] if fits else np.empty(length, np.uint8))  # type: ignore[index]
        return {source: [parcel] for source, parcel in zip(landings, arrived, strict=True)}

    def exchange(seat: Seat) -> list[Array]:
        outgoing = {to: [parcel] for to, parcel in parcels.items()}
        entry.route(seat, outgoing, plan, lengths if len(distinct) > 1 else sum(distinct))
        return arrived

    return entry.perform(exchange, finish)
