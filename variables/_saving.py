"""Saving: the ranks compare their values, and each writes its own files."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import as_array, content_hash, host_value_of
from parallel_device._base.boxes import Box, holders_of
from parallel_device._base.text import shorten
from parallel_device._driver.distributed import Template, take_apart
from parallel_device._rank.commands import Stream
from parallel_device._rank.context import current
from parallel_device._rank.resource import Resource
from parallel_device.collectives._entry import share_quietly
from parallel_device.errors import InvalidArgumentError
from parallel_device.variables import _manifest, _ops, _pieces
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._dtypes import describe_dtype
from parallel_device.variables._entries import blaming, engine_for, flatten_by_key
from parallel_device.variables._location import Draft, Fill
from parallel_device.variables._manifest import Key, Piece, Saved, show
from parallel_device.variables._variable import Variable, variable_record

_Plans = list[tuple[str, set[int]]]  # For each variable: its layout, and the ranks that write it.


class _Written(NamedTuple):
    """What one rank says of one variable."""

    dtype: np.dtype[Any]
    layout: str
    content: str
    piece: Piece | None


class Saving:
    """The driver's part of a save: it has the ranks write, and makes the manifest."""

    def __init__(self, nest: Any, metadata: Any, allowance: Allowance) -> None:
        self._allowance = allowance
        entries, self._metadata = flatten_by_key(nest, "save"), _manifest.copy_metadata(metadata)
        self.engine, self._keys = engine_for(entries), list(entries)
        sources, self._templates = zip(*map(_source_of, entries.values()), strict=True)
        self._boxes = nests.Sealed([template and template.boxes() for template in self._templates])
        self._args: Any = nests.Sealed(self._keys), self._boxes, sources

    def in_one_step(self, draft: Draft) -> tuple[bytes, str]:
        command = Stream("save", _save_at_once, (draft, *self._args), fetches=True)
        return self._make_manifest(self.engine.run(command, limits=self._allowance.for_step()))

    def set_aside(self) -> Fill:
        """Have the ranks hold on to the present values, and return what writes them later."""
        allowance, command = self._allowance, Stream("save", _hold, self._args, only_reads=True)
        holder, self._args = self.engine.run(command, limits=allowance.for_step()), None
        timeout = math.inf if allowance.has_timeout else None  # It replaces the device's.

        def errand(*args: Any) -> list[Any]:
            work = functools.partial(self.engine.errand, holder, *args, timeout=timeout)
            answers: list[Any] = allowance.wait_for(work)
            return answers

        def beside_the_steps(draft: Draft) -> tuple[bytes, str]:
            plans = _choose_writers(self._boxes, errand("survey"))
            return self._make_manifest(errand("write", draft, plans))

        return beside_the_steps

    def _make_manifest(self, by_rank: list[list[_Written]]) -> tuple[bytes, str]:
        by_variable = list(zip(*by_rank, strict=True))
        saved = list(map(_describe, self._keys, self._templates, by_variable))
        fingerprint = _manifest.sha256(sorted(map(_fingerprint, saved, by_variable)))
        return _manifest.encode(saved, self._metadata), fingerprint


class _RanksPart:
    """One rank's values for a save. It is made in a step, and needs none after that."""

    def __init__(self, keys: Sequence[Key], boxes: Sequence[Any], sources: Sequence[Any]) -> None:
        self._rank, self._keys, self._boxes, self._arrays = current("save").rank, keys, boxes, []
        for key, source in zip(keys, sources, strict=True):
            with blaming(key):
                value = _ops.read_variable(source) if isinstance(source, Resource) else source
                self._arrays.append(np.asarray(value))

    def survey(self) -> tuple[list[str], list[int]]:
        arrays = self._arrays
        self._contents = [
            _manifest.sha256([str(a.dtype), a.shape, content_hash(a)]) for a in arrays
        ]
        return self._contents, [array.nbytes for array in arrays]

    def write(self, draft: Draft, plans: _Plans) -> list[_Written]:
        draft.location.check_shared(draft.marker)
        rank, written = self._rank, []
        for index, (array, (layout, writers)) in enumerate(zip(self._arrays, plans, strict=True)):
            if not layout:
                raise InvalidArgumentError(
                    f"{shorten(show(self._keys[index]))}: It is sharded, but ranks that hold the "
                    f"same block differ."
                )
            piece = None
            if rank in writers:
                box = self._boxes[index][rank] if layout == "sharded" else [(0, 0)] * array.ndim
                name = f"{draft.token}-{index}-{rank}.npy"
                piece = _pieces.write(draft.location, name, array, tuple(start for start, _ in box))
            written.append(_Written(array.dtype, layout, self._contents[index], piece))
        return written


def _source_of(leaf: Any) -> tuple[Any, Template | None]:
    if isinstance(leaf, Variable):
        return variable_record(leaf).handle, variable_record(leaf).template
    host = host_value_of(leaf)
    return take_apart(leaf) if host is leaf else (as_array(host).copy(), None)


def _save_at_once(draft: Draft, keys: Any, boxes: Any, sources: Any) -> list[_Written]:
    own, choose = _RanksPart(keys, boxes, sources), functools.partial(_choose_writers, boxes)
    return own.write(draft, share_quietly(current("save"), own.survey(), combine=choose))


def _hold(*args: Any) -> Resource:
    return Resource("a save", None, None, current("save").holdings.generation, _RanksPart(*args))


def _choose_writers(boxes: Sequence[Any], notes: Sequence[Any]) -> _Plans:
    workloads, plans = [0] * len(notes), []
    for index, own_boxes in enumerate(boxes):
        layout, copies = _find_layout([contents[index] for contents, _ in notes], own_boxes)
        plans.append((layout, {min(ranks, key=workloads.__getitem__) for ranks in copies}))
        for writer in plans[-1][1]:
            workloads[writer] += notes[writer][1][index] if layout == "mirrored" else 0
    return plans


def _find_layout(contents: list[str], boxes: list[Box] | None) -> tuple[str, list[list[int]]]:
    """Return a variable's layout, or "" if none fits, and the ranks that hold each piece."""
    holders = holders_of(boxes or [()] * len(contents))
    if all(len({contents[rank] for rank in ranks}) == 1 for ranks in holders.values()):
        return "sharded" if len(holders) > 1 else "mirrored", list(holders.values())
    if boxes:
        return "", []
    return "per_rank", [[rank] for rank in range(len(contents))]


def _describe(key: Key, template: Template | None, ranks: Sequence[_Written]) -> Saved:
    if len({rank.dtype for rank in ranks}) > 1:
        raise InvalidArgumentError(f"Cannot save {show(key)}: its dtype differs between ranks.")
    pieces, layout = [rank.piece for rank in ranks if rank.piece], ranks[0].layout
    shape = template.shape if template else pieces[0].shape
    dtype = describe_dtype(ranks[0].dtype)
    return Saved(key, dtype, layout, None if layout == "per_rank" else shape, pieces)


def _fingerprint(saved: Saved, ranks: Sequence[_Written]) -> str:
    contents = [(rank.piece.offsets, rank.content) for rank in ranks if rank.piece]
    return _manifest.sha256([saved.key, saved.layout, contents])
