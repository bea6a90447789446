"""What a node may do to a block, besides the instructions that every kernel has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_device._base import masks
from parallel_device._base.arrays import Array, DType, with_zeros_in_gaps
from parallel_device._kernels.code import cast, where
from parallel_device._kernels.lowering import Lowering, Value, from_parts, imaginary_part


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

    def lower(self, lowering: Lowering, operands: list[Value], dtype: DType) -> int:
        if self.ufunc is np.power:  # Of integers, it may have to raise.
            raise NotImplementedError
        *inputs, mask, old = operands
        new = lowering.call(self.ufunc, inputs, dtype)
        return lowering.call(where, [mask, new, lowering.cast(old, dtype)], dtype)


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

    def lower(self, lowering: Lowering, operands: list[Value], dtype: DType) -> int:
        mask, old, *given = operands
        leaves = iter(given)

        def value_of(calls: Any) -> Value:
            if calls is None:
                return next(leaves)
            return lowering.call(calls[0], list(map(value_of, calls[1:])))

        return lowering.call(where, [mask, lowering.cast(value_of(self.calls), dtype), old], dtype)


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

    def is_real(self) -> bool:
        """Whether it is the real part, or else the imaginary one. Kernels know no others."""
        if self.steps not in [(("real", None),), (("imag", None),)]:
            raise NotImplementedError
        return self.steps[0][0] == "real"

    def lower(self, lowering: Lowering, operands: list[int], dtype: DType) -> int:
        return lowering.append(cast if self.is_real() else imaginary_part, operands, dtype)


@dataclass(frozen=True)
class WithPart:
    """The last operand's elements, but with the first operand as that part of them."""

    part: Part
    __name__ = "setitem"

    def __call__(self, values: Any, old: Array, out: Array) -> None:
        values = values.copy() if np.may_share_memory(values, out) else values
        out[...] = old
        self.part.of(out)[...] = values

    def lower(self, lowering: Lowering, operands: list[int], dtype: DType) -> int:
        (values, old), is_real = operands, self.part.is_real()
        new = lowering.cast(values, part := np.empty(0, dtype).real.dtype)
        kept = lowering.append(imaginary_part if is_real else cast, [old], part)
        return lowering.append(from_parts, [new, kept] if is_real else [kept, new], dtype)


def _value_of(calls: Any, leaves: Iterator[Any]) -> Any:
    if calls is None:
        return next(leaves)
    operands = [_value_of(x, leaves) for x in calls[1:]]
    return calls[0](*operands)
