"""A device's actors: starting them, linking them to each other, and replacing the dead."""

import contextlib
import functools
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from parallel_device._backends.interface import Answers
from parallel_device._backends.ray.calls import cause_of, when_done
from parallel_device._backends.ray.cluster.connection import connect
from parallel_device._backends.ray.cluster.growth import RoomWatch
from parallel_device._backends.ray.cluster.placement import Reservation, Slot
from parallel_device._backends.ray.exchange.linking import LinkLimits
from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._backends.ray.parity.surroundings import changes_for, look_around
from parallel_device._backends.ray.pickling.pickler import Pickled
from parallel_device._backends.ray.request import ClusterRequest
from parallel_device._backends.ray.workers.actor import CONCURRENCY_GROUPS, WorkerActor
from parallel_device._backends.ray.workers.messages import Updates
from parallel_device._backends.ray.workers.pipes import PipeClient
from parallel_device._backends.ray.workers.titles import name_device, name_worker
from parallel_device._base.background import TICK_SECONDS, Bell, Inbox
from parallel_device._base.text import rank_table
from parallel_device._rank.layout import Layout
from parallel_device.errors import UnavailableError

# A worker that is running no step, and does not answer for this long, counts as dead.
ANSWER_SECONDS = 5.0


@dataclass(eq=False)
class Member:
    """One actor. Its rank changes if the device is resized."""

    slot: Slot
    rank: int | None = None  # None while it is idle, and once it has been replaced.
    actor: Any = None
    node: str = ""
    cores: str | None = None  # Several nodes may lie on one machine.
    pipe: PipeClient | None = None
    death: Any = None  # Ray's error.

    def close_pipe(self) -> None:
        if self.pipe is not None:
            self.pipe.close()
            self.pipe = None


class _ReplyRouter:
    """Passes the outcomes of calls, and news of deaths, to the current step. From any thread."""

    def __init__(self) -> None:
        self._current: tuple[int, Inbox[Any]] = 0, Inbox()

    def connect(self, number: int, inbox: Inbox[Any], members: Iterable[Member]) -> None:
        self._current = number, inbox
        for member in members:
            if member.death is not None:
                inbox.put((member.rank, member.death))

    def put(self, member: Member, number: int, outcome: Any) -> None:
        current, inbox = self._current
        if number == current:
            inbox.put((member.rank, outcome))

    def died(self, member: Member, error: Any) -> None:
        member.death = error
        inbox, rank = self._current[1], member.rank
        if rank is not None:
            inbox.put((rank, error))


class WorkerPool:
    def __init__(self, request: ClusterRequest, devices: Mapping[int, Pickled]) -> None:
        self.connection = connect(request.address, request.startup_timeout)
        self.members: list[Member] = []
        self.dead: dict[int, str] = {}
        self._idle: set[Member] = set()
        self._request, self._name = request, name_device()
        self._devices = devices
        self._drivers_node: str = ray.get_runtime_context().get_node_id()
        self._router = _ReplyRouter()
        self._epochs = itertools.count(1)
        self._reservation = Reservation(request, self.connection.is_private)

    @property
    def actors(self) -> dict[int, Any]:
        return {rank: m.actor for rank, m in enumerate(self.members) if m.actor is not None}

    def seat(
        self, layout: Layout, members: Sequence[Any], dead: Mapping[int, str], generation: int
    ) -> None:
        """Give the members their ranks, and start an actor for each None."""
        vacant = [rank for rank, member in enumerate(members) if member is None]
        places, taken = [layout.components[r] for r in vacant], [m.slot for m in members if m]
        slots = iter(self._reservation.reserve(places, taken) if vacant else ())
        seated = [member or Member(next(slots)) for member in members]
        self._idle = {*self._idle, *self.members}.difference(seated)
        for member in self._idle:
            member.rank = None
        for rank, member in enumerate(seated):
            member.rank = rank
        self._layout, self.members = layout, seated
        self.dead.clear()
        self.dead.update(dead)
        if not dead:  # Otherwise they hear of their ranks when the dead are replaced.
            self.start_workers(vacant, generation)

    def start_workers(
        self, ranks: Iterable[int], generation: int, is_recovery: bool = False
    ) -> None:
        """Start actors for `ranks`. They count as dead until all have started and met the rest."""
        ranks = list(ranks)
        deadline = time.monotonic() + self._request.startup_timeout
        # Only a recovery gives up early. At the start, nodes may still be joining by hand.
        room = RoomWatch(self._reservation, self._request, [member.slot for member in self.members])
        check = room.check if is_recovery else lambda: None
        failures = self._start(ranks, generation, deadline, check) if ranks else {}
        # Ray is slow to write off a lost node, and until then it sends replacements there too.
        while failures and generation and time.monotonic() < deadline:
            failures = self._start(list(failures), generation, deadline, check)
        if failures:
            table = rank_table(failures)
            raise UnavailableError(f"A worker failed to start.\n{table}", ranks=failures)
        actors, nodes = list(self.actors.values()), [member.node for member in self.members]
        self._limits = LinkLimits()
        on_node, on_cores = Counter(nodes), Counter(m.cores for m in self.members if m.cores)
        for rank, actor in enumerate(actors if self.connection.is_open() else ()):
            sharing = max(on_node[nodes[rank]], on_cores[self.members[rank].cores or ""])
            actor.take_seat.remote(rank, self._layout, actors, nodes, sharing, self._request)
        for rank in ranks:
            self.dead.pop(rank, None)

    def listen(self, number: int, inbox: Inbox[Any]) -> None:
        """From now on, put (rank, outcome) in `inbox` for each call about step `number`."""
        self._router.connect(number, inbox, self.members)

    def is_near(self, rank: int) -> bool:
        return self.members[rank].node == self._drivers_node

    def all_have_pipes(self) -> bool:
        return all(member.pipe for member in self.members)

    def call(self, rank: int, number: int, method: str, *args: Any, by_pipe: bool) -> None:
        member = self.members[rank]
        if by_pipe and member.pipe:
            member.pipe.call(number, method, *args)
        else:
            call = getattr(member.actor, method).remote(*args)
            when_done(call, functools.partial(self._router.put, member, number))

    def relink(self, updates: Updates, failed: int, check: Callable[[], None]) -> None:
        """Give the ranks new wires. If a kind fails somewhere, they start again without it."""
        limits = self._limits
        offers = self.ask_all("offer", updates, failed, limits, check=check)
        if self.dead:
            return
        terms = offers, limits, next(self._epochs), secrets.token_bytes(32)
        failures = self.ask_all("link", *terms, check=check)
        self._limits = limits.union(failures.values())
        if self._limits != limits and not self.dead:
            self.relink(updates, failed, check)

    def ask_all(self, method: str, *args: Any, check: Callable[[], None] = lambda: None) -> Answers:
        """Call a method of each living actor. Those that give no answer are declared dead."""
        living = {rank: actor for rank, actor in self.actors.items() if rank not in self.dead}
        calls = {rank: getattr(actor, method).remote(*args) for rank, actor in living.items()}
        answers, failures = self.gather(calls, ANSWER_SECONDS, check)
        for rank in calls.keys() - answers.keys():
            self.mark_dead(rank, failures.get(rank, f"it gave no answer for {ANSWER_SECONDS:g} s"))
        return answers

    def mark_dead(self, rank: int, cause: str) -> None:
        self.dead[rank] = cause
        ray.kill(self.members[rank].actor)  # It may only be unreachable, and must not come back.

    def dismiss_idle(self, waits: bool = False) -> None:
        started = [member.actor for member in self._idle if member.actor is not None]
        if self.connection.is_open():
            for actor in started:
                ray.kill(actor)
            self._reservation.release([member.slot for member in self.members])
            last_calls = [actor.await_death.remote() for actor in started if waits]
            self.gather(dict(enumerate(last_calls)), ANSWER_SECONDS)
        for member in self._idle:
            member.close_pipe()
        self._idle = set()

    def shut_down(self) -> None:
        self._idle.update(self.members)
        self.members = []
        self.dismiss_idle(waits=True)

    def _start(
        self, ranks: list[int], generation: int, deadline: float, check: Callable[[], None]
    ) -> dict[int, str]:
        """Start actors, and return why some failed. Raises if some lack room at `deadline`."""
        around, calls = changes_for(look_around(), is_on_drivers_node=False), {}
        for rank in ranks:
            old = self.members[rank]
            if old.actor is not None:
                ray.kill(old.actor)
            old.rank = None
            old.close_pipe()
            placed = _actor_class(self.connection.id).options(
                # Ray needs a name that no other actor has, not even one that is dying.
                name=f"{name_worker(self._name, rank)} [{secrets.token_hex(4)}]",
                **self._reservation.actor_options(old.slot),
            )
            self.members[rank] = new = Member(old.slot, rank, old.actor)
            new.actor = placed.remote(rank, self._layout, generation, self._name)
            calls[rank] = new.actor.set_up.remote(around, self._devices.get(rank))
        nodes, failures = self.gather(calls, deadline - time.monotonic(), check)
        if len(nodes) < len(ranks) and not failures:
            raise self._reservation.why_not_started(len(ranks))
        for rank, (node, cores, ends) in nodes.items():
            self.members[rank].cores = cores
            self._connect(self.members[rank], node, ends)
        return failures | dict.fromkeys(calls.keys() - nodes.keys() - failures.keys(), "pending")

    def _connect(self, member: Member, node: str, ends: tuple[OpenFile, OpenFile]) -> None:
        member.node = node
        when_done(member.actor.await_death.remote(), functools.partial(self._router.died, member))
        if node == self._drivers_node:
            with contextlib.suppress(OSError):
                member.pipe = PipeClient(ends, functools.partial(self._router.put, member))

    def gather(
        self, calls: Mapping[int, Any], timeout: float, check: Callable[[], None] = lambda: None
    ) -> tuple[Answers, dict[int, str]]:
        """Wait up to `timeout` for the calls. Returns the answers, and the failures' causes."""
        outcomes: dict[int, Any] = {}
        bell = Bell()

        def note(rank: int, outcome: Any) -> None:
            outcomes[rank] = outcome
            bell.ring()

        for rank, call in calls.items():
            when_done(call, functools.partial(note, rank))
        deadline = time.monotonic() + timeout
        while len(outcomes) < len(calls) and time.monotonic() < deadline:
            self.connection.check()
            check()
            bell.sleep(TICK_SECONDS)
        heard = dict(outcomes)
        failures = {rank: cause_of(e) for rank, e in heard.items() if isinstance(e, Exception)}
        return {rank: heard[rank] for rank in heard.keys() - failures.keys()}, failures


@functools.lru_cache(maxsize=1)
def _actor_class(connection_id: object) -> Any:
    remote: Any = ray.remote
    return remote(concurrency_groups=CONCURRENCY_GROUPS, enable_task_events=False)(WorkerActor)
