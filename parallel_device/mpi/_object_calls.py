"""The lower-case collectives, on objects. Reductions fold copies, in rank order."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from parallel_device._base.arrays import Array
from parallel_device._base.checks import at_most
from parallel_device.errors import InvalidArgumentError
from parallel_device.mpi._collectives import barrier, check_root, exchange
from parallel_device.mpi._errors import located
from parallel_device.mpi._handle import CommHandle
from parallel_device.mpi._ops import SUM
from parallel_device.mpi._session import session

Fold = Callable[[Any, Any], Any]


class ObjectCollectives(CommHandle):
    def barrier(self) -> None:
        barrier(self._place, wait=True)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        root, everyone = check_root(self._place, root), range(self._place.size)
        parcels = self._same(obj, everyone) if self._place.rank == root else {}
        return self._deal("broadcast", root, parcels, [root])[0]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        return self._gather("gather", sendobj, root) or None

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        root = check_root(self._place, root)
        parcels = self._one_each(sendobj) if self._place.rank == root else {}
        return self._deal("scatter", root, parcels, [root])[0]

    def allgather(self, sendobj: Any) -> list[Any]:
        everyone = range(self._place.size)
        return self._deal("all_gather", None, self._same(sendobj, everyone), everyone)

    def alltoall(self, sendobj: Any) -> list[Any]:
        return self._deal("all_to_all", None, self._one_each(sendobj), range(self._place.size))

    def reduce(self, sendobj: Any, op: Fold = SUM, root: int = 0) -> Any:
        return _fold(op, self._gather("reduce", sendobj, root))

    def allreduce(self, sendobj: Any, op: Fold = SUM) -> Any:
        everyone = range(self._place.size)
        return _fold(op, self._deal("all_reduce", None, self._same(sendobj, everyone), everyone))

    def scan(self, sendobj: Any, op: Fold = SUM) -> Any:
        me, ranks = self._place.rank, range(self._place.size)
        return _fold(op, self._deal("scan", None, self._same(sendobj, ranks[me:]), ranks[: me + 1]))

    def exscan(self, sendobj: Any, op: Fold = SUM) -> Any:
        me, ranks = self._place.rank, range(self._place.size)
        parcels = self._same(sendobj, ranks[me + 1 :])
        return _fold(op, self._deal("exscan", None, parcels, ranks[:me]))

    def _gather(self, kind: str, obj: Any, root: int) -> list[Any]:
        root = check_root(self._place, root)
        senders = range(self._place.size if self._place.rank == root else 0)
        return self._deal(kind, root, self._same(obj, [root]), senders)

    def _one_each(self, objs: Any) -> dict[int, Array]:
        own, place = self._open()
        encode = functools.partial(self._pickle._encode, own)
        return dict(enumerate(map(encode, one_for_each(objs, place.size))))

    def _same(self, obj: Any, receivers: Iterable[int]) -> dict[int, Array]:
        return dict.fromkeys(receivers, self._pickle._encode(session(), obj))

    def _deal(
        self, kind: str, root: int | None, parcels: Mapping[int, Array], senders: Sequence[int]
    ) -> list[Any]:
        options, landings = "" if root is None else f"root={root}", dict.fromkeys(senders)
        own, place = self._open()
        pickles = exchange(place, f"objects.{kind}", options, parcels, landings, list)
        return list(map(functools.partial(self._pickle._decode, own), pickles))


def one_for_each(objs: Any, count: int) -> list[Any]:
    items = [None] * count if objs is None else list(at_most(objs, count))
    if len(items) != count:
        given = "more" if len(items) > count else len(items)
        raise InvalidArgumentError(
            located(f"Expected {count} objects, one per rank, but got {given}.")
        )
    return items


def _fold(op: Fold, objs: list[Any]) -> Any:
    return functools.reduce(op, objs) if objs else None
