"""The driver's end of the threads backend: it calls the workers directly."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parallel_device._backends.interface import Answers, Backend, Handover, Look
from parallel_device._backends.threads.arbiter import Arbiter
from parallel_device._backends.threads.card_transport import CardTransport
from parallel_device._backends.threads.gate import FEW_RANKS, Gate
from parallel_device._backends.threads.transport import ThreadTransport
from parallel_device._base.arrays import widest_text
from parallel_device._base.background import Background, Inbox
from parallel_device._base.blas import ThreadLimits, blas_threads, core_count, limit_this_thread
from parallel_device._base.running import running
from parallel_device._base.stacks import current_frames
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.component import Component
from parallel_device._rank.context import check_cancelled
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Died, News
from parallel_device._rank.sightings import dead
from parallel_device._rank.worker import Worker


class ThreadBackend(Backend):
    is_local = True

    def __init__(self, layout: Layout, components: Sequence[Component]) -> None:
        self.dead = {}
        ranks = zip(layout.running, components, strict=True)
        self._workers = [Worker(rank, layout, 0, component) for rank, component in ranks]
        self._idle: set[Worker] = set()
        self._closed_components: set[Component] = set()
        self._committed = 0
        self._gate: Gate | None = None
        self._arbiter: Arbiter | None = None

    def prepare(self, command: Command, settings: Settings) -> Any:
        return command, settings, running.context

    def define(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def settle(self, check: Callable[[], None]) -> None:
        self.commit(self._committed)  # In case Ctrl-C cut the last one short.

    def start(self, number: int, prepared: Any, inbox: Inbox[Any]) -> None:
        command, settings, enclosing = prepared
        ranks = len(self._workers)
        scheduler = settings.trial and settings.trial.arbiter
        is_crowded = ranks > FEW_RANKS and not (settings.in_caller or scheduler)
        self._gate = gate = Gate(ranks) if is_crowded else None
        self._arbiter = None if settings.in_caller else scheduler or self._own_arbiter()
        transport = self._new_transport(self._workers[0].layout, gate, self._arbiter)
        blas = [] if settings.in_caller else blas_threads.claim(self, ranks)
        load = functools.partial(_load, command, settings, blas, gate)
        finish = inbox.put if gate is None else functools.partial(_finish, gate, inbox)
        # All begin before any starts, so that no message comes to a rank that is not yet counted.
        contexts = [worker.begin(number, transport, inbox.put) for worker in self._workers]
        for worker, context in zip(self._workers, contexts, strict=True):
            context.enclosing = enclosing
            worker.start(context, load, finish, settings.in_caller)

    def read(self, item: News) -> News:
        if isinstance(item, Died):
            self.dead[item.rank] = item.cause
        self.check_alive()
        return item

    def check_alive(self) -> None:
        if self._gate is not None:
            self._gate.widen_if_stalled()
        if self._arbiter is not None:
            self._arbiter.give_up_if_stalled()

    def look(self, patience: float) -> Look:
        look, frames = Look(patience), current_frames()
        for worker in self._workers:
            cause = self.dead.get(rank := worker.rank)
            look.answer(rank, worker.look(frames, patience) if cause is None else dead(cause))
        return look

    def abort(self) -> None:
        for worker in self._workers:
            if worker.context is not None:
                worker.context.waits.cancel()
        if self._arbiter is not None:
            self._arbiter.give_up()

    def commit(self, number: int) -> None:
        self._committed = number
        for worker in self._workers:
            worker.commit(number)
        blas_threads.release(self)
        if (gate := self._gate) is not None:
            gate.open()
            self._gate = None

    def discard(self) -> None:
        if self._arbiter is not None:
            self._arbiter.give_up()
        self.commit(self._committed)
        for worker in self._workers:
            worker.discard()

    def hold(self, number: int, index: int, parts: list[Any]) -> Sequence[Any]:
        if (dtype := widest_text(parts)) is None:
            return parts
        cast = [worker.component.cast(parts[worker.rank], dtype) for worker in self._workers]
        return self._workers[0].layout.for_every_rank(cast)

    def errand(self, parts: Sequence[Any], timeout: float, method: str, *args: Any) -> Answers:
        answers: Answers = {}

        def perform(first: int) -> None:
            for rank in range(first, len(parts), count):
                answers[rank] = getattr(parts[rank].value, method)(*args)

        count, deadline = min(len(parts), core_count()), time.monotonic() + timeout
        jobs = (functools.partial(perform, first) for first in range(count))
        helpers = [Background("parallel-device errand", job).start() for job in jobs]
        for helper in helpers:
            helper.thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        for helper in helpers:
            if not helper.thread.is_alive():
                helper.result()
        return dict(answers)

    def replace_dead(self, generation: int) -> None:
        for worker in self._workers:
            worker.generation = generation if worker.rank in self.dead else worker.generation
        self.dead = {}

    def workers(self) -> list[Worker]:
        return self._workers

    def seat(
        self, layout: Layout, workers: Sequence[Any], dead: Mapping[int, str], generation: int
    ) -> None:
        self.discard()
        seated = [own or Worker(0, layout, generation, self._new_component()) for own in workers]
        for rank, worker in enumerate(seated):
            worker.rank, worker.layout = rank, layout
        self._idle = {*self._idle, *self._workers}.difference(seated)
        self._workers, self.dead = seated, dict(dead)

    def dismiss_idle(self) -> None:
        for thread in [worker.close() for worker in self._idle]:
            if thread is not None and thread is not threading.current_thread():
                thread.join()
        self._idle = set()

    def leave_behind(self, number: int, handover: Handover) -> None:
        self.dismiss_idle()  # A worker loses only its thread, and can start another.

    def close(self) -> None:
        self.discard()
        self._idle.update(self._workers)
        self.dismiss_idle()
        with contextlib.ExitStack() as closing:
            for component in {worker.component for worker in self._workers}:
                closing.callback(self._close_once, component)

    def _close_once(self, component: Component) -> None:
        if component not in self._closed_components:
            self._closed_components |= {component}
            component.close()

    def _new_transport(self, layout: Layout, *helpers: Any) -> ThreadTransport:
        kind = CardTransport if layout.has_only_accelerators else ThreadTransport
        return kind(layout.running, *helpers)

    def _new_component(self) -> Component:
        return Component()

    def _own_arbiter(self) -> Arbiter | None:
        return None


def _load(
    command: Command, settings: Settings, blas: ThreadLimits, gate: Gate | None, holdings: Holdings
) -> Any:
    if gate is not None:
        gate.enter()
        check_cancelled()
    limit_this_thread(blas)
    return command, settings, () if command.per_rank is None else (command.per_rank[holdings.rank],)


def _finish(gate: Gate, inbox: Inbox[Any], news: News) -> None:
    gate.leave()
    inbox.put(news)
