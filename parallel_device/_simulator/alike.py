"""One rank standing for many. Groups keep their true size, and only the stand-ins meet."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._backends.threads.transport import ThreadTransport
from parallel_device._base import nests
from parallel_device._base.arrays import Array
from parallel_device._base.flat import Flat
from parallel_device._rank.commands import identity
from parallel_device._rank.layout import Group, Layout
from parallel_device._rank.transport import Combine, Reducer, Seat, fold_whole
from parallel_device._simulator.network import Spread

# Given the same values, these give all members the same result.
_FOR_ANY_ARRAY = {"all_reduce", "all_gather", "broadcast", "barrier"}
_FOR_ABSTRACT_ARRAYS = {"reduce_scatter", "all_to_all", "permute", "scan"}


class Crowd(NamedTuple):
    """A group, as a simulator sees it."""

    sets: dict[int, list[int]]  # The ranks that each running member stands for, by its position.
    seats: list[int]  # For each position, the index of its stand-in among the running.
    running: Group
    # Its own, and those of the groups that it stands for, which may lie differently on the nodes.
    spreads: set[Spread]


_crowds: weakref.WeakKeyDictionary[Layout, dict[Any, Crowd]] = weakref.WeakKeyDictionary()


def crowd_of(layout: Layout, group: Group, per_node: int | None = None) -> Crowd:
    known = _crowds.setdefault(layout, {})
    if (key := (group.key, per_node)) not in known:
        known[key] = _find_crowd(layout, group, per_node)
    return known[key]


def _find_crowd(layout: Layout, group: Group, per_node: int | None) -> Crowd:
    positions, sets = {rank: at for at, rank in enumerate(group.ranks)}, dict[int, list[int]]()
    stand_ins = [positions.get(layout.stand_ins[rank], -1) for rank in group.ranks]
    if -1 in stand_ins:
        layout.refuse_if_alike("This list of ranks")
    for rank, at in zip(group.ranks, stand_ins, strict=True):
        sets.setdefault(at, []).append(rank)
    seats = list(map({at: index for index, at in enumerate(sets)}.__getitem__, stand_ins))
    running = group._replace(ranks=tuple(group.ranks[at] for at in sets))
    shifts = _shifts(layout, group, per_node) if layout.alike and per_node else {0}
    return Crowd(sets, seats, running, {Spread.of(group.ranks, per_node, n) for n in shifts})


def _shifts(layout: Layout, group: Group, per_node: int) -> set[int]:
    """The places in a node at which the groups that this one stands for may begin."""
    shifts, stride, ranks = {0}, layout.size, np.array(group.ranks)
    for axis, length in layout.mesh.items():
        stride //= length
        if axis in layout.alike and not (ranks // stride % length).any():
            shifts = {
                (n + i * stride) % per_node for n in shifts for i in range(min(length, per_node))
            }
    return shifts


def check_collective(layout: Layout, seat: Seat, is_abstract: bool) -> None:
    """Refuse a collective that would give ranks that are alike different results."""
    kind = seat.call.kind
    if kind not in _FOR_ANY_ARRAY and not (is_abstract and kind in _FOR_ABSTRACT_ARRAYS):
        layout.refuse_if_alike(f"This {kind}", seat.call.group.ranks)


def check_placed_alike(layout: Layout, name: str, per_rank: Sequence[Any]) -> None:
    """Refuse to place values that differ on ranks that are alike."""
    leaves = {rank: nests.flatten(per_rank[rank])[0] for rank in layout.running}
    for rank, stand_in in enumerate(layout.stand_ins):
        for a, b in zip(nests.flatten(per_rank[rank])[0], leaves[stand_in], strict=True):
            is_real = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
            if a.shape != b.shape or (is_real and a is not b and a.tobytes() != b.tobytes()):
                layout.refuse_if_alike(f"This {name}")


class AlikeTransport(ThreadTransport):
    def __init__(self, layout: Layout, *helpers: Any) -> None:
        super().__init__(layout.running, *helpers)
        self._layout = layout

    def conclude(self, seat: Seat, note: Any, combine: Combine = identity) -> Any:
        _, seats, running, _ = crowd_of(self._layout, seat.call.group)
        among = Seat(seat.waits, seat.call._replace(group=running), seats[seat.position])
        return super().conclude(among, note, lambda notes: combine([notes[at] for at in seats]))

    def all_reduce(self, seat: Seat, flat: Flat, reducer: Reducer) -> Array:
        total: Array = self.conclude(seat, flat, lambda flats: fold_whole(flats, reducer))
        return total.copy()
