"""Indexes in which a receive finds its message, or a message its receive, however many wait."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from parallel_device._rank.news import ANY, Channel, Pattern, Wildcard

T = TypeVar("T")

# A source, a tag and a space. All that fits a pattern is filed under the pattern's key.
_Key = tuple[int | Wildcard, int | str | Wildcard, int]
_Wildcards = tuple[bool, bool]  # Whether a key takes any source, and any tag.


class PatternIndex(Generic[T]):
    """Receives, by their patterns."""

    def __init__(self) -> None:
        self._queues, self._wildcards = _Queues[T](), set[_Wildcards]()
        self._filed: dict[T, tuple[int, Pattern]] = {}
        self._count = 0

    def add(self, item: T, pattern: Pattern) -> None:
        key, wildcards = _key_of(pattern)
        self._queues.add(key, item)
        self._wildcards.add(wildcards)
        self._filed[item], self._count = (self._count, pattern), self._count + 1

    def remove(self, item: T) -> None:
        self._queues.remove(_key_of(self._filed.pop(item)[1])[0], item)

    def oldest_for(self, channel: Channel) -> T | None:
        firsts = []
        for wildcards in self._wildcards:
            for item in self._queues[_key_for(channel, wildcards)]:
                # Groups that share a space may have different members.
                if self._filed[item][1].fits(channel):
                    firsts.append(item)
                    break
        return min(firsts, key=lambda item: self._filed[item][0], default=None)


class ChannelIndex(Generic[T]):
    """Messages, by their channels. They are filed only in the ways that have been asked for."""

    def __init__(self) -> None:
        self._queues, self._wildcards = _Queues[T](), set[_Wildcards]()
        self._filed: dict[T, Channel] = {}

    def add(self, item: T, channel: Channel) -> None:
        self._filed[item] = channel
        for wildcards in self._wildcards:
            self._queues.add(_key_for(channel, wildcards), item)

    def remove(self, item: T) -> None:
        channel = self._filed.pop(item)
        for wildcards in self._wildcards:
            self._queues.remove(_key_for(channel, wildcards), item)

    def candidates_for(self, pattern: Pattern) -> Iterable[T]:
        """The messages that may fit, oldest first. Some may be from the wrong sender."""
        key, wildcards = _key_of(pattern)
        if wildcards not in self._wildcards:
            self._wildcards.add(wildcards)
            for item, channel in self._filed.items():
                self._queues.add(_key_for(channel, wildcards), item)
        return self._queues[key]


class _Queues(Generic[T]):
    """A queue for each key, oldest first. An empty one is forgotten."""

    def __init__(self) -> None:
        self._queues: dict[_Key, OrderedDict[T, None]] = {}

    def __getitem__(self, key: _Key) -> Iterable[T]:
        return self._queues.get(key, ())

    def add(self, key: _Key, item: T) -> None:
        self._queues.setdefault(key, OrderedDict())[item] = None

    def remove(self, key: _Key, item: T) -> None:
        del (queue := self._queues[key])[item]
        if not queue:
            del self._queues[key]


def _key_of(pattern: Pattern) -> tuple[_Key, _Wildcards]:
    sources, tag, space, _ = pattern
    source = next(iter(sources)) if len(sources) == 1 else ANY
    return (source, tag, space), (source is ANY, tag is ANY)


def _key_for(channel: Channel, wildcards: _Wildcards) -> _Key:
    source, _, tag, space = channel
    return ANY if wildcards[0] else source, ANY if wildcards[1] else tag, space
