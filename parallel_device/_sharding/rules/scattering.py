"""The ranks' side of a write with an index, once the driver has checked it."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape, writable
from parallel_device._rank.context import own_position
from parallel_device._sharding.layouts import cut_of_slice
from parallel_device._sharding.rules.index_parsing import Basic, Points, rising, within
from parallel_device._sharding.rules.routing import Route
from parallel_device._sharding.tiling import Axes, Cut, Tiling
from parallel_device.collectives import all_gather, all_to_all


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a write goes: to points in the view `x[fields][basic]`, but with no axis reversed."""

    tiling: Tiling  # Of `x[fields]`.
    fields: Any
    basic: list[Basic]
    ufunc: np.ufunc | None
    points: Points = Points((), [], (), 0)  # noqa: RUF009
    varies: bool = False  # Whether each point has a value of its own.

    @property
    def name(self) -> str:
        return "setitem" if self.ufunc is None else f"{self.ufunc.__name__}.at"

    @functools.cached_property
    def view(self) -> Tiling:
        old, cuts = iter(self.tiling.cuts), []
        for item in self.basic:
            cut = Cut.whole(1) if item is None else next(old)
            if item in (None, slice(None)):
                cuts.append(cut)
            elif isinstance(item, slice):
                span = rising(range(sum(cut.lengths))[item])
                cuts.append(cut_of_slice(cut, span.start, span.step, len(span)))
        return self.tiling.with_cuts(cuts)

    @property
    def backwards(self) -> list[bool]:
        """For each axis of the view, whether the index runs backwards there."""
        kept = [item for item in self.basic if not isinstance(item, int)]
        return [item is not None and (item.step or 1) < 0 for item in kept]

    def in_block(self, block: Array) -> Array:
        """This rank's part of the view, with the points' axes first."""
        axes = zip(self.tiling.shape, self.tiling.box(own_position()), strict=True)
        local = [item if item is None else _local(item, *next(axes)) for item in self.basic]
        view: Array = block[self.fields][(*local, ...)]
        return np.moveaxis(view, self.points.axes, range(len(self.points.axes)))

    def by_point(self, value: Array, shape: Shape | None = None) -> Array:
        """The value with one first axis for this rank's points or, if they all share it, none."""
        axes, _, own, place = self.points
        value = value[(None,) * (len(self.view.cuts) - len(axes) + len(own) - value.ndim) + (...,)]
        value = np.moveaxis(value, range(place, place + len(own)), range(len(own)))
        rest = value.shape[len(own) :]
        if not self.varies:
            return value.reshape(rest)
        if shape is None:
            return value
        return np.broadcast_to(value, shape + rest).reshape(math.prod(shape), *rest)

    def put(self, view: Array, index: Any, value: Array) -> None:
        if self.ufunc is None:
            view[index] = value
        else:
            self.ufunc.at(view, index, *([value] if self.ufunc.nin > 1 else []))


def _local(item: int | slice, length: int, bounds: tuple[int, int]) -> Any:
    """An item of the index, for the block with these bounds. An int is on an axis that is whole."""
    return item if isinstance(item, int) else within(rising(range(length)[item]), bounds)


def write_masked(target: Target, in_place: bool, block: Array, value: Array, mask: Array) -> Array:
    block = writable(block, in_place)
    target.put(target.in_block(block), mask, target.by_point(value))
    return block


def write_points(
    target: Target, senders: Axes, in_place: bool, block: Array, value: Array, *indices: Array
) -> Array:
    """The points are shared out over `senders`, or with none every rank has them all."""
    route = Route(target.view, target.points.axes, indices)
    value = target.by_point(value, route.shape)
    columns = [*route.coordinates, value] if target.varies else route.coordinates
    if not senders:
        owned = route.owned()
        arrivals: Any = [[column[owned] for column in columns]]
    elif (turns := route.turns(senders)) is None:
        arrivals = [columns]
    else:
        arrivals = (_delivered(target, senders, columns, t.places, t.sent) for t in turns)
    block = writable(block, in_place)
    view = target.in_block(block)
    for arrived in arrivals:
        index = route.in_block(arrived[: len(indices)])
        target.put(view, index, arrived[-1] if target.varies else value)
    return block


def _delivered(
    target: Target, senders: Axes, columns: list[Array], places: Array, counts: Array
) -> Any:
    """Each point goes to one owner, and from there to the ranks that hold copies of its block."""
    view, arrived = target.view, [column[places] for column in columns]
    if owners := view.splitting(target.points.axes):
        arrived = all_to_all(arrived, counts=counts, group=view.group(owners))
    if copies := tuple(name for name in senders if name not in owners):
        arrived = all_gather(arrived, group=view.group(copies))
    return arrived
