"""What a NumPy index means: a view of the array, and then the points that arrays pick in that."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_device._base.arrays import Shape, meta_array
from parallel_device._sharding.arguments import as_operand, has_sharded
from parallel_device._sharding.tiling import Tiling
from parallel_device._sharding.views import is_integer, span_within, with_plain_bounds

T = TypeVar("T")
Basic = int | slice | None


class Points(NamedTuple):
    """Integer arrays, on the host or the ranks, that index these axes together."""

    axes: tuple[int, ...]
    indices: list[Any]
    shape: Shape  # To which they broadcast.
    place: int  # Where that shape begins in the result's.

    def among(self, own: Sequence[T], of_array: Sequence[T]) -> list[T]:
        """Something for each axis of the result, from the points' own axes and the array's."""
        others = [item for axis, item in enumerate(of_array) if axis not in self.axes]
        return [*others[: self.place], *own, *others[self.place :]]


class ParsedIndex(NamedTuple):
    basic: list[Basic]  # Makes the view. The axes that arrays index stay whole.
    arrays: dict[int, Any]  # By the axis of the view at which each begins.
    place: int

    def lone_mask(self) -> tuple[int, Any] | None:
        masks = [(axis, array) for axis, array in self.arrays.items() if array.dtype == bool]
        return masks[0] if len(masks) == len(self.arrays) == 1 else None

    def points(self) -> Points:
        indices: dict[int, Any] = {}
        for axis, array in self.arrays.items():
            indices |= enumerate(np.nonzero(array) if array.dtype == bool else [array], axis)
        shapes = [index.shape for index in indices.values()]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(f"Indices of shapes {shapes} do not broadcast together.") from None
        return Points(tuple(indices), list(indices.values()), shape, self.place)


def items_of(index: Any, shape: Shape) -> list[Any]:
    """The index as None, ellipses, slices, ints and arrays. Only arrays' values go unchecked."""
    items = list(map(_item, index if isinstance(index, tuple) else [index]))
    meta_array(shape)[tuple(one for item in items for one in _stand_ins(item))]
    return items


def parse_index(items: list[Any], tiling: Tiling, *, ints_are_points: bool) -> ParsedIndex:
    """Part the items into a view and arrays. An int on a split axis may count as an array."""
    basic: list[Basic] = []
    arrays: dict[int, Any] = {}
    shape, axis, view_axis = tiling.shape, 0, 0
    for item in _without_ellipsis(items, len(shape)):
        taken = _axes_taken(item)
        if isinstance(item, int) and ints_are_points and tiling.cuts[axis].axes:
            item = np.array(item)
        if is_array(item):
            arrays |= enumerate(_arrays_for(item, shape[axis : axis + taken]), view_axis)
            basic += [slice(None)] * taken if taken else [None]
            view_axis += taken or 1
        else:
            basic.append(item)
            view_axis += not isinstance(item, int)
        axis += taken
    return ParsedIndex(basic, arrays, 0 if _is_scattered(items) else min(arrays, default=0))


def rising(span: range) -> range:
    return span[::-1] if span.step < 0 else span


def within(span: range, bounds: tuple[int, int]) -> slice:
    """The part of a rising `span` that lies in a block with these bounds, as a slice of that."""
    start, _ = bounds
    inside = span[slice(*span_within(span.start, span.step, len(span), bounds))]
    return slice(inside[0] - start, inside[-1] - start + 1, span.step) if inside else slice(0)


def is_array(item: Any) -> bool:
    return hasattr(item, "ndim")


def names_fields(index: Any) -> bool:
    names = index if isinstance(index, list) and index else [index]
    return all(isinstance(name, str) for name in names)


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        return with_plain_bounds(item)
    if is_integer(item):
        return operator.index(item)
    array = as_operand(item) if has_sharded(item) else np.asarray(item)
    if not array.size and not is_array(item):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(f"An index must be of an integer or boolean type, not {array.dtype}.")
    if array.ndim:
        return array
    return np.array(bool(array)) if array.dtype == bool else int(array)


def _stand_ins(item: Any) -> list[Any]:
    """In place of an array, what takes as many axes and picks nothing."""
    return ([np.zeros(0, int)] * _axes_taken(item) or [False]) if is_array(item) else [item]


def _arrays_for(item: Any, lengths: Shape) -> list[Any]:
    if item.dtype != bool:
        return [item]
    if not item.ndim:  # It makes a new axis, and picks that one's element or nothing.
        return [np.zeros(int(item), np.intp)]
    if any(own not in (0, length) for own, length in zip(item.shape, lengths, strict=True)):
        raise IndexError(f"A boolean index of shape {item.shape} does not match axes {lengths}.")
    return [item] if item.size else [np.zeros(0, np.intp)] * item.ndim


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if is_array(item) and item.dtype == bool else 1


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    dots = next((place for place, item in enumerate(items) if item is ...), len(items))
    untouched = ndim - sum(map(_axes_taken, items))
    return [*items[:dots], *[slice(None)] * untouched, *items[dots + 1 :]]


def _is_scattered(items: list[Any]) -> bool:
    """Whether anything parts the arrays and integers. NumPy then puts their axes first."""
    places = [i for i, item in enumerate(items) if is_array(item) or isinstance(item, int)]
    return bool(places) and places[-1] - places[0] >= len(places)
