"""What a node may do to a block, besides the instructions that every kernel has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device._base import masks
from parallel_device._base.arrays import Array, with_zeros_in_gaps
from parallel_device._kernels.code import where


def picked(x: Array, mask: Array, out: Array) -> Array:
    """Marks `x[mask]`, which is summed at once."""
    return where(mask, x, 0, out)


def dot(a: Array, b: Array, out: Array) -> Array:
    """Marks a product that is summed at once, which BLAS does in one go."""
    return np.multiply(a, b, out=out)


@dataclass(frozen=True)
class Masked:
    """A ufunc with `where=`. Its last operands are the mask, and the values that it may keep."""

    ufunc: np.ufunc

    @property
    def __name__(self) -> str:
        return self.ufunc.__name__

    def __call__(self, *operands: Any, out: Array) -> None:
        *inputs, mask, old = operands
        new = np.array(np.broadcast_to(old, out.shape), out.dtype)
        out[...] = self.ufunc(*inputs, out=new, where=mask, casting="unsafe")


@dataclass(frozen=True)
class UnderMask:
    """`out[mask] = formula(a[mask], ...)`. Its first operands are the mask and the old values."""

    calls: Any  # A ufunc followed by the same for each of its operands, or None for the next leaf.
    __name__ = "setitem"

    def __call__(self, mask: Array, old: Any, *given: Any, out: Array) -> None:
        mask, *leaves = (np.broadcast_to(x, out.shape) if np.ndim(x) else x for x in (mask, *given))
        mask = mask.copy() if np.may_share_memory(mask, out) else mask
        index = masks.index_for(mask)
        chosen = (masks.take(x, mask, index) if type(x) is np.ndarray else x for x in leaves)
        values = _value_of(self.calls, chosen)
        out[...] = old
        masks.put(out, mask, index, values)


@dataclass(frozen=True)
class Part:
    """Picks a part of each element, by steps such as ("fields", ("x", "y")) or ("real", None)."""

    steps: tuple[tuple[str, Any], ...] = ()
    __name__ = "view"

    def then(self, kind: str, argument: Any = None) -> Part:
        return Part((*self.steps, (kind, argument)))

    def __add__(self, other: Part) -> Part:
        return Part(self.steps + other.steps)

    def of(self, x: Array) -> Array:
        """A view of that part."""
        for kind, argument in self.steps:
            if kind in ("index", "fields"):
                x = x[argument if kind == "index" else list(argument)]
            else:
                x = x.view(argument) if kind == "view" else getattr(x, kind)
        return x

    def read(self, x: Array) -> Array:
        """The values of that part."""
        shows_bytes = any(kind == "view" for kind, _ in self.steps)
        return self.of(with_zeros_in_gaps(x) if shows_bytes else x)

    def __call__(self, x: Array, out: Array) -> None:
        out[...] = self.read(x)


@dataclass(frozen=True)
class WithPart:
    """The last operand's elements, but with the first operand as that part of them."""

    part: Part
    __name__ = "setitem"

    def __call__(self, values: Any, old: Array, out: Array) -> None:
        values = values.copy() if np.may_share_memory(values, out) else values
        out[...] = old
        self.part.of(out)[...] = values


def _value_of(calls: Any, leaves: Iterator[Any]) -> Any:
    if calls is None:
        return next(leaves)
    operands = [_value_of(x, leaves) for x in calls[1:]]
    return calls[0](*operands)
