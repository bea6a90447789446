"""A box is a block of an array: where it starts and stops on each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array

Box = tuple[tuple[int, int], ...]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def holders_of(boxes: list[Box]) -> dict[Box, list[int]]:
    """Group the ranks by their boxes, which are given in order of rank."""
    holders: dict[Box, list[int]] = {}
    for rank, box in enumerate(boxes):
        holders.setdefault(box, []).append(rank)
    return holders


def overlap(a: Box, b: Box) -> Box | None:
    box = tuple((max(p[0], q[0]), min(p[1], q[1])) for p, q in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def around(inner: Box, outer: Box) -> list[Box]:
    """Boxes that cover what `outer` has beyond `inner`, which lies inside it."""
    return [
        (*inner[:axis], side, *outer[axis + 1 :])
        for axis, ((start, stop), (first, last)) in enumerate(zip(inner, outer, strict=True))
        for side in [(first, start), (stop, last)]
        if side[0] < side[1]
    ]


def slices_of(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """The index of `box` in the whole array, or in an array that holds the block `within`."""
    origins = [0] * len(box) if within is None else [start for start, _ in within]
    return (*(slice(a - o, b - o) for (a, b), o in zip(box, origins, strict=True)), ...)


class Boxes:
    """One box per rank, in a form that is quick to search however many there are."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._bounds = np.array(boxes, np.int64).reshape(len(boxes), len(boxes[0]), 2)

    def __getitem__(self, rank: int) -> Box:
        return tuple(map(tuple, self._bounds[rank].tolist()))

    def are_all(self, box: Box, ranks: Array) -> bool:
        return bool((self._bounds[ranks] == np.reshape(box, (-1, 2))).all())

    def overlaps(self, box: Box, ranks: Any = ...) -> dict[int, Box]:
        """What `box` shares with those ranks' boxes, by their position, where that is anything."""
        own = np.array(box, np.int64).reshape(-1, 2)
        shared = self._bounds[ranks].clip(own[:, :1], own[:, 1:])
        found = np.flatnonzero((shared[..., 0] < shared[..., 1]).all(axis=1))
        parts = (tuple(map(tuple, part)) for part in shared[found].tolist())
        return dict(zip(found.tolist(), parts, strict=True))


def with_span(box: Box, axis: int, span: tuple[int, int]) -> Box:
    return *box[:axis], span, *box[axis + 1 :]
