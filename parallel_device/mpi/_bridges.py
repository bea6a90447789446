"""Intercommunicators: two groups, whose ranks address those of the other."""

from __future__ import annotations

from typing import Any

from parallel_device._rank.layout import Group, digest
from parallel_device.mpi._collectives import checked_root
from parallel_device.mpi._constants import ERR_COMM, PROC_NULL, ROOT
from parallel_device.mpi._errors import failure
from parallel_device.mpi._session import Place

Ranks = tuple[int, ...]


class Bridge(Place):
    """The remote ranks come first in its group, and `size` counts only them.

    So messages need no translation. Collectives run on `whole`, which both sides order alike.
    """

    def __init__(self, key: int, local: Ranks, remote: Ranks, rank: int) -> None:
        if set(local) & set(remote):
            raise failure(ERR_COMM, "The two groups of an intercommunicator must not overlap.")
        super().__init__(key, local, rank)
        self.local, self.remote, self.size = local, remote, len(remote)
        self.group = Group(digest((key, local)), remote + local, key)
        self.whole = Place(key, min(local, remote) + max(local, remote), rank)

    def twin(self) -> Bridge:
        return Bridge(self.whole.next_key(), self.local, self.remote, self.local[self.rank])

    def routes_from(self, root: Any) -> tuple[list[int], list[int]]:
        """For a broadcast, the positions in `whole` that this rank sends to and receives from."""
        positions = list(map(self.whole.group.ranks.index, self.remote))
        if root in (ROOT, PROC_NULL):
            return positions * (root == ROOT), []
        return [], [positions[checked_root(self, root)]]
