"""On a simulator, what comes first in virtual time happens first, so runs are repeatable."""

import math
import operator
from collections.abc import Callable, Sequence

from parallel_device._backends.threads.arbiter import Arbiter, Option, Watched
from parallel_device._rank.mail import Message
from parallel_device._rank.waits import Event
from parallel_device._simulator.meter import virtual_meter

# A rank that has polled so often, with no work or wait in between, is taken to be waiting.
_MOST_IDLE_POLLS = 100


class EarliestFirst(Arbiter):
    def __init__(self) -> None:
        super().__init__()
        self._idle_polls: dict[Watched, tuple[float, int]] = {}  # The clock, and how many at it.

    def pick(self, options: Sequence[Option]) -> Option:
        """Choose the earliest. In a tie, matches come before polls, and mere waits take turns."""
        timely = [option for option in options if option.time < math.inf]
        return min(timely, key=lambda o: (o.time, o.source < 0, o[1:3])) if timely else options[0]

    def choose(
        self, thread: Watched, find: Callable[[], Sequence[Event]], is_poll: bool
    ) -> Event | None:
        meter = virtual_meter()
        now = meter.clock if meter else 0.0
        polled_at, polls = self._idle_polls.get(thread, (now, 0))
        polls = polls + 1 if polled_at == now and is_poll else 1
        if is_poll and polls <= _MOST_IDLE_POLLS:
            thread.pause(lambda: now)
            found = [event for event in find() if event.time <= now]
        else:
            thread.pause(lambda: max(now, min(map(_time, find()), default=math.inf)))
            found = list(find())
        self._idle_polls[thread] = now, polls
        return min(found, key=_order, default=None)


_time = operator.attrgetter("time")


def _order(event: Event) -> tuple[float, int]:
    return event.time, event.channel.source if isinstance(event, Message) else 0
