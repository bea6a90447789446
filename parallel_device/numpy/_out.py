"""Any call that is given `out`."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import Way, handler, ways_of
from parallel_device._sharding.fusion.ops import Masked
from parallel_device.numpy._arguments import place_of_out_in
from parallel_device.numpy._calls import WITH_OUT, apply
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._elementwise import as_numeric, sample_of, shape_of
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._indexing import write
from parallel_device.numpy._placing import OURS, is_split, tape_of

# For a wider `out`, NumPy does these in its dtype.
_WIDENED = {np.sum, np.prod, np.mean, np.cumsum, np.cumprod, np.nansum, np.nanprod}


@handler(WITH_OUT)
def _with_out(function: Function, out: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the result and then assign it, so operands may overlap. Fusion spares the temporary."""
    outs = out if type(out) is tuple else (out,)
    if not all(each is None or type(each) is np.ndarray or isinstance(each, OURS) for each in outs):
        return NotImplemented  # Another class, such as a masked array, has rules of its own.
    if not all(each is None or _is_writeable(each) for each in outs):
        raise ValueError("output array is read-only")
    mask = True
    if is_ufunc := function.family is Family.ELEMENTWISE and type(function.canonical) is np.ufunc:
        args = tuple(asarray(x) if isinstance(x, list | tuple | range) else x for x in args)
        mask = kwargs.pop("where", True)
        mask = mask if mask is True else as_where(mask)
        _check_ufunc_call(function.canonical, args, kwargs, outs, mask)
        if kwargs.keys() <= {"casting", "order", "subok"}:  # These are only about the output.
            kwargs = {}
        if mask is not True and _write_masked(function.canonical, args, kwargs, outs, mask):
            return outs[0]
    elif function.canonical is np.clip and "where" in kwargs:
        mask = as_where(kwargs.pop("where"))
    keeps_some = function.canonical is np.ufunc.outer and "where" in kwargs
    if keeps_some or ways_of(function) == [Way.GATHER]:
        return _by_numpy(function, outs, args, kwargs)
    with np.errstate(all=None if mask is True else "ignore"):
        results = apply(function, *_in_dtype_of(outs[0], function, args, kwargs))
    if not is_ufunc and mask is True and not _fit(function, results, outs):
        return _by_numpy(function, outs, args, kwargs)
    pairs = list(zip(outs, results if len(outs) > 1 else [results], strict=True))
    for each, result in pairs:
        if each is not None:
            if not is_ufunc:
                _check_cast(function, result, each, kwargs.get("casting") or "same_kind")
            assign_where(each, result, mask, function.name)
    returned = tuple(result if each is None else each for each, result in pairs)
    return returned if len(outs) > 1 else returned[0]


def _check_ufunc_call(ufunc: np.ufunc, args: Any, kwargs: Any, outs: Any, mask: Any) -> None:
    """Raise what NumPy would for these dtypes and shapes."""
    ufunc(*map(sample_of, args), out=tuple(map(sample_of, outs)), **kwargs)
    shape = shape_of([x for x in (*args, mask, *outs) if hasattr(x, "shape")])
    for each in outs:
        if each is not None and each.shape != shape:
            raise ValueError(
                f"non-broadcastable output operand with shape {each.shape} doesn't match the "
                f"broadcast shape {shape}"
            )


def _in_dtype_of(out: Any, function: Function, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Arguments with which the ranks compute as NumPy does for an `out` of another dtype."""
    fn = function.canonical
    if fn in (np.concatenate, np.stack):
        if kwargs.get("dtype") is not None:
            raise TypeError(f"{function.name} takes `out` or `dtype`, but not both.")
        return args, kwargs | {"dtype": out.dtype}
    is_plain = fn in _WIDENED and len(args) <= 2 and kwargs.get("dtype") is None
    if is_plain and is_split(args[0]) and out.dtype.char in "dD" and args[0].dtype.kind in "biuf":
        is_wider = np.can_cast(args[0].dtype, out.dtype) and args[0].dtype != out.dtype
        is_half_mean = fn is np.mean and args[0].dtype.char == "e"  # That is always in float32.
        if is_wider and not is_half_mean:
            return (args[0].astype(out.dtype), *args[1:]), kwargs
    return args, kwargs


def _fit(function: Function, results: Any, outs: Any) -> bool:
    """Whether NumPy too would make these results, and at most cast them."""
    is_cast_last = type(function.call) is np.ufunc or function.canonical is np.clip
    return all(
        out is None or (np.shape(x) == out.shape and (is_cast_last or x.dtype == out.dtype))
        for out, x in zip(outs, results if len(outs) > 1 else [results], strict=True)
    )


def _by_numpy(function: Function, outs: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let NumPy make the call on copies, since each function has its own rules for an odd `out`."""
    args, kwargs, values = nests.map_leaves(
        lambda x: gathered(x, function.name), (args, kwargs, outs)
    )
    given = values if len(outs) > 1 else values[0]
    if len(args) > (place := place_of_out_in(function)):
        args = *args[:place], given, *args[place + 1 :]
    else:
        kwargs = {**kwargs, "out": given}
    results = function.call(*args, **kwargs)
    for out, own in zip(outs, values, strict=True):
        if is_split(out):
            out[...] = own
    if len(outs) == 1:
        return outs[0]
    return tuple(asarray(x) if out is None else out for out, x in zip(outs, results, strict=True))


def _write_masked(ufunc: np.ufunc, args: Any, kwargs: Any, outs: Any, mask: Any) -> bool:
    """Record one write under the mask, if possible, so that what is masked out cannot warn."""
    [out, *others] = outs
    operands = as_numeric([*args, mask, out])
    if others or kwargs or operands is None or not is_split(out) or ufunc is np.power:
        return False
    write(out, out._view, Masked(ufunc), operands)
    return True


def assign_where(out: Any, values: Any, mask: Any, name: str) -> None:
    """Assign to any kind of array, where the mask is true."""
    if not is_split(out):
        host = gathered(out)
        np.copyto(host, gathered(values, name), "unsafe", gathered(mask, name))
    elif mask is True:
        out[...] = values
    else:
        np.broadcast_to(np.empty(mask.shape, "V0"), out.shape)  # It may raise.
        values = asarray(values).astype(out.dtype)
        with tape_of(out).lock:  # Another thread may be writing the other elements.
            out[...] = np.where(mask, values, out)


def _check_cast(function: Function, result: Any, out: Any, casting: Any) -> None:
    is_strict = function.family in (Family.ELEMENTWISE, Family.JOIN, Family.PRODUCT)
    if is_strict and not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast the result of {function.name} from {result.dtype} to {out.dtype}."
        )


def as_where(where: Any) -> Any:
    """A `where=` argument as a mask."""
    mask = asarray(where, None if hasattr(where, "dtype") else bool)
    np.empty(0, mask.dtype).astype(bool, casting="safe")  # It may raise.
    return mask


def _is_writeable(x: Any) -> bool:
    return bool(x._is_writeable if is_split(x) else gathered(x).flags.writeable)
