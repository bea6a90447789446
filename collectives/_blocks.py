"""Exchanges in which every rank knows beforehand what it gets. Sharded arrays use these."""

import functools
import itertools
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.boxes import Boxes, shape_of, slices_of
from parallel_device._rank.context import current
from parallel_device._rank.layout import Group, GroupSpec
from parallel_device._rank.transport import Routes, Seat
from parallel_device.collectives._entry import Participation

_NOTHING = np.empty(0)


def exchange_blocks(block: Array, sources: Boxes, targets: Boxes, group: GroupSpec) -> Any:
    """Reshard an array, of which rank r holds `sources[r]` and is to get `targets[r]`."""
    context = current("reshard")
    entry = Participation(context, block, group)
    [block], ranks = entry.arrays, _as_index(entry.group)
    have, want = sources[context.rank], targets[context.rank]
    kind = "all_gather" if targets.are_all(want, ranks) else "all_to_all"
    sent = targets.overlaps(have, ranks)
    outgoing = {to: [block[slices_of(part, within=have)]] for to, part in sent.items()}
    if kind == "all_to_all":
        entry.will_send(outgoing)

    def exchange(seat: Seat) -> list[Array]:
        result = entry.empty(shape_of(want), block.dtype)
        parts = sources.overlaps(want, ranks)
        incoming = {s: [result[slices_of(part, within=want)]] for s, part in parts.items()}
        entry.route(seat, outgoing, lambda notes: incoming, None)
        return [result]

    return entry.agree_on(kind, freedom="lengths").perform(exchange)


def exchange_pieces(outgoing: Routes, incoming: Routes, is_abstract: bool) -> None:
    """Exchange halos. The driver has worked out what each rank sends to each other."""
    context = current("exchange")
    # Only a meter looks at what is sent.
    sent = [*itertools.chain(*outgoing.values())] if context.meter else _NOTHING
    entry = Participation(context, sent, None)
    entry.is_abstract = is_abstract
    entry.will_send(outgoing)
    entry.agree_on("all_to_all", freedom="everything")
    entry.perform(lambda seat: entry.route(seat, outgoing, lambda notes: incoming, None))


def exchange_quietly(outgoing: Routes, incoming: Routes, group: GroupSpec) -> None:
    """Exchange pieces of a file that is being read. A profile and `testing.inject` miss this."""
    entry = Participation(current("exchange"), (), group, counted=False).agree_on("all_to_all")
    entry.perform(lambda seat: entry.route(seat, outgoing, lambda notes: incoming, None))


@functools.lru_cache(maxsize=256)
def _as_index(group: Group) -> Array:
    return np.array(group.ranks)
