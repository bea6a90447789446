"""Collectives among the neighbours in a grid. What a rank sends one way comes from the other."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, cut
from parallel_device.mpi import _buffers
from parallel_device.mpi._buffers import blocks, mixed, vector
from parallel_device.mpi._cartesian import neighbours
from parallel_device.mpi._collectives import Cut, exchange
from parallel_device.mpi._constants import PROC_NULL
from parallel_device.mpi._handle import Handle
from parallel_device.mpi._memory import bytes_of
from parallel_device.mpi._object_calls import one_for_each


class NeighbourCollectives(Handle):
    @property
    def inedges(self) -> list[int]:
        return neighbours(self._place)

    @property
    def indegree(self) -> int:
        return len(self.inedges)

    outedges, outdegree = inedges, indegree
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
        return self.neighbor_alltoall([sendobj] * self.indegree)

    def neighbor_alltoall(self, sendobj: Any) -> list[Any]:
        (own, place), sides = self._open(), self._sides()
        objs = one_for_each(sendobj, self.indegree)
        parcels = {
            to: bytes_of(own.dumps({s ^ 1: self._pickle._encode(own, objs[s]) for s in sides[to]}))
            for to in sides
        }
        arrived = exchange(place, "objects.permute", "", parcels, dict.fromkeys(sides), list)
        by_side = collections.ChainMap(*map(own.loads, arrived))
        return [
            self._pickle._decode(own, by_side[side]) if side in by_side else None
            for side in range(len(objs))
        ]

    def _sides(self) -> dict[int, list[int]]:
        """Along a short axis that wraps, one neighbour lies on both sides."""
        sides = collections.defaultdict(list)
        for side, rank in enumerate(self.inedges):
            sides[rank].append(side)
        return {rank: own for rank, own in sides.items() if rank != PROC_NULL}

    def _swap(
        self, sendbuf: Any, sent_as: Cut | None, recvbuf: Any, pieces: Cut, wait: bool
    ) -> Any:
        degree, sides = self.indegree, self._sides()
        sent = (
            sent_as(sendbuf, False, degree)[0]
            if sent_as
            else [_buffers.one(sendbuf, False)[0]] * degree
        )
        targets = pieces(recvbuf, True, degree)[0]
        parcels = {
            to: _joined([sent[s] for s in sorted(own, key=lambda s: s ^ 1)])
            for to, own in sides.items()
        }

        def finish(arrived: list[Array]) -> None:
            for parcel, (source, own) in zip(arrived, sides.items(), strict=True):
                lengths = [targets[side].size for side in own[:-1]]
                for side, piece in zip(own, cut(parcel, [*lengths, parcel.size]), strict=True):
                    _buffers.land(piece, targets[side], source)

        landings = {
            rank: _buffers.landing_in(targets[own[0]]) if len(own) == 1 else None
            for rank, own in sides.items()
        }
        return exchange(self._place, "permute", "", parcels, landings, finish, wait)


def _joined(parcels: Sequence[Array]) -> Array:
    return parcels[0] if len(parcels) == 1 else np.concatenate(parcels)
