"""Intercommunicators: two groups, whose ranks address those of the other."""

from __future__ import annotations

from typing import Any

from parallel_device._rank import layout
from parallel_device.mpi import _buffers, _collectives
from parallel_device.mpi._collectives import check_root
from parallel_device.mpi._constants import ERR_COMM, PROC_NULL, ROOT
from parallel_device.mpi._errors import failure
from parallel_device.mpi._groups import Group, group_of
from parallel_device.mpi._object_calls import ObjectCollectives
from parallel_device.mpi._session import Place, session

Ranks = tuple[int, ...]


class Bridge(Place):
    """A rank's place in an intercommunicator.

    The remote ranks come first in its group, and `size` counts only them, so messages need no
    translation. Collectives run on `whole`, which both sides order alike.
    """

    def __init__(self, key: int, local: Ranks, remote: Ranks, rank: int) -> None:
        if set(local) & set(remote):
            raise failure(ERR_COMM, "The two groups of an intercommunicator must not overlap.")
        super().__init__(key, local, rank)
        self.local, self.remote, self.size = local, remote, len(remote)
        self.group = layout.Group(layout.digest((key, local)), remote + local, key)
        self.whole = Place(key, min(local, remote) + max(local, remote), rank)

    def duplicate(self) -> Bridge:
        return Bridge(self.whole.next_key(), self.local, self.remote, self.local[self.rank])

    def routes_from(self, root: Any) -> tuple[list[int], list[int]]:
        """For a broadcast, the positions in `whole` that this rank sends to and receives from."""
        positions = list(map(self.whole.group.ranks.index, self.remote))
        if root in (ROOT, PROC_NULL):
            return positions * (root == ROOT), []
        return [], [positions[check_root(self, root)]]


class BridgeCalls(ObjectCollectives):
    """The calls of an intercommunicator that differ: its two groups, barriers and broadcasts."""

    _place: Bridge

    def Get_size(self) -> int:
        return len(self._place.local)

    def Get_group(self) -> Group:
        return group_of(self._place.local)

    def Get_remote_size(self) -> int:
        return self._place.size

    def Get_remote_group(self) -> Group:
        return group_of(self._place.remote)

    size, group = property(Get_size), property(Get_group)
    remote_size, remote_group = property(Get_remote_size), property(Get_remote_group)

    def Barrier(self) -> None:
        _collectives.barrier(self._place.whole, wait=True)

    barrier = Barrier

    def Ibarrier(self) -> Any:
        return _collectives.barrier(self._place.whole, wait=False)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        BridgeCalls.Ibcast(self, buf, root).Wait()

    def Ibcast(self, buf: Any, root: int = 0) -> Any:
        receivers, senders = self._place.routes_from(root)
        data = _buffers.one(buf if receivers or senders else None, bool(senders))[0]
        routes = dict.fromkeys(receivers, data), dict.fromkeys(senders, data)
        return _collectives.move(self._place.whole, "broadcast", None, *routes, False)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        receivers, senders = self._place.routes_from(root)
        parcels, landings = self._same(obj, receivers) if receivers else {}, dict.fromkeys(senders)
        got = _collectives.exchange(
            self._place.whole, "objects.broadcast", "", parcels, landings, list
        )
        return self._pickle._decode(session(), got[0]) if got else None
