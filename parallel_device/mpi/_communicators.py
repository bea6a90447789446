"""The classes of communicator, and the ways to make one from another.

These classes make each other, so they share a file. Their other calls come from base classes.
"""

from __future__ import annotations

import math
import operator
import socket
from collections.abc import Sequence
from typing import Any, NoReturn, Self, TypeVar

from parallel_device._rank.layout import digest
from parallel_device.collectives._freeing import free_group
from parallel_device.mpi import _cartesian, _collectives, _graphs
from parallel_device.mpi import _constants as c
from parallel_device.mpi._attributes import Attributes
from parallel_device.mpi._bridges import Bridge, BridgeCalls
from parallel_device.mpi._buffer_calls import BufferCollectives
from parallel_device.mpi._environment import Is_thread_main
from parallel_device.mpi._errhandlers import ERRORS_RETURN, Errhandler
from parallel_device.mpi._errors import Aborted, failure, lacking, located
from parallel_device.mpi._groups import Group, group_of
from parallel_device.mpi._handle import check_rank
from parallel_device.mpi._infos import Info
from parallel_device.mpi._memory import bytes_of
from parallel_device.mpi._messages import PointToPoint
from parallel_device.mpi._neighbours import NeighbourCollectives
from parallel_device.mpi._object_calls import ObjectCollectives
from parallel_device.mpi._opaque import Opaque, handle_on, predefine
from parallel_device.mpi._requests import Request
from parallel_device.mpi._session import Place, session
from parallel_device.mpi._threads import rank_of_this_thread

C = TypeVar("C", bound="Comm")


@lacking(
    "Isendrecv Isendrecv_replace Psend_init Precv_init Barrier_init Bcast_init Gather_init "
    "Gatherv_init Scatter_init Scatterv_init Allgather_init Allgatherv_init Alltoall_init "
    "Alltoallv_init Alltoallw_init Reduce_init Allreduce_init Reduce_scatter_init "
    "Reduce_scatter_block_init Scan_init Exscan_init Neighbor_allgather_init "
    "Neighbor_allgatherv_init Neighbor_alltoall_init Neighbor_alltoallv_init "
    "Neighbor_alltoallw_init Attach_buffer Detach_buffer Flush_buffer Iflush_buffer Is_revoked "
    "Get_failed Ack_failed Iagree Ishrink Create_errhandler Call_errhandler Revoke Agree Shrink "
    "Join Disconnect Spawn Spawn_multiple Accept Connect Create_from_group"
)
class Comm(PointToPoint, BufferCollectives, ObjectCollectives, Attributes):
    is_inter, is_intra = False, True

    def Get_rank(self) -> int:
        return self._place.rank

    def Get_size(self) -> int:
        return self._place.size

    def Get_group(self) -> Group:
        return group_of(self._place.group.ranks)

    def Get_name(self) -> str:
        return self._place.name if self else "MPI_COMM_NULL"

    def Set_name(self, name: str) -> None:
        self._place.name = name

    def Get_topology(self) -> int:
        if (graph := self._place.graph) is not None:
            return c.DIST_GRAPH if graph.adjacency is None else c.GRAPH
        return c.UNDEFINED if self._place.grid is None else c.CART

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    name, topology = property(Get_name, Set_name), property(Get_topology)

    @property
    def is_topo(self) -> bool:
        return self.Get_topology() != c.UNDEFINED

    def Is_inter(self) -> bool:
        return self.is_inter

    def Is_intra(self) -> bool:
        return self.is_intra

    def Compare(self, comm: Comm) -> int:
        verdict = self.Get_group().Compare(comm.Get_group())
        return c.CONGRUENT if verdict == c.IDENT and self != comm else verdict

    def Get_info(self) -> Info:
        """The hints that are in use, which are none."""
        self._open()
        return Info.Create()

    def Set_info(self, info: Info) -> None:
        self._open()

    info = property(Get_info, Set_info)

    def Get_errhandler(self) -> Errhandler:
        self._open()
        return Errhandler(ERRORS_RETURN)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Ignore the handler. An error is always raised, and ends the job unless it is caught."""
        self._open()

    @staticmethod
    def Get_parent() -> Intercomm:
        return Intercomm()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        error = Aborted(located(f"the job was aborted with code {errorcode}."))
        error.status = errorcode
        (waits := session().context.waits).fail(error)
        if not Is_thread_main():
            waits.check_cancelled()  # That ends the thread with no traceback.
        raise error

    def Dup(self, info: Any = None) -> Self:
        return self._duplicate(wait=True)[0]

    def Idup(self, info: Any = None) -> tuple[Self, Request]:
        return self._duplicate(wait=False)

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    def Split(self, color: int = 0, key: int = 0) -> Intracomm:
        color, key = operator.index(color), operator.index(key)
        if color < 0 and color != c.UNDEFINED:
            raise failure(c.ERR_ARG, f"color must be UNDEFINED or at least 0, but got {color}.")
        return self._split(Intracomm, None if color == c.UNDEFINED else color, key)

    def Split_type(self, split_type: int, key: int = 0, info: Any = None) -> Intracomm:
        color = None if split_type == c.UNDEFINED else socket.gethostname()
        return self._split(Intracomm, color, operator.index(key))

    def Create(self, group: Group) -> Intracomm:
        self._check_includes(group)
        position = group.Get_rank()
        return self._split(Intracomm, None if position == c.UNDEFINED else group._ranks, position)

    def Free(self) -> None:
        if not isinstance(self._target, Place):
            raise failure(c.ERR_COMM, "A null or predefined communicator cannot be freed.")
        for keyval in reversed(list(self._target.attributes)):
            self._delete_attribute(keyval)
        place, self._target = self._target, None
        if context := rank_of_this_thread():  # A finalizer may free it after its step.
            free_group(context, (place.whole if isinstance(place, Bridge) else place).group)

    def free(self) -> None:
        if isinstance(self._target, Place):
            Comm.Free(self)
        Opaque.free(self)

    def __repr__(self) -> str:
        if isinstance(self._target, Place):
            return f"<MPI.{type(self).__name__} of {len(self._target.group.ranks)} ranks>"
        return f"MPI.{(self._target or 'MPI_COMM_NULL')[4:]}"

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _duplicate(self, wait: bool) -> tuple[Self, Request]:
        place = self._place
        child = place.child(place.next_key(), place.group.ranks)
        child.grid, child.graph, child.attributes = place.grid, place.graph, self._copy_attributes()
        request = _collectives.exchange(place, "Dup", "", {}, {}, lambda nothing: None, wait)
        return handle_on(type(self), child), request

    def _split(self, kind: type[C], color: Any, key: int) -> C:
        """Make a communicator of the ranks with this `color`, ordered by `key`. None gives null."""
        place, notes = self._place, self._share((color, key))
        members = [(k, p) for p, (hue, k) in enumerate(notes) if hue == color]
        ranks, serial = [place.group.ranks[p] for _, p in sorted(members)], place.next_key()
        return handle_on(kind, None if color is None else place.child(serial, ranks))

    def _share(self, note: Any) -> list[Any]:
        """Every rank's note, whatever serializer the program has chosen."""
        own, place = self._open()
        everyone = range(place.size)
        parcels = dict.fromkeys(everyone, bytes_of(own.dumps(note)))
        notes = _collectives.exchange(place, "Split", "", parcels, dict.fromkeys(everyone), list)
        return list(map(own.loads, notes))

    def _check_includes(self, group: Group) -> None:
        if not set(group._ranks) <= set(self._place.group.ranks):
            raise failure(c.ERR_GROUP, "The group has ranks that the communicator lacks.")


class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        self._check_includes(group)
        if group.Get_rank() == c.UNDEFINED:
            return Intracomm()
        child = self._place.child(self._place.next_key((group._ranks, tag)), group._ranks)
        _collectives.barrier(child, wait=True)
        return handle_on(Intracomm, child)

    def Create_intercomm(
        self, local_leader: int, peer_comm: Intracomm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        own, place = self._open()
        leader, parcels = check_rank(place, local_leader, "local_leader"), {}
        ours = place.next_key(), place.group.ranks
        if place.rank == leader:
            peer_comm.Bsend(
                own.dumps(ours), check_rank(peer_comm._place, remote_leader, "remote_leader"), tag
            )
            note = peer_comm._receive(None, remote_leader, tag, True)[0]
            parcels = dict.fromkeys(range(place.size), note)
        notes = _collectives.exchange(place, "Split", "", parcels, {leader: None}, list)
        theirs = own.loads(notes[0])
        key = digest(sorted([ours, theirs]))
        return handle_on(Intercomm, Bridge(key, ours[1], theirs[1], own.context.rank))

    def Create_cart(
        self, dims: Sequence[int], periods: Any = None, reorder: bool = False
    ) -> Cartcomm:
        grid = _cartesian.check_grid(self._place, dims, periods)
        comm = self._split(Cartcomm, grid.dims if self.rank < math.prod(grid.dims) else None, 0)
        if comm:
            comm._place.grid = grid
        return comm

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        return self._place.rank if self.rank < math.prod(dims) else c.UNDEFINED

    def Create_graph(
        self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
    ) -> Graphcomm:
        adjacency = _graphs.adjacency_of(self._place, index, edges)
        comm = self._split(Graphcomm, 0 if self.rank < len(adjacency) else None, 0)
        if comm:
            comm._place.graph = _graphs.whole_graph(adjacency, comm.rank)
        return comm

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        place = self._place
        is_in = place.rank < len(_graphs.adjacency_of(place, index, edges))
        return place.rank if is_in else c.UNDEFINED

    def Create_dist_graph_adjacent(
        self, sources: Any, destinations: Any, sourceweights: Any = None, destweights: Any = None,
        info: Any = None, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        sources = _graphs.ranks_in(self._place, sources, "A source")
        destinations = _graphs.ranks_in(self._place, destinations, "A destination")
        coming = _graphs.weights_for(sources, sourceweights)
        going = _graphs.weights_for(destinations, destweights)
        weights = None if coming is None or going is None else (coming, going)
        is_matched = _graphs.match(*zip(*self._share((sources, destinations)), strict=True))
        comm = self._split(Distgraphcomm, 0, 0)
        comm._place.graph = _graphs.Graph(sources, destinations, weights, None, is_matched)
        return comm

    def Create_dist_graph(
        self, sources: Any, degrees: Any, destinations: Any, weights: Any = None,
        info: Any = None, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        known = _graphs.edges_from(self._place, sources, degrees, destinations, weights)
        edges = [edge for note in self._share(known) for edge in note]
        comm = self._split(Distgraphcomm, 0, 0)
        is_weighted = weights is not None and weights is not c.UNWEIGHTED
        comm._place.graph = _graphs.own_part(edges, comm.rank, is_weighted)
        return comm


class Topocomm(Intracomm, NeighbourCollectives):
    pass


class Cartcomm(Topocomm, _cartesian.GridQueries):
    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        color, grid = _cartesian.sub_grid(self._place, remain_dims)
        comm = self._split(Cartcomm, color, 0)
        comm._place.grid = grid
        return comm


class Graphcomm(Topocomm, _graphs.GraphQueries):
    neighbors, nneighbors = Topocomm.inedges, Topocomm.indegree


class Distgraphcomm(Topocomm, _graphs.DistributedGraphQueries):
    pass


@lacking(
    "Create_from_groups Split Split_type Create gather scatter allgather alltoall reduce allreduce "
    "scan exscan Gather Igather Gatherv Igatherv Scatter Iscatter Scatterv Iscatterv Allgather "
    "Iallgather Allgatherv Iallgatherv Alltoall Ialltoall Alltoallv Ialltoallv Alltoallw "
    "Ialltoallw Reduce Ireduce Allreduce Iallreduce Scan Iscan Exscan Iexscan Reduce_scatter "
    "Ireduce_scatter Reduce_scatter_block Ireduce_scatter_block"
)
class Intercomm(BridgeCalls, Comm):
    is_inter, is_intra = True, False

    def Merge(self, high: bool = False) -> Intracomm:
        return handle_on(Intracomm, self._place.whole)._split(Intracomm, 0, bool(high))

    def _duplicate(self, wait: bool) -> tuple[Self, Request]:
        twin = self._place.duplicate()
        twin.attributes = self._copy_attributes()
        return handle_on(type(self), twin), _collectives.barrier(self._place.whole, wait)


COMM_NULL = predefine("COMM_NULL", Comm)
COMM_SELF = predefine("COMM_SELF", Intracomm, "MPI_COMM_SELF")
COMM_WORLD = predefine("COMM_WORLD", Intracomm, "MPI_COMM_WORLD")
