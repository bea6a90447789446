"""The Ray actor around one worker. It keeps the rank's arrays under the driver's keys.

Commands run in order. `look`, `abort` and `deliver` have other threads, so they come during a step.
"""

import functools
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import ray

from parallel_device._backends.ray.calls import cause_of, when_done
from parallel_device._backends.ray.exchange.linking import Linker, LinkLimits, Offer
from parallel_device._backends.ray.exchange.site import Done, Site
from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._backends.ray.parity.advice import Advice, Claims, Inspector
from parallel_device._backends.ray.parity.children import prepare_for_children
from parallel_device._backends.ray.parity.surroundings import Changes, Mirror
from parallel_device._backends.ray.pickling.exceptions import PortableError, users_traceback
from parallel_device._backends.ray.pickling.pickler import Payload, Pickled, Pickler, unpickle
from parallel_device._backends.ray.request import ClusterRequest
from parallel_device._backends.ray.workers import pipes
from parallel_device._backends.ray.workers.allocator import keep_freed_memory
from parallel_device._backends.ray.workers.messages import (
    Reply,
    Updates,
    describe_part,
    encode_reply,
)
from parallel_device._backends.ray.workers.output import Output, OutputRecorder
from parallel_device._backends.ray.workers.titles import name_process, name_worker
from parallel_device._base.background import Inbox
from parallel_device._base.blas import blas_threads, core_count, identify_cores, limit_this_thread
from parallel_device._base.stacks import current_frames
from parallel_device._rank.commands import Command, Execute
from parallel_device._rank.component import Component
from parallel_device._rank.custom import CustomDevice, LoggingDevice
from parallel_device._rank.custom_component import CustomComponent
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Finished, News, Outputs
from parallel_device._rank.sightings import Sighting
from parallel_device._rank.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])

CONCURRENCY_GROUPS = {"control": 1, "mail": 1, "liveness": 1, "errands": 8}
# While a step runs, what it has printed is passed on this often.
_OUTPUT_SECONDS = 0.1


def _in_turn(method: F) -> F:
    @functools.wraps(method)
    def locked(self: Any, *args: Any) -> Any:
        with self._one_at_a_time:
            return method(self, *args)

    return cast(F, locked)


def _send(actors: list[Any], to: int, epoch: int, record: tuple[Any, ...], done: Done) -> None:
    call = actors[to].deliver.remote(epoch, *record)
    when_done(call, lambda error: done(None if error is None else cause_of(error)))


def _reserved_card() -> int:
    """CUDA's number for this worker's GPU. Ray hides all others, unless told not to."""
    reserved = ray.get_runtime_context().get_accelerator_ids()["GPU"][0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible.index(reserved) if reserved in visible else int(reserved)


class WorkerActor:
    def __init__(self, rank: int, layout: Layout, generation: int, device: str) -> None:
        # Ray's handler would wait for `await_death`, so the worker would neither end nor answer.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._worker = Worker(rank, layout, generation, Component())
        self._device_name = device
        name_process(name_worker(device, rank))
        self._recorder = OutputRecorder()
        self._mirror, self._inspector = Mirror(), Inspector()
        self._after_step: Callable[[], list[Advice]] = list
        keep_freed_memory()
        self._device = CustomDevice()
        self._held: dict[Hashable, Any] = {}
        self._uncommitted: tuple[int, list[Any]] = 0, []
        self._news: Inbox[News] = Inbox()
        self._linker = Linker()
        self._blas_share = 1
        self._dropped = 0
        self._one_at_a_time = threading.RLock()  # Commands also come over the pipes.
        self._lock = threading.Lock()  # For what `abort` must not cross: a step's start and end.
        self._aborted = 0

    def set_up(
        self, surroundings: Changes, device: Pickled | None
    ) -> tuple[str, str | None, tuple[OpenFile, OpenFile]]:
        """Get ready for steps. Returns the ids of the node and its cores, and the pipes' ends."""
        self.update(Updates(0, surroundings=surroundings))
        if device is not None:
            self._device = unpickle(device)
            self._take_log()  # The driver has these entries already.
            self._worker.component = CustomComponent(self._device)
        place = self._worker.layout.components[self._worker.rank]
        if place.card is not None:
            from parallel_device._rank.gpu import GpuComponent

            self._worker.component = GpuComponent(_reserved_card(), place.name)
        ends = pipes.serve(lambda method, argument: getattr(self, method)(argument))
        prepare_for_children()
        return ray.get_runtime_context().get_node_id(), identify_cores(), ends

    @_in_turn
    def take_seat(
        self,
        rank: int,
        layout: Layout,
        actors: list[Any],
        nodes: list[str],
        sharing: int,
        request: ClusterRequest,
    ) -> None:
        """Become `rank` of `layout`. `sharing` is how many ranks run on this one's cores."""
        self._worker.rank, self._worker.layout = rank, layout
        name_process(name_worker(self._device_name, rank))
        host = cast(Any, ray.util).get_node_ip_address() if request.direct else None
        self._linker.meet(Site(rank, nodes, host, functools.partial(_send, actors), {}))
        cpus = request.resources.get("CPU")
        self._blas_share = max(1, int(min(cpus or sys.maxsize, core_count() / sharing)))

    @_in_turn
    def offer(self, updates: Updates, failed: int, limits: LinkLimits) -> Offer:
        """Drop any failed step, and begin to make new wires."""
        self._dropped = failed
        self.update(updates)
        self._discard()
        return self._linker.offer(limits)

    @_in_turn
    def link(
        self, offers: dict[int, Offer], limits: LinkLimits, epoch: int, secret: bytes
    ) -> LinkLimits:
        return self._linker.link(offers, limits, epoch, secret)

    @_in_turn
    def update(self, updates: Updates) -> None:
        self._commit(updates.committed)
        for key in updates.released:
            self._held.pop(key, None)
        if updates.surroundings is not None:
            self._mirror.adopt(updates.surroundings)
            self._recorder.forward_logs(updates.surroundings.surroundings.has_root_handler)

    @_in_turn
    def forget_before(self, number: int) -> None:
        self._held = {k: v for k, v in self._held.items() if type(k) is tuple and k[0] >= number}

    @_in_turn
    def define(self, key: Hashable, function: Pickled) -> None:
        self._held[key] = function

    @_in_turn
    def execute(self, request: bytes, large: Any = None, large_own: Any = None) -> Payload:
        updates, number, in_caller, shared, own, *about = pickle.loads(request)
        load = functools.partial(self._load, shared or large, own or large_own, *about)
        self.update(updates)
        if number <= self._dropped:  # It lay in the pipe until the driver had given up on it.
            return self._encode(None, None, [])
        self._discard()
        self._linker.withdraw_offer()
        self._news = Inbox()
        with self._lock:
            context = self._worker.begin(number, self._linker.transport, self._news.put)
            if number <= self._aborted:
                context.waits.cancel()
        self._worker.start(context, load, self._news.put, in_caller)
        return self.resume(number)

    @_in_turn
    def resume(self, number: int) -> Payload:
        """Wait for the next thing that the driver should hear about the running step."""
        context = self._worker.context
        while context is not None and context.number == number:
            try:
                news = self._news.get(timeout=_OUTPUT_SECONDS)
            except queue.Empty:
                # A cancelled rank may be stuck for good, and must not block other commands.
                if (output := self._recorder.take(whole_lines=True)) or context.waits.cancelled:
                    return self._encode(None, None, output)
            else:
                while self._news:
                    news = self._news.get(timeout=0)
                return self._reply(number, news)
        return self._encode(None, None, [])

    @ray.method(concurrency_group="control")
    def close_device(self) -> Payload:
        try:
            self._worker.component.close()
        except Exception as error:
            return self._encode(None, error, self._recorder.take(whole_lines=False))
        return self._encode(None, None, self._recorder.take(whole_lines=False))

    @ray.method(concurrency_group="errands")
    def errand(self, key: tuple[int, int], method: str, args: Pickled) -> Pickled | None:
        """Call a method of a resource's value. Returns None if this worker never had it."""
        self._commit(key[0])  # The driver has, but may not have said so yet.
        if (resource := self._held.get(key)) is None:
            return None
        try:
            return Pickler().dumps(getattr(resource.value, method)(*unpickle(args)))
        except Exception as error:
            return Pickler().dumps(PortableError(error))

    @ray.method(concurrency_group="liveness")
    def await_death(self) -> None:
        """Never returns, so the call ends exactly when the actor does."""
        threading.Event().wait()

    @ray.method(concurrency_group="control")
    def abort(self, number: int) -> None:
        with self._lock:
            self._aborted = max(self._aborted, number)
            context = self._worker.context
            if context is not None and context.number <= number:
                context.waits.cancel()

    @ray.method(concurrency_group="control")
    def look(self, patience: float) -> Sighting:
        return self._worker.look(current_frames(), patience)

    @ray.method(concurrency_group="mail")
    def deliver(self, *record: Any) -> None:
        self._linker.site.deliver(*record)

    def _commit(self, committed: int) -> None:
        with self._lock:
            number, parts = self._uncommitted
            if number == committed:
                self._worker.commit(number)
                self._held.update({(number, index): part for index, part in enumerate(parts)})
                self._uncommitted = 0, []

    def _discard(self) -> None:
        with self._lock:
            self._worker.discard()
        self._uncommitted, self._after_step = (0, []), list

    def _take_log(self) -> list[str]:
        """Take the entries that the driver's instance of a `LoggingDevice` has yet to see."""
        if not isinstance(self._device, LoggingDevice):
            return []
        entries, self._device.ops = self._device.ops, []
        return entries

    def _load(
        self, shared: Payload, own: Any, claims: Claims, is_registered: bool, holdings: Holdings
    ) -> Any:
        command, settings = unpickle(shared, functools.partial(self._look_up, holdings))
        limit_this_thread(blas_threads.fix(self._blas_share))
        if isinstance(command, Execute) and not settings.in_caller:
            self._after_step = self._watch(command, claims, is_registered, settings.line)
        return command, settings, () if own is None else (unpickle(own),)

    def _watch(
        self, command: Command, claims: Claims, is_registered: bool, line: str
    ) -> Callable[[], list[Advice]]:
        inspector = self._inspector
        self._recorder.advise(inspector.check_claims(claims, line))
        before = {} if is_registered else inspector.take_snapshot(command)
        # The step itself may import some of the modules.
        return lambda: (
            inspector.check_claims(claims, line)
            + inspector.find_lost_changes(command, before, line)
        )

    def _look_up(
        self, holdings: Holdings, key: Hashable, generation: int, spares: Any, widened: Any
    ) -> Any:
        if spares is not None:
            self._held.setdefault(key, spares[holdings.rank])
        held = self._held.get(key)
        if isinstance(held, Pickled):
            held = self._held[key] = unpickle(held, functools.partial(self._look_up, holdings))
        if widened is not None and held is not None and held.dtype != widened:
            held = self._held[key] = self._worker.component.cast(held, widened)
        return held if callable(held) else holdings.borrow_part(held, generation)

    def _reply(self, number: int, news: News) -> Payload:
        error = None
        if isinstance(news, Finished):
            advise, self._after_step = self._after_step, list
            self._recorder.advise(advise() if news.error is None else [])
            if news.error is not None:
                error, news.remote_traceback = news.error, users_traceback(news.error)
                news.error = news.result = None
            elif isinstance(news.result, Outputs):
                parts, structure = news.result
                self._uncommitted = number, parts
                news.result = Outputs(list(map(describe_part, parts)), structure)
            else:
                self._uncommitted = number, []
        output = self._recorder.take(whole_lines=not isinstance(news, Finished))
        return self._encode(news, error, output)

    def _encode(self, news: News | None, error: BaseException | None, output: Output) -> Payload:
        portable = None if error is None else PortableError(error)
        return encode_reply(Reply(news, portable, output, self._take_log()))
