"""A rank that is a Python process of its own, as under MPI. A `Supervisor` has started it.

It has its own wires to the other ranks, and tells its supervisor what a worker would tell the
driver. Its end is Python's own. After the last exit handler it waits for the whole job, as
`MPI_Finalize` would.
"""

import functools
import itertools
import os
import queue
import signal
import sys
import threading
import time
import types
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from parallel_device._backends.ray.exchange.linking import Linker
from parallel_device._backends.ray.exchange.site import Done, Site
from parallel_device._base.ending import after_exit_handlers
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.origins import is_pythons_or_ours
from parallel_device._base.running import running
from parallel_device._base.stacks import current_frames
from parallel_device._cli.mpiexec import script, streams
from parallel_device._cli.mpiexec.job import ENDING_SECONDS, MOMENT_SECONDS, Failure, Job
from parallel_device._rank.component import Component
from parallel_device._rank.layout import Layout
from parallel_device._rank.meter import Meter
from parallel_device._rank.sightings import Sighting, sight
from parallel_device._rank.worker import Worker
from parallel_device.mpi._session import session
from parallel_device.mpi._threads import claim_process

# The working directory, which -c puts on the path, must not hide what we import.
BOOTSTRAP = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import main; main()"
_exit_at_once = os._exit


def main() -> NoReturn:
    # Ray has blocked or ignored some signals, and a child inherits that.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    rank = _Rank(Connection(descriptor))
    after_exit_handlers(rank.end)
    os._exit = rank.exit_at_once
    sys.exit(rank.run())


class _Rank:
    def __init__(self, supervisor: Connection) -> None:
        self._supervisor, self._telling, self._pid = supervisor, new_reentrant_lock(), os.getpid()
        self._job: Job
        self._job, layout, rank, nodes, host = supervisor.recv()
        self._site = Site(rank, nodes, host, self._send_through_ray, {})
        self._undelivered: dict[int, Done] = {}
        self._numbers = itertools.count()
        self._orders: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._is_dismissed, self._is_in_script = threading.Event(), False
        self._failure: Failure | None = None
        threading.Thread(target=self._listen, name="parallel-device orders", daemon=True).start()
        self._begin(layout)

    def run(self) -> int:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        self._is_in_script = True
        try:
            failure = script.run(self._job.program, main, self._context)
        finally:
            self._is_in_script = False
        if failure is not None:
            self._fail(failure)
        return failure.status if failure else 0

    def end(self) -> None:
        if os.getpid() == self._pid:
            # Other finalizers may still need the standard library's objects, and ours.
            script.finalize_objects(lambda method: not is_pythons_or_ours(method.__globals__))
            self._finish()

    def exit_at_once(self, status: int) -> NoReturn:
        """Stand in for `os._exit`. The others must still get what this rank has sent."""
        if os.getpid() == self._pid:
            self._end_lines()
            if not status:
                self._finish()
        _exit_at_once(status)

    def _begin(self, layout: Layout) -> None:
        (linker := Linker()).meet(self._site)
        for name, arguments in iter(self._orders.get, ("start", ())):
            self._tell("answer", getattr(linker, name)(*arguments))
        linker.withdraw_offer()
        worker = Worker(self._site.rank, layout, 0, Component())
        context = worker.begin(1, linker.transport, functools.partial(self._tell, "waiting"))
        running.context = self._context = context
        context.meter = Meter(context.waits, "script") if self._job.is_traced else None
        script.prepare(self._job, context, self._fail)
        claim_process(context)
        self._lines = streams.wrap_for_process()

    def _finish(self) -> None:
        own, waits, trace = session(), self._context.waits, None
        self._end_lines()
        try:
            if self._failure is None and not waits.cancelled:
                own.finish()
                trace = own.context.meter and own.context.meter.finish([], [])
        except BaseException as error:
            waits.fail(error)
        own.is_finalized = True
        waits.close()
        self._tell("finished", waits.progress()._replace(waits=(), underway=()), trace)
        self._is_dismissed.wait()

    def _end_lines(self) -> None:
        for stream in self._lines:
            stream.end_lines()

    def _fail(self, failure: Failure) -> None:
        if self._failure is None and os.getpid() == self._pid:
            self._failure = failure
            self._tell("failed", failure)

    def _tell(self, *news: Any) -> None:
        with self._telling:
            try:
                self._supervisor.send(news)
            except OSError:
                return  # The supervisor has died, which `_listen` deals with.

    def _send_through_ray(self, to: int, epoch: int, record: tuple[Any, ...], done: Done) -> None:
        self._undelivered[number := next(self._numbers)] = done
        self._tell("record", to, epoch, record, number)

    def _listen(self) -> None:
        try:
            while True:
                name, *arguments = self._supervisor.recv()
                if name == "record":
                    self._site.deliver(*arguments)
                elif name == "delivered":
                    self._undelivered.pop(arguments[0])(arguments[1])
                elif name == "look":
                    self._tell("seen", self._look())
                elif name == "dismiss":
                    self._dismiss(*arguments)
                else:
                    self._orders.put((name, tuple(arguments)))
        except (EOFError, OSError):
            self._dismiss(MOMENT_SECONDS)
            time.sleep(ENDING_SECONDS)
            _exit_at_once(1)

    def _look(self) -> Sighting:
        if not hasattr(self, "_context"):
            return Sighting("Its process is starting.")
        return sight(self._context.waits, threading.main_thread().ident or 0, current_frames())

    def _dismiss(self, patience: float) -> None:
        if not hasattr(self, "_context"):
            _exit_at_once(1)
        self._context.waits.cancel()
        self._is_dismissed.set()
        if self._is_in_script:
            time.sleep(patience)  # This thread has nothing more to listen for.
        if self._is_in_script:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
