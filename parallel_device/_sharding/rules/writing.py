"""Writing with any index: `x[index] = value` and `ufunc.at`. All checks come before the write."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape, as_array, meta_array
from parallel_device._rank.commands import Compute, CopyOff, Run
from parallel_device._sharding.arguments import as_operand, has_sharded
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.rules.index_parsing import (
    ParsedIndex,
    Points,
    is_array,
    items_of,
    names_fields,
    parse_index,
)
from parallel_device._sharding.rules.indexing import tiling_of_fields
from parallel_device._sharding.rules.routing import broadcasting_step, check_bounds
from parallel_device._sharding.rules.scattering import Target, write_masked, write_points
from parallel_device._sharding.tiled import Tiled, conform
from parallel_device._sharding.tiling import Axes, Cut, Tiling
from parallel_device.errors import InvalidArgumentError

Write = Callable[[bool], Tiled]


def plan_write(x: Tiled, index: Any, value: Any, ufunc: np.ufunc | None = None) -> Write:
    """Check `x[index] = value`, or `ufunc.at(x, index, value)`, and put the operands in place.

    The result writes, in one step. It takes whether that may use the memory of `x`.
    """
    fields, tiling, dtype = ..., x.tiling, x.dtype
    if names_fields(index):
        fields, index = index, ...
        tiling, dtype = tiling_of_fields(x, fields), meta_array((), dtype)[fields].dtype
    items = items_of(index, tiling.shape)
    parsed = parse_index(items, tiling, ints_are_points=True)
    value = _assigned(value, dtype) if ufunc is None else _operand(ufunc, value, dtype)
    if ufunc is None:
        _check_axes(items, tiling.shape, value.ndim)
    if not parsed.arrays:  # Then it is all one point, on a new axis.
        parsed = ParsedIndex([None, *parsed.basic], {0: np.array(0)}, 0)
    target = Target(tiling, fields, parsed.basic, ufunc)
    return _plan_masked(x, target, parsed, value) or _plan_points(x, target, parsed, value)


def _assigned(value: Any, dtype: np.dtype[Any]) -> Any:
    if not has_sharded(value):
        return as_array(np.asarray(value, dtype))
    value = as_operand(value)
    return value if value.dtype == dtype else value.astype(dtype)


def _operand(ufunc: np.ufunc, value: Any, dtype: np.dtype[Any]) -> Any:
    """NumPy finds any mistake in the types. A unary ufunc gets a value that it never uses."""
    given = [] if value is None else [as_operand(value) if has_sharded(value) else value]
    given = [one if isinstance(one, Tiled) else np.asarray(one) for one in given]
    samples = [np.ones((), one.dtype) if one.ndim or has_sharded(one) else one for one in given]
    with np.errstate(all="ignore"):
        ufunc.at(np.ones(1, dtype), [0], *samples)
    if ufunc is np.power and dtype.kind in "biu" and given[0].dtype.kind == "i" and given[0].size:
        ufunc.at(np.ones(1, dtype), [0], np.asarray(given[0].min()))  # It may be negative.
    [value] = given or [0]
    return value if isinstance(value, Tiled) else as_array(value)


def _check_axes(items: list[Any], shape: Shape, ndim: int) -> None:
    """With two kinds of index, NumPy refuses a value's leading axes even if their length is 1."""
    if ndim and [type(item) for item in items] == [int] * len(shape):
        raise InvalidArgumentError("One element cannot be set to a sequence.")
    mask: Any = items[0] if len(items) == 1 else None
    if ndim > 1 and is_array(mask) and mask.dtype == bool and mask.shape == shape:
        raise TypeError(f"A boolean index takes a value of 0 or 1 axes, but got one of {ndim}.")


def _plan_masked(x: Tiled, target: Target, parsed: ParsedIndex, value: Any) -> Write | None:
    """With one mask, each rank finds its own points, if it can tell which values are theirs."""
    if (lone := parsed.lone_mask()) is None:
        return None
    (axis, mask), view = lone, target.view
    points = Points(tuple(range(axis, axis + mask.ndim)), [], (1,), parsed.place)
    varies = _varies(value, points, len(view.cuts))
    if varies and view.splitting(points.axes[1:]):
        return None
    tiling, cut = view.with_cuts(view.cuts[axis : axis + mask.ndim]), Cut.whole(1)
    if varies:
        mask = conform(x.engine, mask, tiling)
        counts = x.engine.run(CopyOff(_count, (mask.tensor,)))
        [cut] = view.measured([(count,) for count in counts], [view.axes[axis]]).cuts
        points = points._replace(shape=(sum(cut.lengths),))
    values = view.with_cuts(points.among([cut], view.cuts))
    operands = [(_fit_value(value, target, points), values), (mask, tiling)]
    step = broadcasting_step(target.name, x, operands, Compute)
    target = dataclasses.replace(target, points=points, varies=varies)
    return lambda in_place: Tiled(step(functools.partial(write_masked, target, in_place)), x.tiling)


def _plan_points(x: Tiled, target: Target, parsed: ParsedIndex, value: Any) -> Write:
    points, view = parsed.points(), target.view
    value = _fit_value(value, target, points)
    _check_indices(x, points, view.shape)
    varies = _varies(value, points, len(view.cuts))
    senders = _senders(view, points, value if varies else np.zeros(()))
    # Only the first axis that has several points is split, so that the ranks' follow in order.
    first = next((axis for axis, length in enumerate(points.shape) if length != 1), 0)
    if senders and 2 * points.shape[first] <= view.count(senders) and points.shape[first + 1 :]:
        (points, value), first = _flattened(points, value, len(view.cuts), varies), 0
    cuts = list(map(Cut.whole, points.shape))
    if senders:
        cuts[first] = _cut_of_points(view, points, first, senders)
    operands = [(value, view.with_cuts(points.among(cuts, view.cuts)))]
    operands += [(index, view.with_cuts(cuts)) for index in points.indices]
    step = broadcasting_step(target.name, x, operands, Run if senders else Compute)
    target = dataclasses.replace(target, points=points._replace(indices=[]), varies=varies)
    write = functools.partial(write_points, target, senders)
    return lambda in_place: Tiled(step(functools.partial(write, in_place)), x.tiling)


def _fit_value(value: Any, target: Target, points: Points) -> Any:
    """Check a value against the selection's shape, and flip it where the index runs backwards."""
    shape = tuple(points.among(points.shape, target.view.shape))
    extra = value.ndim - len(shape)
    if extra > 0 and target.ufunc is None and math.prod(value.shape[extra:]) == value.size:
        value = value.reshape(value.shape[extra:])
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(own not in (1, length) for own, length in pairs):
        raise InvalidArgumentError(
            f"A value of shape {value.shape} does not broadcast to the selection's, {shape}."
        )
    backwards = points.among([False] * len(points.shape), target.backwards)
    flipped = tuple(axis for axis in range(-value.ndim, 0) if backwards[axis])
    return np.flip(value, flipped) if flipped else value


def _varies(value: Any, points: Points, view_ndim: int) -> bool:
    """Whether the points get different values."""
    is_own = points.among([True] * len(points.shape), [False] * view_ndim)
    return any(own and n != 1 for own, n in zip(is_own[::-1], value.shape[::-1], strict=False))


def _check_indices(x: Tiled, points: Points, shape: Shape) -> None:
    if 0 in points.shape:
        return
    for axis, index in zip(points.axes, points.indices, strict=True):
        if isinstance(index, Tiled):
            found = x.engine.run(CopyOff(_extremes, (index.tensor,)))
        else:
            found = [_extremes(index)]
        for lowest, highest in filter(None, found):
            check_bounds(lowest, highest, shape[axis])


def _senders(view: Tiling, points: Points, value: Any) -> Axes:
    """The mesh axes over which the points are shared out. If they are few, every rank has all."""
    size = math.prod(points.shape)
    if size <= 1 or max(size, value.size) < LARGE_ELEMENTS:
        return ()
    used = (
        name for v in (*points.indices, value) if isinstance(v, Tiled) for name in v.tiling.used
    )
    copies = dict.fromkeys(name for name in used if name in view.unused)
    return *copies, *view.splitting(points.axes)


def _cut_of_points(view: Tiling, points: Points, axis: int, senders: Axes) -> Cut:
    """As an index is cut already, if one will do."""
    for index in points.indices:
        if isinstance(index, Tiled) and index.shape == points.shape:
            cut = index.tiling.cuts[axis]
            if cut.axes == senders:
                return cut
    return view.even_cut(points.shape[axis], senders)


def _flattened(points: Points, value: Any, view_ndim: int, varies: bool) -> tuple[Points, Any]:
    start, stop = points.place, points.place + len(points.shape)
    shape = (1,) * (view_ndim - len(points.axes) + len(points.shape) - value.ndim) + value.shape
    size = math.prod(points.shape)
    if varies:
        value = np.broadcast_to(value, shape[:start] + points.shape + shape[stop:])
    value = value.reshape(*shape[:start], size if varies else 1, *shape[stop:])
    indices = [np.broadcast_to(index, points.shape).ravel() for index in points.indices]
    return points._replace(indices=indices, shape=(size,)), value


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _extremes(index: Array) -> tuple[int, int] | None:
    index = index.astype(np.intp, copy=False) if index.dtype == np.uint64 else index
    return (int(index.min()), int(index.max())) if index.size else None
