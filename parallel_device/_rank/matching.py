"""Queues in which a receive finds its message, or a message its receive, without a search."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from parallel_device._rank.news import ANY, Channel, Pattern, Wildcard

T = TypeVar("T")

# A source, a tag and a space. All that fits a pattern is filed under the pattern's key.
Key = tuple[int | Wildcard, int | str | Wildcard, int]
Wildcards = tuple[bool, bool]  # Whether a key takes any source, and any tag.


def key_of(pattern: Pattern) -> tuple[Key, Wildcards]:
    sources, tag, space, _ = pattern
    source = next(iter(sources)) if len(sources) == 1 else ANY
    return (source, tag, space), (source is ANY, tag is ANY)


def key_for(channel: Channel, wildcards: Wildcards) -> Key:
    source, _, tag, space = channel
    return ANY if wildcards[0] else source, ANY if wildcards[1] else tag, space


class Queues(Generic[T]):
    """A queue for each key, oldest first. An empty one is forgotten."""

    def __init__(self) -> None:
        self._queues: dict[Key, OrderedDict[T, None]] = {}

    def __getitem__(self, key: Key) -> Iterable[T]:
        return self._queues.get(key, ())

    def add(self, key: Key, item: T) -> None:
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = OrderedDict()
        queue[item] = None

    def remove(self, key: Key, item: T) -> None:
        del (queue := self._queues[key])[item]
        if not queue:
            del self._queues[key]
