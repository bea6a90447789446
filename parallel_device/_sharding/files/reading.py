"""From a store into the ranks' blocks."""

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.boxes import Box, shape_of, slices_of
from parallel_device._base.progress import ProgressBar
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import Stream
from parallel_device._rank.resource import Resource
from parallel_device._sharding.files import pieces
from parallel_device._sharding.files.store import Store, for_ranks
from parallel_device._sharding.moving import Filling
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling


def read(engine: Engine, store: Store, tiling: Tiling) -> Tiled:
    """Load a store. If that is transposed, so is the result, but not the given `tiling`."""
    tiling = tiling.with_cuts(tiling.cuts[::-1]) if store.is_transposed else tiling
    blocks, label = tiling.boxes(), f"reading {store.label}"
    shared, filling = for_ranks(engine, store), Filling(engine, "load", blocks, store.dtype)
    if shared is None:
        with ProgressBar(label, store.nbytes) as progress:
            for piece in pieces.through_driver(store, store.read_unit):
                filling.deal(piece, read_in_driver(store, piece))
                progress.advance(pieces.bytes_in(store, piece))
    else:
        with ProgressBar(label, pieces.bytes_in(store, *blocks)) as progress:
            for each in pieces.rounds_of_reading(store, blocks):
                own = list(zip(each, blocks, strict=True))
                engine.run(Stream("load", _read_piece, (shared, filling.buffer), per_rank=own))
                progress.advance(pieces.bytes_in(store, *each))
    return Tiled(filling.finish(), tiling)


def read_in_driver(store: Store, box: Box) -> Array:
    values = np.empty(shape_of(box), store.dtype)
    if values.nbytes:
        store.read(box, values)
    return values


def _read_piece(own: tuple[Box | None, Box], store: Store, buffer: Resource) -> None:
    piece, block = own
    if piece is not None:
        store.read(piece, buffer.value[0][slices_of(piece, within=block)])
