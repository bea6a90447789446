"""The collectives that only move data. The ranks share their shapes, and copy."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Shape, cut, even_lengths
from parallel_device._base.checks import axis_of, integer
from parallel_device._base.flat import CHUNK_BYTES
from parallel_device._base.running import running
from parallel_device._base.text import shorten
from parallel_device._rank.context import current
from parallel_device._rank.layout import GroupSpec, digest
from parallel_device._rank.transport import Routes, Seat
from parallel_device.collectives._dispatch import collective
from parallel_device.collectives._entry import Participation, common_axis
from parallel_device.collectives._from_driver import run_from_driver
from parallel_device.collectives._pairs import check_pairs
from parallel_device.errors import InvalidArgumentError


@collective
def all_gather(x: Any, axis: int = 0, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Every rank gets all the ranks' `x`, concatenated along `axis`. 0-d values are stacked."""
    axis = integer(axis, "axis")
    context = running.context
    if context is None:
        return run_from_driver(all_gather, x, wait, whole=True, axis=axis, group=group)
    entry = Participation(context, x, group, wait)
    arrays, axes = _agree_to_gather(entry, "all_gather", "", axis)

    def exchange(seat: Seat) -> list[Array]:
        if entry.transport.shares_objects and not entry.is_abstract:
            join = functools.partial(_join_if_small, axes)
            if (joined := entry.transport.conclude(seat, arrays, join)) is not None:
                return [array.copy() for array in joined]
        outgoing = dict.fromkeys(range(entry.size), arrays)
        return _concatenate(entry, seat, outgoing, axes, _lengths(arrays, axes))

    return entry.perform(exchange)


@collective
def gather(
    x: Any, root: int = 0, axis: int = 0, *, group: GroupSpec = None, wait: bool = True
) -> Any:
    """Inside a step: the rank at position `root` gets what `all_gather` gives, the others None."""
    axis = integer(axis, "axis")
    entry = Participation(current("gather"), x, group, wait)
    root = entry.member(root, "root")
    arrays, axes = _agree_to_gather(entry, "gather", f"root={root}, ", axis)
    entry.will_send(outgoing := {root: arrays})

    def exchange(seat: Seat) -> list[Array] | None:
        if entry.position == root:
            return _concatenate(entry, seat, outgoing, axes, _lengths(arrays, axes))
        entry.route(seat, outgoing, lambda notes: {}, _lengths(arrays, axes))
        return None

    return entry.perform(exchange)


@collective
def all_to_all(
    x: Any,
    split_axis: int = 0,
    concat_axis: int = 0,
    *,
    counts: Any = None,
    group: GroupSpec = None,
    wait: bool = True,
) -> Any:
    """Split `x` along `split_axis`, send piece j to rank j, and concatenate what arrives.

    `counts` gives the lengths of this rank's pieces; by default they are `np.array_split`'s.
    """
    split_axis, concat_axis = integer(split_axis, "split_axis"), integer(concat_axis, "concat_axis")
    context = running.context
    if context is None:
        given = {"split_axis": split_axis, "concat_axis": concat_axis, "counts": counts}
        return run_from_driver(all_to_all, x, wait, whole=False, group=group, **given)
    entry = Participation(context, x, group, wait)
    arrays = entry.arrays
    try:
        splits = [axis_of(array.shape, split_axis, "split_axis") for array in arrays]
        concats = [axis_of(array.shape, concat_axis, "concat_axis") for array in arrays]
    except InvalidArgumentError as error:
        options = f"split_axis={split_axis}, concat_axis={concat_axis}"
        entry.agree_on("all_to_all", options).refuse(error)
    if counts is not None:
        counts = _check_counts(context.component.adapt(counts), entry.size, arrays, splits)
    options = f"split_axis={common_axis(splits, split_axis)}"
    options += f", concat_axis={common_axis(concats, concat_axis)}"
    # Pieces that are joined along another axis must be equally long, wherever they come from.
    if counts and splits != concats and counts != even_lengths(sum(counts), entry.size):
        options += f", counts={counts}"
    entry.will_send(outgoing := _deal_out(arrays, splits, entry.size, counts))
    for length in _lengths(arrays, splits) if context.layout.alike else ():
        entry.will_cut(counts or even_lengths(length, entry.size))
    note = [_lengths(sent, concats) for sent in outgoing.values()]
    own = operator.itemgetter(entry.position)
    entry.agree_on("all_to_all", options, freedom=concat_axis)
    return entry.perform(lambda seat: _concatenate(entry, seat, outgoing, concats, note, own))


@collective
def broadcast(x: Any, root: int = 0, *, group: GroupSpec = None, wait: bool = True) -> Any:
    """Every rank gets the `x` of the rank at position `root`. The others may pass None."""
    context = running.context
    if context is None:
        return run_from_driver(broadcast, x, wait, whole=True, root=root, group=group)
    entry = Participation(context, x, group, wait)
    root = entry.member(root, "root")
    entry.agree_on("broadcast", f"root={root}", freedom="everything")
    root = entry.stand_in(root)
    outgoing = dict.fromkeys(range(entry.size), entry.arrays) if entry.position == root else {}
    return _from_root(entry, root, x is None, outgoing, lambda shape: shape)


@collective
def scatter(
    x: Any, root: int = 0, axis: int = 0, *, group: GroupSpec = None, wait: bool = True
) -> Any:
    """Each rank gets its `np.array_split` piece of the root's `x`. The others may pass None."""
    axis = integer(axis, "axis")
    context = running.context
    if context is None:
        return run_from_driver(scatter, x, wait, whole=False, root=root, axis=axis, group=group)
    entry = Participation(context, x, group, wait)
    root, outgoing = entry.member(root, "root"), {}
    if entry.position == root:
        axes = [axis_of(array.shape, axis) for array in entry.arrays]
        outgoing = _deal_out(entry.arrays, axes, entry.size)
    entry.will_send(outgoing)

    def own_piece(shape: Shape) -> Shape:
        along = axis % len(shape)
        length, longer = divmod(shape[along], entry.size)
        return *shape[:along], length + (entry.position < longer), *shape[along + 1 :]

    entry.agree_on("scatter", f"root={root}, axis={axis}", freedom="everything")
    return _from_root(entry, root, x is None, outgoing, own_piece)


@collective
def permute(
    x: Any, pairs: Iterable[tuple[int, int]], *, group: GroupSpec = None, wait: bool = True
) -> Any:
    """For each (source, destination), the destination gets the source's `x`. Others get zeros."""
    pairs = check_pairs(pairs)
    context = running.context
    if context is None:
        return run_from_driver(permute, x, wait, whole=False, pairs=pairs, group=group)
    entry = Participation(context, x, group, wait)
    for position in pairs.extremes:
        entry.member(position, "Each number in pairs")
    source = pairs.source_of.get(entry.position)
    outgoing = dict.fromkeys(pairs.destinations_of.get(entry.position, ()), entry.arrays)
    entry.will_send(outgoing, pairs)
    results: list[Array] = []

    def plan(shapes: Sequence[list[Shape]]) -> Routes:
        make = np.zeros if source is None and not entry.is_abstract else entry.empty
        results.extend(
            map(make, shapes[entry.position if source is None else source], entry.dtypes)
        )
        return {} if source is None else {source: results}

    def exchange(seat: Seat) -> list[Array]:
        entry.route(seat, outgoing, plan, [array.shape for array in entry.arrays])
        return results

    return entry.agree_on("permute", pairs.as_option, freedom="lengths").perform(exchange)


def _agree_to_gather(
    entry: Participation, kind: str, options: str, axis: int
) -> tuple[list[Array], list[int]]:
    arrays = list(map(np.atleast_1d, entry.arrays))
    try:
        axes = [axis_of(array.shape, axis) for array in arrays]
    except InvalidArgumentError as error:
        entry.agree_on(kind, f"{options}axis={axis}").refuse(error)
    entry.agree_on(kind, f"{options}axis={common_axis(axes, axis)}", freedom=axis)
    return arrays, axes


def _join_if_small(axes: list[int], offers: Sequence[list[Array]]) -> list[Array] | None:
    """Join the members' arrays if they are small, which is quicker than each collecting them."""
    if sum(array.nbytes for arrays in offers for array in arrays) > CHUNK_BYTES:
        return None
    leaves = zip(zip(*offers, strict=True), axes, strict=True)
    widest = operator.attrgetter("itemsize")
    return [np.concatenate(a, axis, dtype=max(a, key=widest).dtype) for a, axis in leaves]


def _from_root(
    entry: Participation,
    root: int,
    passed_none: bool,
    outgoing: Routes,
    own: Callable[[Shape], Shape],
) -> Any:
    """Take the root's nest. `own` gives the shape of what this rank gets of each array."""
    form = entry.call.outline, entry.call.dtypes, [array.ndim for array in entry.arrays]
    value = entry.structure, [(array.shape, array.dtype) for array in entry.arrays]
    note = (form, value) if entry.position == root else None if passed_none else (form, None)

    def exchange(seat: Seat) -> list[Array]:
        results: list[Array] = []

        def plan(outcome: Any) -> Routes:
            root_form, (entry.structure, specs), all_agree = outcome
            if not all_agree:
                seat.waits.stall(seat.call._replace(digest=digest(form if note else root_form)))
            results.extend(entry.empty(own(shape), dtype) for shape, dtype in specs)
            return {root: results}

        entry.route(seat, outgoing, plan, note, functools.partial(_note_of_root, root))
        return results

    return entry.perform(exchange)


def _note_of_root(root: int, notes: Sequence[Any]) -> tuple[Any, Any, bool]:
    form, value = notes[root]
    return form, value, all(not note or note[0] == form for note in notes)


def _lengths(arrays: Sequence[Array], axes: Sequence[int]) -> list[int]:
    return [array.shape[axis] for array, axis in zip(arrays, axes, strict=True)]


def _deal_out(
    arrays: list[Array], axes: list[int], size: int, counts: list[int] | None = None
) -> dict[int, list[Array]]:
    cuts = [counts or even_lengths(length, size) for length in _lengths(arrays, axes)]
    leaf_pieces = list(map(cut, arrays, cuts, axes))
    return {to: [pieces[to] for pieces in leaf_pieces] for to in range(size)}


def _concatenate(
    entry: Participation,
    seat: Seat,
    outgoing: Routes,
    axes: list[int],
    note: Any,
    lengths_in: Callable[[Any], list[int]] | None = None,
) -> list[Array]:
    """Receive straight into the joined results. Each note gives the lengths sent here."""
    results: list[Array] = []

    def plan(notes: Sequence[Any]) -> Routes:
        lengths = notes if lengths_in is None else list(map(lengths_in, notes))
        incoming: dict[int, list[Array]] = {source: [] for source in range(entry.size)}
        for leaf, (own, axis) in enumerate(zip(outgoing[seat.position], axes, strict=True)):
            along = [offer[leaf] for offer in lengths]
            shape = *own.shape[:axis], sum(along), *own.shape[axis + 1 :]
            results.append(whole := entry.empty(shape, entry.dtypes[leaf]))
            for source, target in enumerate(() if entry.is_abstract else cut(whole, along, axis)):
                incoming[source].append(target)
        return incoming

    entry.route(seat, outgoing, plan, note)
    return results


def _has_length(value: Any, length: int) -> bool:
    try:
        return len(value) == length
    except (TypeError, OverflowError):
        return False


def _check_counts(counts: Any, size: int, arrays: list[Array], axes: list[int]) -> list[int]:
    if not _has_length(counts, size) or np.ndim(counts) != 1:
        raise InvalidArgumentError(
            f"counts needs {size} lengths, one per rank, but got {shorten(repr(counts))}."
        )
    checked = [integer(count, "Each of counts", at_least=0) for count in np.asarray(counts)]
    for length in _lengths(arrays, axes):
        if length != sum(checked):
            raise InvalidArgumentError(
                f"counts add up to {sum(checked)}, but the length along split_axis is {length}."
            )
    return checked
