"""The pairs of a `permute`, checked and indexed once however many ranks use them."""

import functools
import itertools
from typing import Any

from parallel_device._base import nests
from parallel_device._base.checks import at_most, integer
from parallel_device._base.text import shorten
from parallel_device._rank.layout import MAX_RANKS
from parallel_device.errors import InvalidArgumentError


class Pairs(nests.Sealed):
    def __init__(self, listed: tuple[tuple[Any, Any], ...]) -> None:
        pairs = sorted((integer(s, "A source"), integer(d, "A destination")) for s, d in listed)
        super().__init__(pairs)
        self.source_of = {to: source for source, to in pairs}
        if len(self.source_of) < len(pairs):
            raise InvalidArgumentError(f"pairs names a destination twice: {shorten(str(pairs))}.")
        self.destinations_of: dict[int, list[int]] = {}
        for source, to in pairs:
            self.destinations_of.setdefault(source, []).append(to)
        positions = [*self.source_of, *self.destinations_of]
        self.extremes = (min(positions), max(positions)) if pairs else ()
        self.as_option = f"pairs={pairs}"


_known_pairs = functools.lru_cache(maxsize=32)(Pairs)


def check_pairs(pairs: Any) -> Pairs:
    if isinstance(pairs, Pairs):
        return pairs
    try:
        # Past as many as a device can have ranks, some destination is wrong.
        listed = tuple([(source, to) for source, to in at_most(pairs, MAX_RANKS)])
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"pairs must hold (source, destination) pairs, but got {shorten(repr(pairs))}."
        ) from error
    is_plain = set(map(type, itertools.chain.from_iterable(listed))) == {int}
    return _known_pairs(listed) if is_plain else Pairs(listed)
