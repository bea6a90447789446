"""The nodes that a device has yet to run."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from parallel_device._base.boxes import slices_of
from parallel_device._base.lifetime import WeakBag, lock_across_forks
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.nests import Sealed
from parallel_device._base.running import running
from parallel_device._base.signals import HeldSignals
from parallel_device._base.text import shorten
from parallel_device._base.watch import Outcome, watched
from parallel_device._driver.distributed import refuse_distributed
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import RunProgram, Stream
from parallel_device._rank.handles import record_of
from parallel_device._sharding.fusion.buffers import Batch, Buffer, BufferView, State
from parallel_device._sharding.fusion.execution import reserve, run_programs
from parallel_device._sharding.fusion.nodes import Node, Op, Origin
from parallel_device._sharding.fusion.pending import are_alike, postponed
from parallel_device._sharding.fusion.schedule import Schedule
from parallel_device._sharding.fusion.tasks import Binding, Note
from parallel_device._sharding.tiling import Tiling
from parallel_device.errors import DataLossError, FailedPreconditionError, ParallelDeviceError

# A batch ends after the first write past any of these, or anywhere at several times as much.
_MOST_NODES, _MOST_ELEMENTS, _MOST_BYTES_KEPT = 256, 2**30, 32 * 1024 * 1024
_MID_EXPRESSION, _LONG_EXPRESSION = 4, 16
# A result up to this size comes back with the step that makes it.
_SHOWN_BYTES = 16 * 1024
# Recording this many small nodes costs as much as the step that lets the driver do the next.
_SMALL_IN_A_ROW, _SMALL_ELEMENTS = 12, 512 * 1024
# A program that needs this much new memory first makes sure of it.
_RESERVED_BYTES = 256 * 1024 * 1024

_making = lock_across_forks()


class NodeTape:
    """Collects a device's nodes, and runs them in batches.

    Hold `lock` from looking at a buffer until the node that uses it is recorded.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, new_reentrant_lock()
        self.mesh = Tiling.of(engine.layout, (), None).mesh
        self.memory_bytes = engine.backend.memory_bytes
        # Selections, whose length is not known yet. Each can `settle`.
        self.selections = WeakBag()
        # The memory of small arrays, each of which can `leave` for the default device.
        self.small = WeakBag()
        self.ends_in_write = False
        self.batch = Batch()
        self._elements = self._host_bytes = self._small_in_a_row = 0
        self._flusher = 0  # The thread that is running the nodes.
        self._begin_batch()

    @staticmethod
    def of(engine: Engine) -> NodeTape:
        if (known := engine.deferred()) is not None:
            return cast(NodeTape, known)
        with _making:
            if (tape := engine.deferred()) is None:
                engine.deferred = weakref.ref(tape := NodeTape(engine))
            return cast(NodeTape, tape)

    def check_caller(self) -> None:
        """Raise where taking the lock could hang: in a forked child, or in a signal handler."""
        self.engine.check_in_driver()
        if self._flusher == threading.get_ident():
            raise FailedPreconditionError("This thread is already in a step of this device.")
        self.engine.check_not_in_turn()

    def for_caller(self) -> NodeTape:
        """Give the tape, or raise if this thread may not use a split array."""
        if running.context is not None:  # The driver may hold the lock until this step ends.
            refuse_distributed()
        self.check_caller()
        return self

    def record(self, op: Op, operands: tuple[Any, ...], origin: Origin) -> Buffer:
        """Add a node, and return the buffer that it will make."""
        if self._generation != self.engine.stepless_generation:
            self.engine.check_usable()
            if self._generation != self.engine.generation:
                self._drop_after_death()
        # A batch should end between the user's lines, when no temporary is alive to be stored.
        if self._load > _MID_EXPRESSION and len(self._nodes) > _LONG_EXPRESSION:
            self.flush()
        elif self.ends_in_write and (self._load > 1 or self.engine.timeout is not None):
            self.flush()  # A timeout is meant for one op.
        self._append(node := tuple.__new__(Node, (op, operands, Buffer(op.result), origin)))
        return node.target

    def make_room(self) -> None:
        """Before a new array is made: free those that only pending nodes keep alive."""
        orphans = [buffer.kind.nbytes for buffer in tuple(self._inputs) if not buffer.claims]
        if self._host_bytes + sum(orphans) > _MOST_BYTES_KEPT:
            self.flush()

    def flush_if_small(self) -> None:
        """Before small work that the driver would do itself, were nothing pending."""
        if self._small_in_a_row >= _SMALL_IN_A_ROW and self.engine.stepless_generation is not None:
            self.flush()

    def settle_selections(self) -> None:
        if self.selections:
            self.check_caller()
            with self.lock:
                for selection in list(self.selections):
                    selection.settle()

    def before_closing(self, finishes_work: bool) -> None:
        """Move small results off the device, so that they outlive it."""
        if finishes_work:
            with contextlib.suppress(ParallelDeviceError):
                self.settle_selections()
        for memory in list(self.small):
            with contextlib.suppress(ParallelDeviceError):  # Whoever uses it will be told why.
                memory.leave(finishes_work)

    def are_alike(self, a: BufferView, b: BufferView) -> bool:
        """Whether they are sure to have the same values, as the masks in `x[x < 0] = -x[x < 0]`."""
        return a == b or are_alike(self._nodes, a, b)

    def finish(self, buffer: Buffer, spared: Buffer | None = None) -> Any:
        """Compute a buffer if it is pending, and give its tensor."""
        if buffer.tensor is None:
            self.check_caller()
            with self.lock:
                if buffer.state is State.PENDING:
                    self.flush(buffer, spared)
        self.check_not_lost(buffer)
        return buffer.tensor

    def check_not_lost(self, buffer: Buffer) -> None:
        if buffer.state is State.LOST:
            raise DataLossError(
                f"This array's values were lost, because the step that was writing them ended in "
                f"{buffer.batch.failure}. Make the array anew, or assign to all of it."
            )
        tensor = buffer.tensor
        if tensor is not None and record_of(tensor).generation < self.engine.generation:
            raise DataLossError("This array's values were lost when a worker died.")

    def flush(self, shown: Buffer | None = None, spared: Buffer | None = None) -> None:
        """Run the nodes as one step. If that fails, what they were to make is lost.

        If the last one reduces `spared` to a scalar, some may stay pending.
        """
        self.check_caller()
        with self.lock:
            if not self._nodes:
                return
            self.engine.check_usable()
            if self._generation != self.engine.generation:
                return self._drop_after_death()
            nodes, batch = self._nodes, self.batch
            # A first Ctrl-C lets the batch finish, and a second abandons it.
            with HeldSignals(lets_repeats_through=True):
                try:
                    self._flusher = threading.get_ident()
                    errors = self._run(nodes, shown, spared)
                except BaseException as error:
                    batch.failure = shorten(f"{type(error).__name__}: {error}")
                    # After Ctrl-C, what has not begun can still run.
                    if isinstance(error, Exception) and self.batch is batch:
                        self._begin_batch()
                    raise
                finally:
                    self._flusher = 0
        for node, message in errors:
            node.origin.warn(message)

    def _append(self, node: Node) -> None:
        op, operands, target, _ = node
        for operand in operands:
            if type(operand) is Buffer and operand.batch is not self.batch:
                self.check_not_lost(operand)
        # A signal handler or a finalizer may flush the tape, but not between these two lines.
        target.batch = self.batch
        self._nodes.append(node)
        self.ends_in_write, target.depth = False, 1
        for operand in operands:
            if type(operand) is Buffer:
                if operand.last_reader is not self.batch and operand.batch is not self.batch:
                    self._inputs.append(operand)
                operand.last_reader = self.batch
                if operand.tensor is None:
                    target.is_recomputed |= operand.is_recomputed
                    target.depth = min(target.depth + operand.depth, _MOST_NODES)
            elif type(operand) is np.ndarray:
                self._host_bytes += operand.nbytes
        self._elements += (elements := math.prod(op.shape or op.result.shape))
        self._small_in_a_row = self._small_in_a_row + 1 if elements < _SMALL_ELEMENTS else 0
        shares = len(self._nodes) / _MOST_NODES, self._elements / _MOST_ELEMENTS
        self._load = max(*shares, self._host_bytes / _MOST_BYTES_KEPT)

    def _run(
        self, nodes: list[Node], shown: Buffer | None, spared: Buffer | None
    ) -> list[tuple[Node, str]]:
        """Returns the floating-point errors, each with the node that caused it."""
        waiting = set() if spared is None else postponed(nodes, spared)
        schedule = Schedule(nodes, waiting)
        if schedule.peak_bytes >= _RESERVED_BYTES and self.engine.backend.bytes_held() is None:
            self._reserve(schedule, nodes)
        self._begin_batch()
        notes = self._launch(schedule, shown) if schedule.stages else []
        for node in nodes if waiting else ():
            if (target := node.target) in waiting and target.tensor is None:
                target.is_recomputed |= schedule.has_computed(target)
                self._append(node.quiet() if target.is_recomputed else node)
        errors = sorted({error for note in notes if note for error in note.errors})
        return [(schedule.node_at(*place), message) for *place, message in errors]

    def _reserve(self, schedule: Schedule, nodes: list[Node]) -> None:
        """If the memory is not there, lose only the largest new buffer and what needs it."""
        share = schedule.peak_bytes // self.engine.layout.size
        try:
            self.engine.run(Stream("reserve", reserve, (share,), only_reads=True))
        except MemoryError:
            self._begin_batch()
            for node in nodes:
                is_intact = all(source.state is not State.LOST for source in node.sources)
                if is_intact and node.target is not schedule.largest:
                    self._append(node)
            raise

    @watched(Outcome.ON_RANKS)
    def _launch(self, schedule: Schedule, shown: Buffer | None) -> Sequence[Note | None]:
        inputs, outputs = schedule.inputs, schedule.outputs
        is_far = self.engine.stepless_generation is None
        if not (is_far and shown and shown in outputs and shown.kind.nbytes <= _SHOWN_BYTES):
            shown = None
        for buffer in inputs:
            buffer.is_private = buffer in schedule.private
        whole = Binding(list(map(id, inputs)), list(map(id, outputs)), ())
        args = Sealed([whole, *schedule.bindings]), shown and id(shown), *[x.tensor for x in inputs]
        programs = map(
            Sealed, zip(*[stage.program.ranks for stage in schedule.stages], strict=True)
        )
        tensors, notes = self.engine.run(
            RunProgram("numpy", run_programs, args, per_rank=list(programs))
        )
        is_plain = not self.engine.layout.has_custom
        for buffer, tensor in zip(outputs, tensors, strict=True):
            buffer.is_private, buffer.tensor = is_plain and buffer in schedule.private, tensor
        if shown and all(note and note.shown is not None for note in notes):
            values = np.empty(shown.kind.shape, shown.kind.dtype)
            for box, note in zip(shown.kind.tiling.boxes(), notes, strict=True):
                values[slices_of(box)] = note.shown
            shown.cached = 0, values
        return cast(Sequence[Note | None], notes)

    def _drop_after_death(self) -> None:
        self.batch.failure = "the death of a worker"
        self._begin_batch()

    def _begin_batch(self) -> None:
        self.batch.is_open, self.batch, self._nodes = False, Batch(), list[Node]()
        self._inputs: list[Buffer] = []  # Those that the nodes read, and that exist already.
        self._generation = self.engine.generation
        self._elements = self._host_bytes = self._small_in_a_row = 0
        self._load = 0.0
