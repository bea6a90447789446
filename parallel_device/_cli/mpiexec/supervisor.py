"""The ranks of a job on Ray. Each worker starts a Python process, and speaks for it to the driver.

The processes have wires of their own, so they go on between steps: one starts them, one or more
watch them, and one lets them end.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import queue
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from multiprocessing.connection import Pipe
from typing import Any, cast

import numpy as np

from parallel_device._backends.ray.exchange.linking import LinkLimits
from parallel_device._backends.ray.exchange.transport import ProcessTransport
from parallel_device._base.background import TICK_SECONDS, Bell, Inbox
from parallel_device._base.cancellation import CancellationManager
from parallel_device._cli.mpiexec import streams
from parallel_device._cli.mpiexec.job import (
    ENDING_SECONDS,
    MOMENT_SECONDS,
    Ending,
    Failure,
    Job,
    RankFailed,
    environment,
    exit_failure,
    new_failure,
)
from parallel_device._cli.mpiexec.process import BOOTSTRAP
from parallel_device._driver.device import ParallelDevice
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.meter import Meter
from parallel_device._rank.news import Progress, Trace
from parallel_device._rank.sightings import Sighting, unanswered
from parallel_device.collectives import objects

_own: list[Supervisor] = []  # On a worker, once it has started its rank.


class Processes:
    """The driver's hold on ranks that are processes."""

    def __init__(self, dev: ParallelDevice, job: Job, taps: streams.Taps) -> None:
        self._dev = dev
        self.signals: list[int] = []  # To be passed on by the next `run`.
        dev.run(_launch, job, taps)

    def run(self, cancellation: CancellationManager, timeout: float | None) -> None:
        self._dev.run(_watch, tuple(self.signals), cancellation=cancellation, timeout=timeout)

    def dismiss(self, is_interrupted: bool, has_succeeded: bool) -> list[Ending]:
        endings = self._dev.run(_dismiss, is_interrupted, has_succeeded)
        return [pickle.loads(own.item()) for own in self._dev.unpack(endings)]


def _launch(job: Job, taps: streams.Taps) -> None:
    _own.append(Supervisor(current("mpiexec"), job, taps))
    _own[0].link()


def _watch(signals: tuple[int, ...]) -> None:
    _own[0].watch(current("mpiexec"), signals)


def _dismiss(is_interrupted: bool, has_succeeded: bool) -> Any:
    return np.bytes_(pickle.dumps(_own[0].dismiss(is_interrupted, has_succeeded)))


class Supervisor:
    """A worker's hold on the process that it has started."""

    def __init__(self, context: StepContext, job: Job, taps: streams.Taps) -> None:
        self._site = site = cast(ProcessTransport, context.transport).site
        self._rank, ranks = context.rank, range(context.layout.size)
        self._answers = Inbox[Any]()
        self._bell, self._telling = Bell(), threading.Lock()
        self._progress: Progress | None = None
        self._trace: Trace | None = None
        self._failure: Failure | None = None
        self._has_started = self._has_finished = False
        self._signals_sent = 0
        self._sightings, self._is_asked = Inbox[Sighting](), False
        self._connection, theirs = Pipe()
        place = environment(self._rank, len(ranks), context.transport.on_this_node(ranks))
        command = [sys.executable, *job.program.flags, "-c", BOOTSTRAP]
        self._streams = contextlib.ExitStack()
        opened = streams.opened(taps, self._rank, job.tags_output)
        stdin, stdout, stderr = self._streams.enter_context(opened)
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), f"parallel-device rank {self._rank}"],  # For `ps`.
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | place,
                pass_fds=[theirs.fileno()],
            )
        self._tell(job, context.layout, site.rank, site.nodes, site.host)
        self._listener = threading.Thread(target=self._listen, name="parallel-device", daemon=True)
        self._listener.start()

    def link(self) -> None:
        """Link the processes to each other. If a kind of wire fails, all start again without it."""
        limits = LinkLimits()
        for epoch in itertools.count(-1, -1):  # The worker's own are positive.
            self._site.inboxes[epoch] = functools.partial(self._tell, "record", epoch)
            offers = dict(enumerate(objects.all_gather(self._ask("offer", limits))))
            secret = objects.broadcast(secrets.token_bytes(32))
            failures = objects.all_gather(self._ask("link", offers, limits, epoch, secret))
            if limits == (limits := limits.union(failures)):
                return

    def watch(self, context: StepContext, signals: tuple[int, ...]) -> None:
        """Report the process's waits as this rank's own, until it has finished."""
        waits, self._bell = context.waits, context.waits.sleeper
        context.look_elsewhere = self._look
        if not self._has_started:
            self._has_started = True
            self._tell("start")
        for number in signals[self._signals_sent :]:
            self._signals_sent += 1
            # This one asks the launcher for the stacks, and must not kill a rank.
            if number != signal.SIGUSR1 or _has_handler(self._process.pid, number):
                self._process.send_signal(number)
        while True:
            is_over = self._note_exit() or self._has_finished
            if self._failure is not None:
                if is_over or time.time() > self._failure.time + MOMENT_SECONDS:
                    raise RankFailed
            elif is_over:
                waits.relayed = self._progress
                context.meter = context.meter and _Recorded(cast(Trace, self._trace))
                return
            elif waits.relayed is not self._progress and not self._has_finished:
                waits.relayed = self._progress
                waits.report()
            waits.check_cancelled()
            waits.sleeper.sleep(TICK_SECONDS)

    def dismiss(self, is_interrupted: bool, has_succeeded: bool) -> Ending:
        self._note_exit()
        self._tell("dismiss", 0 if is_interrupted else MOMENT_SECONDS)
        try:
            status = self._process.wait(None if has_succeeded else ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = self._process.wait()
        self._streams.close()
        if has_succeeded and status:
            self._failure = exit_failure(self._rank, status)
        return Ending(self._failure, self._progress)

    def _look(self, patience: float) -> Sighting:
        """Ask the process where it is, from the worker's one control thread."""
        # One question at a time, or a process that is not listening would let the socket fill.
        if self._sightings or not self._is_asked:
            while self._sightings:  # These are late answers to an earlier look.
                self._sightings.get(0)
            self._is_asked = True
            self._tell("look")
        try:
            sighting = self._sightings.get(patience)
        except queue.Empty:
            return unanswered(patience)
        self._is_asked = False
        return sighting

    def _note_exit(self) -> bool:
        """Whether the process has exited. It has not been dismissed, so that is a failure."""
        if (status := self._process.poll()) is None:
            return False
        self._listener.join(TICK_SECONDS)  # For its last words. A child may keep the socket open.
        early = new_failure(1, f"Rank {self._rank} exited without Python's or MPI's own end.")
        self._failure = self._failure or (exit_failure(self._rank, status) if status else early)
        return True

    def _ask(self, *order: Any) -> Any:
        self._tell(*order)
        while not self._note_exit():
            current("mpiexec").waits.check_cancelled()
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=TICK_SECONDS)
        raise RankFailed(cast(Failure, self._failure))

    def _tell(self, *order: Any) -> None:
        with self._telling, contextlib.suppress(OSError):  # It has exited, which `watch` will see.
            self._connection.send(order)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._hear(*self._connection.recv())
                self._bell.ring()
        self._bell.ring()

    def _hear(self, kind: str, *news: Any) -> None:
        if kind == "answer":
            self._answers.put(news[0])
        elif kind == "seen":
            self._sightings.put(news[0])
        elif kind == "waiting":
            self._progress = news[0].progress
        elif kind == "failed":
            self._failure = self._failure or news[0]
        elif kind == "finished":
            self._progress, self._trace = news
            self._has_finished = True
        else:
            to, epoch, record, number = news
            self._site.send(to, epoch, record, functools.partial(self._tell, "delivered", number))


def _has_handler(pid: int, number: int) -> bool:
    """Whether the process handles that signal, if only in native code, as `faulthandler` does."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        if caught := re.search(rb"^SigCgt:\s*(\w+)", status.read(), re.MULTILINE):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


class _Recorded(Meter):
    """A meter that gives the trace which the process took."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def finish(self, outputs: list[Any], writes: Iterable[Any]) -> Trace:
        return self._trace
