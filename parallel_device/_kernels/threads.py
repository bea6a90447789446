"""The threads that work on host arrays. They start when they are first needed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable

from parallel_device._base.blas import core_count
from parallel_device._base.signals import HeldSignals

Task = Callable[[int], object]
Call = Callable[[int], object]  # It takes the number of the thread that makes it.

# How often an idle thread looks for a job before it sleeps. That spans the Python between two.
_PATIENCE = 1000


class Board(ctypes.Structure):
    """Where a compiled job is posted, for threads that wait outside Python. See runtime.ll."""

    _fields_ = [(name, ctypes.c_int64) for name in ("job", "working", "left", "recalled")]


class _Pool:
    """The threads, which take calls from a queue. For compiled jobs they go to the `Board`."""

    def __init__(self) -> None:
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        self.cores = core_count()
        self.size = (int(wanted) if wanted.isdecimal() else 0) or self.cores
        self.forget_threads()

    def forget_threads(self) -> None:
        self.board = Board()
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._started = self._sent_to_board = 0

    def send_to_board(self, serve: Callable[..., object], count: int) -> None:
        """See to it that this many threads are at the board, or on their way there."""
        board = self.board
        if (missing := count - self._sent_to_board + board.left) > 0:
            sent = self.submit(functools.partial(serve, board, _PATIENCE, board.recalled), missing)
            self._sent_to_board += sent

    def submit(self, call: Call, count: int) -> int:
        """Have up to `count` threads make that call. Returns how many will."""
        if sys.is_finalizing():
            return 0
        with contextlib.suppress(RuntimeError):  # The system has no more, so fewer must do.
            while self._started < count:
                name = f"parallel-device numpy {self._started}"
                threading.Thread(
                    target=_serve, args=[self._calls, self._started], name=name, daemon=True
                ).start()
                self._started += 1
        for _ in range(count := min(count, self._started)):
            self._calls.put(call)
        return count


def _serve(calls: queue.SimpleQueue[Call], number: int) -> None:
    while True:
        calls.get()(number)


pool = _Pool()
os.register_at_fork(after_in_child=pool.forget_threads)


def is_only_thread() -> bool:
    """Whether the program has no other thread, but for those that work for this one."""
    helpers = "parallel-device numpy", "parallel-device jit", "parallel-device profile"
    return sum(not each.name.startswith(helpers) for each in threading.enumerate()) == 1


class _Job:
    """Numbered pieces of work. A thread begins with its own share of them, as in runtime.ll."""

    def __init__(self, make_task: Callable[[], Task], count: int, threads: int) -> None:
        self.make_task: Callable[[], Task] | None = make_task
        self.errors: list[BaseException] = []
        self.is_done = False
        self._count, self._ends, self._arrivals = count, itertools.count(1), itertools.count()
        edges = (count * share // threads for share in range(threads + 1))
        self._shares = [iter(range(*span)) for span in itertools.pairwise(edges)]
        self._done = threading.Lock()
        self._done.acquire()

    def work(self, helper: int = 0) -> None:
        task, own = None, next(self._arrivals) % len(self._shares)
        for number in itertools.chain(*self._shares[own:], *self._shares[:own]):
            try:
                if not self.errors and (make_task := self.make_task) is not None:
                    (task := task or make_task())(number)
            except Exception as error:
                self.errors.append(error)
            if next(self._ends) == self._count:
                self.is_done = True
                self._done.release()

    def wait(self) -> None:
        if not self.is_done:
            self._done.acquire()


def in_parallel(
    make_task: Callable[[], Task], count: int, threads: int, is_visible: bool = False
) -> None:
    """Call a task with each number below `count`. Each thread makes a task of its own.

    No signal handler runs meanwhile. If the work `is_visible`, as a write to an existing array is,
    no exception in the caller leaves it half done, because the caller only waits.
    """
    job = _Job(make_task, count, threads := max(min(threads, count), 1))
    only_waits = is_visible and threading.current_thread() is threading.main_thread()
    with HeldSignals():
        try:
            helpers = pool.submit(job.work, threads - (not only_waits))
            pool.board.recalled += 1  # Whoever is sent to the board from now on is behind this job.
            if not (helpers and only_waits):
                job.work()
            job.wait()
        except BaseException:
            if only_waits and pool.submit(job.work, 1):
                pool.board.recalled += 1
                job.wait()
            raise
        finally:
            job.make_task = None  # A thread that comes late must not keep the arrays alive.
    if job.errors:
        raise job.errors[0]
