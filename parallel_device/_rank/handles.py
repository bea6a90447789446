"""What the driver holds in place of data: a tensor, as the engine and the ranks know it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from parallel_device._base import nests
from parallel_device._rank.layout import Layout
from parallel_device._rank.resource import Resource
from parallel_device.errors import InvalidArgumentError


class Owner:
    """The base of the engine, which the layers below know only as the owner of tensors."""

    layout: Layout
    generation: int
    timeout: float | None
    # The generation of tensors that the caller may compute on without a step, if any. Their parts
    # are immutable, so such an op needs no turn on the device.
    stepless_generation: int | None
    tensor_type: type[Handle]

    def tensor(self, parts: Any, is_piece: bool = False) -> Any:
        return self.tensor_type(TensorRecord(self, parts, self.generation, is_piece))


class TensorRecord:
    """A tensor's parts, one for each rank.

    A part has a `shape`, a `dtype` and a `size`. On threads it is the rank's array or resource
    itself; on Ray it only describes what the worker holds.
    """

    __slots__ = ("__weakref__", "generation", "is_piece", "largest", "owner", "parts", "source")

    source: TensorRecord  # The one whose parts a queued op gave to this.

    def __init__(self, owner: Owner, parts: Any, generation: int, is_piece: bool) -> None:
        self.owner = owner
        self.parts = parts  # A sequence, or `PendingParts`.
        # Workers of a later generation replaced dead ones, and never had these parts.
        self.generation = generation
        # Whether the parts are pieces of one larger array, so that none may pass for the whole.
        self.is_piece = is_piece
        self.largest = -1  # The most elements that any rank has, once somebody has looked.

    def wait(self) -> None:
        """If a queued op makes this, wait for that op, and raise its error."""
        if isinstance(self.parts, PendingParts):
            self.parts.result()

    def is_resource(self) -> bool:
        parts = self.parts
        return not isinstance(parts, PendingParts) and type(parts[0]) is Resource

    def check_on(self, layout: Layout) -> None:
        if self.owner.layout is not layout:
            raise InvalidArgumentError(
                "This tensor or variable belongs to another device, and devices cannot be mixed. "
                "Move it with dev.pack(other.unpack(tensor))."
            )


class Handle:
    """The base of `ParallelTensor`. All that it has is its record."""

    __slots__ = ("__weakref__", "_record")

    def __init__(self, record: TensorRecord) -> None:
        self._record = record


record_of: Callable[[Handle], TensorRecord] = operator.attrgetter("_record")


def records_in(nest: Any) -> list[TensorRecord]:
    return [record_of(leaf) for leaf in nests.leaves_of(nest) if isinstance(leaf, Handle)]


class PendingParts:
    """Stands in for the parts of a queued op's output. Looking at them waits for the op."""

    __slots__ = ()

    def result(self) -> Handle:
        raise NotImplementedError

    def __getitem__(self, rank: int) -> Any:
        return record_of(self.result()).parts[rank]

    def __len__(self) -> int:
        return len(record_of(self.result()).parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(record_of(self.result()).parts))
