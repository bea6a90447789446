"""Products such as `matmul`. Where an axis is split and summed over, they end in an all-reduce."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_device._base.arrays import Array, even_lengths
from parallel_device._functions.description import Function
from parallel_device._functions.labels import Labels, einsum_labels, summed_axes
from parallel_device._functions.registry import register, rule
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.aligning import Alignment, Plan
from parallel_device._sharding.arguments import as_operand, as_strong_operand
from parallel_device._sharding.blocks import blockwise, collectively, dtype_from
from parallel_device._sharding.composing import conjugated
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.layouts import LARGE_ELEMENTS
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Cut
from parallel_device.collectives import all_reduce
from parallel_device.errors import InvalidArgumentError

# An operand that every rank needs whole comes in at most this many parts, one after another.
_MOST_TURNS = 16


def _size_of_product(a: Any, b: Any) -> int:
    return 0 if b.ndim < 2 or a.ndim < 2 else int(math.prod(a.shape[:-1]) * b.shape[-1])


register(np.matmul, np.dot, size=_size_of_product, is_fresh=True)


@rule(np.matmul)
def _matmul(function: Function, a: Any, b: Any, *, dtype: Any = None) -> Tiled:
    a, b = as_operand(a), as_operand(b)
    if not np.ndim(a) or not np.ndim(b):
        raise InvalidArgumentError("matmul needs arrays with at least one axis; use * for scalars.")
    summed_axes(function, a.shape, b.shape)
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    left = [*range(2 - a.ndim, 0), *rows, "inner"]
    right = [*range(2 - b.ndim, 0), "inner", *columns]
    output = [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns]
    options = {} if dtype is None else {"dtype": dtype}
    return _contract(function.via(np.matmul), Alignment([a, b], [left, right], output), (), options)


@rule(np.dot, np.inner)
def _dot(function: Function, a: Any, b: Any) -> Any:
    a, b = as_strong_operand(a), as_strong_operand(b)
    if function.canonical is np.dot and {a.ndim, b.ndim} <= {1, 2}:
        return _matmul(function, a, b)  # On a block of one element, `dot` takes 0 * NaN for 0.
    return _tensordot(function, a, b) if a.ndim and b.ndim else np.multiply(a, b)


@rule(np.vdot)
def _vdot(function: Function, a: Any, b: Any) -> Any:
    return np.dot(conjugated(np.ravel(a)), np.ravel(b))


@rule(np.tensordot)
def _tensordot(function: Function, a: Any, b: Any, axes: Any = 2) -> Tiled:
    def labels(side: str, x: Any, summed: tuple[int, ...]) -> list[Hashable]:
        return [summed.index(i) if i in summed else (side, i) for i in range(np.ndim(x))]

    a, b = as_operand(a), as_operand(b)
    axes = summed_axes(function, np.shape(a), np.shape(b), axes)
    left, right = labels("left", a, axes[0]), labels("right", b, axes[1])
    output = [label for label in left + right if isinstance(label, tuple)]
    alignment = Alignment([a, b], [left, right], output)
    return _contract(function.via(np.tensordot), alignment, (), {"axes": axes})


@rule(np.einsum)
def _einsum(function: Function, subscripts: Any, *operands: Any, **kwargs: Any) -> Tiled:
    if not isinstance(subscripts, str):
        unimplemented("einsum with lists of axes", "Give the subscripts as text.")
    operands = tuple(map(as_operand, operands))
    labels, output = einsum_labels(subscripts, list(map(np.ndim, operands)))
    diagonals = [label for own in labels for label in own if own.count(label) > 1]
    alignment = Alignment(operands, labels, output, unsplit=diagonals)
    return _contract(function, alignment, (subscripts,), kwargs, unsplit=diagonals)


def _contract(
    function: Function, alignment: Alignment, args: Any, options: Any, unsplit: Labels = ()
) -> Tiled:
    """Multiply, so that no rank gets much more than its share of the result or of an operand."""
    plan, tiling = alignment.plan, alignment.like.tiling
    used = {name for x, _ in alignment.sharded for name in x.tiling.used}
    share = math.prod(alignment.result_tiling(plan).shape) // tiling.count(tuple(used))
    room = 2 * max(share, LARGE_ELEMENTS, *(x.tiling.largest for x, _ in alignment.sharded))
    hosts = [label for label in alignment.output if label not in unsplit]
    if hosts and alignment.summed(plan) and alignment.result_tiling(plan).largest > room:
        plan = _plan_without_sums(alignment, hosts)
    labelled = alignment.labelled
    # NumPy too adds halves up in single precision. A simulated GPU does that at their own price.
    is_half = _gives_halves(labelled, options) and not alignment.like.engine.backend.is_simulated
    if is_half:
        labelled = [(as_strong_operand(x).astype(np.float32), own) for x, own in labelled]
        options = {name: value for name, value in options.items() if name != "dtype"}
    result = _Product(function, alignment, args, options, room).of(labelled, plan, [])
    return cast(Tiled, result.astype(np.float16)) if is_half else result


def _plan_without_sums(alignment: Alignment, hosts: Labels) -> Plan:
    """Move the splits of the summed labels to the one among `hosts` that has the longest blocks."""
    old, lengths = alignment.plan, alignment.lengths
    plan = {k: cut if k in alignment.output else Cut.whole(lengths[k]) for k, cut in old.items()}
    host = max(hosts, key=lambda label: max(old[label].lengths))
    names = old[host].axes + alignment.summed(old)
    return plan | {host: alignment.like.tiling.even_cut(lengths[host], names)}


def _gives_halves(labelled: list[tuple[Any, Labels]], options: Any) -> bool:
    dtypes = [as_strong_operand(x).dtype for x, _ in labelled]
    is_half = all(np.can_cast(dtype, np.float16) for dtype in dtypes) and np.float16 in dtypes
    return is_half and np.dtype(options.get("dtype") or np.float16) == np.float16


class _Product(NamedTuple):
    function: Function
    alignment: Alignment
    args: Any
    options: Any
    room: float  # The most elements of an operand that a rank may get at one time.

    def of(self, labelled: list[tuple[Any, Labels]], plan: Plan, done: Labels) -> Tiled:
        function, alignment, args, options, room = self
        excess, label = _most_gathered(alignment, labelled, plan, done)
        if excess > room:
            turns = min(math.ceil(1.5 * excess / room), _MOST_TURNS, alignment.lengths[label])
            narrowed = (_narrowed(labelled, plan, label, s) for s in _spans(plan[label], turns))
            parts = (self.of(*each, [*done, label]) for each in narrowed)
            if label in alignment.output:
                return cast(Tiled, np.concatenate(list(parts), list(alignment.output).index(label)))
            return functools.reduce(operator.add, parts)
        operands = [alignment.conformed(x, own, plan) for x, own in labelled]
        dtype = dtype_from(function.call, *args, *operands, **options)
        tiling = alignment.result_tiling(plan)
        result = blockwise(function, (*args, *operands), tiling, dtype, kwargs=options)
        if summed := alignment.summed(plan):
            group = tiling.group(summed)
            return collectively(function.name, _add_up, (result, group), tiling, dtype)
        return result


def _most_gathered(
    alignment: Alignment, labelled: list[tuple[Any, Labels]], plan: Plan, done: Labels
) -> tuple[int, Hashable]:
    """The largest block that comes of making a split label whole, and that label."""
    gathered = [
        (alignment.tiling_of(x, own, plan).largest, label)
        for x, own in labelled
        if isinstance(x, Tiled)
        for label, names in zip(own, x.tiling.axes, strict=True)
        if names and not plan[label].axes and label not in done
    ]
    return max(gathered, key=operator.itemgetter(0), default=(0, None))


def _spans(cut: Cut, count: int) -> list[tuple[int, int]]:
    return Cut((), tuple(even_lengths(sum(cut.lengths), count))).bounds()


def _narrowed(
    labelled: list[tuple[Any, Labels]], plan: Plan, label: Hashable, span: tuple[int, int]
) -> tuple[list[tuple[Any, Labels]], Plan]:
    """The operands and the plan for only that stretch of a label."""

    def narrowed(x: Any, own: Labels) -> Any:
        axes = zip(own, np.shape(x), strict=True)
        index = [slice(*span) if k == label and n > 1 else slice(None) for k, n in axes]
        return x[tuple(index)] if label in own else x

    operands = [(narrowed(x, own), own) for x, own in labelled]
    return operands, plan | {label: Cut.whole(span[1] - span[0])}


def _add_up(partial: Array, group: GroupSpec) -> Any:
    return all_reduce(partial, group=group).astype(partial.dtype, copy=False)
