"""How every collective begins, inside a step."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape, meta_array
from parallel_device._base.text import shorten
from parallel_device._rank.cancels import Voided
from parallel_device._rank.commands import identity
from parallel_device._rank.context import StepContext
from parallel_device._rank.layout import Group, GroupSpec, digest
from parallel_device._rank.meter import Traffic, Visit
from parallel_device._rank.news import Call
from parallel_device._rank.transport import Combine, Plan, Recipe, Routes, Seat
from parallel_device._rank.waits import Waiter
from parallel_device.collectives._cancelling import abstain, pass_over, report_cancelled
from parallel_device.collectives._requests import Request
from parallel_device.collectives._values import (
    is_card_to_card,
    member,
    nest_of,
    plain_arrays,
    route_through_host,
)
from parallel_device.errors import CollectiveMismatchError, InvalidArgumentError

Exchange = Callable[[Seat], Any]

# Which lengths may differ between ranks: none, those along one axis, or all of them. With
# "everything" the collective itself checks that the values go together.
Freedom = int | Literal["lengths", "everything"] | None

_ADVICE = {
    "all_reduce": "needs one shape on every rank; all_gather accepts different lengths",
    **dict.fromkeys(["reduce_scatter", "reduce", "scan"], "needs one shape on every rank"),
    **dict.fromkeys(["all_gather", "gather"], "accepts different lengths only along its axis"),
    "all_to_all": "accepts different lengths only along concat_axis",
    **dict.fromkeys(
        ["broadcast", "scatter"],
        "needs the root's number of axes on every rank that does not pass None",
    ),
    "permute": "needs the same number of axes on every rank",
}


class Participation:
    """One rank's part in one collective."""

    def __init__(
        self,
        context: StepContext,
        x: Any,
        group: GroupSpec,
        wait: bool = True,
        counted: bool = True,
    ) -> None:
        if counted and context.on_point:
            context.on_point(is_collective=True)
        self.context, self.transport, self._waits_for_result = context, context.transport, wait
        self.group, self.position = context.layout.locate(context.rank, group)
        self.size = len(self.group.ranks)
        self.meter = context.meter if counted else None
        # With abstract arrays, the ranks only agree on shapes, and no data moves.
        self.arrays, self.structure, self.is_abstract = plain_arrays(
            x, context.component, self.meter
        )
        if not wait and not self.is_abstract:
            self.arrays = [array.copy() for array in self.arrays]
        self._traffic: Traffic = None
        self._pairs: Sequence[tuple[int, int]] | None = None

    def member(self, position: Any, name: str) -> int:
        return member(self.group, position, name)

    def stand_in(self, position: int) -> int:
        """The member that does that one's work: itself, unless a simulator takes some as alike."""
        layout, ranks = self.context.layout, self.group.ranks
        return ranks.index(layout.stand_ins[ranks[position]]) if layout.alike else position

    def will_cut(self, lengths: Sequence[int]) -> None:
        """Refuse uneven pieces for ranks that a simulator takes as alike."""
        if self.context.layout.alike and len(set(lengths)) > 1:
            self.context.layout.refuse_if_alike("Pieces of different lengths", self.group.ranks)

    def agree_on(self, kind: str, options: str = "", freedom: Freedom = None) -> Participation:
        """Say what all ranks must have in common. `options` is written as in a call."""
        specs = tuple([(array.shape, array.dtype) for array in self.arrays])
        ranks = self.context.layout.size
        self.call = _describe_call(self.group, ranks, kind, options, self.structure, specs, freedom)
        self.dtypes = [dtype for _, dtype in specs]
        return self

    def will_send(self, outgoing: Routes, pairs: Sequence[tuple[int, int]] | None = None) -> None:
        """Tell the meter what this rank sends to each other, where those amounts differ."""
        if self.meter is not None:
            ranks, self._pairs = self.group.ranks, pairs
            self._traffic = {ranks[to]: sum(a.nbytes for a in own) for to, own in outgoing.items()}

    def perform(self, exchange: Exchange, finish: Callable[[Any], Any] | None = None) -> Any:
        """Run the collective, and return `finish` of what `exchange` gives, or a request for it.

        `exchange` may run on a lane. By default it gives the arrays of the result, or None.
        """
        context, call, finish = self.context, self.call, finish or self._result
        waits, lane = context.waits, context.lanes.get(self.group.key)
        waits.check_cancelled()
        visit = self._begin_visit()
        if self._waits_for_result and not (lane and lane.is_busy()):
            waits.enter((call, visit.turn))
            try:
                visit.outcome = self._meet(visit, exchange, context.recipes, waits)
            finally:
                waits.leave()
            if visit.is_cancelled:
                raise report_cancelled(context, call.kind, waits.line())
            return self._depart(visit, finish)
        visit.call, visit.line = call, waits.line()
        request = Request(context, visit, call.kind, lambda: self._depart(visit, finish))
        if waits.cancels.void and waits.cancels.is_void((self.group.key, visit.turn), waits.mail):
            waits.untaken.pop(visit, None)
            visit.cancel()
        work = functools.partial(self._meet, visit, exchange, None)
        context.submit(self.group.key, visit, work)
        return request.result() if self._waits_for_result else request

    def refuse(self, error: InvalidArgumentError) -> NoReturn:
        """Raise `error`, unless the ranks disagree, which would be the better explanation."""
        self._waits_for_result = True
        self.perform(self.only_meet)
        raise error

    def only_meet(self, seat: Seat) -> None:
        self.transport.conclude(seat, None)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        if self.is_abstract:
            return meta_array(shape, dtype)
        return (self.context.component if is_card_to_card(self.context) else np).empty(shape, dtype)

    def route(
        self, seat: Seat, outgoing: Routes, plan: Plan, note: Any, combine: Combine = identity
    ) -> None:
        if self.is_abstract:
            plan(self.transport.conclude(seat, note, combine))
            return
        if self.call.has_text:
            outgoing = {to: list(map(_cast, sent, self.dtypes)) for to, sent in outgoing.items()}
        if self.context.component.is_host or is_card_to_card(self.context):
            self.transport.route(seat, outgoing, plan, note, combine)
        else:
            route = functools.partial(self.transport.route, seat, note=note, combine=combine)
            route_through_host(self.context.component, route, outgoing, plan)

    def _begin_visit(self) -> Visit:
        waits, key = self.context.waits, self.group.key
        if self.context.abstains:
            abstain(self.context, self.group)
        turn = waits.entered[key] - 1 if waits.reenters else waits.count_entry(self.call)
        visit, waits.reenters = Visit(self.call, turn), False
        if self.meter is not None:
            visit.time = self.meter.pause()
            pickled = max(self._traffic.values()) if self._traffic else 0
            visit.nbytes = sum(array.nbytes for array in self.arrays) if self.arrays else pickled
            visit.is_abstract = self.is_abstract
            visit.traffic, visit.pairs = self._traffic, self._pairs
        return visit

    def _meet(
        self, visit: Visit, exchange: Exchange, recipes: list[Recipe] | None, waiter: Waiter
    ) -> Any:
        seat = Seat(waiter, self.call, self.position, recipes)
        try:
            if waiter.cancels.void:
                waiter.check_not_void()
            if self.meter is not None:
                self.is_abstract = self.meter.meet(self.transport, seat, visit)
            if self.call.has_text or self.call.has_opaque_keys:
                self._match_up(seat)
            try:
                return exchange(seat)
            except Exception:
                # A member that has left a cancelled call may have changed the input that we read.
                if not waiter.cancelled:
                    self.transport.poll(self.context.waits)
                    waiter.check_not_void()
                raise
        except Voided as voided:
            visit.cancel()  # First, since a notice looks for it among the untaken.
            self.context.waits.untaken.pop(visit, None)
            self.context.jobs.discard(visit)
            pass_over(self.context, waiter, voided)
            return None
        except BaseException as error:
            waiter.fail(error)  # The other ranks are left in mid-exchange.
            raise

    def _depart(self, visit: Visit, finish: Callable[[Any], Any]) -> Any:
        if self.meter is not None:
            self.meter.depart(self.call, visit)
        return finish(visit.outcome)

    def _result(self, arrays: list[Array] | None) -> Any:
        if arrays is None:
            return None
        return nest_of(arrays, self.structure, self.is_abstract, self.context.component, self.meter)

    def _match_up(self, seat: Seat) -> None:
        """Settle what a digest cannot: how long strings are, and whether keys are really equal."""
        keys = nests.opaque_keys(self.structure) if self.call.has_opaque_keys else []
        self.dtypes, agree = self.transport.conclude(seat, (self.dtypes, keys), _common)
        if not agree:
            raise CollectiveMismatchError(
                f"{self.call.kind} needs the same nest on every rank, but keys that print as "
                f"{shorten(repr(keys))} are not equal on all."
            )


def share_quietly(
    context: StepContext,
    note: Any,
    group: GroupSpec = None,
    kind: str = "barrier",
    combine: Combine = identity,
) -> Any:
    """Gather every member's `note`, or what `combine` makes of those, which ranks may share.

    This is for the library's own use, so `testing.inject` misses it.
    """
    entry = Participation(context, (), group, counted=False).agree_on(kind)
    return entry.perform(lambda seat: entry.transport.conclude(seat, note, combine), identity)


def common_axis(axes: list[int], given: int) -> int:
    """How to write an axis so that -1 and 1 agree, where they are the same one."""
    return axes[0] if len(set(axes)) == 1 else given


def _common(notes: Sequence[tuple[list[Any], list[Any]]]) -> tuple[list[Any], bool]:
    dtypes, keys = zip(*notes, strict=True)
    widest = [max(own, key=operator.attrgetter("itemsize")) for own in zip(*dtypes, strict=True)]
    return widest, all(own == keys[0] for own in keys)


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    return array.astype(dtype, copy=False)


@functools.lru_cache(maxsize=512)
def _describe_call(
    group: Group,
    device_size: int,
    kind: str,
    options: str,
    structure: nests.Structure,
    specs: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...],
    freedom: Freedom,
) -> Call:
    outline = nests.outline(structure)
    paths = nests.paths(structure)
    if len(set(paths)) < len(paths):
        twice = collections.Counter(paths).most_common(1)[0][0]
        raise InvalidArgumentError(
            f"{kind} cannot tell which leaves go together, because two keys print alike, at "
            f"{shorten(twice)}. Use text or numbers as keys, or give these a repr of their own."
        )
    # Strings of any length go together.
    dtypes = tuple(dtype.kind if dtype.kind in "SU" else str(dtype) for _, dtype in specs)
    value = [outline, dtypes, *(_fixed_lengths(shape, freedom) for shape, _ in specs)]
    agreed = digest((group.key, kind, options, None if freedom == "everything" else value))
    shown = [shorten(options, 80)] if options else []
    if group.ranks != tuple(range(device_size)):
        shown.append(f"group={shorten(str(list(group.ranks)), 40)}")
    texts = [f"{dtype}{list(shape)}" for shape, dtype in specs]
    leaves = dict(zip(paths, texts, strict=True))
    advice = f"{kind} {_ADVICE.get(kind, 'must be called alike on every rank')}."
    has_text = freedom != "everything" and not {"S", "U"}.isdisjoint(dtypes)
    unsettled = has_text, freedom != "everything" and bool(nests.opaque_keys(structure))
    return Call(group, agreed, kind, outline, leaves, dtypes, ", ".join(shown), advice, *unsettled)


def _fixed_lengths(shape: Shape, freedom: Freedom) -> list[int | None]:
    return [
        None if freedom in ("lengths", axis, axis - len(shape)) else length
        for axis, length in enumerate(shape)
    ]
