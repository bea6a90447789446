"""The statements that a device has yet to run."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import weakref
from typing import Any, cast

import numpy as np

from parallel_device._base.boxes import slices_of
from parallel_device._base.lifetime import lock_across_forks
from parallel_device._base.nests import Sealed
from parallel_device._base.signals import HeldSignals
from parallel_device._base.text import shorten
from parallel_device._driver.engine import Engine
from parallel_device._fusion.execution import run_batch
from parallel_device._fusion.grouping import are_alike, fuse, postponed
from parallel_device._fusion.passes import Note
from parallel_device._fusion.planning import Plan
from parallel_device._fusion.statements import Statement, Storage, View
from parallel_device._rank.commands import Report
from parallel_device._rank.handles import record_of
from parallel_device._sharding.tiling import Tiling
from parallel_device.errors import DataLossError, FailedPreconditionError, ParallelDeviceError

# A batch ends after the first write past any of these, or anywhere at several times as much.
_MOST_STATEMENTS, _MOST_ELEMENTS, _MOST_BYTES_KEPT = 256, 2**30, 32 * 1024 * 1024
_MID_EXPRESSION, _LONG_EXPRESSION = 4, 16
# A result up to this size comes back with the step that makes it.
_SHOWN_BYTES = 16 * 1024
# Recording this many small statements costs as much as the step that lets the driver do the next.
_SMALL_IN_A_ROW, _SMALL_ELEMENTS = 12, 512 * 1024

_making = lock_across_forks()


class Tape:
    """Hold `lock` from looking at a storage until the statement that uses it is recorded."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, threading.RLock()
        self.mesh = Tiling.of(engine.layout, (), None).mesh
        self.batch = 1  # The number of the one being recorded.
        # Work that is not even recorded, but needs the arrays as they are now. Each can `settle`.
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The memory of small arrays, each of which can `leave` for the default device.
        self.small: weakref.WeakSet[Any] = weakref.WeakSet()
        self._statements: list[Statement] = []
        self._inputs: set[Storage] = set()  # Those that they use, and that have memory already.
        self._generation = engine.generation
        self._elements = self._host_bytes = self._small_in_a_row = 0
        self._ends_in_write = False
        self._flusher = 0  # The thread that is running them.

    @staticmethod
    def of(engine: Engine) -> Tape:
        with _making:
            if (tape := engine.deferred()) is None:
                engine.deferred = weakref.ref(tape := Tape(engine))
            return cast(Tape, tape)

    def check_caller(self) -> None:
        """Before taking the lock: a forked child or a signal handler could wait for ever."""
        self.engine.check_in_driver()
        self.engine.check_not_in_turn()
        if self._flusher == threading.get_ident():
            raise FailedPreconditionError("This thread is already in a step of this device.")

    def record(self, statement: Statement) -> None:
        self._check_usable()
        if self._is_due():
            self.flush()
        for view in statement.views:
            self.check_not_lost(view.storage)
        self.check_not_lost(statement.target)
        self._append(statement)

    def note_write(self) -> None:
        self._ends_in_write = True

    def make_room(self) -> None:
        """Before a new array is made: free those that only pending statements keep alive."""
        orphans = [storage.nbytes for storage in tuple(self._inputs) if not storage.is_live]
        if self._host_bytes + sum(orphans) > _MOST_BYTES_KEPT:
            self.flush()

    def give_way(self) -> None:
        """For small work that the driver would do itself, were nothing pending."""
        if self._small_in_a_row >= _SMALL_IN_A_ROW and self.engine.stepless_generation is not None:
            self.flush()

    def settle_readers(self) -> None:
        if self.readers:
            self.check_caller()
            with self.lock:
                for reader in list(self.readers):
                    reader.settle()

    def before_closing(self, finishes_work: bool) -> None:
        """Small results outlive their device."""
        if finishes_work:
            with contextlib.suppress(ParallelDeviceError):
                self.settle_readers()
        for memory in list(self.small):
            with contextlib.suppress(ParallelDeviceError):  # Whoever uses it will be told why.
                memory.leave(finishes_work)

    def are_alike(self, a: View, b: View) -> bool:
        """Whether they are sure to have the same values, as the masks in `x[x < 0] = -x[x < 0]`."""
        return a == b or are_alike(self._statements, a, b)

    def finish(self, storage: Storage, spared: Storage | None = None) -> None:
        """Bring it up to date."""
        if storage.written_in:
            with self.lock:
                if storage.written_in == self.batch:
                    self.flush(storage, spared)
        self.check_not_lost(storage)

    def check_not_lost(self, storage: Storage) -> None:
        if storage.written_in not in (0, self.batch):
            raise DataLossError(
                f"This array's values were lost, because the step that was writing them ended in "
                f"{storage.failure}. Make the array anew, or assign to all of it."
            )
        tensor = storage.tensor
        if tensor is not None and record_of(tensor).generation < self.engine.generation:
            raise DataLossError("This array's values were lost when a worker died.")

    def flush(self, shown: Storage | None = None, spared: Storage | None = None) -> None:
        """Run the statements as one step. If that fails, what they write to is lost.

        If the last one reduces `spared` to a scalar, some may stay pending.
        """
        self.check_caller()
        if self._statements:
            # A first Ctrl-C lets the batch finish, and a second abandons it.
            with HeldSignals(lets_repeats_through=True):
                self._flush(shown, spared)

    def _flush(self, shown: Storage | None, spared: Storage | None) -> None:
        with self.lock:
            if not self._statements:
                return
            self._check_usable()
            statements = self._statements
            try:
                self._flusher = threading.get_ident()
                plan, again = self._plan(spared)
                self._begin_batch()
                notes = self._run(plan, shown) if plan.statements else []
                for statement in again:
                    self._append(statement)
            except BaseException as error:
                if isinstance(error, Exception):  # After Ctrl-C, what has not begun can still run.
                    self._begin_batch()
                for statement in statements:
                    statement.target.failure = shorten(f"{type(error).__name__}: {error}")
                raise
            finally:
                self._flusher = 0
        _warn(plan, notes)

    def _append(self, statement: Statement) -> None:
        target, batch = statement.target, self.batch
        target.depth = 1
        for operand in statement.operands:
            if type(operand) is View:
                (storage := operand.storage).read_in = batch
                if storage.tensor is None:
                    target.is_recomputed |= storage.is_recomputed
                    target.depth = min(target.depth + storage.depth, _MOST_STATEMENTS)
                else:
                    self._inputs.add(storage)
            elif type(operand) is np.ndarray:
                self._host_bytes += operand.nbytes
        if target.tensor is not None:
            self._inputs.add(target)
        self._elements += (elements := math.prod(statement.shape))
        self._small_in_a_row = self._small_in_a_row + 1 if elements < _SMALL_ELEMENTS else 0
        self._ends_in_write, target.cached = False, None
        target.written_in = batch  # First, so that Ctrl-C cannot hide a write that will happen.
        self._statements.append(statement)

    def _is_due(self) -> bool:
        """Preferably between the user's lines, when no temporary is alive and has to be stored."""
        load = max(len(self._statements) / _MOST_STATEMENTS, self._elements / _MOST_ELEMENTS)
        load = max(load, self._host_bytes / _MOST_BYTES_KEPT)
        has_timeout = self.engine.timeout is not None  # That is meant for one op.
        is_overdue = load > _MID_EXPRESSION and len(self._statements) > _LONG_EXPRESSION
        return is_overdue or (self._ends_in_write and (load > 1 or has_timeout))

    def _plan(self, spared: Storage | None) -> tuple[Plan, list[Statement]]:
        """The plan, and the statements that are to stay pending."""
        statements = self._statements
        storages = {s.target for s in statements} | {v.storage for s in statements for v in s.views}
        kept = {storage for storage in storages if storage.is_live}
        waiting = set() if spared is None else postponed(statements, spared)
        kept |= {view.storage for s in statements if s.target in waiting for view in s.views}
        groups = fuse(statements, kept - waiting)
        waiting -= {group[-1].target for group in groups}
        for statement in itertools.chain(*groups):
            statement.target.is_recomputed |= statement.target in waiting
        again = [
            s.quiet() if s.target.is_recomputed else s for s in statements if s.target in waiting
        ]
        return Plan(self.mesh, groups, kept - waiting), again

    def _run(self, plan: Plan, shown: Storage | None) -> Any:
        is_far = self.engine.stepless_generation is None
        shown = shown if is_far and shown and shown.nbytes <= _SHOWN_BYTES else None
        args = Sealed([plan.batch(shown)]), *(storage.tensor for storage in plan.inputs)
        command = Report("numpy", run_batch, args, per_rank=list(map(Sealed, plan.shares())))
        tensors, notes = self.engine.run(command)
        for storage, tensor in zip(plan.outputs, tensors, strict=True):
            storage.tensor, storage.tiling = tensor, plan.tilings[storage]
            storage.is_private = not self.engine.layout.has_custom
            storage.written_in = 0
        if shown and all(note and note.shown is not None for note in notes):
            whole = np.empty(shown.shape, shown.dtype)
            for box, note in zip(plan.tilings[shown].boxes(), notes, strict=True):
                whole[slices_of(box)] = note.shown
            shown.cached = 0, whole
        return notes

    def _check_usable(self) -> None:
        self.engine.check_usable()
        if self._generation != self.engine.generation:  # What they would read is gone.
            for statement in self._statements:
                statement.target.failure = "the death of a worker"
            self._begin_batch()

    def _begin_batch(self) -> None:
        self.batch, self._statements, self._inputs = self.batch + 1, [], set()
        self._generation = self.engine.generation
        self._elements = self._host_bytes = self._small_in_a_row = 0


def _warn(plan: Plan, notes: list[Note | None]) -> None:
    for number, place, message in sorted({e for note in notes if note for e in note.errors}):
        statements = plan.statements[number]
        (statements.get(place) or statements[max(statements)]).origin.warn(message)
