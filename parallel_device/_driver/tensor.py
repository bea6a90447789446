"""`ParallelTensor`: an immutable handle to one array per rank."""

import math
import sys
import textwrap
from typing import Any

import numpy as np

from parallel_device._base import notebook
from parallel_device._base.arrays import Array, has_data
from parallel_device._base.running import running
from parallel_device._base.text import rank_table, shorten
from parallel_device._driver import eager
from parallel_device._driver.engine import engine_of
from parallel_device._driver.in_caller import parts_in_caller
from parallel_device._functions.operand import Value
from parallel_device._rank.commands import CopyOff, identity
from parallel_device._rank.handles import Handle, record_of
from parallel_device.errors import InvalidArgumentError

_MOST_SHOWN = 16
_WAYS_OUT = (
    "Use dev.unpack for each component, dev.concatenate to join them, "
    "or collectives.all_reduce to combine them."
)


class ParallelTensor(Handle, Value):
    """One array per rank, made by a `ParallelDevice` and freed with this handle.

    NumPy's operators, methods and functions apply to each component separately. Inside a step, a
    tensor acts as that rank's read-only array.
    """

    __slots__ = ()

    _apply = staticmethod(eager.apply)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each component's shape."""
        return [part.shape for part in self._record.parts]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The components' shape, with None where their lengths differ."""
        shapes = self._visible_shapes()
        if len(set(map(len, shapes))) > 1:
            raise InvalidArgumentError(
                f"The components have different numbers of axes; see .shapes.\n"
                f"{rank_table(dict(enumerate(map(str, shapes))))}"
            )
        return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))

    @property
    def size(self) -> int | None:
        """The number of elements in each component, or None if that differs."""
        sizes = set(map(math.prod, self._visible_shapes()))
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._record.parts[0].dtype
        return dtype

    def numpy(self) -> Array:
        """A copy of the one value that all components hold. Raises if they differ."""
        if running.context is not None:
            return np.array(running.context.component.adapt(self._value()))
        if self._record.is_piece and len(self._record.parts) > 1:
            raise InvalidArgumentError(
                f"This tensor comes from split, so each component is only a piece, and none "
                f"stands for the whole. {_WAYS_OUT}"
            )
        first, *others = fetch(self)
        for rank, other in enumerate(others, start=1):
            if not _same_values(first, other):
                raise InvalidArgumentError(
                    f"The components of rank 0 and rank {rank} differ, so the tensor has no one "
                    f"value. {_WAYS_OUT}"
                )
        return np.array(first)

    def __repr__(self) -> str:
        if running.context is not None:
            return repr(self._value())
        if self._record.is_resource():
            return f"ParallelTensor({self._record.parts[0]!r})"
        try:
            texts = engine_of(self).run(CopyOff(_format, (self,)))
        except Exception as error:
            return f"ParallelTensor(unreadable: {error})"
        names = self._record.owner.layout.names[:_MOST_SHOWN]
        rows = [
            f"{name}: {textwrap.indent(text, ' ' * (len(name) + 2)).lstrip()}"
            for name, text in zip(names, texts, strict=False)
        ]
        if len(texts) > _MOST_SHOWN:
            rows.append(f"... and {len(texts) - _MOST_SHOWN} more")
        body = textwrap.indent("\n".join(rows), "  ")
        return f"ParallelTensor(dtype={self.dtype},\n{body})"

    def _repr_html_(self) -> str:
        layout = self._record.owner.layout
        picture = notebook.picture_of_ranks(list(layout.mesh.values()) or [layout.size])
        shapes = shorten(", ".join(map(str, dict.fromkeys(self.shapes))))
        return notebook.card("ParallelTensor", {"shape": shapes}, repr(self), picture)

    def __getattr__(self, name: str) -> Any:
        # On threads, a function that has captured a tensor sees this object and not the array.
        if running.context is not None and not name.startswith("_"):
            return getattr(self._value(), name)
        raise AttributeError(f"'ParallelTensor' object has no attribute {name!r}")

    def _value(self) -> Any:
        context = running.context
        return self if context is None else context.as_input(self)

    def _visible_shapes(self) -> list[tuple[int, ...]]:
        return self.shapes if running.context is None else [self._value().shape]


def fetch(tensor: ParallelTensor) -> list[Array]:
    """Each component, read-only and perhaps still sharing memory with the device."""
    check_holds_arrays(tensor)
    if running.context is None and (opened := parts_in_caller([tensor], sys.maxsize)):
        return list(opened[1][0])
    arrays: list[Array] = engine_of(tensor).run(CopyOff(identity, (tensor,)))
    return list(map(np.asarray, arrays))  # A nested device gives tensors.


def check_holds_arrays(tensor: ParallelTensor) -> None:
    if record_of(tensor).is_resource():
        raise InvalidArgumentError("This tensor is a variable's handle; read the variable instead.")


def _format(array: Array | ParallelTensor) -> str:
    if not has_data(array):  # A nested device's tensor, or an abstract array.
        return repr(array)
    return np.array2string(np.asarray(array), separator=", ")


def _same_values(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype.names:
        return all(_same_values(a[name], b[name]) for name in a.dtype.names)
    return a is b or bool(np.all((a == b) | ((a != a) & (b != b))))
