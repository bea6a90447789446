"""One rank's links, whose bandwidth all its transfers share.

Only the rank's own thread books them, in the order of its program, so runs repeat. A transfer gets
whatever time those that were booked before it have left.
"""

import bisect
import operator

from parallel_device._simulator.network import Load

_end_of = operator.itemgetter(1)


class Links:
    def __init__(self) -> None:
        self._busy: list[list[tuple[float, float]]] = [[], [], [], []]  # For each port, in order.

    def book(self, start: float, load: Load) -> float:
        """Reserve the ports for a transfer, and return how much later sharing makes it end."""
        ends = [(n, n + _book(own, start, n)) for own, n in zip(self._busy, load, strict=True) if n]
        return max(map(_end_of, ends)) - max(ends)[0] if ends else 0


def _book(busy: list[tuple[float, float]], start: float, seconds: float) -> float:
    first = last = bisect.bisect(busy, start, key=_end_of)
    begin, delay = start, 0.0
    while last < len(busy) and busy[last][0] < start + seconds + delay:
        delay += busy[last][1] - max(busy[last][0], start)
        begin, last = min(begin, busy[last][0]), last + 1
    busy[first:last] = [(begin, start + seconds + delay)]
    return delay
