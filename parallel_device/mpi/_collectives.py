"""How MPI's collectives on buffers become ours. Without `wait`, each gives a request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parallel_device import collectives
from parallel_device._base.arrays import Array
from parallel_device.collectives._bytes import deal
from parallel_device.collectives._entry import Participation
from parallel_device.mpi import _buffers, _ops
from parallel_device.mpi._buffers import Room
from parallel_device.mpi._constants import ERR_BUFFER, ERR_ROOT, IN_PLACE
from parallel_device.mpi._errors import BadBuffer, failure, located
from parallel_device.mpi._handle import check_rank
from parallel_device.mpi._requests import wrap_request
from parallel_device.mpi._session import Place, session
from parallel_device.mpi._typemaps import Scattered, Typemap

Cut = Callable[[Any, bool, int], tuple[list[Any], Typemap]]  # `blocks`, `vector` or `mixed`.


def exchange(
    place: Place,
    kind: str,
    options: str,
    parcels: Mapping[int, Array],
    landings: Mapping[int, Array | None],
    finish: Callable[[list[Array]], Any],
    wait: bool = True,
) -> Any:
    """Send parcels of bytes to some ranks, as one collective, and `finish` those that arrive.

    `kind` is the one of our collectives that a profile and a simulator take it for.
    """
    entry = Participation(session().context, (), place.group, wait).agree_on(kind, options)
    if entry.meter and kind.endswith(("broadcast", "all_gather")):
        entry.arrays = list(parcels.values())[:1]
    elif entry.meter:
        entry.will_send({to: [parcel] for to, parcel in parcels.items()})
    outcome = deal(entry, parcels, landings, finish)
    return outcome if wait else wrap_request(outcome)


def barrier(place: Place, wait: bool) -> Any:
    ours = collectives.barrier(group=place.group, wait=wait)
    return None if wait else wrap_request(ours)


def broadcast(place: Place, buf: Any, root: int, wait: bool) -> Any:
    root = check_root(place, root)
    data = _buffers.one(buf, place.rank != root)[0]
    if place.rank == root:
        return move(place, "broadcast", root, dict.fromkeys(_others(place), data), {}, wait)
    return move(place, "broadcast", root, {}, {root: data}, wait)


def gather(place: Place, sendbuf: Any, recvbuf: Any, root: int, cut: Cut, wait: bool) -> Any:
    root = check_root(place, root)
    landings = dict(enumerate(cut(recvbuf, True, place.size)[0])) if place.rank == root else {}
    if place.rank == root and _is_in_place(sendbuf):
        del landings[root]
        return move(place, "gather", root, {}, landings, wait)
    return move(place, "gather", root, {root: _parse_own(sendbuf, False)[0]}, landings, wait)


def scatter(place: Place, sendbuf: Any, recvbuf: Any, root: int, cut: Cut, wait: bool) -> Any:
    root = check_root(place, root)
    parcels = dict(enumerate(cut(sendbuf, False, place.size)[0])) if place.rank == root else {}
    if place.rank == root and _is_in_place(recvbuf):
        del parcels[root]
        return move(place, "scatter", root, parcels, {}, wait)
    return move(place, "scatter", root, parcels, {root: _parse_own(recvbuf, True)[0]}, wait)


def all_gather(place: Place, sendbuf: Any, recvbuf: Any, cut: Cut, wait: bool) -> Any:
    landings = dict(enumerate(cut(recvbuf, True, place.size)[0]))
    if _is_in_place(sendbuf):
        data = _buffers.packed(landings.pop(place.rank))
    else:
        data = _parse_own(sendbuf, False)[0]
    return move(place, "all_gather", None, dict.fromkeys(landings, data), landings, wait)


def all_to_all(place: Place, sendbuf: Any, recvbuf: Any, cut: Cut, wait: bool) -> Any:
    landings = cut(recvbuf, True, place.size)[0]
    if _is_in_place(sendbuf):
        parcels = [landing.copy() for landing in landings]
    else:
        parcels = cut(sendbuf, False, place.size)[0]
    routes = dict(enumerate(parcels)), dict(enumerate(landings))
    return move(place, "all_to_all", None, *routes, wait)


def reduce(
    place: Place, kind: str, sendbuf: Any, recvbuf: Any, op: Any, root: Any, wait: bool
) -> Any:
    """Reduce buffers, in the way of `kind`: "reduce", "all_reduce", "scan" or "exscan"."""
    me, everyone = place.rank, range(place.size)
    rooted = {"root": check_root(place, root)} if kind == "reduce" else {}
    is_wanted = me == root if rooted else kind != "exscan" or me > 0 or _is_in_place(sendbuf)
    if not is_wanted:
        target, typemap = data, sent_as = _parse_own(sendbuf, False)
    else:
        target, typemap = _parse_own(recvbuf, True)
        if _is_in_place(sendbuf):
            data, sent_as = _buffers.packed(target), typemap
        else:
            data, sent_as = _parse_own(sendbuf, False)
    _check_alike(data.size, sent_as, target.size, typemap)
    op, dtype = _ops.check_op(op, typemap), _ops.number_dtype(typemap)

    def write(total: Array | None) -> None:
        if total is not None and type(target) is Scattered:
            target.fill(np.ascontiguousarray(total, dtype).view(np.uint8))
        elif total is not None:
            target.view(dtype)[...] = total

    if kind != "exscan" and (name := _ops.our_name(op)):
        call = getattr(collectives, kind)
        outcome = call(data.view(dtype), name, **rooted, group=place.group, wait=wait)
        return write(outcome) if wait else wrap_request(outcome, write)
    receivers, senders = {
        "reduce": ([root], everyone if is_wanted else ()),
        "all_reduce": (everyone, everyone),
        "scan": (everyone[me:], everyone[: me + 1]),
        "exscan": (everyone[me + 1 :], everyone[:me]),
    }[kind]
    options = f"{dtype}[{data.size // dtype.itemsize}], op={op}" + f", root={root}" * bool(rooted)
    parcels = dict.fromkeys(receivers, data)
    return _fold(place, kind, options, parcels, senders, op, target, typemap, wait)


def reduce_scatter(
    place: Place, sendbuf: Any, recvbuf: Any, counts: Any, op: Any, wait: bool
) -> Any:
    """Reduce buffers and give each rank a part, of `counts`: a list, "equal", or None to ask."""
    target, typemap = _parse_own(recvbuf, True)
    source = recvbuf if (is_in_place := _is_in_place(sendbuf)) else sendbuf
    if counts is None and is_in_place:
        raise BadBuffer(located("With IN_PLACE it needs recvcounts."))
    if counts is None:
        counts = collectives.all_gather(typemap.count_in(target.size), group=place.group)
    if isinstance(counts, str):
        parcels, sent_as = _buffers.blocks(source, False, place.size)
    else:
        data, sent_as = _parse_own(source, False)
        lengths = [count * sent_as.size for count in map(int, counts)]
        if sum(lengths) > data.size or (sum(lengths) < data.size and not is_in_place):
            given = f"{sent_as.count_in(data.size)} of {sent_as}"
            raise BadBuffer(located(f"It is given {given}, for counts of {list(counts)}."))
        parcels = _buffers.vector([data, lengths, None, "B"], False, place.size)[0]
    nbytes = parcels[place.rank].size
    _check_alike(nbytes, sent_as, nbytes if is_in_place else target.size, typemap)
    op, counts = _ops.check_op(op, typemap), [typemap.count_in(each.size) for each in parcels]
    options = f"{typemap}, counts={counts}, op={op}"
    routes = dict(enumerate(parcels)), range(place.size)
    return _fold(place, "reduce_scatter", options, *routes, op, target, typemap, wait)


def check_root(place: Place, root: Any) -> int:
    return check_rank(place, root, "root", ERR_ROOT)


def move(
    place: Place,
    kind: str,
    root: int | None,
    parcels: Mapping[int, Array],
    rooms: Mapping[int, Room],
    wait: bool,
) -> Any:
    def finish(arrived: list[Array]) -> None:
        for parcel, (source, room) in zip(arrived, rooms.items(), strict=True):
            _buffers.land(parcel, room, source)

    landings: Any = rooms
    if Scattered in map(type, rooms.values()):
        landings = {source: _buffers.landing_in(room) for source, room in rooms.items()}
    options = "" if root is None else f"root={root}"
    return exchange(place, kind, options, parcels, landings, finish, wait)


def _fold(
    place: Place,
    kind: str,
    options: str,
    parcels: Mapping[int, Array],
    senders: Sequence[int],
    op: _ops.Op,
    target: Room,
    typemap: Typemap,
    wait: bool,
) -> Any:
    """Each rank that gets a result folds the others' values itself, in rank order."""

    def finish(arrived: list[Array]) -> None:
        if arrived:
            _buffers.write(_ops.fold_buffers(op, arrived, typemap), target)

    return exchange(place, kind, options, parcels, dict.fromkeys(senders), finish, wait)


def _others(place: Place) -> list[int]:
    return [rank for rank in range(place.size) if rank != place.rank]


def _is_in_place(spec: Any) -> bool:
    first = spec[0] if isinstance(spec, list | tuple) and spec else None
    return spec is None or spec is IN_PLACE or first is IN_PLACE


def _parse_own(spec: Any, is_written: bool) -> tuple[Any, Typemap]:
    if spec is not None and _is_in_place(spec):
        raise failure(ERR_BUFFER, "IN_PLACE is not allowed for this buffer on this rank.")
    return _buffers.one(spec, is_written)


def _check_alike(nbytes: int, sent_as: Typemap, room: int, typemap: Typemap) -> None:
    if nbytes != room or sent_as.dtype != typemap.dtype:
        sent, wanted = sent_as.count_in(nbytes), typemap.count_in(room)
        problem = f"It is given {sent} of {sent_as}, for a result of {wanted} of {typemap}."
        raise BadBuffer(located(problem))
