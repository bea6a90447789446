"""Getting blocks onto the ranks that need them: from the driver, or from other ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._backends.threads.backend import ThreadBackend
from parallel_device._base import nests
from parallel_device._base.arrays import Array, as_array
from parallel_device._base.boxes import Box, Boxes, overlap, shape_of, slices_of
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import Compute, CopyOn, Execute, Run, Stream
from parallel_device._rank.context import current
from parallel_device._rank.resource import Resource
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives._blocks import exchange_blocks

# A larger array, on its way to Ray, goes about this many bytes at a time.
_INSTALMENT_BYTES = 8 * 1024 * 1024


def place(engine: Engine, array: Any, tiling: Tiling) -> Any:
    plain = as_array(array)
    if isinstance(engine.backend, ThreadBackend) or plain.nbytes <= _INSTALMENT_BYTES:
        blocks = [plain[slices_of(box)] for box in tiling.boxes()]
        return engine.run(CopyOn("shard", nests.LEAF, per_rank=blocks))
    filling = Filling(engine, "shard", tiling.boxes(), plain.dtype)
    # Go through the array in the order in which it lies in memory.
    axis = max(range(plain.ndim), key=lambda a: (plain.shape[a] > 1, abs(plain.strides[a])))
    step = max(1, _INSTALMENT_BYTES * plain.shape[axis] // plain.nbytes)
    for start in range(0, plain.shape[axis], step):
        band = tuple(
            (start, start + step) if a == axis else (0, n) for a, n in enumerate(plain.shape)
        )
        filling.deal(band, plain[slices_of(band)])
    return filling.finish()


class Filling:
    """Blocks that are filled over several steps, and then become a tensor without a copy."""

    def __init__(self, engine: Engine, name: str, boxes: list[Box], dtype: np.dtype[Any]) -> None:
        self._engine, self._name, self._boxes = engine, name, boxes
        self.buffer = engine.run(Stream(name, _allocate, (dtype,), per_rank=boxes))

    def deal(self, piece: Box, values: Array) -> None:
        """Send each rank what it needs of a piece that the driver has."""
        parts = [overlap(box, piece) for box in self._boxes]
        own = [
            (slices_of(part, within=box), values[slices_of(part, within=piece)]) if part else None
            for part, box in zip(parts, self._boxes, strict=True)
        ]
        self._engine.run(Stream(self._name, _fill, (self.buffer,), per_rank=own))

    def finish(self) -> Any:
        return self._engine.run(Stream(self._name, _hand_over, (self.buffer,)))


def move(blocks: Any, tiling: Tiling, sources: Sequence[Box], targets: Sequence[Box]) -> Execute:
    """The command after which rank r, which holds block `sources[r]`, holds `targets[r]`."""
    pairs = list(zip(sources, targets, strict=True))
    if all(overlap(have, want) == want or 0 in shape_of(want) for have, want in pairs):
        return Compute("reshard", _cut_out, (blocks,), per_rank=pairs)
    return Run("reshard", exchange_blocks, (blocks, Boxes(sources), Boxes(targets), tiling.holders))


def _cut_out(boxes: tuple[Box, Box], block: Array) -> Any:
    have, want = boxes
    if 0 in shape_of(want):
        return np.empty_like(block, shape=shape_of(want))
    return block[slices_of(want, within=have)]


def _allocate(box: Box, dtype: np.dtype[Any]) -> Resource:
    buffer = Resource("a buffer", (), dtype, current("shard").holdings.generation)
    buffer.value = [np.empty(shape_of(box), dtype)]  # Nobody can read it until it is handed over.
    return buffer


def _fill(part: tuple[Any, Array] | None, buffer: Resource) -> None:
    if part is not None:
        buffer.value[0][part[0]] = part[1]


def _hand_over(buffer: Resource) -> Any:
    return buffer.value.pop()
