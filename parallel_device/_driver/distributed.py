"""All that the core knows of sharded arrays: they are one array, in blocks."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, cast

from parallel_device._base.arrays import Hosted, Shape
from parallel_device._base.boxes import Box
from parallel_device._functions.operand import Operand
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.layout import GroupSpec, Layout
from parallel_device.errors import InvalidArgumentError


class Template(Protocol):
    """How a `Distributed` array is laid out, without its data."""

    shape: Shape
    copies: GroupSpec  # The ranks that hold the same block as each other; empty if none do.

    def boxes(self) -> list[Box]:
        """Each rank's block."""

    def wrap(self, tensor: Any) -> Distributed:
        """Make an array of the blocks in `tensor`."""

    def on(self, layout: Layout) -> Template:
        """The same layout on another device."""

    def fit(self, engine: Any, value: Any) -> Handle:
        """Cut a host or distributed array of this shape into these blocks."""


class Distributed(Operand):
    __slots__ = ()

    def _blocks(self) -> tuple[Handle, Template]:
        raise NotImplementedError

    def _placement_engine(self) -> Any:
        return record_of(self._blocks()[0]).owner

    def _room(self, engine: Any) -> Template | None:
        return None


# One array, whether on the ranks or in the driver, as opposed to a value for each rank.
WholeArray = Distributed | Hosted


def take_apart(array: WholeArray) -> tuple[Handle, Template]:
    array = array._sharded() if isinstance(array, Hosted) else array  # noqa: SLF001
    return cast(Distributed, array)._blocks()  # noqa: SLF001


def placement_of(array: WholeArray) -> Any:
    """The array's engine, even if its values are lost."""
    return array._placement_engine()  # noqa: SLF001


def room_in(array: WholeArray, engine: Any) -> Template | None:
    """The best layout for a whole new value of the array, or None if it cannot be written."""
    return array._room(engine)  # noqa: SLF001


def refuse_distributed() -> NoReturn:
    raise InvalidArgumentError(
        "A ShardedArray, like a split array of parallel_device.numpy, is one array over all "
        "ranks, so a step cannot use it. Pass its .local, or wrap the function with shard_map."
    )
