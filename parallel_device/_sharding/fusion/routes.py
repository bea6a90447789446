"""Each rank's part of a pass: what it computes, and which halos it sends and receives."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._base.boxes import Box, Boxes, around, contains, overlap, shape_of, slices_of
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import BlockSlice, StridedView

Source = tuple[Tiling, StridedView]  # The view is compact.
# Some of a source's elements on one rank: the source, which of its pieces, and where in that.
# Piece 0 is what the rank holds itself, and the others are its halos.
PieceIndex = tuple[int, int, tuple[Any, ...]]


class RankWork(NamedTuple):
    box: Box | None
    target: BlockSlice | None  # If the pass writes to a view.
    slices: list[BlockSlice | None]  # For each source.
    halos: list[list[Shape]]  # For each source.
    sends: dict[int, list[PieceIndex]]
    receives: dict[int, list[PieceIndex]]
    # Parts of the box in which each source is in one piece: in the whole, in the box, and where.
    cells: list[tuple[Box, Box, list[PieceIndex]]]


class Division(NamedTuple):
    tiling: Tiling
    work: list[RankWork]
    has_halos: bool


@functools.lru_cache(maxsize=512)
def divide(sources: tuple[Source, ...], tiling: Tiling, into: StridedView | None) -> Division:
    """Ranks compute what they hold of the view `into`, or else their blocks of the tiling."""
    if into is None:
        boxes = [None if 0 in shape_of(box) else box for box in tiling.boxes()]
        targets: list[BlockSlice | None] = [None] * len(boxes)
    else:
        boxes, targets = _parts_of(tiling, into)
    works = [
        RankWork(box, block_slice, [], [], {}, {}, [])
        for box, block_slice in zip(boxes, targets, strict=True)
    ]
    pieces = [_route(number, *source, works) for number, source in enumerate(sources)]
    for rank, work in enumerate(works):
        if work.box is not None:
            own = [(view, of[rank]) for (_, view), of in zip(sources, pieces, strict=True)]
            work.cells.extend(_cells(work.box, own))
    return Division(tiling, works, any(work.sends for work in works))


@functools.lru_cache(maxsize=512)
def _parts_of(
    tiling: Tiling, view: StridedView
) -> tuple[list[Box | None], list[BlockSlice | None]]:
    """What each rank holds of a compact view, and how it finds that in its block."""
    blocks = _blocks(tiling)
    held = list(map(view.held, blocks))
    pairs = zip(blocks, held, strict=True)
    return held, [None if box is None else view.block_slice(block, box) for block, box in pairs]


_blocks = functools.lru_cache(maxsize=256)(Tiling.boxes)


def _route(
    number: int, tiling: Tiling, view: StridedView, works: list[RankWork]
) -> list[list[Any]]:
    """Add a source to the works. Returns the boxes of each rank's pieces of it."""
    held, slices = _parts_of(tiling, view)
    halos = [
        [halo for needed in _read_for(work.box, view) for halo in _halos(needed, own)]
        for work, own in zip(works, held, strict=True)
    ]
    for work, block_slice, boxes in zip(works, slices, halos, strict=True):
        work.slices.append(block_slice)
        work.halos.append(list(map(shape_of, boxes)))
    if any(halos):
        holders: Any = [rank for rank, box in enumerate(held) if box is not None]
        copies = np.array([tiling.position(rank, tiling.unused) for rank in holders])
        boxes_held, holders = Boxes([held[rank] for rank in holders]), np.array(holders)
        for rank, boxes in enumerate(halos):
            near = np.flatnonzero(copies == tiling.position(rank, tiling.unused))
            for piece, halo in enumerate(boxes, start=1):
                for place, part in boxes_held.overlaps(halo, near).items():
                    sender = int(holders[near[place]])
                    sent = number, 0, slices_of(part, within=held[sender])
                    works[sender].sends.setdefault(rank, []).append(sent)
                    received = number, piece, slices_of(part, within=halo)
                    works[rank].receives.setdefault(sender, []).append(received)
    return [[own, *boxes] for own, boxes in zip(held, halos, strict=True)]


def _halos(needed: Box, held: Box | None) -> list[Box]:
    """A rank that holds most of what it needs copies none of that."""
    own = None if held is None else overlap(needed, held)
    if own is None or 2 * math.prod(shape_of(own)) <= math.prod(shape_of(needed)):
        return [needed]
    return around(own, needed)


def _read_for(box: Box | None, view: StridedView) -> list[Box]:
    """What is read of an operand that may be broadcast, or rolled."""
    if box is None:
        return []
    spans = []
    for (start, stop), n, shift in zip(box, view.shape, _shifts(view), strict=True):
        first = (start - shift) % n
        last = first + min(stop - start, n)
        spans.append([(first, last)] if last <= n else [(first, n), (0, last - n)])
    return list(itertools.product(*spans))


def _shifts(view: StridedView) -> tuple[int, ...]:
    return view.shifts or (0,) * len(view.shape)


def _cells(
    box: Box, sources: list[tuple[StridedView, list[Any]]]
) -> list[tuple[Box, Box, list[PieceIndex]]]:
    edges = [set(bounds) for bounds in box]
    for view, (_, *halos) in sources:
        for axis, (n, shift) in enumerate(zip(view.shape, _shifts(view), strict=True)):
            seams = [(end + shift) % n for end in itertools.chain([0], *(h[axis] for h in halos))]
            edges[axis].update(seam for seam in seams if seam in range(*box[axis]))

    def index_of(number: int, cell: Box) -> PieceIndex:
        view, pieces = sources[number]
        [read] = _read_for(cell, view)
        piece = next((p for p in range(1, len(pieces)) if contains(pieces[p], read)), 0)
        return number, piece, slices_of(read, within=pieces[piece])

    def inner(cell: Box) -> Box:
        return tuple((a - by, b - by) for (a, b), (by, _) in zip(cell, box, strict=True))

    cells = itertools.product(*(itertools.pairwise(sorted(own)) for own in edges))
    return [
        (cell, inner(cell), [index_of(number, cell) for number in range(len(sources))])
        for cell in cells
    ]
