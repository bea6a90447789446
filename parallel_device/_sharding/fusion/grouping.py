"""Which nodes run together, as one pass."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from parallel_device._sharding.fusion.buffers import BufferType
from parallel_device._sharding.fusion.nodes import Kind, Op
from parallel_device._sharding.views import StridedView

# A longer pass saves no more memory traffic worth having, and takes long to compile.
_MOST_FUSED = 96
# Each distinct roll cuts a pass into more cells, and each cell goes through all of the code.
_MOST_CELLS = 32
# A pass keeps alive all that it reads, and holds all that it stores, at once.
_MOST_TEMPORARIES, _MOST_OUTPUTS = 3, 4


class Outline(NamedTuple):
    """A node without its values. An operand is a slot or, with its bits inverted, a parameter."""

    op: Op
    operands: tuple[int, ...]
    target: int
    filename: str
    lineno: int

    def reads(self) -> Iterator[tuple[int, BufferType, StridedView | None]]:
        """Its buffers. Those that it does not read element by element have no view."""
        for slot, about in zip(self.operands, self.op.operands, strict=True):
            if slot >= 0:
                yield slot, about[0], about[1]


class FusedGroup(NamedTuple):
    members: list[int]  # The places of its nodes, in order. The last is its root.
    stored: list[int]  # Those whose results are needed outside it.


def fuse(nodes: Sequence[Outline], kept: Collection[int]) -> list[FusedGroup]:
    """Groups, in the order in which to run them. Nodes that `kept` does not need are left out."""
    groups = _fuse(nodes, kept, ())
    return _fuse(nodes, kept, cuts) if (cuts := _cuts(nodes, groups, kept)) else groups


def _fuse(
    nodes: Sequence[Outline], kept: Collection[int], cuts: Collection[int]
) -> list[FusedGroup]:
    """From the last node back, each joins the first group that reads it, if it can."""
    groups: dict[int, FusedGroup] = {}
    # For each slot: the groups that read it, and whether each does so element for element.
    readers: dict[int, dict[int, bool]] = collections.defaultdict(dict)
    overwritten_at: dict[int, int] = {}
    shifts: dict[int, set[tuple[int, ...]]] = collections.defaultdict(set)
    for place in reversed(range(len(nodes))):
        node = nodes[place]
        if not (own := readers[node.target]) and node.target not in kept:
            continue
        root, is_stored = min(own, default=place), len(own) > 1 or node.target in kept
        if not (
            node.op.kind is Kind.MAP
            and own.get(root)
            and place not in cuts
            and len(groups[root].members) < _MOST_FUSED
            and _cells(shifts[root]) <= _MOST_CELLS
            and (not is_stored or _can_store(node, nodes[root], groups[root]))
            # Read after it is overwritten, a source would have to be copied.
            and all(overwritten_at.get(slot, root) >= root for slot, _, _ in node.reads())
        ):
            root, is_stored = place, True
        group = groups.setdefault(root, FusedGroup([], []))
        group.members.insert(0, place)
        if is_stored:
            group.stored.insert(0, place)
        for slot, kind, view in node.reads():
            readers[slot][root] = readers[slot].get(root, True) and view == kind.whole
            if view is not None and view.shifts:
                shifts[root].add(view.shifts)
        if node.op.kind is Kind.WRITE:
            overwritten_at[node.operands[-1]] = place
    return [groups[root] for root in sorted(groups)]


def _can_store(node: Outline, root: Outline, group: FusedGroup) -> bool:
    is_alike = root.op.kind is Kind.MAP and root.op.tiling == node.op.tiling
    return is_alike and len(group.stored) < _MOST_OUTPUTS


def _cells(shifts: Collection[tuple[int, ...]]) -> int:
    return math.prod(len({0, *along}) for along in zip(*shifts, strict=True))


def _cuts(nodes: Sequence[Outline], groups: list[FusedGroup], kept: Collection[int]) -> set[int]:
    """Where to end a pass that would keep many temporaries alive, as a sum over a loop would."""
    cuts = set()
    for members, _ in groups:
        inside, held = {nodes[place].target for place in members}, set[int]()
        for place in members[:-1]:
            node = nodes[place]
            large = (s for s, kind, _ in node.reads() if 2 * kind.nbytes >= node.op.result.nbytes)
            held.update(slot for slot in large if slot not in kept and slot not in inside)
            if len(held) >= _MOST_TEMPORARIES and place + 1 not in members:
                cuts.add(place)
                held.clear()
    return cuts
