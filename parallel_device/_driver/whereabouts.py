"""Telling the user where the ranks are."""

import textwrap
from collections.abc import Mapping

from parallel_device._backends.interface import Backend
from parallel_device._base.text import add_note, name_ranks
from parallel_device._rank.layout import Layout
from parallel_device._rank.sightings import Sighting
from parallel_device.errors import DeadlineExceededError

# The errors that say where the ranks were, since the user was waiting for those.
IMPATIENCE = KeyboardInterrupt, DeadlineExceededError
# How long a worker has to answer: when asked, and when an error is on its way to the user.
PATIENCE_SECONDS, HURRIED_SECONDS = 2.0, 0.2
_MOST_GROUPS = 8


def sightings(backend: Backend, layout: Layout, patience: float) -> dict[int, Sighting]:
    """See where each rank is. Any thread may call, and it needs no turn."""
    seen = backend.look(patience).result(layout.running)
    return {rank: seen[stand_in] for rank, stand_in in enumerate(layout.stand_ins)}


def grouped(seen: Mapping[int, Sighting], most: int | None = None) -> str:
    """List each distinct place once, the rarest first, since one of those usually holds up all."""
    alike: dict[Sighting, list[int]] = {}
    for rank, own in sorted(seen.items()):
        alike.setdefault(Sighting(own.state, own.stacks), []).append(rank)
    groups = sorted(alike.items(), key=lambda group: len(group[1]))
    texts = [
        f"{name_ranks(ranks)}:\n{textwrap.indent(own.text(), '  ', _is_heading)}"
        for own, ranks in groups[:most]
    ]
    if rest := [rank for _, ranks in groups[len(texts) :] for rank in ranks]:
        texts.append(f"Elsewhere: {name_ranks(rest)}.")
    return "\n".join(texts)


def note_whereabouts(error: BaseException, seen: Mapping[int, Sighting]) -> None:
    if seen:
        add_note(error, f"Where the ranks were:\n{grouped(seen, _MOST_GROUPS)}")


def _is_heading(line: str) -> bool:
    return not line.startswith(" ")
