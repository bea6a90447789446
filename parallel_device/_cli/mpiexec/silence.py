"""Saying once where the ranks are, when they only poll or wait, and nothing passes between them.

That proves no deadlock, since a rank may do anything after its next poll. So the job goes on.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping

from parallel_device._base.background import Background, Bell
from parallel_device._cli.looking import say
from parallel_device._driver.engine import Engine
from parallel_device._driver.whereabouts import grouped
from parallel_device._rank.sightings import IDLE, Sighting

SILENT_SECONDS = 60.0
_LOOKS = 6  # In that time.

_Seen = Mapping[int, Sighting]


@contextlib.contextmanager
def watching_for_silence(engine: Engine) -> Iterator[None]:
    bell, is_over = Bell(), False

    def watch() -> None:
        looks: collections.deque[_Seen] = collections.deque(maxlen=_LOOKS + 1)
        while len(looks) <= _LOOKS or not is_silent(looks[0], looks[_LOOKS // 2], looks[-1]):
            bell.sleep(SILENT_SECONDS / _LOOKS)
            if is_over:
                return
            looks.append(engine.sightings())
        say(
            f"Warning: for {SILENT_SECONDS:g} s the ranks have polled or waited, and none has sent "
            f"a message. The job goes on, but may be stuck.\n{grouped(looks[-1])}"
        )

    Background("parallel-device silence", watch).start()
    try:
        yield
    finally:
        is_over = True
        bell.ring()


def is_silent(first: _Seen, middle: _Seen, last: _Seen) -> bool:
    """Whether every rank that has not finished only polled or waited between those looks."""
    busy = [rank for rank in last if not first[rank] == last[rank] == IDLE]
    return bool(busy) and all(_is_held_up(first[r], middle[r], last[r]) for r in busy)


def _is_held_up(first: Sighting, middle: Sighting, last: Sighting) -> bool:
    polls = first.vain_polls < middle.vain_polls < last.vain_polls
    return first.exchanges == last.exchanges and (polls or (first.is_waiting and last.is_waiting))
