"""The driver's end of the Ray backend: it sends each step to the actors, and reads their news."""

import collections
import dataclasses
import functools
import itertools
import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import ray

from parallel_device._backends.interface import Answers, Backend, Handover, Look
from parallel_device._backends.ray.calls import cause_of, is_death, when_done
from parallel_device._backends.ray.parity.advice import Claims, Surveyor
from parallel_device._backends.ray.parity.surroundings import Surroundings, changes_for, look_around
from parallel_device._backends.ray.pickling.exceptions import PortableError
from parallel_device._backends.ray.pickling.pickler import (
    HeldFunction,
    HeldParts,
    Pickled,
    Pickler,
    unpickle,
)
from parallel_device._backends.ray.pickling.steps import pickle_for_step
from parallel_device._backends.ray.request import ClusterRequest
from parallel_device._backends.ray.workers.messages import StepRequest, Updates, decode_reply
from parallel_device._backends.ray.workers.output import OutputPlayer
from parallel_device._backends.ray.workers.pool import Member, WorkerPool
from parallel_device._base.arrays import widest_text
from parallel_device._base.background import TICK_SECONDS, Background, Bell, Inbox
from parallel_device._functions.names import own_name
from parallel_device._rank import sightings
from parallel_device._rank.commands import Command, Run, Settings, Stream
from parallel_device._rank.custom import CustomDevice, LoggingDevice
from parallel_device._rank.handles import Handle
from parallel_device._rank.layout import Layout
from parallel_device._rank.news import Died, Finished, News, unavailable

# If no step comes for this long to carry the updates, they go in a call of their own.
_IDLE_SECONDS = 0.1
# Up to this many bytes in all, arrays arrive sooner through pipes than through Ray's store.
_PIPED_BYTES = 2 * 1024 * 1024


class _Prepared(NamedTuple):
    shared: Any  # Bytes, or a reference to a pickle in Ray's object store.
    per_rank: list[Any]  # Likewise, or empty.
    function: HeldFunction | None
    claims: Claims
    in_caller: bool
    replies_are_small: bool
    handles: list[Handle]  # Alive, and so not released, for as long as the step is.


class RayBackend(Backend):
    is_local = False

    def __init__(
        self, layout: Layout, request: ClusterRequest, devices: Mapping[int, CustomDevice]
    ) -> None:
        self._layout = layout
        self._devices = devices
        pickles = {rank: pickle_for_step(d, type(d), layout)[0] for rank, d in devices.items()}
        self._pool = WorkerPool(request, pickles)
        self.dead = self._pool.dead
        # False from the start of a step until its commit, so also after any that went wrong.
        self._is_settled = False
        self._has_cancels = False  # A cancelled call may leave its frames on the wires.
        self._committed = self._told_committed = 0
        self._number = 0
        self._replies_are_small = True
        self._function_keys = itertools.count()
        self._sent_functions: weakref.WeakSet[HeldFunction] = weakref.WeakSet()
        self._sent_surroundings: Surroundings | None = None
        self._surveyed: weakref.WeakKeyDictionary[HeldFunction, tuple[Command, str]]
        self._surveyed = weakref.WeakKeyDictionary()
        self._surveyor = Surveyor(enters_modules=True)
        self._player = OutputPlayer()
        self._warned: dict[int, Warning] = {}
        # Handles are collected in any thread at any time, so releasing takes no lock.
        self._released: collections.deque[Hashable] = collections.deque()
        self._updates_due = Bell()
        self._closing, self._is_closing = Bell(), False
        self._updater = threading.Thread(
            target=self._update_if_idle, name="parallel-device", daemon=True
        )
        self._clearing: Background[None] | None = None
        self._has_open_devices = False
        try:
            self._pool.seat(layout, [None] * layout.size, {}, generation=0)
            self._updater.start()
        except BaseException:
            self.close()
            raise
        self._has_open_devices = bool(devices)

    def prepare(self, command: Command, settings: Settings) -> _Prepared:
        self.check_alive()
        fn, per_rank, in_caller = command.fn, command.per_rank, settings.in_caller
        if per_rank is not None:
            command = dataclasses.replace(cast(Any, command), per_rank=None)
        if settings.numpy.printing is not None:
            settings = _without_unpicklable_printing(settings)
        room = _PIPED_BYTES / self._layout.size if self._pool.all_have_pipes() else 0
        shared = pickle_for_step((command, settings), fn, self._layout, in_band_bytes=room)
        function = fn if isinstance(fn, HeldFunction) else None
        surveyed = (command, shared.by_value) if function is None else self._surveyed[function]
        claims = self._surveyor.make_claims(*surveyed) if shared.uses_modules or function else {}
        room = math.inf if isinstance(command, Stream) else room
        pickler = functools.partial(Pickler, self._layout, in_band_bytes=room)
        own = [_put_if_large(pickler().dumps(part)) for part in per_rank or ()]
        is_small = in_caller or not command.fetches
        sent = _put_if_large(shared.pickled)
        return _Prepared(sent, own, function, claims, in_caller, is_small, shared.handles)

    def define(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        function = HeldFunction(next(self._function_keys), self._release)
        pickled, function.handles, _, by_value = pickle_for_step(
            fn, fn, self._layout, is_lasting=True
        )
        self._surveyed[function] = Run(own_name(fn), fn), by_value
        function.pickled = pickled._replace(buffers=[buffer.copy() for buffer in pickled.buffers])
        return function

    def settle(self, check: Callable[[], None]) -> None:
        self.check_alive()
        if not self._is_settled and not self.dead:
            self._finish_clearing()
            self.abort()  # In case Ctrl-C came in the way of the first.
            self._pool.relink(self._take_updates(), self._number, check)
            self._is_settled = not self.dead

    def start(self, number: int, prepared: _Prepared, inbox: Inbox[Any]) -> None:
        self._is_settled = False
        self._number, self._warned, self._has_cancels = number, {}, False
        shared, per_rank, function, claims, in_caller, self._replies_are_small, _ = prepared
        self._pool.listen(number, inbox)
        updates, around = self._take_updates(), look_around()
        if around != self._sent_surroundings:
            self._sent_surroundings = None
        is_new = function is not None and function not in self._sent_functions
        for rank in range(self._layout.size):
            if function is not None and is_new:  # Through Ray, since it may hold Ray's objects.
                self._pool.members[rank].actor.define.remote(function.key, function.pickled)
            if self._sent_surroundings is None:
                changes = changes_for(around, self._pool.is_near(rank))
                updates = updates._replace(surroundings=changes)
            own = per_rank[rank] if per_rank else None
            # Ray resolves a reference only if it is an argument of the call itself.
            small = [part if type(part) is bytes else None for part in (shared, own)]
            large = [] if small == [shared, own] else [None if small[0] else shared, own]
            request = StepRequest(
                updates, number, in_caller, small[0], small[1], claims, bool(function)
            )
            by_pipe = self._replies_are_small and not large and not is_new
            self._pool.call(rank, number, "execute", pickle.dumps(request), *large, by_pipe=by_pipe)
            claims = {}  # One rank's word is enough.
        self._sent_surroundings = around
        if function is not None:
            self._sent_functions.add(function)

    def read(self, item: tuple[int, Any]) -> News | None:
        rank, outcome = item
        if isinstance(outcome, Exception):
            self.check_alive()
            if not is_death(outcome):
                raise outcome
            self._pool.mark_dead(rank, cause_of(outcome))
            return Died(rank, self.dead[rank])
        news, error, output, log = decode_reply(outcome)
        if log:
            cast(LoggingDevice, self._devices[rank]).ops.extend(log)
        if output and (warning := self._player.replay(output)):
            self._warned.setdefault(rank, warning)
        if isinstance(news, Finished):
            self._has_cancels |= news.progress.notices is not None
            news.error = self._warned.get(rank) if error is None else error.rebuild()
        else:
            self.check_alive()
            number, by_pipe = self._number, self._replies_are_small
            self._pool.call(rank, number, "resume", number, by_pipe=by_pipe)
        return news

    @functools.cached_property
    def memory_bytes(self) -> float:
        self.check_alive()
        cluster = ray.cluster_resources()
        offered: float = cluster.get("memory", 0) + cluster.get("object_store_memory", 0)
        return max(super().memory_bytes, offered)

    def check_alive(self) -> None:
        self._pool.connection.check()

    def look(self, patience: float) -> Look:
        look, actors, dead = Look(patience), self._pool.actors, dict(self.dead)

        def hear(rank: int, outcome: Any) -> None:
            if is_death(outcome):
                outcome = sightings.dead(cause_of(outcome))
            elif isinstance(outcome, Exception):
                outcome = sightings.Sighting(f"It could not be seen: {cause_of(outcome)}")
            look.answer(rank, outcome)

        for rank, actor in actors.items():
            if not self._pool.connection.is_open():
                look.answer(rank, sightings.dead("Ray has been shut down"))
            elif rank in dead:
                look.answer(rank, sightings.dead(dead[rank]))
            else:
                when_done(actor.look.remote(patience), functools.partial(hear, rank))
        return look

    def abort(self) -> None:
        if self._pool.connection.is_open():
            for actor in self._pool.actors.values():
                actor.abort.remote(self._number)

    def commit(self, number: int) -> None:
        self._committed, self._is_settled = number, not self._has_cancels
        self._updates_due.ring()

    def discard(self) -> None:
        pass  # The workers drop an uncommitted step when the next command comes.

    def hold(self, number: int, index: int, parts: list[Any]) -> Sequence[Any]:
        held = HeldParts((number, index), self._release)
        held.widened = dtype = widest_text(parts)
        held.extend(parts if dtype is None else (part._replace(dtype=dtype) for part in parts))
        return held

    def errand(self, parts: Sequence[Any], timeout: float, method: str, *args: Any) -> Answers:
        self.check_alive()
        key, actors, pickled = cast(HeldParts, parts).key, self._pool.actors, Pickler().dumps(args)
        if dead := dict(self.dead):  # Read after the actors, since a replacement may never start.
            raise unavailable(dead.items(), self._layout)
        calls = {rank: actor.errand.remote(key, method, pickled) for rank, actor in actors.items()}
        answers, dead = self._pool.gather(calls, timeout)
        dead |= {rank: "it has been replaced" for rank, own in answers.items() if own is None}
        if dead:
            raise unavailable(dead.items(), self._layout)
        results = {rank: unpickle(answers[rank]) for rank in sorted(answers)}
        for result in results.values():
            if isinstance(result, PortableError):
                raise result.rebuild()
        return results

    def find_dead(self) -> None:
        self.check_alive()
        self._finish_clearing()
        if not self._is_settled:
            self.abort()
        self._pool.ask_all("update", self._take_updates())

    def replace_dead(self, generation: int) -> None:
        self._expect_new_workers()
        self._pool.start_workers(self.dead, generation, is_recovery=True)

    def workers(self) -> list[Member]:
        return self._pool.members

    def seat(
        self, layout: Layout, workers: Sequence[Any], dead: Mapping[int, str], generation: int
    ) -> None:
        self._expect_new_workers()
        self._layout = layout
        self._pool.seat(layout, workers, dead, generation)

    def dismiss_idle(self) -> None:
        self._pool.dismiss_idle()

    def reordered(self, parts: Sequence[Any], picked: list[Any]) -> Sequence[Any]:
        alias = HeldParts(cast(HeldParts, parts).key, lambda key: None)
        alias.extend(picked)
        return alias

    def leave_behind(self, number: int, handover: Handover) -> None:
        def clear() -> None:
            # The driver cannot ring a bell, since Ctrl-C might land just after any call.
            while handover.is_final is None:
                time.sleep(TICK_SECONDS / 50)
            if handover.is_final:
                for actor in self._pool.actors.values() if self._pool.connection.is_open() else ():
                    actor.forget_before.remote(number)
                self._pool.dismiss_idle()

        self._clearing = Background("parallel-device resize", clear).start()

    def close(self) -> None:
        self._is_closing = True
        self._updates_due.ring()
        self._closing.ring()
        if self._updater.is_alive() and self._updater is not threading.current_thread():
            self._updater.join()
        try:
            self._finish_clearing()
            if self._has_open_devices and self._pool.connection.is_open():
                self._has_open_devices = False
                self._close_devices()
        finally:
            self._pool.shut_down()

    def _finish_clearing(self) -> None:
        if (clearing := self._clearing) is not None:
            clearing.wait()
            self._clearing = None
            clearing.result()

    def _expect_new_workers(self) -> None:
        self._is_settled, self._sent_surroundings = False, None
        self._sent_functions.clear()

    def _close_devices(self) -> None:
        answers = self._pool.ask_all("close_device")
        replies = [decode_reply(answers[rank]) for rank in sorted(answers)]
        for reply in replies:
            self._player.replay(reply.output)
        for reply in replies:
            if reply.error is not None:
                raise reply.error.rebuild()

    def _take_updates(self) -> Updates:
        released = []
        try:
            while True:
                released.append(self._released.popleft())
        except IndexError:
            # Read last, so that no key is released ahead of the commit that made it.
            committed = self._told_committed = self._committed
            return Updates(committed, released)

    def _release(self, key: Any) -> None:
        self._released.append(key)
        self._updates_due.ring()

    def _update_if_idle(self) -> None:
        """Send commits and releases when no step comes to carry them, so that memory is freed."""
        while True:
            self._updates_due.sleep(None)
            number = self._number
            self._closing.sleep(_IDLE_SECONDS)
            if self._is_closing:
                return
            if number != self._number:
                self._updates_due.ring()
            elif self._released or self._told_committed != self._committed:
                updates = self._take_updates()
                for actor in self._pool.actors.values():
                    if self._pool.connection.is_open():
                        actor.update.remote(updates)


def _put_if_large(pickled: Pickled) -> Any:
    """Return the bytes, or put large arrays in Ray's store, once for all the ranks."""
    return pickled.data if type(pickled.compact()) is bytes else ray.put(pickled)


def _without_unpicklable_printing(settings: Settings) -> Settings:
    """Drop print options that do not pickle, since a formatter is not worth a failed step."""
    try:
        Pickler().dumps(settings.numpy.printing)
    except Exception:
        return settings._replace(numpy=settings.numpy._replace(printing=None))
    return settings
