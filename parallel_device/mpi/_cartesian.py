"""Cartesian topologies: grids, which ranks fill in row-major order."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from parallel_device.errors import InvalidArgumentError
from parallel_device.mpi._constants import ERR_ARG, ERR_DIMS, ERR_TOPOLOGY, PROC_NULL
from parallel_device.mpi._errors import failure, located
from parallel_device.mpi._handle import CommHandle, check_rank
from parallel_device.mpi._session import Grid, Place


class GridQueries(CommHandle):
    def Get_dim(self) -> int:
        return len(self.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return self.dims, self.periods, self.coords

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)

    @property
    def dims(self) -> list[int]:
        return list(_grid_of(self._place).dims)

    @property
    def periods(self) -> list[int]:
        return list(_grid_of(self._place).periods)

    @property
    def coords(self) -> list[int]:
        return self.Get_coords(self._place.rank)

    def Get_coords(self, rank: int) -> list[int]:
        return _coordinates(self._place, rank)

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        rank = _rank_at(self._place, list(coords))
        if rank == PROC_NULL:
            raise failure(ERR_ARG, f"{list(coords)} lies outside the grid, {self.dims}.")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        return _shift(self._place, direction, disp)


def check_grid(place: Place, dims: Sequence[int], periods: Any) -> Grid:
    """The grid that `Create_cart` is asked for. One period may stand for all."""
    lengths = [operator.index(length) for length in np.atleast_1d(dims)]
    flags = list(periods) if np.ndim(periods) else [periods] * len(lengths)
    if len(flags) != len(lengths):
        problem = f"dims {lengths} need a period each, but got {len(flags)}."
        raise InvalidArgumentError(located(problem))
    if min(lengths, default=1) < 1:
        raise failure(ERR_DIMS, f"dims {lengths} must be positive.")
    if math.prod(lengths) > place.size:
        raise failure(ERR_ARG, f"dims {lengths} need more than the {place.size} ranks.")
    return Grid(lengths, [int(bool(flag)) for flag in flags])


def sub_grid(place: Place, remain_dims: Sequence[bool]) -> tuple[list[int], Grid]:
    """This rank's coordinates along the axes that are dropped, and the grid of the others."""
    kept, (dims, periods) = list(remain_dims), _grid_of(place)
    if len(kept) != len(dims):
        raise failure(ERR_DIMS, f"Expected {len(dims)} flags, but got {len(kept)}.")
    dropped = [own for axis, own in enumerate(_coordinates(place, place.rank)) if not kept[axis]]
    return dropped, Grid(list(compress(dims, kept)), list(compress(periods, kept)))


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill the zeros of `dims` with lengths that are as close as they can be, longest first."""
    given = [operator.index(n) for n in dims] if np.ndim(dims) else [0] * operator.index(dims)  # type: ignore[union-attr, arg-type]
    fixed = math.prod(filter(None, given))
    can_divide = nnodes > 0 and min(given, default=0) >= 0 and not nnodes % fixed
    ways = list(_factorings(nnodes // fixed, given.count(0), nnodes)) if can_divide else []
    if not ways:
        raise failure(ERR_DIMS, f"{nnodes} ranks cannot fill a grid of {given}.")
    best = iter(min(ways, key=lambda way: (max(way, default=0) - min(way, default=0), way)))
    return [length or next(best) for length in given]


def _factorings(product: int, count: int, largest: int) -> Iterator[list[int]]:
    if product == 1:
        yield [1] * count
    elif count:
        small = [n for n in range(1, math.isqrt(product) + 1) if not product % n]
        for first in {*small, *(product // n for n in small)}:
            if 1 < first <= largest:
                yield from (
                    [first, *rest] for rest in _factorings(product // first, count - 1, first)
                )


def _grid_of(place: Place) -> Grid:
    if place.grid is None:
        raise failure(ERR_TOPOLOGY, "The communicator has no Cartesian topology.")
    return place.grid


def _coordinates(place: Place, rank: int) -> list[int]:
    return list(map(int, np.unravel_index(check_rank(place, rank, "rank"), _grid_of(place).dims)))


def _rank_at(place: Place, coords: list[int]) -> int:
    """The rank at those coordinates, or `PROC_NULL` beyond an edge that does not wrap."""
    rank, (dims, periods) = 0, _grid_of(place)
    if len(coords) != len(dims):
        raise failure(ERR_ARG, f"Expected {len(dims)} coordinates, but got {coords}.")
    for coordinate, length, wraps in zip(coords, dims, periods, strict=True):
        if not wraps and not 0 <= coordinate < length:
            return PROC_NULL
        rank = rank * length + int(coordinate) % length
    return rank


def _shift(place: Place, axis: int, distance: int) -> tuple[int, int]:
    """The ranks that lie `distance` before and after this one, along `axis`."""
    own = _coordinates(place, place.rank)
    if not 0 <= axis < len(own):
        raise failure(ERR_ARG, f"direction is {axis}, but the grid has {len(own)} axes.")
    source, dest = ([*own[:axis], own[axis] + n, *own[axis + 1 :]] for n in (-distance, distance))
    return _rank_at(place, source), _rank_at(place, dest)


def neighbours(place: Place) -> list[int]:
    """The ranks before and after this one, along each axis in turn."""
    return [rank for axis in range(len(_grid_of(place).dims)) for rank in _shift(place, axis, 1)]
