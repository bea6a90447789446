"""The record behind a datatype: its bounds, its elements, and how one is built from others."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.mpi._pieces import Piece, Plan, join, pack, plan, unpack


class Recipe(NamedTuple):
    """The constructor that made a datatype, as `decode` gives it."""

    combiner: str
    old: Typemap | None
    arguments: dict[str, Any]


class Typemap:
    name = ""
    recipe = Recipe("NAMED", None, {})
    is_committed = False
    is_dense = False  # It is committed, and any number of it lie in memory as they are packed.
    dtype: np.dtype[Any] | None = None  # Of its packed elements, if they are all alike.

    def __init__(
        self,
        parts: Sequence[tuple[int, Typemap]],
        bounds: tuple[int, int],
        true_bounds: tuple[int, int],
        find_pieces: Callable[[], list[Piece]],
    ) -> None:
        """`parts` has how many it holds of each other datatype, in the order of packing."""
        self.parts = [(count, part) for count, part in parts if count and part.size]
        (self.lb, self.ub), (self.true_lb, self.true_ub) = bounds, true_bounds
        self.extent, self._find_pieces = self.ub - self.lb, find_pieces
        self._last_plan: tuple[int, list[Plan]] = 0, []
        self.size: int = 0
        self.elements: int = 0
        self.alignment: int = 1
        for count, part in self.parts:
            self.size += count * part.size
            self.elements += count * part.elements
            self.alignment = max(self.alignment, part.alignment)
        if len(dtypes := {part.dtype for _, part in self.parts or parts}) == 1:
            self.dtype = dtypes.pop()

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return join(self._find_pieces(), self.size) if self.size else []

    def commit(self) -> None:
        self.is_dense = self.is_one_run(2) and not self.true_lb
        self.is_committed = True

    @property
    def is_named(self) -> bool:
        return self.recipe.combiner == "NAMED"

    def is_one_run(self, count: int) -> bool:
        pieces = self.pieces
        return (
            len(pieces) == 1 and pieces[0].is_one_run and (count == 1 or self.extent == self.size)
        )

    def pieces_of(self, count: int, stride: int) -> list[Piece]:
        return [piece.repeat(count, stride, self.size) for piece in self.pieces if count]

    def plan_for(self, count: int) -> list[Plan]:
        """How to copy `count` of it. The last plan is kept, since programs repeat their sends."""
        last = self._last_plan
        if last[0] != count:
            last = self._last_plan = count, list(map(plan, self.pieces_of(count, self.extent)))
        return last[1]

    def reach(self, count: int) -> tuple[int, int]:
        """The first byte that `count` of it touch, and the one after the last."""
        return _spread(self.true_lb, self.true_ub, count, self.extent)

    def count_in(self, nbytes: int) -> int:
        """How many whole ones that many packed bytes hold."""
        return nbytes // self.size if self.size else 0

    def elements_in(self, nbytes: int) -> int | None:
        """How many basic elements those packed bytes hold, or None if they end within one."""
        elements = self.count_in(nbytes) * self.elements
        if not self.size or not (rest := nbytes % self.size):
            return elements
        for count, part in self.parts:
            if rest < count * part.size:
                inner = part.elements_in(rest)
                return None if inner is None else elements + inner
            elements, rest = elements + count * part.elements, rest - count * part.size
        return None

    def bytes_of(self, elements: int) -> int:
        whole, rest = divmod(elements, self.elements or 1)
        nbytes = whole * self.size
        for count, part in self.parts:
            taken = min(rest, count * part.elements)
            nbytes, rest = nbytes + part.bytes_of(taken), rest - taken
        return nbytes

    def __str__(self) -> str:
        if self.is_named:
            return f"MPI.{self.name.removeprefix('MPI_')}"
        return f"the {self.recipe.combiner.lower()} datatype"


class Scattered:
    """`count` of a datatype that has gaps, from `origin` in some memory. `size` is when packed."""

    def __init__(self, memory: Array, origin: int, count: int, typemap: Typemap) -> None:
        self._memory, self._origin, self._count, self._typemap = memory, origin, count, typemap
        self.size = count * typemap.size

    def copy(self) -> Array:
        typemap, packed = self._typemap, np.empty(self.size, np.uint8)
        pack(typemap.plan_for(self._count), self._memory, self._origin, packed)
        return packed

    def fill(self, packed: Array) -> None:
        """Unpack into the memory. If there are too few bytes, the rest stay as they are."""
        typemap, whole = self._typemap, self._typemap.count_in(packed.size)
        unpack(typemap.plan_for(whole), self._memory, self._origin, packed)
        if packed.size > whole * typemap.size:
            rest = packed[whole * typemap.size :]
            last = Scattered(self._memory, self._origin + whole * typemap.extent, 1, typemap)
            merged = last.copy()
            merged[: rest.size] = rest
            last.fill(merged)


def basic(dtype: np.dtype[Any]) -> Typemap:
    size = dtype.itemsize
    typemap = Typemap((), (0, size), (0, size), lambda: [Piece(size)])
    typemap.size, typemap.elements, typemap.alignment = size, 1, dtype.alignment
    typemap.dtype = dtype
    return typemap


def repeated(old: Typemap, count: int, stride: int) -> Typemap:
    bounds = _spread(old.lb, old.ub, count, stride)
    true_bounds = _spread(old.true_lb, old.true_ub, count if old.size else 0, stride)
    return Typemap([(count, old)], bounds, true_bounds, lambda: old.pieces_of(count, stride))


def resized(old: Typemap, lb: int, extent: int) -> Typemap:
    return Typemap([(1, old)], (lb, lb + extent), (old.true_lb, old.true_ub), lambda: old.pieces)


def listed(lengths: Sequence[int], offsets: Sequence[int], olds: Sequence[Typemap]) -> Typemap:
    """A block of each length, at each offset in bytes."""
    alike: dict[tuple[int, Typemap], list[int]] = collections.defaultdict(list)
    for index, kind in enumerate(zip(lengths, olds, strict=True)):
        if kind[0]:
            alike[kind].append(index)
    bounds, true_bounds = [], []
    for (length, old), indices in alike.items():
        own = [offsets[index] for index in indices]
        first, last = _spread(min(own), max(own), length, old.extent)
        bounds.append((first + old.lb, last + old.ub))
        true_bounds += [(first + old.true_lb, last + old.true_ub)] * bool(old.size)

    def find_pieces() -> list[Piece]:
        sizes = np.multiply(lengths, [old.size for old in olds], dtype=np.int64)
        starts, positions = np.array(offsets, np.int64), np.cumsum(sizes) - sizes
        return [
            piece.place(starts[indices], positions[indices])
            for (length, old), indices in alike.items()
            for piece in old.pieces_of(length, old.extent)
        ]

    parts = [(sum(lengths), olds[0])] if len(set(olds)) == 1 else [*zip(lengths, olds, strict=True)]
    return Typemap(parts, _hull(bounds), _hull(true_bounds), find_pieces)


def struct(lengths: Sequence[int], offsets: Sequence[int], olds: Sequence[Typemap]) -> Typemap:
    """Listed blocks, padded at the end as a C compiler would, unless all have one datatype."""
    typemap = listed(lengths, offsets, olds)
    if len(set(olds)) > 1:
        typemap.extent += -typemap.extent % typemap.alignment
        typemap.ub = typemap.lb + typemap.extent
    return typemap


def selected(old: Typemap, sizes: Sequence[int], indices: Sequence[Sequence[int]]) -> Typemap:
    """Some indices along each axis of a row-major array, with the extent of the whole array."""
    for size, chosen in zip(reversed(sizes), reversed(indices), strict=True):
        if isinstance(chosen, range):
            axis = listed([len(chosen)], [chosen.start * old.extent], [old])
        else:
            axis = listed([1] * len(chosen), [i * old.extent for i in chosen], [old] * len(chosen))
        old = resized(axis, 0, size * old.extent)
    return old


def _spread(low: int, high: int, count: int, stride: int) -> tuple[int, int]:
    distance = (count - 1) * stride
    return (low + min(distance, 0), high + max(distance, 0)) if count else (0, 0)


def _hull(bounds: Sequence[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip(*bounds, strict=True) if bounds else ([0], [0])
    return min(lows), max(highs)
