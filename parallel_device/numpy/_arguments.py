"""What a call's arguments are, and where `out` is among them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import SCALARS
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import place_of_out
from parallel_device._sharding.composing import arrayed
from parallel_device._sharding.dispatch import numpy_callable
from parallel_device.numpy._placing import is_split

ATOMS = {
    *SCALARS,
    str,
    slice,
    type,
    type(None),
    type(...),
    *map(type, map(np.dtype, "?bhilqBHILQefdFD")),
}
_TAKE_SEQUENCES = {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack}
_TAKE_SEQUENCES |= {np.block, np.select, np.lexsort, np.ravel_multi_index, np.histogramdd}
_TAKE_SEQUENCES |= {np.linalg.multi_dot, operator.getitem}
_QUANTILES: list[Any] = [np.quantile, np.nanquantile, np.percentile, np.nanpercentile]
_PLACE_OF_OVERWRITE = {np.median: 3, np.nanmedian: 3, **dict.fromkeys(_QUANTILES, 4)}


def is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and ATOMS.issuperset(map(type, value))


def only_reads(function: Function, args: tuple[Any, ...], arg: Any) -> bool:
    """Whether a call with these arguments, and no `out`, neither changes nor shows that one."""
    if type(fn := function.canonical) is np.ufunc:
        return len(args) == fn.nin
    if fn is operator.getitem:
        return arg is not args[0]
    return len(args) <= 2 and (fn is np.dot or function.family is Family.REDUCTION)


def with_lists_stacked(function: Function, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The arguments with each list of split arrays made one array, as NumPy would, or else None."""
    count = len(args) if function.family is Family.ELEMENTWISE else 1
    places = [
        place
        for place, arg in enumerate(args[:count])
        if isinstance(arg, list | tuple) and any(map(is_split, nests.leaves_of(arg)))
    ]
    if not places or function.canonical in _TAKE_SEQUENCES or function.mutates:
        return None
    return tuple(arrayed(arg) if place in places else arg for place, arg in enumerate(args))


def place_of_out_in(function: Function) -> Any:
    """How many positional arguments come before `out`. It is infinite if that cannot be one."""
    return place_of_out(numpy_callable(function))


def without_out(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The call's arguments and keywords without `out`, and then `out` itself, or None."""
    place, out = place_of_out_in(function), None
    if "out" in kwargs:
        out = (kwargs := dict(kwargs)).pop("out")
    elif len(args) > place and isinstance(function.canonical, np.ufunc):
        args, out = args[:place], args[place:] + (None,) * (function.canonical.nargs - len(args))
    elif len(args) > place and args[place] is not None:
        args, out = (*args[:place], None, *args[place + 1 :]), args[place]
    is_nothing = out is ... or (type(out) is tuple and all(each is None for each in out))
    return args, kwargs, None if is_nothing else out


def without_overwriting(function: Function, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Turn `overwrite_input` off, for a read-only copy. NumPy takes it only as a permission."""
    if kwargs.get("overwrite_input"):
        return args, {**kwargs, "overwrite_input": False}
    if len(args) > (place := _PLACE_OF_OVERWRITE.get(function.canonical, len(args))):
        return (*args[:place], False, *args[place + 1 :]), kwargs
    return args, kwargs
