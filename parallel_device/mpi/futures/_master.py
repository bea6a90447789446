"""The master of some workers: it hands each idle one a task, and gives futures their results."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from typing import Any, NamedTuple

from parallel_device._rank.news import MpiLine
from parallel_device.errors import CancelledError
from parallel_device.mpi._collectives import check_root
from parallel_device.mpi._communicators import COMM_SELF, Intracomm
from parallel_device.mpi._constants import UNDEFINED
from parallel_device.mpi._errors import find_line
from parallel_device.mpi._memory import NOTHING
from parallel_device.mpi._session import session
from parallel_device.mpi.futures import _worker
from parallel_device.mpi.futures._worker import Call, Duty, TaskReply


class Client:
    """What a master knows of one executor."""

    def __init__(self) -> None:
        self.unfinished: set[Future[Any]] = set()
        self.fault: BaseException | None = None  # Why a worker could not be prepared for it.

    def broken(self) -> BrokenExecutor:
        error = BrokenExecutor(f"A worker could not be initialized: {self.fault!r}")
        error.__cause__ = self.fault
        return error


class Task(NamedTuple):
    future: Future[Any]
    call: Call
    client: Client
    is_preparation: bool
    line: str  # Where the user submitted it.


Settled = list[tuple[Future[Any], TaskReply]]


class Master:
    """A queue of tasks for some workers. Whoever submits one, or hears a reply, hands them out.

    A thread listens only while a worker is busy, so nothing polls, and nothing hides a deadlock.
    """

    def __init__(self, comm: Intracomm, workers: list[int]) -> None:
        self._comm, self.workers = comm, workers
        self._changed = threading.Condition()
        self._idle = list(workers)
        self._shared: collections.deque[Task] = collections.deque()
        self._own = {worker: collections.deque[Task]() for worker in workers}
        self._running: dict[int, Task] = {}
        self._unfinished: set[Future[Any]] = set()
        self._is_listening = self._is_dismissed = False

    def submit(self, client: Client, call: Call, worker: int | None = None) -> Future[Any]:
        """Queue a task. One for a given worker prepares that worker, and goes before the others."""
        future: Future[Any] = Future()
        with self._changed:
            if self._is_dismissed:
                raise RuntimeError("The workers have been dismissed, and take no more tasks.")
            for unfinished in client.unfinished, self._unfinished:
                unfinished.add(future)
                future.add_done_callback(unfinished.discard)
            queue = self._shared if worker is None else self._own[worker]
            queue.append(Task(future, call, client, worker is not None, find_line()))
            settled = self._hand_out()
            if self._running and not self._is_listening:
                threading.Thread(target=self._listen, name="mpi4py.futures").start()
                self._is_listening = True
        _settle(settled)
        return future

    def dismiss(self) -> None:
        """Wait for the tasks, and let the workers go."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_listening)
            self._is_dismissed = True
        self._stop_workers()

    def _listen(self) -> None:
        try:
            session().context.waits.find_line = self._line_of_a_task  # It runs no user's line.
            while self._hear():
                pass
        except BaseException as error:  # The job is over, and nobody must be left waiting.
            with self._changed:
                self._is_listening, self._is_dismissed = False, True
                self._changed.notify_all()
            if not isinstance(error, Exception):
                error = CancelledError("The job has been stopped.")
            for future in self._unfinished.copy():
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(error)

    def _line_of_a_task(self) -> str:
        line = MpiLine(next((task.line for task in self._running.copy().values()), ""))
        line.call = "submit"
        return line

    def _hear(self) -> bool:
        """Take one reply. Returns whether another is due."""
        worker, reply = self._receive()
        with self._changed:
            task = self._running.pop(worker)
            self._idle.append(worker)
            settled = [_conclude(task, reply), *self._hand_out()]
        _settle(settled)  # The callbacks may submit more.
        with self._changed:
            self._is_listening = bool(self._running)
            self._changed.notify_all()
            return self._is_listening

    def _hand_out(self) -> Settled:
        """With the lock held, send tasks to idle workers. Returns those that could not be sent."""
        settled = []
        for worker in list(self._idle):
            while worker not in self._running and (queue := self._own[worker] or self._shared):
                task = queue.popleft()
                if not task.future.set_running_or_notify_cancel():
                    continue
                try:
                    if task.client.fault is not None:
                        raise task.client.broken()
                    self._send(worker, task.call)
                except Exception as error:
                    settled.append(_conclude(task, TaskReply(error=error)))
                else:
                    self._running[worker] = task
                    self._idle.remove(worker)
        return settled

    def _send(self, worker: int, call: Call) -> None:
        self._comm.Bsend(_worker.encode(call), worker)

    def _receive(self) -> tuple[int, TaskReply]:
        worker, message = _worker.receive(self._comm)
        loaded = _worker.run((_worker.decode, (message,), {}))
        return worker, loaded if loaded.error else TaskReply(*loaded.value)

    def _stop_workers(self) -> None:
        for worker in self.workers:
            self._comm.Bsend(NOTHING, worker)


class LoneMaster(Master):
    """With no other rank, the thread that would listen runs the tasks."""

    def _send(self, worker: int, call: Call) -> None:
        self._call = call

    def _receive(self) -> tuple[int, TaskReply]:
        with _worker.on_duty(Duty(COMM_SELF, None)):
            return 0, _worker.run(self._call)

    def _stop_workers(self) -> None:
        pass


def recruit(
    comm: Intracomm, root: int, import_program: Callable[[], None] | None = None
) -> Master | None:
    """Make the other ranks the root's workers. They return None, once they are dismissed."""
    root, private = check_root(comm._place, root), Intracomm(comm).Split()
    if private.size == 1:
        return LoneMaster(private, [0])
    fellows = private.Split(UNDEFINED if private.rank == root else 0)
    if private.rank == root:
        return Master(private, [rank for rank in range(private.size) if rank != root])
    _worker.serve(private, root, Duty(fellows, import_program))
    return None


def _conclude(task: Task, reply: TaskReply) -> tuple[Future[Any], TaskReply]:
    if task.is_preparation and task.client.fault is None:
        task.client.fault = reply.error
    return task.future, reply


def _settle(settled: Settled) -> None:
    for future, (value, error) in settled:
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
