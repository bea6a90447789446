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

import parallel_device._gradients.corrections  # noqa: F401
from parallel_device._base import nests
from parallel_device._base.arrays import as_array
from parallel_device._base.lifetime import this_process
from parallel_device._base.running import running
from parallel_device._base.traced import tracing
from parallel_device._driver.distributed import WholeArray
from parallel_device._driver.policy import placement_policy
from parallel_device._gradients import on_cards
from parallel_device._gradients.bundles import Cotangents, bundle, items
from parallel_device._gradients.dtypes import cast_like, is_inexact
from parallel_device._gradients.tape import CollectiveTape
from parallel_device._gradients.whole.boxes import innermost
from parallel_device._gradients.whole.calls import call
from parallel_device._gradients.whole.mapping import Differentiators, shard_map
from parallel_device._gradients.whole.nodes import ForwardNode, ReverseNode
from parallel_device._gradients.whole.spaces import fit_to_space, is_ours, lay_out_like, space_of
from parallel_device.errors import InvalidArgumentError


class _Levels:
    """A counter of trace levels that replaces autograd's own, which threads corrupt.

    autograd counts up and down in one global. All that it needs is for an inner trace to have a
    higher level, so ours only count up.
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


class _DriversTracer:
    call = staticmethod(call)

    def sees(self, *nest: Any) -> bool:
        return any(map(tracer.isbox, nests.leaves_of(nest)))

    def shard_map(self, mapped: Any, fn: Any, args: Any, kwargs: Any, tilers: Any) -> Any:
        return shard_map(mapped, fn, args, kwargs, tilers, Differentiators(reverse, forward))


# autograd lists the functions that have no derivative, such as comparisons, by the node's type.
for _node in ReverseNode, ForwardNode, on_cards.CardVJPNode, on_cards.CardJVPNode:
    tracer.notrace_primitives[_node] = tracer.notrace_primitives[_node.__base__]
tracer.trace_stack = _Levels(start=1000)  # Above any trace that is already under way.
tracing.tracer = _DriversTracer()


def reverse(fn: Callable[[Any], Any], primals: Any, has_aux: bool = False) -> tuple[Any, Any, Any]:
    """Differentiate in reverse mode. Gives `fn`'s value, its `aux` or None, and its gradient."""
    leaves, structure = _flatten_differentiable(primals)
    with _tape() as tape, on_cards.adapting() as for_caller:
        traced = _FlatFunction(fn, structure, tape, has_aux)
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
    gradient = structure.unflatten(map(for_caller, map(_as_result, gradients, leaves)))
    return for_caller(values[0]), nests.map_leaves(for_caller, traced.aux), gradient


def forward(fn: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Differentiate in forward mode. Gives `fn`'s value, and its change along the tangents."""
    leaves, structure = _flatten_differentiable(primals)
    directions, like = _flatten_differentiable(tangents)
    if like != structure or list(map(_shape, directions)) != list(map(_shape, leaves)):
        raise InvalidArgumentError("jvp needs tangents of the same nest and shapes as the primals.")
    with _tape() as tape, on_cards.adapting() as for_caller:
        traced = _FlatFunction(fn, structure, tape)
        if running.context is None:
            root = ForwardNode.new_root(
                (0.0, *map(fit_to_space, directions, map(space_of, leaves)))
            )
        else:
            in_step = on_cards.CardJVPNode if on_cards.is_on_card() else JVPNode
            root = in_step.new_root((0.0, *directions))
        result, end = tracer.trace(root, traced, (tape.token, *leaves))
        tape.token, *values = items(result)
    pairs = zip(items(end.g)[1:], values, strict=True)
    changes = [_as_result(change, value) if is_ours(value) else change for change, value in pairs]
    values, changes = (list(map(for_caller, own)) for own in (values, changes))
    return traced.result.unflatten(values), traced.result.unflatten(changes)


class _FlatFunction:
    """`fn` over flat tuples that begin with the token."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        structure: nests.Structure,
        tape: CollectiveTape,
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
            self.aux = nests.map_leaves(lambda leaf: _untrace(packed._trace, leaf), aux)
        outputs, self.result = nests.flatten(result)
        return bundle(self._tape.token, *map(_as_float, outputs))


def _untrace(level: int, leaf: Any) -> Any:
    """Take a value out of the trace at this level. Outer derivatives go on tracing it."""
    return leaf._value if tracer.isbox(leaf) and leaf._trace == level else leaf  # noqa: SLF001


def _own_placements() -> contextlib.AbstractContextManager[Any]:
    """Silence the placement policy, which has already judged the function's own host arrays."""
    return placement_policy("silent") if running.context is None else contextlib.nullcontext()


@contextlib.contextmanager
def _tape() -> Iterator[CollectiveTape]:
    """Intercept the rank's collectives within this. Nested derivatives share one tape."""
    context = running.context
    if context is None:
        yield CollectiveTape()
    elif isinstance(context.interceptor, CollectiveTape):
        token = context.interceptor.token
        try:
            yield context.interceptor
        except BaseException:
            context.interceptor.token = token
            raise
    else:
        outer, context.interceptor = context.interceptor, (tape := CollectiveTape())
        try:
            yield tape
        finally:
            context.interceptor = outer


def _flatten_differentiable(nest: Any) -> tuple[list[Any], nests.Structure]:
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
    """Make an output floating-point, since a rank with no loss of its own may well return 0."""
    if tracer.isbox(value):
        return value
    array = _as_value(value)
    return array if is_inexact(array) else array.astype(float)


def _as_result(gradient: Any, leaf: Any) -> Any:
    """Give a derivative the dtype of its value and, on the driver, the layout."""
    gradient = cast_like(gradient, leaf)
    return lay_out_like(gradient, leaf) if is_ours(leaf) else gradient
