"""Calls that make a large result of small arrays, which the ranks should then do."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._functions.description import Family, Function
from parallel_device._functions.registry import entry_of
from parallel_device._sharding.placement import Placement
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import SplitBase, is_split, split

_MAY_OUTGROW = np.outer, np.ufunc.outer


def may_broadcast_large(function: Function, args: Sequence[Any], placement: Placement) -> bool:
    """Whether broadcasting could make a large result of small arrays."""
    if function.family is not Family.ELEMENTWISE and function.canonical not in _MAY_OUTGROW:
        return False
    shapes = [x.shape for x in args if isinstance(x, np.ndarray | SplitBase) and x.ndim]
    if function.family is not Family.ELEMENTWISE:
        return 16 * math.prod(map(math.prod, shapes)) >= placement.min_bytes
    if len(set(shapes)) < 2:
        return False
    lengths = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return 16 * math.prod(map(max, lengths)) >= placement.min_bytes


def outgrows(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], placement: Placement
) -> bool:
    """Whether the function's entry expects a large result."""
    if (size := entry_of(function).size) is None:
        return False
    try:
        return bool(8 * size(*args, **kwargs) > placement.min_bytes)
    except (TypeError, ValueError, AttributeError, IndexError):
        return False  # An unusual form, or a mistake, is left to NumPy.


def with_seed_split(
    function: Function, args: tuple[Any, ...], placement: Placement
) -> tuple[Any, ...]:
    """The arguments, with the one split whose tiling a rule's result follows."""
    place = int(function.canonical is operator.getitem)
    if not is_split(seed := args[place]):
        seed = split(np.asarray(gathered(seed)), placement)
    return *args[:place], seed, *args[place + 1 :]
