"""A command while it waits in the queue, and the promises of its outputs."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import is_array_like
from parallel_device._base.cancellation import NO_LIMITS, Limits
from parallel_device._base.numpy_settings import numpy_settings
from parallel_device._base.text import user_line
from parallel_device._driver.arguments import CallerState
from parallel_device._driver.results import Expected
from parallel_device._functions.operand import Operand
from parallel_device._rank.commands import Command, Compute, CopyOn, Run
from parallel_device._rank.handles import Handle, PendingParts, TensorRecord, record_of
from parallel_device._rank.layout import Layout

# Each this many bytes of host arrays that wait in the queue count as one more op in flight.
_BYTES_PER_OP = 256 * 1024


class Promise(PendingParts):
    __slots__ = ("_engine", "_failure", "_readers", "_result", "record")

    record: weakref.ref[TensorRecord]  # Of the tensor that the caller got.

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._result: Handle | None = None
        self._failure: tuple[BaseException, Any] | None = None
        self._readers = 0

    def add_reader(self) -> None:
        """Count another queued op that will read this, or raise if this has failed."""
        if self._failure is not None:
            self.result()
        self._readers += 1

    def has_other_readers(self, readers: int) -> bool:
        # In this order, since a reader is added while the tensor is still alive.
        return self.record() is not None or self._readers > readers

    def fulfil(self, result: Handle) -> None:
        if (record := self.record()) is not None:
            record.source = made = record_of(result)  # A profile counts its memory while it lives.
            record.generation, record.parts = made.generation, made.parts
        self._result = result

    def fail(self, error: BaseException, traceback: Any) -> None:
        self._failure = error, traceback

    def result(self) -> Handle:
        if self._result is None and self._failure is None:
            self._engine.wait_until(lambda: self._result is not None or self._failure is not None)
        if self._failure is not None:
            raise self._failure[0].with_traceback(self._failure[1])
        assert self._result is not None
        return self._result


class Queued:
    """A queued command, with promises for the tensors yet to come, and copies of host arrays."""

    # Most ops keep these, and setting them on each would be a good part of its cost.
    per_rank: Sequence[Any] | None = None
    nbytes, weight = 0, 1

    def __init__(self, command: Any, layout: Layout, expected: Expected, limits: Limits) -> None:
        self.kind, self.name, self.fn = type(command), command.name, command.fn
        self.structure, self.expected, self.limits = command.structure, expected, limits
        leaves, self.arguments = nests.flatten_arguments(command.args, command.kwargs)
        self.leaves = leaves
        self.outputs: list[Promise] = []
        self.line = user_line(skip=2)  # This call, and the engine's `run`.
        self.variables = contextvars.copy_context()  # NumPy keeps its settings there.
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Handle):
                record = record_of(leaf)
                record.check_on(layout)
                if type(parts := record.parts) is Promise:
                    leaves[index] = parts
            elif type(leaf) is slice:
                leaves[index] = slice(*map(self._copy, (leaf.start, leaf.stop, leaf.step)))
            elif type(leaf) not in (int, float):
                leaves[index] = self._copy(leaf)
        if command.per_rank is not None:
            self.per_rank = nests.map_leaves(self._copy, command.per_rank)

    def can_lead(self, other: Queued) -> bool:
        """Whether the two can share a step. A cancellation or a timeout needs one of its own."""
        try:
            return self.limits is other.limits is NO_LIMITS and self.variables == other.variables
        except Exception:  # Some variable of the user's cannot be compared.
            return False

    def origin(self) -> CallerState:
        return CallerState(self.line, self.variables.run(numpy_settings))

    def command(self) -> Command:
        leaves = [leaf.result() if type(leaf) is Promise else leaf for leaf in self.leaves]
        args, kwargs = nests.unflatten_arguments(leaves, self.arguments)
        if self.kind is CopyOn:
            return CopyOn(self.name, self.structure, args, self.per_rank)
        kind = Compute if self.kind is Compute else Run
        return kind(self.name, self.fn, args, kwargs, self.per_rank, self.structure)

    def _copy(self, leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) or is_array_like(leaf)
        if not is_array or isinstance(leaf, Operand | nests.Sealed):
            return leaf
        copy = np.array(leaf, subok=True)
        self.nbytes += copy.nbytes
        self.weight = 1 + self.nbytes // _BYTES_PER_OP
        return copy
