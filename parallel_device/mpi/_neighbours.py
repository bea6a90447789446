"""Collectives among the neighbours in a grid or a graph."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, cut
from parallel_device.mpi import _buffers
from parallel_device.mpi._buffers import blocks, mixed, vector
from parallel_device.mpi._cartesian import neighbours
from parallel_device.mpi._collectives import Cut, exchange
from parallel_device.mpi._constants import ERR_TOPOLOGY, PROC_NULL
from parallel_device.mpi._errors import failure
from parallel_device.mpi._handle import CommHandle
from parallel_device.mpi._memory import bytes_of
from parallel_device.mpi._object_calls import one_for_each

Sides = dict[int, list[int]]


class NeighbourCollectives(CommHandle):
    @property
    def inedges(self) -> list[int]:
        place = self._place
        return neighbours(place) if place.graph is None else list(place.graph.sources)

    @property
    def outedges(self) -> list[int]:
        place = self._place
        return neighbours(place) if place.graph is None else list(place.graph.destinations)

    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        self._swap(sendbuf, None, recvbuf, blocks, wait=True)

    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> Any:
        return self._swap(sendbuf, None, recvbuf, blocks, wait=False)

    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._swap(sendbuf, None, recvbuf, vector, wait=True)

    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return self._swap(sendbuf, None, recvbuf, vector, wait=False)

    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        self._swap(sendbuf, blocks, recvbuf, blocks, wait=True)

    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> Any:
        return self._swap(sendbuf, blocks, recvbuf, blocks, wait=False)

    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._swap(sendbuf, vector, recvbuf, vector, wait=True)

    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return self._swap(sendbuf, vector, recvbuf, vector, wait=False)

    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        self._swap(sendbuf, mixed, recvbuf, mixed, wait=True)

    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> Any:
        return self._swap(sendbuf, mixed, recvbuf, mixed, wait=False)

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self.neighbor_alltoall([sendobj] * self.outdegree)

    def neighbor_alltoall(self, sendobj: Any) -> list[Any]:
        (own, place), (coming, going) = self._open(), self._sides()
        objs, encode = one_for_each(sendobj, self.outdegree), self._pickle._encode
        parcels = {
            to: bytes_of(own.dumps([encode(own, objs[side]) for side in sides]))
            for to, sides in going.items()
        }
        arrived = exchange(place, "objects.permute", "", parcels, dict.fromkeys(coming), list)
        received = [None] * self.indegree
        for parcel, sides in zip(arrived, coming.values(), strict=True):
            for side, data in zip(sides, own.loads(parcel), strict=True):
                received[side] = self._pickle._decode(own, data)
        return received

    def _sides(self) -> tuple[Sides, Sides]:
        """For each source and each destination, its blocks, in the order in which they travel.

        Along a short axis that wraps, one neighbour lies on both sides, and what a rank sends one
        way comes from the other.
        """
        graph = self._place.graph
        if graph is not None and not graph.is_matched:
            raise failure(ERR_TOPOLOGY, "Some edges of the graph are listed at only one end.")
        coming, going = _by_rank(self.inedges), _by_rank(self.outedges)
        if graph is None:
            going = {to: sorted(sides, key=lambda side: side ^ 1) for to, sides in going.items()}
        return coming, going

    def _swap(
        self, sendbuf: Any, sent_as: Cut | None, recvbuf: Any, received_as: Cut, wait: bool
    ) -> Any:
        degree, (coming, going) = self.outdegree, self._sides()
        if sent_as is None:  # Every neighbour gets the whole buffer.
            sent = [_buffers.one(sendbuf, False)[0]] * degree
        else:
            sent = sent_as(sendbuf, False, degree)[0]
        targets = received_as(recvbuf, True, self.indegree)[0]
        parcels = {to: _join([sent[side] for side in sides]) for to, sides in going.items()}

        def finish(arrived: list[Array]) -> None:
            for parcel, (source, own) in zip(arrived, coming.items(), strict=True):
                lengths = [targets[side].size for side in own[:-1]]
                for side, piece in zip(own, cut(parcel, [*lengths, parcel.size]), strict=True):
                    _buffers.land(piece, targets[side], source)

        landings = {
            rank: _buffers.landing_in(targets[own[0]]) if len(own) == 1 else None
            for rank, own in coming.items()
        }
        return exchange(self._place, "permute", "", parcels, landings, finish, wait)


def _by_rank(ranks: list[int]) -> Sides:
    sides = collections.defaultdict(list)
    for side, rank in enumerate(ranks):
        sides[rank].append(side)
    return {rank: own for rank, own in sides.items() if rank != PROC_NULL}


def _join(parcels: Sequence[Array]) -> Array:
    return parcels[0] if len(parcels) == 1 else np.concatenate(parcels)
