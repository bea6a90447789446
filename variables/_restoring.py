"""Restoring, in one step. The ranks of a node that need the same block read it once."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, cut, even_lengths, host_value_of
from parallel_device._base.boxes import Box, Boxes, holders_of, shape_of
from parallel_device._base.signals import HeldSignals
from parallel_device._base.text import shorten
from parallel_device._driver.distributed import Template, room_in
from parallel_device._rank.commands import RunWithNotes, Stream
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.resource import Resource
from parallel_device.collectives._blocks import exchange_quietly
from parallel_device.collectives._entry import share_quietly
from parallel_device.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from parallel_device.variables import _manifest, _ops, _pieces
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._entries import blaming, engine_for, flatten_by_key
from parallel_device.variables._location import Location
from parallel_device.variables._manifest import Key, Piece, Saved, show
from parallel_device.variables._variable import Variable, variable_record

_STRIPED_BYTES = 8 * 1024 * 1024  # From here on, ranks that need the same file each read a part.


class _Share(NamedTuple):
    """What one rank reads of one variable."""

    pieces: list[Piece]
    box: Box
    ranks: list[int]  # All that read the same.


class Restoring:
    """The driver's part of a restore: it tells each rank what to read, in one step."""

    def __init__(self, nest: Any, allowance: Allowance) -> None:
        self._entries, self._allowance = flatten_by_key(nest, "restore"), allowance
        self._engine, self._is_repeat = engine_for(self._entries), False
        self._targets, self._templates = zip(*map(self._target, self._entries), strict=True)

    def read(self, location: Location, manifest: bytes) -> None:
        if self._is_repeat:  # The store's checkpoint was replaced, and that failure is forgiven.
            self._engine.clear_error()
        self._is_repeat = True
        path, ranks = location.name_of(_manifest.NAME), self._engine.layout.size
        available = _manifest.decode(manifest, path).variables
        wanted = [_find(key, available, location.name, ranks) for key in self._entries]
        dtypes = [_manifest.dtype_of(saved, path) for saved in wanted]
        shares = map(_plan_shares, wanted, self._templates, itertools.repeat(ranks))
        args = location, nests.Sealed(list(self._entries)), dtypes, self._targets
        per_rank = list(map(nests.Sealed, zip(*shares, strict=True)))
        # Arrays are written once the step has changed the variables, so Ctrl-C waits for both.
        has_arrays = not all(isinstance(leaf, Variable) for leaf in self._entries.values())
        with HeldSignals(lets_repeats_through=True) if has_arrays else contextlib.nullcontext():
            self._fill(args, per_rank)

    def _fill(self, args: tuple[Any, ...], per_rank: list[Any]) -> None:
        leaves, limits = list(self._entries.values()), self._allowance.for_step()
        on_host = [i for i, leaf in enumerate(leaves) if host_value_of(leaf) is not leaf]
        if on_host:  # Their values come back with the step, so that no failure can come between.
            command = RunWithNotes("restore", _read_own_files, (*args, on_host), per_rank=per_rank)
            tensors, (values, *_) = self._engine.run(command, limits=limits)
        else:
            stream = Stream("restore", _read_own_files, (*args, []), per_rank)
            tensors = self._engine.run(stream, limits=limits)
        with HeldSignals():
            for i, (leaf, template) in enumerate(zip(leaves, self._templates, strict=True)):
                if tensors[i] is not None:
                    leaf[...] = values[i] if i in on_host else template.wrap(tensors[i])

    def _target(self, key: Key) -> tuple[Any, Template | None]:
        """Return a variable's handle or an array's dtype, and how the ranks divide it."""
        if isinstance(leaf := self._entries[key], Variable):
            return variable_record(leaf).handle, variable_record(leaf).template
        if (template := room_in(leaf, self._engine)) is None:
            raise InvalidArgumentError(f"Cannot restore {show(key)}: that array is read-only.")
        return leaf.dtype, template


def _read_own_files(
    shares: Sequence[_Share],
    location: Location,
    keys: Sequence[Key],
    dtypes: list[np.dtype[Any]],
    targets: Sequence[Resource | np.dtype[Any]],
    on_host: list[int],
) -> list[Array | None]:
    """Read this rank's shares into the variables, and return those of the arrays."""
    location.check_shared(_manifest.NAME)
    context, blocks = current("restore"), []
    for key, share, dtype, target in zip(keys, shares, dtypes, targets, strict=True):
        handle = target if isinstance(target, Resource) else _ops.var_handle(dtype=target)
        with blaming(key):
            _ops.take_over(handle, [_read_share(context, location, share, dtype)])
        context.holdings.release_inputs()  # If it was cast, what was read is of no more use.
        blocks.append(None if handle is target else _ops.read_variable(handle))
    if not context.rank:
        context.note = {i: np.asarray(context.component.adapt(blocks[i])) for i in on_host}
    return blocks


def _read_share(context: StepContext, location: Location, share: _Share, dtype: Any) -> Any:
    ranks = context.transport.on_this_node(share.ranks)
    if len(ranks) == 1:
        return _read_alone(location, share, dtype)
    group = None if len(ranks) == context.layout.size else ranks
    position = ranks.index(context.rank)
    if context.transport.shares_objects:  # Nobody can change it, so one array serves them all.
        array = None if position else _read_alone(location, share, dtype)
        if array is not None:
            array.setflags(write=False)
        holdings = context.holdings
        return holdings.borrow_part(share_quietly(context, array, group)[0], holdings.generation)
    return _read_together(location, share, dtype, group, position, len(ranks))


def _read_alone(location: Location, share: _Share, dtype: Any) -> Array:
    _pieces.check_sizes(location, share.pieces)
    _pieces.read(location, share.pieces, share.box, array := np.empty(shape_of(share.box), dtype))
    return array


def _read_together(
    location: Location, share: _Share, dtype: Any, group: Any, me: int, size: int
) -> Array:
    """Read a stripe of the bytes, which may be all or none, and get the other members'."""
    _pieces.check_sizes(location, share.pieces)
    array, checksum = np.empty(shape_of(share.box), dtype), None
    data = array.reshape(-1).view(np.uint8)
    is_one_file = [piece.box for piece in share.pieces] == [share.box]
    if is_one_file and data.size >= _STRIPED_BYTES:
        lengths = even_lengths(data.size, size)
        own = cut(data, lengths)[me]
        checksum = _pieces.read_stripe(location, share.pieces[0], dtype, sum(lengths[:me]), own)
    else:
        lengths = [data.size] + [0] * (size - 1)
        _pieces.read(location, [] if me else share.pieces, share.box, array)
    stripes = cut(data, lengths)
    others = [member for member in range(size) if member != me]
    exchange_quietly({m: [stripes[me]] for m in others}, {m: [stripes[m]] for m in others}, group)
    if checksum is not None:
        checksum.update(data[lengths[0] :])
        _pieces.check_sum(location, share.pieces[0], checksum)
    return array


def _plan_shares(saved: Saved, template: Template | None, ranks: int) -> list[_Share]:
    if saved.shape is None and template is None:
        return [_Share([piece], piece.box, [rank]) for rank, piece in enumerate(saved.pieces)]
    if saved.shape is None or (template and template.shape != saved.shape):
        found = "per-rank values" if saved.shape is None else f"shape {saved.shape}"
        raise InvalidArgumentError(
            f"{show(saved.key)} was saved with {found}, and cannot go into an array or sharded "
            f"variable of shape {template and template.shape}."
        )
    boxes = template.boxes() if template else [tuple((0, n) for n in saved.shape)] * ranks
    listed = [piece.box for piece in saved.pieces]
    stored, empty, shares = Boxes(listed), holders_of(listed), {}
    for box, holders in holders_of(boxes).items():
        needed = stored.overlaps(box) if math.prod(shape_of(box)) else empty.get(box, [])
        shares[box] = _Share([saved.pieces[index] for index in needed], box, holders)
    return [shares[box] for box in boxes]


def _find(key: Key, available: dict[Key, Saved], folder: str, ranks: int) -> Saved:
    if key not in available:
        held = shorten(", ".join(map(show, available)), 300)
        raise NotFoundError(f"The checkpoint at {folder} lacks {show(key)}. It holds {held}.")
    saved = available[key]
    if saved.layout not in ("mirrored", "per_rank", "sharded"):
        raise UnimplementedError(f"This release cannot restore {show(key)}: it is {saved.layout}.")
    if saved.layout == "per_rank" and len(saved.pieces) != ranks:
        raise InvalidArgumentError(
            f"{show(key)} was saved with a different value on each of {len(saved.pieces)} ranks, "
            f"so it cannot be restored on {ranks}."
        )
    return saved
