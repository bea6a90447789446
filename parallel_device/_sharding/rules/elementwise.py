"""Ops that treat each element by itself, with broadcasting."""

from typing import Any, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.aligning import align
from parallel_device._sharding.blocks import (
    as_operand,
    as_strong_operand,
    blockwise,
    dtype_from,
    locally,
)
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.tiled import Tiled


@rule(Family.ELEMENTWISE, Family.CONVERSION, np.real, np.i0)
def _elementwise(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("shape") is not None or "where" in kwargs:
        unimplemented(f"This form of {function.name}")
    if function.canonical is np.empty_like:
        function = function.via(np.zeros_like)  # Copies must be equal.
    values = [*args, *kwargs.values()]
    if function.family is not Family.CONVERSION:  # To those, a list is a dtype.
        values = list(map(as_operand, values))
    places = [place for place, value in enumerate(values) if _is_array(value)]
    # Broadcasting lines axes up from the right.
    labels = [range(-values[place].ndim, 0) for place in places]
    operands, tiling = align([values[place] for place in places], labels, max(labels, key=len))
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


def _is_array(value: Any) -> bool:
    has_axes = not isinstance(value, type) and getattr(value, "ndim", 0) > 0
    return has_axes or isinstance(value, Tiled)
