"""The functions that are indexing by another name."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from parallel_device._base.arrays import along
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._sharding.aligning import align
from parallel_device._sharding.arguments import as_operand, as_strong_operand, has_sharded
from parallel_device._sharding.blocks import blockwise
from parallel_device._sharding.composing import with_one_axis
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.rules.index_parsing import is_array
from parallel_device._sharding.rules.indexing import indexed
from parallel_device._sharding.tiled import Tiled
from parallel_device.errors import InvalidArgumentError


@rule(np.take)
def _take(
    function: Function, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise"
) -> Any:
    np.take([0], 0, mode=mode)  # NumPy finds any mistake in it.
    if out is not None or mode not in ("raise", "wrap", "clip"):
        unimplemented("This form of take")
    a, axis = _with_an_axis(a, axis)
    if not isinstance(indices, Tiled | np.ndarray):
        indices = as_operand(indices) if has_sharded(indices) else np.asarray(indices, np.intp)
    if indices.dtype.kind not in "iu" or (mode != "raise" and indices.dtype != np.intp):
        indices = indices.astype(np.intp, casting="same_kind")
    length = a.shape[axis]
    if 0 in a.shape[:axis]:  # NumPy then never looks at the indices.
        shape = *a.shape[:axis], *indices.shape, *a.shape[axis + 1 :]
        return np.reshape(a, shape)
    if mode != "raise" and length:
        indices = indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)
    return indexed(a, along(axis, indices))


@rule(np.take_along_axis)
def _take_along_axis(function: Function, arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = with_one_axis(arr, axis)
    sample = np.zeros((1,) * indices.ndim, indices.dtype)
    np.take_along_axis(np.zeros((1,) * arr.ndim), sample, axis)  # NumPy finds any mistake.
    if arr.ndim == 1 or (isinstance(arr, Tiled) and arr.tiling.axes[axis]):
        others = [np.arange(1 if a == axis else length) for a, length in enumerate(arr.shape)]
        grid = np.ix_(*others)
        return indexed(arr, (*grid[:axis], indices, *grid[axis + 1 :]))
    source: list[Hashable] = ["source" if label == axis else label for label in range(arr.ndim)]
    output = range(indices.ndim)
    try:
        np.broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for x in (arr, indices)))
    except ValueError:
        raise IndexError(f"Indices of shape {indices.shape} do not fit {arr.shape}.") from None
    operands, tiling = align([arr, indices], [source, output], output, unsplit=["source"])
    return blockwise(function, (*operands, axis), tiling)


@rule(np.compress)
def _compress(function: Function, condition: Any, a: Any, axis: Any = None) -> Any:
    if function.call is not np.compress:  # As a method, the array comes first.
        condition, a = a, condition
    condition = as_strong_operand(condition)
    if condition.ndim != 1:
        raise InvalidArgumentError(f"The condition must be 1-d, not of shape {condition.shape}.")
    a, axis = _with_an_axis(a, axis)
    mask = condition if condition.dtype == bool else condition.astype(bool)
    length = min(len(mask), a.shape[axis])
    if len(mask) > length and mask[length:].any():
        return np.take(a, np.flatnonzero(mask), axis)  # For its error.
    return indexed(a[along(axis, slice(length))], along(axis, mask[:length]))


@composite(np.extract)
def _extract(function: Function, condition: Any, arr: Any) -> Any:
    return np.compress(np.ravel(condition), np.ravel(arr))


@rule(np.choose)
def _choose(
    function: Function, a: Any, choices: Any, out: Any = None, mode: Any = "raise"
) -> Tiled:
    if out is not None:
        unimplemented("choose with out")
    is_stacked = is_array(choices)
    values = [as_strong_operand(a), *([choices] if is_stacked else map(as_operand, choices))]
    labels: list[list[Hashable]] = [list(range(-np.ndim(value), 0)) for value in values]
    if is_stacked:
        labels[1][:1] = ["choice"]
    output = range(-max(len(own) - ("choice" in own) for own in labels), 0)
    (a, *choices), tiling = align(values, labels, output, unsplit=["choice"])
    args = a, choices[0] if is_stacked else choices
    return blockwise(np.choose, args, tiling, kwargs={"mode": mode})


def _with_an_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """To these functions, a 0-d array is a vector."""
    a = as_strong_operand(a)
    return with_one_axis(a if a.ndim else a[None], axis)
