"""What another thread can see of a rank. It only reads, so the step goes on as it would have."""

from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from parallel_device._base.stacks import Stack, stack_at
from parallel_device._rank.waits import Waits

Frames = Mapping[int, FrameType]  # Each thread's innermost, by its id.


class Sighting(NamedTuple):
    state: str = ""  # A sentence, where stacks are lacking or would mislead.
    stacks: tuple[Stack, ...] = ()  # The rank's own thread comes first.
    exchanges: int = 0  # Its messages and collectives in this step.
    vain_polls: int = 0
    is_waiting: bool = False

    def text(self) -> str:
        threads = "In another of its threads:\n".join(stack.text() for stack in self.stacks)
        return f"{self.state}\n{threads}".strip("\n")


IDLE = Sighting("It is in no step, or has finished its part.")


def unanswered(seconds: float) -> Sighting:
    return Sighting(
        f"It gave no answer in {seconds:g} s. Native code may be holding its GIL, or its process "
        f"may be stopped or out of reach."
    )


def dead(cause: str) -> Sighting:
    return Sighting(f"It is dead: {cause}")


def sight(waits: Waits, thread: int, frames: Frames) -> Sighting:
    """Look at a rank whose step is under way on that thread."""
    members = {thread: waits} | (waits.crew.members() if waits.crew else {})
    stacks = (stack_at(frames[member]) for member in members if member in frames)
    sent = (own.count for own in waits.sent.copy().values())
    return Sighting(
        stacks=tuple(dict.fromkeys(stack for stack in stacks if stack.lines)),
        exchanges=sum(waits.entered.copy().values()) + sum(sent),
        vain_polls=waits.mail.vain_polls,
        is_waiting=any(own and own.blocked_on() for own in members.values()),
    )
