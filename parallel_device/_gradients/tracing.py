"""Tracing with autograd, so that all ranks differentiate the same collectives in the same order.

A rank may ignore a collective's result, or feed it a constant, and must still take part when the
others differentiate it. So a *token*, a traced zero, passes through every collective in turn and
on to the function's result. That puts each one in every rank's graph, chained in order.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from autograd import tracer
from autograd.core import JVPNode, VJPNode, backward_pass, vspace

from parallel_device._base import nests
from parallel_device._base.arrays import as_array
from parallel_device._base.lifetime import this_process
from parallel_device._base.running import running
from parallel_device._base.traced import tracing
from parallel_device._driver.distributed import WholeArray
from parallel_device._driver.policy import placement_policy
from parallel_device._gradients import on_cards
from parallel_device._gradients.bundles import Cotangents, bundle, items
from parallel_device._gradients.rules import Tape, is_inexact
from parallel_device._gradients.whole.boxes import innermost
from parallel_device._gradients.whole.calls import call
from parallel_device._gradients.whole.mapping import shard_map
from parallel_device._gradients.whole.nodes import ForwardNode, ReverseNode
from parallel_device._gradients.whole.spaces import fitted, is_ours, laid_out_like, space_of
from parallel_device.errors import InvalidArgumentError


class _Levels:
    """autograd counts trace levels up and down in one global, which threads corrupt.

    All that it needs is for an inner trace to have a higher level, so ours only count up.
    Replacing its counter is the only way to give it other levels.
    """

    def __init__(self, start: int) -> None:
        self._levels = itertools.count(start)

    @contextlib.contextmanager
    def new_trace(self) -> Iterator[int]:
        level = next(self._levels)
        this_process.may_use_devices = True
        tracing.under_way.add(level)
        outer = innermost.set(level)
        try:
            yield level
        finally:
            innermost.reset(outer)
            tracing.under_way.discard(level)


class _Tracer:
    call = staticmethod(call)

    def sees(self, *nest: Any) -> bool:
        return any(map(tracer.isbox, nests.leaves_of(nest)))

    def shard_map(self, mapped: Any, fn: Any, args: Any, kwargs: Any, tilers: Any) -> Any:
        return shard_map(mapped, fn, args, kwargs, tilers, (reverse, forward))


tracer.trace_stack = _Levels(start=1000)  # Above any trace that is already under way.
tracing.tracer = _Tracer()


def reverse(fn: Callable[[Any], Any], primals: Any, has_aux: bool = False) -> tuple[Any, Any, Any]:
    """The value of `fn`, its auxiliary result or None, and its gradient."""
    leaves, structure = _differentiable(primals)
    with _tape() as tape, on_cards.adapting() as for_caller:
        traced = _Traced(fn, structure, tape, has_aux)
        in_step = on_cards.CardVJPNode if on_cards.is_on_card() else VJPNode
        root = (ReverseNode if running.context is None else in_step).new_root()
        result, end = tracer.trace(root, traced, (tape.token, *leaves))
        tape.token, *values = items(result)
        if traced.result != nests.LEAF or np.size(tracer.getval(values[0])) != 1:
            shown = np.shape(tracer.getval(values[0])) if traced.result == nests.LEAF else "a nest"
            raise InvalidArgumentError(
                f"grad needs a function with a scalar result, but got {shown}."
            )
        if vspace(values[0]).iscomplex:
            raise InvalidArgumentError("grad needs a function with a real result.")
        with _own_placements():
            found = backward_pass(Cotangents({0: 0.0, 1: vspace(values[0]).ones()}), end)
    gradients = [found.of(index, leaf) for index, leaf in enumerate(leaves, start=1)]
    gradient = structure.unflatten(map(for_caller, map(_like, gradients, leaves)))
    return for_caller(values[0]), nests.map_leaves(for_caller, traced.aux), gradient


def forward(fn: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves, structure = _differentiable(primals)
    directions, like = _differentiable(tangents)
    if like != structure or list(map(_shape, directions)) != list(map(_shape, leaves)):
        raise InvalidArgumentError("jvp needs tangents of the same nest and shapes as the primals.")
    with _tape() as tape, on_cards.adapting() as for_caller:
        traced = _Traced(fn, structure, tape)
        if running.context is None:
            root = ForwardNode.new_root((0.0, *map(fitted, directions, map(space_of, leaves))))
        else:
            in_step = on_cards.CardJVPNode if on_cards.is_on_card() else JVPNode
            root = in_step.new_root((0.0, *directions))
        result, end = tracer.trace(root, traced, (tape.token, *leaves))
        tape.token, *values = items(result)
    pairs = zip(items(end.g)[1:], values, strict=True)
    changes = [_like(change, value) if is_ours(value) else change for change, value in pairs]
    values, changes = (list(map(for_caller, own)) for own in (values, changes))
    return traced.result.unflatten(values), traced.result.unflatten(changes)


class _Traced:
    """`fn` over flat tuples that begin with the token."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        structure: nests.Structure,
        tape: Tape,
        has_aux: bool = False,
    ) -> None:
        self._fn, self._structure, self._tape, self._has_aux = fn, structure, tape, has_aux
        self.aux: Any = None
        self.result = nests.LEAF

    def __call__(self, packed: Any) -> Any:
        self._tape.levels.add(packed._trace)
        self._tape.token, *leaves = items(packed)
        result = self._fn(self._structure.unflatten(leaves))
        if self._has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise InvalidArgumentError("With has_aux, fn must return a pair: (loss, aux).")
            result, aux = result
            self.aux = nests.map_leaves(lambda leaf: _out_of(packed._trace, leaf), aux)
        outputs, self.result = nests.flatten(result)
        return bundle(self._tape.token, *map(_as_float, outputs))


def _out_of(level: int, leaf: Any) -> Any:
    """Outer derivatives go on tracing it."""
    return leaf._value if tracer.isbox(leaf) and leaf._trace == level else leaf  # noqa: SLF001


def _own_placements() -> contextlib.AbstractContextManager[Any]:
    """The user's policy has already had its say about the host arrays that the function used."""
    return placement_policy("silent") if running.context is None else contextlib.nullcontext()


@contextlib.contextmanager
def _tape() -> Iterator[Tape]:
    """Nested derivatives share their rank's tape."""
    context = running.context
    if context is None:
        yield Tape()
    elif isinstance(context.interceptor, Tape):
        token = context.interceptor.token
        try:
            yield context.interceptor
        except BaseException:
            context.interceptor.token = token
            raise
    else:
        context.interceptor = tape = Tape()
        try:
            yield tape
        finally:
            context.interceptor = None


def _differentiable(nest: Any) -> tuple[list[Any], nests.Structure]:
    leaves, structure = nests.flatten(nest)
    leaves = list(map(_as_value, leaves))
    for leaf in leaves:
        if not is_inexact(leaf):
            raise InvalidArgumentError(
                f"Only floating-point values can be differentiated, but got {leaf.dtype}."
            )
    return leaves, structure


def _as_value(leaf: Any) -> Any:
    is_whole = isinstance(leaf, WholeArray) and running.context is None
    if is_whole or tracer.isbox(leaf):
        return leaf
    if on_cards.is_on_card():
        return on_cards.to_card(as_array(running.context.component.adapt(leaf)))
    return as_array(leaf)


def _shape(value: Any) -> Any:
    return tracer.getval(value).shape


def _as_float(value: Any) -> Any:
    """A rank with no loss of its own may well return 0."""
    if tracer.isbox(value):
        return value
    array = _as_value(value)
    return array if is_inexact(array) else array.astype(float)


def _like(gradient: Any, leaf: Any) -> Any:
    """autograd widens some gradients and not others, but the ranks' results need one dtype."""
    dtype = np.result_type(tracer.getval(leaf))
    gradient = gradient if gradient.dtype == dtype else gradient.astype(dtype)
    return laid_out_like(gradient, leaf) if is_ours(leaf) else gradient
