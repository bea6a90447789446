"""Getting points to the ranks that own them, for reading and for writing."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_device._base.arrays import Array, Shape, cut
from parallel_device._base.boxes import slices_of
from parallel_device._rank.commands import Execute, Run
from parallel_device._rank.context import current, own_position
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Axes, Cut, Tiling
from parallel_device.collectives._entry import share_quietly

# A larger host array is place_beside by a step of its own, which can send it in instalments.
_MOST_BYTES_WITH_STEP = 8 * 1024 * 1024
# Up to this many blocks, a pass over the points for each is quicker than searching or sorting.
_FEW_BLOCKS = 4


def broadcasting_step(
    name: str, x: Tiled, operands: Sequence[tuple[Any, Tiling]], kind: type[Execute] = Run
) -> Callable[[Callable[..., Any]], Any]:
    """Prepare a step whose function gets the block of `x`, and then each operand's.

    An operand is cut like the tiling to whose shape it broadcasts.
    """
    tensors: dict[int, Any] = {0: x.tensor}
    pieces: list[dict[int, Array]] = [{} for _ in range(x.engine.layout.size)]
    for place, (operand, target) in enumerate(operands, 1):
        cuts = zip(operand.shape, target.cuts[len(target.cuts) - operand.ndim :], strict=True)
        tiling = target.with_cuts([c if n == sum(c.lengths) else Cut.whole(1) for n, c in cuts])
        if isinstance(operand, Tiled) or operand.nbytes > _MOST_BYTES_WITH_STEP:
            tensors[place] = conform(x.engine, operand, tiling).tensor
        else:
            for own, box in zip(pieces, tiling.boxes(), strict=True):
                own[place] = operand[slices_of(box)]
    return lambda fn: x.engine.run(
        kind(name, functools.partial(_in_order, fn), (tensors,), per_rank=pieces)
    )


def _in_order(fn: Callable[..., Any], pieces: dict[int, Array], blocks: dict[int, Array]) -> Any:
    operands = pieces | blocks
    return fn(*(operands[place] for place in sorted(operands)))


def check_bounds(lowest: int, highest: int, length: int) -> None:
    for index in (lowest, highest):
        if not -length <= index < length:
            raise IndexError(f"Index {index} is out of bounds for an axis of size {length}.")


class Turn(NamedTuple):
    """One round of an exchange."""

    places: Array  # Which of this rank's points go now, by owner and then in their own order.
    sent: Array  # How many go to each owner.
    received: Array  # How many come from each sender.


class Route:
    """Inside a step: this rank's points in an array, and who owns each."""

    def __init__(self, tiling: Tiling, axes: Sequence[int], indices: Sequence[Array]) -> None:
        self._tiling = tiling
        self.owners = tiling.splitting(axes)  # The mesh axes along which they differ.
        cuts, box = [tiling.cuts[axis] for axis in axes], tiling.box(own_position())
        self._origins = [box[axis][0] for axis in axes]
        self._largest = math.prod(max(own.lengths) for own in cuts)
        self._me = tiling.position(own_position(), self.owners)
        self._blocks = tiling.count(self.owners)
        self.group = tiling.group(self.owners)
        self.shape = np.broadcast_shapes(*(index.shape for index in indices))
        self.coordinates: list[Array] = []
        owners = np.zeros(self.shape, np.min_scalar_type(self._blocks))
        for index, own in zip(indices, cuts, strict=True):
            index = _from_start(np.asarray(index), sum(own.lengths), self.shape)
            _add_block_numbers(owners, index, own)
            self.coordinates.append(np.broadcast_to(index, self.shape).reshape(-1))
        self._owner_of = owners.ravel()

    def owned(self) -> Array:
        """The places of the points that lie in this rank's block."""
        return np.flatnonzero(self._owner_of == self._me)

    def order(self) -> Array:
        """The places of all the points, one owner's after another's."""
        if self._blocks > _FEW_BLOCKS:
            return np.argsort(self._owner_of, kind="stable")  # For small integers, a counting sort.
        return np.concatenate([np.flatnonzero(self._owner_of == k) for k in range(self._blocks)])

    def at(self, places: Array) -> list[Array]:
        return [index.take(places) for index in self.coordinates]

    def in_block(self, coordinates: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(coordinates, self._origins, strict=True)
        return tuple(index - origin if origin else index for index, origin in pairs)

    def turns(self, senders: Axes) -> Iterator[Turn] | None:
        """The rounds that bring each owner its points in order, or None if none has to move.

        There are several if many ranks have points in one block, so that its owner has room.
        """
        counts = self._counts()
        group = self._tiling.group(senders)
        table = share_quietly(current("indexing"), counts, group, combine=np.array)
        if senders == self.owners and table.trace() == table.sum():
            return None
        return self._rounds(table, self._tiling.position(own_position(), senders))

    def _rounds(self, table: Array, sender: int) -> Iterator[Turn]:
        """Each owner has a queue, of one sender's points after another's. A round takes a part."""
        order, counts = self.order(), table[sender]
        ends = table.cumsum(axis=0)
        room = max(2 * int(table.sum()) // len(table), self._largest, 1)
        if ends.max() <= room:
            yield Turn(order, counts, table[:, self._me])
            return
        queues, starts = cut(order, counts.tolist()), ends - table
        for served in range(0, ends.max(), room):
            first, last = ((bound - starts).clip(0, table) for bound in (served, served + room))
            parts = zip(queues, first[sender], last[sender], strict=True)
            places = np.concatenate([queue[start:stop] for queue, start, stop in parts])
            yield Turn(places, (last - first)[sender], (last - first)[:, self._me])

    def _counts(self) -> Array:
        if self._blocks > _FEW_BLOCKS:
            return np.bincount(self._owner_of, minlength=self._blocks)
        return np.array([np.count_nonzero(self._owner_of == k) for k in range(self._blocks)])


def _from_start(index: Array, length: int, shape: Shape) -> Array:
    """Check an index, and count it from the start. As in NumPy, only if there are any points."""
    index = index.astype(np.intp, copy=False)
    if 0 in shape:
        return index
    if index.view(np.uintp).max() < length:  # A negative value looks huge.
        return index
    check_bounds(int(index.min()), int(index.max()), length)
    return cast(Array, index + length * (index < 0))


def _add_block_numbers(owners: Array, index: Array, own: Cut) -> None:
    """Append one axis's digit to the owners' positions."""
    edges = np.cumsum(own.lengths[:-1], dtype=np.intp)
    owners *= len(own.lengths)
    if len(own.lengths) > 8 * _FEW_BLOCKS:
        owners += np.searchsorted(edges, index, "right").astype(owners.dtype)
    else:
        for edge in edges:
            owners += index >= edge
