"""What the driver can tell from the pending nodes, before any of them is planned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._sharding.fusion.buffers import Buffer, BufferView
from parallel_device._sharding.fusion.nodes import Kind, Node

_CHEAP_DEPTH = 2
_MOST_COMPARED = 24


def postponed(nodes: Sequence[Node], operand: Buffer) -> set[Buffer]:
    """What need not be stored when the last node reduces `operand` to a scalar.

    The user's expression is unfinished, so its temporaries still look alive. The operand and
    whatever is cheap stay pending, which costs at most one more computation of each.
    """
    waiting: set[Buffer] = set()
    read: set[Buffer] = set()
    overwritten: set[Buffer] = set()
    for node in reversed(nodes):
        target, sources = node.target, node.sources
        is_cheap = target is operand or target.depth <= _CHEAP_DEPTH
        if node.op.kind is Kind.WRITE:
            overwritten.add(sources[-1])
        elif (
            node.op.kind is Kind.MAP
            and (is_cheap if target.claims else target in read)
            and not target.is_recomputed
            and overwritten.isdisjoint([target, *sources])
        ):
            waiting.add(target)
            read.update(sources)
    return waiting


def are_alike(nodes: Sequence[Node], a: BufferView, b: BufferView) -> bool:
    """Whether the last few nodes make both in the same way."""
    makers = {node.target: node for node in nodes[-_MOST_COMPARED:]}
    return a.view == b.view and _are_alike(makers, a.buffer, b.buffer)


def _are_alike(makers: dict[Buffer, Node], a: Any, b: Any) -> bool:
    if type(a) is not Buffer or type(b) is not Buffer:
        return (
            type(a) is type(b) and np.isscalar(a) and np.array(a).tobytes() == np.array(b).tobytes()
        )
    if a is b or (one := makers.get(a)) is None or (other := makers.get(b)) is None:
        return a is b
    pairs = zip(one.operands, other.operands, strict=False)
    return one.op is other.op and all(_are_alike(makers, *pair) for pair in pairs)
