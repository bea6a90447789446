"""Groups: ordered sets of the world's ranks. None of this communicates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from parallel_device.mpi._constants import (
    ERR_ARG,
    ERR_GROUP,
    ERR_RANK,
    IDENT,
    PROC_NULL,
    SIMILAR,
    UNDEFINED,
    UNEQUAL,
)
from parallel_device.mpi._errors import failure, lacking
from parallel_device.mpi._opaque import Opaque, handle_on, predefine
from parallel_device.mpi._session import session

Ranges = Iterable[tuple[int, int, int]]


@lacking("Create_from_session_pset")
class Group(Opaque, keyword="group"):
    _target: tuple[int, ...] | None

    def Get_size(self) -> int:
        return len(self._ranks)

    def Get_rank(self) -> int:
        return self._position_of(session().context.rank)

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(self, ranks: Any = None, group: Group | None = None) -> list[int]:
        other = group_of(range(session().context.layout.size)) if group is None else group
        return [
            PROC_NULL if rank == PROC_NULL else other._position_of(self._at([rank])[0])
            for rank in (range(self.size) if ranks is None else ranks)
        ]

    def Compare(self, group: Group) -> int:
        if self._ranks == group._ranks:
            return IDENT
        return SIMILAR if set(self._ranks) == set(group._ranks) else UNEQUAL

    def Dup(self) -> Self:
        return handle_on(type(self), self._ranks)

    @staticmethod
    def Union(group1: Group, group2: Group) -> Group:
        return group_of(dict.fromkeys(group1._ranks + group2._ranks))

    @staticmethod
    def Intersection(group1: Group, group2: Group) -> Group:
        return Group.Difference(group1, Group.Difference(group1, group2))

    Intersect = Intersection

    @staticmethod
    def Difference(group1: Group, group2: Group) -> Group:
        unwanted = set(group2._ranks)
        return group_of(rank for rank in group1._ranks if rank not in unwanted)

    def Incl(self, ranks: Iterable[int]) -> Group:
        return group_of(self._at(list(ranks)))

    def Excl(self, ranks: Iterable[int]) -> Group:
        return Group.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> Group:
        listed: list[int] = []
        for first, last, stride in ranks:
            if not stride:
                raise failure(ERR_ARG, "A range's stride cannot be 0.")
            listed += range(first, last + (1 if stride > 0 else -1), stride)[: self.size + 1]
        return self.Incl(listed)

    def Range_excl(self, ranks: Ranges) -> Group:
        return Group.Difference(self, self.Range_incl(ranks))

    def Free(self) -> None:
        Opaque.free(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    @property
    def _ranks(self) -> tuple[int, ...]:
        if self._target is None:
            raise failure(ERR_GROUP, "The group is null, or has been freed.")
        return self._target

    def _position_of(self, rank: int) -> int:
        return self._ranks.index(rank) if rank in self._ranks else UNDEFINED

    def _at(self, positions: Sequence[int]) -> list[int]:
        if len(set(positions)) < len(positions) or not all(0 <= p < self.size for p in positions):
            raise failure(
                ERR_RANK, f"Expected distinct ranks below {self.size}, but got {positions}."
            )
        return [self._ranks[position] for position in positions]


def group_of(ranks: Iterable[int]) -> Group:
    return handle_on(Group, tuple(ranks))


GROUP_NULL, GROUP_EMPTY = predefine("GROUP_NULL", Group), predefine("GROUP_EMPTY", Group, ())
