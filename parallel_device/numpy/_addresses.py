"""Where the elements of a view would lie in NumPy's memory, which relates views of any form."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from parallel_device._base.arrays import Shape
from parallel_device._sharding.views import NEW, StridedView


class Addresses(NamedTuple):
    """In bytes, from the start of the array that owns the memory."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def through(self, view: StridedView) -> Addresses:
        """Those of a view of these elements."""
        offset = self.offset + sum(map(operator.mul, view.starts, self.strides))
        return Addresses(offset, view.shape, view.strides(self.strides))

    def transposed(self, order: Sequence[int]) -> Addresses:
        return self.through(StridedView.whole(self.shape).transposed(order))

    def flattened(self) -> Addresses | None:
        """The same along one axis, if in row-major order they are evenly spaced."""
        axes = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        if not axes or 0 in self.shape:
            return None
        count, stride = axes.pop()
        for length, outer in reversed(axes):
            if outer != count * stride:
                return None
            count *= length
        return Addresses(self.offset, (count,), (stride,))

    def view_showing(self, wanted: Addresses) -> StridedView | None:
        """The strided view of these elements that has just those addresses, if there is one."""
        axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        if 0 in self.shape or 0 in wanted.shape or not all(self.strides[a] for a in axes):
            return None
        axes.sort(key=lambda axis: -abs(self.strides[axis]))
        starts = [0] * len(self.shape)
        lowest = sum(min(0, self.strides[axis] * (self.shape[axis] - 1)) for axis in axes)
        rest = wanted.offset - self.offset - lowest
        for axis in axes:
            count, rest = divmod(rest, abs(self.strides[axis]))
            if not 0 <= count < self.shape[axis]:
                return None
            starts[axis] = count if self.strides[axis] > 0 else self.shape[axis] - 1 - count
        runs = []
        for length, stride in zip(wanted.shape, wanted.strides, strict=True):
            if length == 1:
                runs.append((NEW, 1, 1))
                continue
            for axis in axes:
                step, odd = divmod(stride, self.strides[axis])
                if step and not odd and 0 <= starts[axis] + step * (length - 1) < self.shape[axis]:
                    runs.append((axis, step, length))
                    axes.remove(axis)
                    break
            else:
                return None
        return None if rest else StridedView.of(starts, runs)
