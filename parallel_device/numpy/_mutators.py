"""The functions that write to an argument, in terms of item assignment."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_device._base import nests
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import place_of_out
from parallel_device._functions.registry import handler
from parallel_device._sharding.fusion.ops import Masked
from parallel_device.numpy._calls import WITH_OUT, apply
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._elementwise import numeric, sample_of, shape_of
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._indexing import check_writeable, write, write_picked
from parallel_device.numpy._placing import SplitBase, is_split, tape_of


@handler(WITH_OUT)
def _with_out(function: Function, out: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result is made first, so operands may overlap it. Fusion spares that temporary."""
    outs = out if type(out) is tuple else (out,)
    if not all(each is None or isinstance(each, SplitBase | np.ndarray) for each in outs):
        raise TypeError("return arrays must be of ArrayType")
    if not all(each is None or _is_writeable(each) for each in outs):
        raise ValueError("output array is read-only")
    mask = True
    if is_ufunc := function.family is Family.ELEMENTWISE and type(function.canonical) is np.ufunc:
        args = tuple(asarray(x) if isinstance(x, list | tuple | range) else x for x in args)
        mask = kwargs.pop("where", True)
        mask = mask if mask is True else _as_mask(mask)
        function.canonical(*map(sample_of, args), out=tuple(map(sample_of, outs)), **kwargs)
        shape = shape_of([x for x in (*args, mask, *outs) if hasattr(x, "shape")])
        for each in outs:
            if each is not None and each.shape != shape:
                raise ValueError(
                    f"non-broadcastable output operand with shape {each.shape} doesn't match the "
                    f"broadcast shape {shape}"
                )
        if "dtype" not in kwargs and "signature" not in kwargs:
            kwargs = {}  # The others are about the output.
        if mask is not True and _write_masked(function.canonical, args, kwargs, outs, mask):
            return outs[0]
    elif function.canonical is np.clip and "where" in kwargs:
        mask = _as_mask(kwargs.pop("where"))
    casting = kwargs.get("casting")
    with np.errstate(all=None if mask is True else "ignore"):
        results = apply(function, args, kwargs)
    is_cast_last = (
        function.family in (Family.ELEMENTWISE, Family.JOIN) or type(function.call) is np.ufunc
    )
    if not is_cast_last and len(outs) == 1 and results.dtype != outs[0].dtype:
        return _by_numpy(
            function, outs[0], args, kwargs | ({"casting": casting} if casting else {})
        )
    pairs = list(zip(outs, results if len(outs) > 1 else [results], strict=True))
    for each, result in pairs:
        if each is not None:
            if not is_ufunc:
                _check_fits(function, result, each, casting or "same_kind")
            _store(each, result, mask, function.name)
    returned = tuple(result if each is None else each for each, result in pairs)
    return returned if len(outs) > 1 else returned[0]


@handler(np.copyto)
def _copyto(
    function: Function, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True
) -> Any:
    src = asarray(src) if isinstance(src, list | tuple | range) else src
    np.copyto(sample_of(dst), sample_of(src), casting)
    _store(dst, src, where if where is True else _as_mask(where), function.name)


@handler(np.ufunc.at)
def _at(function: Function, a: Any, indices: Any, b: Any = None) -> Any:
    if not is_split(a):
        return NotImplemented
    check_writeable(a)
    write_picked(a, indices, b, function.call.__self__)  # type: ignore[attr-defined]


@handler(np.put)
def _put(function: Function, a: Any, ind: Any, v: Any, mode: Any = "raise") -> Any:
    indices, values = asarray(ind).ravel(), asarray(v).ravel()
    if not (is_split(a) and a.size and indices.size and values.size and indices.dtype.kind in "iu"):
        return NotImplemented
    np.put(np.zeros(1), 0, 0, mode)
    indices = {"wrap": indices % a.size, "clip": indices.clip(0, a.size - 1)}.get(mode, indices)
    a.flat[indices] = values


@handler(np.putmask, np.place)
def _put_masked(
    function: Function, a: Any, /, mask: Any, values: Any = None, vals: Any = None
) -> Any:
    values, mask = vals if values is None else values, asarray(mask).astype(bool)
    if not is_split(a) or not np.size(values) or mask.size != a.size:
        return NotImplemented
    function.call(
        np.empty(0, a.dtype), [], np.zeros(1, values.dtype) if hasattr(values, "dtype") else values
    )
    values, mask = asarray(values).ravel(), mask.reshape(a.shape)
    if values.size == 1:
        a[mask] = values[0]
    elif function.canonical is np.place:
        a[mask] = cycled(values, int(mask.sum()))
    else:
        _store(a, cycled(values, a.size).reshape(a.shape), mask, function.name)


@handler(np.fill_diagonal)
def _fill_diagonal(function: Function, a: Any, val: Any, wrap: bool = False) -> Any:
    if not is_split(a) or a.ndim != 2 or wrap or not np.size(val):
        return NotImplemented
    places = np.arange(min(a.shape))
    a[places, places] = cycled(asarray(val).ravel(), len(places))


@handler(np.put_along_axis)
def _put_along_axis(function: Function, arr: Any, indices: Any, values: Any, axis: Any) -> Any:
    if (
        axis is None
        or not is_split(arr)
        or indices.ndim != arr.ndim
        or indices.dtype.kind not in "iu"
    ):
        return NotImplemented
    axis = normalize_axis_index(axis, arr.ndim)
    lengths = [1 if own == axis else length for own, length in enumerate(arr.shape)]
    index: list[Any] = list(np.indices(lengths, sparse=True))
    index[axis] = indices
    arr[tuple(index)] = values


@handler(np.nan_to_num)
def _nan_to_num(function: Function, x: Any, copy: Any = True, *args: Any, **kwargs: Any) -> Any:
    if copy or not is_split(x):
        return NotImplemented
    x[...] = np.nan_to_num(x, True, *args, **kwargs)
    return x


def cycled(values: Any, count: int) -> Any:
    """That many of a vector's elements, which start again when they run out."""
    if values.size == 1 or values.size >= count:
        return (
            values[: max(count, values.size == 1)]
            if values.size != 1
            else np.broadcast_to(values, count)
        )
    return np.tile(values, -(-count // values.size))[:count]


def _by_numpy(function: Function, out: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy may compute in the dtype of `out`, by rules that differ from function to function."""
    args, kwargs = nests.map_leaves(lambda x: gathered(x, function.name), (args, kwargs))
    if len(args) > (place := place_of_out(function.canonical)):
        args = (
            *args[: int(place)],
            values := np.empty(out.shape, out.dtype),
            *args[int(place) + 1 :],
        )
    else:
        kwargs = {**kwargs, "out": (values := np.empty(out.shape, out.dtype))}
    function.call(*args, **kwargs)
    out[...] = values
    return out


def _write_masked(ufunc: np.ufunc, args: Any, kwargs: Any, outs: Any, mask: Any) -> bool:
    """So that what is masked out is never computed, and cannot warn."""
    [out, *others] = outs
    operands = numeric([*args, mask, out])
    if others or kwargs or operands is None or not is_split(out) or ufunc is np.power:
        return False
    write(out, out._view, Masked(ufunc), operands)
    return True


def _store(out: Any, values: Any, mask: Any, name: str) -> None:
    if not is_split(out):
        host = gathered(out)
        np.copyto(host, gathered(values, name), "unsafe", gathered(mask, name))
    elif mask is True:
        out[...] = values
    else:
        np.broadcast_to(np.empty(mask.shape, "V0"), out.shape)
        values = asarray(values).astype(out.dtype)
        with tape_of(out).lock:  # Another thread may be writing the other elements.
            out[...] = np.where(mask, values, out)


def _check_fits(function: Function, result: Any, out: Any, casting: Any) -> None:
    if np.shape(result) != out.shape:
        raise ValueError(
            f"{function.name} gives the shape {np.shape(result)}, but out has {out.shape}."
        )
    is_strict = function.family in (Family.ELEMENTWISE, Family.JOIN, Family.PRODUCT)
    if is_strict and not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast the result of {function.name} from {result.dtype} to {out.dtype}."
        )


def _as_mask(where: Any) -> Any:
    mask = asarray(where, None if hasattr(where, "dtype") else bool)
    np.empty(0, mask.dtype).astype(bool, casting="safe")
    return mask


def _is_writeable(x: Any) -> bool:
    return bool(x._is_writeable if is_split(x) else gathered(x).flags.writeable)
