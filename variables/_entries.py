"""The leaves of a checkpoint's nest, under their keys."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import optree

from parallel_device._base import nests
from parallel_device._base.arrays import host_value_of
from parallel_device._base.text import shorten
from parallel_device._driver.distributed import WholeArray, placement_of
from parallel_device.errors import InvalidArgumentError, ParallelDeviceError
from parallel_device.variables._manifest import Key, show
from parallel_device.variables._variable import Variable, variable_record


def flatten_by_key(nest: Any, caller: str) -> dict[Key, Any]:
    leaves, structure = nests.flatten(nest)
    entries = {}
    for accessor, leaf in zip(structure.accessors(), leaves, strict=True):
        key = tuple(map(_key_part, accessor))
        if not isinstance(leaf, Variable | WholeArray):
            where = f" at {show(key)}" if key else ""
            raise InvalidArgumentError(
                f"{caller} takes a nest of variables, but got {type(leaf).__name__}{where}. "
                f"It also takes the arrays of parallel_device.numpy."
            )
        entries[key] = leaf
    if not entries:
        raise InvalidArgumentError(f"{caller} needs at least one variable.")
    return entries


def engine_for(entries: dict[Key, Any]) -> Any:
    """Find the leaves' engine. An array that stays in the driver can go with any device."""
    leaf = min(entries.values(), key=lambda leaf: host_value_of(leaf) is not leaf)
    engine = variable_record(leaf).engine if isinstance(leaf, Variable) else placement_of(leaf)
    engine.check_usable()
    engine.layout.refuse_if_alike("A checkpoint")
    return engine


@contextlib.contextmanager
def blaming(key: Key) -> Iterator[None]:
    """Say which variable an error of ours concerns."""
    try:
        yield
    except ParallelDeviceError as error:
        error.args = (f"{shorten(show(key))}: {error}",)
        raise


def _key_part(entry: optree.PyTreeEntry) -> str | int:
    part = entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry
    if isinstance(part, str):
        return str.__str__(part)
    if isinstance(part, int | np.integer):
        return int(part)
    raise InvalidArgumentError(f"A checkpoint's keys must be text or integers, but got {part!r}.")
