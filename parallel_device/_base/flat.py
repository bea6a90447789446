"""An array's elements in row-major order, as reductions take them, without a copy of the whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base.arrays import Adapted, Array

# This much stays in the cache, and is what counts as a small buffer.
CHUNK_BYTES = 256 * 1024


class Strided:
    """A stretch of an array that is not contiguous. Slicing is free, and `np.asarray` copies."""

    def __init__(self, array: Array, span: range) -> None:
        self._array, self._span = array, span
        self.dtype, self.size, self.nbytes = array.dtype, len(span), len(span) * array.itemsize

    def __getitem__(self, index: slice | tuple[slice]) -> Strided:
        chunk = index[0] if isinstance(index, tuple) else index
        return Strided(self._array, self._span[chunk])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        blocks = _blocks(self._array, self._span.start, self._span.start + self.size)
        return blocks[0].ravel() if len(blocks) == 1 else np.concatenate(blocks, axis=None)


Flat = Array | Strided


def flatten(array: Array) -> Flat:
    if array.nbytes <= CHUNK_BYTES or array.flags.c_contiguous or isinstance(array, Adapted):
        return array.ravel()
    return Strided(array, range(array.size))


def chunks_of(flat: Array) -> list[slice]:
    length = CHUNK_BYTES // flat.itemsize
    return [slice(start, start + length) for start in range(0, flat.size, length)]


def _blocks(array: Array, start: int, stop: int) -> list[Array]:
    """Views that hold the elements from `start` to `stop`: whole rows, between parts of two."""
    if start == stop:
        return [array[:0]]
    if array.ndim == 1:
        return [array[start:stop]]
    row = array.size // len(array)
    (first, skipped), (last, kept) = divmod(start, row), divmod(stop - 1, row)
    if first == last:
        return _blocks(array[first], skipped, kept + 1)
    head, tail = _blocks(array[first], skipped, row), _blocks(array[last], 0, kept + 1)
    return [*head, array[first + 1 : last], *tail]
