"""Derivatives in a step on an accelerator. autograd calls NumPy, so it gets adapters for blocks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from autograd.core import JVPNode, VJPNode
from autograd.extend import VSpace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace, ComplexArrayVSpace

from parallel_device._base.running import running
from parallel_device._rank.adapter import Adapter, adapted, bare
from parallel_device._rank.commands import identity


def is_on_card() -> bool:
    return running.context is not None and not running.context.component.is_host


def to_card(leaf: Any) -> Any:
    """Wrap any array as an adapter of this rank's card. Other values pass."""
    return adapted(running.context.component, leaf)


@contextlib.contextmanager
def adapting() -> Iterator[Callable[[Any], Any]]:
    """Make collectives and variables give adapters. Yields what converts one for the caller."""
    if not is_on_card():
        yield identity
        return
    holdings = running.context.holdings
    before, holdings.wants_bare_blocks = holdings.wants_bare_blocks, False
    try:
        yield bare if before else identity
    finally:
        holdings.wants_bare_blocks = before


class CardVJPNode(VJPNode):  # type: ignore[misc]
    """A node whose rule sees only adapters, though an operand or a rule's result may be none."""

    vjp: Callable[[Any], Any]

    def __init__(self, value: Any, fun: Any, args: Any, *rest: Any) -> None:
        super().__init__(value, fun, _adapt_blocks(args), *rest)
        rule = self.vjp
        self.vjp = lambda g: list(map(to_card, rule(g)))


class CardJVPNode(JVPNode):  # type: ignore[misc]
    def __init__(self, value: Any, fun: Any, args: Any, *rest: Any) -> None:
        super().__init__(value, fun, _adapt_blocks(args), *rest)


def _adapt_blocks(args: Any) -> tuple[Any, ...]:
    return tuple(x if isinstance(x, np.ndarray) else to_card(x) for x in args)


class _CardSpace(ArrayVSpace):  # type: ignore[misc]
    def __init__(self, value: Adapter) -> None:
        self.shape, self.dtype, self._card = value.shape, value.dtype, value.card

    def zeros(self) -> Any:
        zeros = self._card.empty(self.shape, self.dtype)
        zeros[...] = 0
        return zeros

    def ones(self) -> Any:
        return adapted(self._card, super().ones())


class _ComplexCardSpace(_CardSpace, ComplexArrayVSpace):  # type: ignore[misc]
    pass


ArrayBox.register(Adapter)
VSpace.register(Adapter, lambda x: (_ComplexCardSpace if x.dtype.kind == "c" else _CardSpace)(x))
