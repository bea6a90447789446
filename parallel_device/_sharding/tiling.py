"""Which block of a logical array each rank holds. These are small immutable values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from parallel_device._base.arrays import even_lengths
from parallel_device._base.boxes import Box
from parallel_device._base.checks import axis_of
from parallel_device._rank.layout import GroupSpec, Layout
from parallel_device.errors import InvalidArgumentError

Axes = tuple[str, ...]  # Mesh axes, the last varying fastest.

_ALL_RANKS = "all ranks"  # The one mesh axis of a device that has no mesh.


class P:
    """For each axis of an array: the mesh axis, or tuple of them, that splits it, or None."""

    __slots__ = ("_entries",)

    def __init__(self, *entries: str | Axes | None) -> None:
        for entry in entries:
            names = entry if isinstance(entry, tuple) else [entry]
            if entry is not None and not all(isinstance(name, str) for name in names):
                raise InvalidArgumentError(f"P takes mesh axis names or None, but got {entry!r}.")
        self._entries = entries

    def __iter__(self) -> Iterator[str | Axes | None]:
        return iter(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and _normal(self) == _normal(other)

    def __hash__(self) -> int:
        return hash(_normal(self))

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._entries))})"


def _normal(spec: P) -> tuple[Axes, ...]:
    axes = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    while axes and not axes[-1]:
        axes.pop()
    return tuple(axes)


Spec = int | P | None


class Cut(NamedTuple):
    """How one axis is divided: over which mesh axes, and into which consecutive lengths."""

    axes: Axes
    lengths: tuple[int, ...]

    @staticmethod
    def whole(length: int) -> Cut:
        return Cut((), (length,))

    def bounds(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(self.lengths, initial=0)))


@dataclass(frozen=True)
class Tiling:
    mesh: tuple[tuple[str, int], ...]
    cuts: tuple[Cut, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Cached, as each read of an element needs it. Names would hash differently on a worker."""
        return hash(tuple(cut.lengths for cut in self.cuts))

    @staticmethod
    def of(layout: Layout, shape: Sequence[int], spec: Spec) -> Tiling:
        """The even tiling that a user's `spec` asks for."""
        blank = Tiling(tuple(layout.mesh.items()) or ((_ALL_RANKS, layout.size),), ())
        return blank.evenly(shape, _parse(spec, tuple(shape), layout))

    def on(self, layout: Layout) -> Tiling:
        """Over the same mesh axes of another device or, failing that, over all its ranks."""
        split = [axis for axis, names in enumerate(self.axes) if names]
        is_over_all = len(split) == 1 and not self.unused
        if split and not set(self.used) <= set(layout.mesh) and (is_over_all or not layout.mesh):
            return Tiling.of(layout, self.shape, split[0])
        return Tiling.of(layout, self.shape, self.spec)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(cut.lengths) for cut in self.cuts)

    @property
    def largest(self) -> int:
        """The most elements that any rank holds."""
        return math.prod(max(cut.lengths) for cut in self.cuts)

    @property
    def block_count(self) -> int:
        """How many different blocks there are."""
        return self.count(self.used)

    @property
    def axes(self) -> list[Axes]:
        return [cut.axes for cut in self.cuts]

    @property
    def used(self) -> Axes:
        return sum(self.axes, ())

    @property
    def unused(self) -> Axes:
        """The mesh axes along which the ranks hold copies."""
        return tuple(name for name, _ in self.mesh if name not in self.used)

    @property
    def spec(self) -> Spec:
        if self.mesh[0][0] == _ALL_RANKS:
            return next((axis for axis, axes in enumerate(self.axes) if axes), None)
        return P(*(axes[0] if len(axes) == 1 else axes or None for axes in self.axes))

    @property
    def holders(self) -> GroupSpec:
        """The group whose ranks hold the whole array between them, once."""
        return self.group(self.used)

    def splitting(self, axes: Iterable[int]) -> Axes:
        """The mesh axes that split any of these axes of the array."""
        return sum((self.cuts[axis].axes for axis in axes), ())

    def count(self, axes: Axes) -> int:
        return math.prod(size for name, size in self.mesh if name in axes)

    def group(self, axes: Axes) -> GroupSpec:
        return None if axes == (_ALL_RANKS,) else axes

    def even_cut(self, length: int, axes: Axes) -> Cut:
        return Cut(axes, tuple(even_lengths(length, self.count(axes))))

    def evenly(self, shape: Sequence[int], axes: Sequence[Axes]) -> Tiling:
        return self.with_cuts(list(map(self.even_cut, shape, axes)))

    def evened(self) -> Tiling:
        return self.evenly(self.shape, self.axes)

    def with_cuts(self, cuts: Sequence[Cut]) -> Tiling:
        return Tiling(self.mesh, tuple(cuts))

    def with_cut(self, axis: int, cut: Cut) -> Tiling:
        return self.with_cuts([*self.cuts[:axis], cut, *self.cuts[axis + 1 :]])

    def position(self, rank: int, axes: Axes) -> int:
        """Which of the blocks along `axes` this rank holds."""
        coordinates = {}
        for name, size in reversed(self.mesh):
            rank, coordinate = divmod(rank, size)
            coordinates[name] = coordinate, size
        position = 0
        for name in axes:
            position = position * coordinates[name][1] + coordinates[name][0]
        return position

    def boxes(self) -> list[Box]:
        """Each rank's block."""
        ranks = range(math.prod(size for _, size in self.mesh))
        axes = [(cut.axes, cut.bounds()) for cut in self.cuts]
        return [tuple(bounds[self.position(r, names)] for names, bounds in axes) for r in ranks]

    def box(self, rank: int) -> Box:
        places = [(cut.lengths, self.position(rank, cut.axes)) for cut in self.cuts]
        return tuple((sum(lengths[:at]), sum(lengths[: at + 1])) for lengths, at in places)

    def measured(self, shapes: Sequence[tuple[int, ...]], axes: Sequence[Axes]) -> Tiling:
        """The tiling in which the ranks' blocks have these shapes."""
        cuts = []
        for axis, names in enumerate(axes):
            lengths = {self.position(rank, names): shape[axis] for rank, shape in enumerate(shapes)}
            cuts.append(Cut(names, tuple(lengths[position] for position in range(len(lengths)))))
        return self.with_cuts(cuts)


def _parse(spec: Any, shape: tuple[int, ...], layout: Layout) -> list[Axes]:
    axes: list[Axes] = [()] * len(shape)
    if isinstance(spec, P):
        given = _normal(spec)
        if len(given) > len(shape):
            raise InvalidArgumentError(f"{spec} has too many entries for the shape {shape}.")
        if used := sum(given, ()):
            layout.locate(0, used)  # Checks that the mesh has these axes, and none comes twice.
        axes[: len(given)] = given
    elif spec is not None:
        if isinstance(spec, str | tuple | list):
            raise InvalidArgumentError(f"spec must be an axis, None or a pdev.P, but got {spec!r}.")
        axes[axis_of(shape, spec, "spec")] = tuple(layout.mesh) or (_ALL_RANKS,)
    return axes
