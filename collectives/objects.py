"""Collectives and messages for any object that can be pickled. Each rank gets a copy of its own.

They work inside a step, and take `group` and `wait` as the others do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.checks import at_most
from parallel_device._base.text import shorten
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.layout import GroupSpec
from parallel_device._rank.mail import Message
from parallel_device.collectives._bytes import deal
from parallel_device.collectives._entry import Participation
from parallel_device.collectives._messages import Tag, channel_to, post, recv
from parallel_device.errors import InvalidArgumentError

__all__ = ["all_gather", "broadcast", "gather", "recv", "scatter", "send"]


def broadcast(obj: Any, root: int = 0, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Every rank gets the `obj` of the rank at position `root`."""
    entry, root = _enter_with_root("broadcast", root, group, wait)
    everyone = range(entry.size)
    parcels = dict.fromkeys(everyone, _pickle(entry.context, obj)) if entry.position == root else {}
    return _deal(entry, parcels, [root], _only)


def all_gather(obj: Any, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Every rank gets the list of all the ranks' `obj`."""
    entry = Participation(current("objects.all_gather"), (), group, wait).agree_on(
        "objects.all_gather"
    )
    everyone = range(entry.size)
    return _deal(entry, dict.fromkeys(everyone, _pickle(entry.context, obj)), everyone, list)


def gather(obj: Any, root: int = 0, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """The rank at position `root` gets the list of all the ranks' `obj`, and the others None."""
    entry, root = _enter_with_root("gather", root, group, wait)
    sources = range(entry.size if entry.position == root else 0)
    return _deal(entry, {root: _pickle(entry.context, obj)}, sources, lambda objs: objs or None)


def scatter(objs: Any, root: int = 0, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Each rank gets its own item of the root's `objs`. The others may pass None."""
    entry, root = _enter_with_root("scatter", root, group, wait)
    items = []
    if entry.position == root:
        items = list(at_most(objs, entry.size)) if isinstance(objs, Iterable) else []
        if len(items) != entry.size:
            raise InvalidArgumentError(
                f"objects.scatter needs {entry.size} objects on its root, one per rank, "
                f"but got {shorten(repr(objs))}."
            )
    parcels = {to: _pickle(entry.context, item) for to, item in enumerate(items)}
    return _deal(entry, parcels, [root], _only)


def send(
    obj: Any,
    to: int,
    *,
    tag: Tag = 0,
    synchronous: bool = False,
    group: GroupSpec = None,
    wait: bool = True,
) -> Any:
    """As `collectives.send`. The same `recv` takes both kinds of message."""
    context = current("objects.send")
    if context.on_point:
        context.on_point()
    channel, pickled = channel_to(context, to, tag, group), _pickle(context, obj)
    return post(context, Message(channel, None, [pickled], pickled.nbytes), synchronous, wait)


def _enter_with_root(
    name: str, root: Any, group: GroupSpec, wait: bool
) -> tuple[Participation, int]:
    entry = Participation(current(f"objects.{name}"), (), group, wait)
    root = entry.member(root, "root")
    return entry.agree_on(f"objects.{name}", f"root={root}"), root


def _pickle(context: StepContext, obj: Any) -> Array:
    try:
        return np.frombuffer(context.transport.dumps(obj), np.uint8)
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"Cannot send this {type(obj).__name__}, because it cannot be pickled: {error}"
        ) from error


def _deal(
    entry: Participation,
    parcels: Mapping[int, Array],
    sources: Sequence[int],
    finish: Callable[[list[Any]], Any],
) -> Any:
    """Send each member its pickle, and give `finish` of the objects that come from `sources`."""
    loads = entry.transport.loads
    entry.will_send({to: [pickled] for to, pickled in parcels.items()})
    landings = dict.fromkeys(sources)
    return deal(entry, parcels, landings, lambda pickles: finish(list(map(loads, pickles))))


def _only(objs: list[Any]) -> Any:
    return objs[0]
