"""`load`, `save` and `store`: split arrays go a piece at a time, and NumPy does the rest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.boxes import slices_of
from parallel_device._functions.description import Function
from parallel_device._functions.registry import creator, handler
from parallel_device._host import files
from parallel_device._sharding.files import npy, pieces, reading, sliced, writing
from parallel_device._sharding.files.store import Store
from parallel_device._sharding.fusion.recording import check_fits_device
from parallel_device._sharding.fusion.tape import NodeTape
from parallel_device._sharding.layouts import usual_tiling
from parallel_device._sharding.placement import default_placement
from parallel_device._sharding.tiled import Tiled
from parallel_device.errors import InvalidArgumentError
from parallel_device.numpy._calls import as_ours
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._in_driver import from_numpy
from parallel_device.numpy._placing import (
    as_host_array,
    from_tiled,
    is_large,
    is_split,
    open_placement,
    snapshot,
    tape_of,
)

_MAX_HEADER_SIZE = 10_000  # NumPy's own default.


@creator(np.load)
def load(file: Any, mmap_mode: Any = None, *args: Any, **kwargs: Any) -> Any:
    files.check_readable(file)
    if mmap_mode is None and _are_plain(args, kwargs):
        result = _load_array(file, kwargs.get("max_header_size", _MAX_HEADER_SIZE))
        if result is not None:
            return result
    return from_numpy(files.load(file, mmap_mode, *args, **kwargs), [], [], default_placement())


@creator(np.save)
def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    if not (is_split(x := as_ours(arr)) and x.ndim):
        return files.save(file, gathered(x), allow_pickle)

    def write(opened: BinaryIO) -> None:
        with _lent(x, x.flags.fnc) as tiled:
            npy.write_to_file(tiled, x.flags.fnc, opened)

    def fill(draft: Path, name: str) -> None:
        with _lent(x, x.flags.fnc) as tiled:
            npy.write_to_path(tiled, x.flags.fnc, draft, name)

    files.save_by(file, write, fill)


def store(x: Any, target: Any) -> None:
    """Write `x`, a piece at a time, into a zarr array, an h5py dataset, a memory map or the like.

    The target has the shape of `x`, and a dtype to which that casts within its kind. The cast is
    `astype`'s. Masked elements need a target that keeps masks.
    """
    x = as_ours(x)
    x = x if is_split(x) and x.ndim else _in_driver(x, target)
    into = sliced.as_target(target)
    if x.shape != target.shape:
        raise InvalidArgumentError(
            f"Cannot store an array of shape {x.shape} in a target of shape {target.shape}."
        )
    if not np.can_cast(x.dtype, target.dtype, "same_kind"):
        raise InvalidArgumentError(
            f"Cannot store {x.dtype} in a target of {target.dtype}. If that is meant, use astype."
        )
    if is_split(x):
        with _lent(x, into.is_transposed) as tiled:
            writing.write(tiled, into)
    elif isinstance(target, np.ndarray):  # NumPy casts, and copes if the two overlap.
        target[...] = x
    else:
        is_cast = x.dtype != into.dtype  # That makes a copy, which is best kept small.
        for piece in pieces.through_driver(into, into.write_unit) if is_cast else [into.whole]:
            into.write(piece, x[slices_of(piece)])


def from_store(source: Store) -> Any:
    """Read the source into a new array, in the order in which the source lies."""
    placement, source.ignores_masks = default_placement(), True
    shape = source.shape[::-1] if source.is_transposed else source.shape
    if not is_large(shape, source.dtype, placement):
        values = reading.read_in_driver(source, source.whole)
        return as_host_array(values.T if source.is_transposed else values, placement)
    placement = open_placement(placement)
    tape = NodeTape.of(placement.engine)
    check_fits_device(tape.engine, shape, source.dtype)
    tape.make_room()
    tiled = reading.read(tape.engine, source, usual_tiling(tape.mesh, shape))
    x = from_tiled(tiled, placement, is_private=True)
    return x.T if source.is_transposed else x


@handler(np.save)
def _save(function: Function, *args: Any, **kwargs: Any) -> None:
    save(*args, **kwargs)


def _in_driver(x: Any, target: Any) -> Any:
    """What is to be stored as a plain array, or as a masked one if anything is masked."""
    values = np.ma.asanyarray(x) if isinstance(x, list | tuple) else np.asanyarray(gathered(x))
    if not sliced.has_masked_elements(values):
        return np.asarray(values)
    if not sliced.keeps_masks(target):
        raise InvalidArgumentError(
            f"The array has masked elements, and a {type(target).__name__} would lose its mask. "
            f"Store x.filled(value), or x.data and x.mask separately."
        )
    return values


def _are_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the further arguments of `load` are valid. Most of them only concern pickles."""
    names = "allow_pickle", "fix_imports", "encoding"
    encoding = args[2] if len(args) > 2 else kwargs.get("encoding", "ASCII")
    is_known = len(args) <= len(names) and kwargs.keys() <= {*names[len(args) :], "max_header_size"}
    return is_known and encoding in ("ASCII", "latin1", "bytes")


def _load_array(file: Any, max_header_size: int) -> Any:
    """Read a `.npy` file a piece at a time. None, with the file as it was, leaves it to NumPy."""
    if isinstance(file, str | bytes | os.PathLike) and os.path.isfile(file):
        with open(file, "rb") as opened:
            source = npy.array_in(opened, Path(os.fsdecode(file)), max_header_size)
        return source and from_store(source)
    if not (hasattr(file, "readinto") and hasattr(file, "seekable") and file.seekable()):
        return None
    start = file.tell()
    if (source := npy.array_in(file, None, max_header_size)) is None:
        file.seek(start)
    return source and from_store(source)


@contextlib.contextmanager
def _lent(x: Any, is_transposed: bool) -> Iterator[Tiled]:
    """Lend the blocks to a writer of files, while no other thread can change them."""
    with tape_of(x).lock:
        yield snapshot(x.T if is_transposed else x, may_be_kept=False)
