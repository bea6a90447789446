"""Derivatives in a step on an accelerator. autograd calls NumPy, so it gets adapters for blocks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from autograd.core import JVPNode, VJPNode
from autograd.extend import VSpace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace, ComplexArrayVSpace
from autograd.tracer import notrace_primitives

from parallel_device._base.running import running
from parallel_device._rank.adapter import Adapter, adapted, bare
from parallel_device._rank.commands import identity


def is_on_card() -> bool:
    return running.context is not None and not running.context.component.is_host


def to_card(leaf: Any) -> Any:
    """Any array as an adapter. Other values pass."""
    return adapted(running.context.component, leaf)


@contextlib.contextmanager
def adapting() -> Iterator[Callable[[Any], Any]]:
    """Within this, collectives and variables give adapters. It yields the way back."""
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
    """An operand that is not traced may be a bare block, and a rule may give a host array."""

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


class _Space(ArrayVSpace):  # type: ignore[misc]
    def __init__(self, value: Adapter) -> None:
        self.shape, self.dtype, self._card = value.shape, value.dtype, value.card

    def zeros(self) -> Any:
        zeros = self._card.empty(self.shape, self.dtype)
        zeros[...] = 0
        return zeros

    def ones(self) -> Any:
        return adapted(self._card, super().ones())


class _ComplexSpace(_Space, ComplexArrayVSpace):  # type: ignore[misc]
    pass


# autograd lists the functions that have no derivative, such as comparisons, by the node's type.
notrace_primitives[CardVJPNode] = notrace_primitives[VJPNode]
notrace_primitives[CardJVPNode] = notrace_primitives[JVPNode]
ArrayBox.register(Adapter)
VSpace.register(Adapter, lambda x: (_ComplexSpace if x.dtype.kind == "c" else _Space)(x))
