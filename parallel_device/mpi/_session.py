"""What MPI keeps on one rank for the length of a step."""

from __future__ import annotations

import collections
import functools
import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from parallel_device._base.running import running
from parallel_device._rank.context import StepContext
from parallel_device._rank.layout import Group, digest
from parallel_device.collectives._requests import Request
from parallel_device.errors import FailedPreconditionError
from parallel_device.mpi._errors import find_line
from parallel_device.mpi._threads import follow_threads, join_rank


class Grid(NamedTuple):
    dims: list[int]
    periods: list[int]


class Place:
    """A rank's place in a communicator. Its group has a space of its own for messages."""

    def __init__(self, key: int, ranks: Sequence[int], rank: int, name: str = "") -> None:
        self.group, self.name = Group(key, tuple(ranks), key), name
        self.rank, self.size = ranks.index(rank), len(ranks)
        self.grid: Grid | None = None  # If its topology is Cartesian.
        self.graph: Any = None  # If its topology is a graph.
        self.attributes: dict[int, tuple[Any, Any, Any]] = {}  # Each value, with its callbacks.
        self._children: collections.Counter[Hashable] = collections.Counter()

    def next_key(self, kind: Hashable = None) -> int:
        """A key for a child, the same on all ranks that have asked equally often for `kind`."""
        self._children[kind] += 1
        return digest((self.group.key, kind, self._children[kind]))

    def child(self, key: int, ranks: Sequence[int]) -> Place:
        return Place(digest((key, tuple(ranks))), ranks, self.group.ranks[self.rank])


class Session:
    def __init__(self, context: StepContext) -> None:
        context.layout.refuse_if_alike("MPI")
        follow_threads()
        members = {"MPI_COMM_WORLD": range(context.layout.size), "MPI_COMM_SELF": [context.rank]}
        self.predefined = {
            name: Place(digest((name, ranks)), ranks, context.rank, name)
            for name, ranks in members.items()
        }
        # The requests that nobody has waited for, each with what is done with its result.
        self.receives: dict[Request, Any] = {}
        self.other_requests: dict[Request, Any] = {}
        self.sends_are_synchronous = self.is_finalized = False
        self.attached: Any = None
        self.unpaced_bytes: collections.Counter[int] = collections.Counter()  # By receiver.
        self.pickles: dict[Any, Any] = {}  # The settings of `MPI.pickle` and its like, if changed.
        self.duty: Any = None  # While this rank is a worker of `mpi4py.futures`.
        self.master: Any = None  # Of the workers that `-m mpi4py.futures` has given this rank.
        # A step's classes may have no name that another rank could look up.
        self.dumps: Callable[[Any], bytes] = context.transport.dumps
        self.loads: Callable[[Any], Any] = context.transport.loads
        context.guest, context.waits.find_line = self, find_line

    @property
    def context(self) -> StepContext:
        """The calling thread's context."""
        return running.context  # type: ignore[no-any-return]

    def pickle_by_name(self) -> None:
        """Use the standard pickle, as mpi4py does, since each rank of a script has its classes."""
        self.dumps = functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)
        self.loads = pickle.loads

    def finish(self) -> None:
        """Settle what the program has left behind: threads that wait, and requests."""
        if (crew := self.context.waits.crew) is not None:
            crew.dismiss(sparing=threading.current_thread())
        for unfinished in self.other_requests, self.receives:
            while unfinished:
                request, finish = unfinished.popitem()
                if unfinished is not self.receives or not request.cancel():
                    value = request.result()
                    if finish is not None:
                        finish(value)


def session() -> Session:
    context = running.context or join_rank()
    if context is None:
        raise FailedPreconditionError(
            "MPI works only in a rank and the threads that it starts: run the script with "
            "`parallel-device mpiexec -n N`, or call this inside a step."
        )
    return context.guest or Session(context)  # type: ignore[return-value]
