"""Bringing an op's operands into blocks that match.

Each label is split in one way for all operands. Of the ways that the operands suggest, the one that
moves the fewest bytes wins.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from parallel_device._functions.labels import Labels, label_lengths
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Axes, Cut, Tiling

Plan = dict[Hashable, Cut]
Aligned = tuple[list[Any], Tiling]  # The operands, and the tiling of the result.


class Alignment:
    """Chooses a cut for each label. Those in `unsplit` end up whole. Some operand is sharded."""

    def __init__(
        self,
        operands: Sequence[Any],
        labels: Sequence[Labels],
        output: Labels,
        unsplit: Labels = (),
    ) -> None:
        self.lengths = label_lengths(labels, list(map(np.shape, operands)))
        self.labelled, self.output = list(zip(operands, labels, strict=True)), output
        self.sharded = [(x, own) for x, own in self.labelled if isinstance(x, Tiled)]
        self.like = max((x for x, _ in self.sharded), key=lambda x: x.tape is not None)
        plans = _plans(_suggestions(self.sharded, self.lengths, unsplit), self.lengths)
        self.plan = plans[0] if len(plans) == 1 else min(plans, key=self._cost)
        result, largest = self.result_tiling(self.plan), max(x.size for x, _ in self.sharded)
        if math.prod(result.shape) > max(2 * largest, LARGE_ELEMENTS):
            # Uneven blocks of small operands would give a few ranks most of a large result.
            self.plan |= dict(zip(output, result.evened().cuts, strict=True))

    def tiling_of(self, x: Any, own: Labels, plan: Plan) -> Tiling:
        axes = zip(own, np.shape(x), strict=True)
        cuts = [plan[label] if n == sum(plan[label].lengths) else Cut.whole(n) for label, n in axes]
        return self.like.tiling.with_cuts(cuts)

    def result_tiling(self, plan: Plan) -> Tiling:
        return self.like.tiling.with_cuts([plan[label] for label in self.output])

    def summed(self, plan: Plan) -> Axes:
        """The mesh axes that split a label which the result lacks."""
        return _mesh_axes(cut for label, cut in plan.items() if label not in self.output)

    def conformed(self, x: Any, own: Labels, plan: Plan) -> Any:
        tiling = self.tiling_of(x, own, plan)
        return self.like.beside(x, tiling) if isinstance(x, Tiled) or tiling.used else x

    def _cost(self, plan: Plan) -> tuple[bool, float, int]:
        """To split nothing is the last resort, and among equals the most ranks win."""
        moved = sum(_bytes_received(x, self.tiling_of(x, own, plan)) for x, own in self.sharded)
        if self.summed(plan):
            moved += 2 * self.result_tiling(plan).largest * self.like.dtype.itemsize
        used = _mesh_axes(plan.values())
        return not used, moved, -self.like.tiling.count(used)


def align(
    operands: Sequence[Any], labels: Sequence[Labels], output: Labels, unsplit: Labels = ()
) -> Aligned:
    """Move the operands so that the axes with the same label are cut alike."""
    found = Alignment(operands, labels, output, unsplit)
    conformed = [found.conformed(x, own, found.plan) for x, own in found.labelled]
    return conformed, found.result_tiling(found.plan)


def align_broadcast(operands: Sequence[Any]) -> Aligned:
    """As `align`, for arrays whose axes line up from the right."""
    labels = [range(-x.ndim, 0) for x in operands]
    return align(operands, labels, max(labels, key=len))


def make_whole(x: Tiled, axes: tuple[int, ...]) -> Tiled | None:
    """Move the split of `axes` to the longest other axis. None if there is no such axis."""
    splits, moved = x.tiling.axes, x.tiling.splitting(axes)
    if not moved:
        return x
    hosts = [axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] > 1]
    if not hosts and x.tiling.count(moved) > 1 and x.size > 1:
        return None
    for axis in axes:
        splits[axis] = ()
    if hosts:
        splits[max(hosts, key=lambda axis: x.shape[axis] / x.tiling.count(splits[axis]))] += moved
    return x.split_as(splits)


def _suggestions(
    sharded: list[tuple[Tiled, Labels]], lengths: dict[Hashable, int], unsplit: Labels
) -> dict[Hashable, list[Cut]]:
    """For each label, the ways in which the operands split it now."""
    suggested: dict[Hashable, list[Cut]] = {label: [] for label in lengths}
    for x, own in sharded:
        for label, cut in zip(own, x.tiling.cuts, strict=True):
            is_usable = cut.axes and sum(cut.lengths) == lengths[label] and label not in unsplit
            if is_usable and cut not in suggested[label]:
                suggested[label].append(cut)
    return suggested


def _plans(suggested: dict[Hashable, list[Cut]], lengths: dict[Hashable, int]) -> list[Plan]:
    """The plans worth comparing. If the operands already agree, there is only one."""
    options = [[*cuts, Cut.whole(lengths[label])] for label, cuts in suggested.items()]
    as_they_are = [cuts[0] for cuts in options]
    if all(len(cuts) <= 1 for cuts in suggested.values()) and _is_possible(as_they_are):
        return [dict(zip(suggested, as_they_are, strict=True))]
    choices = filter(_is_possible, itertools.product(*options))
    return [dict(zip(suggested, choice, strict=True)) for choice in choices]


def _is_possible(cuts: Iterable[Cut]) -> bool:
    used = _mesh_axes(cuts)
    return len(set(used)) == len(used)


def _mesh_axes(cuts: Iterable[Cut]) -> Axes:
    return sum((cut.axes for cut in cuts), ())


def _bytes_received(x: Tiled, target: Tiling) -> float:
    """Roughly what one rank has to fetch."""
    needed = target.largest * x.dtype.itemsize
    changed = [have for have, want in zip(x.tiling.cuts, target.cuts, strict=True) if have != want]
    return needed * (1 - 1 / math.prod(len(cut.lengths) for cut in changed))
