"""Checking that ranks which should hold the same block do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape, content_hash, has_data
from parallel_device._rank.context import current
from parallel_device._rank.layout import GroupSpec
from parallel_device.collectives._entry import share_quietly
from parallel_device.errors import InvalidArgumentError


def fingerprint(block: Any) -> tuple[Shape, str | None]:
    return block.shape, content_hash(np.asarray(block)) if has_data(block) else None


def check_copies(block: Array, group: GroupSpec, what: str) -> None:
    """Inside a step: raise unless all ranks of `group` hold the same `block`."""
    if ranks := ranks_that_differ(fingerprint(block), group):
        raise InvalidArgumentError(
            f"{what} is declared replicated, but differs between {ranks}. "
            f"Reduce it with a collective, or give a spec that splits it."
        )


def ranks_that_differ(value: Any, group: GroupSpec) -> str:
    """Name two members whose `value` is not the same, or give "" if all agree."""
    context = current("A check of copies")
    return str(share_quietly(context, (context.rank, value), group, combine=_first_difference))


def _first_difference(notes: Sequence[tuple[int, Any]]) -> str:
    first, usual = notes[0]
    return next((f"rank {first} and rank {rank}" for rank, own in notes if own != usual), "")
