"""Messages between two ranks, and the barrier. These work only inside a step."""

import functools
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.checks import integer
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.layout import Group, GroupSpec, Layout
from parallel_device._rank.mail import Message, Receive, Unfinished
from parallel_device._rank.news import ANY, Channel, Pattern, Wildcard
from parallel_device.collectives._dispatch import intercepted
from parallel_device.collectives._entry import Participation
from parallel_device.collectives._requests import (
    Request,
    allow_recall,
    await_one,
    finished,
    first_of,
    poll,
)
from parallel_device.collectives._values import member, nest_of, plain_arrays

Tag = int | str


class Status(NamedTuple):
    """Where a message comes from, as a position in the group; its tag; and the size of its data."""

    source: int
    tag: Tag
    nbytes: int


@intercepted
def send(
    x: Any,
    to: int,
    *,
    tag: Tag = 0,
    synchronous: bool = False,
    group: GroupSpec = None,
    wait: bool = True,
) -> Any:
    """Send a copy of `x`, which must be received before the step ends.

    It waits for that only if it is `synchronous`.
    """
    context = current("send")
    if context.on_point:
        context.on_point()
    channel = channel_to(context, to, tag, group)
    arrays, structure, is_abstract = plain_arrays(x, context.component, context.meter)
    nbytes = arrays[0].nbytes if len(arrays) == 1 else sum(array.nbytes for array in arrays)
    message = Message(channel, structure, arrays, nbytes)
    message.is_abstract = is_abstract
    return post(context, message, synchronous, wait)


def recv(
    source: int | Wildcard,
    *,
    tag: Tag | Wildcard = 0,
    status: bool = False,
    group: GroupSpec = None,
    wait: bool = True,
) -> Any:
    """Wait for the oldest message from `source` with this `tag`, either of which may be `ANY`.

    Returns its value or, with `status`, the pair of that and its `Status`.
    """
    return receive_into(current("recv"), None, source, tag, status, group, wait)


def receive_into(
    context: StepContext,
    into: Array | None,
    source: int | Wildcard,
    tag: Tag | Wildcard,
    status: bool,
    group: GroupSpec,
    wait: bool,
) -> Any:
    """As `recv`. A message of bytes may land in `into`, and the value is then a view of that."""
    if context.on_point:
        context.on_point()
    members, pattern = _pattern(context, source, tag, group)
    receive = Receive(pattern)
    receive.into = into
    if context.meter is not None:
        receive.time = context.meter.pause()
    if not wait:
        context.waits.check_cancelled()
        receive.line = context.waits.line()
        finish = functools.partial(_open, context, receive, members if status else None)
        request = Request(context, receive, "recv", finish)
        context.waits.mail.post(receive, pattern)
        return request
    context.waits.mail.post(receive, pattern)
    await_one(context, receive, pattern.only and pattern.only.source)
    return _open(context, receive, members if status else None)


def probe(
    source: int | Wildcard, *, tag: Tag | Wildcard = 0, block: bool = True, group: GroupSpec = None
) -> Status | None:
    """The status of the message that `recv` would take. If there is none: wait, or give None."""
    context = current("probe")
    members, pattern = _pattern(context, source, tag, group)
    find = functools.partial(context.waits.mail.on_offer, pattern)
    message = (
        first_of(context, "probe", [Unfinished(pattern)], find) if block else poll(context, find)
    )
    return None if message is None else _status(message, members)


def barrier(*, group: GroupSpec = None, wait: bool = True) -> Any:
    """Return once every rank of the group has called this."""
    entry = Participation(current("barrier"), (), group, wait).agree_on("barrier")
    return entry.perform(entry.only_meet)


def channel_to(context: StepContext, to: Any, tag: Any, group: GroupSpec) -> Channel:
    try:
        return _make_channel(context.layout, context.rank, to, tag, group)
    except TypeError:  # Something cannot be hashed.
        return _make_channel.__wrapped__(context.layout, context.rank, to, tag, group)


def post(
    context: StepContext,
    message: Message,
    synchronous: bool,
    wait: bool,
    is_request_optional: bool = False,
) -> Request | None:
    """Send a message. If a request is optional, only a send that has yet to finish has one."""
    waits, channel, receipt = context.waits, message.channel, None
    if waits.cancelled:
        waits.check_cancelled()
    if context.meter is not None:
        context.meter.send(message)
    if synchronous:
        message.on_receipt = functools.partial(waits.finish, receipt := Unfinished(channel))
    with waits.sending:
        try:
            loan = context.transport.post(waits, message, wait)
        except BaseException as error:
            waits.fail(error)  # It may be half way there.
            raise
        # The message is on its way before we look for the line, which takes a while.
        turn = waits.sent[channel.to].add(channel, line := waits.line())
    if context.on_point:
        waits.sleeper.give_way()
    if (pending := receipt or loan) is None:
        if wait or is_request_optional:
            return None
        return allow_recall(finished(context, "send", None, line), channel.to, turn)
    pending.turn, pending.line = turn, line
    request = Request(context, pending, "send", lambda: _meter_receipt(context, receipt))
    return request.result() if wait else allow_recall(request, channel.to, turn)


def _meter_receipt(context: StepContext, receipt: Unfinished | None) -> None:
    if receipt is not None and context.meter is not None:
        context.meter.waited("send", receipt.time)


def _open(context: StepContext, receive: Receive, members: Group | None) -> Any:
    message, meter, structure = receive.message, context.meter, receive.message.structure
    if meter is not None:
        meter.receive(message)
    if structure is None:
        value = context.transport.loads(message.arrays[0])
    else:
        if isinstance(structure, bytes):
            structure = context.transport.loads(np.frombuffer(structure, np.uint8))
        value = nest_of(message.arrays, structure, message.is_abstract, context.component, meter)
    return value if members is None else (value, _status(message, members))


def _status(message: Message, members: Group) -> Status:
    return Status(members.ranks.index(message.channel.source), message.channel.tag, message.nbytes)


def _pattern(context: StepContext, source: Any, tag: Any, group: Any) -> tuple[Group, Pattern]:
    try:
        return _make_pattern(context.layout, context.rank, source, tag, group)
    except TypeError:
        return _make_pattern.__wrapped__(context.layout, context.rank, source, tag, group)


@functools.lru_cache(maxsize=4096, typed=True)
def _make_channel(layout: Layout, rank: int, to: Any, tag: Any, group: Any) -> Channel:
    members = layout.locate(rank, group)[0]
    layout.refuse_if_alike("A message", members.ranks)
    return Channel(rank, members.ranks[member(members, to, "to")], _check_tag(tag), members.space)


@functools.lru_cache(maxsize=4096, typed=True)
def _make_pattern(
    layout: Layout, rank: int, source: Any, tag: Any, group: Any
) -> tuple[Group, Pattern]:
    members, tag = layout.locate(rank, group)[0], ANY if tag is ANY else _check_tag(tag)
    layout.refuse_if_alike("A message", members.ranks)
    if source is ANY:
        return members, Pattern(_as_set(members), tag, members.space, None)
    sender = members.ranks[member(members, source, "source")]
    only = None if tag is ANY else Channel(sender, rank, tag, members.space)
    return members, Pattern(frozenset([sender]), tag, members.space, only)


@functools.lru_cache(maxsize=256)
def _as_set(members: Group) -> frozenset[int]:
    return frozenset(members.ranks)


def _check_tag(tag: Any) -> Tag:
    return str(tag) if isinstance(tag, str) else integer(tag, "tag")
