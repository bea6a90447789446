"""The derivatives of the collectives. All but a few are linear, and only need their transposes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from autograd.extend import defjvp, defvjp, primitive
from autograd.tracer import getval

from parallel_device import collectives
from parallel_device._base import nests
from parallel_device._base.arrays import cut, even_lengths
from parallel_device._base.checks import axis_of
from parallel_device._gradients.dtypes import is_inexact
from parallel_device._rank.context import own_position, size


class Contribution(NamedTuple):
    """What one rank brings to a collective."""

    is_traced: bool
    shapes: list[tuple[int, ...]]
    counts: list[int] | None


class RecordedCall:
    """One call of a linear collective, with all that its transpose needs."""

    def __init__(self, tape: Any, fn: Any, structure: Any, options: Any, members: Any) -> None:
        self.tape, self.fn, self.options, self.group = tape, fn, options, options["group"]
        self.structure: nests.Structure = structure
        self.members: list[Contribution] = members
        # Known once it has run. Outputs that are not floating-point stay out of the trace.
        self.outputs: list[Any] = []
        self.result = self.structure
        self.traced: list[int] = []


# Each transpose takes and returns derivatives by their leaf's index. One left out is zero.
Derivatives = dict[int, Any]


def _of_all_reduce(call: RecordedCall, gs: Derivatives) -> Any:
    return collectives.all_reduce(gs, **call.options)


def _of_reduce_scatter(call: RecordedCall, gs: Derivatives) -> Derivatives:
    whole = collectives.all_gather(gs, call.options["axis"], group=call.group)
    divisor = len(call.members) if call.options["op"] == "mean" else 1
    return {index: g / divisor for index, g in whole.items()}


def _of_all_gather(call: RecordedCall, gs: Derivatives) -> Derivatives:
    axis, me = call.options["axis"], own_position(call.group)
    lengths = {i: [(m.shapes[i] or (1,))[axis] for m in call.members] for i in gs}
    if all(own == even_lengths(sum(own), len(own)) for own in lengths.values()):
        pieces = collectives.reduce_scatter(gs, axis=axis, group=call.group)
    else:
        totals = collectives.all_reduce(gs, group=call.group)
        pieces = {i: cut(g, lengths[i], axis % g.ndim)[me] for i, g in totals.items()}
    return {i: anp.reshape(piece, call.members[me].shapes[i]) for i, piece in pieces.items()}


def _of_all_to_all(call: RecordedCall, gs: Derivatives) -> Derivatives:
    split, concat = call.options["split_axis"], call.options["concat_axis"]
    me, back = own_position(call.group), {}
    for index, g in gs.items():
        arrived = [member.shapes[index][concat] for member in call.members]
        if (split - concat) % g.ndim == 0:
            sent = zip(call.members, arrived, strict=True)
            arrived = [(m.counts or even_lengths(n, len(arrived)))[me] for m, n in sent]
        back[index] = collectives.all_to_all(g, concat, split, counts=arrived, group=call.group)
    return back


def _of_broadcast(call: RecordedCall, gs: Derivatives) -> Derivatives:
    totals = collectives.all_reduce(gs, group=call.group)
    return totals if own_position(call.group) == call.options["root"] else {}


def _of_permute(call: RecordedCall, gs: Derivatives) -> Derivatives:
    pairs, me = sorted(map(tuple, call.options["pairs"])), own_position(call.group)
    total: Derivatives = {}
    while pairs:  # A source with several destinations hears back from one per round.
        returning = dict(pairs)
        back = collectives.permute(gs, [(to, s) for s, to in returning.items()], group=call.group)
        if me in returning:
            total = {index: total[index] + g if total else g for index, g in back.items()}
        pairs = [pair for pair in pairs if returning[pair[0]] != pair[1]]
    return total


TRANSPOSES: dict[str, Callable[[RecordedCall, Derivatives], Any]] = {
    "all_reduce": _of_all_reduce,
    "reduce_scatter": _of_reduce_scatter,
    "all_gather": _of_all_gather,
    "all_to_all": _of_all_to_all,
    "broadcast": _of_broadcast,
    "permute": _of_permute,
}


@primitive  # type: ignore[untyped-decorator]
def _as_zero(x: Any) -> Any:
    """Give zeros, whose derivatives are those of `x`."""
    return np.zeros_like(x)


defvjp(_as_zero, lambda ans, x: lambda g: g)
defjvp(_as_zero, lambda g, ans, x: g)


def reduce_nonlinearly(
    fn: Callable[..., Any], leaves: list[Any], structure: nests.Structure, options: dict[str, Any]
) -> Any:
    """Take a product, minimum or maximum over ranks, with the derivatives of an equal formula."""
    op, group = options["op"], options["group"]
    plain = list(map(getval, leaves))
    values = nests.flatten(collectives.all_reduce(structure.unflatten(plain), op, group=group))[0]
    for index, (x, value) in enumerate(zip(leaves, values, strict=True)):
        if is_inexact(value) and op == "prod":
            factors = collectives.all_gather(anp.reshape(x, (1, *value.shape)), group=group)
            values[index] = value + _as_zero(_product(factors))
        elif is_inexact(value):  # Ranks that tie share the derivative.
            wins = (value == plain[index]).astype(value.dtype)
            share = wins / np.maximum(collectives.all_reduce(wins, group=group), 1)
            values[index] = value + collectives.all_reduce(_as_zero(x) * share, group=group)
        if fn.__name__ == "reduce_scatter":
            axis = options["axis"] % value.ndim
            lengths = even_lengths(value.shape[axis], size(group))
            values[index] = cut(values[index], lengths, axis)[own_position(group)]
    return structure.unflatten(values)


# These have the derivatives of what they are made of here, which moves more data than they do.


def _gather(x: Any, root: int, axis: int, group: Any) -> Any:
    return _on_root(collectives.all_gather(x, axis, group=group), root, group)


def _reduce(x: Any, op: str, root: int, group: Any) -> Any:
    return _on_root(collectives.all_reduce(x, op, group=group), root, group)


def _on_root(value: Any, root: int, group: Any) -> Any:
    collectives.gather((), root, group=group)  # It checks `root`, and that the ranks agree on it.
    return value if own_position(group) == root else None


def _scatter(x: Any, root: int, axis: int, group: Any) -> Any:
    def own_piece(whole: Any) -> Any:
        along = axis_of(whole.shape, axis)
        return cut(whole, even_lengths(whole.shape[along], size(group)), along)[own_position(group)]

    return nests.map_leaves(own_piece, collectives.broadcast(x, root, group=group))


def _scan(x: Any, op: str, group: Any) -> Any:
    leaves, structure = nests.flatten(x)
    plain = structure.unflatten(map(getval, leaves))
    values = nests.flatten(collectives.scan(plain, op, group=group))[0]
    for index, (leaf, value) in enumerate(zip(leaves, values, strict=True)):
        if is_inexact(value):
            stacked = collectives.all_gather(anp.reshape(leaf, (1, *value.shape)), group=group)
            terms = stacked[: own_position(group) + 1]
            total = _product(terms) if op == "prod" else getattr(anp, op)(terms, axis=0)
            values[index] = value + _as_zero(total)
    return structure.unflatten(values)


def _product(factors: Any) -> Any:
    """Multiply along the first axis, a factor at a time, since there are few."""
    return functools.reduce(anp.multiply, (factors[i] for i in range(len(factors))))


COMPOSED: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "reduce": _reduce,
    "scatter": _scatter,
    "scan": _scan,
}
