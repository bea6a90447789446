"""Functions that work along some axes and treat the others alike.

Those axes must be whole, so the split moves to another axis, and each rank calls NumPy.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Hosted, Simulated
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import named_arguments
from parallel_device._functions.operand import refuse_mutation
from parallel_device._functions.registry import rule
from parallel_device._rank.context import current
from parallel_device._sharding.aligning import make_whole
from parallel_device._sharding.arguments import has_sharded, place_beside
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.dispatch import numpy_callable, unimplemented
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Axes, Tiling
from parallel_device.collectives._entry import share_quietly
from parallel_device.errors import InvalidArgumentError

# A vector given for one of these runs along the axis that is worked on, or along none. For any
# other parameter it would be broadcast against the whole array, and not fit a block.
_TAKE_VECTORS = {"axis", "kth", "q", "weights", "x"}


@rule(Family.ALONG_AXIS, Family.FOURIER, Family.REDUCTION, Family.SCAN, Family.SORT)
def along_axis(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    fn = numpy_callable(function)
    _, *others = named_arguments(fn, (x, *args), kwargs).items()
    given = {**dict(others), **dict(others).get("kwargs", {})}
    given.pop("kwargs", None)
    _check_one_large(function.name, x, given.values())
    for name, value in given.items():
        if np.ndim(value) > (1 if name in _TAKE_VECTORS else 0):
            unimplemented(f"{function.name} with an array for {name}")
    if given.get("out") is not None:
        refuse_mutation(f"{function.name} with out=")
    kwargs.pop("overwrite_input", None)  # That only permits it.
    if not x.size:  # NumPy has many special cases for this.
        results = fn(np.empty(x.shape, x.dtype), *args, **kwargs)
        return nests.map_leaves(lambda result: place_beside(result, x), results)
    axes = axes_of(x.ndim, given.get("axis"))
    leading = np.ndim(given.get("q", 0))  # Quantiles put their axes first.
    return _run(function.name, x, _Call(fn, args, kwargs, axes, leading))


@rule(np.apply_along_axis)
def _apply_along_axis(
    function: Function, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    _check_one_large(function.name, arr, [*args, *kwargs.values()])
    axes = axes_of(arr.ndim, operator.index(axis))
    return _run(function.name, arr, _UsersCall(func1d, args, kwargs, axes, leading=0))


def _run(name: str, x: Tiled, call: _Call) -> Any:
    whole = make_whole(x, call.axes)
    if whole is None:
        unimplemented(f"{name} along every axis that could be split")

    def wrap(tensor: Any) -> Tiled:
        splits: list[Axes] = [()] * tensor.ndim
        for old, new in call.kept_axes(whole.ndim, tensor.ndim).items():
            splits[new] = whole.tiling.axes[old]
        return whole.like(tensor, splits)

    return nests.map_leaves(wrap, on_ranks(name, call, whole, whole.tiling))


def _check_one_large(name: str, x: Any, others: Iterable[Any]) -> None:
    if has_sharded(list(others)) or not isinstance(x, Tiled):
        unimplemented(f"{name} with more than one large array")


@dataclass
class _Call:
    """`fn(block, *args, **kwargs)`, which works along `axes`."""

    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    axes: tuple[int, ...]
    leading: int  # The axes that the result has in front of the input's.

    def kept_axes(self, ndim: int, result_ndim: int) -> dict[int, int]:
        """Where each untouched axis is in the result."""
        change = (result_ndim - self.leading - ndim) // max(len(self.axes), 1)
        return {
            axis: self.leading + axis + change * sum(own < axis for own in self.axes)
            for axis in range(ndim)
            if axis not in self.axes
        }

    def __call__(self, block: Array, tiling: Tiling) -> Any:
        empty = [a for a, length in enumerate(block.shape) if not length and a not in self.axes]
        if not empty:
            return self.fn(block, *self.args, **self.kwargs)

        def emptied(result: Array) -> Array:
            gone = {self.kept_axes(block.ndim, result.ndim)[axis] for axis in empty}
            return result[tuple(slice(0 if a in gone else None) for a in range(result.ndim))]

        # Some functions refuse an empty block, so they get a stand-in.
        shape = [1 if axis in empty else length for axis, length in enumerate(block.shape)]
        return nests.map_leaves(emptied, self(np.ones_like(block, shape=shape), tiling))


class _UsersCall(_Call):
    """`fn` sees only real rows. As in NumPy, the first settles each row's shape and dtype."""

    def __call__(self, block: Array, tiling: Tiling) -> Any:
        [axis], context = self.axes, current("apply_along_axis")
        before, after = block.shape[:axis], block.shape[axis + 1 :]
        pending, note = [], None
        if 0 not in before + after:
            pending = [self._apply(np.moveaxis(block, axis, -1)[(0,) * (block.ndim - 1)])]
            is_plain = type(pending[0]) is np.ndarray or isinstance(pending[0], Hosted | Simulated)
            note = tiling.box(context.rank), pending[0].shape, pending[0].dtype, is_plain
        if (first := share_quietly(context, note, combine=_first_in_whole)) is None:
            raise InvalidArgumentError("apply_along_axis needs at least one row to apply to.")
        _, shape, dtype, is_plain = first
        if not is_plain:
            unimplemented("apply_along_axis of a function that gives a subclass of ndarray")

        def apply_to_row(row: Array) -> Array:
            result = np.empty(shape, dtype)
            result[...] = pending.pop() if pending else self._apply(row)
            return result

        if note is None:
            return np.empty_like(block, dtype, shape=before + shape + after)
        return np.apply_along_axis(apply_to_row, axis, block)

    def _apply(self, row: Array) -> Array:
        return cast(Array, np.asanyarray(self.fn(row, *self.args, **self.kwargs)))


def _first_in_whole(notes: Sequence[Any]) -> Any:
    return min(filter(None, notes), key=operator.itemgetter(0), default=None)
