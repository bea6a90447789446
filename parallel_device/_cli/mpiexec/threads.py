"""The ranks of a job as threads of the driver, each ending as much like Python as it can."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from parallel_device._base.cancellation import CancellationManager
from parallel_device._cli.mpiexec import modules, per_rank, script, streams
from parallel_device._cli.mpiexec.job import (
    ENDING_SECONDS,
    MOMENT_SECONDS,
    Ending,
    Failure,
    Job,
    RankFailed,
    environment,
)
from parallel_device._driver.device import ParallelDevice
from parallel_device._rank.context import StepContext, current
from parallel_device.mpi._session import session
from parallel_device.mpi._threads import crew_of


class ThreadRanks:
    def __init__(self, dev: ParallelDevice, job: Job) -> None:
        self._dev, self._job = dev, job
        self._lines = streams.wrap_for_threads(job.tags_output)
        self._ranks: list[_Rank] = []
        per_rank.install()

    def run(self, cancellation: CancellationManager, timeout: float | None) -> None:
        def run_rank() -> None:
            self._ranks.append(rank := _Rank(current("mpiexec"), cancellation))
            rank.run(self._job)

        self._dev.run(run_rank, cancellation=cancellation, timeout=timeout)

    def dismiss(self, is_interrupted: bool, has_succeeded: bool) -> list[Ending]:
        began = time.monotonic()
        for rank in self._ranks:
            # A thread cannot be interrupted, so one that stays in its script is left there.
            if rank.has_left_script.wait(max(began + MOMENT_SECONDS - time.monotonic(), 0)):
                rank.has_ended.wait(max(began + ENDING_SECONDS - time.monotonic(), 0))
        modules.leave_to_python()
        for stream in self._lines:
            stream.end_lines()
        ranks = sorted(self._ranks, key=lambda rank: rank.context.rank)
        return [Ending(rank.failure, rank.context.waits.progress()) for rank in ranks]


def limit_exit(status: int) -> None:
    """Force the exit soon, as Python would wait for ever for a thread that needs a stuck rank."""
    _start_timer(ENDING_SECONDS, lambda: os._exit(status))


class _Rank:
    def __init__(self, context: StepContext, cancellation: CancellationManager) -> None:
        self.context, self._cancellation = context, cancellation
        self.failure: Failure | None = None
        self.has_left_script, self.has_ended = threading.Event(), threading.Event()

    def run(self, job: Job) -> None:
        context, size = self.context, self.context.layout.size
        own = per_rank.begin(context.rank, environment(context.rank, size, range(size)))
        # New threads inherit this flag, and Python waits only for those that lack it.
        vars(threading.current_thread())["_daemonic"] = False
        try:
            script.prepare(job, context, self._fail)
            failure = script.run(job.program, modules.make_main(context.rank), context)
            self.has_left_script.set()
            if failure is not None:
                self._fail(failure)
            crew_of(context).await_threads()
            self._run_exit_handlers(own)
            script.finalize_objects(modules.is_own)
            if self.failure is not None:
                raise RankFailed
            session().finish()
        finally:
            self.has_ended.set()

    def _fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            _start_timer(MOMENT_SECONDS, self._cancellation.cancel)

    def _run_exit_handlers(self, own: per_rank.RankState) -> None:
        while own.exit_handlers:
            try:
                own.exit_handlers.pop()()
            except BaseException as error:
                if not isinstance(error, SystemExit) and not self.context.waits.cancelled:
                    print("Exception ignored in an exit handler:", file=sys.stderr)
                    traceback.print_exc()


def _start_timer(seconds: float, act: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, act)
    timer.name, timer.daemon = "parallel-device timer", True
    timer.start()
