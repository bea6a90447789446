"""How arrays of any size and layout are cut into frames that a wire can carry."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, blocks_of

_ALIGNMENT = 16


def into_frames(arrays: Sequence[Array], capacity: int) -> Iterator[list[Array]]:
    """Yield views of `arrays`, a frame's worth at a time. Equal shapes are cut alike."""
    frame: list[Array] = []
    used = 0
    for array in arrays:
        for block in blocks_of(array, capacity):
            if used + block.nbytes > capacity:
                yield frame
                frame, used = [], 0
            frame.append(block)
            used = aligned(used + block.nbytes)
    if frame:
        yield frame


def frame_bytes(blocks: Sequence[Array]) -> int:
    return sum(aligned(block.nbytes) for block in blocks)


def fill(frame: Any, blocks: Sequence[Array], start: int = 0) -> None:
    for block in blocks:
        np.ndarray(block.shape, block.dtype, frame, start)[...] = block
        start = aligned(start + block.nbytes)


def empty_into(frame: Any, blocks: Sequence[Array], start: int = 0) -> None:
    for block in blocks:
        block[...] = np.ndarray(block.shape, block.dtype, frame, start)
        start = aligned(start + block.nbytes)


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
