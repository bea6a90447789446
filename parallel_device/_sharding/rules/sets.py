"""Distinct elements. Each rank finds its own, and equal ones then meet on one rank."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.context import own_position
from parallel_device._sharding.arguments import place_beside
from parallel_device._sharding.blocks import locally, on_ranks
from parallel_device._sharding.composing import arrayed
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.rules.sample_sort import counts_between, splitters
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_gather, all_reduce, all_to_all

_EXTRAS = "index", "inverse", "counts"


@rule(np.unique)
def _unique(
    function: Function,
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,
) -> Any:
    flags = return_index, return_inverse, return_counts
    extras = [name for name, flag in zip(_EXTRAS, flags, strict=True) if flag]
    axis = None if axis is None else normalize_axis_index(axis, ar.ndim)
    is_by_rows = axis is not None and ar.ndim > 1
    flat = _as_records(np.moveaxis(ar, axis, 0)) if is_by_rows else ar.ravel()
    flat = flat if flat.tiling.used else place_beside(flat, flat, 0)
    blocks = on_ranks("unique", _distinct, flat, flat.tiling, extras, bool(equal_nan))
    found = {name: flat.like(tensor, flat.tiling.axes) for name, tensor in blocks.items()}
    if is_by_rows:
        rows = flat.like(locally(_to_rows, found["values"]), [*flat.tiling.axes, ()])
        rows = rows.reshape(len(rows), *ar.shape[:axis], *ar.shape[axis + 1 :])
        found["values"] = np.moveaxis(rows, 0, axis)
    elif return_inverse:
        found["inverse"] = found["inverse"].reshape(ar.shape)
    return tuple(found[name] for name in ["values", *extras]) if extras else found["values"]


@composite(np.unique_values)
def _unique_values(function: Function, x: Any) -> Any:
    return np.unique(x, equal_nan=False)


@composite(np.unique_all, np.unique_counts, np.unique_inverse)
def _unique_and_more(function: Function, x: Any) -> Any:
    result = type(function.canonical([]))
    flags: Any = [name in result._fields for name in ("indices", "inverse_indices", "counts")]
    return result(*np.unique(x, *flags, equal_nan=False))


@composite(np.union1d)
def _union(function: Function, ar1: Any, ar2: Any) -> Any:
    dtype = np.result_type(*(x if isinstance(x, int | float) else arrayed(x) for x in (ar1, ar2)))
    return np.unique(np.concatenate([ar1, ar2], axis=None, dtype=dtype, casting="unsafe"))


@composite(np.intersect1d)
def _intersection(
    function: Function, ar1: Any, ar2: Any, assume_unique: Any = False, return_indices: Any = False
) -> Any:
    if not return_indices:
        both = np.sort(np.concatenate([np.unique(ar1), np.unique(ar2)]))
        return both[:-1][both[:-1] == both[1:]]
    values, firsts = zip(*(np.unique(x, return_index=True) for x in (ar1, ar2)), strict=True)
    order = np.argsort(both := np.concatenate(values), stable=True)
    both, indices = both[order], np.concatenate(firsts)[order]
    twice = both[:-1] == both[1:]
    return both[:-1][twice], indices[:-1][twice], indices[1:][twice]


@composite(np.setdiff1d)
def _difference(function: Function, ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    values = np.ravel(arrayed(ar1)) if assume_unique else np.unique(ar1)
    return values[np.isin(values, ar2, invert=True)]


@composite(np.setxor1d)
def _either(function: Function, ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    both = np.concatenate([np.unique(ar1), np.unique(ar2)])
    values, counts = np.unique(both, return_counts=True, equal_nan=False)
    return values[counts == 1]


def _as_records(x: Any) -> Any:
    """Each row as one element, which compares as the row would."""
    if not x.size:
        unimplemented("unique along an axis of an empty array")
    rows = x.split_as([x.tiling.used, *[()] * (x.ndim - 1)]).reshape(len(x), -1)
    rows = rows.split_as([rows.tiling.used, ()])
    return rows.like(locally(_to_records, rows), [rows.tiling.used])


def _to_records(rows: Array) -> Any:
    return rows.copy(order="C").view([("", rows.dtype)] * rows.shape[1])[:, 0]


def _to_rows(records: Array) -> Any:
    return records.copy()[:, None].view(records.dtype[0])


def _distinct(block: Array, tiling: Tiling, extras: list[str], equal_nan: bool) -> Any:
    group, [(start, _)] = tiling.holders, tiling.box(own_position())
    own = _local_unique(block, extras, equal_nan)
    places = own.pop("inverse", None)
    numbers = int(np.count_nonzero(own["values"] == own["values"]))  # The last rank gets all NaNs.
    bounds, _, _ = splitters(own["values"][:numbers], int(all_reduce(numbers, group=group)), group)
    ends = np.asarray(np.searchsorted(own["values"], bounds))
    sent = counts_between(ends, len(own["values"]), group)
    if "index" in own:
        own["index"] += start
    own = all_to_all(own, counts=sent, group=group)
    # For the index, NumPy sorts stably, which only has to merge the ranks' runs.
    found = _local_unique(own.pop("values"), _EXTRAS[:2] if extras else [], equal_nan)
    result = {"values": found["values"]}
    if "index" in own:
        result["index"] = own["index"][found["index"]]
    if "counts" in own:
        result["counts"] = np.bincount(found["inverse"], own["counts"]).astype(np.intp)
    if places is not None:
        earlier = all_gather(len(found["values"]), group=group)[: own_position(group)].sum()
        received = np.asarray(all_to_all(sent, group=group))
        answers = all_to_all(found["inverse"] + earlier, counts=received, group=group)
        result["inverse"] = answers[places]
    return result


def _local_unique(block: Array, extras: Any, equal_nan: bool) -> dict[str, Any]:
    flags: Any = [name in extras for name in _EXTRAS]
    found = np.unique(block, *flags, equal_nan=equal_nan)
    return dict(zip(["values", *extras], found if extras else [found], strict=True))
