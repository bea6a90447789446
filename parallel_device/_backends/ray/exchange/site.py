"""Where a rank's process lies among the others, and how it reaches them through Ray.

Nothing here imports Ray, so a child process of a worker can have wires of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Done = Callable[[str | None], None]  # Hears that a record was delivered, or why it was not.
# Takes a rank, and calls that one's inbox for the epoch with the record.
Send = Callable[[int, int, tuple[Any, ...], Done], None]


class Site(NamedTuple):
    rank: int
    nodes: Sequence[str]  # Each rank's.
    host: str | None  # The address to listen on, if nodes may connect directly.
    send: Send
    inboxes: dict[int, Callable[..., None]]  # By the epoch of the wires that they serve.

    def deliver(self, epoch: int, *record: Any) -> None:
        """Hand a record to its wire, from any thread. One for earlier wires is dropped."""
        if (inbox := self.inboxes.get(epoch)) is not None:
            inbox(*record)
