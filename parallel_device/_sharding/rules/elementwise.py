"""Ops that treat each element by itself, with broadcasting."""

from typing import Any, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, DType, Shape
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.aligning import align_broadcast
from parallel_device._sharding.arguments import as_operand, as_strong_operand
from parallel_device._sharding.blocks import blockwise, dtype_from, locally, on_ranks
from parallel_device._sharding.composing import without_extra_axes
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.tiled import Tiled
from parallel_device.collectives import all_reduce

_UNITS = "generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"
_FILLS = "fill_value", "nan", "posinf", "neginf"


@rule(Family.ELEMENTWISE, Family.CONVERSION, np.real, np.i0)
def _elementwise(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("shape") is not None or "where" in kwargs:
        unimplemented(f"This form of {function.name}")
    if function.canonical is np.empty_like:
        function = function.via(np.zeros_like)  # Copies must be equal.
    values, names = [*args, *kwargs.values()], [*_names_of(function, len(args)), *kwargs]
    for place, name in enumerate(names):
        if name in _FILLS:
            values[place] = _as_fill(values[place], np.shape(args[0]))
        elif name == "dtype" and values[place] is not None:
            values[place] = _resolve_dtype(function, args[0], np.dtype(values[place]))
        elif name not in ("sig", "signature"):
            values[place] = as_operand(values[place])
    places = [place for place, value in enumerate(values) if _is_array(value)]
    operands, tiling = align_broadcast([values[place] for place in places])
    for place, operand in zip(places, operands, strict=True):
        values[place] = operand
    keywords = dict(zip(kwargs, values[len(args) :], strict=True))
    # An integer's power fails if the exponent is negative, and a cast may if a value would change.
    is_safe = function.outputs == 1 and function.canonical not in (np.power, np.astype)
    dtype = dtype_from(function.call, *values[: len(args)], **keywords) if is_safe else None
    if dtype is not None:
        return blockwise(function, values[: len(args)], tiling, dtype, kwargs=keywords)
    result = locally(function, *values[: len(args)], **keywords)
    return nests.map_leaves(lambda tensor: Tiled(tensor, tiling), result)


@rule(np.ufunc.outer)
def _ufunc_outer(function: Function, a: Any, b: Any) -> Any:
    a, b = as_strong_operand(a), as_strong_operand(b)
    return cast(Any, function.call).__self__(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)


@rule(np.outer)
def _outer(function: Function, a: Any, b: Any) -> Any:
    return np.multiply.outer(np.ravel(a), np.ravel(b))


def _names_of(function: Function, count: int) -> list[str]:
    """Of the arguments by position, as far as they are not plain operands."""
    names = ["", "dtype"] if function.family is Family.CONVERSION else []
    names = {np.full_like: ["", "fill_value", "dtype"], np.copy: []}.get(function.canonical, names)
    return [*names, *[""] * count][:count]


def _as_fill(value: Any, shape: Shape) -> Any:
    """It is assigned to an array of that shape, and so cannot make the result any larger."""
    value = as_operand(value)
    return without_extra_axes(value, shape) if _is_array(value) else value


def _resolve_dtype(function: Function, x: Any, dtype: DType) -> DType:
    """The dtype that every rank is to make. Text decides the unit of dates that have none."""
    if dtype.shape:
        unimplemented(f"{function.name} with a dtype that adds axes")
    is_parsed = function.canonical is np.astype and x.dtype.kind in "SU" and dtype.kind == "M"
    if not is_parsed or np.datetime_data(dtype)[0] != "generic":
        return dtype
    finest = x.like(on_ranks(function.name, _finest_unit, x)).numpy()
    return np.dtype(f"{dtype.str}[{_UNITS[finest]}]") if finest else dtype


def _finest_unit(block: Array) -> Any:
    unit = np.datetime_data(block.astype("M8").dtype)[0]
    return all_reduce(np.array(_UNITS.index(unit)), "max")


def _is_array(value: Any) -> bool:
    has_axes = not isinstance(value, type) and getattr(value, "ndim", 0) > 0
    return has_axes or isinstance(value, Tiled)
