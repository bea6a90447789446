"""What every wire does. None of it blocks, and only one thread uses a wire at a time."""

import collections
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from parallel_device._backends.ray.exchange.peer_memory import PeerMemory
from parallel_device._base.arrays import Array

# A record: whom it is for, a number to check it by, and its body.
Record = tuple[int, int, memoryview]
Head = bytes | memoryview
HEADER = struct.Struct("<3Q")  # Those numbers, and the body's length.


class Wire(ABC):
    capacity: int  # The most bytes in a body.
    memory: PeerMemory | None = None  # Set if each end can read the other's.
    fault: str | None = None  # Why it has stopped working.

    def __init__(self) -> None:
        # Records for which there is no room yet. Their blocks are borrowed.
        self.backlog: collections.deque[tuple[int, int, Head, Sequence[Array]]]
        self.backlog = collections.deque()
        # Whether something was put that the other end must deal with, whatever its rank is doing.
        self.is_urgent = False

    def put(self, key: int, check: int, head: Head, blocks: Sequence[Array] = ()) -> None:
        """Send or queue a record of `head` and then `blocks`. If both, `head` must be padded."""
        if self.backlog or not self._write(key, check, head, blocks):
            self.backlog.append((key, check, head, blocks))
            self.is_urgent = True

    def push(self) -> bool:
        """Write what there is room for of the backlog. Returns whether any record left it."""
        has_moved = False
        while self.backlog and self._write(*self.backlog[0]):
            self.backlog.popleft()
            self.is_urgent = has_moved = True
        return has_moved

    @abstractmethod
    def pull(self) -> Record | None:
        """The next record, if it has come. Its body is valid until the next call."""

    @abstractmethod
    def _write(self, key: int, check: int, head: Head, blocks: Sequence[Array]) -> bool:
        """Try to write a record. If this returns False, it is called with the same one again."""

    def nudge(self) -> None:
        """Make the other end look at the wire, if it would not by itself."""

    def is_flushed(self) -> bool:
        """Whether the other end will get all that was put, or else learn of a fault."""
        return not self.backlog

    def close(self) -> None:
        pass


def frame_capacity(budget: int, peers: int, smallest: int, largest: int) -> int:
    """Divide a rank's `budget` of bytes among its wires, in multiples of `smallest`."""
    return min(max(budget // peers // smallest * smallest, smallest), largest)
