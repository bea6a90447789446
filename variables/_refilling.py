"""The ranks' side of healing and resizing: they compare the copies that are left, and send them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Shape, has_data, meta_array
from parallel_device._base.boxes import Box, Boxes, shape_of, slices_of
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.resource import Resource
from parallel_device.collectives._blocks import exchange_pieces
from parallel_device.collectives._copies import fingerprint
from parallel_device.collectives._entry import share_quietly
from parallel_device.collectives._values import nest_of
from parallel_device.errors import DataLossError
from parallel_device.variables import _ops

WHOLE: Box = ()  # Stands for the block of a variable that is not sharded.

_Holders = dict[Box, list[int]]  # The ranks that still have each block.
_Transfers = dict[int, list[tuple[int, int, Box]]]  # Each rank's: a source, a target and a part.


class Move(NamedTuple):
    """What the driver knows of one variable. `held` and `wanted` are by rank."""

    name: str
    held: Sequence[Any]  # Unless it has been lost.
    wanted: Sequence[Box | None]
    blocks: list[Box]  # All that make up the value.
    old_ranks: Sequence[int | None]  # For messages.


@dataclasses.dataclass
class _Copy:
    """What a rank says of its block. Two copies agree if these are equal."""

    kind: str  # "array", "abstract", or "state" for a variable that has no value.
    content: Any  # That state, or a hash if there is another copy to compare.
    shape: Shape = ()
    dtype: Any = None
    # Its axes in memory. Sums round differently in another order, and the ranks would drift apart.
    order: Sequence[int] = dataclasses.field(default=(), compare=False)


def heal(moves: Sequence[Move], handles: list[Resource]) -> None:
    holdings = current("heal").holdings
    for handle, value in zip(handles, _refill(moves, handles), strict=True):
        if holdings.is_lost(handle):
            holdings.write(handle, value)


def cross(moves: Sequence[Move], handles: list[Resource]) -> list[Resource]:
    holdings, successors = current("resize").holdings, []
    for move, old, value in zip(moves, handles, _refill(moves, handles), strict=True):
        box = move.wanted[holdings.rank]
        shape = shape_of(box) if box else old.value_shape
        successors.append(Resource(old.label, shape, old.value_dtype, holdings.generation, value))
    return successors


def _refill(moves: Sequence[Move], handles: list[Resource]) -> list[Any]:
    """Exchange blocks with the other ranks, and return this one's new value of each variable."""
    context = current("heal")
    has = [not context.holdings.is_lost(handle) for handle in handles]
    holders = share_quietly(context, has, combine=functools.partial(_find_holders, moves))
    copies = [
        _describe(handle, has_rivals=len(by_box[move.held[context.rank]]) > 1) if own else None
        for move, handle, own, by_box in zip(moves, handles, has, holders, strict=True)
    ]
    plans = share_quietly(context, copies, combine=functools.partial(_plan, moves, holders))
    listed = zip(moves, handles, plans, strict=True)
    return [_transfer(context, move, handle, *plan) for move, handle, plan in listed]


def _describe(handle: Resource, has_rivals: bool) -> _Copy:
    value = _ops.value_or_state(handle)
    if not hasattr(value, "dtype"):
        return _Copy("state", value)
    kind = "array" if has_data(value) else "abstract"
    strides = value.strides if kind == "array" else (0,) * value.ndim
    order = sorted(range(value.ndim), key=lambda axis: -abs(strides[axis]))
    return _Copy(kind, has_rivals and fingerprint(value), value.shape, value.dtype, order)


def _transfer(
    context: StepContext, move: Move, handle: Resource, like: _Copy, transfers: _Transfers
) -> Any:
    if like.kind == "state":
        return like.content
    me, is_abstract = context.rank, like.kind == "abstract"
    have, want = None if context.holdings.is_lost(handle) else move.held[me], move.wanted[me]
    old: Any = None if have is None else _ops.read_variable(handle)
    if have is not None:
        old = meta_array(old.shape, old.dtype) if is_abstract else np.asarray(old)
    new: Any = None
    if want not in (None, have):
        shape = shape_of(want) if want else like.shape
        allocate: Any = meta_array if is_abstract else np.empty
        memory = allocate([shape[axis] for axis in like.order], like.dtype)
        new = memory.transpose(np.argsort(like.order))
    outgoing, incoming = collections.defaultdict(list), collections.defaultdict(list)
    for source, target, part in transfers.get(me, ()):
        if source == me:
            outgoing[target].append(old[slices_of(part, within=have)].transpose(like.order))
        if target == me:
            incoming[source].append(new[slices_of(part, within=want)].transpose(like.order))
    if transfers:
        exchange_pieces(dict(outgoing), dict(incoming), is_abstract)
    if new is None:
        return None if want is None else context.holdings.read(handle)
    memory.setflags(write=False)
    new.setflags(write=False)
    component = context.component
    return component.store(nest_of([new], nests.LEAF, is_abstract, component, context.meter))


def _find_holders(moves: Sequence[Move], notes: Sequence[list[bool]]) -> list[_Holders]:
    found = []
    for move, has in zip(moves, zip(*notes, strict=True), strict=True):
        holders: _Holders = {}
        for rank in itertools.compress(itertools.count(), has):
            holders.setdefault(move.held[rank], []).append(rank)
        for box in sorted({*move.blocks} - holders.keys()):
            if not holders or 0 not in shape_of(box):
                block = ", ".join(f"{start}:{stop}" for start, stop in box)
                what = f"its block [{block}]" if box else "it"
                raise DataLossError(
                    f"Cannot refill {move.name}: no copy of {what} is left. Restore a checkpoint."
                )
        found.append(holders)
    return found


def _plan(
    moves: Sequence[Move], holders: list[_Holders], notes: Sequence[list[_Copy]]
) -> list[tuple[_Copy, _Transfers]]:
    plans = []
    for move, by_box, copies in zip(moves, holders, zip(*notes, strict=True), strict=True):
        first = min(map(min, by_box.values()))
        for rank, rival in ((rank, ranks[0]) for ranks in by_box.values() for rank in ranks):
            rival = rival if copies[rank].kind == copies[first].kind else first
            if copies[rank] != copies[rival]:
                raise DataLossError(
                    f"Cannot refill {move.name}: rank {move.old_ranks[rival]} and rank "
                    f"{move.old_ranks[rank]} hold different values, so neither can be trusted."
                )
        plans.append((copies[first], _route(move, by_box)))
    return plans


def _route(move: Move, holders: _Holders) -> _Transfers:
    """Plan the transfers. A rank takes what it can from itself, and other holders take turns."""
    blocks, by_rank = list(holders), collections.defaultdict(list)
    index, turns = Boxes(blocks), [itertools.cycle(ranks) for ranks in holders.values()]
    own = {rank: box for box, ranks in holders.items() for rank in ranks}
    for target, want in enumerate(move.wanted):
        if want is not None and own.get(target) != want:
            for number, part in index.overlaps(want).items():
                source = target if own.get(target) == blocks[number] else next(turns[number])
                for rank in {source, target}:
                    by_rank[rank].append((source, target, part))
    return by_rank
