"""What the library knows about one NumPy function."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device._base.arrays import Proxy


class Family(enum.Enum):
    """Functions that treat axes alike, so that one rule can shard, or simulate, them all."""

    ELEMENTWISE = "works on each element, and broadcasts its arguments"
    CONVERSION = "makes an array like its first argument; the others are options"
    TRANSPOSE = "reorders axes"
    RESHAPE = "keeps the elements in order, in another shape"
    VIEW = "shows its first argument's memory in some other way"
    REDUCTION = "takes `axis` and `keepdims`, and leaves one value for those axes"
    SCAN = "makes running totals along `axis`, or of the flattened array"
    SORT = "orders along `axis`, or the flattened array"
    ALONG_AXIS = "does anything else along `axis`, and treats the other axes alike"
    FOURIER = "transforms along `axis` or `axes`"
    JOIN = "copies elements side by side"
    PICK = "copies the elements that an index names"
    PRODUCT = "multiplies, and sums over shared axes"
    LINALG = "factorises or solves over the last two axes"
    SHAPE_QUERY = "gives the attribute of its own name"
    DTYPE_QUERY = "asks only about dtypes"
    EXPORT = "consumes one whole value, such as by writing it to a file"
    OTHER = "follows no pattern"


VIEW_FAMILIES = Family.TRANSPOSE, Family.RESHAPE, Family.VIEW


@dataclass(frozen=True, eq=False)
class Function:
    """One way to call a NumPy function: as itself, by an alias, as a method or as an operator."""

    name: str  # For people. No behaviour depends on it.
    call: Callable[..., Any]
    canonical: Any  # The function that all those ways stand for, such as np.max or np.ufunc.reduce.
    family: Family = Family.OTHER
    outputs: int | None = None  # If that is sure beforehand. Only then can a call be queued.
    mutates: bool = False

    def via(self, call: Callable[..., Any], name: str | None = None) -> Function:
        """The same function, reached by another call."""
        return dataclasses.replace(self, call=call, name=name or self.name)


def makes_view(function: Function, args: Sequence[Any]) -> bool:
    """Whether NumPy's result shows the first argument's memory, as far as its layout allows."""
    if function.canonical is operator.getitem:
        items = args[1] if isinstance(args[1], tuple) else [args[1]]
        return not any(isinstance(item, list | range | np.ndarray | Proxy) for item in items)
    return function.family in VIEW_FAMILIES and function.canonical is not np.ndarray.flatten
