"""From the ranks' blocks into a store."""

from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.boxes import (
    Box,
    Boxes,
    contains,
    holders_of,
    overlap,
    shape_of,
    slices_of,
)
from parallel_device._base.progress import ProgressBar
from parallel_device._rank.commands import Stream
from parallel_device._sharding.files import pieces
from parallel_device._sharding.files.store import Store, for_ranks
from parallel_device._sharding.tiled import Tiled
from parallel_device.collectives._blocks import exchange_blocks


def write(x: Tiled, store: Store) -> None:
    """Save `x` in a store. It must already be transposed if the store is."""
    shared = for_ranks(x.engine, store) if store.has_even_chunks else None
    blocks = x.tiling.boxes()
    with ProgressBar(f"writing {store.label}", store.nbytes) as progress:
        if shared is None:
            for piece in pieces.through_driver(store, store.write_unit):
                store.write(piece, _fetch(x, blocks, piece))
                progress.advance(pieces.bytes_in(store, piece))
        else:
            for each in pieces.rounds_of_writing(store, blocks):
                _write_round(x, blocks, shared, each)
                progress.advance(pieces.bytes_in(store, *each))


def _write_round(x: Tiled, blocks: list[Box], store: Store, each: pieces.Round) -> None:
    """A rank first gets the others' parts of its piece, if it lacks any."""
    own, nothing = list(zip(each, blocks, strict=True)), ((0, 0),) * x.ndim
    lacking = [piece if piece and not contains(block, piece) else nothing for piece, block in own]
    exchange = (Boxes(blocks), Boxes(lacking), x.tiling.holders) if {*lacking} != {nothing} else ()
    x.engine.run(Stream("save", _write_piece, (x.tensor, store, *exchange), own, fetches=True))


def _write_piece(own: tuple[Box | None, Box], values: Array, store: Store, *exchange: Any) -> None:
    piece, block = own
    received = exchange_blocks(values, *exchange) if exchange else None
    if piece is not None:
        is_own = contains(block, piece)
        store.write(piece, np.asarray(values[slices_of(piece, block)] if is_own else received))


def _fetch(x: Tiled, blocks: list[Box], piece: Box) -> Array:
    parts = {ranks[0]: overlap(block, piece) for block, ranks in holders_of(blocks).items()}
    own = [(parts.get(rank), block) for rank, block in enumerate(blocks)]
    fetched = x.engine.run(Stream("save", _cut_out, (x.tensor,), own, fetches=True))
    values = np.empty(shape_of(piece), x.dtype)
    for rank, part in parts.items():
        if part is not None:
            values[slices_of(part, within=piece)] = fetched[rank]
    return values


def _cut_out(own: tuple[Box | None, Box], values: Array) -> Array | None:
    part, block = own
    return None if part is None else np.asarray(values[slices_of(part, within=block)])
